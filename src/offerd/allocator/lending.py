"""Taking back the loans that a guarantee's owner or a hold wants. `stages/loans.py` says what may be borrowed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import inf
from typing import TypeVar

from offerd.allocator.holds import HoldGranter, Holds
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Allocation, Client, Grant, Hold, Lack, Offer, Request, Role
from offerd.allocator.state.structures.vectors import Vector, Vectors
from offerd.wire.steps import Job

SECONDS_PER_LOOK = 0.00002  # The pause after looking at many agents and loans, which keeps that to a few % of a core.
FREE_LOOKS = 256  # This many cause no pause.
LOOKS_PER_STEP = 2000
PLAN_STEP_LOOKS = 100
G = TypeVar("G", bound=Grant)


class Lending:
    def __init__(self, state: State, stages: Stages, holds: Holds, granter: HoldGranter) -> None:
        self._state, self._stages, self._holds, self._granter = state, stages, holds, granter
        self._clients, self._root = state.clients, state.roles.root
        self.next_time = inf
        self.is_due = False  # Something has changed since the last pass began. The loop sets it.
        self._not_before = -inf
        self._reclaimers = 0  # The clients that may be in an agent's `reclaimed_by`.
        self._was_unlent: Vector = 0  # The result of `_unlent` at the end of the last slice.

    def rescan_if_more_to_lend(self) -> None:
        if self._root.capped_lanes and not self._state.vectors.fits(self._unlent(), self._was_unlent):
            self._state.queue.rescan(self, self._unlent, paced=True)

    def reclaim(self) -> None:
        """Take back the loans that owners and complete holds want. Call this at the end of each slice."""
        state, now = self._state, self._state.time.now
        self.next_time = inf
        has_loans = len(state.ledger.loans) != len(state.ledger.preempted)
        may_begin = has_loans and self.is_due and self not in state.jobs
        if may_begin and (self._stages.loans.owners() or self._holds.lacking_loans):
            if now < self._not_before:
                self.next_time = self._not_before
            else:
                self.is_due = False
                state.jobs.start(self, self._reclaim())
        self._was_unlent = self._unlent()

    def _reclaim(self) -> Job:
        reclaim, paused_at = Reclaim(self._state, self._stages), 0
        for _ in self._serve_all(reclaim):
            self._reclaimers |= reclaim.reclaimers
            if reclaim.looks > paused_at + LOOKS_PER_STEP:
                yield None
                reclaim.catch_up()
                paused_at = reclaim.looks
        self._not_before = self._state.time.now + (reclaim.looks - FREE_LOOKS) * SECONDS_PER_LOOK

    def _serve_all(self, reclaim: "Reclaim") -> Iterator[None]:
        """Yield wherever the pass may pause."""
        for client in self._owners(self._clients.requesting):
            for _ in self._granter.for_owner(client):
                reclaim.looks += PLAN_STEP_LOOKS
                yield None
        for hold in list(self._holds.lacking_loans):
            if hold in self._holds.lacking_loans:
                reclaim.for_hold(hold)
                yield None
        reclaim.begin_owners()
        for client in self._owners(-1):
            reclaim.for_owner(client)
            yield None

    def _owners(self, among: int) -> Iterator[Client]:
        """Yield those that are owners now, and still are when their turn comes."""
        for client in list(self._clients.members(self._stages.loans.owners() & among)):
            if client in client.role.own.clients and client.mask & self._stages.loans.owners():
                yield client

    def forget(self, client: Client) -> None:
        """Clear the bit of a removed client, before another client gets it."""
        if self._reclaimers & client.mask:
            self._reclaimers ^= client.mask
            for agent in self._state.agents.by_id.values():
                agent.reclaimed_by = without(agent.reclaimed_by, client.mask)

    def _unlent(self) -> Vector:
        """Return what guarantees have kept out of offers, and a borrower could have now."""
        lanes, clients = self._root.capped_lanes, self._clients
        has_borrowers = lanes and clients.borrowers & clients.offerable | self._state.requests.preemptible.mask
        return self._stages.loans.lendable() & lanes if has_borrowers else 0


class Reclaim:
    """One pass over all who want loans back. Offers go first, and then as few tasks as will do, youngest first."""

    def __init__(self, state: State, stages: Stages) -> None:
        self._state, self._stages = state, stages
        self._vectors, self._ledger, self._quotas = state.vectors, state.ledger, state.quotas
        self.reclaimers = 0  # The clients that took something back.
        self.looks = len(state.ledger.preempted)  # A measure of the work done.
        self._promised: Counter[Agent] = Counter()  # What is free or coming, and went to the clients seen so far.
        self._coming: Counter[Agent] = Counter()  # What tasks that are being killed will free.
        self._unclaimed: dict[Role, Vector] = {}  # What the owners so far have left of each unmet guarantee.
        self.catch_up()

    def catch_up(self) -> None:
        """After a pause, tasks may have ended, and what was promised may have been handed out."""
        least = self._vectors.least
        self._coming.clear()
        for allocation in self._ledger.preempted:
            self._coming[allocation.agent] += allocation.lent + allocation.plain
        for agent, promised in self._promised.items():
            self._promised[agent] = least(promised, agent.free_size + self._coming[agent])
        self._unclaimed = {role: least(it, role.unmet_own) for role, it in self._unclaimed.items()}

    def for_hold(self, hold: Hold) -> None:
        self.looks += 1
        if self._stages.cut.has_quota_for(hold.request):
            for agent, held in list(hold.agents.items()):
                self._clear_slots(hold.request, agent, held.slots)

    def begin_owners(self) -> None:
        """Call this after the holds, whose rescinded offers may have left more of a guarantee unmet."""
        self._unclaimed = {role: role.unmet_own for role in self._quotas.below_guarantee.roles}

    def for_owner(self, client: Client) -> None:
        state = self._state
        self.looks += 1
        claim = self._claim(client) & self._vectors.lanes_of(state.roles.root.borrowed)
        for request in state.requests.open.by_client.get(client, ()):
            if request.search is None and not request.is_gang and claim & self._vectors.lanes_of(request.need):
                claim = self._for_request(request, claim)
        if claim and client.mask & state.clients.offerable:
            claim = self._for_offers(client, claim)
        self._unclaim(client, claim)

    def _claim(self, client: Client) -> Vector:
        """Take what the client can use of the unmet guarantees on its path that other owners have left."""
        room, claim = self._quotas.room(client.role), 0
        for role in reversed(client.role.quota_path):
            if part := self._vectors.least(self._unclaimed.get(role, 0), room - claim):
                self._unclaimed[role] -= part
                claim += part
        return claim

    def _unclaim(self, client: Client, unused: Vector) -> None:
        for role in client.role.quota_path:
            if role in self._unclaimed:
                self._unclaimed[role] += (part := self._vectors.least(unused, role.unmet_own - self._unclaimed[role]))
                unused -= part

    def _for_request(self, request: Request, claim: Vector) -> Vector:
        """Make room for whole slots, first where no further task must die. Return what is left of the claim."""
        vectors, client, loans = self._vectors, request.client, self._ledger.loans
        self.looks += len(loans)
        lenders = {it.agent: None for it in reversed(loans) if self._stages.feasibility.reaches(request, it.agent)}
        binding = self._state.holds.binding
        lenders = {agent: None for agent in lenders if not (agent.holds and binding(agent, client, request))}
        # Under `same`, the first slot decides where the others go.
        missing = 1 if request.same is not None and request.same_value is None else request.missing
        missing = max(missing - sum([hold.lack is Lack.LOANS for hold in request.holds]), 0)
        room, values = self._quotas.room(client.role) + client.role.top.reserved, set()
        for killing in (False, True):
            for agent in lenders:
                value = agent if request.distinct is None else agent.facts.values[request.distinct]
                while missing and value not in values and claim & vectors.lanes_of(request.need):
                    if not (vectors.fits(request.need, room) and self._has_slot(request, agent, killing)):
                        break
                    self._clear_slots(request, agent, 1)
                    missing, room, claim = missing - 1, room - request.need, vectors.beyond(claim, request.need)
                    if request.distinct is not None:
                        values.add(value)
        return claim

    def _has_slot(self, request: Request, agent: Agent, killing: bool) -> bool:
        self.looks += 10
        client = request.client
        loans = [loan for loan in self._loans_on(agent) if loan.client is not client] if killing else []
        coming = self._coming[agent] + sum(self._quotas.recallable(client, loan) for loan in loans)
        pool = self._stages.cut.usable(client, agent, agent.free + self._vectors.to_resources(coming))
        enough = self._vectors.fits(request.need + self._promised[agent], self._vectors.measure(pool)[0])
        return enough and request.slot.count(pool) > 0

    def _clear_slots(self, request: Request, agent: Agent, slots: int) -> None:
        self._promised[agent] += request.need * slots
        if agent.lent:
            free = self._vectors.measure(self._stages.cut.usable(request.client, agent, agent.free))[0]
            lacking = self._vectors.beyond(self._promised[agent], free + self._coming[agent])
            own_last = sorted(self._loans_on(agent), key=lambda loan: loan.client is request.client)
            self._take_back(request.client, lacking, own_last, whole=True)

    def _for_offers(self, client: Client, claim: Vector) -> Vector:
        """Make room for the claimed amount, on whichever agents. Return what could not be had."""
        for agent in self._state.agents.by_id.values():
            self.looks += 1
            if agent.free_plain or agent in self._coming:
                claim = self._promise(client, agent, claim)
                if not claim:
                    return 0
        self.looks += len(self._ledger.loans)
        lanes, may_use = self._vectors.lanes_of(claim), self._stages.eligible.may_use
        loans = [loan for loan in reversed(self._ledger.loans) if loan.lent & lanes]
        loans = [loan for loan in loans if loan.client is not client and may_use(client, loan.agent)]
        for loan in self._take_back(client, claim, loans):
            claim = self._promise(client, loan.agent, claim)
        return claim

    def _promise(self, client: Client, agent: Agent, claim: Vector) -> Vector:
        spare = self._vectors.beyond(agent.free_plain + self._coming[agent], self._promised[agent])
        if (part := self._vectors.least(spare, claim)) and self._stages.eligible.may_use(client, agent):
            self._promised[agent] += part
            return claim - part
        return claim

    def _loans_on(self, agent: Agent) -> list[Grant]:
        return [loan for loan in agent.loans() if loan not in self._ledger.preempted]

    def _take_back(
        self, client: Client, lacking: Vector, youngest_first: list[Grant], *, whole: bool = False
    ) -> list[Grant]:
        preempted = self._ledger.preempted
        loans = [loan for loan in youngest_first if loan not in preempted]
        gains = {loan: loan.size if whole else self._quotas.recallable(client, loan) for loan in loans}
        offers, allocations = _choose_victims(self._vectors, lacking, gains)
        self._stages.commit.rescind(offers)
        for allocation in allocations:
            self._stages.commit.preempt(allocation)
            self._coming[allocation.agent] += allocation.lent + allocation.plain
        loans = [*offers, *allocations]
        for loan in loans:
            loan.agent.reclaimed_by |= client.mask
            self.reclaimers |= client.mask
        return loans


def _choose_victims(
    vectors: Vectors, lacking: Vector, gains: Mapping[Grant, Vector]
) -> tuple[list[Offer], list[Allocation]]:
    """`gains` has what each loan would free, youngest first."""
    offers, lacking = _cover(vectors, lacking, gains, Offer)
    allocations, uncovered = _cover(vectors, lacking, gains, Allocation)
    total, victims = sum(gains[allocation] for allocation in allocations), []
    for allocation in reversed(allocations):  # Spare those that a larger one, chosen after them, has made needless.
        if vectors.fits(lacking - uncovered, total - gains[allocation]):
            total -= gains[allocation]
        else:
            victims.append(allocation)
    return offers, victims[::-1]


def _cover(vectors: Vectors, lacking: Vector, gains: Mapping[Grant, Vector], sort: type[G]) -> tuple[list[G], Vector]:
    """Return the first loans of this type that cover what is lacking, and what they leave uncovered."""
    chosen = []
    for loan, gain in gains.items():
        if not lacking:
            break
        if isinstance(loan, sort) and (rest := vectors.beyond(lacking, gain)) != lacking:
            chosen.append(loan)
            lacking = rest
    return chosen, lacking
