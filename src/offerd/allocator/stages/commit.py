"""Outstanding offers: they are made, sent, and closed by an answer or a rescind."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from offerd.allocator.settings import Listener
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand
from offerd.allocator.state.ledger import Ledger
from offerd.allocator.state.records import Agent, Client, Framework, Offer
from offerd.allocator.state.roles import Roles
from offerd.model.resources.algebra import NOTHING, Resources

if TYPE_CHECKING:
    from offerd.allocator.requests.reading import Request

LADEN_OFFERS = 3


class Desk:
    def __init__(self, listener: Listener, roles: Roles, demand: Demand, ledger: Ledger, agenda: Agenda) -> None:
        self._demand = demand
        self._listener, self._serials, self._ledger, self._agenda = listener, roles.serials, ledger, agenda
        self.fresh: OrderedDict[Offer, None] = OrderedDict()  # Oldest first.
        self.stale: OrderedDict[Offer, None] = OrderedDict()  # Unanswered for so long that they can be contested.
        self.reopened: list[Request] = []
        self.unsent: list[Offer] = []

    def make(self, client: Client, agent: Agent, resources: Resources) -> Offer:
        if resources is agent.free:
            offer = Offer(client, agent, resources, resources, agent.free_size, agent.free_firm, 0)
            agent.free, agent.free_size, agent.free_firm = NOTHING, 0, 0
        else:
            offer = Offer(client, agent, resources, *self._ledger.weigh(agent, resources))
            agent.free -= offer.taken
            agent.free_size -= offer.size
            agent.free_firm -= offer.firm + offer.lent
        offer.made = self._agenda.now
        offer.serial = client.served = client.role.own.served = serial = next(self._serials)
        newcomer = None if client.last_launch else client
        for role in client.role.path:
            role.served, role.newcomer = serial, newcomer
        self._ledger.count_offer(offer, 1)
        agent.offers[offer] = client.offers[offer] = client.framework.offers[offer] = self.fresh[offer] = None
        if len(client.offers) == LADEN_OFFERS:
            self._demand.laden ^= client.mask
        self.unsent.append(offer)
        return offer

    def make_unannounced(self, client: Client, agent: Agent, resources: Resources) -> Offer:
        """One that the framework knows of already."""
        self.make(client, agent, resources).sent = True
        return self.unsent.pop()

    def enlarge(self, offer: Offer, more: Resources) -> Offer:
        """Replace one that has not been sent."""
        self.take_back(offer)
        return self.make(offer.client, offer.agent, joined(offer.resources, more))

    def send(self) -> None:
        by_framework: dict[Framework, list[Offer]] = {}
        for offer in self.unsent:
            by_framework.setdefault(offer.client.framework, []).append(offer)
        self.unsent = []
        for framework, made in by_framework.items():
            if offers := [offer for offer in made if offer.open]:
                for offer in offers:
                    offer.sent = True
                self._listener.offered(framework, offers)

    def close(self, offer: Offer) -> None:
        """Its resources are then in nobody's books, until the caller gives them back."""
        offer.open = False
        if len(offer.client.offers) == LADEN_OFFERS:
            self._demand.laden ^= offer.client.mask
        del offer.agent.offers[offer], offer.client.offers[offer], offer.client.framework.offers[offer]
        if self.fresh.pop(offer, True):
            del self.stale[offer]
        if offer.request is not None:
            del offer.request.offers[offer]
        self._ledger.count_offer(offer, -1)

    def take_back(self, offer: Offer) -> None:
        self.close(offer)
        self._ledger.give_back(offer.agent, offer.taken, offer.size, offer.firm + offer.lent)

    def rescind(self, offers: Iterable[Offer]) -> None:
        """With the rest of any gang that they belong to."""
        for named in list(offers):
            if not named.open:
                continue
            request = named.request
            for offer in list(request.offers) if request is not None and request.is_gang else [named]:
                self.take_back(offer)
                self._agenda.returned(offer.agent)
                if request is not None:
                    request.reopen(offer)
                if offer.sent:
                    self._listener.rescinded(offer)
            if request is not None:
                self.reopened.append(request)


def joined(one: Resources, other: Resources) -> Resources:
    """Two offers of one agent as one. A shared volume that is in both is there once."""
    return one + other - (one & other).filter(lambda kind: kind.shared)
