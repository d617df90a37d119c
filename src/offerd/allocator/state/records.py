"""Agents, frameworks, offers and allocations. The master keeps them as handles: it sets `owner` and reads the rest."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING, Any

import msgspec

from offerd.allocator.state.roles import Node, Role
from offerd.allocator.state.subscription import NO_SUBSCRIPTION, Subscription
from offerd.allocator.state.vectors import Packed
from offerd.allocator.state.volumes import Volumes
from offerd.allocator.tally import Tally
from offerd.model.constraints import AgentFilter, Facts
from offerd.model.resources.algebra import NOTHING, Quantities, Resources

if TYPE_CHECKING:
    from offerd.allocator.requests.reading import Request
    from offerd.allocator.state.filters import Refusal
    from offerd.allocator.state.holds import Plan


@dataclass(slots=True, eq=False, repr=False)
class Agent:
    id: bytes
    owner: Any
    facts: Facts
    active: bool
    total: Resources = NOTHING
    free: Resources = NOTHING  # Without shared volumes.
    offers: dict["Offer", None] = field(default_factory=dict)
    allocations: dict["Allocation", None] = field(default_factory=dict)

    shared: Resources = NOTHING  # Shared volumes, which can be offered however often they are held.
    volumes: Volumes = field(default_factory=Volumes)
    size: Packed = 0  # Of `total`.
    entries: int = 0  # How long a list `total` is: see `ledger.count_entries`.
    reserved_entries: dict[str, int] = field(default_factory=dict)  # The same, by top-level role.
    free_size: Packed = 0
    free_firm: Packed = 0
    lent: Packed = 0
    all_plain: bool = True  # Nothing on it is reserved or revocable.
    gpu: bool = False  # Only for frameworks that can use GPUs.
    remote: bool = False
    overdrawn: bool = False  # Its tasks hold more than it has, as after it shrinks.

    refusals: list["Refusal"] = field(default_factory=list)
    unmatched: int = 0  # The clients whose offer constraints are known to exclude it.
    reclaimed_by: int = 0  # The owners that took loans back here. Nothing here is lent while they want it.
    turn: int = 0  # Among idle clients, it is the turn of the first at or after this index.
    next_turn: int = 0  # What `turn` becomes when something is launched.
    rationed_until: float = -inf
    hold_until: float = inf  # Until then, what is free waits for the answer to an offer. Infinite for no wait.
    wakes_at: float = inf
    freed_at: float = -inf
    plan: "Plan | None" = None

    def loans(self) -> list["Grant"]:
        """Its offers and then its allocations with lent resources, youngest first."""
        grants: list[Grant] = [*reversed(self.offers), *reversed(self.allocations)]
        return [grant for grant in grants if grant.lent]

    def used_by_role(self) -> dict[str, Resources]:
        return by_role(self.allocations)

    def offered_by_role(self) -> dict[str, Resources]:
        return by_role(self.offers)


@dataclass(slots=True, eq=False, repr=False)
class Framework:
    id: bytes
    owner: Any
    name: str = ""
    active: bool = False
    subscription: Subscription = NO_SUBSCRIPTION
    suppressed_roles: set[str] = field(default_factory=set)
    offers: dict["Offer", None] = field(default_factory=dict)

    clients: dict[str, "Client"] = field(default_factory=dict)  # Also for roles that it left, while it holds anything.
    unsettled_roles: OrderedDict[str, None] = field(default_factory=OrderedDict)  # See `Roster._follow`.
    roles_to_unfilter: set[str] = field(default_factory=set)
    mask: int = 0
    requests: list["Request"] = field(default_factory=list)
    declines: int = 0  # In a row.
    revived_at: float = -inf
    nothing_aside_until: float = -inf
    last_answered: int = 0  # An offer's serial.
    excused_until: float = -inf  # Until then, later offers than that one are not contested.

    def used_by_role(self) -> dict[str, Resources]:
        return {role: client.tally.resources for role, client in self.clients.items() if client.allocations}


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Client(Node):
    """One framework in one role. Its `mask` is its own bit."""

    framework: Framework
    role: Role
    index: int
    minimum: Sequence[Quantities] = ()  # An offer must hold one of these.
    agent_filter: AgentFilter | None = None
    unmatched: set[Agent] = field(default_factory=set)
    refusals: dict["Refusal", float] = field(default_factory=dict)  # Until when.
    allocations: dict["Allocation", None] = field(default_factory=dict)
    offers: dict["Offer", None] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    used: Packed = 0
    last_launch: Packed = 0
    displaced_at: float = -inf  # When it last lost its plan to another client's.


class Grant(msgspec.Struct, eq=False):
    """Resources of one agent that a client has, in an offer or in use."""

    client: Client
    agent: Agent
    resources: Resources
    taken: Resources  # What it takes from the agent's `free`: no shared volumes, and what is lent is not marked.
    size: Packed
    firm: Packed
    lent: Packed
    owner: Any = None
    open: bool = True

    @property
    def framework(self) -> Framework:
        return self.client.framework

    @property
    def role(self) -> str:
        return self.client.role.name


class Allocation(Grant):
    """The resources of a task or an executor."""


class Offer(Grant):
    serial: int = 0
    made: float = 0.0
    sent: bool = False
    request: "Request | None" = None
    slots: int = 0

    @property
    def request_name(self) -> str | None:
        return self.request.name if self.request else None


def by_role(grants: Collection[Grant]) -> dict[str, Resources]:
    if not grants:
        return {}
    parts = defaultdict(list)
    for grant in grants:
        parts[grant.client.role].append(grant.resources)
    return {role.name: Resources.sum(resources) for role, resources in parts.items()}
