"""The allocator's records. They refer to each other, so they share a module.

Each group of fields is headed by the module that writes it. The master keeps agents, frameworks, offers and
allocations as handles: it sets `owner` to its own record, and only reads the rest.

Resources are *plain* if they are neither reserved nor revocable. Quota counts those, and reservations.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from math import inf
from operator import attrgetter
from typing import Any, TypeAlias

import msgspec

from offerd.allocator.state.structures.history import History
from offerd.allocator.state.structures.tally import Tally
from offerd.allocator.state.structures.vectors import Vector
from offerd.allocator.state.subscription import NO_SUBSCRIPTION, SMALL_MATCH_COST, Subscription
from offerd.allocator.state.volumes import Volumes
from offerd.model.constraints import AgentFilter, Constraint, Facts, Selector
from offerd.model.resources.algebra import NOTHING, Quantities, Resources
from offerd.model.slots.fitting import SlotSpec
from offerd.model.slots.placement import Placement
from offerd.wire.steps import Steps

Anchor: TypeAlias = tuple[Selector | None, str | bytes]  # An attribute and its value, or None and an agent's ID.
QueueEntry: TypeAlias = tuple[float, int, int, "Node"]  # (key, served, serial, node): see stages/drf.py.

Histories: TypeAlias = tuple[History, History]  # Of tasks without a time limit, and with one.

MAX_ROUND_COST = 1000  # In one slice. round.py says what a cost is.

_attributes_of = attrgetter("facts.values")
_new_counts: Callable[[], dict[str, int]] = partial(defaultdict, int)


def _new_histories() -> Histories:
    return History(), History()


@dataclass(slots=True, eq=False)
class ClusterTotals:
    # state/ledger.py
    total: Vector = 0
    capacity: Vector = 0  # The part of `total` that is not revocable.
    used: Vector = 0
    revocable_used: Vector = 0


@dataclass(slots=True, eq=False, repr=False)
class Agent:
    # changes/agents.py
    id: bytes
    owner: Any
    facts: Facts
    active: bool
    gpu: bool = False  # Offered only to frameworks with GPU_RESOURCES.
    remote: bool = False  # Offered only to frameworks with REGION_AWARE.

    # state/ledger.py
    total: Resources = NOTHING
    free: Resources = NOTHING  # Without shared volumes.
    shared: Resources = NOTHING  # Shared volumes, which can be offered however often they are in use.
    offers: dict["Offer", None] = field(default_factory=dict)
    allocations: dict["Allocation", None] = field(default_factory=dict)
    volumes: Volumes = field(default_factory=Volumes)
    size: Vector = 0  # The scalars of `total`.
    free_size: Vector = 0
    free_plain: Vector = 0
    lent: Vector = 0
    entries: int = 0  # The length of `total`, as `count_entries` measures it.
    reserved_entries: dict[str, int] = field(default_factory=dict)  # The reserved ones, by top-level role.
    all_plain: bool = True
    is_uniform: bool = True  # All is plain, and no disk is special, so vectors tell how many uniform slots fit.
    overdrawn: bool = False  # Its tasks use more than it has, as they may after it shrinks.
    changes: int = 0  # Counts the changes to its grants, and in state/holds.py those to its holds.

    # state/agent_queue.py
    merge_until: float = inf  # Until then, what is free waits to be merged with an offer that is out. Or infinite.
    wakes_at: float = inf
    freed_at: float = -inf  # For the master.

    # stages/eligible.py, for idle clients
    turn: int = 0  # The idle client to be served next is the first at or after this index.
    next_turn: int = 0  # What `turn` becomes when something is launched here.
    rationed_until: float = -inf  # No idle client is served before then.

    filters: list["Filter"] = field(default_factory=list)  # state/filters.py
    unmatched: int = 0  # stages/eligible.py: the clients whose offer constraints are known to exclude it.
    holds: list["Hold"] = field(default_factory=list)  # state/holds.py
    # lending.py and stages/loans.py: the clients that took loans back here. Nothing is lent while they want more.
    reclaimed_by: int = 0

    def loans(self) -> list["Grant"]:
        """Return the offers and then the allocations that have lent resources, youngest first."""
        grants: list[Grant] = [*reversed(self.offers), *reversed(self.allocations)]
        return [grant for grant in grants if grant.lent]

    def used_by_role(self) -> dict[str, Resources]:
        return by_role(self.allocations)

    def offered_by_role(self) -> dict[str, Resources]:
        return by_role(self.offers)


@dataclass(slots=True, eq=False, repr=False)
class Framework:
    # changes/frameworks.py
    id: bytes
    owner: Any
    name: str = ""
    active: bool = False
    subscription: Subscription = NO_SUBSCRIPTION
    suppressed_roles: set[str] = field(default_factory=set)
    clients: dict[str, "Client"] = field(default_factory=dict)  # By role, with roles that it left but has tasks in.
    mask: int = 0
    unsynced_roles: OrderedDict[str, None] = field(default_factory=OrderedDict)  # Clients yet to follow a change.
    roles_to_unfilter: set[str] = field(default_factory=set)

    # changes/activity.py
    declines: int = 0  # In a row.
    declining_since: float = 0.0  # The first of those.
    revived_at: float = -inf

    # changes/offer_timeouts.py
    last_answered: int = 0  # The serial of the offer that it answered last.
    excused_until: float = -inf  # Until then, its later offers are not contested.

    offers: dict["Offer", None] = field(default_factory=dict)  # state/ledger.py
    requests: list["Request"] = field(default_factory=list)  # requests/matching.py
    holds_paused_until: float = -inf  # holds/keeping.py

    def used_by_role(self) -> dict[str, Resources]:
        return {role: client.tally.resources for role, client in self.clients.items() if client.allocations}


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Node:
    """A place in the tree that fair order walks: a role, the group of one role's clients, or a client."""

    serial: int
    weight: float = 1.0  # changes/roles.py
    mask: int = 0  # changes/frameworks.py: the clients at or below it.
    granted: Vector = 0  # state/ledger.py: what is in their tasks and offers.
    held: Vector = 0  # state/holds.py: what their holds add to their share.

    # stages/leads.py
    lead: float = 0.0  # In share-seconds. It is negative for a lag.
    bias: float = 0.0  # What that adds to its share in fair order.

    # stages/drf.py
    served: int = 0  # The serial of its last offer, which breaks ties.
    share: float = 0.0
    needs: Vector = 0  # Counts of the clients with demand at or below it, by the resources that they use.
    entry: QueueEntry | None = None  # Its place in its parent's queue, while it has demand.

    # state/shares.py
    usage: Sequence[float] = ()  # Each lane of `granted`, averaged over time, as of `usage_at`.
    usage_at: float = 0.0


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Branch(Node):
    """A node that has children."""

    # stages/drf.py
    queue: list[QueueEntry] = field(default_factory=list)  # The children with demand, in order.
    cursor: tuple[int, tuple[float, int, int]] | None = None  # No client of this mask is before that place in it.
    fractions: list[float] = field(default_factory=list)  # Its part of the cluster, for each resource.
    next_task_share: float = 0.0  # What its first client's next task is likely to add to its share, or 0 if unknown.
    added_fractions: list[float] | None = None  # What it adds to its parent's `rescaled` or `unscaled`.
    added_needs: Vector = 0  # What it adds to its parent's `needs`.


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class ClientGroup(Branch):
    """The frameworks of one role, which together count as one more child of that role."""

    clients: dict["Client", None] = field(default_factory=dict)  # changes/frameworks.py
    stale: list["Client"] = field(default_factory=list)  # stages/drf.py: the clients to rate again.
    backfilled: "Hold | None" = None  # state/holds.py: the one hold of theirs that counts toward no share.


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Role(Branch):
    # state/roles.py
    name: str
    parent: "Role | None"
    own: ClientGroup
    path: tuple["Role", ...] = ()  # Itself, then its ancestors, and last the root.
    children: dict[str, "Role"] = field(default_factory=dict)

    # stages/drf.py
    stale: dict["Role | ClientGroup", None] = field(default_factory=dict)  # The children to rate again.
    rescaled: list[float] = field(default_factory=list)  # The sum of fractions / share, over children with demand.
    unscaled: list[float] = field(default_factory=list)  # The sum of the other children's fractions.
    is_discounted: bool = False  # Its children's demand has it rated at noticeably less than it has.
    newcomer: "Client | None" = None  # The client below it that was served last, if that had never launched.

    # state/ledger.py. These count the whole subtree.
    reservations: int = 0
    reserved: Vector = 0
    consumed: Vector = 0  # Reservations, and plain resources in tasks and offers.
    offered: Vector = 0  # The part of that which is in offers.
    borrowed: Vector = 0

    promised: Vector = 0  # state/holds.py: the size of all holds in the subtree.

    # state/run_times.py. These are of the role's own frameworks.
    histories: Histories = field(default_factory=_new_histories)
    usual_seconds: float = 0.0  # How long its tasks have run lately.

    # state/quotas.py, which has the equations
    quota_path: tuple["Role", ...] = ()  # The roles on its path that have quota, from the top down.
    guarantee: Vector = 0
    limit: Vector = 0
    limited: Vector = 0  # The lanes that have a limit.
    unmet_below: Vector = 0
    unmet_own: Vector = 0
    unmet: Vector = 0
    capped_lanes: Vector = 0  # The lanes in which its quota ever capped an offer.
    was_capped: bool = False  # Its quota has capped an offer since agents were last rescanned for it.

    @property
    def top(self) -> "Role":
        """The top-level role on the path to this role."""
        return self.path[-2]

    @property
    def is_in_tree(self) -> bool:
        """Whether the role has a parent role or children."""
        return len(self.path) > 2 or bool(self.children)

    def subtree(self) -> list["Role"]:
        """Return the role and its descendants, parents before their children."""
        roles = [self]
        for role in roles:
            roles += role.children.values()
        return roles


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Client(Node):
    """One framework in one role. Its `mask` is the single bit `1 << index`."""

    # changes/frameworks.py
    framework: Framework
    role: Role
    index: int
    minimum: Sequence[Quantities] = ()  # An offer must contain one of these.
    agent_filter: AgentFilter | None = None  # Its offer constraints.

    # state/ledger.py
    allocations: dict["Allocation", None] = field(default_factory=dict)
    offers: dict["Offer", None] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)  # The sum of its allocations.
    used: Vector = 0
    next_task: Vector = 0  # A guess at its next task's size: that of its last launch or request.

    histories: Histories = field(default_factory=_new_histories)  # state/run_times.py
    filters: dict["Filter", float] = field(default_factory=dict)  # state/filters.py: when each ends.
    unmatched: set[Agent] = field(default_factory=set)  # stages/eligible.py
    declined_at: float = -inf  # changes/activity.py
    line_paused_until: float = -inf  # holds/keeping.py: until then, its holds do not wait in line.
    spread_tasks: dict[str, dict["Allocation", None]] = field(default_factory=dict)  # state/ledger.py: by request name.


@dataclass(slots=True, eq=False, repr=False)
class Filter:
    """Declined resources of one agent. All clients that declined the same share it, so one comparison serves them."""

    agent: Agent
    resources: Resources
    mask: int = 0


class Grant(msgspec.Struct, eq=False):
    """Resources of one agent that a client has, in an offer or in use."""

    # state/ledger.py
    client: Client
    agent: Agent
    resources: Resources
    taken: Resources  # What it takes from the agent's `free`: no shared volumes, and lent resources as plain ones.
    size: Vector
    plain: Vector
    lent: Vector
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

    # state/run_times.py
    started: float = 0.0
    time_limit: float = inf  # Its own, if that is less than its role's maximum run time.
    ends_by: float = inf  # When its time limit or its role's maximum run time ends it.

    spread_as: str | None = None  # state/ledger.py: the name of the request that it came from, if that is spread.


class Offer(Grant):
    # stages/commit.py
    serial: int = 0
    made: float = 0.0
    sent: bool = False
    request: "Request | None" = None  # The request that it answers.
    slots: int = 0
    time_limit: float = inf  # For the tasks that are launched on it.

    @property
    def request_name(self) -> str | None:
        return self.request.name if self.request else None


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Request:
    """One entry of a REQUEST call: so many slots of one size, and where they may go."""

    # requests/reading.py, when the call is read
    client: Client
    encoded: bytes | None = None  # Its message, by which a later call's repetition of it is known.
    name: str | None
    slot: SlotSpec
    count: int = 1
    agent_id: bytes | None = None
    constraints: Sequence[Constraint] = ()
    match_cost: int = 0  # The cost of checking one agent against its constraints and its client's.
    is_gang: bool = False  # All slots must come at once. The message calls this `together`.
    is_minimum: bool = False  # It stands for the smallest ordinary offer that its client takes, and only gets holds.
    distinct: Selector | None = None
    same: Selector | None = None
    spread: Selector | None = None
    time_limit: float = inf
    priority: int = 0
    preemptible: bool = False
    includes_offered: bool = False  # The unanswered offers of the request that it repeats count as its own.

    # stages/commit.py, through `fill` and `reopen`
    missing: int  # The slots that have not been offered.
    offers: dict[Offer, None] = field(default_factory=dict)
    taken_values: set[str] = field(default_factory=set)  # The values of `distinct` that have a slot.
    same_value: str | None = None

    # requests/matching.py
    position: int = 0  # Its place in the latest call.
    since: float = 0.0  # When it, or the earlier request that it repeats, began to wait.
    replaced: bool = False  # A later call, or the loss of its role, has ended it.
    search: Iterator[Agent | None] | None = None
    found: Placement[Agent] | None = None  # Where the slots of a gang were seen to be free.
    may_borrow: bool = False  # It is preemptible, and has found too little that is not lent.
    spread_counts: dict[str, int] = field(default_factory=_new_counts)  # Its slots and tasks, by value of `spread`.
    spread_most: float = inf  # The most that one value may have, in this pass of the search.

    holds: dict["Hold", None] = field(default_factory=dict)  # state/holds.py: one for each slot, or for the whole gang.

    # holds/granting.py
    plan: Steps[dict[Agent, int] | None] | None = None  # The choice of agents for a gang, if that is under way.
    retry_at: float = -inf  # It gets no hold before then, since the last one failed.

    # stages/feasibility.py
    need: Vector = 0  # One slot, for a quick first test. It may leave resources out.
    is_uniform: bool = False  # `need` leaves nothing out, and any resources of those names will do.
    key: Hashable = None  # It is the same for requests that the same resources would answer next.
    anchor: Anchor | None = None  # Something that every matching agent has.
    generation: int = 0  # The fields below are valid while this equals `Feasibility.generation`.
    infeasible: bool = False  # Not even an empty cluster could answer it. holds/planning.py finds that out.
    room: dict[str, int] = field(default_factory=dict)  # How many slots fit on the agents of each value of `same`.
    most_room: int | None = None

    @property
    def at_once(self) -> int:
        """How many slots must be free for an answer."""
        return self.missing if self.is_gang else 1

    @property
    def answers(self) -> int:
        """How many times that many slots it still needs."""
        return min(self.missing, 1) if self.is_gang else self.missing

    @property
    def fits_anywhere(self) -> bool:
        """Whether any agent will do that has one slot free."""
        chooses = self.match_cost or self.agent_id is not None or {self.distinct, self.same, self.spread} != {None}
        return self.is_uniform and not (chooses or self.is_gang or self.is_minimum)

    @property
    def most_per_agent(self) -> int:
        return self.missing if self.distinct is None else 1

    def most_agents(self, usual: int) -> int:
        """Return how many agents can be checked in the time that `usual` agents take for a simple request."""
        return max(usual * SMALL_MATCH_COST // max(self.match_cost, SMALL_MATCH_COST), 1)

    def matches(self, agent: Agent) -> bool:
        facts = agent.facts
        for constraint in self.constraints:
            if not constraint.holds(facts):
                return False
        return (
            (self.agent_id is None or self.agent_id == agent.id)
            and (self.distinct is None or self.distinct in facts.values)
            and (self.same is None or self.same in facts.values)
        )

    def admits(self, agent: Agent) -> bool:
        """Whether the agent matches, and `distinct` and `same` allow it beside the slots offered so far."""
        values = agent.facts.values
        return (
            self.matches(agent)
            and (self.distinct is None or values[self.distinct] not in self.taken_values)
            and (self.same is None or self.same_value in (None, values[self.same]))
        )

    def take_over(self, earlier: "Request") -> None:
        """Go on from where an equivalent request has got to."""
        self.found, self.may_borrow, self.retry_at = earlier.found, earlier.may_borrow, earlier.retry_at
        self.generation, self.infeasible = earlier.generation, earlier.infeasible

    def take_offers(self, earlier: "Request") -> None:
        """Count unanswered offers as this request's own. Its framework had not seen them when it asked again."""
        for offer in list(earlier.offers):
            if self.missing:
                del earlier.offers[offer]
                self.fill(offer, min(offer.slots, self.missing))

    def site_of(self, agent: Agent) -> str | None:
        return None if self.same is None else agent.facts.values[self.same]

    def new_placement(self) -> Placement[Agent]:
        return Placement(self.distinct, self.same, _attributes_of)

    def fill(self, offer: Offer, slots: int) -> None:
        offer.request, offer.slots, offer.time_limit = self, slots, self.time_limit
        self.offers[offer] = None
        self.missing -= slots
        if self.distinct is not None:
            self.taken_values.add(offer.agent.facts.values[self.distinct])
        if self.same is not None:
            self.same_value = offer.agent.facts.values[self.same]

    def reopen(self, offer: Offer) -> None:
        self.missing += offer.slots
        if self.distinct is not None:
            self.taken_values.discard(offer.agent.facts.values[self.distinct])
        if self.missing == self.count:
            self.same_value = None


class Lack(IntEnum):
    """What stands between a hold and its slots."""

    NOTHING = 0
    LOANS = 1  # Only lent resources, which can be taken back.
    TASKS = 2  # Tasks that must end, or offers that must be answered.


@dataclass(slots=True, eq=False, repr=False)
class HeldAgent:
    """What one hold has of one agent."""

    # state/holds.py
    slots: int
    since: float
    closed_until: float = -inf  # Nothing is backfilled before then.
    claimed: Vector = 0  # The quota that its slots need.
    returning: dict[Allocation, Role] = field(default_factory=dict)  # The blockers whose quota it counts on.
    kept_out: int = 0  # The clients that it has bound here, since a review last gave the agent a round.

    # holds/forecast.py
    forecast_at: float = -inf
    changes: int = -1  # The agent's at that time.
    lack: Lack = Lack.TASKS
    blockers: Sequence[Grant] = ()  # The grants that must end, in the order in which they are expected to.
    lacking: Vector = 0  # The part of the slots that is not free.
    spare: Vector = 0  # The part of what is free that the slots will not need, once the blockers have ended.
    ready_at: float = -inf  # When the slots are expected to be free.
    doubt: float = 0.0  # How many seconds that is likely to be off.
    open_until: float = -inf  # A task that ends by then is not expected to delay them.
    is_overdue: bool = False  # `open_until` rests only on the age of a task.


@dataclass(slots=True, eq=False, repr=False)
class Hold:
    """What is kept for one slot of a waiting request, or for a whole gang.

    A hold that lacks quota has a `scope` and no agents. It keeps only quota, and only from the clients of that role.
    One with neither waits *in line*: it keeps nobody out, and takes the place of a task of its size that ends.
    """

    # state/holds.py
    request: Request
    serial: int
    since: float
    need: Vector  # One slot.
    size: Vector  # All slots.
    account: Role  # The role to whose quota it is charged.
    scope: Role | None = None
    agents: dict[Agent, HeldAgent] = field(default_factory=dict)
    by_value: dict[str, Agent] = field(default_factory=dict)  # By the value of the request's `distinct`.
    claims: dict[Role, Vector] = field(default_factory=dict)  # Its part of `HoldIndex.claims`.
    counted: Vector = 0  # What it adds to shares.

    # holds/keeping.py. The first five sum up those of its agents.
    lack: Lack = Lack.NOTHING
    lacking: Vector = 0
    ready_at: float = -inf
    open_until: float = -inf
    is_overdue: bool = False
    last: Agent | None = None  # The agent that it will wait for longest.
    longest_open: Agent | None = None  # The agent that `open_until` comes from.
    review_at: float = inf
    survey_at: float = -inf

    @property
    def is_in_line(self) -> bool:
        return not self.agents and self.scope is None


class Round(msgspec.Struct, eq=False):
    """All that a round remembers from one pick to the next. Ints are masks of clients, apart from two counts."""

    # round.py
    agent: Agent
    takers: int  # They may still take an ordinary offer.
    requesters: int  # They have a request that may still fit.
    cost: int = 1  # Since it began, or was last resumed.
    changes: int = 0  # The agent's, when the round was paused.
    contenders: int = 0  # Those among whom the last pick was made.
    minimum_checked: int = 0  # Their own minimums have been compared with what is free.
    passed: dict[int, int] = {}  # By priority: their requests of that priority do not fit.

    # round.py. These matter only for roles with an unmet guarantee.
    claimants: int = 0  # Everybody who has been in the running. A parent's guarantee is divided among them.
    no_guarantee: int = 0  # Nothing here counts toward their guarantee.
    had_part: int = 0  # They were offered their part of a parent's guarantee, or have a filter against it.
    refused_part: int = 0  # They have a filter against it, so it passes to their siblings.

    # holds/granting.py
    waiting: int = 0  # They may want a hold here.
    passed_over: int = 0  # They got no hold here, but count as demand until the next offer.
    capped: int = 0  # They wait for their limit, which only their own top-level role can use up.
    passed_for_holds: dict[int, int] = {}  # Like `passed`.
    gatherable: dict[Vector, Vector] = {}  # By slot: the most that a hold could gather.
    in_vain: set[Hashable] = set()  # Slots that cannot be held, with the holds in their way.
    has_moved_holds: bool = False
    is_postponed: bool = False  # A gang's agents are still being chosen, so the agent needs another round.

    @property
    def demand(self) -> int:
        """Those who count as demand in a role tree, even if they cannot be picked."""
        return self.contenders | self.waiting | self.passed_over

    @property
    def is_long(self) -> bool:
        return self.cost > MAX_ROUND_COST


def by_role(grants: Collection[Grant]) -> dict[str, Resources]:
    if not grants:
        return {}
    parts = defaultdict(list)
    for grant in grants:
        parts[grant.client.role].append(grant.resources)
    return {role.name: Resources.sum(resources) for role, resources in parts.items()}
