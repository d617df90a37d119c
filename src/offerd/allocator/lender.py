"""Taking back what was lent: offers first, then as few tasks as will do, youngest first."""

from collections.abc import Iterable
from math import inf

from offerd.allocator.agenda import Agenda
from offerd.allocator.cutter import Cutter
from offerd.allocator.demand import Demand
from offerd.allocator.desk import Desk
from offerd.allocator.lanes import Lanes, Packed
from offerd.allocator.ledger import Ledger
from offerd.allocator.matcher import Matcher
from offerd.allocator.plan import Plan
from offerd.allocator.planner import Planner
from offerd.allocator.quota import Quotas
from offerd.allocator.records import Agent, Client, Grant, Holding, Offer
from offerd.allocator.survey import Survey
from offerd.allocator.tree import Role

FREE_LOOKS = 256
SECONDS_PER_LOOK = 0.00002  # The pause after looking at many agents and loans, which keeps that to a few % of a core.


class Lender:
    def __init__(
        self,
        lanes: Lanes,
        demand: Demand,
        quotas: Quotas,
        ledger: Ledger,
        agenda: Agenda,
        desk: Desk,
        cutter: Cutter,
        survey: Survey,
        planner: Planner,
        matcher: Matcher,
    ) -> None:
        self._lanes, self._demand, self._quotas, self._ledger, self._agenda = lanes, demand, quotas, ledger, agenda
        self._desk, self._cutter, self._survey, self._planner, self._matcher = desk, cutter, survey, planner, matcher
        self.victims: list[Holding] = []  # The listener has not been told of these.
        self.next_time = inf
        self._not_before = -inf
        self._looks = 0

    def reclaim(self) -> None:
        self.next_time = inf
        if len(self._ledger.loans) == len(self._ledger.doomed):
            return
        self._planner.plan_for_owners()
        for plan in list(self._planner.plans.values()):
            if not (plan.short or plan.reclaimed) and self._matcher.has_room(plan.request):
                self._reclaim_for_plan(plan)
        if not (owners := self._demand.wanting & self._demand.offerable & self._quotas.owed.mask):
            return
        if self._agenda.now < self._not_before:
            self.next_time = self._not_before
            return
        self._looks = -FREE_LOOKS
        self._reclaim_for_owners(owners)
        self._not_before = self._agenda.now + self._looks * SECONDS_PER_LOOK

    def _reclaim_for_plan(self, plan: Plan) -> None:
        plan.reclaimed = True
        lanes, request = self._lanes, plan.request
        for agent, slots in list(plan.slots.items()):
            if agent.lent:
                free = request.slot.take(self._cutter.usable(request.client, agent, agent.free), slots)
                loans = [grant for grant in (*reversed(agent.offers), *reversed(agent.holdings)) if grant.lent]
                coming = sum(loan.lent for loan in loans if loan in self._ledger.doomed)
                self._take_back(lanes.beyond(request.need * slots, lanes.measure(free)[0] + coming), loans)

    def _reclaim_for_owners(self, owners: int) -> None:
        lanes = self._lanes
        slack = {role: role.slack for role in self._quotas.owed.roles}
        promised: dict[Agent, Packed] = {}  # Of what is free or coming, to the owners before this one.
        for client in self._demand.members(owners):
            self._looks += 1
            wanted = self._claim(client, slack) & lanes.support(client.role.path[-1].borrowed)
            if wanted and (lacking := self._lacking(client, wanted, promised)):
                self._looks += len(self._ledger.loans)
                loans = (it for it in reversed(self._ledger.loans) if it.client is not client)
                for loan in self._take_back(lacking, [loan for loan in loans if self._could_use(client, loan.agent)]):
                    promised[loan.agent] = promised.get(loan.agent, 0) + (part := lanes.least(loan.lent, lacking))
                    lacking -= part

    def _claim(self, client: Client, slack: dict[Role, Packed]) -> Packed:
        """What it can claim of the slack that other owners have left."""
        room, claim = self._quotas.room(client.role), 0
        for role in reversed(client.role.ruled):
            if part := self._lanes.least(slack.get(role, 0), room - claim):
                slack[role] -= part
                claim += part
        return claim

    def _lacking(self, client: Client, wanted: Packed, promised: dict[Agent, Packed]) -> Packed:
        """What is left of `wanted` after all that is free, or about to be, where the client could use it."""
        lanes = self._lanes
        coming: dict[Agent, Packed] = {}
        for holding in self._ledger.doomed:
            coming[holding.agent] = coming.get(holding.agent, 0) + holding.lent
        support = lanes.support(wanted)
        for agent in self._survey.agents.values():
            self._looks += 1
            if (there := agent.free_firm + coming.get(agent, 0) & support) and self._could_use(client, agent):
                part = lanes.least(lanes.beyond(there, promised.get(agent, 0)), wanted)
                promised[agent] = promised.get(agent, 0) + part
                if not (wanted := wanted - part):
                    break
        return wanted

    def _could_use(self, client: Client, agent: Agent) -> bool:
        return bool(agent.active and self._cutter.allowed(agent, client.mask) and self._cutter.admits(client, agent))

    def _take_back(self, lacking: Packed, youngest_first: list[Grant]) -> list[Grant]:
        doomed = self._ledger.doomed
        offers, lacking = self._enough(lacking, (loan for loan in youngest_first if isinstance(loan, Offer)))
        running = (loan for loan in youngest_first if isinstance(loan, Holding) and loan not in doomed)
        holdings = self._fewest(lacking, self._enough(lacking, running)[0])
        self._desk.rescind(offer for offer in offers if isinstance(offer, Offer))
        for holding in holdings:
            if isinstance(holding, Holding):
                doomed[holding] = None
                self.victims.append(holding)
        return offers + holdings

    def _enough(self, lacking: Packed, loans: Iterable[Grant]) -> tuple[list[Grant], Packed]:
        """The first loans that cover what is lacking, and what they leave uncovered."""
        chosen = []
        for loan in loans:
            if not lacking:
                break
            if (rest := self._lanes.beyond(lacking, loan.lent)) != lacking:
                chosen.append(loan)
                lacking = rest
        return chosen, lacking

    def _fewest(self, lacking: Packed, chosen: list[Grant]) -> list[Grant]:
        """Spare those that a larger one, chosen after them, has made needless."""
        total = sum(loan.lent for loan in chosen)
        goal, kept = self._lanes.least(lacking, total), []
        for loan in reversed(chosen):
            if self._lanes.fits(goal, total - loan.lent):
                total -= loan.lent
            else:
                kept.append(loan)
        return kept[::-1]
