"""Frameworks subscribe, change and leave, and their clients follow.

To *sync* a role is to bring the framework's client for that role in line with the framework. A change to very many
roles is synced over several slices, and a client is offered nothing until it has been.
"""

from collections.abc import Collection
from itertools import chain

from offerd.allocator.changes.activity import Activity
from offerd.allocator.changes.roles import RoleChanges
from offerd.allocator.holds import Holds
from offerd.allocator.lending import Lending
from offerd.allocator.requests import Matcher
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Allocation, Client, Framework
from offerd.allocator.state.structures.vectors import Vector
from offerd.allocator.state.subscription import NO_SUBSCRIPTION, Subscription, check_roles
from offerd.model.errors import InvalidError
from offerd.wire.steps import Steps, finish

FILTERS_PER_STEP = 8
ROLES_AT_ONCE = 256  # Synced in one slice. Clearing `FILTERS_PER_STEP` filters counts as one role.
MAX_SUBSCRIBED_ROLES = 50_000  # Every mask grows with the number of clients.


class FrameworkChanges:
    def __init__(
        self,
        state: State,
        stages: Stages,
        holds: Holds,
        lending: Lending,
        matcher: Matcher,
        activity: Activity,
        roles: RoleChanges,
    ) -> None:
        self._state, self._stages, self._clients = state, stages, state.clients
        self._lending, self._matcher, self._activity, self._role_changes = lending, matcher, activity, roles
        self._holds = holds
        self.unsynced: dict[Framework, None] = {}  # Frameworks with `unsynced_roles`, in the order of their turns.
        self._subscribed_roles = 0  # Over all frameworks.

    def require_room(self, framework: Framework | None, subscription: Subscription) -> None:
        """Only a framework with many roles is refused, so that one such cannot lock the others out."""
        roles = len(subscription.roles)
        added = roles - (len(framework.subscription.roles) if framework else 0)
        if roles > ROLES_AT_ONCE and added > 0 and self._subscribed_roles + added > MAX_SUBSCRIBED_ROLES:
            raise InvalidError(
                f"All frameworks together would be subscribed to over {MAX_SUBSCRIBED_ROLES} roles; "
                f"subscribe to at most {ROLES_AT_ONCE}, or tear down a framework that has many"
            )

    def update(self, framework: Framework, subscription: Subscription) -> None:
        before, was_offerable, roles = framework.subscription, self._clients.offerable, subscription.roles
        unsuppressed = framework.suppressed_roles - subscription.suppressed_roles
        framework.name, framework.subscription = subscription.name, subscription
        framework.suppressed_roles = set(subscription.suppressed_roles)
        self._subscribed_roles += len(roles) - len(before.roles)
        if left := [role for role in before.roles if role not in roles]:
            self._matcher.cancel_in_roles_left(framework)
            for accept in [it for it in self._state.ledger.paused if it.client.framework is framework]:
                accept.cancel()
            self._stages.commit.rescind(offer for offer in framework.offers if offer.role not in roles)
        self._sync_soon(framework, [*roles, *left], {*unsuppressed, *left})
        if gained := framework.mask & without(self._clients.offerable, was_offerable):
            self._activity.revived(framework, gained)
        self._activity.rescan_for(framework.mask)
        self._matcher.agents_changed()
        for request in framework.requests:
            self.synced_client(framework, request.client.role.name)
            request.encoded = None  # Under this subscription the same message may mean something else.
            if request.missing:
                self._matcher.open(request)

    def activate(self, framework: Framework) -> None:
        framework.active = True
        mask = self._sync_soon(framework, framework.subscription.roles)
        self._activity.activated(framework)
        self._activity.rescan_for(framework.mask)
        self._rescind_for_newcomers(mask)

    def deactivate_in_steps(self, framework: Framework) -> Steps[None]:
        framework.active = False
        self._matcher.replace(framework, [])
        self._clients.offerable = without(self._clients.offerable, framework.mask)
        for client in list(self._clients.members(framework.mask & self._state.holds.requests.mask)):
            self._holds.drop_all(list(self._state.holds.requests.by_client[client]))
        for offer in list(framework.offers):
            self._stages.commit.rescind([offer])
            yield None
        for client in list(framework.clients.values()):
            while client.filters and not framework.active:
                self._state.filters.clear_client(client, FILTERS_PER_STEP)
                yield None

    def remove(self, framework: Framework) -> None:
        finish(self.deactivate_in_steps(framework))
        for client in list(framework.clients.values()):
            for allocation in list(client.allocations):
                self.release(allocation)
        self.update(framework, NO_SUBSCRIPTION)
        framework.owner = None

    def suppress(self, framework: Framework, roles: Collection[str]) -> None:
        check_roles("Roles to suppress", roles, framework.subscription.roles)
        framework.suppressed_roles.update(roles := roles or framework.subscription.roles)
        self._sync_soon(framework, roles)

    def revive(self, framework: Framework, roles: Collection[str]) -> None:
        was_offerable = self._clients.offerable
        check_roles("Roles to revive", roles, framework.subscription.roles)
        framework.suppressed_roles.difference_update(roles := roles or framework.subscription.roles)
        mask = self._sync_soon(framework, roles, roles)
        self._activity.revived(framework, mask)
        self._activity.rescan_for(without(mask, was_offerable))

    def release(self, allocation: Allocation) -> None:
        client, agent = allocation.client, allocation.agent
        if self._stages.leads.next_time <= self._state.time.now:
            self._stages.leads.count()
        if self._clients.requesting or self._clients.own_minimum:
            self._holds.task_ended(allocation)
        if not (allocation.lent and allocation in self._state.ledger.preempted):
            self._state.run_times.ended(allocation)
        self._state.ledger.release(allocation)
        self._state.queue.task_ended(agent)
        if client.mask & self._clients.idle:
            self._stages.idle_turns.task_ended(client, agent)
        if not client.allocations:
            self._remove_if_unused(client)

    # Clients

    def client(self, framework: Framework, name: str) -> Client:
        """Return the framework's client for the role, after creating it if need be."""
        if (client := framework.clients.get(name)) is not None:
            return client
        roles = self._state.roles
        role, index, serial = roles.ensure(name), self._clients.new_index(), next(roles.serials)
        client = Client(serial=serial, served=serial, mask=1 << index, framework=framework, role=role, index=index)
        framework.clients[name] = self._clients.by_index[index] = client
        role.own.clients[client] = None
        self._flip_bit(client, exists=True)
        self._activity.client_added(client)
        self._apply_subscription(client)
        self._stages.sorter.add(client)
        return client

    def synced_client(self, framework: Framework, role: str) -> Client:
        """Like `client`, for a subscribed role, with the subscription applied even if `sync_some` has not got there."""
        client = self.client(framework, role)
        if role in framework.unsynced_roles:
            self._apply_subscription(client)
        return client

    def sync_some(self) -> None:
        """Sync one slice's worth of roles, of the framework whose turn it is."""
        framework, left, mask = next(iter(self.unsynced)), ROLES_AT_ONCE, 0
        del self.unsynced[framework]
        while left > 0 and framework.unsynced_roles:
            role = next(iter(framework.unsynced_roles))
            if role in framework.roles_to_unfilter and (client := framework.clients.get(role)) and client.filters:
                self._state.filters.clear_client(client, FILTERS_PER_STEP)
            else:
                mask |= self._sync(framework, role)
            left -= 1
        if framework.unsynced_roles:
            self.unsynced[framework] = None
        if mask := mask & self._clients.offerable:
            self._stages.sorter.expect(mask)
            self._activity.revived(framework, mask)
            self._activity.rescan_for(mask)
            self._rescind_for_newcomers(mask)

    def _sync_soon(self, framework: Framework, roles: Collection[str], to_unfilter: Collection[str] = ()) -> int:
        """Sync these roles and return the mask of their clients. If that is much work, leave it and return 0."""
        framework.roles_to_unfilter.update(to_unfilter)
        clients = framework.clients
        filters = sum([len(clients[role].filters) for role in to_unfilter if role in clients])
        if len(roles) + filters // FILTERS_PER_STEP <= ROLES_AT_ONCE:
            mask = 0
            for role in roles:
                mask |= self._sync(framework, role)
            return mask
        self._clients.offerable = without(self._clients.offerable, framework.mask)
        framework.unsynced_roles.update(dict.fromkeys(chain(roles, framework.subscription.roles)))
        self.unsynced[framework] = None
        return 0

    def _sync(self, framework: Framework, role: str) -> int:
        """Return the client's bit, or 0 if the framework has left the role."""
        framework.unsynced_roles.pop(role, None)
        is_subscribed = role in framework.subscription.roles
        if (client := self.client(framework, role) if is_subscribed else framework.clients.get(role)) is not None:
            self._apply_subscription(client)
            if role in framework.roles_to_unfilter:
                self._state.filters.clear_client(client)
            self._remove_if_unused(client)
        framework.roles_to_unfilter.discard(role)
        return client.mask if client and is_subscribed else 0

    def _apply_subscription(self, client: Client) -> None:
        subscription, role = client.framework.subscription, client.role.name
        if client.minimum != (minimum := subscription.minimums.get(role, self._state.settings.min_allocatable)):
            client.minimum = minimum
            self._matcher.replace_minimums(client, subscription.minimums.get(role, ()))
        if client.agent_filter is not (agent_filter := subscription.agent_filters.get(role)):
            client.agent_filter = agent_filter
            self._stages.eligible.forget_client_mismatches(client)
        self._clients.update(client)
        if client.mask & self._state.holds.requests.mask and not client.mask & self._clients.offerable:
            self._holds.drop_all(self._state.minimums.open.by_client.get(client, ()))

    def _remove_if_unused(self, client: Client) -> None:
        framework, role = client.framework, client.role
        if client.allocations or role.name in framework.subscription.roles:
            return
        self._stages.eligible.forget_client_mismatches(client)
        self._state.filters.clear_client(client)
        self._matcher.replace_minimums(client, ())
        del framework.clients[role.name], role.own.clients[client]
        self._flip_bit(client, exists=False)
        self._stages.sorter.remove(client)
        self._lending.forget(client)
        self._stages.leads.forget(client)
        self._clients.remove(client)
        self._role_changes.prune(role)

    def _flip_bit(self, client: Client, *, exists: bool) -> None:
        client.framework.mask ^= client.mask
        for node in (client.role.own, *client.role.path):
            node.mask = node.mask ^ client.mask if node.mask else client.mask  # Shares one long int where it can.
        self._state.quotas.client_changed(client, exists)
        self._stages.delegation.clear_cache()

    # A new subscriber's part of a parent's guarantee

    def _rescind_for_newcomers(self, mask: int) -> None:
        for client in list(self._clients.members(mask & self._clients.offerable))[::-1]:
            if client.role.is_in_tree and client.role.top.guarantee:
                self._rescind_for(client)

    def _rescind_for(self, newcomer: Client) -> None:
        """Rescind siblings' offers that were cut before the newcomer came, and that contain its part."""
        vectors, quotas, delegation = self._state.vectors, self._state.quotas, self._stages.delegation
        role = newcomer.role
        claimants = without(self._clients.offerable, self._clients.idle) & role.top.mask
        left = delegation.part_left(role, claimants) or 0

        def short() -> Vector:
            return vectors.beyond(left, vectors.least(quotas.room(role), quotas.unconsumed()))

        siblings = without(claimants, role.own.mask) if short() else 0
        for sibling in self._clients.members(siblings):
            for offer in delegation.excess_offers(sibling, claimants, short()) if sibling.offers else ():
                self._stages.commit.rescind([offer])
                if not short():
                    return
