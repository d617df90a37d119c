"""Open requests, filed by a fact that their agents must have and by the size of a slot.

An agent with something free thus meets only the requests that it has a chance to answer.
"""

from operator import attrgetter

from offerd.allocator.demand import Demand
from offerd.allocator.lanes import Lanes, Packed
from offerd.allocator.records import Agent, Client
from offerd.allocator.request import Anchor, Request
from offerd.model.constraints import Facts


class Pile:
    __slots__ = ("by_client", "mask", "need")

    def __init__(self, need: Packed = 0) -> None:
        self.need = need
        self.by_client: dict[Client, dict[Request, None]] = {}
        self.mask = 0

    def add(self, request: Request) -> None:
        self.by_client.setdefault(request.client, {})[request] = None
        self.mask |= request.client.mask

    def remove(self, request: Request) -> None:
        requests = self.by_client[request.client]
        del requests[request]
        if not requests:
            del self.by_client[request.client]
            self.mask ^= request.client.mask

    def __contains__(self, request: Request) -> bool:
        return request in self.by_client.get(request.client, ())


class Board:
    def __init__(self, lanes: Lanes, demand: Demand) -> None:
        self._lanes, self._demand = lanes, demand
        self.open = Pile()
        self._piles: dict[Anchor | None, dict[Packed, Pile]] = {}
        self._last: tuple[Facts, Packed, list[Pile]] | None = None

    def post(self, request: Request) -> None:
        self._last = None
        self.open.add(request)
        self._demand.asking = self.open.mask
        self._piles.setdefault(request.anchor, {}).setdefault(request.need, Pile(request.need)).add(request)

    def withdraw(self, request: Request) -> None:
        self.open.remove(request)
        self._demand.asking = self.open.mask
        by_need = self._piles[request.anchor]
        by_need[request.need].remove(request)
        if not by_need[request.need].mask:
            del by_need[request.need]
            if not by_need:
                del self._piles[request.anchor]

    def askers(self, agent: Agent) -> int:
        """Those with a slot that may fit on the agent now, or with something set aside on it."""
        mask = agent.plan.request.client.mask if agent.plan else 0
        for pile in self._fitting(agent):
            mask |= pile.mask
        return mask

    def requests(self, client: Client, agent: Agent) -> list[Request]:
        """The same for one client, in the order of its call."""
        requests = {request for pile in self._fitting(agent) for request in pile.by_client.get(client, ())}
        if agent.plan and agent.plan.request.client is client:
            requests.add(agent.plan.request)
        return sorted(requests, key=attrgetter("position"))

    def _fitting(self, agent: Agent) -> list[Pile]:
        """An agent is asked about at each turn of a round, and what is free on it only shrinks meanwhile."""
        if self._last is not None and self._last[0] is agent.facts and self._lanes.fits(agent.free_size, self._last[1]):
            piles = self._last[2]
        else:
            anchors = (None, (None, agent.id), *agent.facts.values.items())
            piles = [pile for anchor in anchors if anchor in self._piles for pile in self._piles[anchor].values()]
        guards = self._lanes.guards
        free = agent.free_size | guards
        piles = [pile for pile in piles if free - pile.need & guards == guards]
        self._last = agent.facts, agent.free_size, piles
        return piles
