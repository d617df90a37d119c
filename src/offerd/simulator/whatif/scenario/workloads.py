"""Draws the jobs of the [[workloads]] that a scenario describes."""

from dataclasses import replace
from functools import cache
from math import inf

from offerd.model.parsers import integer
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.simulator.whatif.model import MAX_JOBS, MAX_TASKS, Job, Shape, Workload, amounts_of, check_load_size
from offerd.simulator.whatif.scenario import values
from offerd.simulator.whatif.scenario.distributions import Draw, is_fixed, read_draw
from offerd.simulator.whatif.scenario.section import Section

RESOURCES = ("cpus", "mem", "disk", "gpus")
FRAMEWORK_KEYS = ("name", "role", "offers", "revocable", "gpu_agents", "kill_grace", "lookahead")
NO_GANGS_IN_OFFERS = "a gang is a request, so it goes with neither 'offers' nor 'revocable'"
ONLY_FOR_GANGS = "'one_per' and 'same' are for gangs; set 'gang' to true"

_JOB_KEYS = ("jobs", "every", "start", "stop", "tasks", "duration", *RESOURCES, "resources")
_PLACEMENT_KEYS = ("constraints", "gang", "one_per", "same")


def read_framework(section: Section) -> Workload:
    """Read the keys that workloads and traces have in common, into a workload with no jobs."""
    role, revocable = section.get("role", validate_role, DEFAULT_ROLE), section.get("revocable", values.yes_or_no)
    return Workload(
        name=section.get("name", values.name, role),
        role=role,
        offers=bool(section.get("offers", values.yes_or_no) or revocable),  # Only offers carry revocable resources.
        revocable=bool(revocable),
        gpu_agents=section.get("gpu_agents", values.yes_or_no, False),
        kill_grace=section.get("kill_grace", values.seconds, 0.0),
        lookahead=section.get("lookahead", integer(1, 400), Workload.lookahead),
    )


def read_workloads(sections: list[Section], seed: int, until: float) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    jobs = starts = 0
    for section in sections:
        if "count" in section:
            raise section.error("", "unknown key 'count'. Did you mean 'jobs', or the 'tasks' of each job?")
        workload = read_framework(section.allow(*FRAMEWORK_KEYS, *_JOB_KEYS, *_PLACEMENT_KEYS))
        name, number = workload.name, 1
        while workload.name in workloads:
            workload = replace(workload, name=f"{name}-{(number := number + 1)}")
        workloads[workload.name] = workload
        seed_text = f"{seed}/{workload.name}"
        arrivals = _arrivals(section, seed_text, until)
        draw_count = read_draw(section, "tasks", values.task_count, seed_text, 1)
        counts = [min(max(round(draw_count()), 1), MAX_TASKS) for _ in arrivals]
        gang = section.get("gang", values.yes_or_no, False)
        jobs, starts = jobs + len(counts), starts + (len(counts) if gang else sum(counts))
        with section.errors_at():
            check_load_size(jobs, starts)
        if gang and workload.offers:
            raise section.error("gang", NO_GANGS_IN_OFFERS)
        workload.jobs = _jobs(section, seed_text, arrivals, counts, gang)
        if until == inf and any(inf in job.durations for job in workload.jobs):
            raise section.error("duration", 'tasks that run forever need an end. Put until = "1d" at the top')
    return list(workloads.values())


def _arrivals(section: Section, seed_text: str, until: float) -> list[float]:
    start, stop = section.get("start", values.seconds, 0.0), section.get("stop", values.seconds, inf)
    jobs = section.get("jobs", integer(0, MAX_JOBS))
    if stop <= start:
        raise section.error("stop", "it must be later than 'start'")
    stop = min(stop, until)
    if "every" not in section:
        return [start] * (1 if jobs is None else jobs) * (start < stop)
    if jobs is None and stop == inf:
        raise section.error("every", "the jobs would never stop coming. Add 'jobs' or 'stop', or 'until' at the top")
    gap, fixed = read_draw(section, "every", values.seconds, seed_text), is_fixed(section, "every")
    arrivals: list[float] = []
    time = start if fixed else start + gap()
    while time < stop and len(arrivals) < (MAX_JOBS + 1 if jobs is None else jobs):
        arrivals.append(time)
        time = start + gap() * len(arrivals) if fixed else time + gap()
    return arrivals


def _jobs(section: Section, seed_text: str, arrivals: list[float], counts: list[int], gang: bool) -> list[Job]:
    section.need("duration", '"10m"')
    duration, each = read_draw(section, "duration", values.lifetime, seed_text), not is_fixed(section, "duration")
    constraints = tuple(it for some in section.each("constraints", values.constraints) for it in some)
    one_per, same = section.get("one_per", values.name, ""), section.get("same", values.name, "")
    if (one_per or same) and not gang:
        raise section.error("", ONLY_FOR_GANGS)
    sizes = _sizes(section, seed_text)

    @cache
    def shape(drawn: tuple[float, ...], tasks: int) -> Shape:
        return Shape(amounts_of(dict(zip(sizes, drawn, strict=True))), constraints, tasks, one_per, same)

    with section.errors_at():
        return [
            Job(
                arrival,
                shape(tuple([draw() for draw in sizes.values()]), tasks * gang),
                tasks,
                [duration() for _ in range(tasks if each and not gang else 1)],
            )
            for arrival, tasks in zip(arrivals, counts, strict=True)
        ]


def _sizes(section: Section, seed_text: str) -> dict[str, Draw]:
    others = section.section("resources")
    owners = {name: section for name in RESOURCES if name == "cpus" or name in section}
    owners |= {others.parse(name, name, values.name): others for name in others.table}
    return {name: _size(owner, name, seed_text) for name, owner in owners.items()}


def _size(section: Section, name: str, seed_text: str) -> Draw:
    draw = read_draw(section, name, values.size_of(name), seed_text, 1)
    table = section.table.get(name)
    if not isinstance(table, dict) or "choice" in table:
        return draw
    step = 0.1 if name == "cpus" else 1  # Nobody asks for 1.372 gpus.
    return lambda: max(round(draw() / step), 1) * step
