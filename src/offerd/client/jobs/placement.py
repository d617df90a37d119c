"""Fitting tasks into what agents offer, by way of `offerd.model.slots`. Nothing here does any input or output."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from offerd.client.jobs.request import PSEUDOATTRIBUTES, Prefer, Request
from offerd.model import units
from offerd.model.constraints import Facts
from offerd.model.resources.algebra import Quantities, Resources, to_float
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.kinds import PORTS, Kind, plain_kind
from offerd.model.services import address_of
from offerd.model.slots.fitting import SlotSpec, is_interchangeable, take_quantities
from offerd.model.slots.placement import Placement, find_obstacle
from offerd.wire.proto import mesos_pb2 as pb

if TYPE_CHECKING:
    from offerd.wire.proto.master_pb2 import Response

DEFAULT_AGENT_PORT = 5051


@dataclass(frozen=True)
class Agent:
    """An agent as a scheduler knows it, from an offer or from the master's list."""

    id: str
    hostname: str
    attributes: dict[str, str] = field(hash=False)  # Also `hostname`, `domain.region` and `domain.zone`.
    url: str

    @classmethod
    def of(cls, agent_id: str, source: pb.Offer | pb.AgentInfo, url: pb.URL) -> "Agent":
        facts = Facts.of(source).values
        attributes = {it: text for it, text in facts.items() if isinstance(it, str) and it not in PSEUDOATTRIBUTES}
        attributes |= {name: facts[it] for name, it in PSEUDOATTRIBUTES.items() if it in facts}
        host, port = url.address.ip or source.hostname, url.address.port or DEFAULT_AGENT_PORT
        return cls(agent_id, source.hostname, attributes, f"{url.scheme or 'http'}://{host}:{port}")

    @classmethod
    def listed(cls, agent: "Response.GetAgents.Agent", scheme: str) -> "Agent":
        """Make an agent from the master's list of agents, which gives a pid where an offer has a URL."""
        ip, _, port = address_of(agent.pid).rpartition(":")
        url = pb.URL(scheme=scheme, address=pb.Address(ip=ip, port=int(port or 0)))
        return cls.of(agent.agent_info.id.value, agent.agent_info, url)

    def suits(self, request: Request) -> bool:
        has_attributes = all(name in self.attributes for name in (request.one_per, request.same) if name)
        return has_attributes and all(it.holds(self.attributes) for it in request.constraints)


class MergedOffer(Struct, eq=False):
    """What is free on one agent for one role, with the offers that it was merged from."""

    agent: Agent
    free: Resources
    offers: list[pb.Offer] = []
    preparations: list[pb.Offer.Operation] = []  # Such as RESERVE, sent before any launch.

    @property
    def role(self) -> str:
        return self.offers[0].allocation_info.role


class Place(NamedTuple):
    """Where one task goes, and the resources that it takes there."""

    offer: MergedOffer
    resources: Resources


def merge_offers(offers: Iterable[pb.Offer]) -> list[MergedOffer]:
    """Merge each agent's offers. Offers to different roles stay apart, since one call cannot accept both."""
    by_key: dict[tuple[str, str], MergedOffer] = {}
    for offer in offers:
        agent_id, resources = offer.agent_id.value, from_messages(offer.resources)
        if merged := by_key.get(key := (agent_id, offer.allocation_info.role)):
            merged.free += resources
        else:
            merged = by_key[key] = MergedOffer(Agent.of(agent_id, offer, offer.url), resources)
        merged.offers.append(offer)
    return list(by_key.values())


def take(free: Resources, quantities: Quantities, prefer: Prefer | str) -> Resources | None:
    """One task's resources out of `free`, the preferred kinds first, or None if there is too little."""
    return take_quantities(_allowed(free, prefer), quantities, unreserved_first=prefer == Prefer.UNRESERVED)


def take_or_borrow(free: Resources, quantities: Quantities, prefer: Prefer | str = Prefer.RESERVED) -> Resources | None:
    """Like `take`, but revocable resources stand in for each name that is short. Mesos lets no task mix the two."""
    if (owned := take(free, quantities, prefer)) is not None:
        return owned
    there = _allowed(free, prefer).filter(is_interchangeable).quantities
    short = {name: amount for name, amount in quantities.items() if there.get(name, 0) < amount and name != PORTS.name}
    borrowed = Resources.of((plain_kind(name).as_revocable, amount) for name, amount in short.items())
    if not borrowed or borrowed not in free:
        return None
    owned = take(free, {name: amount for name, amount in quantities.items() if name not in short}, prefer)
    return None if owned is None else owned + borrowed


def ports_of(resources: Resources) -> tuple[int, ...]:
    return tuple(sorted(port for kind, ports in resources.members.items() if kind.name == "ports" for port in ports))


def place(
    request: Request,
    count: int,
    offers: Iterable[MergedOffer],
    occupied: Container[str] = (),
    same: str | None = None,
    running: Iterable[Agent] = (),
) -> list[Place]:
    """Places for up to `count` tasks.

    `occupied` has the values of `one_per` that the job's earlier tasks have, and `same` their value of `same`.
    `running` has the agent of each of its live tasks.
    """
    groups: defaultdict[str | None, list[MergedOffer]] = defaultdict(list)
    for offer in offers:
        if offer.agent.suits(request):
            groups[_value(offer.agent, request.same)].append(offer)
    candidates = groups.values() if same is None else [groups[same]]
    crowding = Counter(agent.attributes.get(request.spread) for agent in running) if request.spread else Counter()
    places = (list(islice(_places(request, group, occupied, crowding), count)) for group in candidates)
    return max(places, key=len, default=[])


def explain_obstacle(request: Request, role: str, agents: Sequence[MergedOffer]) -> str | None:
    """A sentence on why not even an idle cluster could meet the request, or None. `agents` hold their totals."""
    if not agents:
        return "The cluster has no active agent."

    def is_usable(kind: Kind) -> bool:
        return kind.allocatable_to(role) and is_interchangeable(kind)

    suitable = (it for it in agents if it.agent.suits(request))
    totals = ((it.agent, _allowed(it.free, request.prefer).filter(is_usable)) for it in suitable)
    at_once = request.count if request.gang or request.one_per else 1
    placement = Placement[Agent](request.one_per, request.same, lambda agent: agent.attributes)
    if not (obstacle := find_obstacle(SlotSpec(request.slot), at_once, placement, totals)):
        return None
    if obstacle.code == "no_match":
        conditions = [str(it) for it in request.constraints]
        conditions += [f"a {name!r}" for name in (request.one_per, request.same) if name]
        return f"No agent has {' and '.join(conditions)}."
    if obstacle.code == "too_many":
        how = f"one per {request.one_per}" if request.one_per else "at once"
        return f"The job needs {request.count} tasks, {how}, and the whole cluster has room for {obstacle.room}."
    agent = "matching agent" if request.constraints else "agent"
    whose = f"{'reserved ' if request.prefer == Prefer.RESERVED_ONLY else ''}for role {role!r}"
    if name := obstacle.resource:
        needed, largest = _amounts({name: obstacle.needed}), _amounts({name: obstacle.largest})
        return f"A task needs {needed}, and no {agent} is large enough: the largest has {largest} {whose}."
    if (ports := request.listed_ports) and not any(SlotSpec(ports).count(it.free) for it in agents):
        offered = agents[0].free.filter(lambda kind: kind.name == PORTS.name) or "none"
        return f"A task needs {ports}, which no agent has in its --resources. {agents[0].agent.hostname} has {offered}."
    return f"A task needs {_amounts(request.quantities)}, and no one {agent} has all of that {whose}."


def _amounts(quantities: Quantities) -> str:
    return units.amounts({name: to_float(it) for name, it in quantities.items()}, exact=True)


def _allowed(free: Resources, prefer: Prefer | str) -> Resources:
    if prefer in (Prefer.RESERVED_ONLY, Prefer.UNRESERVED_ONLY):
        return free.filter(lambda kind: kind.reserved == (prefer == Prefer.RESERVED_ONLY))
    return free


def _places(
    request: Request, offers: list[MergedOffer], occupied: Container[str], crowding: Counter[str | None]
) -> Iterator[Place]:
    """Fill one offer after another. With `spread`, each task goes to the value that has the fewest so far."""
    chosen: set[str | None] = set()

    def fill(offers: list[MergedOffer]) -> Iterator[Place]:
        for offer in offers:
            free, value = offer.free, _value(offer.agent, request.one_per)
            while value is None or not (value in occupied or value in chosen):
                if not (resources := _take_slot(request, free)):
                    break
                free -= resources
                chosen.add(value)
                yield Place(offer, resources)

    by_value: defaultdict[str | None, list[MergedOffer]] = defaultdict(list)
    for offer in offers:
        by_value[offer.agent.attributes.get(request.spread or "")].append(offer)
    turns = [(crowding[value], order, fill(alike)) for order, (value, alike) in enumerate(by_value.items())]
    heapify(turns)
    while turns:
        tasks, order, places = heappop(turns)
        if found := next(places, None):
            yield found
            heappush(turns, (tasks + 1, order, places))


def _take_slot(request: Request, free: Resources) -> Resources | None:
    resources = (take_or_borrow if request.preemptible else take)(free, request.quantities, request.prefer)
    if not (resources and request.listed_ports):
        return resources
    ports = SlotSpec(request.listed_ports)
    return resources + ports.take(free, 1) if ports.count(free) else None


def _value(agent: Agent, attribute: str | None) -> str | None:
    return agent.attributes[attribute] if attribute else None
