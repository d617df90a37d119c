"""Reasons for waiting, each with a code, numbers and a sentence."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from math import ceil
from typing import TYPE_CHECKING, Any, TypeAlias

from offerd.allocator.changes.quotas import format_quantities
from offerd.allocator.requests.reading import Request
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Client, Framework
from offerd.allocator.state.vectors import Packed
from offerd.model.constraints import selector_name
from offerd.model.legacy_json import quantities_json
from offerd.model.resources.scalars import UNIT, format_scalar, to_float
from offerd.model.slots.fitting import count_members
from offerd.wire import ids

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts

Reason: TypeAlias = dict[str, Any]

MAX_NAMED = 5
MAX_RIVALS = 50  # Looked at to name those ahead, and agents looked at for each of their requests.

_PLAIN = {
    "agent_inactive": "Disconnected, deactivated or draining: {agents}.",
    "gpu_agent": "Agents with GPUs go only to frameworks with the capability GPU_RESOURCES: {agents}.",
    "remote_agent": "Agents in other regions go only to frameworks with the capability REGION_AWARE: {agents}.",
    "constraints": "Its offer constraints ({constraints}) exclude {agents}.",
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
    """About one client."""

    def __init__(self, parts: "Parts", client: Client) -> None:
        self._parts, self._client = parts, client
        self._stride = 1

    def sample(self, agents: Collection[Agent], most: int) -> Iterator[Agent]:
        self._stride = ceil(len(agents) / max(most, 1)) or 1
        return islice(agents, 0, None, self._stride)

    def sum_up(self, verdicts: Mapping[str, list[Agent]], request: Request | None) -> Iterator[Reason]:
        if not self._parts.survey.agents:
            yield _no_agents()
        # Quota also trims offers that are still large enough to be made.
        yield from self._quota(request, certain="quota" in verdicts)
        for code, agents in verdicts.items():
            numbers = {"agents": len(agents) * self._stride, "estimated": self._stride > 1}
            text = f"{'about ' * (self._stride > 1)}{counted(len(agents) * self._stride, 'agent')}"
            if code == "available" and request and request.at_once > 1:
                yield reason(code, f"At least one of its slots is free on {text}.", **numbers)
            elif code in _PLAIN:
                yield reason(code, _PLAIN[code].format(agents=text, constraints=self._client.agent_filter), **numbers)
            elif code == "refused":
                yield self._refused(agents, text) | numbers
            elif code == "set_aside":
                yield self._set_aside(agents, text) | numbers
            elif code == "held_in_offers":
                yield self._held(agents, text) | numbers
        doomed = self._parts.ledger.doomed if "in_use" in verdicts else ()
        if tasks := sum(1 for allocation in doomed if allocation.agent.reclaimed_by & self._client.mask):
            message = f"What was lent is being taken back from {counted(tasks, 'task')}, after a kill grace period."
            yield reason("reclaiming", message, tasks=tasks)
        if verdicts.keys() & {"in_use", "held_in_offers", "set_aside", "quota"}:
            yield from self._behind()

    def obstacle(self, request: Request, barrier: Callable[[Agent], str | None]) -> Reason | None:
        """Why even an empty cluster could not answer the request."""
        survey, placement = self._parts.survey, request.placement()
        needs_one_site = None not in (request.same, request.distinct) and not request.same_value
        wanted = request.missing if request.is_gang or needs_one_site else 1
        matching, barred = [], Counter[str]()
        for agent in survey.having(request.anchor):
            if not request.admits(agent):
                continue
            if (code := barrier(agent)) is not None:
                barred[code] += 1
                continue
            matching.append(agent)
            if (slots := survey.capacity(request, agent)) and placement.record(agent, slots).slots >= wanted:
                return None
        if not survey.agents:
            return _no_agents()
        if barred and not matching:
            code, count = barred.most_common(1)[0]
            text = _PLAIN[code].format(agents=counted(count, "agent"), constraints=self._client.agent_filter)
            return reason(code, f"No agent that matches can be offered. {text}", agents=count)
        if not matching:
            message = f"None of the {counted(len(survey.agents), 'agent')} has {_wishes(request)}."
            return reason("no_match", message, agents=len(survey.agents))
        if not (room := placement.most()):
            return self._too_large(request, matching)
        message = f"It needs {counted(wanted, 'slot')}{_spread(request)}, and an empty cluster would hold {room}."
        return reason("too_many", message, slots=wanted, room=room)

    def progress(self, request: Request) -> Iterator[Reason]:
        parts, now = self._parts, self._parts.agenda.now
        message = f"It waits for {counted(request.missing, 'slot')} of {request.slot.resources}{_spread(request)}."
        wishes = {"together": request.is_gang, "constraints": [it.text for it in request.constraints]}
        slot = quantities_json(request.slot.quantities)
        yield reason("waiting", message, slots=request.missing, slot=slot, **wishes)
        if (plan := parts.planner.plans.get(self._client)) and plan.request is request:
            aside, agents, short = parts.lanes.unpack(plan.total_aside), len(plan.slots), len(plan.short)
            message = f"{format_quantities(aside)} is set aside for it on {counted(agents, 'agent')}"
            message += f", of which {short} must free more."
            yield reason("gathering", message, agents=agents, short=short, resources=quantities_json(aside))
        elif (seconds := self._client.framework.nothing_aside_until - now) > 0:
            message = f"Nothing is set aside for it for {seconds:.0f} s more, after a timeout or a declined answer."
            yield reason("nothing_aside", message, until=self._epoch(now + seconds))

    def _too_large(self, request: Request, agents: list[Agent]) -> Reason:
        distinct = {(agent.size, agent.all_plain or agent): agent for agent in agents}.values()
        pools = [self._parts.cutter.usable(self._client, agent, agent.total) for agent in distinct]
        for name, wanted in request.slot.resources.quantities.items():
            largest = max(pool.quantities.get(name) or count_members(pool, name) * UNIT for pool in pools)
            if largest < wanted:
                message = f"A slot needs {name}:{format_scalar(wanted)}, and no matching agent has more than"
                message += f" {name}:{format_scalar(largest)} for role '{self._client.role.name}'."
                return reason("too_large", message, resource=name, needed=to_float(wanted), largest=to_float(largest))
        return reason("too_large", f"A slot needs {request.slot.resources}, and no one matching agent has all of that.")

    def _quota(self, request: Request | None, certain: bool) -> Iterator[Reason]:
        parts, lanes, role = self._parts, self._parts.lanes, self._client.role
        quotas, root = parts.quotas, parts.roles.root
        if request is not None and not certain and parts.matcher.has_room(request):
            return
        wanted = request.need * request.at_once if request else lanes.ones(quotas.capacity)
        if certain and not request:
            wanted += sum(lanes.known(minimum) for minimum in self._client.minimum)
        kept_for_it = 0
        for it in reversed(role.ruled):
            kept_for_it += it.slack
            short = lanes.beyond(wanted, quotas.below_limit(it, it.owed) + kept_for_it)
            for name in lanes.unpack(short):
                limit, consumed = (lanes.unpack(packed).get(name, 0) for packed in (it.limit, it.consumed))
                kept = lanes.unpack(it.owed - kept_for_it).get(name, 0)
                message = (
                    f"Role '{it.name}' is limited to {name}:{format_scalar(limit)} and has {format_scalar(consumed)}"
                )
                message += f", with {format_scalar(kept)} kept for guarantees below it." if kept else "."
                if request:
                    message += f" The request needs {format_scalar(lanes.unpack(wanted)[name])} more."
                numbers = {"limit": to_float(limit), "consumed": to_float(consumed), "kept": to_float(kept)}
                yield reason("limit", message, at_role=it.name, resource=name, **numbers)
        short = lanes.support(lanes.beyond(wanted, quotas.surplus() + kept_for_it))
        if held := lanes.least(root.owed_below - kept_for_it, quotas.unconsumed()) & short:
            yield self._held_back(held)

    def _held_back(self, held: Packed) -> Reason:
        lanes, own = self._parts.lanes, self._client.role.path
        owners = (it for it in self._parts.quotas.owed.roles if it not in own and it.slack & lanes.support(held))
        owed = {role.name: lanes.unpack(role.slack) for role in islice(owners, MAX_NAMED)}
        named = ", ".join(f"'{name}' ({format_quantities(amounts)})" for name, amounts in owed.items())
        message = f"{format_quantities(lanes.unpack(held))} is held back for the unmet guarantees of {named}."
        guarantees = {name: quantities_json(amounts) for name, amounts in owed.items()}
        return reason("guarantee", message, resources=quantities_json(lanes.unpack(held)), guarantees=guarantees)

    def _refused(self, agents: list[Agent], text: str) -> Reason:
        refusals, now = self._client.refusals, self._parts.agenda.now
        ends = [max(refusals.get(refusal, now) for refusal in agent.refusals) for agent in agents]
        first, last = min(ends), max(ends)
        message = f"It has refused {text}, for {first - now:.0f} to {last - now:.0f} s more. REVIVE ends that."
        return reason("refused", message, first_until=self._epoch(first), until=self._epoch(last))

    def _set_aside(self, agents: list[Agent], text: str) -> Reason:
        requests = list({agent.plan.request: None for agent in agents if agent.plan})[:MAX_NAMED]
        named = ", ".join(f"request '{it.name or ''}' of framework '{it.client.framework.name}'" for it in requests)
        gangs = [naming(request.client.framework) | {"request": request.name or ""} for request in requests]
        return reason("set_aside", f"What is free on {text} is set aside for {named}.", requests=gangs)

    def _held(self, agents: list[Agent], text: str) -> Reason:
        times: dict[Framework, list[float]] = {}
        amounts: Counter[Framework] = Counter()
        for offer in (offer for agent in agents for offer in agent.offers):
            times.setdefault(offer.framework, []).append(offer.made)
            amounts[offer.framework] += offer.size
        holders, sentences = [], []
        for framework in sorted(times, key=lambda it: min(times[it]))[:MAX_NAMED]:
            since, held = min(times[framework]), self._parts.lanes.unpack(amounts[framework])
            seconds = self._parts.agenda.now - since
            numbers = {"offers": len(times[framework]), "resources": quantities_json(held), "since": self._epoch(since)}
            holders.append(naming(framework) | numbers)
            sentences.append(
                f"framework '{framework.name}' has held {format_quantities(held)} for up to {seconds:.0f} s"
            )
        return reason("held_in_offers", f"Offers are out on {text}: {', '.join(sentences)}.", holders=holders)

    def _behind(self) -> Iterator[Reason]:
        demand, client, shares = self._parts.demand, self._client, self._parts.shares
        field = without(demand.offerable, demand.idle) | demand.asking | client.mask
        ahead: list[Reason] = []
        for _ in range(MAX_RIVALS):
            if len(ahead) == MAX_NAMED or (first := self._parts.precedence.first(field)[0]) is client:
                break
            if not (first.mask & demand.offerable or self._asks_for_the_possible(first)):
                field ^= first.mask
                continue
            sibling = first.role is client.role
            field = without(field, first.mask if sibling else first.role.own.mask)
            share = shares.exact(first if sibling else first.role)
            ahead.append({"role": first.role.name, "share": share} | (naming(first.framework) if sibling else {}))
        if ahead:
            named = ", ".join(
                f"framework '{it['framework_name']}'" if "framework_name" in it else f"role '{it['role']}'"
                for it in ahead
            )
            share = shares.exact(client.role)
            message = f"In fair order it comes after {named}. Its role's weighted share is {share:.1%}."
            yield reason("behind", message, share=share, ahead=ahead)

    def _asks_for_the_possible(self, client: Client) -> bool:
        survey = self._parts.survey
        return any(
            survey.reaches(request, agent) and survey.capacity(request, agent)
            for request in islice(self._parts.board.open.by_client[client], MAX_NAMED)
            if not survey.is_hopeless(request)
            for agent in islice(survey.having(request.anchor), MAX_RIVALS)
        )

    def _epoch(self, monotonic: float) -> float:
        return self._parts.clock.time() + monotonic - self._parts.agenda.now


def naming(framework: Framework) -> Reason:
    return {"framework_id": ids.text(framework.id), "framework_name": framework.name}


def _no_agents() -> Reason:
    return reason("no_agents", "The cluster has no agents.")


def _wishes(request: Request) -> str:
    wishes = [] if request.agent_id is None else [f"the ID {ids.text(request.agent_id)}"]
    wishes += [constraint.text for constraint in request.constraints]
    if request.distinct is not None:
        wishes.append(f"a {selector_name(request.distinct)} that no other slot has")
    if request.same is not None:
        name = selector_name(request.same)
        wishes.append(f"a {name}" if request.same_value is None else f"{name}={request.same_value}")
    return " and ".join(wishes)


def _spread(request: Request) -> str:
    return "".join(
        [
            " at once" * request.is_gang,
            f", one to a {selector_name(request.distinct)}" if request.distinct is not None else "",
            f", all of one {selector_name(request.same)}" if request.same is not None else "",
        ]
    )
