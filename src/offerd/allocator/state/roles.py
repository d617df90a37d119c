"""The tree of roles. A role exists while it has clients, children, quota or reservations."""

from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import count

from offerd.allocator.state.clients import switched
from offerd.allocator.state.records import Client, ClientGroup, Histories, Role
from offerd.model.resources.algebra import Quantities
from offerd.model.roles import parent_of


@dataclass(frozen=True)
class Quota:
    """A missing guarantee is zero, and a missing limit is no limit."""

    guarantees: Quantities = field(default_factory=dict)
    limits: Quantities = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.guarantees or self.limits)


NO_QUOTA = Quota()
MAX_PAST_ROLES = 10_000  # Whose run times are remembered.


class RoleTree:
    def __init__(self) -> None:
        self.serials = count(1)  # Numbers nodes and offers alike, so that a new node ties as if it was just served.
        self.root = Role(serial=0, name="", parent=None, own=ClientGroup(serial=0))
        self.root.path = (self.root,)
        self.by_name: dict[str, Role] = {}
        self.weights: dict[str, float] = {}
        self.quotas: dict[str, Quota] = {}
        self.lingering: OrderedDict[Role, float] = OrderedDict()  # Unused roles, kept until then for their history.
        self.reshaped: dict[Role, None] = {}  # Roles that became or ceased to be a parent, until the sorter sees it.
        self._past: OrderedDict[str, Histories] = OrderedDict()  # A role may have no framework between two jobs.

    def ensure(self, name: str) -> Role:
        """Return the role, after creating it and its ancestors if need be."""
        if (role := self.by_name.get(name)) is None:
            above = parent_of(name)
            parent = self.ensure(above) if above else self.root
            serial, weight = next(self.serials), self.weights.get(name, 1.0)
            own = ClientGroup(serial=serial, served=serial)
            role = Role(serial=serial, served=serial, weight=weight, name=name, parent=parent, own=own)
            role.path, role.quota_path = (role, *parent.path), parent.quota_path
            role.histories = self._past.pop(name, role.histories)
            self.by_name[name] = parent.children[name] = role
            if above and len(parent.children) == 1:
                self.reshaped[parent] = None
        return role

    def in_use(self, role: Role) -> bool:
        return bool(role.own.clients or role.children or role.reservations or role.name in self.quotas)

    def remove(self, role: Role, parent: Role) -> None:
        del self.by_name[role.name], parent.children[role.name]
        self.reshaped.pop(role, None)
        if any(history.count for history in role.histories):
            self._past[role.name] = role.histories
            if len(self._past) > MAX_PAST_ROLES:
                self._past.popitem(last=False)
        role.path, role.quota_path = (), ()  # Both refer to the role, and the daemons rarely collect cycles.
        if parent.parent and not parent.children:
            self.reshaped[parent] = None


class RoleSet:
    """Some roles, and the mask of all clients at or below any of them."""

    def __init__(self) -> None:
        self.roles: dict[Role, None] = {}
        self.mask = 0
        self._below: dict[Role, set[Role]] = {}  # The members below each role.

    def set(self, role: Role, is_member: bool) -> None:
        if is_member == (role in self.roles):
            return
        ancestors = role.path[1:-1]
        if is_member:
            self.roles[role] = None
            self.mask |= role.mask
            for ancestor in ancestors:
                self._below.setdefault(ancestor, set()).add(role)
            return
        del self.roles[role]
        for ancestor in ancestors:
            self._below[ancestor].remove(role)
            if not self._below[ancestor]:
                del self._below[ancestor]
        if self.roles.keys().isdisjoint(ancestors):
            self.mask ^= role.mask
            for descendant in self._below.get(role, ()):
                self.mask |= descendant.mask

    def client_changed(self, client: Client, exists: bool) -> None:
        self.mask = switched(self.mask, client.mask, exists and not self.roles.keys().isdisjoint(client.role.path))
