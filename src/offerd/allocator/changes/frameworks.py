"""Frameworks, their clients, and the life of the roles that they are in."""

from collections.abc import Collection, Iterator
from itertools import chain, islice
from math import inf
from typing import TYPE_CHECKING

from offerd.allocator.changes.activity import DECLINES_UNTIL_IDLE
from offerd.allocator.state.clients import switched, without
from offerd.allocator.state.records import Allocation, Client, Framework
from offerd.allocator.state.roles import Role
from offerd.allocator.state.subscription import NO_SUBSCRIPTION, Subscription, check_roles
from offerd.allocator.state.vectors import Packed
from offerd.model.errors import InvalidError

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts

HALF_LIVES_REMEMBERED = 10  # How long a role that is out of use keeps its history.
FILTERS_PER_STEP = 8
ROLES_AT_ONCE = 256  # Each `FILTERS_PER_STEP` filters to clear count as one more.
MAX_SUBSCRIBED_ROLES = 50_000
MAX_SIBLINGS = 256  # Whose offers are looked at for one newcomer.


class Roster:
    def __init__(self, parts: "Parts") -> None:
        self._parts = parts
        self.unsettled: dict[Framework, None] = {}  # Those with `unsettled_roles`, in the order of their turns.
        self._subscribed = 0  # Roles in the subscription of all frameworks.

    def require_room(self, framework: Framework | None, subscription: Subscription) -> None:
        """Every mask grows with the number of clients. Only frameworks with many roles are held to its limit."""
        added = len(subscription.roles) - (len(framework.subscription.roles) if framework else 0)
        if len(subscription.roles) > ROLES_AT_ONCE and added > 0 and self._subscribed + added > MAX_SUBSCRIBED_ROLES:
            raise InvalidError(
                f"All frameworks together would be subscribed to over {MAX_SUBSCRIBED_ROLES} roles; "
                f"subscribe to at most {ROLES_AT_ONCE}, or tear down a framework that has many"
            )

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
        self._apply_terms(client)
        parts.order.add(client)
        return client

    def settled_client(self, framework: Framework, role: str) -> Client:
        """For a role that it is subscribed to. Its subscription hold at once, even before `settle_some` gets to it."""
        client = self.client(framework, role)
        if role in framework.unsettled_roles:
            self._apply_terms(client)
        return client

    def update(self, framework: Framework, subscription: Subscription) -> None:
        parts, before, offerable = self._parts, framework.subscription, self._parts.demand.offerable
        unsuppressed = framework.suppressed_roles - subscription.suppressed_roles
        framework.name, framework.subscription, framework.suppressed_roles = (
            subscription.name,
            subscription,
            set(subscription.suppressed_roles),
        )
        self._subscribed += len(subscription.roles) - len(before.roles)
        if left := [role for role in before.roles if role not in subscription.roles]:
            for request in framework.requests:
                if request.client.role.name not in subscription.roles:
                    parts.matcher.cancel(request)
            framework.requests = [request for request in framework.requests if not request.replaced]
            for acceptance in [it for it in parts.ledger.paused if it.client.framework is framework]:
                acceptance.cancel()
            parts.desk.rescind(offer for offer in framework.offers if offer.role not in subscription.roles)
        self._follow(framework, [*subscription.roles, *left], {*unsuppressed, *left})
        if gained := framework.mask & without(parts.demand.offerable, offerable):
            parts.conduct.revived(framework, gained)
        parts.conduct.seek(framework.mask)
        parts.planner.agents_changed()
        for request in framework.requests:
            self.settled_client(framework, request.client.role.name)
            if request.missing:
                parts.matcher.open(request)

    def activate(self, framework: Framework) -> None:
        parts = self._parts
        framework.active = True
        mask = self._follow(framework, framework.subscription.roles)
        parts.demand.wanting |= framework.mask
        parts.conduct.rouse(framework)
        parts.conduct.seek(framework.mask)
        self._make_way_for(mask)

    def settle(self, framework: Framework, role: str) -> Client | None:
        """Bring one role's client in line with its framework. It is None if the framework has left the role."""
        framework.unsettled_roles.pop(role, None)
        is_subscribed = role in framework.subscription.roles
        if (client := self.client(framework, role) if is_subscribed else framework.clients.get(role)) is not None:
            self._apply_terms(client)
            if role in framework.roles_to_unfilter:
                self._parts.filters.clear_client(client)
            self._retire_if_done(client)
        framework.roles_to_unfilter.discard(role)
        return client if is_subscribed else None

    def settle_some(self) -> None:
        """Of the framework whose turn it is."""
        parts, framework, left, mask = self._parts, next(iter(self.unsettled)), ROLES_AT_ONCE, 0
        del self.unsettled[framework]
        while left > 0 and framework.unsettled_roles:
            role = next(iter(framework.unsettled_roles))
            if role in framework.roles_to_unfilter and (client := framework.clients.get(role)) and client.refusals:
                parts.filters.clear_client(client, FILTERS_PER_STEP)
            elif client := self.settle(framework, role):
                mask |= client.mask
            left -= 1
        if framework.unsettled_roles:
            self.unsettled[framework] = None
        if mask := mask & parts.demand.offerable:
            parts.order.expect(mask)
            parts.conduct.revived(framework, mask)
            parts.conduct.seek(mask)
            self._make_way_for(mask)

    def deactivate(self, framework: Framework) -> None:
        for _ in self.withdraw(framework):
            pass

    def withdraw(self, framework: Framework) -> Iterator[None]:
        """`deactivate`, in steps."""
        parts = self._parts
        framework.active = False
        parts.matcher.replace(framework, [])
        parts.demand.offerable = without(parts.demand.offerable, framework.mask)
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
            for allocation in list(client.allocations):
                self.release(allocation)
        self.update(framework, NO_SUBSCRIPTION)
        framework.owner = None

    def suppress(self, framework: Framework, roles: Collection[str]) -> None:
        check_roles("Roles to suppress", roles, framework.subscription.roles)
        framework.suppressed_roles.update(roles := roles or framework.subscription.roles)
        self._follow(framework, roles)

    def revive(self, framework: Framework, roles: Collection[str]) -> None:
        parts, offerable = self._parts, self._parts.demand.offerable
        check_roles("Roles to revive", roles, framework.subscription.roles)
        framework.suppressed_roles.difference_update(roles := roles or framework.subscription.roles)
        mask = self._follow(framework, roles, roles)
        parts.conduct.revived(framework, mask)
        parts.conduct.seek(without(mask, offerable))

    def release(self, allocation: Allocation) -> None:
        parts, client, agent = self._parts, allocation.client, allocation.agent
        parts.ledger.release(allocation)
        parts.agenda.freed(agent)
        if client.mask & parts.demand.idle:
            # It may be idle only from declining slivers. If it then lost each gap of its own, it would lose its share.
            agent.turn, agent.rationed_until = client.index, -inf
        if not client.allocations:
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

    def _follow(self, framework: Framework, roles: Collection[str], unfiltered: Collection[str] = ()) -> int:
        """Settle these roles, and return their clients. If that is much work, it is left for `settle_some`.

        A client is offered nothing while it is unsettled.
        """
        framework.roles_to_unfilter.update(unfiltered)
        clients = framework.clients
        filters = sum([len(clients[role].refusals) for role in unfiltered if role in clients])
        if len(roles) + filters // FILTERS_PER_STEP <= ROLES_AT_ONCE:
            mask = 0
            for role in roles:
                if client := self.settle(framework, role):
                    mask |= client.mask
            return mask
        self._parts.demand.offerable = without(self._parts.demand.offerable, framework.mask)
        framework.unsettled_roles.update(dict.fromkeys(chain(roles, framework.subscription.roles)))
        self.unsettled[framework] = None
        return 0

    def _apply_terms(self, client: Client) -> None:
        subscription, role = client.framework.subscription, client.role.name
        client.minimum = subscription.minimums.get(role, self._parts.settings.min_allocatable)
        if client.agent_filter is not (agent_filter := subscription.agent_filters.get(role)):
            client.agent_filter = agent_filter
            _forget_verdicts(client)
        self._parts.demand.update(client)

    def _make_way_for(self, mask: int) -> None:
        for client in list(self._parts.demand.members(mask & self._parts.demand.offerable))[::-1]:
            if client.role.is_in_tree and client.role.path[-2].guarantee:
                self._make_way(client)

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
        if client.allocations or role.name in framework.subscription.roles:
            return
        _forget_verdicts(client)
        parts.filters.clear_client(client)
        del framework.clients[role.name], role.own.clients[client]
        self._toggle(client, False)
        parts.order.remove(client)
        parts.lender.forget(client)
        parts.demand.remove(client)
        self.prune(role)

    def _toggle(self, client: Client, present: bool) -> None:
        client.framework.mask ^= client.mask
        for node in (client.role.own, *client.role.path):
            node.mask = node.mask ^ client.mask if node.mask else client.mask  # A long mask is shared if it can be.
        self._parts.quotas.follow(client, present)
        self._parts.cutter.delegation.forget()


def _forget_verdicts(client: Client) -> None:
    for agent in client.unmatched:
        agent.unmatched ^= client.mask
    client.unmatched.clear()
