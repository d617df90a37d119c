"""Taking back what was lent, for the owner of a guarantee or for the request that it was set aside for."""

from collections import Counter
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator.requests.reading import Request
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Allocation, Client, Grant
from offerd.allocator.state.roles import Role
from offerd.allocator.state.vectors import Packed
from offerd.allocator.victims import choose_victims

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts

FREE_LOOKS = 256
SECONDS_PER_LOOK = 0.00002  # The pause after looking at many agents and loans, which keeps that to a few % of a core.


class Lender:
    def __init__(self, parts: "Parts") -> None:
        self._parts, self._lanes, self._ledger = parts, parts.lanes, parts.ledger
        self.victims: list[Allocation] = []  # The listener has not been told of these.
        self.next_time = inf
        self._not_before = -inf
        self._looks = 0
        self._reclaimers = 0  # The clients that may be in an agent's `reclaimed_by`.

        # Of the reckoning at hand.
        self._coming: Counter[Agent] = Counter()  # Held by tasks that are being killed.
        self._promised: Counter[Agent] = Counter()  # Of what is free or coming, to the owners seen so far.

    def reclaim(self) -> None:
        parts, now = self._parts, self._parts.agenda.now
        self.next_time = inf
        if len(self._ledger.loans) == len(self._ledger.doomed):
            return
        owners = parts.cutter.owners()
        if not (owners or parts.planner.plans):
            return
        if now < self._not_before:
            self.next_time = self._not_before
            return
        self._looks = len(self._ledger.doomed) - FREE_LOOKS
        for allocation in self._ledger.doomed:
            self._coming[allocation.agent] += allocation.lent + allocation.firm
        self._for_plans(owners)
        self._for_owners(owners)
        self._coming, self._promised = Counter(), Counter()
        self._not_before = now + self._looks * SECONDS_PER_LOOK

    def forget(self, client: Client) -> None:
        """Its bit will be another client's."""
        if self._reclaimers & client.mask:
            self._reclaimers ^= client.mask
            for agent in self._parts.survey.agents.values():
                agent.reclaimed_by = without(agent.reclaimed_by, client.mask)

    def _for_plans(self, owners: int) -> None:
        parts = self._parts
        parts.planner.plan_gangs(owners)
        for client, plan in list(parts.planner.plans.items()):
            request = plan.request
            seen_to = client.mask & owners and not request.is_gang
            if not (plan.short or plan.reclaimed or seen_to) and parts.matcher.has_room(request):
                plan.reclaimed = True
                for agent, slots in list(plan.slots.items()):
                    self._clear_slots(request, agent, slots)

    def _for_owners(self, owners: int) -> None:
        parts = self._parts
        slack = {role: role.slack for role in parts.quotas.owed.roles}
        for client in parts.demand.members(owners):
            self._looks += 1
            claim = self._claim(client, slack) & self._lanes.support(parts.roles.root.borrowed)
            for request in parts.board.open.by_client.get(client, ()):
                if request.search is None and not request.is_gang and claim & self._lanes.support(request.need):
                    claim = self._for_request(request, claim)
            if claim and client.mask & parts.demand.offerable:
                claim = self._for_offers(client, claim)
            self._unclaim(client, slack, claim)

    def _claim(self, client: Client, slack: dict[Role, Packed]) -> Packed:
        """Take what it can use of the slack that other owners have left."""
        room, claim = self._parts.quotas.room(client.role), 0
        for role in reversed(client.role.ruled):
            if part := self._lanes.least(slack.get(role, 0), room - claim):
                slack[role] -= part
                claim += part
        return claim

    def _unclaim(self, client: Client, slack: dict[Role, Packed], unused: Packed) -> None:
        for role in client.role.ruled:
            if role in slack:
                slack[role] += (part := self._lanes.least(unused, role.slack - slack[role]))
                unused -= part

    def _for_request(self, request: Request, claim: Packed) -> Packed:
        """Make room for whole slots, where that is nearest to done. Returns what is left of the claim."""
        parts, lanes, client = self._parts, self._lanes, request.client
        self._looks += len(self._ledger.loans)
        lending = {
            loan.agent: None for loan in reversed(self._ledger.loans) if parts.survey.reaches(request, loan.agent)
        }
        # The first slot decides where the others of one `same` go.
        missing = 1 if request.same is not None and request.same_value is None else request.missing
        room, values = parts.quotas.room(client.role) + client.role.path[-2].reserved, set()
        for killing in (False, True):
            for agent in lending:
                value = agent if request.distinct is None else agent.facts.values[request.distinct]
                while missing and value not in values and claim & lanes.support(request.need):
                    if not (lanes.fits(request.need, room) and self._has_slot(request, agent, killing)):
                        break
                    self._clear_slots(request, agent, 1)
                    missing, room, claim = missing - 1, room - request.need, lanes.beyond(claim, request.need)
                    if request.distinct is not None:
                        values.add(value)
        return claim

    def _has_slot(self, request: Request, agent: Agent, killing: bool) -> bool:
        self._looks += 10
        cutter, client = self._parts.cutter, request.client
        loans = [loan for loan in self._loans_on(agent) if loan.client is not client] if killing else []
        coming = self._coming[agent] + sum(cutter.recallable(client, loan) for loan in loans)
        pool = cutter.usable(client, agent, agent.free + self._lanes.resources(coming))
        enough = self._lanes.fits(request.need + self._promised[agent], self._lanes.measure(pool)[0])
        return enough and request.slot.count(pool) > 0

    def _clear_slots(self, request: Request, agent: Agent, slots: int) -> None:
        self._promised[agent] += request.need * slots
        if agent.lent:
            free = self._lanes.measure(self._parts.cutter.usable(request.client, agent, agent.free))[0]
            lacking = self._lanes.beyond(self._promised[agent], free + self._coming[agent])
            loans = self._loans_on(agent)
            self._take_back(request.client, lacking, sorted(loans, key=lambda loan: loan.client is request.client))

    def _for_offers(self, client: Client, claim: Packed) -> Packed:
        """A guarantee is an amount, on whichever agents. Returns what could not be had."""
        lanes = self._lanes
        for agent in self._parts.survey.agents.values():
            self._looks += 1
            if agent.free_firm or agent in self._coming:
                claim = self._promise(client, agent, claim)
                if not claim:
                    return 0
        self._looks += len(self._ledger.loans)
        loans = [loan for loan in reversed(self._ledger.loans) if loan.lent & lanes.support(claim)]
        loans = [loan for loan in loans if loan.client is not client and self._could_use(client, loan.agent)]
        for loan in self._take_back(client, claim, loans):
            claim = self._promise(client, loan.agent, claim)
        return claim

    def _promise(self, client: Client, agent: Agent, claim: Packed) -> Packed:
        spare = self._lanes.beyond(agent.free_firm + self._coming[agent], self._promised[agent])
        if (part := self._lanes.least(spare, claim)) and self._could_use(client, agent):
            self._promised[agent] += part
            return claim - part
        return claim

    def _could_use(self, client: Client, agent: Agent) -> bool:
        cutter = self._parts.cutter
        return bool(agent.active and cutter.allowed(agent, client.mask) and cutter.admits(client, agent))

    def _loans_on(self, agent: Agent) -> list[Grant]:
        return [loan for loan in agent.loans() if loan not in self._ledger.doomed]

    def _take_back(self, client: Client, lacking: Packed, youngest_first: list[Grant]) -> list[Grant]:
        doomed, cutter = self._ledger.doomed, self._parts.cutter
        gains = {loan: cutter.recallable(client, loan) for loan in youngest_first if loan not in doomed}
        offers, allocations = choose_victims(self._lanes, lacking, gains)
        self._parts.desk.rescind(offers)
        for allocation in allocations:
            doomed[allocation] = None
            self._coming[allocation.agent] += allocation.lent + allocation.firm
        self.victims += allocations
        loans: list[Grant] = [*offers, *allocations]
        for loan in loans:
            loan.agent.reclaimed_by |= client.mask
            self._reclaimers |= client.mask
        return loans
