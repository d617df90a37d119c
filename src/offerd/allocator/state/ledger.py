"""The one writer of totals: what each agent has and has free, and what each client and role is granted."""

from collections.abc import Iterable
from typing import Protocol

from offerd.allocator.constants import MANY_OFFERS
from offerd.allocator.state.clients import Clients
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Agent, Allocation, Client, ClusterTotals, Grant, Offer, Request, Role
from offerd.allocator.state.roles import RoleTree
from offerd.allocator.state.shares import Shares
from offerd.allocator.state.structures.tally import add_count
from offerd.allocator.state.structures.vectors import Vector, Vectors, is_plain, is_uniform
from offerd.model.resources.algebra import LONG, NOTHING, Draft, Resources, is_long
from offerd.model.resources.kinds import Kind

BYTES_PER_ENTRY = 512


class PausedAccept(Protocol):
    """A long ACCEPT between two of its slices. What it has yet to use counts as offered."""

    client: Client
    agent: Agent
    rest: Draft

    def cancel(self) -> None: ...


class Ledger:
    def __init__(
        self, vectors: Vectors, totals: ClusterTotals, roles: RoleTree, clients: Clients, quotas: Quotas, shares: Shares
    ) -> None:
        self._vectors, self._totals, self._roles, self._clients = vectors, totals, roles, clients
        self._quotas, self._shares, self._root = quotas, shares, roles.root
        self.loans: dict[Grant, None] = {}  # Offers and allocations with lent resources, oldest first.
        self.preempted: dict[Allocation, None] = {}  # Loans whose tasks are being killed.
        self.released: dict[Agent, list[Allocation]] = {}  # Not yet added to `free`: see `flush_released`.
        self.paused: dict[PausedAccept, None] = {}
        self.changed_agents: set[Agent] = set()  # For the master, which empties it as it renews its listings.

    # What agents have

    def count_conversion(self, agent: Agent, old: Resources, new: Resources) -> list[Role]:
        """Replace all that the agent has of some kinds, and return the roles that lost a reservation.

        After the last conversion, call `end_conversions` and then set what is free.
        """
        self._count_part(agent, new, 1)
        unreserved = self._count_part(agent, old, -1) if old is not NOTHING else []
        agent.all_plain = agent.is_uniform = False  # Finding out would take a pass over the whole total.
        if agent.volumes.kinds or agent.reserved_entries:  # Only what is reserved can be a volume.
            agent.volumes.replace(old, new)
            old, new = old.filter(lambda kind: kind.shared), new.filter(lambda kind: kind.shared)
            agent.shared = agent.shared - old + new if old or new else agent.shared
        return unreserved

    def end_conversions(self, agent: Agent, total: Resources) -> None:
        agent.total, agent.is_uniform = total, all(map(is_uniform, kinds := total.kinds()))
        agent.all_plain = agent.is_uniform or all(map(is_plain, kinds))
        self.changed_agents.add(agent)

    # What is free

    def set_free(self, agent: Agent, free: Resources) -> None:
        agent.free = free
        agent.changes += 1
        agent.free_size, agent.free_plain = self._vectors.measure(free)

    def recount_free(self, agent: Agent) -> None:
        """Work out what is free from the agent's total and its grants, after a change that a running sum misses."""
        self.released.pop(agent, None)
        grants: list[Grant] = [*agent.allocations, *agent.offers]
        accepted = [self.measure_grant(agent, it.rest.resources())[0] for it in self.paused_on(agent)]
        free, overdrawn = Draft(agent.total - agent.shared), False
        for taken in (*(grant.taken for grant in grants), *accepted):
            if taken in free:
                free.change(taken)
            else:
                overdrawn = True
                free.change(taken & free.part(taken.kinds()))
        agent.overdrawn = overdrawn
        self.set_free(agent, free.resources())

    def add_to_free(self, agent: Agent, taken: Resources, size: Vector, plain_or_lent: Vector) -> None:
        if agent.overdrawn:
            self.recount_free(agent)
        else:
            agent.free += taken
            agent.free_size += size
            agent.free_plain += plain_or_lent
            agent.changes += 1

    def flush_released(self) -> None:
        """Free what `release` put off. Each addition copies all that is free, so long lists get one addition a turn."""
        while self.released:
            agent, ended = self.released.popitem()
            size, plain_or_lent = sum([it.size for it in ended]), sum([it.plain + it.lent for it in ended])
            self.add_to_free(agent, Resources.sum([it.taken for it in ended]), size, plain_or_lent)

    def measure_grant(self, agent: Agent, resources: Resources) -> tuple[Resources, Vector, Vector, Vector]:
        """Return the `taken`, `size`, `plain` and `lent` of a grant of these resources."""
        size, plain = self._vectors.measure(resources)
        if size == plain and agent.all_plain:
            return resources, size, plain, 0
        taken = resources.filter(lambda kind: not kind.shared)
        if lent := {kind for kind in taken.scalars if kind.revocable and kind not in agent.total.scalars}:
            taken = taken.map_kinds(lambda kind: kind.as_non_revocable if kind in lent else kind)
            return taken, size, plain, self._vectors.measure(taken)[1] - plain
        return taken, size, plain, 0

    # Offers

    def open_offer(self, client: Client, agent: Agent, resources: Resources) -> Offer:
        if resources is agent.free:
            offer = Offer(client, agent, resources, resources, agent.free_size, agent.free_plain, 0)
            agent.free, agent.free_size, agent.free_plain = NOTHING, 0, 0
        else:
            offer = Offer(client, agent, resources, *self.measure_grant(agent, resources))
            agent.free -= offer.taken
            agent.free_size -= offer.size
            agent.free_plain -= offer.plain + offer.lent
        agent.changes += 1
        self._count_offer(offer, 1)
        agent.offers[offer] = client.offers[offer] = client.framework.offers[offer] = None
        if len(client.offers) == MANY_OFFERS:
            self._clients.has_many_offers ^= client.mask
        self.changed_agents.add(agent)
        return offer

    def close_offer(self, offer: Offer) -> None:
        """Stop counting the offer's resources. The caller must allocate them, or call `add_to_free`."""
        client, offer.open = offer.client, False
        if len(client.offers) == MANY_OFFERS:
            self._clients.has_many_offers ^= client.mask
        del offer.agent.offers[offer], client.offers[offer], client.framework.offers[offer]
        self._count_offer(offer, -1)
        self.changed_agents.add(offer.agent)

    def set_paused(self, accept: PausedAccept, is_paused: bool, size: Vector, plain: Vector, lent: Vector) -> None:
        """Start or stop counting the rest of a long ACCEPT. What is lent in it cannot be taken back meanwhile."""
        sign = 1 if is_paused else -1
        self._count(accept.client, size, plain, sign)
        for role in accept.client.role.path:
            role.borrowed += lent * sign
        if is_paused:
            self.paused[accept] = None
        else:
            del self.paused[accept]

    def paused_on(self, agent: Agent) -> list[PausedAccept]:
        return [accept for accept in self.paused if accept.agent is agent]

    # Allocations

    def allocate(self, client: Client, agent: Agent, resources: Resources, owner: object) -> Allocation:
        """Record resources that the caller takes from an offer or from `free`. It must then call `count_use`."""
        if agent.volumes.kinds:
            resources = agent.volumes.as_created(resources)
        taken, size, plain, lent = self.measure_grant(agent, resources)
        if size != plain or taken is not resources:
            agent.volumes.count_user(resources, 1)
        allocation = Allocation(client, agent, resources, taken, size, plain, lent, owner)
        agent.allocations[allocation] = client.allocations[allocation] = None
        client.next_task = size
        self.changed_agents.add(agent)
        return allocation

    def release(self, allocation: Allocation) -> None:
        agent, taken = allocation.agent, allocation.taken
        allocation.open, allocation.owner = False, None
        del agent.allocations[allocation], allocation.client.allocations[allocation]
        if allocation.size != allocation.plain or taken is not allocation.resources:
            agent.volumes.count_user(allocation.resources, -1)
        if allocation.lent:
            self.preempted.pop(allocation, None)
        if (name := allocation.spread_as) is not None:
            del (spread_tasks := allocation.client.spread_tasks)[name][allocation]
            if not spread_tasks[name]:
                del spread_tasks[name]
        self.count_use(allocation.client, (allocation,), -1)
        self.changed_agents.add(agent)
        if agent.entries > LONG or (taken.members and any(map(is_long, agent.free.members.values()))):
            self.released.setdefault(agent, []).append(allocation)
        else:
            self.add_to_free(agent, taken, allocation.size, allocation.plain + allocation.lent)

    def count_use(self, client: Client, allocations: Iterable[Allocation], sign: int) -> None:
        """Add the allocations to the sums of the client and its roles, or subtract them, in one walk up the tree."""
        size = plain = 0
        for it in allocations:
            size += it.size
            plain += it.plain
            client.tally.add(it.resources, sign)
            if it.size != it.plain:
                revocable = it.resources.filter(lambda kind: kind.revocable)
                self._totals.revocable_used += sign * self._vectors.measure(revocable)[0]
            if it.lent:
                self._count_loan(it, sign)
        self._count(client, size, plain, sign)
        size *= sign
        client.used += size
        self._totals.used += size

    def mark_preempted(self, allocation: Allocation) -> None:
        self.preempted[allocation] = None

    def note_spread(self, allocation: Allocation, request_name: str) -> None:
        allocation.spread_as = request_name
        allocation.client.spread_tasks.setdefault(request_name, {})[allocation] = None

    def note_request(self, request: Request) -> None:
        request.client.next_task = request.need

    def _count(self, client: Client, size: Vector, plain: Vector, sign: int) -> None:
        role = client.role
        if sign < 0:
            size, plain = -size, -plain
        if self._shares.half_life:
            for node in (client, role.own, *role.path):
                self._shares.age(node)
        self._clients.to_rate[client] = None
        client.granted += size
        role.own.granted += size
        for it in role.path:
            it.granted += size
            it.consumed += plain
        if role.quota_path or self._root.was_capped:
            self._quotas.consumption_changed(role, sign < 0)

    def _count_offer(self, offer: Offer, sign: int) -> None:
        self._count(offer.client, offer.size, offer.plain, sign)
        plain = offer.plain * sign
        for role in offer.client.role.path:
            role.offered += plain
        if offer.lent:
            self._count_loan(offer, sign)

    def _count_loan(self, grant: Grant, sign: int) -> None:
        grant.agent.lent += grant.lent * sign
        for role in grant.client.role.path:
            role.borrowed += grant.lent * sign
        if sign > 0:
            self.loans[grant] = None
        else:
            del self.loans[grant]

    def _count_part(self, agent: Agent, total: Resources, sign: int) -> list[Role]:
        """Add to the agent's, the cluster's and the roles' totals, or subtract. Return the roles that reserve some."""
        totals, (size, plain) = self._totals, self._vectors.measure(total)
        agent.size += size * sign
        agent.entries += count_entries(total) * sign
        totals.total += plain * sign
        totals.capacity += plain * sign
        if not (special := [kind for kind in total.kinds() if kind.reserved or kind.revocable]):
            return []
        for name, entries in reserved_entries(total).items():
            add_count(agent.reserved_entries, name, entries * sign)
        kinds: dict[str, int] = {}
        sizes: dict[str, Vector] = {}
        for kind in special:
            size = total.scalars[kind] * sign << self._vectors[kind.name] if kind in total.scalars else 0
            if kind.revocable:
                totals.total += size
            else:
                kinds[kind.role], sizes[kind.role] = kinds.get(kind.role, 0) + sign, sizes.get(kind.role, 0) + size
        reserved_for = []
        for name, size in sizes.items():
            totals.total += size
            totals.capacity += size
            reserved_for.append(role := self._roles.ensure(name))
            for it in role.path:
                it.reservations += kinds[name]
                it.reserved += size
                it.consumed += size
            self._quotas.consumption_changed(role, sign < 0)
        return reserved_for


def count_entries(resources: Resources) -> int:
    """Measure the length of a list of resources: one for each kind, and more for a kind with long labels."""
    return _entries_of(resources.kinds())


def reserved_entries(resources: Resources) -> dict[str, int]:
    """Return `count_entries` of what is reserved, by top-level role."""
    counts: dict[str, int] = {}
    for kind in resources.kinds():
        if kind.reserved:
            role = kind.role.partition("/")[0]
            counts[role] = counts.get(role, 0) + _entries_of([kind])
    return counts


def _entries_of(kinds: list[Kind]) -> int:
    return sum([1 + len(kind.template) // BYTES_PER_ENTRY for kind in kinds])
