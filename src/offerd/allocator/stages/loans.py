"""What may be borrowed: unused guarantees and held resources, as revocable ones. `lending.py` takes them back.

An *owner* is a client that wants its role's unmet guarantee.
"""

from offerd.allocator.stages.cut import CutStage
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Client, Lack, Request, Role
from offerd.allocator.state.structures.vectors import Vector, is_plain
from offerd.model.resources.algebra import NOTHING, Resources
from offerd.model.resources.kinds import PORTS


class Loans:
    def __init__(self, state: State, cut: CutStage) -> None:
        self._state, self._cut, self._vectors, self._quotas = state, cut, state.vectors, state.quotas
        self._clients, self._root = state.clients, state.roles.root

    def for_offer(self, client: Client, agent: Agent, cut: Resources) -> Resources:
        """Return what the client may borrow of what is free besides its cut, marked revocable."""
        return _as_revocable(self._spare(client, agent, cut, 0))

    def slots_for(self, request: Request, agent: Agent, spent: Vector) -> tuple[int, Resources]:
        """Return how many slots a preemptible request may borrow, and the pool for `take`."""
        if not (spare := self._spare(request.client, agent, NOTHING, spent)):
            return 0, NOTHING
        ports = self._cut.usable(request.client, agent, agent.free).filter(lambda kind: kind.unreserved is PORTS)
        return min(request.slot.count(spare + ports), request.most_per_agent), spare + ports

    def take(self, request: Request, pool: Resources, slots: int) -> Resources:
        """All scalars of a borrowed slot are revocable, since a task may not mix both sorts of one resource."""
        return _as_revocable(request.slot.take(pool, slots))

    def note_answered(self, client: Client, agent: Agent) -> None:
        """The client has what it took back on the agent, so the rest may be lent again."""
        if not any(it in self._state.ledger.preempted for it in agent.allocations):
            agent.reclaimed_by = without(agent.reclaimed_by, client.mask)

    def are_possible(self) -> bool:
        return bool(self._root.unmet_below or self._state.holds.all) and not self._quotas.awaiting_agents

    def owners(self) -> int:
        clients = self._clients
        return clients.wanting & self._quotas.below_guarantee.mask & (clients.offerable | clients.requesting)

    def lendable(self) -> Vector:
        """Return what is free in the cluster, less what owners want."""
        roles = self._quotas.below_guarantee.roles if (owners := self.owners()) else ()
        wanted = sum([self._wanted(role, role.mask & owners) for role in roles if role.mask & owners])
        return self._vectors.beyond(self._quotas.unconsumed(), self._root.borrowed + wanted)

    def _wanted(self, role: Role, owners: int) -> Vector:
        """An owner that takes ordinary offers may want anything. Others want what they request, if quota allows."""
        if owners & self._clients.offerable:
            return role.unmet_own
        wanted, vectors = 0, self._vectors
        for client in self._clients.members(owners):
            room = self._quotas.room(client.role)
            for request in self._state.requests.open.by_client[client]:
                if not request.infeasible and vectors.fits(request.need * request.at_once, room + role.top.reserved):
                    wanted += request.need * request.missing
            if vectors.fits(role.unmet_own, wanted):
                break
        return vectors.least(wanted, role.unmet_own)

    def _spare(self, client: Client, agent: Agent, cut: Resources, spent: Vector) -> Resources:
        vectors = self._vectors
        # A hold that waits for no task is about to be answered, so nothing more of it is lent.
        if not self.are_possible() or any(hold.lack is not Lack.TASKS for hold in agent.holds):
            return NOTHING
        if agent.reclaimed_by & self.owners():
            return NOTHING
        own_revocable = {kind.name for kind in agent.total.scalars if kind.revocable}
        spare = {
            kind: amount - cut.scalars.get(kind, 0)
            for kind, amount in agent.free.scalars.items()
            if is_plain(kind) and not kind.has_disk_info and kind.name not in own_revocable
        }
        most = vectors.least(self.lendable(), self._quotas.room_to_borrow(client.role))
        return vectors.clip(Resources(spare), vectors.beyond(most, vectors.measure(cut)[1] + spent))


def _as_revocable(resources: Resources) -> Resources:
    return resources.map_kinds(lambda kind: kind.as_revocable if kind in resources.scalars else kind)
