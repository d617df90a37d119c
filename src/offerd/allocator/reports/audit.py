"""A recount of everything that the allocator keeps as a running sum. It is slow, and meant for tests."""

from collections.abc import Iterable
from functools import partial, reduce
from math import inf
from operator import or_

from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.ledger import count_entries, reserved_entries
from offerd.allocator.state.records import Agent, Client, Grant, Hold, Offer, Role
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
    require(state.totals.total == _pack(state, totals), "the cluster's total is wrong")
    require(state.totals.capacity == _pack(state, totals.filter(lambda it: not it.revocable)), "the capacity is wrong")
    require(state.ledger.loans.keys() == {grant for grant in grants if grant.lent}, "the loans are wrong")
    offers = {offer for agent in agents for offer in agent.offers}
    require(offers == {*stages.commit.fresh, *stages.commit.stale}, "the list of offers is wrong")
    require(state.clients.requesting == _mask_of(state.requests.open.by_client), "the mask of requesters is wrong")
    for role_set in state.quotas.role_sets:
        require(role_set.mask == _mask_of(role_set.roles), "a mask of roles is wrong")
    for hold in state.holds.all:
        _check_hold(state, hold)
    claims = sum(sum(hold.claims.values()) for hold in state.holds.all)
    require(sum(state.holds.claims.values()) == claims, "the quota that holds claim is wrong")


def _check_hold(state: State, hold: Hold) -> None:
    request, agents = hold.request, hold.agents
    index = state.minimums if request.is_minimum else state.requests
    require(request in index.open and hold in request.holds, "a hold has no open request")
    require(len(request.holds) <= request.answers, "a request has more holds than it needs")
    slots = sum(held.slots for held in agents.values())
    require(slots == (request.at_once if agents else 0), "a hold is not for a whole answer")
    require(not (agents and hold.scope), "a hold that awaits quota has agents")
    require(not hold.is_in_line or (request.fits_anywhere and hold.lack), "a hold is in line that cannot be")
    require(all(hold in agent.holds and agent.active for agent in agents), "a hold has a foreign agent")
    require(hold.lacking == sum(held.lacking for held in agents.values()), "what a hold lacks is wrong")


def _check_agent(state: State, agent: Agent, accepted: list[Resources]) -> None:
    check, grants = partial(require, agent=agent.id), (*agent.allocations, *agent.offers)
    if not agent.overdrawn:
        rest = agent.total
        for piece in (*accepted, agent.free, agent.shared, *(grant.taken for grant in grants)):
            check(piece in rest, "something is allocated twice", piece=piece)
            rest -= piece
        check(not rest, "something is lost", lost=rest)
    check((agent.free_size, agent.free_plain) == state.vectors.measure(agent.free), "free is wrong")
    check(agent.lent == sum(grant.lent for grant in grants), "lent is wrong")
    check(agent.size == state.vectors.measure(agent.total)[0], "the size is wrong")
    check(agent.entries == count_entries(agent.total), "the count of entries is wrong")
    check(agent.reserved_entries == reserved_entries(agent.total), "a role's entries are wrong")
    volumes = agent.total.filter(lambda kind: kind.volume_id is not None)
    check(agent.volumes.kinds.keys() == volumes.scalars.keys(), "the index of volumes is wrong")
    check(agent.shared == volumes.filter(lambda kind: kind.shared), "shared volumes are wrong")
    queue = state.queue
    remembered = agent in queue.dirty or agent in queue.unwanted or agent in queue.below_minimum or agent.wakes_at < inf
    check(remembered or not (agent.active and agent.free), "free resources are forgotten")
    check(agent.active or not agent.offers, "an inactive agent is on offer")
    for declined in agent.filters:
        check(all(declined in it.filters for it in state.clients.members(declined.mask)), "a filter is stale")
    check(all(hold in state.holds.all and agent in hold.agents for hold in agent.holds), "an agent's hold is gone")


def _check_client(state: State, client: Client, grants: list[Grant], accepted: list[Grant]) -> None:
    check = partial(require, client=f"{client.framework.name} in {client.role.name}")
    check({*client.allocations, *client.offers} == set(grants), "a client's records are wrong")
    granted = [*grants, *(it for it in accepted if it.client is client)]
    check(client.granted == sum(state.vectors.measure(it.resources)[0] for it in granted), "granted is wrong")
    check(client.used == sum(allocation.size for allocation in client.allocations), "used is wrong")
    check(client.tally.resources == Resources.sum(it.resources for it in client.allocations), "the tally is wrong")
    check(all(declined.mask & client.mask for declined in client.filters), "a filter is lost")


def _check_role(state: State, role: Role, grants: list[Grant]) -> None:
    check, name, reserved = partial(require, role=role.name), role.name, 0
    for agent in state.agents.by_id.values():
        reservations = agent.total.filter(lambda kind: kind.reserved and not kind.revocable)
        reserved += _pack(state, reservations.filter(lambda kind: not name or is_within(kind.role, name)))
    check(role.reserved == reserved, "reservations are wrong")
    check(role.consumed == reserved + sum(grant.plain for grant in grants), "consumed is wrong")
    check(role.offered == sum(it.plain for it in grants if isinstance(it, Offer)), "offered is wrong")
    check(role.granted == sum(grant.size for grant in grants), "granted is wrong")
    check(role.borrowed == sum(grant.lent for grant in grants), "borrowed is wrong")
    holds = [hold for hold in state.holds.all if role in hold.request.client.role.path]
    check(role.promised == sum(hold.size for hold in holds), "promised is wrong")
    check(role.held == sum(hold.counted for hold in holds), "what holds add to the share is wrong")
    check(role.mask == _mask_of([*role.own.clients, *role.children.values()]), "mask is wrong")
    check(role.unmet_below == sum(child.unmet for child in role.children.values()), "an unmet guarantee is wrong")
    if role.parent is not None:
        unmet_own = state.vectors.beyond(role.guarantee, role.consumed + role.unmet_below)
        check(role.unmet_own == unmet_own, "unmet_own is wrong")
        check(role.unmet == role.unmet_own + role.unmet_below, "an unmet guarantee is wrong")
        check(state.roles.in_use(role) or role in state.roles.lingering, "an unused role is kept")


def _pack(state: State, resources: Resources) -> int:
    return sum(amount << state.vectors[kind.name] for kind, amount in resources.scalars.items())


def _mask_of(nodes: Iterable[Client | Role]) -> int:
    return reduce(or_, (node.mask for node in nodes), 0)
