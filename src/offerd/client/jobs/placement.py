"""Fitting tasks into what agents offer. Nothing here does any input or output."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from offerd.client.jobs.request import PSEUDOATTRIBUTES, Prefer, Request
from offerd.model.constraints import Facts
from offerd.model.resources.algebra import Amount, Quantities, Resources
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.kinds import Kind
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.scalars import UNIT
from offerd.model.services import address_of
from offerd.wire.proto import mesos_pb2 as pb

if TYPE_CHECKING:
    from offerd.wire.proto.master_pb2 import Response

DEFAULT_AGENT_PORT = 5051


@dataclass(frozen=True)
class Agent:
    id: str
    hostname: str
    attributes: dict[str, str] = field(hash=False)  # As text, with `hostname`, `domain.region` and `domain.zone`.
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
        """From the master's list of agents, which gives a pid where an offer has a URL."""
        ip, _, port = address_of(agent.pid).rpartition(":")
        url = pb.URL(scheme=scheme, address=pb.Address(ip=ip, port=int(port or 0)))
        return cls.of(agent.agent_info.id.value, agent.agent_info, url)

    def suits(self, request: Request) -> bool:
        attributes = self.attributes
        return all(it.holds(attributes) for it in request.constraints) and all(
            name in attributes for name in (request.one_per, request.same) if name
        )


@dataclass(eq=False)
class Lot:
    """What is free on one agent for one role, with the offers that it was merged from."""

    agent: Agent
    free: Resources
    offers: list[pb.Offer] = field(default_factory=list)

    @property
    def role(self) -> str:
        return self.offers[0].allocation_info.role


class Place(NamedTuple):
    lot: Lot
    resources: Resources


def merge_offers(offers: Iterable[pb.Offer]) -> list[Lot]:
    """Offers to different roles stay apart, since one call cannot accept both."""
    lots: dict[tuple[str, str], Lot] = {}
    for offer in offers:
        agent_id, resources = offer.agent_id.value, from_messages(offer.resources)
        if lot := lots.get(key := (agent_id, offer.allocation_info.role)):
            lot.free += resources
        else:
            lot = lots[key] = Lot(Agent.of(agent_id, offer, offer.url), resources)
        lot.offers.append(offer)
    return list(lots.values())


def is_usable(kind: Kind, prefer: Prefer | str) -> bool:
    """Volumes and special disks belong to someone, and revocable resources can be taken back."""
    barred = Prefer.UNRESERVED_ONLY if kind.reserved else Prefer.RESERVED_ONLY
    return not (kind.has_disk_info or kind.revocable) and prefer != barred


def take(free: Resources, request: Request) -> Resources | None:
    """One task's resources out of `free`, or None."""
    return take_quantities(free, request.quantities, request.prefer)


def take_quantities(free: Resources, quantities: Quantities, prefer: Prefer | str) -> Resources | None:
    """Each name is filled in the preferred order, mixing if need be."""
    lacking = dict(quantities)
    direction = 1 if prefer == Prefer.UNRESERVED else -1
    taken: list[tuple[Kind, Amount]] = []
    for kind, amount in sorted(free.items(), key=lambda entry: direction * len(entry[0].roles)):
        if not (wanted := lacking.get(kind.name)) or not is_usable(kind, prefer) or isinstance(amount, frozenset):
            continue
        part = amount.lowest(wanted // UNIT) if isinstance(amount, Ranges) else min(wanted, amount)
        taken.append((kind, part))
        lacking[kind.name] -= quantity(part)
    return None if any(lacking.values()) else Resources.of(taken)


def ports_of(resources: Resources) -> tuple[int, ...]:
    return tuple(sorted(port for kind, ports in resources.members.items() if kind.name == "ports" for port in ports))


def quantity(amount: Amount) -> int:
    """In thousandths; a port counts as one."""
    if isinstance(amount, int):
        return amount
    return UNIT * (amount.size if isinstance(amount, Ranges) else len(amount))


def place(
    request: Request, count: int, lots: Iterable[Lot], occupied: Container[str] = (), same: str | None = None
) -> list[Place]:
    """Places for up to `count` tasks. Earlier tasks have the `occupied` values of `one_per`, and that of `same`."""
    groups: defaultdict[str | None, list[Lot]] = defaultdict(list)
    for lot in lots:
        if lot.agent.suits(request):
            groups[_value(lot.agent, request.same)].append(lot)
    candidates = groups.values() if same is None else [groups[same]]
    return max((list(islice(_places(request, group, occupied), count)) for group in candidates), key=len, default=[])


def _places(request: Request, lots: list[Lot], occupied: Container[str]) -> Iterator[Place]:
    chosen: set[str] = set()
    for lot in lots:
        free, value = lot.free, _value(lot.agent, request.one_per)
        if value is None:
            while resources := take(free, request):
                free -= resources
                yield Place(lot, resources)
        elif value not in occupied and value not in chosen and (resources := take(free, request)):
            chosen.add(value)
            yield Place(lot, resources)


def _value(agent: Agent, attribute: str | None) -> str | None:
    return agent.attributes[attribute] if attribute else None
