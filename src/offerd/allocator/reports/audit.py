"""A recount of everything that the allocator keeps as a running sum. It is slow, and meant for tests."""

from collections.abc import Iterable
from functools import reduce
from math import inf
from operator import or_

from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.ledger import count_entries, reserved_entries
from offerd.allocator.state.records import Agent, Client, Grant, Role
from offerd.model.errors import require
from offerd.model.resources.algebra import Resources
from offerd.model.roles import is_within


def check_invariants(state: State, stages: Stages) -> None:
    state.ledger.flush_released()
    agents = state.agents.by_id.values()
    grants: list[Grant] = [grant for agent in agents for grant in (*agent.allocations, *agent.offers)]
    accepted = [
        Grant(it.client, it.agent, it.rest.resources(), *state.ledger.measure_grant(it.agent, it.rest.resources()))
        for it in state.ledger.paused
    ]
    for agent in agents:
        _check_agent(state, agent, [it.taken for it in accepted if it.agent is agent])
    for client in state.clients.by_index.values():
        _check_client(state, client, [it for it in grants if it.client is client], accepted)
    for role in state.roles.root.subtree():
        _check_role(state, role, [grant for grant in (*grants, *accepted) if role in grant.client.role.path])
    totals = Resources.sum(agent.total for agent in agents)
    non_revocable = [(kind, amount) for kind, amount in totals.scalars.items() if not kind.revocable]
    require(state.totals.total == _pack(state, totals), "the cluster's total is wrong")
    require(state.totals.capacity == _pack(state, Resources.of(non_revocable)), "the cluster's capacity is wrong")
    require(state.ledger.loans.keys() == {grant for grant in grants if grant.lent}, "the loans are wrong")
    offers = {offer for agent in agents for offer in agent.offers}
    require(offers == {*stages.commit.fresh, *stages.commit.stale}, "the list of offers is wrong")
    require(
        state.clients.requesting == _union(client.mask for client in state.requests.open.by_client),
        "the mask of requesters is wrong",
    )
    for role_set in state.quotas.role_sets:
        require(role_set.mask == _union(role.mask for role in role_set.roles), "a mask of roles is wrong")


def _check_agent(state: State, agent: Agent, accepted: list[Resources]) -> None:
    pieces = [*accepted, agent.free, agent.shared, *(grant.taken for grant in (*agent.allocations, *agent.offers))]
    if not agent.overdrawn:
        rest = agent.total
        for piece in pieces:
            require(piece in rest, "something is allocated twice", agent=agent.id, piece=piece)
            rest -= piece
        require(not rest, "something is lost", agent=agent.id, lost=rest)
    require((agent.free_size, agent.free_plain) == state.vectors.measure(agent.free), "free is wrong", agent=agent.id)
    require(agent.lent == sum(it.lent for it in (*agent.allocations, *agent.offers)), "lent is wrong", agent=agent.id)
    require(agent.size == state.vectors.measure(agent.total)[0], "the size is wrong", agent=agent.id)
    require(agent.entries == count_entries(agent.total), "the count of entries is wrong", agent=agent.id)
    require(agent.reserved_entries == reserved_entries(agent.total), "a role's entries are wrong", agent=agent.id)
    volumes = agent.total.filter(lambda kind: kind.volume_id is not None)
    require(agent.volumes.kinds.keys() == volumes.scalars.keys(), "the index of volumes is wrong", agent=agent.id)
    require(agent.shared == volumes.filter(lambda kind: kind.shared), "shared volumes are wrong", agent=agent.id)
    queue = state.queue
    remembered = agent in queue.dirty or agent in queue.unwanted or agent in queue.below_minimum or agent.wakes_at < inf
    require(remembered or not (agent.active and agent.free), "free resources are forgotten", agent=agent.id)
    require(agent.active or not agent.offers, "an inactive agent is on offer", agent=agent.id)
    for declined in agent.filters:
        require(all(declined in it.filters for it in state.clients.members(declined.mask)), "a filter is stale")


def _check_client(state: State, client: Client, grants: list[Grant], accepted: list[Grant]) -> None:
    name = f"{client.framework.name} in {client.role.name}"
    require({*client.allocations, *client.offers} == set(grants), "a client's records are wrong", client=name)
    granted = [*grants, *(it for it in accepted if it.client is client)]
    require(
        client.granted == sum(state.vectors.measure(it.resources)[0] for it in granted), "granted is wrong", client=name
    )
    require(client.used == sum(allocation.size for allocation in client.allocations), "used is wrong", client=name)
    used = Resources.sum(allocation.resources for allocation in client.allocations)
    require(client.tally.resources == used, "the tally is wrong", client=name)
    require(all(declined.mask & client.mask for declined in client.filters), "a filter is lost", client=name)


def _check_role(state: State, role: Role, grants: list[Grant]) -> None:
    vectors, name = state.vectors, role.name
    reserved = sum(
        _pack(
            state,
            agent.total.filter(lambda it: it.reserved and not it.revocable and (not name or is_within(it.role, name))),
        )
        for agent in state.agents.by_id.values()
    )
    require(role.reserved == reserved, "reservations are wrong", role=name)
    require(role.consumed == reserved + sum(grant.plain for grant in grants), "consumed is wrong", role=name)
    require(role.granted == sum(grant.size for grant in grants), "granted is wrong", role=name)
    require(role.borrowed == sum(grant.lent for grant in grants), "borrowed is wrong", role=name)
    require(
        role.mask == _union(it.mask for it in (*role.own.clients, *role.children.values())), "mask is wrong", role=name
    )
    require(
        role.unmet_below == sum(child.unmet for child in role.children.values()),
        "an unmet guarantee is wrong",
        role=name,
    )
    if role.parent is not None:
        require(
            role.unmet_own == vectors.beyond(role.guarantee, role.consumed + role.unmet_below),
            "unmet_own is wrong",
            role=name,
        )
        require(role.unmet == role.unmet_own + role.unmet_below, "an unmet guarantee is wrong", role=name)
        require(state.roles.in_use(role) or role in state.roles.lingering, "an unused role is kept", role=name)


def _pack(state: State, resources: Resources) -> int:
    return sum(amount << state.vectors[kind.name] for kind, amount in resources.scalars.items())


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)
