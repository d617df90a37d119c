"""Simulated frameworks. Each answers an offer in no time, and knows nothing of the allocator's rules."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator import Agent, Offer, RegexLimits
from offerd.allocator.filters import MAX_SECONDS
from offerd.allocator.request import MAX_COUNT, MAX_REQUESTS
from offerd.allocator.slot import Slot
from offerd.model.constraints import Constraint, read_constraint
from offerd.model.resources import Quantities, Resources
from offerd.model.scalars import to_float
from offerd.simulator.whatif.backlog import Backlog, Line, Waiting, need_of
from offerd.simulator.whatif.model import Shape, Workload
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints

if TYPE_CHECKING:
    from offerd.simulator.whatif.engine import Engine

JOBS_IN_ORDER = 4  # Of one shape. The rest of them share one request, and are asked for anew before their turn comes.
SECONDS_BETWEEN_REVIVES = 5.0
SECONDS_BETWEEN_LIFTS = 1.0
SHAPES_REMEMBERED = 8


class Framework(ABC):
    def __init__(self, engine: "Engine", workload: Workload, number: int) -> None:
        self.engine, self.workload, self.allocator = engine, workload, engine.allocator
        self.backlog = Backlog()
        self._possible: list[Shape] = []  # Some of the hardest that could start.
        self.account = self.allocator.add_framework(ids.encode(str(number)), self)
        shapes = {job.shape for job in workload.jobs}
        gpus = workload.gpu_agents or any(name == "gpus" for shape in shapes for name, _ in shape.amounts)
        able = ["MULTI_ROLE", "RESERVATION_REFINEMENT", "REGION_AWARE"]
        able += ["GPU_RESOURCES"] * gpus + ["REVOCABLE_RESOURCES"] * workload.revocable
        info = pb.FrameworkInfo(name=workload.name, user="", roles=[workload.role])
        info.capabilities.extend(pb.FrameworkInfo.Capability(type=it) for it in able)  # type: ignore[arg-type]
        terms = self.allocator.read_terms(info, [workload.role], self._narrow(info, shapes))
        self.allocator.update_framework(self.account, terms)
        self.allocator.activate_framework(self.account)

    @abstractmethod
    def submit(self, waiting: Waiting) -> None:
        """Call `ask` once all that arrives at this time is in."""

    @abstractmethod
    def ask(self) -> None: ...

    @abstractmethod
    def offered(self, offers: list[Offer]) -> None: ...

    def judge(self, line: Line) -> bool:
        """Whether it could ever start."""
        shape = line.shape
        if not line.judged and not any(_is_easier(shape, other) for other in self._possible):
            line.never = self.allocator.why_never(self.account, need_of(shape).message)
            if line.never is None:
                harder = [other for other in self._possible if not _is_easier(other, shape)]
                self._possible = [shape, *harder[:SHAPES_REMEMBERED]]
        line.judged = True
        return line.never is None

    def _narrow(self, info: pb.FrameworkInfo, shapes: set[Shape]) -> OfferConstraints | None:
        """Say which offers are of no use to any of its tasks."""
        return None

    def _refill(self) -> None:
        """What can never start must not take the place in the window of what can."""
        backlog = self.backlog
        backlog.refill(2 * self.workload.lookahead)
        while len(backlog.window) >= self.workload.lookahead and (
            hopeless := [line for line in backlog.window if not self.judge(line)]
        ):
            for line in hopeless:
                del backlog.window[line]
            backlog.refill(2 * self.workload.lookahead)


@dataclass(slots=True)
class _Asked:
    line: Line
    missing: int
    is_last: bool = False  # Of the line's jobs that were asked for in order.


class Requester(Framework):
    """It stays suppressed, and has requests open for its oldest jobs."""

    def __init__(self, engine: "Engine", workload: Workload, number: int) -> None:
        super().__init__(engine, workload, number)
        self._asked: list[_Asked] = []
        self._stale = False

    def submit(self, waiting: Waiting) -> None:
        self._check(self.backlog.add(waiting))

    def ask(self) -> None:
        backlog = self.backlog
        if not (self._stale or (backlog.behind and len(backlog.window) < self.workload.lookahead)):
            return
        self._refill()
        self._stale, self._asked = False, self._in_order()
        messages = []
        for asked in self._asked:
            messages.append(message := pb.Request())
            message.CopyFrom(need_of(asked.line.shape).message)
            message.count = asked.missing
        self.allocator.request(self.account, messages)

    def offered(self, offers: list[Offer]) -> None:
        start, gangs = self.engine.start, {}
        for offer in offers:
            assert offer.request is not None
            asked = self._asked[position := offer.request.position]
            line, acceptance = asked.line, self.allocator.accept([offer])
            if gang := line.shape.gang:
                if position not in gangs:
                    gangs[position] = start(self, line, gang)
                gangs[position].hold(acceptance, offer.resources)
            else:
                slot = need_of(line.shape).slot
                for _ in range(offer.slots):
                    resources = slot.resources if offer.agent.plain else slot.take(acceptance.remaining, 1)
                    start(self, line, 1).hold(acceptance, resources)
            acceptance.finish(0)
            asked.missing -= offer.slots
            line.asked -= offer.slots
            self._stale |= asked.is_last and not asked.missing
            self._check(line)
        self.ask()

    def _check(self, line: Line) -> None:
        """Each call costs as much as all its requests, so it waits until half of what a line wants is missing."""
        if line in self.backlog.window:
            wanted = min(line.tasks, line.shape.gang * JOBS_IN_ORDER or MAX_COUNT)
            self._stale |= 2 * line.asked <= wanted

    def _in_order(self) -> list[_Asked]:
        window, parts = self.backlog.window, list[tuple[float, _Asked]]()
        depth = max(1, min(JOBS_IN_ORDER, 2 * self.workload.lookahead // max(len(window), 1)))
        for line in window:
            line.asked = 0
            if len(window) > 1 or line.shape.gang:
                for waiting in islice(line.jobs, depth):
                    parts.append((waiting.serial, _Asked(line, waiting.left)))
                    line.asked += waiting.left
            if rest := line.tasks - line.asked:
                if line.asked:
                    parts[-1][1].is_last = True
                if not line.shape.gang:
                    parts.append((inf, _Asked(line, min(rest, MAX_COUNT))))
                    line.asked += min(rest, MAX_COUNT)
        parts.sort(key=lambda part: part[0])
        return [asked for _, asked in parts[:MAX_REQUESTS]]


class OfferTaker(Framework):
    """As Mesos's frameworks do, it revives while it has work, and launches all that fits in each offer.

    A real one refuses the rest for a few seconds, again and again. This one refuses it for good, and has the filter
    end when a task that might fit comes up, which leaves out only offers that would be declined.
    """

    def __init__(self, engine: "Engine", workload: Workload, number: int) -> None:
        super().__init__(engine, workload, number)
        self._refused: dict[Agent, Quantities] = {}  # The most of each resource.
        self._unfiltered: list[Line] = []  # Their tasks fit in nothing that is refused.
        self._suppressed = True
        self._declined = False  # Since it last revived or launched. Its unused guarantee may then be lent.
        self._revived_at = -inf

    def submit(self, waiting: Waiting) -> None:
        self.backlog.add(waiting)

    def ask(self) -> None:
        backlog, now = self.backlog, self.engine.timeline.now
        known: set[Line] = set()
        if refilled := bool(backlog.behind) and len(backlog.window) < self.workload.lookahead:
            known = set(backlog.window)
            self._refill()
        is_due = self._declined and now >= self._revived_at + SECONDS_BETWEEN_REVIVES
        if not backlog.window:
            if not self._suppressed:
                self._suppressed = True
                self.allocator.suppress(self.account)
        elif self._suppressed or (is_due and self.engine.may_have_lent(self.workload.role)):
            self._suppressed, self._declined, self._revived_at = False, False, now
            self._refused.clear()
            self.allocator.revive(self.account)
        elif refilled:
            self._reconsider(known)

    def offered(self, offers: list[Offer]) -> None:
        for offer in offers:
            acceptance, agent = self.allocator.accept([offer]), offer.agent
            lines = [line for line in self.backlog.window if _suits(line.shape, agent)]
            self._declined = True
            while lines := [line for line in lines if line.jobs and _fits(line.shape, acceptance.remaining.quantities)]:
                line = min(lines, key=lambda it: it.jobs[0].serial)
                if (resources := _cut(need_of(line.shape).slot, acceptance.remaining, agent)) is None:
                    lines.remove(line)
                else:
                    self.engine.start(self, line, 1).hold(acceptance, resources)
                    self._declined = False
            if self._declined:
                before, left = self._refused.get(agent, {}), acceptance.remaining.quantities
                self._refused[agent] = {**before, **{name: max(left[name], before.get(name, 0)) for name in left}}
            acceptance.finish(MAX_SECONDS * self._declined)
        if not self._declined or not self.backlog.window:
            self.ask()

    def _reconsider(self, known: Collection[Line]) -> None:
        self._unfiltered = [line for line in self._unfiltered if line in self.backlog.window]
        for line in self.backlog.window:
            if line not in known:
                self._lift_filters(line, line.tasks)

    def _lift_filters(self, line: Line, most: int) -> None:
        """A few at a time, as the first are likely to do."""
        if line not in self.backlog.window or any(
            _is_easier(it.shape, line.shape) for it in self._unfiltered if it.jobs
        ):
            return
        agents = list(islice((agent for agent, left in self._refused.items() if _fits(line.shape, left)), most))
        for agent in agents:
            del self._refused[agent]
            self.allocator.clear_filters(agent, self.account)
        if len(agents) < most:
            self._unfiltered.append(line)
        else:
            self.engine.timeline.after(SECONDS_BETWEEN_LIFTS, self._lift_filters, line, 2 * most)

    def _narrow(self, info: pb.FrameworkInfo, shapes: set[Shape]) -> OfferConstraints | None:
        if not shapes:
            return None
        sizes, role = [dict(shape.amounts) for shape in shapes], self.workload.role
        least = info.offer_filters[role].min_allocatable_resources.quantities.add().quantities
        for name in sorted(set(sizes[0]).intersection(*sizes)):
            least[name].value = to_float(min(size[name] for size in sizes))
        if not least:
            del info.offer_filters[role]
        if not (common := set(next(iter(shapes)).constraints).intersection(*(it.constraints for it in shapes))):
            return None
        constraints = OfferConstraints()
        group = constraints.role_constraints[role].groups.add()
        group.attribute_constraints.extend(it.message() for it in sorted(common, key=str))
        return constraints


def _fits(shape: Shape, quantities: Quantities) -> bool:
    for name, amount in shape.amounts:  # noqa: SIM110  A generator costs more than the whole check.
        if quantities.get(name, 0) < amount:
            return False
    return True


def _is_easier(shape: Shape, other: Shape) -> bool:
    """Or the same. It could start wherever the other could."""
    return shape[1:] == other[1:] and _fits(shape, dict(other.amounts))


def _suits(shape: Shape, agent: Agent) -> bool:
    return not shape.constraints or all(constraint.holds(agent.facts) for constraint in _constraints(shape))


@lru_cache(maxsize=4096)
def _constraints(shape: Shape) -> list[Constraint]:
    return [read_constraint(constraint.message(), RegexLimits()) for constraint in shape.constraints]


def _cut(slot: Slot, offered: Resources, agent: Agent) -> Resources | None:
    """What one task takes. It borrows a resource only if it must, and then all that it needs of it, as Mesos asks."""
    if agent.plain and slot.resources in offered:
        return slot.resources
    firm = slot.take(offered, 1)
    short = slot.resources.filter(lambda kind: firm.quantities.get(kind.name, 0) < slot.quantities[kind.name])
    if (loan := short.map_kinds(lambda kind: kind.as_revocable)) not in offered:
        return None
    return firm.filter(lambda kind: kind.name not in short.quantities) + loan
