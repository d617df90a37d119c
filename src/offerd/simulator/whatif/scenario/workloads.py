"""Draws the jobs of the [[workloads]] that a scenario describes, from values such as `{ exponential = 30 }`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import accumulate
from math import inf
from random import Random
from typing import TypeAlias

from offerd.model.errors import InvalidError
from offerd.model.parsers import integer, number
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.model.units import LONGEST_SECONDS, parse_priority, parse_time
from offerd.simulator.whatif.model import MAX_JOBS, MAX_TASKS, Job, Shape, Terms, Workload, amounts_of, check_load_size
from offerd.simulator.whatif.scenario import values
from offerd.simulator.whatif.scenario.section import Section

RESOURCES = ("cpus", "mem", "disk", "gpus")
FRAMEWORK_KEYS = ("name", "role", "offers", "revocable", "gpu_agents", "kill_grace", "lookahead", *values.TERMS)

_JOB_KEYS = ("jobs", "every", "start", "stop", "tasks", "duration", *RESOURCES, "resources")
_PLACEMENT_KEYS = ("constraints", "gang", "one_per", "same")
Draw: TypeAlias = Callable[[], float]
Parse: TypeAlias = Callable[[str], float]

_PARAMETERS = {
    "exponential": (),
    "uniform": (),
    "normal": ("deviation",),
    "lognormal": ("sigma",),
    "choice": ("weights",),
}


def read_framework(section: Section) -> Workload:
    """Read the keys that workloads and traces have in common, into a workload with no jobs."""
    role, revocable = section.get("role", validate_role, DEFAULT_ROLE), section.get("revocable", values.yes_or_no)
    return Workload(
        name=section.get("name", values.name, role),
        role=role,
        offers=bool(section.get("offers", values.yes_or_no) or revocable),  # Only offers carry revocable resources.
        revocable=bool(revocable),
        gpu_agents=section.get("gpu_agents", values.yes_or_no, False),
        kill_grace=section.get("kill_grace", parse_time, 0.0),
        lookahead=section.get("lookahead", integer(1, 400), Workload.lookahead),
    )


def read_terms(section: Section, *left_out: str) -> Terms:
    given = (key for key in values.TERMS if key in section and key not in left_out)
    return Terms(**{key: section.parse(key, section.table[key], values.TERMS[key]) for key in given})


def check_shape(shape: Shape, workload: Workload) -> Shape:
    terms = shape.terms
    if (shape.one_per or shape.same) and not shape.gang:
        raise InvalidError("'one_per' and 'same' are for gangs; set 'gang' to true")
    if terms.spread and terms.spread == shape.same:
        raise InvalidError(f"tasks cannot be spread over {terms.spread!r} and all have the same; leave one out")
    if workload.offers and (shape.gang or terms.priority or terms.preemptible or terms.spread):
        what = "a gang is" if shape.gang else "'priority', 'preemptible' and 'spread' are parts of"
        raise InvalidError(f"{what} a request, so it goes with neither 'offers' nor 'revocable'")
    return shape


def read_workloads(sections: list[Section], seed: int, until: float) -> list[Workload]:
    workloads: dict[str, Workload] = {}
    jobs = starts = 0
    for section in sections:
        if "count" in section:
            raise section.error("", "unknown key 'count'. Did you mean 'jobs', or the 'tasks' of each job?")
        workload = read_framework(section.allow(*FRAMEWORK_KEYS, *_JOB_KEYS, *_PLACEMENT_KEYS))
        name, copies = workload.name, 1
        while workload.name in workloads:
            workload = replace(workload, name=f"{name}-{(copies := copies + 1)}")
        workloads[workload.name] = workload
        seed_text = f"{seed}/{workload.name}"
        arrivals = _arrivals(section, seed_text, until)
        draw_count = _read_draw(section, "tasks", values.task_count, seed_text, 1)
        counts = [min(max(round(draw_count()), 1), MAX_TASKS) for _ in arrivals]
        gang = section.get("gang", values.yes_or_no, False)
        jobs, starts = jobs + len(counts), starts + (len(counts) if gang else sum(counts))
        with section.errors_at():
            check_load_size(jobs, starts)
        workload.jobs = _jobs(section, workload, seed_text, arrivals, counts)
        if until == inf and any(inf in job.durations and job.shape.terms.time_limit == inf for job in workload.jobs):
            raise section.error("duration", 'tasks that run forever need an end. Put until = "1d" at the top')
    return list(workloads.values())


def _arrivals(section: Section, seed_text: str, until: float) -> list[float]:
    start, stop = section.get("start", parse_time, 0.0), section.get("stop", parse_time, inf)
    jobs = section.get("jobs", integer(0, MAX_JOBS))
    if stop <= start:
        raise section.error("stop", "it must be later than 'start'")
    stop = min(stop, until)
    if "every" not in section:
        return [start] * (1 if jobs is None else jobs) * (start < stop)
    if jobs is None and stop == inf:
        raise section.error("every", "the jobs would never stop coming. Add 'jobs' or 'stop', or 'until' at the top")
    gap, fixed = _read_draw(section, "every", parse_time, seed_text), _is_fixed(section, "every")
    arrivals: list[float] = []
    time = start if fixed else start + gap()
    while time < stop and len(arrivals) < (MAX_JOBS + 1 if jobs is None else jobs):
        arrivals.append(time)
        time = start + gap() * len(arrivals) if fixed else time + gap()
    return arrivals


def _jobs(section: Section, workload: Workload, seed_text: str, arrivals: list[float], counts: list[int]) -> list[Job]:
    section.need("duration", '"10m"')
    duration, each = _read_draw(section, "duration", values.lifetime, seed_text), not _is_fixed(section, "duration")
    constraints = tuple(it for some in section.each("constraints", values.constraints) for it in some)
    one_per, same = section.get("one_per", values.name, ""), section.get("same", values.name, "")
    gang, terms = section.get("gang", values.yes_or_no, False), read_terms(section, "time_limit", "priority")
    time_limit = _read_draw(section, "time_limit", values.time_limit, seed_text, inf)
    priority = _read_draw(section, "priority", parse_priority, seed_text)
    sizes = _sizes(section, seed_text)

    @cache
    def shape(drawn: tuple[float, ...], tasks: int, time_limit: float, priority: float) -> Shape:
        own = terms._replace(time_limit=max(time_limit, 0.001), priority=round(priority))
        amounts = amounts_of(dict(zip(sizes, drawn, strict=True)))
        return check_shape(Shape(amounts, constraints, tasks, one_per, same, own), workload)

    with section.errors_at():
        return [
            Job(
                arrival,
                shape(tuple([draw() for draw in sizes.values()]), tasks * gang, time_limit(), priority()),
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
    draw = _read_draw(section, name, values.size_of(name), seed_text, 1)
    table = section.table.get(name)
    if not isinstance(table, dict) or "choice" in table:
        return draw
    step = 0.1 if name == "cpus" else 1  # Nobody asks for 1.372 gpus.
    return lambda: max(round(draw() / step), 1) * step


def _is_fixed(section: Section, key: str) -> bool:
    return not isinstance(section.table.get(key), list | dict)


def _read_draw(section: Section, key: str, parse: Parse, seed: str, default: float = 0.0) -> Draw:
    """Each key has its own random source, so that a change to one leaves the draws of the others as they were."""
    if _is_fixed(section, key):
        fixed = section.get(key, parse, default)
        return lambda: fixed
    random = Random(f"{seed}/{key}")
    if isinstance(section.table[key], list):
        return _choice(section, key, parse, random, [])
    table = section.section(key)
    table.allow(*_PARAMETERS, *(name for names in _PARAMETERS.values() for name in names), "min", "max")
    if len(kinds := [kind for kind in _PARAMETERS if kind in table]) != 1:
        raise table.error("", f"name exactly one of {', '.join(_PARAMETERS)}, as in {{ exponential = 30 }}")
    draw = _distribution(table.allow(kinds[0], *_PARAMETERS[kinds[0]], "min", "max"), kinds[0], parse, random)
    lowest, highest = (
        table.get("min", parse, -inf if key == "priority" else 0.0),
        table.get("max", parse, inf if "choice" in table else LONGEST_SECONDS),
    )
    if lowest > highest:
        raise table.error("", "'min' is above 'max'")
    return lambda: min(max(draw(), lowest), highest)


def _distribution(table: Section, kind: str, parse: Parse, random: Random) -> Draw:
    if kind == "choice":
        return _choice(table, kind, parse, random, table.each("weights", number(0, 1e12)))
    if inf in (given := table.each(kind, parse)):
        raise table.error(kind, "'forever' can be one of a choice, but not a part of this distribution")
    if kind == "uniform":
        if len(given) != 2 or given[0] > given[1]:
            raise table.error(kind, "expected the lowest and the highest value, as in [1, 8]")
        low, high = given
        if isinstance(low, int):
            return lambda: random.randint(low, int(high))
        return lambda: random.uniform(low, high)
    middle = table.parse(kind, table.table[kind], parse)
    if kind == "exponential":
        return lambda: middle * random.expovariate(1)
    if kind == "lognormal":
        sigma = table.get("sigma", number(0, 10), 1.0)
        return lambda: middle * random.lognormvariate(0, sigma)
    table.need("deviation", "2")
    deviation = table.get("deviation", parse, 0.0)
    return lambda: random.gauss(middle, deviation)


def _choice(section: Section, key: str, parse: Parse, random: Random, weights: list[float]) -> Draw:
    if not (given := section.each(key, parse)):
        raise section.error(key, "the list is empty; give the values to choose from")
    if weights and (len(weights) != len(given) or not sum(weights)):
        raise section.error("weights", f"expected {len(given)} numbers, one for each choice, and not all zero")
    sums = list(accumulate(weights)) or None
    return lambda: random.choices(given, cum_weights=sums)[0]
