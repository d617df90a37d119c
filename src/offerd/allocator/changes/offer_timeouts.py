"""Rescinding unanswered offers.

Any offer is rescinded after `--offer_timeout`. After `--contested_offer_timeout` an offer is *stale*, and is rescinded
if it is *contested*: a rival that is ahead in order could take it.
"""

from collections.abc import Callable
from math import inf

from offerd.allocator.changes.activity import Activity
from offerd.allocator.constants import ANSWERS_PER_TIMEOUT, OFFERS_UNTIL_NO_CONTEST
from offerd.allocator.holds import HoldGranter
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Client, Offer, Round
from offerd.wire.steps import Job, Steps

SECONDS_PER_STALE_OFFER = 0.0005  # Between looks at all stale offers, which keeps that to a few hundredths of a core.
FEW_RIVALS = 16  # With more that have a minimum of their own, the minimums are checked before any is put in order.


class OfferTimeouts:
    def __init__(self, state: State, stages: Stages, granter: HoldGranter, activity: Activity) -> None:
        self._state, self._stages, self._granter, self._activity = state, stages, granter, activity
        self._settings, self._time, self._commit = state.settings, state.time, stages.commit
        self._timeout = state.settings.offer_timeout or inf
        self._to_examine: list[Offer] = []
        self._examination: Job | None = None
        self._checked_at = -inf
        self._next_check = inf

    def recheck_stale(self) -> None:
        """Examine all stale offers soon, since something has changed and a rival may have appeared."""
        pause = max(self._settings.allocation_interval, len(self._commit.stale) * SECONDS_PER_STALE_OFFER)
        self._next_check = min(self._next_check, self._checked_at + pause)

    def answered(self, offer: Offer) -> None:
        """A late answer shows that the framework is working through a queue, and so gains time for its later offers."""
        now, framework = self._time.now, offer.client.framework
        framework.last_answered = offer.serial
        if now - offer.made > self._settings.allocation_interval:
            timeout = self._settings.contested_offer_timeout
            earned = max(framework.excused_until, now) + timeout / ANSWERS_PER_TIMEOUT
            framework.excused_until = min(earned, now + timeout)

    def run(self, most: int, is_late: Callable[[], bool]) -> None:
        now, commit = self._time.now, self._commit
        fresh, stale = commit.fresh, commit.stale
        for offers in (stale, fresh):
            while most and offers and (offer := next(iter(offers))).made + self._timeout <= now:
                commit.rescind([offer])
                most -= 1
        while most and fresh and (offer := next(iter(fresh))).made + self._settings.contested_offer_timeout <= now:
            commit.mark_stale(offer)
            self._to_examine.append(offer)
            most -= 1
        if self._next_check <= now and not (self._to_examine or self._examination):
            self._to_examine, self._checked_at, self._next_check = list(stale), now, inf
        if self._to_examine and self._examination is None:
            self._examination = self._examine()
        while most and self._examination is not None:
            most = 0 if is_late() else most - 1
            if next(self._examination, False) is False:
                self._examination = None

    def next_time(self) -> float:
        if self._to_examine or self._examination:
            return self._time.now
        when, fresh, stale = self._next_check, self._commit.fresh, self._commit.stale
        if fresh:
            when = min(when, next(iter(fresh)).made + min(self._timeout, self._settings.contested_offer_timeout))
        return min(when, next(iter(stale)).made + self._timeout) if stale else when

    def _examine(self) -> Job:
        with_many = self._state.clients.members(self._state.clients.has_many_offers)
        has_enough = sum(client.mask for client in with_many if len(client.offers) >= OFFERS_UNTIL_NO_CONTEST)
        while self._to_examine:
            framework = (offer := self._to_examine.pop()).client.framework
            if self._time.now < framework.excused_until and offer.serial > framework.last_answered:
                self.recheck_stale()
            elif offer.open and (yield from self._is_contested(offer, has_enough)):
                self._activity.lost_contested_offer(framework)
                self._commit.rescind([offer])
                self.recheck_stale()
            yield None

    def _is_contested(self, offer: Offer, has_enough: int) -> Steps[bool]:
        clients, eligible, client, agent = self._state.clients, self._stages.eligible, offer.client, offer.agent
        round = Round(agent, 0, 0)
        self._granter.begin(round, agent.free_size + offer.size)
        round.waiting = without(round.waiting, client.framework.mask | clients.goes_last)
        while offer.open and self._granter.hold_for_those_ahead(round, client, None):
            if not (round.is_postponed or round.is_long):
                break
            round.is_postponed, round.cost = False, 1
            yield None
            round.waiting &= clients.offerable | clients.requesting
            round.passed_over &= clients.offerable | clients.requesting
        # A hold counts toward its owner's share, so the owner may not be ahead any more. It was when it got the hold.
        for hold in agent.holds:
            if hold.request.client.framework is not client.framework and self._granter.waits_for(hold, offer):
                return True
        seen = client.framework.mask
        while offer.open:
            takers = without(clients.offerable, clients.idle | agent.unmatched | has_enough)
            rivals = without(eligible.allowed(agent, takers | clients.requesting), seen | clients.goes_last)
            with_minimum = without(rivals & clients.own_minimum, clients.requesting | round.minimum_checked)
            if with_minimum.bit_count() > FEW_RIVALS:
                round.minimum_checked |= with_minimum
                seen |= eligible.below_own_minimum(agent, agent.free + offer.taken, with_minimum)
                continue
            if (rival := self._stages.order.first(rivals | client.mask)) is client:
                break
            if self._could_take(rival, offer, bool(rival.mask & takers)):
                return True
            seen |= rival.mask
            yield None
        return False

    def _could_take(self, rival: Client, offer: Offer, takes_offers: bool) -> bool:
        """Whether the rival would gain something that it can use if the offer were rescinded."""
        state, stages, agent = self._state, self._stages, offer.agent
        free = stages.cut.unheld(rival, None, agent)
        pool, returned = free + offer.taken, {offer.client.role: -offer.plain}
        if takes_offers and stages.eligible.admits(rival, agent):
            cut = stages.cut.within_quota(rival, agent, pool, extra=returned)
            if rival.mask & state.clients.borrowers and offer.lent:
                cut += offer.resources.filter(lambda kind: kind.revocable and kind not in cut.scalars)
            if cut not in stages.cut.usable(rival, agent, free) and stages.eligible.accepts(rival, agent, cut):
                return True
        requests = (it for it in state.requests.open.by_client.get(rival, ()) if not it.is_gang)
        return any(stages.feasibility.slots_in(it, agent, pool, extra=returned)[0] for it in requests)
