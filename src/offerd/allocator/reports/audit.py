"""A recount of everything that the allocator keeps as a running sum. It is slow, and meant for tests."""

from collections.abc import Iterable
from functools import reduce
from math import inf
from operator import or_
from typing import TYPE_CHECKING

from offerd.allocator.state.ledger import count_entries, reserved_entries
from offerd.allocator.state.records import Agent, Client, Grant
from offerd.allocator.state.roles import Role
from offerd.model.errors import require
from offerd.model.resources.algebra import Resources
from offerd.model.roles import is_within

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts


def check_invariants(parts: "Parts") -> None:
    parts.ledger.give_back_released()
    agents = parts.survey.agents.values()
    grants: list[Grant] = [grant for agent in agents for grant in (*agent.allocations, *agent.offers)]
    accepted = [
        Grant(it.client, it.agent, it.remaining, *parts.ledger.weigh(it.agent, it.remaining))
        for it in parts.ledger.paused
    ]
    for agent in agents:
        _check_agent(parts, agent, [it.taken for it in accepted if it.agent is agent])
    for client in parts.demand.clients.values():
        _check_client(parts, client, [it for it in grants if it.client is client], accepted)
    for role in parts.roles.root.subtree():
        _check_role(parts, role, [grant for grant in (*grants, *accepted) if role in grant.client.role.path])
    totals = Resources.sum(agent.total for agent in agents)
    firm = [(kind, amount) for kind, amount in totals.scalars.items() if not kind.revocable]
    require(parts.shares.total == _pack(parts, totals), "the cluster's total is off")
    require(parts.quotas.capacity == _pack(parts, Resources.of(firm)), "the cluster's capacity is off")
    require(parts.ledger.loans.keys() == {grant for grant in grants if grant.lent}, "the loans are off")
    offers = {offer for agent in agents for offer in agent.offers}
    require(offers == {*parts.desk.fresh, *parts.desk.stale}, "the list of offers is off")
    require(parts.demand.asking == _union(client.mask for client in parts.board.open.by_client), "askers are off")
    for marked in parts.quotas.marks:
        require(marked.mask == _union(role.mask for role in marked.roles), "a mask of roles is off")
    for client, plan in parts.planner.plans.items():
        require(plan.request in parts.board.open and plan.request.client is client, "a plan has no request")
        require(sum(plan.slots.values()) == plan.request.at_once, "a plan is not for a whole answer")
        require(all(agent.plan is plan and agent.active for agent in plan.slots), "a plan has a foreign agent")
        require(plan.total_aside == sum(plan.aside.values()), "what is set aside is off")


def _check_agent(parts: "Parts", agent: Agent, accepted: list[Resources]) -> None:
    pieces = [*accepted, agent.free, agent.shared, *(grant.taken for grant in (*agent.allocations, *agent.offers))]
    if not agent.overdrawn:
        rest = agent.total
        for piece in pieces:
            require(piece in rest, "something is allocated twice", agent=agent.id, piece=piece)
            rest -= piece
        require(not rest, "something is lost", agent=agent.id, lost=rest)
    require((agent.free_size, agent.free_firm) == parts.lanes.measure(agent.free), "free is off", agent=agent.id)
    require(agent.lent == sum(it.lent for it in (*agent.allocations, *agent.offers)), "lent is off", agent=agent.id)
    require(agent.size == parts.lanes.measure(agent.total)[0], "the size is off", agent=agent.id)
    require(agent.entries == count_entries(agent.total), "the count of entries is off", agent=agent.id)
    require(agent.reserved_entries == reserved_entries(agent.total), "a role's entries are off", agent=agent.id)
    volumes = agent.total.filter(lambda kind: kind.volume_id is not None)
    require(agent.volumes.kinds.keys() == volumes.scalars.keys(), "the index of volumes is off", agent=agent.id)
    require(agent.shared == volumes.filter(lambda kind: kind.shared), "shared volumes are off", agent=agent.id)
    agenda = parts.agenda
    remembered = agent in agenda.due or agent in agenda.parked or agent in agenda.crumbs or agent.wakes_at < inf
    require(remembered or not (agent.active and agent.free), "free resources are forgotten", agent=agent.id)
    require(agent.active or not agent.offers, "an inactive agent is on offer", agent=agent.id)
    require(agent.plan is None or agent.plan in parts.planner.plans.values(), "a plan is stale", agent=agent.id)
    for refusal in agent.refusals:
        require(all(refusal in it.refusals for it in parts.demand.members(refusal.mask)), "a filter is stale")


def _check_client(parts: "Parts", client: Client, grants: list[Grant], accepted: list[Grant]) -> None:
    name = f"{client.framework.name} in {client.role.name}"
    require({*client.allocations, *client.offers} == set(grants), "a client's records are off", client=name)
    held = [*grants, *(it for it in accepted if it.client is client)]
    require(client.held == sum(parts.lanes.measure(it.resources)[0] for it in held), "held is off", client=name)
    require(client.used == sum(allocation.size for allocation in client.allocations), "used is off", client=name)
    used = Resources.sum(allocation.resources for allocation in client.allocations)
    require(client.tally.resources == used, "the tally is off", client=name)
    require(all(refusal.mask & client.mask for refusal in client.refusals), "a filter is lost", client=name)


def _check_role(parts: "Parts", role: Role, grants: list[Grant]) -> None:
    lanes, name = parts.lanes, role.name
    reserved = sum(
        _pack(
            parts,
            agent.total.filter(lambda it: it.reserved and not it.revocable and (not name or is_within(it.role, name))),
        )
        for agent in parts.survey.agents.values()
    )
    require(role.reserved == reserved, "reservations are off", role=name)
    require(role.consumed == reserved + sum(grant.firm for grant in grants), "consumed is off", role=name)
    require(role.held == sum(grant.size for grant in grants), "held is off", role=name)
    require(role.borrowed == sum(grant.lent for grant in grants), "borrowed is off", role=name)
    require(
        role.mask == _union(it.mask for it in (*role.own.clients, *role.children.values())), "mask is off", role=name
    )
    require(role.owed_below == sum(child.owed for child in role.children.values()), "owed is off", role=name)
    if role.parent is not None:
        require(role.slack == lanes.beyond(role.guarantee, role.consumed + role.owed_below), "slack is off", role=name)
        require(role.owed == role.slack + role.owed_below, "owed is off", role=name)
        require(parts.roles.in_use(role) or role in parts.roles.lingering, "an unused role is kept", role=name)


def _pack(parts: "Parts", resources: Resources) -> int:
    return sum(amount << parts.lanes[kind.name] for kind, amount in resources.scalars.items())


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)
