"""Reasons for waiting, each with a code, numbers and a sentence."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import islice
from math import ceil
from typing import Any, TypeAlias

from offerd.allocator.changes.roles import format_quantities
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Client, Framework, Request
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.constraints import selector_name
from offerd.model.legacy_json import quantities_json
from offerd.model.resources.algebra import format_scalar, to_float
from offerd.model.slots.placement import Obstacle
from offerd.wire import ids

Reason: TypeAlias = dict[str, Any]

MAX_NAMED = 5
MAX_LOOKED_AT = 50  # Clients looked at to name those ahead, and agents looked at for each of their requests.

_MESSAGES = {
    "agent_inactive": "Disconnected, deactivated or draining: {agents}.",
    "gpu_agent": "Agents with GPUs go only to frameworks with the capability GPU_RESOURCES: {agents}.",
    "remote_agent": "Agents in other regions go only to frameworks with the capability REGION_AWARE: {agents}.",
    "constraints": "The framework's offer constraints ({constraints}) exclude {agents}.",
    "recovering": "The master has failed over, and roles with quota wait until most agents are back: {agents} held.",
    "reserved": "On {agents}, what would be enough is reserved for other roles, or is not there at all.",
    "in_use": "Tasks leave too little free on {agents}.",
    "available": "Enough is free on {agents}.",
}


def reason(code: str, message: str, **numbers: Any) -> Reason:
    return {"code": code, "message": message, **numbers}


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


class Reasons:
    """Words the reasons of one client."""

    def __init__(self, state: State, stages: Stages, client: Client) -> None:
        self._state, self._stages, self._client = state, stages, client
        self._stride = 1

    def sample(self, agents: Collection[Agent], most: int) -> Iterator[Agent]:
        """Return an even sample of the agents. `sum_up` scales its counts up accordingly."""
        self._stride = ceil(len(agents) / max(most, 1)) or 1
        return islice(agents, 0, None, self._stride)

    def sum_up(self, verdicts: Mapping[str, list[Agent]], request: Request | None) -> Iterator[Reason]:
        if not self._state.agents.by_id:
            yield _no_agents()
        # Quota also trims offers that are still large enough to be made.
        yield from self._quota(request, certain="quota" in verdicts)
        for code, agents in verdicts.items():
            numbers = {"agents": len(agents) * self._stride, "estimated": self._stride > 1}
            text = f"{'about ' * (self._stride > 1)}{counted(len(agents) * self._stride, 'agent')}"
            if code == "available" and request and request.at_once > 1:
                yield reason(code, f"At least one of the request's slots is free on {text}.", **numbers)
            elif code in _MESSAGES:
                yield reason(
                    code, _MESSAGES[code].format(agents=text, constraints=self._client.agent_filter), **numbers
                )
            elif code == "refused":
                yield self._refused(agents, text) | numbers
            elif code == "set_aside":
                yield self._set_aside(agents, text) | numbers
            elif code == "held_in_offers":
                yield self._in_offers(agents, text) | numbers
        preempted = self._state.ledger.preempted if "in_use" in verdicts else ()
        if tasks := sum(1 for allocation in preempted if allocation.agent.reclaimed_by & self._client.mask):
            message = f"What was lent is being taken back from {counted(tasks, 'task')}, after a kill grace period."
            yield reason("reclaiming", message, tasks=tasks)
        if verdicts.keys() & {"in_use", "held_in_offers", "set_aside", "quota"}:
            yield from self._behind()

    def obstacle(self, request: Request, obstacle: Obstacle, wanted: int, barred: Counter[str]) -> Reason:
        """Word the obstacle. `barred` counts the matching agents that the client cannot be offered, by reason."""
        if not (agents := len(self._state.agents.by_id)):
            return _no_agents()
        if obstacle.code == "too_many":
            message = f"The request needs {counted(wanted, 'slot')}{_spread(request)},"
            message += f" and an empty cluster would hold {obstacle.room}."
            return reason("too_many", message, slots=wanted, room=obstacle.room)
        if (name := obstacle.resource) is not None:
            needed, largest = obstacle.needed, obstacle.largest
            message = f"A slot needs {name}:{format_scalar(needed)}, and no matching agent has more than"
            message += f" {name}:{format_scalar(largest)} for role '{self._client.role.name}'."
            return reason("too_large", message, resource=name, needed=to_float(needed), largest=to_float(largest))
        if obstacle.code == "too_large":
            message = f"A slot needs {request.slot.resources}, and no one matching agent has all of that."
            return reason("too_large", message)
        if barred:
            code, count = barred.most_common(1)[0]
            text = _MESSAGES[code].format(agents=counted(count, "agent"), constraints=self._client.agent_filter)
            return reason(code, f"No agent that matches can be offered. {text}", agents=count)
        return reason("no_match", f"None of the {counted(agents, 'agent')} has {_conditions(request)}.", agents=agents)

    def progress(self, request: Request) -> Iterator[Reason]:
        state, now = self._state, self._state.time.now
        slots = f"{counted(request.missing, 'slot')} of {request.slot.resources}{_spread(request)}"
        details = {"together": request.is_gang, "constraints": [it.text for it in request.constraints]}
        slot = quantities_json(request.slot.quantities)
        yield reason("waiting", f"The request waits for {slots}.", slots=request.missing, slot=slot, **details)
        if parts := [held for hold in request.holds for held in hold.agents.values()]:
            free = sum(request.need * it.slots - it.lacking for it in parts)
            held, agents, short = state.vectors.unpack(free), len(parts), sum(bool(it.lack) for it in parts)
            message = f"{format_quantities(held)} is set aside for it on {counted(agents, 'agent')}"
            message += f", of which {short} must free more."
            yield reason("gathering", message, agents=agents, short=short, resources=quantities_json(held))
        elif (seconds := self._client.framework.holds_paused_until - now) > 0:
            message = f"Nothing is set aside for the framework for {seconds:.0f} s more,"
            message += " because it declined an answer."
            yield reason("nothing_aside", message, until=self._epoch(now + seconds))

    def _quota(self, request: Request | None, certain: bool) -> Iterator[Reason]:
        state, vectors, role = self._state, self._state.vectors, self._client.role
        quotas, root = state.quotas, state.roles.root
        if request is not None and not certain and self._stages.cut.has_quota_for(request):
            return
        wanted = request.need * request.at_once if request else vectors.ones(state.totals.capacity)
        if certain and not request:
            wanted += sum(vectors.pack_known(minimum) for minimum in self._client.minimum)
        entitled = 0
        for it in reversed(role.quota_path):
            entitled += it.unmet_own
            short = vectors.beyond(wanted, quotas.below_limit(it, it.unmet) + entitled)
            for name in vectors.unpack(short):
                limit, consumed = (vectors.unpack(packed).get(name, 0) for packed in (it.limit, it.consumed))
                kept = vectors.unpack(it.unmet - entitled).get(name, 0)
                message = (
                    f"Role '{it.name}' is limited to {name}:{format_scalar(limit)} and has {format_scalar(consumed)}"
                )
                message += f", with {format_scalar(kept)} kept for guarantees below it." if kept else "."
                if request:
                    message += f" The request needs {format_scalar(vectors.unpack(wanted)[name])} more."
                numbers = {"limit": to_float(limit), "consumed": to_float(consumed), "kept": to_float(kept)}
                yield reason("limit", message, at_role=it.name, resource=name, **numbers)
        short = vectors.lanes_of(vectors.beyond(wanted, quotas.surplus() + entitled))
        if held := vectors.least(root.unmet_below - entitled, quotas.unconsumed()) & short:
            yield self._held_back(held)

    def _held_back(self, held: Vector) -> Reason:
        vectors, own = self._state.vectors, self._client.role.path
        owners = (
            it
            for it in self._state.quotas.below_guarantee.roles
            if it not in own and it.unmet_own & vectors.lanes_of(held)
        )
        unmet = {role.name: vectors.unpack(role.unmet_own) for role in islice(owners, MAX_NAMED)}
        named = ", ".join(f"'{name}' ({format_quantities(amounts)})" for name, amounts in unmet.items())
        message = f"{format_quantities(vectors.unpack(held))} is held back for the unmet guarantees of {named}."
        guarantees = {name: quantities_json(amounts) for name, amounts in unmet.items()}
        return reason("guarantee", message, resources=quantities_json(vectors.unpack(held)), guarantees=guarantees)

    def _refused(self, agents: list[Agent], text: str) -> Reason:
        filters, now = self._client.filters, self._state.time.now
        ends = [max(filters.get(declined, now) for declined in agent.filters) for agent in agents]
        first, last = min(ends), max(ends)
        soonest, latest = f"{first - now:.0f}", f"{last - now:.0f}"
        seconds = latest if soonest == latest else f"{soonest} to {latest}"
        message = f"The framework declined {text}. Its filters end in {seconds} s, or when it revives."
        return reason("refused", message, first_until=self._epoch(first), until=self._epoch(last))

    def _set_aside(self, agents: list[Agent], text: str) -> Reason:
        requests = list({hold.request: None for agent in agents for hold in agent.holds})[:MAX_NAMED]
        named = ", ".join(f"request '{it.name or ''}' of framework '{it.client.framework.name}'" for it in requests)
        holders = [name_and_id(request.client.framework) | {"request": request.name or ""} for request in requests]
        return reason("set_aside", f"What is free on {text} is set aside for {named}.", requests=holders)

    def _in_offers(self, agents: list[Agent], text: str) -> Reason:
        times: dict[Framework, list[float]] = {}
        amounts: Counter[Framework] = Counter()
        for offer in (offer for agent in agents for offer in agent.offers):
            times.setdefault(offer.framework, []).append(offer.made)
            amounts[offer.framework] += offer.size
        holders, sentences = [], []
        for framework in sorted(times, key=lambda it: min(times[it]))[:MAX_NAMED]:
            since, held = min(times[framework]), self._state.vectors.unpack(amounts[framework])
            seconds = self._state.time.now - since
            numbers = {"offers": len(times[framework]), "resources": quantities_json(held), "since": self._epoch(since)}
            holders.append(name_and_id(framework) | numbers)
            sentences.append(
                f"framework '{framework.name}' has held {format_quantities(held)} for up to {seconds:.0f} s"
            )
        return reason("held_in_offers", f"Offers are out on {text}: {', '.join(sentences)}.", holders=holders)

    def _behind(self) -> Iterator[Reason]:
        clients, client, shares = self._state.clients, self._client, self._state.shares
        among = clients.with_demand() | client.mask
        ahead: list[Reason] = []
        for _ in range(MAX_LOOKED_AT):
            if len(ahead) == MAX_NAMED or (first := self._stages.order.first(among)[0]) is client:
                break
            if not (first.mask & clients.offerable or self._asks_for_the_possible(first)):
                among ^= first.mask
                continue
            sibling = first.role is client.role
            among = without(among, first.mask if sibling else first.role.own.mask)
            share = shares.exact(first if sibling else first.role)
            ahead.append({"role": first.role.name, "share": share} | (name_and_id(first.framework) if sibling else {}))
        if ahead:
            named = ", ".join(
                f"framework '{it['framework_name']}'" if "framework_name" in it else f"role '{it['role']}'"
                for it in ahead
            )
            share = shares.exact(client.role)
            message = f"In fair order the framework comes after {named}. Its role's weighted share is {share:.1%}."
            yield reason("behind", message, share=share, ahead=ahead)

    def _asks_for_the_possible(self, client: Client) -> bool:
        feasibility = self._stages.feasibility
        return any(
            feasibility.reaches(request, agent) and feasibility.capacity(request, agent)
            for request in islice(self._state.requests.open.by_client[client], MAX_NAMED)
            if not feasibility.is_infeasible(request)
            for agent in islice(self._state.agents.having(request.anchor), MAX_LOOKED_AT)
        )

    def _epoch(self, monotonic: float) -> float:
        return self._state.time.clock.time() + monotonic - self._state.time.now


def name_and_id(framework: Framework) -> Reason:
    return {"framework_id": ids.text(framework.id), "framework_name": framework.name}


def _no_agents() -> Reason:
    return reason("no_agents", "The cluster has no agents.")


def _conditions(request: Request) -> str:
    conditions = [] if request.agent_id is None else [f"the ID {ids.text(request.agent_id)}"]
    conditions += [constraint.text for constraint in request.constraints]
    if request.distinct is not None:
        conditions.append(f"a {selector_name(request.distinct)} that no other slot has")
    if request.same is not None:
        name = selector_name(request.same)
        conditions.append(f"a {name}" if request.same_value is None else f"{name}={request.same_value}")
    return " and ".join(conditions)


def _spread(request: Request) -> str:
    text = " at once" * request.is_gang
    if request.distinct is not None:
        text += f", one to a {selector_name(request.distinct)}"
    if request.same is not None:
        text += f", all of one {selector_name(request.same)}"
    return text
