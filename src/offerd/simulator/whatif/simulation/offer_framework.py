"""A framework that takes plain offers, as those written for Mesos do. It may also borrow revocable resources."""

from functools import lru_cache
from itertools import islice
from math import inf

from offerd.allocator import MAX_FILTER_SECONDS, Agent, Offer, RegexLimits
from offerd.model.constraints import Constraint, read_constraint
from offerd.model.resources.algebra import Quantities, to_float
from offerd.simulator.whatif.model import Shape, Workload
from offerd.simulator.whatif.simulation.cluster import SimulatedCluster
from offerd.simulator.whatif.simulation.framework import WorkloadFramework, fits, is_easier, task_resources
from offerd.simulator.whatif.simulation.queues import ShapeQueue
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints

SECONDS_BETWEEN_REVIVES = 5.0
SECONDS_BETWEEN_CLEARINGS = 1.0


class OfferFramework(WorkloadFramework):
    """Revives while it has work, and launches all that fits in each offer.

    A real framework declines the rest for a few seconds, again and again. This one sets a filter that never expires,
    and clears it when a task comes that might fit. That skips only the offers that it would have declined.
    """

    def __init__(self, cluster: SimulatedCluster, workload: Workload, number: int, *, may_lend: bool) -> None:
        super().__init__(cluster, workload, number)
        self._may_lend = may_lend  # Whether the role has a guarantee that others may borrow.
        self._filtered: dict[Agent, Quantities] = {}  # The most of each resource that was declined there.
        self._unfiltered: list[ShapeQueue] = []  # The queues whose shape fits in nothing that is filtered.
        self._suppressed = True
        self._declined = False  # Since the last revive or launch. The role's guarantee may then have been lent.
        self._revived_at = -inf

    def update_demand(self) -> None:
        queues, now = self.queues, self.cluster.timeline.now
        known: set[ShapeQueue] = set()
        if refilled := bool(queues.behind) and len(queues.window) < self.workload.lookahead:
            known = set(queues.window)
            self._refill_window()
        is_due = self._declined and now >= self._revived_at + SECONDS_BETWEEN_REVIVES
        if not queues.window:
            if not self._suppressed:
                self._suppressed = True
                self.allocator.suppress(self.account)
        elif self._suppressed or (is_due and self._may_lend):
            self._suppressed, self._declined, self._revived_at = False, False, now
            self._filtered.clear()
            self.allocator.revive(self.account)
        elif refilled:
            self._unfiltered = [queue for queue in self._unfiltered if queue in queues.window]
            for queue in queues.window:
                if queue not in known:
                    self._clear_filters(queue, queue.tasks)

    def offered(self, offers: list[Offer]) -> None:
        for offer in offers:
            acceptance, agent = self.allocator.accept([offer]), offer.agent
            usable = [queue for queue in self.queues.window if _meets_constraints(queue.shape, agent)]
            self._declined = True
            while usable := [
                queue for queue in usable if queue.jobs and fits(queue.shape, acceptance.remaining.quantities)
            ]:
                queue = min(usable, key=lambda it: it.first.serial)
                if (resources := task_resources(queue.shape, acceptance)) is None:
                    usable.remove(queue)
                else:
                    self._start(queue, 1).take(acceptance, resources)
                    self._declined = False
            if self._declined:
                before, left = self._filtered.get(agent, {}), acceptance.remaining.quantities
                self._filtered[agent] = {**before, **{name: max(left[name], before.get(name, 0)) for name in left}}
            acceptance.finish(MAX_FILTER_SECONDS * self._declined)
        if not self._declined or not self.queues.window:
            self.update_demand()

    def _clear_filters(self, queue: ShapeQueue, most: int) -> None:
        """Clear up to `most` filters now and twice as many later, since the first agents are likely to be enough."""
        easier_shapes = (is_easier(it.shape, queue.shape) for it in self._unfiltered if it.jobs)
        if queue not in self.queues.window or any(easier_shapes):
            return
        agents = list(islice((agent for agent, left in self._filtered.items() if fits(queue.shape, left)), most))
        for agent in agents:
            del self._filtered[agent]
            self.allocator.clear_filters(agent, self.account)
        if len(agents) < most:
            self._unfiltered.append(queue)
        else:
            self.cluster.timeline.after(SECONDS_BETWEEN_CLEARINGS, self._clear_filters, queue, 2 * most)

    def _offer_constraints(self, info: pb.FrameworkInfo, shapes: set[Shape]) -> OfferConstraints | None:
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


def _meets_constraints(shape: Shape, agent: Agent) -> bool:
    return not shape.constraints or all(constraint.holds(agent.facts) for constraint in _constraints(shape))


@lru_cache(maxsize=4096)
def _constraints(shape: Shape) -> list[Constraint]:
    return [read_constraint(constraint.message(), RegexLimits()) for constraint in shape.constraints]
