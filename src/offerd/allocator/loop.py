"""The allocator's parts, wired together, and the bounded piece of work that drives them."""

from collections.abc import Callable, Mapping
from functools import partial

from offerd.allocator.changes.activity import Conduct
from offerd.allocator.changes.agents import Fleet
from offerd.allocator.changes.frameworks import Roster
from offerd.allocator.changes.offer_timeouts import Contest
from offerd.allocator.holds.manager import Planner
from offerd.allocator.lending import Lender
from offerd.allocator.requests.feasibility import Survey
from offerd.allocator.requests.matcher import Matcher
from offerd.allocator.round import Dealer
from offerd.allocator.settings import AllocatorSettings, Listener
from offerd.allocator.stages.commit import Desk
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.stages.drf import FairOrder
from offerd.allocator.stages.order import Precedence
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand
from offerd.allocator.state.filters import Filters
from offerd.allocator.state.ledger import Ledger
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.request_index import Board
from offerd.allocator.state.roles import Quota, Role, Roles
from offerd.allocator.state.shares import Shares
from offerd.allocator.state.vectors import Lanes, Packed
from offerd.model.services import Clock
from offerd.wire.steps import Job

STEPS = 1500  # About 10 ms, with the sending of the offers.
SLICE_SECONDS = 0.015  # For steps that are slow, as on agents with very many reservations.
CHORES = 300  # Of each kind of thing that falls due.


class Parts:
    def __init__(
        self, settings: AllocatorSettings, clock: Clock, listener: Listener, draw: Callable[[], float]
    ) -> None:
        self.settings, self.clock = settings, clock
        self.lanes = lanes = Lanes()
        self.roles = roles = Roles()
        self.demand = demand = Demand()
        self.agenda = agenda = Agenda(settings)
        self.shares = shares = Shares(settings, lanes, clock)
        self.order = order = FairOrder(settings, lanes, roles, demand, shares, draw)
        self.quotas = quotas = Quotas(lanes, roles)
        self.precedence = precedence = Precedence(demand, quotas, order)
        self.ledger = ledger = Ledger(lanes, roles, quotas, shares, order)
        self.filters = Filters(settings, demand, agenda)
        self.desk = desk = Desk(listener, roles, demand, ledger, agenda)
        self.cutter = cutter = Cutter(settings, lanes, roles, demand, quotas, precedence)
        self.survey = survey = Survey(lanes, cutter)
        self.board = board = Board(lanes, demand)
        self.planner = planner = Planner(
            settings, lanes, demand, quotas, ledger, agenda, precedence, cutter, survey, board
        )
        self.matcher = matcher = Matcher(lanes, quotas, agenda, desk, precedence, cutter, survey, board, planner)
        self.dealer = Dealer(settings, lanes, demand, quotas, agenda, desk, precedence, cutter, board, planner, matcher)
        self.lender = Lender(self)
        self.contest = Contest(settings, demand, quotas, agenda, desk, precedence, cutter, board, planner, matcher)
        self.conduct = Conduct(settings, demand, agenda, planner)
        self.roster = Roster(self)
        self.fleet = Fleet(self)
        self._lendable: Packed = 0  # When the last piece of work ended.

    def work(self) -> float:
        """Returns when there is more to do."""
        agenda, matcher, now = self.agenda, self.matcher, self.agenda.now
        if self.ledger.released:
            self.ledger.give_back_released()
        if self.roster.unsettled:
            self.roster.settle_some()
        if not self.order.catch_up():
            return now
        if self.fleet.gives_up_at <= now:
            self.fleet.check_recovery()
        self.filters.expire(CHORES)
        self.conduct.count_late_revives(CHORES)
        self.planner.review()
        agenda.ring(CHORES)
        if agenda.due and self.desk.stale:
            self.contest.stir()
        monotonic = self.clock.monotonic
        deadline = monotonic() + SLICE_SECONDS
        self.contest.run(CHORES, lambda: monotonic() > deadline)
        self._follow_up()

        steps, visit = STEPS, self.dealer.visit
        enough = self.desk.unsent if self.settings.prompt else ()
        while steps > 0 and not enough:
            if matcher.searching.mask and not agenda.due:
                steps -= matcher.search()
            elif (agent := agenda.next_agent()) is not None:
                steps -= visit(agent)
            else:
                break
            if monotonic() > deadline:
                break
        self.lender.reclaim()
        self._lendable = self._idle_guarantees()
        is_busy = matcher.searching.mask or self.desk.reopened or self.quotas.loosened or self.roster.unsettled
        return now if is_busy else self._next_time()

    def reconsider(self) -> None:
        """The rules have changed for everybody."""
        self.cutter.delegation.forget()
        self.conduct.seek(self.demand.offerable)
        self.planner.agents_changed()
        self.matcher.search_anew()

    def set_quotas(self, quotas: Mapping[str, Quota]) -> Job:
        for name, quota in quotas.items():
            self.quotas.set(role := self.roles.ensure(name), quota)
            self.roster.prune(role)
            yield None
        yield from self._rescind_beyond_quota()
        self.reconsider()

    def _rescind_beyond_quota(self) -> Job:
        """Offers that now break a limit, or hold what a guarantee needs, youngest first."""
        lanes, root = self.lanes, self.roles.root
        for offer in [*reversed(self.desk.fresh), *reversed(self.desk.stale)]:
            yield None
            if not offer.open:
                continue
            ruled = offer.client.role.ruled
            excess = sum(lanes.beyond(it.consumed + it.owed_below, it.limit) & it.limited for it in ruled)
            if short := lanes.beyond(root.consumed + root.owed_below, self.quotas.capacity):
                with self.quotas.pretending({offer.client.role: -offer.firm}):
                    excess += short - lanes.beyond(root.consumed + root.owed_below, self.quotas.capacity)
            if offer.firm & lanes.support(excess):
                self.desk.rescind([offer])

    def _follow_up(self) -> None:
        """Start the searches and sweeps that the changes since the last piece of work call for."""
        while self.desk.reopened:
            self.matcher.open(self.desk.reopened.pop())
        while self.quotas.loosened:
            role = self.quotas.loosened.popitem()[0]
            role.stinted = False
            self.agenda.sweep(role, partial(self._can_use_room, role), paced=True)
        if (lendable := self._idle_guarantees()) and not self.lanes.fits(lendable, self._lendable):
            self.agenda.sweep(self.lender, self._idle_guarantees, paced=True)

    def _can_use_room(self, role: Role) -> bool:
        if role.mask & (self.demand.offerable | self.demand.asking) and self.quotas.has_leeway(role):
            return True
        role.stinted = True  # The sweep ends before it has seen every agent.
        return False

    def _idle_guarantees(self) -> Packed:
        """What has been held back and could be lent now."""
        withheld = self.roles.root.withheld
        return self.cutter.lendable() & withheld if withheld and self.demand.borrowers & self.demand.offerable else 0

    def _next_time(self) -> float:
        return min(
            self.agenda.next_time(),
            self.filters.ends.next_time(),
            self.conduct.late_revives.next_time(),
            self.contest.next_time(),
            self.planner.next_time(),
            self.lender.next_time,
            self.fleet.gives_up_at,
        )
