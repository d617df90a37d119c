"""What may be lent, and when it is taken back. An *owner* is a client that wants its role's unmet guarantee."""

from math import inf

from offerd.allocator.holds.manager import Holds
from offerd.allocator.lending.reclaim import Reclaim
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Allocation, Client
from offerd.allocator.state.structures.vectors import Vector, is_plain
from offerd.model.resources.algebra import NOTHING, Resources

SECONDS_PER_LOOK = 0.00002  # The pause after looking at many agents and loans, which keeps that to a few % of a core.
FREE_LOOKS = 256  # This many cause no pause.


class Lending:
    def __init__(self, state: State, stages: Stages, holds: Holds) -> None:
        self._state, self._stages, self._holds = state, stages, holds
        self._clients, self._root = state.clients, state.roles.root
        self.victims: list[Allocation] = []  # To be preempted. The listener has not been told of them yet.
        self.next_time = inf
        self._not_before = -inf
        self._reclaimers = 0  # The clients that may be in an agent's `reclaimed_by`.
        self._was_unlent: Vector = 0  # The result of `_unlent` at the end of the last slice.

    def loan_for(self, client: Client, agent: Agent, cut: Resources) -> Resources:
        """Return what the client may borrow of what is free besides its cut, marked revocable."""
        vectors, quotas = self._state.vectors, self._state.quotas
        # A hold that is complete is about to be answered, so nothing more of it is lent.
        kept_free = self._state.holds.short_agents(agent.held_for) if agent.held_for else self._root.unmet_below
        if quotas.awaiting_agents or not kept_free or agent.reclaimed_by & self._owners():
            return NOTHING
        own_revocable = {kind.name for kind in agent.total.scalars if kind.revocable}
        spare = {
            kind: amount - cut.scalars.get(kind, 0)
            for kind, amount in agent.free.scalars.items()
            if is_plain(kind) and not kind.has_disk_info and kind.name not in own_revocable
        }
        most = vectors.least(self._lendable(), quotas.room_to_borrow(client.role))
        room = vectors.beyond(most, vectors.measure(cut)[1])
        return vectors.clip(Resources(spare), room).map_kinds(lambda kind: kind.as_revocable)

    def rescan_if_more_to_lend(self) -> None:
        if (unlent := self._unlent()) and not self._state.vectors.fits(unlent, self._was_unlent):
            self._state.queue.rescan(self, self._unlent, paced=True)

    def reclaim(self) -> None:
        """Take back the loans that owners and complete holds want. Call this at the end of each slice."""
        state, now = self._state, self._state.time.now
        self.next_time = inf
        has_loans = len(state.ledger.loans) != len(state.ledger.preempted)
        if has_loans and ((owners := self._owners()) or state.holds.by_client):
            if now < self._not_before:
                self.next_time = self._not_before
            else:
                reclaim = Reclaim(state, self._stages)
                reclaim.for_holds(self._holds, owners)
                reclaim.for_owners(owners)
                self.victims += reclaim.victims
                self._reclaimers |= reclaim.reclaimers
                self._not_before = now + (reclaim.looks - FREE_LOOKS) * SECONDS_PER_LOOK
        self._was_unlent = self._unlent()

    def forget(self, client: Client) -> None:
        """Clear the bit of a removed client, before another client gets it."""
        if self._reclaimers & client.mask:
            self._reclaimers ^= client.mask
            for agent in self._state.agents.by_id.values():
                agent.reclaimed_by = without(agent.reclaimed_by, client.mask)

    def _owners(self) -> int:
        clients = self._clients
        return clients.wanting & self._state.quotas.below_guarantee.mask & (clients.offerable | clients.requesting)

    def _lendable(self) -> Vector:
        """Return what is free in the cluster, less what owners want."""
        quotas, owners = self._state.quotas, self._owners()
        wanted = sum(role.unmet_own for role in quotas.below_guarantee.roles if role.mask & owners) if owners else 0
        return self._state.vectors.beyond(quotas.unconsumed(), self._root.borrowed + wanted)

    def _unlent(self) -> Vector:
        """Return what guarantees have kept out of offers, and a borrower could have now."""
        lanes = self._root.capped_lanes
        return self._lendable() & lanes if lanes and self._clients.borrowers & self._clients.offerable else 0
