"""Setting resources aside, so that small tasks do not starve a gang or a large slot.

A plan is made when a waiting request is about to be overtaken. It names agents enough for the whole request, and no
agent is in two plans, so no plan ever waits for another.
"""

from collections.abc import Iterable
from functools import cache
from math import inf

from offerd.allocator.holds.agent_choice import Chooser
from offerd.allocator.requests.feasibility import Survey
from offerd.allocator.requests.reading import Request
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.stages.order import Precedence
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand, switched, without
from offerd.allocator.state.holds import Plan
from offerd.allocator.state.ledger import Ledger
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Client, Framework
from offerd.allocator.state.request_index import Board
from offerd.allocator.state.vectors import Lanes
from offerd.model.resources.algebra import Resources

MAX_PLANS = 32
MAX_ATTEMPTS = 4  # At plans, for one offer.
PAUSE_SECONDS = 600.0  # After a timeout or a declined answer.
FIRST_PATIENCE_INTERVALS = 10
RETRY_SECONDS_PER_AGENT = 0.0001  # Keeps fruitless searches to a few hundredths of a core.


class Planner:
    def __init__(
        self,
        settings: AllocatorSettings,
        lanes: Lanes,
        demand: Demand,
        quotas: Quotas,
        ledger: Ledger,
        agenda: Agenda,
        precedence: Precedence,
        cutter: Cutter,
        survey: Survey,
        board: Board,
    ) -> None:
        self._settings, self._lanes, self._demand, self._quotas, self._ledger = settings, lanes, demand, quotas, ledger
        self._agenda, self._precedence, self._cutter, self._survey = agenda, precedence, cutter, survey
        self._open, self.plans = board.open.by_client, cutter.plans
        self.chooser = Chooser(lanes, cutter, survey)
        self.unplanned = 0  # Clients with a request that waits, and no plan.
        self._put_off = 0  # Those that could not have one, until `_retry_at`.
        self._hopeless = 0  # Until agents change.
        self._retry_at = inf
        self._review_at: float | None = inf  # Of the first plan that is due. None if plans have changed since.

    def follow(self, client: Client) -> None:
        """One of its requests began or ceased to wait."""
        self.unplanned = switched(self.unplanned, client.mask, client in self._open and client not in self.plans)

    def agents_changed(self) -> None:
        self._survey.generation += 1
        if self._hopeless:
            self._put_off_for_now(self._hopeless)
            self._hopeless = 0

    def guard(self, agent: Agent, winner: Client, served: Request | None) -> bool:
        """The winner is about to be offered the agent. True if that made a plan that takes the agent in."""
        field, before = self.unplanned, agent.plan
        if served is not None and self._waiting(winner) in (served, None):
            field = without(field, winner.mask)
        rival_of_all = winner.mask if served is not None or not winner.mask & self._demand.idle else 0
        for _ in range(MAX_ATTEMPTS):
            if not field or agent.plan is not before:
                break
            if not (client := self._precedence.first(field | rival_of_all)[0]).mask & field:
                kin = field & top.mask if (top := winner.role.path[-2]).guarantee else 0
                if not (kin and self._yields_to(winner, client := self._precedence.first(kin)[0])):
                    break
            if not self._yields_to(client, winner):
                self._attempt(client, [agent])
            field = without(field & self.unplanned, client.mask)
        if field.bit_count() > MAX_ATTEMPTS:  # So many wait that they are not considered at every offer.
            self._put_off_for_now(field)
        return agent.plan is not before and agent.plan is not None

    def plan_gangs(self, owners: int) -> None:
        """A gang within a guarantee need not be overtaken first, since what it lacks may be lent."""
        for client in self._demand.members(self.unplanned & owners):
            if (request := self._waiting(client)) is not None and request.is_gang:
                self._attempt(client, [])

    def visible(self, agent: Agent) -> Resources:
        """What is free, without what is set aside."""
        if (plan := agent.plan) is None:
            return agent.free
        pool = self._cutter.usable(plan.request.client, agent, agent.free)
        return agent.free - (agent.free & plan.request.slot.take(pool, plan.slots[agent]))

    def update(self, plan: Plan, agent: Agent) -> None:
        slot, slots, pool = plan.request.slot, plan.slots[agent], self.chooser.obtainable(plan.request, agent)
        firm = self._lanes.measure(slot.take(pool, slots))[1]
        if not self._lanes.fits(firm, plan.aside.get(agent, firm)):
            plan.progressed.add(agent)
        plan.set_aside(agent, firm)
        plan.reclaimed = False
        if slot.count(pool) < slots:
            plan.short[agent] = None
        else:
            plan.short.pop(agent, None)

    def swap_in(self, plan: Plan, agent: Agent, free_slots: int) -> None:
        """Slots that are free now take the place of some that the plan still waits for."""
        request = plan.request
        if agent.plan not in (None, plan) or request.placement().site_key(agent) != plan.site:
            return
        twin = None if request.distinct is None else plan.by_value.get(agent.facts.values[request.distinct])
        while plan.short and (spare := min(free_slots, request.most_per_agent) - plan.slots.get(agent, 0)) > 0:
            if (other := twin or next(reversed(plan.short))) not in plan.short or other is agent:
                return
            lacking = plan.slots[other] - request.slot.count(self.chooser.obtainable(request, other))
            moved = max(0, min(spare, lacking))
            self._assign(plan, other, plan.slots[other] - moved)
            self._assign(plan, agent, plan.slots.get(agent, 0) + moved)

    def drop(self, plan: Plan) -> None:
        client = plan.request.client
        del self.plans[client]
        self._review_at = None
        for agent in list(plan.slots):
            self._assign(plan, agent, 0)
        self._quotas.loosen(client.role)
        self.follow(client)

    def pause(self, framework: Framework) -> None:
        framework.nothing_aside_until = self._agenda.now + PAUSE_SECONDS
        for client in framework.clients.values():
            if client in self.plans:
                self.drop(self.plans[client])

    def review(self) -> None:
        if self.next_time() > (now := self._agenda.now):
            return
        if self._retry_at <= now:
            for client in self._demand.members(self._put_off & self._demand.asking):
                self.follow(client)
            self._put_off, self._retry_at, self.chooser.examined = 0, inf, 0
        for client, plan in list(self.plans.items()) if self.next_time() <= now else ():
            if self.plans.get(client) is not plan or plan.next_time() > now:
                continue
            if plan.ends_at <= now:
                self.pause(client.framework)
            else:
                self._leave_stuck_agents(plan)

    def next_time(self) -> float:
        if self._review_at is None:
            self._review_at = min([plan.next_time() for plan in self.plans.values()], default=inf)
        return min(self._retry_at, self._review_at)

    def _waiting(self, client: Client) -> Request | None:
        requests = self._open.get(client, ())
        return next((it for it in requests if it.search is None and not self._survey.is_hopeless(it)), None)

    def _yields_to(self, client: Client, winner: Client) -> bool:
        """It has its part of a guarantee that the two share, and the winner has not."""
        demand, delegation, top = self._demand, self._cutter.delegation, client.role.path[-2]
        if not (top.children and top.guarantee and winner.mask & top.mask):
            return False
        claimants = without(demand.offerable, demand.idle) | demand.asking
        # Either may be idle or suppressed, and has no part to be reckoned unless it counts as a claimant.
        has_its_part = delegation.left(client.role, claimants | client.mask) == 0
        return has_its_part and bool(delegation.left(winner.role, claimants | winner.mask))

    def _attempt(self, client: Client, likely: list[Agent]) -> None:
        if (request := self._waiting(client)) is None:
            self.unplanned = without(self.unplanned, client.mask)
            self._hopeless |= client.mask
        elif not self._may_set_aside(request):
            self._put_off_for_now(client.mask)
        elif not self._make_room(client):
            self._put_off_for_now(self.unplanned)
        else:
            now, patience = self._agenda.now, FIRST_PATIENCE_INTERVALS * self._settings.allocation_interval
            plan = Plan(request, None, now + self._settings.set_aside_timeout, patience, now)
            if not self._place(plan, likely) and not request.hopeless:
                self._put_off_for_now(client.mask)

    def _may_set_aside(self, request: Request) -> bool:
        client, need = request.client, request.need * request.at_once
        # A pause does not keep an owner from its guarantee, where only borrowers are in the way.
        entitled = self._lanes.support(self._quotas.entitlement(client.role))
        by_right = need & entitled & self._lanes.support(client.role.path[-1].borrowed)
        paused = client.framework.nothing_aside_until > self._agenda.now
        return bool(by_right or not paused) and self._quotas.could_allow(client, need)

    def _make_room(self, client: Client) -> bool:
        if len(self.plans) >= MAX_PLANS:
            if (behind := next((it for it in self.plans.values() if self._may_displace(client, it)), None)) is None:
                return False
            self._displace(behind)
        return True

    def _may_displace(self, client: Client, plan: Plan) -> bool:
        """In a tree, who is ahead depends on who else has demand, so two could displace each other without end."""
        has_lost = client.displaced_at == self._agenda.now or client.mask & plan.displaced
        return not has_lost and self._precedence.is_ahead(client, plan.request.client)

    def _displace(self, plan: Plan) -> None:
        plan.request.client.displaced_at = self._agenda.now
        self.drop(plan)

    def _place(self, plan: Plan, likely: Iterable[Agent]) -> bool:
        """Choose its agents anew. It may take them from plans that are behind it in fair order."""
        request, client = plan.request, plan.request.client
        outranks = cache(lambda other: other is plan or self._may_displace(client, other))
        found = [agent for site in request.found.sites.values() for agent in site.agents] if request.found else []
        choice = self.chooser.choose(
            request,
            (*likely, *found, *{loan.agent: None for loan in reversed(self._ledger.loans)}),
            lambda agent: agent not in plan.tried and (agent.plan is None or outranks(agent.plan)),
        )
        if choice is None:
            return False
        for agent in list(plan.slots):
            self._assign(plan, agent, 0)
        plan.site, slots = choice
        for agent, count in slots.items():
            if agent.plan is not None:
                plan.displaced |= agent.plan.displaced | agent.plan.request.client.mask
                self._displace(agent.plan)
            self._assign(plan, agent, count)
        self.plans[client], self._review_at = plan, None
        self._precedence.win_ties(client)
        self.follow(client)
        return True

    def _leave_stuck_agents(self, plan: Plan) -> None:
        """A task may never end. Patience doubles with each move, so that long tasks are outwaited all the same."""
        if stuck := plan.short.keys() - plan.progressed:
            plan.tried |= stuck
            plan.patience *= 2
            if not self._place(plan, list(plan.slots)):
                plan.tried.clear()
        plan.progressed.clear()
        plan.reviewed_at, self._review_at = self._agenda.now, None

    def _assign(self, plan: Plan, agent: Agent, slots: int) -> None:
        if slots or agent in plan.slots:
            plan.assign(agent, slots)
        if slots:
            self.update(plan, agent)
        if agent.free:
            self._agenda.due[agent] = None

    def _put_off_for_now(self, mask: int) -> None:
        self.unplanned = without(self.unplanned, mask)
        self._put_off |= mask
        delay = self._settings.allocation_interval + self.chooser.examined * RETRY_SECONDS_PER_AGENT
        self._retry_at = min(self._retry_at, self._agenda.now + delay)
