"""Figures for the master's endpoints and metrics."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from offerd.allocator.state import State
from offerd.allocator.state.records import Client, Framework, Role
from offerd.allocator.state.roles import Quota
from offerd.allocator.state.structures.tally import Tally
from offerd.model.listings.records import HoldingLimit
from offerd.model.resources.algebra import Quantities, Resources, to_float

MAX_WAITERS = 20  # The clients in and below a role whose next tasks are compared with its limits.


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
    held_by: list[HoldingLimit]  # From the role itself upward.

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
        return RoleView(name, weight, quota, {}, {}, granted(state, []), [], [], 0, 0.0, [])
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
        held_by=_holding_limits(state, role),
    )


def _holding_limits(state: State, role: Role) -> list[HoldingLimit]:
    """The limits that are used up, or that leave too little for what is asked for in the role or below it."""
    if not role.quota_path:
        return []
    vectors, clients = state.vectors, state.clients
    requesting = islice(clients.members(role.mask & clients.requesting), MAX_WAITERS)
    firsts = (next(iter(state.requests.open.by_client[client])) for client in requesting)
    needs = [it.need * it.at_once for it in firsts]
    needs += [it.next_task for it in islice(clients.members(role.mask & clients.offerable), MAX_WAITERS)]
    holding = []
    for it in reversed(role.quota_path):
        if not it.limited:
            continue
        used, limits = consumed(state, it.name), vectors.unpack(it.limit)
        for name in sorted(vectors.unpack(vectors.ones(state.totals.capacity) & it.limited)):
            limit, amount = limits.get(name, 0), used.get(name, 0)
            needed = max((vectors.unpack(need).get(name, 0) for need in needs), default=0)
            if amount >= limit > 0 or (needed and amount + needed > limit):
                holding.append(HoldingLimit(it.name, name, to_float(limit), to_float(amount)))
    return holding


def granted(state: State, clients: Collection[Client]) -> Granted:
    unpack, whole, used = state.vectors.unpack, sum(it.granted for it in clients), sum(it.used for it in clients)
    return Granted(unpack(used), unpack(whole - used), state.shares.of_cluster(whole))


def consumed(state: State, name: str) -> Quantities:
    """Return the role's consumption as operators see it, which is without offers."""
    if (role := state.roles.by_name.get(name)) is None:
        return {}
    return state.vectors.unpack(role.consumed - role.offered)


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
