"""Indexes that spare a search from looking at everything: agents by attribute and by free space, requests by size."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from offerd.allocator.constants import PACKING_BITS
from offerd.allocator.state.clients import Clients
from offerd.allocator.state.records import Agent, Anchor, Client, ClientGroup, Request
from offerd.allocator.state.structures.vectors import CPUS_LANE, LANE, Vector, Vectors
from offerd.model.constraints import Facts, Selector

NOT_SPECIAL = ("cpus", "mem", "disk")  # Other resources are special, and packing keeps them free first.
SPACES_REMEMBERED = 1024
MAX_COMPARED = 8  # Smaller slots that one slot is compared with, so that 1,000 sizes do not cost a million steps.
MOST_STALE = 200  # Clients whose smallest slots are left for the next round to find.

_Key: TypeAlias = tuple[Client, Anchor | None]
_position = attrgetter("position")


class AgentIndex:
    """All agents, by ID and by the value of each attribute."""

    def __init__(self) -> None:
        self.by_id: dict[bytes, Agent] = {}
        self.by_attribute: dict[Selector | None, dict[str, list[Agent]]] = {}

    def add(self, agent: Agent) -> None:
        self.by_id[agent.id] = agent
        for selector, value in agent.facts.values.items():
            self.by_attribute.setdefault(selector, {}).setdefault(value, []).append(agent)

    def remove(self, agent: Agent) -> None:
        del self.by_id[agent.id]
        for selector, value in agent.facts.values.items():
            by_value = self.by_attribute[selector]
            by_value[value].remove(agent)
            if not by_value[value]:
                del by_value[value]
            if not by_value:
                del self.by_attribute[selector]

    def having(self, anchor: Anchor | None) -> Collection[Agent]:
        if anchor is None:
            return self.by_id.values()
        if isinstance(value := anchor[1], bytes):
            return [self.by_id[value]] if value in self.by_id else []
        return self.by_attribute.get(anchor[0], {}).get(value, ())


class FreeSpace(NamedTuple):
    """What packing goes by. Agents that agree in this are alike to it."""

    free: Vector  # Rounded up.
    special: Vector  # All that the agent has of special resources.
    is_empty: bool


class FreeSpaceIndex:
    """Agents that were left with free resources. The index may overstate what is free, until a search notices."""

    def __init__(self, vectors: Vectors) -> None:
        self._vectors = vectors
        self.pending: dict[Agent, None] = {}  # Indexed only when a search comes, which may be never.
        self._buckets: dict[FreeSpace, dict[Agent, None]] = {}
        self._keys: dict[Agent, FreeSpace] = {}
        self._space = lru_cache(SPACES_REMEMBERED)(self._new_space)  # Many agents are alike.

    def remove(self, agent: Agent) -> None:
        self.pending.pop(agent, None)
        if (key := self._keys.pop(agent, None)) is not None:
            del self._buckets[key][agent]
            if not self._buckets[key]:
                del self._buckets[key]

    def special_shifts(self) -> list[int]:
        return [shift for name, shift in self._vectors.items() if name not in NOT_SPECIAL]

    def space_of(self, agent: Agent) -> FreeSpace:
        return self._space(agent.free_size, agent.size)

    def _new_space(self, free: Vector, size: Vector) -> FreeSpace:
        rounded = special = 0
        for name, shift in self._vectors.items():
            # Disk says little about what else fits, and would make every agent unlike the others.
            amount = LANE if name == "disk" and size >> shift & LANE else free >> shift & LANE
            rounded |= (amount | (1 << max(amount.bit_length() - PACKING_BITS, 0)) - 1) << shift
            special |= 0 if name in NOT_SPECIAL else size & LANE << shift
        return FreeSpace(rounded, special, free == size)

    def with_room_for(self, need: Vector, score: Callable[[FreeSpace], Any]) -> Iterator[Agent | None]:
        """Yield the agents that have that much free, lowest score first, and None for other work that was done.

        Agents may come and go meanwhile.
        """
        pending, buckets, fits = self.pending, self._buckets, self._vectors.fits
        for agent in list(pending):
            if agent in pending:
                self.remove(agent)
                if agent.free_size:
                    key = self._keys[agent] = self.space_of(agent)
                    buckets.setdefault(key, {})[agent] = None
                yield None
        for key in sorted([key for key in buckets if fits(need, key.free)], key=score):
            for agent in list(buckets.get(key, ())):
                if fits(need, agent.free_size):
                    yield agent
                else:
                    if agent in self._keys and self.space_of(agent) != key:
                        pending[agent] = None
                    yield None


class RequestSet:
    """Requests by client, and the mask of those clients."""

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

    def sort(self, client: Client) -> None:
        """Put the client's requests in the order of its call."""
        if len(requests := self.by_client.get(client, ())) > 1:
            self.by_client[client] = dict.fromkeys(sorted(requests, key=_position))

    def __contains__(self, request: Request) -> bool:
        return request in self.by_client.get(request.client, ())

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self.by_client.values())


class RequestIndex:
    """Open requests, by their anchor and the size of a slot, so that an agent meets only those that it may answer."""

    def __init__(self, vectors: Vectors, clients: Clients | None) -> None:
        """`clients` is told which of them have a request."""
        self._vectors, self._clients = vectors, clients
        self.open = RequestSet()
        self.searching = RequestSet()  # requests/matching.py
        self.preemptible = RequestSet()
        self.gangs = RequestSet()
        self.priorities: dict[ClientGroup, dict[int, RequestSet]] = {}  # Those with a priority other than 0.
        self._by_lanes: dict[Vector, RequestSet] = {}  # By the resources that they need some of.
        self._last_waiting: tuple[Vector, list[Anchor | None], int] | None = None  # Who fitted the last agent's size.
        self._by_need: dict[_Key, dict[Vector, dict[Request, None]]] = {}
        # A client's smallest slots are enough to tell whether any of its requests may fit an agent.
        self._smallest: dict[_Key, list[Vector]] = {}
        self._stale: dict[_Key, None] = {}  # Their smallest slots must be found again.
        self._masks: dict[Anchor | None, dict[int, dict[Vector, int]]] = {}  # Clients by smallest slot: cpus, then all.
        self._last: tuple[Facts, Vector, list[tuple[Vector, int]]] | None = None  # The last result of `_fitting`.

    def add(self, request: Request) -> None:
        self.open.add(request)
        if self._clients is not None:
            self._clients.requesting = self.open.mask
        _add_to(self._by_lanes, self._vectors.ones(request.need), request)
        if request.preemptible:
            self.preemptible.add(request)
        if request.is_gang:
            self.gangs.add(request)
        if request.priority:
            _add_to(self.priorities.setdefault(request.client.role.own, {}), request.priority, request)
        by_need = self._by_need.setdefault(key := (request.client, request.anchor), {})
        if request.need not in by_need:
            by_need[request.need], self._stale[key] = {}, None
        by_need[request.need][request] = None
        if len(self._stale) > MOST_STALE:
            self._refresh()

    def remove(self, request: Request) -> None:
        self.open.remove(request)
        if self._clients is not None:
            self._clients.requesting = self.open.mask
        _remove_from(self._by_lanes, self._vectors.ones(request.need), request)
        if request.preemptible:
            self.preemptible.remove(request)
        if request.is_gang:
            self.gangs.remove(request)
        if request.priority:
            _remove_from(self.priorities[group := request.client.role.own], request.priority, request)
            if not self.priorities[group]:
                del self.priorities[group]
        by_need = self._by_need[key := (request.client, request.anchor)]
        del by_need[request.need][request]
        if not by_need[request.need]:
            del by_need[request.need]
            if not by_need:
                del self._by_need[key]
                self._stale.pop(key, None)
                self._set_smallest(key, [])
            elif request.need in self._smallest.get(key, ()):
                self._stale[key] = None

    def requesters(self, agent: Agent, within: Vector | None = None) -> int:
        """Return the clients with a slot that may fit what is free, or `within` a part of it."""
        mask, fits = 0, self._vectors.fits
        for need, clients in self._fitting(agent) if self.open.mask else ():
            if within is None or fits(need, within):
                mask |= clients
        return mask

    def waiting_for(self, agent: Agent, on_offer: Vector) -> int:
        """Return the clients with a slot that may fit the empty agent, and one that needs only resources on offer."""
        anchors, last, fits = self._anchors(agent), self._last_waiting, self._vectors.fits
        if last is None or last[0] != agent.size or last[1] != anchors:
            fitting = 0
            for masks in [masks for anchor in anchors for masks in self._masks[anchor].values()]:
                for need, clients in masks.items():
                    if fits(need, agent.size):
                        fitting |= clients
            last = self._last_waiting = agent.size, anchors, fitting
        mask, offered = 0, self._vectors.ones(on_offer)
        for lanes, requests in self._by_lanes.items():
            if lanes & offered == lanes:
                mask |= requests.mask
        return mask & last[2]

    def like(self, request: Request) -> Collection[Request]:
        """Return the open requests of the same client, anchor and size."""
        return self._by_need.get((request.client, request.anchor), {}).get(request.need, {})

    def needs(self, client: Client, agent: Agent) -> list[Vector]:
        """Return the sizes of the client's slots that may go to the agent."""
        return [need for anchor in self._anchors(agent) for need in self._by_need.get((client, anchor), ())]

    def requests(self, client: Client, agent: Agent) -> list[Request]:
        """Return the client's requests that may fit what is free, in the order of its call."""
        guards = self._vectors.guards
        free = agent.free_size | guards
        requests = [
            request
            for anchor in self._anchors(agent)
            for need, alike in self._by_need.get((client, anchor), {}).items()
            if free - need & guards == guards
            for request in alike
        ]
        return sorted(requests, key=_position)

    def _refresh(self) -> None:
        while self._stale:
            key = self._stale.popitem()[0]
            self._set_smallest(key, self._find_smallest(self._by_need[key]))

    def _anchors(self, agent: Agent) -> list[Anchor | None]:
        if self._stale:
            self._refresh()
        if len(self._masks) <= (None in self._masks):  # No request has an anchor.
            return list(self._masks)
        return [anchor for anchor in (None, (None, agent.id), *agent.facts.values.items()) if anchor in self._masks]

    def _fitting(self, agent: Agent) -> Iterable[tuple[Vector, int]]:
        # A round asks after each pick, and what is free only shrinks meanwhile, so the last answer can be narrowed.
        last, guards = self._last, self._vectors.guards
        groups: list[Iterable[tuple[Vector, int]]]
        if last and not self._stale and last[0] is agent.facts and self._vectors.fits(agent.free_size, last[1]):
            groups = [last[2]]
        else:
            free_cpus, anchored = agent.free_size & CPUS_LANE, [self._masks[it] for it in self._anchors(agent)]
            groups = [masks.items() for by_cpus in anchored for cpus, masks in by_cpus.items() if cpus <= free_cpus]
        free = agent.free_size | guards
        fitting = [entry for group in groups for entry in group if free - entry[0] & guards == guards]
        self._last = agent.facts, agent.free_size, fitting
        return fitting

    def _find_smallest(self, needs: Iterable[Vector]) -> list[Vector]:
        """Return a few of the needs, such that one of them fits wherever any of the needs does."""
        guards, smallest = self._vectors.guards, list[Vector]()
        for need in sorted(needs):
            for smaller in smallest[-MAX_COMPARED:]:
                if (need | guards) - smaller & guards == guards:
                    break
            else:
                smallest.append(need)
        return smallest

    def _set_smallest(self, key: _Key, smallest: list[Vector]) -> None:
        (client, anchor), self._last, self._last_waiting = key, None, None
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


def _add_to(sets: dict[int, RequestSet], key: int, request: Request) -> None:
    if key not in sets:
        sets[key] = RequestSet()
    sets[key].add(request)


def _remove_from(sets: dict[int, RequestSet], key: int, request: Request) -> None:
    sets[key].remove(request)
    if not sets[key].mask:
        del sets[key]
