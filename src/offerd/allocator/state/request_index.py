"""Open requests, filed by a fact that their agents must have and by the size of a slot.

An agent with something free thus meets only the requests that it has a chance to answer. To learn who asks
at all, each client's smallest slots are enough.
"""

from collections.abc import Iterable
from operator import attrgetter

from offerd.allocator.requests.reading import Anchor, Request
from offerd.allocator.state.clients import Demand
from offerd.allocator.state.records import Agent, Client
from offerd.allocator.state.vectors import CPUS_LANE, Lanes, Packed
from offerd.model.constraints import Facts

MAX_COMPARED = 8  # Smaller slots that one is held against, so that a thousand sizes do not cost a million steps.


class Pile:
    __slots__ = ("by_client", "mask")

    def __init__(self) -> None:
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
        self._files: dict[tuple[Client, Anchor | None], dict[Packed, dict[Request, None]]] = {}
        self._smallest: dict[tuple[Client, Anchor | None], list[Packed]] = {}
        self._stale: dict[tuple[Client, Anchor | None], None] = {}
        self._masks: dict[Anchor | None, dict[int, dict[Packed, int]]] = {}  # Whose smallest slots, by cpus and size.
        self._last: tuple[Facts, Packed, list[tuple[Packed, int]]] | None = None

    def post(self, request: Request) -> None:
        self.open.add(request)
        self._demand.asking = self.open.mask
        file = self._files.setdefault(key := (request.client, request.anchor), {})
        if request.need not in file:
            file[request.need], self._stale[key] = {}, None
        file[request.need][request] = None

    def withdraw(self, request: Request) -> None:
        self.open.remove(request)
        self._demand.asking = self.open.mask
        file = self._files[key := (request.client, request.anchor)]
        del file[request.need][request]
        if not file[request.need]:
            del file[request.need]
            if not file:
                del self._files[key]
                self._stale.pop(key, None)
                self._index(key, [])
            elif request.need in self._smallest.get(key, ()):
                self._stale[key] = None

    def askers(self, agent: Agent, within: Packed | None = None) -> int:
        """Those with a slot that may fit on the agent now, or `within` a part of it, or with something set aside."""
        mask = agent.plan.request.client.mask if agent.plan else 0
        for need, clients in self._fitting(agent):
            if within is None or self._lanes.fits(need, within):
                mask |= clients
        return mask

    def requests(self, client: Client, agent: Agent) -> list[Request]:
        """The same for one client, in the order of its call."""
        guards = self._lanes.guards
        free = agent.free_size | guards
        requests = {
            request
            for anchor in self._anchors(agent)
            for need, filed in self._files.get((client, anchor), {}).items()
            if free - need & guards == guards
            for request in filed
        }
        if agent.plan and agent.plan.request.client is client:
            requests.add(agent.plan.request)
        return sorted(requests, key=attrgetter("position"))

    def _anchors(self, agent: Agent) -> list[Anchor | None]:
        while self._stale:
            key = self._stale.popitem()[0]
            self._index(key, self._least(self._files[key]))
        return [anchor for anchor in (None, (None, agent.id), *agent.facts.values.items()) if anchor in self._masks]

    def _fitting(self, agent: Agent) -> Iterable[tuple[Packed, int]]:
        """An agent is asked about at each turn of a round, and what is free on it only shrinks meanwhile."""
        last, guards = self._last, self._lanes.guards
        groups: list[Iterable[tuple[Packed, int]]]
        if last and not self._stale and last[0] is agent.facts and self._lanes.fits(agent.free_size, last[1]):
            groups = [last[2]]
        else:
            free_cpus, files = agent.free_size & CPUS_LANE, [self._masks[it] for it in self._anchors(agent)]
            groups = [masks.items() for by_cpus in files for cpus, masks in by_cpus.items() if cpus <= free_cpus]
        free = agent.free_size | guards
        fitting = [entry for group in groups for entry in group if free - entry[0] & guards == guards]
        self._last = agent.facts, agent.free_size, fitting
        return fitting

    def _least(self, needs: Iterable[Packed]) -> list[Packed]:
        """Whatever one of the needs fits in, one of these does."""
        guards, least = self._lanes.guards, list[Packed]()
        for need in sorted(needs):
            for smaller in least[-MAX_COMPARED:]:
                if (need | guards) - smaller & guards == guards:
                    break
            else:
                least.append(need)
        return least

    def _index(self, key: tuple[Client, Anchor | None], smallest: list[Packed]) -> None:
        (client, anchor), self._last = key, None
        by_cpus = self._masks.setdefault(anchor, {})
        for need in set(self._smallest.pop(key, ())).symmetric_difference(smallest):
            masks = by_cpus.setdefault(need & CPUS_LANE, {})
            if mask := masks.pop(need, 0) ^ client.mask:
                masks[need] = mask
            elif not masks:
                del by_cpus[need & CPUS_LANE]
        if smallest:
            self._smallest[key] = smallest
        if not by_cpus:
            del self._masks[anchor]
