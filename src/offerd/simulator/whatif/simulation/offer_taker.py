"""A framework that takes what it is offered, loans too if it can."""

from collections.abc import Collection
from functools import lru_cache
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator import MAX_FILTER_SECONDS, Agent, Offer, RegexLimits
from offerd.model.constraints import Constraint, read_constraint
from offerd.model.resources.algebra import Quantities, Resources
from offerd.model.resources.scalars import to_float
from offerd.model.slots.fitting import SlotSpec
from offerd.simulator.whatif.model import Shape, Workload
from offerd.simulator.whatif.simulation.backlog import Line, Waiting, need_of
from offerd.simulator.whatif.simulation.framework import Framework, fits, is_easier
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints

if TYPE_CHECKING:
    from offerd.simulator.whatif.simulation.engine import Simulation

SECONDS_BETWEEN_REVIVES = 5.0
SECONDS_BETWEEN_LIFTS = 1.0


class OfferTaker(Framework):
    """As Mesos's frameworks do, it revives while it has work, and launches all that fits in each offer.

    A real one refuses the rest for a few seconds, again and again. This one refuses it for good, and has the filter
    end when a task that might fit comes up, which leaves out only offers that would be declined.
    """

    def __init__(self, engine: "Simulation", workload: Workload, number: int) -> None:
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
            while lines := [line for line in lines if line.jobs and fits(line.shape, acceptance.remaining.quantities)]:
                line = min(lines, key=lambda it: it.jobs[0].serial)
                if (resources := _cut(need_of(line.shape).slot, acceptance.remaining, agent)) is None:
                    lines.remove(line)
                else:
                    self.engine.start(self, line, 1).hold(acceptance, resources)
                    self._declined = False
            if self._declined:
                before, left = self._refused.get(agent, {}), acceptance.remaining.quantities
                self._refused[agent] = {**before, **{name: max(left[name], before.get(name, 0)) for name in left}}
            acceptance.finish(MAX_FILTER_SECONDS * self._declined)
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
            is_easier(it.shape, line.shape) for it in self._unfiltered if it.jobs
        ):
            return
        agents = list(islice((agent for agent, left in self._refused.items() if fits(line.shape, left)), most))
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


def _suits(shape: Shape, agent: Agent) -> bool:
    return not shape.constraints or all(constraint.holds(agent.facts) for constraint in _constraints(shape))


@lru_cache(maxsize=4096)
def _constraints(shape: Shape) -> list[Constraint]:
    return [read_constraint(constraint.message(), RegexLimits()) for constraint in shape.constraints]


def _cut(slot: SlotSpec, offered: Resources, agent: Agent) -> Resources | None:
    """What one task takes. It borrows a resource only if it must, and then all that it needs of it, as Mesos asks."""
    if agent.all_plain and slot.resources in offered:
        return slot.resources
    firm = slot.take(offered, 1)
    short = slot.resources.filter(lambda kind: firm.quantities.get(kind.name, 0) < slot.quantities[kind.name])
    if (loan := short.map_kinds(lambda kind: kind.as_revocable)) not in offered:
        return None
    return firm.filter(lambda kind: kind.name not in short.quantities) + loan
