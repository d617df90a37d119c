"""Offers that go unanswered: they time out, or are rescinded for a client that is ahead and could take them."""

from collections.abc import Callable
from math import inf

from offerd.allocator.holds.manager import Planner
from offerd.allocator.requests.matcher import Matcher
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.stages.commit import Desk
from offerd.allocator.stages.cut import Cutter
from offerd.allocator.stages.order import Precedence
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand, without
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Client, Offer
from offerd.allocator.state.request_index import Board

SECONDS_PER_STALE_OFFER = 0.0005  # Between looks at all of them, which keeps that to a few hundredths of a core.
ANSWERS_PER_TIMEOUT = 30  # A framework that answers so many late offers is working through a queue, and not hoarding.
FEW_RIVALS = 16
MAX_RIVALS = 500  # If none of the first so many can take an offer, its holder keeps it.
SWAMPING_OFFERS = 100  # With so many unanswered, it has no use for one more.


class Contest:
    def __init__(
        self,
        settings: AllocatorSettings,
        demand: Demand,
        quotas: Quotas,
        agenda: Agenda,
        desk: Desk,
        precedence: Precedence,
        cutter: Cutter,
        board: Board,
        planner: Planner,
        matcher: Matcher,
    ) -> None:
        self._settings, self._demand, self._quotas, self._agenda, self._desk = settings, demand, quotas, agenda, desk
        self._precedence, self._cutter, self._board = precedence, cutter, board
        self._planner, self._matcher = planner, matcher
        self._timeout = settings.offer_timeout or inf
        self._to_examine: list[Offer] = []
        self._looked_at = -inf
        self._next_look = inf

    def stir(self) -> None:
        """Something has changed, so an offer that nobody contested before may be contested now."""
        pause = max(self._settings.allocation_interval, len(self._desk.stale) * SECONDS_PER_STALE_OFFER)
        self._next_look = min(self._next_look, self._looked_at + pause)

    def answered(self, offer: Offer) -> None:
        """A late answer gains time for the offers that were made after this one."""
        now, framework = self._agenda.now, offer.client.framework
        framework.last_answered = offer.serial
        if now - offer.made > self._settings.allocation_interval:
            timeout = self._settings.contested_offer_timeout
            earned = max(framework.excused_until, now) + timeout / ANSWERS_PER_TIMEOUT
            framework.excused_until = min(earned, now + timeout)

    def run(self, most: int, is_late: Callable[[], bool]) -> None:
        now, fresh, stale = self._agenda.now, self._desk.fresh, self._desk.stale
        for offers in (stale, fresh):
            while most and offers and (offer := next(iter(offers))).made + self._timeout <= now:
                self._desk.rescind([offer])
                most -= 1
        while most and fresh and (offer := next(iter(fresh))).made + self._settings.contested_offer_timeout <= now:
            stale[offer] = fresh.pop(offer)
            self._to_examine.append(offer)
            most -= 1
        if self._next_look <= now and not self._to_examine:
            self._to_examine, self._looked_at, self._next_look = list(stale), now, inf
        laden = self._demand.members(self._demand.laden if self._to_examine else 0)
        swamped = sum(client.mask for client in laden if len(client.offers) >= SWAMPING_OFFERS)
        for _ in range(min(most, len(self._to_examine))):
            framework = (offer := self._to_examine.pop()).client.framework
            if now < framework.excused_until and offer.serial > framework.last_answered:
                self.stir()
            elif offer.open and self._is_contested(offer, swamped):
                self._demand.last |= framework.mask
                self._desk.rescind([offer])
                self.stir()
            if is_late():
                break

    def next_time(self) -> float:
        if self._to_examine:
            return self._agenda.now
        when, fresh, stale = self._next_look, self._desk.fresh, self._desk.stale
        if fresh:
            when = min(when, next(iter(fresh)).made + min(self._timeout, self._settings.contested_offer_timeout))
        return min(when, next(iter(stale)).made + self._timeout) if stale else when

    def _is_contested(self, offer: Offer, swamped: int) -> bool:
        demand, holder, agent = self._demand, offer.client, offer.agent
        takers = without(demand.offerable, demand.idle | agent.unmatched | swamped)
        rivals = without(self._cutter.allowed(agent, takers | demand.asking), holder.framework.mask | demand.last)
        if rivals & self._planner.unplanned:
            self._planner.guard(agent, holder, None)
        if (choosy := without(rivals & demand.own_minimum, demand.asking)).bit_count() > FEW_RIVALS:
            rivals ^= self._cutter.wanting_more(agent, agent.free + offer.taken, choosy)
        for _ in range(min(rivals.bit_count(), MAX_RIVALS)):
            if (rival := self._precedence.first(rivals | holder.mask)[0]) is holder:
                break
            with self._quotas.pretending({holder.role: -offer.firm}):
                if self._could_take(rival, offer, bool(rival.mask & takers)):
                    return True
            rivals ^= rival.mask
        return False

    def _could_take(self, rival: Client, offer: Offer, takes_offers: bool) -> bool:
        cutter, agent = self._cutter, offer.agent
        if agent.plan is not None and agent.plan.request.client is rival:
            return agent in agent.plan.short
        free = self._planner.visible(agent)
        pool = free + offer.taken
        if takes_offers and cutter.admits(rival, agent):
            cut = cutter.cut(rival, agent, pool)
            if rival.mask & self._demand.borrowers and offer.lent:
                cut += offer.resources.filter(lambda kind: kind.revocable and kind not in cut.scalars)
            if cut not in cutter.usable(rival, agent, free) and cutter.accepts(rival, agent, cut):
                return True
        requests = self._board.open.by_client.get(rival, ())
        return any(not it.is_gang and self._matcher.slots_on(it, agent, pool)[0] for it in requests)
