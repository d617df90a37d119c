"""The figures of a finished simulation. The fields of `Result` and its parts are the keys of the JSON report."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil, inf

from offerd.model.resources.algebra import UNIT, to_float
from offerd.model.roles import lineage
from offerd.simulator.whatif.simulation.engine import Simulation
from offerd.simulator.whatif.simulation.framework import WorkloadFramework
from offerd.simulator.whatif.simulation.queues import ShapeQueue, request_for

POINTS = 240  # How many values a time series has.
MAX_EXPLAINED_FRAMEWORKS = 200  # Each explanation looks at thousands of agents.


@dataclass(frozen=True)
class Waits:
    """The seconds from arrival to first start, over the tasks that started."""

    mean: float
    median: float
    p95: float
    worst: float


@dataclass(frozen=True)
class Figures:
    """The figures of the cluster, or of a role and its subroles. Amounts are averages over the simulated time."""

    tasks: int
    started: int
    finished: int
    never_started: int
    preempted: int
    timed_out: int  # Killed at their time limit, or at their role's maximum run time.
    lost_cpu_seconds: float
    wait: Waits | None
    held: dict[str, float]
    use: dict[str, float]  # `held`, as a fraction of the cluster.
    share: float  # The largest `use` that counts for fairness.


@dataclass(frozen=True)
class NeverStarted:
    role: str
    framework: str
    tasks: int
    since: float
    example: str
    code: str
    reason: str


@dataclass(frozen=True)
class Result:
    name: str
    settings: dict[str, str]
    seconds: float
    capacity: dict[str, float]
    cluster: Figures
    roles: dict[str, Figures]
    never_started: list[NeverStarted]


class Series:
    """A quantity over time, as its average in each of `POINTS` equal spans."""

    def __init__(self, seconds: float) -> None:
        self._scale = POINTS / seconds if seconds else 0.0
        self._steps = [0.0] * (POINTS + 2)

    def add(self, start: float, end: float, amount: float) -> None:
        steps = self._steps
        for time, change in ((start, amount), (end, -amount)):
            span, part = divmod(time * self._scale, 1)
            steps[int(span)] += change * (1 - part)
            steps[int(span) + 1] += change * part

    def include(self, other: "Series") -> None:
        self._steps = [one + more for one, more in zip(self._steps, other._steps, strict=True)]

    def values(self) -> list[float]:
        return [max(value, 0.0) for value in accumulate(self._steps[:POINTS])]


@dataclass
class RoleHistory:
    """What the tasks of some roles did over time, before it is reduced to `Figures`."""

    seconds: float
    counts: Counter[str] = field(default_factory=Counter)
    lost_cpu_seconds: float = 0.0
    waits: Counter[float] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.held: defaultdict[str, Series] = defaultdict(lambda: Series(self.seconds))
        self.queue = Series(self.seconds)

    def include(self, other: "RoleHistory") -> None:
        self.counts.update(other.counts)
        self.waits.update(other.waits)
        self.lost_cpu_seconds += other.lost_cpu_seconds
        self.queue.include(other.queue)
        for name, series in other.held.items():
            self.held[name].include(series)

    def wait_quantiles(self, fractions: Iterable[float]) -> list[float]:
        """Quantiles by the nearest-rank method. The list is empty if no task started."""
        waits = sorted(self.waits)
        ranks = list(accumulate(self.waits[wait] for wait in waits))
        return [waits[bisect_left(ranks, ceil(round(it * ranks[-1], 9)))] for it in fractions] if waits else []


@dataclass(frozen=True)
class PolicyReport:
    result: Result
    histories: dict[str, RoleHistory]  # Each role's own, without those below it.


def summarize(simulation: Simulation) -> PolicyReport:
    histories, policy = _histories(simulation), simulation.policy
    capacity = {name: to_float(amount) for name, amount in sorted(policy.capacity().items())}
    excluded = policy.settings().excluded_names
    cluster, subtrees = RoleHistory(simulation.end), defaultdict[str, RoleHistory](lambda: RoleHistory(simulation.end))
    for role, history in histories.items():
        for total in (cluster, *(subtrees[name] for name in lineage(role))):
            total.include(history)
    roles = sorted(subtrees, key=lambda role: role.split("/"))
    result = Result(
        name=policy.name,
        settings=policy.describe(),
        seconds=round(simulation.end, 3),
        capacity=capacity,
        cluster=_figures(cluster, capacity, excluded),
        roles={role: _figures(subtrees[role], capacity, excluded) for role in roles},
        never_started=sorted(_never_started(simulation), key=lambda it: -it.tasks),
    )
    return PolicyReport(result, histories)


def _histories(simulation: Simulation) -> dict[str, RoleHistory]:
    end = simulation.end
    histories = {it.workload.role: RoleHistory(end) for it in simulation.frameworks}
    for run in simulation.cluster.runs:
        history, waiting, tasks = histories[run.workload.role], run.waiting, run.tasks
        for name, amount in waiting.job.shape.amounts:
            history.held[name].add(run.start, min(run.end, end), amount * tasks / UNIT)
        if run.start > waiting.since:
            history.queue.add(waiting.since, run.start, tasks)
        if not waiting.is_restart:
            history.waits[round(run.start - waiting.since, 3)] += tasks
        if run.preempted:
            history.counts["preempted"] += tasks
            cpus = to_float(dict(waiting.job.shape.amounts).get("cpus", 0)) * tasks
            history.lost_cpu_seconds += cpus * (run.end - run.start)
        elif run.end < inf:
            history.counts["timed_out" if run.duration > run.time_limit else "finished"] += tasks
    for framework in simulation.frameworks:
        history = histories[framework.workload.role]
        for waiting, left in (it for queue in framework.queues.by_shape.values() for it in queue.jobs.items()):
            history.queue.add(waiting.since, end, left)
            history.counts["never_started"] += left * (not waiting.is_restart)
    return histories


def _figures(history: RoleHistory, capacity: dict[str, float], excluded: frozenset[str]) -> Figures:
    held = {name: sum(history.held[name].values()) / POINTS for name in capacity}
    use = {name: round(held[name] / total, 6) for name, total in capacity.items()}
    started, counts = history.waits.total(), history.counts
    waited = sum(wait * tasks for wait, tasks in history.waits.items())
    return Figures(
        tasks=started + counts["never_started"],
        started=started,
        finished=counts["finished"],
        never_started=counts["never_started"],
        preempted=counts["preempted"],
        timed_out=counts["timed_out"],
        lost_cpu_seconds=round(history.lost_cpu_seconds, 3),
        wait=Waits(round(waited / started, 3), *history.wait_quantiles([0.5, 0.95, 1])) if started else None,
        held={name: round(amount, 3) for name, amount in held.items()},
        use=use,
        share=max((part for name, part in use.items() if name not in excluded), default=0.0),
    )


def _never_started(simulation: Simulation) -> Iterator[NeverStarted]:
    waiting_tasks = {it: sum(queue.tasks for queue in it.queues.by_shape.values()) for it in simulation.frameworks}
    for rank, framework in enumerate(sorted(simulation.frameworks, key=lambda it: -waiting_tasks[it])):
        groups = defaultdict[object, list[ShapeQueue]](list)
        for queue in sorted(framework.queues.by_shape.values(), key=lambda it: it.first.serial):
            if not next(reversed(queue.jobs)).is_restart:
                framework.can_ever_start(queue)
                groups[queue.why_never and queue.why_never["code"]].append(queue)
        for queues in groups.values():
            fresh = {job: left for queue in queues for job, left in queue.jobs.items() if not job.is_restart}
            if never := queues[0].why_never:
                code, reason = str(never["code"]), str(never["message"])
                reason += " To use them anyway, set gpu_agents = true." * (code == "gpu_agent")
            elif rank < MAX_EXPLAINED_FRAMEWORKS:
                code, reason = _why_waiting(framework, queues[0])
            else:
                code, reason = "left_out", f"Only the {MAX_EXPLAINED_FRAMEWORKS} longest queues are explained."
            workload, tasks = framework.workload, sum(fresh.values())
            since = round(min(waiting.since for waiting in fresh), 3)
            yield NeverStarted(workload.role, workload.name, tasks, since, str(queues[0].shape), code, reason)


def _why_waiting(framework: WorkloadFramework, queue: ShapeQueue) -> tuple[str, str]:
    """Ask the allocator why the shape waits. Time has stopped, so the request that this makes is never answered."""
    allocator = framework.allocator
    allocator.suppress(framework.account)
    allocator.request(framework.account, [request_for(queue.shape).message])
    first = allocator.why_framework(framework.account)["reasons"][0]
    return first["code"], first["message"]
