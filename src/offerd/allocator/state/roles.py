"""The tree of roles. A role exists while it has clients, children, quota or reservations."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, TypeAlias

from offerd.allocator.state.vectors import Packed
from offerd.model.resources.algebra import Quantities
from offerd.model.roles import parent_of

if TYPE_CHECKING:
    from offerd.allocator.state.records import Client

Entry: TypeAlias = tuple[float, int, int, "Node"]  # Key, when last served, serial: the order of a queue.


@dataclass(frozen=True)
class Quota:
    """A missing guarantee is zero, and a missing limit is no limit."""

    guarantees: Quantities = field(default_factory=dict)
    limits: Quantities = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.guarantees or self.limits)


NO_QUOTA = Quota()


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Node:
    """A place in fair order. `share`, `needs` and `entry` belong to `FairOrder`, and the usage to `Shares`."""

    serial: int
    weight: float = 1.0
    mask: int = 0  # The clients at or below it.
    held: Packed = 0  # In tasks and offers.
    served: int = 0  # The serial of its last offer, which breaks ties.
    share: float = 0.0
    needs: Packed = 0  # Counts of the clients with demand at or below it, by what they use.
    entry: Entry | None = None  # In its parent's queue, while it has demand.
    usage: dict[str, float] | None = None  # Holdings averaged over time, as of `usage_at`.
    usage_at: float = 0.0


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Branch(Node):
    queue: list[Entry] = field(default_factory=list)
    vector: list[float] = field(default_factory=list)  # Fractions of the cluster.
    part: list[float] | None = None  # What it adds to its parent's `rescaled` or `plain`.
    step: float = 0.0  # What the next task of its first client is likely to add to its share. Zero if unknown.
    wants: Packed = 0  # What it adds to its parent's `needs`.


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Group(Branch):
    """The frameworks of one role, which count as one more child of it."""

    clients: dict["Client", None] = field(default_factory=dict)
    stale: list["Client"] = field(default_factory=list)


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Role(Branch):
    name: str
    parent: "Role | None"
    own: Group
    path: tuple["Role", ...] = ()  # Itself, then its ancestors, the root included.
    children: dict[str, "Role"] = field(default_factory=dict)
    stale: dict["Role | Group", None] = field(default_factory=dict)
    rescaled: list[float] = field(default_factory=list)  # The sum of vector / share, over children with demand.
    plain: list[float] = field(default_factory=list)  # The sum of the other children's vectors.
    newcomer: "Client | None" = None  # The client below it that was served last, if that had never launched.

    # These count the whole subtree.
    reservations: int = 0
    reserved: Packed = 0
    consumed: Packed = 0  # Reservations, and firm resources in tasks and offers.
    borrowed: Packed = 0

    # These belong to `Quotas`.
    ruled: tuple["Role", ...] = ()  # The roles on its path that have quota, from the top down.
    guarantee: Packed = 0
    limit: Packed = 0
    limited: Packed = 0  # The lanes that have a limit.
    owed_below: Packed = 0  # What its descendants are guaranteed and do not have.
    slack: Packed = 0  # What it is guaranteed and does not have, beyond that.
    owed: Packed = 0  # The two together.
    withheld: Packed = 0  # The lanes in which an offer was ever cut short on its account.
    stinted: bool = False  # Whether that happened since parked agents were last swept for it.

    @property
    def is_in_tree(self) -> bool:
        """Whether it has a parent role or children."""
        return len(self.path) > 2 or bool(self.children)

    def subtree(self) -> list["Role"]:
        """Parents come before their children."""
        roles = [self]
        for role in roles:
            roles += role.children.values()
        return roles


class Roles:
    def __init__(self) -> None:
        self.serials = count(1)
        self.root = Role(serial=0, name="", parent=None, own=Group(serial=0))
        self.root.path = (self.root,)
        self.by_name: dict[str, Role] = {}
        self.weights: dict[str, float] = {}
        self.quotas: dict[str, Quota] = {}
        self.lingering: OrderedDict[Role, float] = OrderedDict()  # Out of use, and kept until then for their history.
        self.reshaped: dict[Role, None] = {}  # Those that gained or lost a child, until `FairOrder` has seen it.

    def ensure(self, name: str) -> Role:
        if (role := self.by_name.get(name)) is None:
            above = parent_of(name)
            parent = self.ensure(above) if above else self.root
            serial, weight = next(self.serials), self.weights.get(name, 1.0)
            own = Group(serial=serial, served=serial)
            role = Role(serial=serial, served=serial, weight=weight, name=name, parent=parent, own=own)
            role.path, role.ruled = (role, *parent.path), parent.ruled
            self.by_name[name] = parent.children[name] = role
            if above and len(parent.children) == 1:
                self.reshaped[parent] = None
        return role

    def in_use(self, role: Role) -> bool:
        return bool(role.own.clients or role.children or role.reservations or role.name in self.quotas)

    def remove(self, role: Role, parent: Role) -> None:
        del self.by_name[role.name], parent.children[role.name]
        self.reshaped.pop(role, None)
        role.path, role.ruled = (), ()  # Frozen cycles are never collected.
        if parent.parent and not parent.children:
            self.reshaped[parent] = None
