"""Stage 4: offers are recorded, sent to the master at the end of the slice, and closed by an answer or a rescind."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol

from offerd.allocator.stages.drf import DRFSorter
from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Allocation, Client, Framework, Offer, Request
from offerd.model.resources.algebra import Resources


class Listener(Protocol):
    """Carries out the allocator's decisions."""

    def offered(self, framework: Framework, offers: list[Offer]) -> None:
        """Send these as one event. A gang is never split over two calls."""

    def rescinded(self, offer: Offer) -> None:
        """The offer's resources are free again. Do not call the allocator from here."""

    def preempt(self, allocation: Allocation) -> None:
        """Kill what runs on these lent resources, and release the allocation when it has ended."""


class CommitStage:
    def __init__(self, state: State, sorter: DRFSorter, listener: Listener) -> None:
        self._time, self._ledger, self._queue = state.time, state.ledger, state.queue
        self._sorter, self._listener = sorter, listener
        self.fresh: OrderedDict[Offer, None] = OrderedDict()  # Outstanding offers, oldest first.
        self.stale: OrderedDict[Offer, None] = OrderedDict()  # Offers unanswered for long enough to be contested.
        self.unsent: list[Offer] = []
        self._victims: list[Allocation] = []  # Preempted, but the listener has not been told yet.
        self.reopened: list[Request] = []  # Requests that must search again, since their answer was rescinded.

    def offer(self, client: Client, agent: Agent, resources: Resources) -> Offer:
        offer = self._ledger.open_offer(client, agent, resources)
        offer.made, offer.serial = self._time.now, self._sorter.mark_served(client)
        self.fresh[offer] = None
        self.unsent.append(offer)
        return offer

    def offer_silently(self, client: Client, agent: Agent, resources: Resources, time_limit: float) -> Offer:
        """Record an offer that the framework already knows of."""
        offer = self.offer(client, agent, resources)
        offer.sent, offer.time_limit = True, time_limit
        return self.unsent.pop()

    def offer_slots(self, request: Request, agent: Agent, resources: Resources, slots: int, is_lent: bool) -> None:
        """Answer the request. An answer on the same agent that has not been sent yet is merged into this one."""
        for earlier in agent.offers:
            if earlier.request is request and not earlier.sent and bool(earlier.lent) == is_lent:
                request.reopen(earlier)
                self.take_back(earlier)
                resources, slots = merge_offered(earlier.resources, resources), earlier.slots + slots
                break
        request.fill(self.offer(request.client, agent, resources), slots)

    def preempt(self, allocation: Allocation) -> None:
        self._ledger.mark_preempted(allocation)
        self._victims.append(allocation)

    def send(self) -> None:
        while self._victims:
            if (allocation := self._victims.pop(0)).open:
                self._listener.preempt(allocation)
        if not self.unsent:
            return
        by_framework: dict[Framework, list[Offer]] = {}
        for offer in self.unsent:
            by_framework.setdefault(offer.client.framework, []).append(offer)
        self.unsent = []
        for framework, made in by_framework.items():
            if offers := [offer for offer in made if offer.open]:
                for offer in offers:
                    offer.sent = True
                self._listener.offered(framework, offers)

    def mark_stale(self, offer: Offer) -> None:
        self.stale[offer] = self.fresh.pop(offer)

    def close(self, offer: Offer) -> None:
        """End the offer without freeing its resources, which an ACCEPT is about to use."""
        if self.fresh.pop(offer, True):
            del self.stale[offer]
        if offer.request is not None:
            del offer.request.offers[offer]
        self._ledger.close_offer(offer)

    def take_back(self, offer: Offer) -> None:
        """End the offer and free its resources."""
        self.close(offer)
        self._ledger.add_to_free(offer.agent, offer.taken, offer.size, offer.plain + offer.lent)

    def rescind(self, offers: Iterable[Offer]) -> None:
        """Take the offers back, with the rest of any gang that they belong to, and tell the listener."""
        for named in list(offers):
            if not named.open:
                continue
            request = named.request
            for offer in list(request.offers) if request is not None and request.is_gang else [named]:
                self.take_back(offer)
                self._queue.offer_returned(offer.agent)
                if request is not None:
                    request.reopen(offer)
                if offer.sent:
                    self._listener.rescinded(offer)
            if request is not None:
                self.reopened.append(request)


def merge_offered(one: Resources, other: Resources) -> Resources:
    """Add two offers of one agent. A shared volume that is in both counts once."""
    return one + other - (one & other).filter(lambda kind: kind.shared)
