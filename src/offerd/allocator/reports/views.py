"""Figures for the master's endpoints and metrics."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from offerd.allocator.state.records import Client, Framework
from offerd.allocator.state.roles import Quota, Role
from offerd.allocator.tally import Tally
from offerd.model.resources.algebra import Quantities, Resources

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts


@dataclass(frozen=True, slots=True)
class Held:
    used: Quantities
    offered: Quantities
    share: float  # Of both together: the largest part of the cluster that they are of any resource.


@dataclass(frozen=True)
class RoleView:
    """As in Mesos, amounts include the role's descendants, and `frameworks` and `filters` do not."""

    name: str
    weight: float
    quota: Quota
    consumed: Quantities  # Reservations, and unreserved resources in use.
    reserved: Quantities
    held: Held
    clients: list[Client]
    frameworks: list[Framework]
    filters: int
    share: float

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
    """The first three include what is revocable."""

    total: Quantities
    used: Quantities
    offered: Quantities
    revocable_total: Quantities
    revocable_used: Quantities


def role_names(parts: "Parts") -> list[str]:
    roles = parts.roles
    named = [name for name, role in roles.by_name.items() if role.own.clients or role.reservations]
    names = newest = {*named, *roles.quotas, *roles.weights}
    while newest := {name.rpartition("/")[0] for name in newest if "/" in name} - names:
        names |= newest
    return sorted(names)


def role_view(parts: "Parts", name: str) -> RoleView:
    roles = parts.roles
    weight, quota = roles.weights.get(name, 1.0), roles.quotas.get(name, Quota())
    if (role := roles.by_name.get(name)) is None:
        return RoleView(name, weight, quota, {}, {}, held(parts, []), [], [], 0, 0.0)
    clients = _clients_below(role)
    return RoleView(
        name=name,
        weight=weight,
        quota=quota,
        consumed=consumed(parts, role),
        reserved=parts.lanes.unpack(role.reserved),
        held=held(parts, clients),
        clients=clients,
        frameworks=[
            client.framework
            for client in role.own.clients
            if client.allocations or name in client.framework.subscription.roles
        ],
        filters=sum(len(client.refusals) for client in role.own.clients),
        share=parts.shares.exact(role),
    )


def held(parts: "Parts", clients: Collection[Client]) -> Held:
    unpack, whole, used = parts.lanes.unpack, sum(it.held for it in clients), sum(it.used for it in clients)
    return Held(unpack(used), unpack(whole - used), parts.shares.of_cluster(whole))


def consumed(parts: "Parts", role: Role | None) -> Quantities:
    """Without offers, as operators see it."""
    if role is None:
        return {}
    offered = sum(offer.firm for client in _clients_below(role) for offer in client.offers) if role.held else 0
    return parts.lanes.unpack(role.consumed - offered)


def _clients_below(role: Role) -> list[Client]:
    return [client for it in role.subtree() for client in it.own.clients] if role.mask else []


def totals(parts: "Parts") -> Totals:
    unpack, ledger = parts.lanes.unpack, parts.ledger
    return Totals(
        total=unpack(parts.shares.total),
        used=unpack(ledger.used),
        offered=unpack(parts.roles.root.held - ledger.used),
        revocable_total=unpack(parts.shares.total - parts.quotas.capacity),
        revocable_used=unpack(ledger.revocable_used),
    )
