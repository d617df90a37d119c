"""Figures for the master's endpoints and metrics."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from offerd.allocator.state import State
from offerd.allocator.state.records import Client, Framework, Role
from offerd.allocator.state.roles import Quota
from offerd.allocator.state.structures.tally import Tally
from offerd.model.resources.algebra import Quantities, Resources

MAX_WAITERS = 5  # Of a role, whose first requests are compared with its limits.


@dataclass(frozen=True, slots=True)
class Granted:
    used: Quantities
    offered: Quantities
    share: float  # The dominant share of the two together.


@dataclass(frozen=True)
class RoleView:
    """As in Mesos, amounts include the role's descendants, and `frameworks` and `filters` do not."""

    name: str
    weight: float
    quota: Quota
    consumed: Quantities  # Reservations, and unreserved resources in use.
    reserved: Quantities
    granted: Granted
    clients: list[Client]
    frameworks: list[Framework]
    filters: int
    share: float
    at_limits: dict[str, list[str]]  # By role, this or one above: the resources whose limit leaves it too little.

    @cached_property
    def allocated(self) -> Resources:
        return Resources.sum(client.tally.resources for client in self.clients)

    @cached_property
    def offered(self) -> Resources:
        offered = Tally()
        for client in self.clients:
            for offer in client.offers:
                offered.add(offer.resources, 1)
        return offered.resources


@dataclass(frozen=True, slots=True)
class Totals:
    """`total`, `used` and `offered` include what is revocable."""

    total: Quantities
    used: Quantities
    offered: Quantities
    revocable_total: Quantities
    revocable_used: Quantities


def role_names(state: State) -> list[str]:
    roles = state.roles
    named = [name for name, role in roles.by_name.items() if role.own.clients or role.reservations]
    names = newest = {*named, *roles.quotas, *roles.weights}
    while newest := {name.rpartition("/")[0] for name in newest if "/" in name} - names:
        names |= newest
    return sorted(names)


def role_view(state: State, name: str) -> RoleView:
    roles = state.roles
    weight, quota = roles.weights.get(name, 1.0), roles.quotas.get(name, Quota())
    if (role := roles.by_name.get(name)) is None:
        return RoleView(name, weight, quota, {}, {}, granted(state, []), [], [], 0, 0.0, {})
    clients = _clients_below(role)
    members = [it for it in role.own.clients if it.allocations or name in it.framework.subscription.roles]
    return RoleView(
        name=name,
        weight=weight,
        quota=quota,
        consumed=consumed(state, name),
        reserved=state.vectors.unpack(role.reserved),
        granted=granted(state, clients),
        clients=clients,
        frameworks=[client.framework for client in members],
        filters=sum(len(client.filters) for client in role.own.clients),
        share=state.shares.exact(role),
        at_limits=_at_limits(state, role),
    )


def _at_limits(state: State, role: Role) -> dict[str, list[str]]:
    if not role.quota_path:
        return {}
    vectors, waiting = state.vectors, state.clients.members(role.own.mask & state.clients.requesting)
    firsts = (next(iter(state.requests.open.by_client[client])) for client in islice(waiting, MAX_WAITERS))
    needs = [vectors.ones(state.totals.capacity), *(it.need * it.at_once for it in firsts)]
    at_limits = {}
    for it in reversed(role.quota_path):
        room = state.quotas.below_limit(it, 0)
        if names := {name for need in needs for name in vectors.unpack(vectors.beyond(need, room))}:
            at_limits[it.name] = sorted(names)
    return at_limits


def granted(state: State, clients: Collection[Client]) -> Granted:
    unpack, whole, used = state.vectors.unpack, sum(it.granted for it in clients), sum(it.used for it in clients)
    return Granted(unpack(used), unpack(whole - used), state.shares.of_cluster(whole))


def consumed(state: State, name: str) -> Quantities:
    """Return the role's consumption as operators see it, which is without offers."""
    if (role := state.roles.by_name.get(name)) is None:
        return {}
    offered = sum(offer.plain for client in _clients_below(role) for offer in client.offers) if role.granted else 0
    return state.vectors.unpack(role.consumed - offered)


def _clients_below(role: Role) -> list[Client]:
    return [client for it in role.subtree() for client in it.own.clients] if role.mask else []


def totals(state: State) -> Totals:
    unpack, cluster = state.vectors.unpack, state.totals
    return Totals(
        total=unpack(cluster.total),
        used=unpack(cluster.used),
        offered=unpack(state.roles.root.granted - cluster.used),
        revocable_total=unpack(cluster.total - cluster.capacity),
        revocable_used=unpack(cluster.revocable_used),
    )
