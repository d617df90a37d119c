"""Reasons for waiting, each with a code, numbers, a sentence and, where there is one, a remedy.

They are read by people who know nothing of offers and calls, so they use the units and options of the command line.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from math import ceil, inf
from operator import attrgetter
from typing import Any, TypeAlias

from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Agent, Allocation, Client, Framework, Request, Role
from offerd.allocator.state.structures.vectors import Vector
from offerd.model import units
from offerd.model.constraints import selector_name
from offerd.model.legacy_json import quantities_json
from offerd.model.resources.algebra import Quantities, Resources, to_float
from offerd.model.slots.fitting import is_interchangeable
from offerd.model.slots.placement import Obstacle
from offerd.model.units import format_time
from offerd.wire import ids

Reason: TypeAlias = dict[str, Any]

MAX_NAMED = 5
MAX_LOOKED_AT = 50  # Clients looked at to name those ahead, and agents looked at for each of their requests.

_MESSAGES = {
    "agent_inactive": "Disconnected, deactivated or draining: {agents}.",
    "gpu_agent": "Agents with GPUs are kept for work that needs GPUs: {agents}.",
    "remote_agent": "Agents in other regions are kept for work that asks for them: {agents}.",
    "constraints": "The framework's own constraints ({constraints}) exclude {agents}.",
    "recovering": "The master has failed over, and roles with quota wait until most agents are back: {agents} held.",
    "reserved": "On {agents}, what would be enough is reserved for other roles, or is not there at all.",
    "in_use": "Tasks leave too little free on {agents}.",
    "available": "Enough is free on {agents}.",
}
_WAIT = "Nothing needs to be done."
_REMEDIES = {  # Those that are the same in every case.
    "agent_inactive": "'offerd agents' says why, and 'offerd reactivate' puts an agent back in service.",
    "gpu_agent": "Ask for a GPU with --gpus. A framework needs the capability GPU_RESOURCES.",
    "remote_agent": "Name one with --constraint domain.region=NAME. A framework needs the capability REGION_AWARE.",
    "constraints": "Loosen the constraints in the framework's settings. 'offerd agents' lists the attributes.",
    "recovering": "Bring the missing agents back, or wait for the master's --allocator_recovery_timeout.",
    "reserved": "Use a role that has a reservation there, or give one back with 'offerd unreserve'.",
    "in_use": "Wait for tasks to end, ask for less, or add agents.",
    "no_agents": "Start one with 'offerd agent'.",
    "no_match": "Loosen the constraints, or add an agent that meets them. 'offerd agents' lists the attributes.",
    "too_large": "Ask for less, or add agents that are large enough.",
    "too_many": "Ask for fewer or smaller tasks, or add agents.",
    "gathering": "Wait for those tasks to end. Fewer or smaller tasks would start sooner.",
    "reclaiming": _WAIT,
    "available": _WAIT,
    "behind": "Wait for its turn, or give its role a larger weight with 'offerd weights'.",
    "queued": "Wait for that, or give it a higher --priority.",
    "held_in_offers": "An offer that is not answered is taken back after the master's --contested_offer_timeout.",
    "nothing_aside": "The framework should ask only for what it will use.",
    "inactive": "Start its scheduler again, or end it with 'offerd teardown'.",
    "has_offers": "See in the framework's own log why it does not answer.",
    "goes_last": "See in the framework's own log why it did not answer.",
    "refused": "Compare that with what its tasks need, and see in the framework's own log why it declines.",
    "suppressed": "If it has more to run, see in the framework's own log why it does not ask.",
}


def reason(code: str, message: str, remedy: str = "", /, **numbers: Any) -> Reason:
    remedy = remedy or _REMEDIES.get(code, "")
    return {"code": code, "message": message} | ({"remedy": remedy} if remedy else {}) | numbers


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class Reasons:
    """Words the reasons of one client, for one of its requests or else for its ordinary offers."""

    def __init__(self, state: State, stages: Stages, client: Client, request: Request | None = None) -> None:
        self._state, self._stages, self._client, self._request = state, stages, client, request
        self.stride = 1
        self.lacking_quota: dict[Role, Vector] = {}  # By the role whose tasks have it.

    def sample(self, agents: Collection[Agent], most: int) -> Iterator[Agent]:
        """Return an even sample of the agents. `sum_up` scales its counts up accordingly."""
        self.stride = ceil(len(agents) / max(most, 1)) or 1
        return islice(agents, 0, None, self.stride)

    def sum_up(self, verdicts: Mapping[str, list[Agent]]) -> Iterator[Reason]:
        request = self._request
        if not self._state.agents.by_id:
            yield _no_agents()
        # Quota also trims offers that are still large enough to be made.
        yield from (of_quota := list(self._quota(certain="quota" in verdicts)))
        for code, agents in verdicts.items():
            numbers = {"agents": len(agents) * self.stride, "estimated": self.stride > 1}
            text = f"{'about ' * (self.stride > 1)}{counted(len(agents) * self.stride, 'agent')}"
            if code == "available" and request and request.at_once > 1:
                yield reason(code, f"At least one of its slots is free on {text}.", **numbers)
            elif code in _MESSAGES:
                message = _MESSAGES[code].format(agents=text, constraints=self._client.agent_filter)
                yield reason(code, message) | numbers
            elif code == "set_aside":
                yield self._set_aside(agents, text) | numbers
            elif code == "held_in_offers":
                yield self._in_offers(agents, text) | numbers
            elif code == "quota" and not of_quota:
                yield reason("queued", "The quota that it needs is held for work that has waited longer.") | numbers
        preempted = self._state.ledger.preempted if "in_use" in verdicts else ()
        if tasks := sum(1 for allocation in preempted if allocation.agent.reclaimed_by & self._client.mask):
            message = f"What was lent is being taken back from {counted(tasks, 'task')}, after a kill grace period."
            yield reason("reclaiming", message, tasks=tasks)
        if verdicts.keys() & {"in_use", "held_in_offers", "set_aside", "quota"} and not (request and request.holds):
            yield from self._behind()

    def obstacle(self, request: Request, obstacle: Obstacle, wanted: int, barred: Counter[str]) -> Reason:
        """Word the obstacle. `barred` counts the matching agents that the client cannot be offered, by reason."""
        if not (agents := len(self._state.agents.by_id)):
            return _no_agents()
        if obstacle.code == "too_many":
            message = f"It needs {counted(wanted, 'slot')}{_placing(request)},"
            message += f" and an empty cluster would hold {obstacle.room:,}."
            return reason("too_many", message, slots=wanted, room=obstacle.room)
        if (name := obstacle.resource) is not None:
            needed, largest = obstacle.needed, obstacle.largest
            message = f"A task needs {_amounts({name: needed})}, and no matching agent has more than"
            message += f" {_amounts({name: largest})} for role '{self._client.role.name}'."
            return reason("too_large", message, resource=name, needed=to_float(needed), largest=to_float(largest))
        if obstacle.code == "too_large":
            return reason("too_large", f"A task needs {_slot(request)}, and no one matching agent has all of that.")
        if barred:
            code, count = barred.most_common(1)[0]
            text = _MESSAGES[code].format(agents=counted(count, "agent"), constraints=self._client.agent_filter)
            return reason(code, f"No agent that matches can be offered. {text}", agents=count)
        return reason("no_match", f"None of the {counted(agents, 'agent')} has {_conditions(request)}.", agents=agents)

    def beyond_quota(self, request: Request) -> Reason | None:
        """Return why quota would refuse the request even if nothing else ran."""
        vectors, client = self._state.vectors, self._client
        need = request.need * request.at_once
        unreserved = vectors.beyond(need, client.role.top.reserved)
        for role in client.role.quota_path:
            for name in vectors.unpack(vectors.beyond(unreserved & role.limited, role.limit)):
                limit, wanted = (vectors.unpack(packed).get(name, 0) for packed in (role.limit, unreserved))
                message = f"It needs {_amounts({name: wanted})}{' at once' * request.is_gang}, which is more than the"
                message += f" limit of role '{role.name}': {_amounts({name: limit})}."
                remedy = f"Ask for less, or raise the limit: {_raising(role, name, wanted)}"
                return reason("limit", message, remedy, at_role=role.name, resource=name, limit=to_float(limit))
        may_borrow = request.preemptible or client.framework.subscription.revocable
        if may_borrow or self._state.quotas.could_allow(client.role, need):
            return None
        message = f"It needs {_amounts(vectors.unpack(need))}, which is more than the guarantees of other roles leave."
        return reason("guarantee", message, self._borrowing())

    def progress(self, request: Request) -> Iterator[Reason]:
        state, now = self._state, self._state.time.now
        if parts := [(agent, held) for hold in request.holds for agent, held in hold.agents.items()]:
            free = state.vectors.unpack(sum(request.need * it.slots - it.lacking for _, it in parts))
            agents, short = len({agent for agent, _ in parts}), len({agent for agent, it in parts if it.lack})
            blockers = {grant for _, it in parts for grant in it.blockers if grant.open}
            tasks = sum(isinstance(it, Allocation) for it in blockers)
            steps = [f"{counted(tasks, 'task')} must end"] * bool(tasks)
            steps += ["other frameworks must answer their offers"] * (len(blockers) > tasks)
            message = f"It is next on {counted(agents, 'agent')}"
            message += f", where {' and '.join(steps)} first." if steps else "."
            message += f" {_amounts(free)} is held for it so far." * bool(free)
            numbers = {"agents": agents, "short": short, "tasks": tasks, "resources": quantities_json(free)}
            yield reason("gathering", message, "" if tasks else _WAIT, **numbers)
        elif any(hold.is_in_line for hold in request.holds):
            message = "It is in line for the place of a task of its size, and those end often."
            yield reason("gathering", message, _WAIT, agents=0, short=0, tasks=0, resources={})
        elif (seconds := self._client.framework.holds_paused_until - now) > 0:
            message = f"Nothing is held for the framework for {format_time(seconds)} more, because it declined what it"
            message += " had asked for. Smaller tasks may pass it meanwhile."
            yield reason("nothing_aside", message, until=self.epoch(now + seconds))
        if not request.holds:
            yield from self._queued(request)

    def waiting(self, request: Request) -> Reason:
        message = f"It asks for {counted(request.missing, 'slot')} of {_slot(request)}{_placing(request)}."
        details = {"together": request.is_gang, "constraints": [it.text for it in request.constraints]}
        slot = quantities_json(request.slot.quantities)
        return reason("waiting", message, slots=request.missing, slot=slot, **details)

    def endless(self, tasks: Sequence[Allocation]) -> Reason:
        now, oldest = self._state.time.now, min(tasks, key=attrgetter("started"))
        frameworks = list({task.framework: None for task in (oldest, *tasks)})[:MAX_NAMED]
        names = ", ".join(dict.fromkeys([f"framework {it.name!r}" for it in frameworks]))
        message = f"Tasks of {names} are in its way, have no time limit, and nothing shows when they will end."
        message += f" The oldest has run for {format_time(now - oldest.started)}."
        remedy = "Ask for fewer or smaller tasks, add agents, or have those tasks ended or moved."
        return reason("no_end", message, remedy, frameworks=list(map(name_and_id, frameworks)))

    def declined(self, refused: Sequence[Agent], usable: Sequence[Agent]) -> Reason:
        """`refused` are the agents that it is not offered again for now, and `usable` all that it could be offered."""
        state, client, cut = self._state, self._client, self._stages.cut
        declines, now = client.framework.declines, state.time.now
        message = f"The framework has declined {counted(declines, 'offer')} in a row" if declines else "It has declined"
        numbers: Reason = {"declines": declines, "agents": len(refused) * self.stride, "estimated": self.stride > 1}
        if declines:
            since = client.framework.declining_since
            message += f", the first {format_time(round(now - since, 1))} ago"
            numbers["since"] = self.epoch(since)
        if refused:
            ends = [max(client.filters.get(declined, now) for declined in agent.filters) for agent in refused]
            message += f", and has asked not to be offered {counted(numbers['agents'], 'agent')} again"
            message += f" for {'up to ' * (max(ends) - min(ends) > 1)}{format_time(max(ends) - now)}"
            numbers |= {"first_until": self.epoch(min(ends)), "until": self.epoch(max(ends))}
        pools = ((it, Resources.sum([it.free, *(offer.taken for offer in it.offers)])) for it in usable)
        free = max((cut.within_quota(client, agent, pool).quantities for agent, pool in pools), key=_size, default={})
        whole = max((cut.usable(client, agent, agent.total).quantities for agent in usable), key=_size, default={})
        message += f". The largest offer that it could get is {_amounts(free) or 'nothing'}"
        message += f" now, and {_amounts(whole)} on an empty agent." if whole != free else "."
        return reason("refused", message, largest=quantities_json(free), **numbers)

    def epoch(self, monotonic: float) -> float:
        return self._state.time.clock.time() + monotonic - self._state.time.now

    def _quota(self, certain: bool) -> Iterator[Reason]:
        state, vectors, role, request = self._state, self._state.vectors, self._client.role, self._request
        quotas, root = state.quotas, state.roles.root
        if request is not None and not certain and self._stages.cut.has_quota_for(request):
            return
        wanted = request.need * request.at_once if request else vectors.ones(state.totals.capacity)
        if certain and not request:
            wanted += sum(vectors.pack_known(minimum) for minimum in self._client.minimum)
        entitled, may_borrow = 0, request is not None and request.preemptible
        for it in reversed(role.quota_path):
            entitled += it.unmet_own
            borrowed = it.borrowed * may_borrow
            short = vectors.beyond(wanted, quotas.below_limit(it, it.unmet + borrowed) + entitled)
            for name in vectors.unpack(short):
                self.lacking_quota[it] = short
                parts = it.limit, it.consumed + borrowed, it.unmet - entitled, wanted
                yield self._limit(it, name, *(vectors.unpack(packed).get(name, 0) for packed in parts))
        short = vectors.beyond(wanted, quotas.surplus() + entitled)
        held = vectors.least(root.unmet_below - entitled, quotas.unconsumed()) & vectors.lanes_of(short)
        if held and not may_borrow:
            self.lacking_quota[root] = short
            if certain or request is None or request.is_gang:  # Otherwise no agent has room for the slot anyway.
                yield self._held_back(held)

    def _limit(self, role: Role, name: str, limit: int, consumed: int, kept: int, wanted: int) -> Reason:
        above = "" if role is self._client.role else f", which includes '{self._client.role.name}',"
        message = f"Role '{role.name}'{above} is limited to {_amounts({name: limit})}"
        message += f" and has {_amounts({name: consumed})}"
        message += f", with {_amounts({name: kept})} kept for guarantees below it." if kept else "."
        remedy = "Wait for the role's tasks to end, or raise its limit"
        if self._request:
            message += f" It needs {_amounts({name: wanted})} more."
            remedy += f": {_raising(role, name, consumed + kept + wanted)}"
        else:
            remedy += " with 'offerd quota'."
        numbers = {"limit": to_float(limit), "consumed": to_float(consumed), "kept": to_float(kept)}
        return reason("limit", message, remedy, at_role=role.name, resource=name, **numbers)

    def _held_back(self, held: Vector) -> Reason:
        vectors, own = self._state.vectors, self._client.role.path
        owners = (
            it
            for it in self._state.quotas.below_guarantee.roles
            if it not in own and it.unmet_own & vectors.lanes_of(held)
        )
        unmet = {role.name: vectors.unpack(role.unmet_own) for role in islice(owners, MAX_NAMED)}
        named = ", ".join(f"'{name}' ({_amounts(amounts)})" for name, amounts in unmet.items())
        message = f"What is free, {_amounts(vectors.unpack(held))}, is kept for the unmet guarantees of {named}."
        guarantees = {name: quantities_json(amounts) for name, amounts in unmet.items()}
        resources = quantities_json(vectors.unpack(held))
        return reason("guarantee", message, self._borrowing(), resources=resources, guarantees=guarantees)

    def _borrowing(self) -> str:
        who = "With --preemptible it" if self._request else "A framework that takes revocable resources"
        return f"{who} may borrow a guarantee that is idle. Otherwise, lower the guarantee with 'offerd quota'."

    def _set_aside(self, agents: list[Agent], text: str) -> Reason:
        holds = [hold for agent in agents for hold in agent.holds if hold.request is not self._request]
        requests = list({hold.request: None for hold in holds})[:MAX_NAMED]
        named = ", ".join(dict.fromkeys(f"framework '{it.client.framework.name}'" for it in requests))
        holders = [name_and_id(request.client.framework) | {"request": request.name or ""} for request in requests]
        seconds = max((min(hold.open_until for hold in agent.holds) for agent in agents), default=-inf)
        ways = ["--preemptible"] if self._request else []
        if self._request and 1 <= (seconds := seconds - self._state.time.now) < units.LONGEST_SECONDS:
            ways.append(f"a --time-limit under {format_time(seconds)}")
        remedy = f"With {' or '.join(ways)} it may run there meanwhile." if ways else "Wait until that has started."
        message = f"What is free on {text} is held for work that comes first, of {named}."
        return reason("set_aside", message, remedy, requests=holders)

    def _in_offers(self, agents: list[Agent], text: str) -> Reason:
        times: dict[Framework, list[float]] = {}
        amounts: Counter[Framework] = Counter()
        for offer in (offer for agent in agents for offer in agent.offers):
            times.setdefault(offer.framework, []).append(offer.made)
            amounts[offer.framework] += offer.size
        holders, sentences = [], []
        for framework in sorted(times, key=lambda it: min(times[it]))[:MAX_NAMED]:
            since, held = min(times[framework]), self._state.vectors.unpack(amounts[framework])
            numbers = {"offers": len(times[framework]), "resources": quantities_json(held), "since": self.epoch(since)}
            holders.append(name_and_id(framework) | numbers)
            age = format_time(self._state.time.now - since)
            sentences.append(f"framework '{framework.name}' has kept {_amounts(held)} for up to {age}")
        message = f"What is free on {text} is in offers that have no answer yet: {', '.join(sentences)}."
        return reason("held_in_offers", message, holders=holders)

    def _queued(self, request: Request) -> Iterator[Reason]:
        state, client = self._state, self._client
        siblings = islice(state.clients.members(client.role.own.mask & state.clients.requesting), MAX_LOOKED_AT)
        others = (it for sibling in siblings for it in islice(state.requests.open.by_client[sibling], MAX_NAMED))
        ahead = [it for it in others if state.holds.outranks(it.client, it, client, request) and self._competes(it)]
        if first := max(ahead, key=attrgetter("priority"), default=None):
            framework = first.client.framework
            message = "Earlier work of the same framework comes first."
            if first.priority > request.priority:
                message = f"Work of framework '{framework.name}' in the same role comes first: its priority is"
                message += f" {first.priority}, and this one's is {request.priority}."
            yield reason("queued", message, priority=first.priority, ahead=[name_and_id(framework)])

    def _behind(self) -> Iterator[Reason]:
        clients, client, shares = self._state.clients, self._client, self._state.shares
        among = with_demand = clients.with_demand() | client.mask
        ahead: list[Reason] = []
        for _ in range(MAX_LOOKED_AT):
            if len(ahead) == MAX_NAMED or (first := self._stages.order.first(among, with_demand)) is client:
                break
            if not self._is_rival(first):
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
            message = f"Too little is free, and in fair order it comes after {named}."
            message += f" Its role's weighted share is {share:.1%}."
            remedy = _REMEDIES["queued"] if "framework_name" in ahead[0] else ""
            yield reason("behind", message, remedy, share=share, ahead=ahead)

    def _is_rival(self, other: Client) -> bool:
        """Whether the other wants something that it could get, and has no lower priority in the same role."""
        state, request = self._state, self._request
        least = request.priority if request and other.role is self._client.role else -inf
        requests = islice(state.requests.open.by_client.get(other, ()), MAX_NAMED)
        takes_offers = bool(without(other.mask & state.clients.offerable, state.quotas.at_limit.mask)) and least <= 0
        room = state.quotas.room_to_borrow(other.role)  # What its limits leave.
        allowed = (it for it in requests if it.priority >= least and state.vectors.fits(it.need * it.at_once, room))
        return takes_offers or any(map(self._competes, allowed))

    def _competes(self, other: Request) -> bool:
        """Whether the other request could be answered, and on an agent that this one may use."""
        state, feasibility, own = self._state, self._stages.feasibility, self._request or other
        if feasibility.is_infeasible(other) or state.holds.waits_for_service(other):
            return False
        agents = min(state.agents.having(own.anchor), state.agents.having(other.anchor), key=len)
        return any(
            own.admits(agent) and feasibility.reaches(other, agent) and feasibility.capacity(other, agent)
            for agent in islice(agents, 0, None, len(agents) // MAX_LOOKED_AT + 1)
        )


def name_and_id(framework: Framework) -> Reason:
    return {"framework_id": ids.text(framework.id), "framework_name": framework.name}


def _amounts(quantities: Quantities) -> str:
    return units.amounts({name: to_float(amount) for name, amount in quantities.items()}, exact=True)


def _size(quantities: Quantities) -> list[int]:
    return [quantities.get(name, 0) for name in ("cpus", "mem")]


def _slot(request: Request) -> str:
    resources = request.slot.resources
    is_plain = not resources.members and all(is_interchangeable(it) and not it.reserved for it in resources.scalars)
    return _amounts(resources.quantities) if is_plain else str(resources)


def _raising(role: Role, name: str, amount: int) -> str:
    return shlex.join(["offerd", "quota", role.name, "--limit", _amounts({name: amount})])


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


def _placing(request: Request) -> str:
    text = " at once" * request.is_gang
    if request.distinct is not None:
        text += f", one to a {selector_name(request.distinct)}"
    if request.same is not None:
        text += f", all of one {selector_name(request.same)}"
    return text
