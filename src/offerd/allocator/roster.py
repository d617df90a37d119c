"""Frameworks, their clients, and the life of the roles that they are in."""

from collections.abc import Collection, Iterator
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator.conduct import DECLINES_UNTIL_IDLE
from offerd.allocator.demand import switched, without
from offerd.allocator.lanes import Packed
from offerd.allocator.records import Client, Framework, Holding
from offerd.allocator.terms import NO_TERMS, Terms, check_roles
from offerd.allocator.tree import Role

if TYPE_CHECKING:
    from offerd.allocator.parts import Parts

HALF_LIVES_REMEMBERED = 10  # How long a role that is out of use keeps its history.
FILTERS_PER_STEP = 8
MAX_SIBLINGS = 256  # Whose offers are looked at for one newcomer.


class Roster:
    def __init__(self, parts: "Parts") -> None:
        self._parts = parts

    def client(self, framework: Framework, name: str) -> Client:
        if (client := framework.clients.get(name)) is not None:
            return client
        parts = self._parts
        role, index, serial = parts.roles.ensure(name), parts.demand.new_index(), next(parts.roles.serials)
        client = Client(serial=serial, served=serial, mask=1 << index, framework=framework, role=role, index=index)
        framework.clients[name] = parts.demand.clients[index] = client
        role.own.clients[client] = None
        self._toggle(client, True)
        parts.demand.idle = switched(parts.demand.idle, client.mask, framework.declines >= DECLINES_UNTIL_IDLE)
        parts.demand.update(client)
        parts.order.add(client)
        return client

    def update(self, framework: Framework, terms: Terms) -> None:
        parts, before, offerable = self._parts, framework.terms, self._parts.demand.offerable
        unsuppressed = framework.suppressed_roles - terms.suppressed_roles
        framework.name, framework.terms, framework.suppressed_roles = terms.name, terms, set(terms.suppressed_roles)
        if left := [framework.clients[role] for role in before.roles if role not in terms.roles]:
            for request in framework.requests:
                if request.client.role.name not in terms.roles:
                    parts.matcher.cancel(request)
            framework.requests = [request for request in framework.requests if not request.replaced]
            parts.desk.rescind(offer for client in left for offer in client.offers)
        for role in terms.roles:
            client = self.client(framework, role)
            client.minimum = terms.minimums.get(role, parts.settings.min_allocatable)
            client.agent_filter = terms.agent_filters.get(role)
            _forget_verdicts(client)
            parts.demand.update(client)
            if role in unsuppressed:
                parts.filters.clear_client(client)
        for client in left:
            parts.filters.clear_client(client)
            parts.demand.update(client)
            self._retire_if_done(client)
        if gained := framework.mask & without(parts.demand.offerable, offerable):
            parts.conduct.revived(framework, gained)
        parts.conduct.seek(framework.mask)
        parts.planner.agents_changed()
        for request in framework.requests:
            if request.missing:
                parts.matcher.open(request)

    def activate(self, framework: Framework) -> None:
        parts = self._parts
        framework.active = True
        for client in framework.clients.values():
            parts.demand.update(client)
        parts.demand.wanting |= framework.mask
        parts.conduct.rouse(framework)
        parts.conduct.seek(framework.mask)
        for client in framework.clients.values():
            if client.mask & parts.demand.offerable and client.role.is_in_tree and client.role.path[-2].guarantee:
                self._make_way(client)

    def deactivate(self, framework: Framework) -> None:
        for _ in self.withdraw(framework):
            pass

    def withdraw(self, framework: Framework) -> Iterator[None]:
        """`deactivate`, in steps."""
        parts = self._parts
        framework.active = False
        parts.matcher.replace(framework, [])
        for client in framework.clients.values():
            parts.demand.update(client)
        for offer in list(framework.offers):
            parts.desk.rescind([offer])
            yield
        for client in list(framework.clients.values()):
            while client.refusals and not framework.active:
                parts.filters.clear_client(client, FILTERS_PER_STEP)
                yield

    def remove(self, framework: Framework) -> None:
        self.deactivate(framework)
        for client in list(framework.clients.values()):
            for holding in list(client.holdings):
                self.release(holding)
        self.update(framework, NO_TERMS)
        framework.owner = None

    def suppress(self, framework: Framework, roles: Collection[str]) -> None:
        check_roles("Roles to suppress", roles, framework.terms.roles)
        for role in roles or framework.terms.roles:
            framework.suppressed_roles.add(role)
            self._parts.demand.update(framework.clients[role])

    def revive(self, framework: Framework, roles: Collection[str]) -> None:
        parts, mask, offerable = self._parts, 0, self._parts.demand.offerable
        check_roles("Roles to revive", roles, framework.terms.roles)
        for role in roles or framework.terms.roles:
            client = framework.clients[role]
            framework.suppressed_roles.discard(role)
            parts.demand.update(client)
            parts.filters.clear_client(client)
            mask |= client.mask
        parts.conduct.revived(framework, mask)
        parts.conduct.seek(without(mask, offerable))

    def release(self, holding: Holding) -> None:
        parts, client, agent = self._parts, holding.client, holding.agent
        parts.ledger.release(holding)
        parts.agenda.freed(agent)
        if client.mask & parts.demand.idle:
            # It may be idle only from declining slivers. If it then lost each gap of its own, it would lose its share.
            agent.turn, agent.rationed_until = client.index, -inf
        if not client.holdings:
            self._retire_if_done(client)

    def prune(self, role: Role) -> None:
        """Forget the role and its ancestors, as far as they are out of use."""
        roles, now, half_life = self._parts.roles, self._parts.agenda.now, self._parts.settings.fair_share_half_life
        if half_life and role.usage:
            roles.lingering[role] = now + HALF_LIVES_REMEMBERED * half_life
            roles.lingering.move_to_end(role)
        self._remove_unused(role)
        while roles.lingering and next(iter(roles.lingering.values())) <= now:
            self._remove_unused(roles.lingering.popitem(last=False)[0])

    def _make_way(self, newcomer: Client) -> None:
        """Offers that were cut before it came may hold its part of a parent's guarantee."""
        parts, role, delegation = self._parts, newcomer.role, self._parts.cutter.delegation
        claimants = without(parts.demand.offerable, parts.demand.idle) & role.path[-2].mask
        left = delegation.left(role, claimants) or 0

        def short() -> Packed:
            return parts.lanes.beyond(left, parts.lanes.least(parts.quotas.room(role), parts.quotas.unconsumed()))

        siblings = without(claimants, role.own.mask) if short() else 0
        for sibling in islice(parts.demand.members(siblings), MAX_SIBLINGS):
            for offer in delegation.excess_offers(sibling, claimants, short()) if sibling.offers else ():
                parts.desk.rescind([offer])
                if not short():
                    return

    def _remove_unused(self, role: Role) -> None:
        roles = self._parts.roles
        while (parent := role.parent) and role.path and not roles.in_use(role) and role not in roles.lingering:
            self._parts.order.remove_role(role, parent)
            self._parts.quotas.loosened.pop(role, None)
            roles.remove(role, parent)
            role = parent

    def _retire_if_done(self, client: Client) -> None:
        parts, framework, role = self._parts, client.framework, client.role
        if client.holdings or role.name in framework.terms.roles:
            return
        _forget_verdicts(client)
        del framework.clients[role.name], role.own.clients[client]
        self._toggle(client, False)
        parts.order.remove(client)
        parts.lender.forget(client)
        parts.demand.remove(client)
        self.prune(role)

    def _toggle(self, client: Client, present: bool) -> None:
        client.framework.mask ^= client.mask
        for node in (client.role.own, *client.role.path):
            node.mask ^= client.mask
        self._parts.quotas.follow(client, present)
        self._parts.cutter.delegation.forget()


def _forget_verdicts(client: Client) -> None:
    for agent in client.unmatched:
        agent.unmatched ^= client.mask
    client.unmatched.clear()
