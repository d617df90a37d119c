"""Why a framework, a role or a request gets no offer.

Each agent gets a *verdict* from the same stages that allocate, and `reasons.py` sums the verdicts up. Of the
reasons for one request, or for one client's ordinary offers, the *deciding* one goes first.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from math import inf

from offerd.allocator.constants import DECLINES_UNTIL_IDLE
from offerd.allocator.reports.outlook import Outlook
from offerd.allocator.reports.reasons import Reason, Reasons, counted, name_and_id, reason
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.filters import filtered
from offerd.allocator.state.records import Agent, Client, Framework, Request
from offerd.allocator.state.subscription import SMALL_MATCH_COST, meets
from offerd.model.errors import NotFoundError
from offerd.model.resources.algebra import Resources
from offerd.model.slots.placement import find_obstacle
from offerd.model.units import format_time

MAX_JUDGED = 2000  # Verdicts on agents in one answer. Past that, counts are estimated from an even sample.
MAX_JUDGED_BRIEFLY = 200  # The same, for callers that ask about many requests.
MAX_SUBJECTS = 20  # Clients in one answer, and requests of each.

# Of several reasons, the one that comes first here decides: to remove any later one would not end the wait.
_FIRST = ("no_agents", "recovering", "has_offers", "limit", "reclaiming", "held_in_offers", "refused", "guarantee")
_NEXT = ("queued", "set_aside", "goes_last", "nothing_aside", "behind", "in_use", "no_end", "available", "reserved")
_PRECEDENCE = (*_FIRST, "gathering", *_NEXT, "constraints", "gpu_agent", "remote_agent", "agent_inactive", "idle")
_FOR_GANGS = (*_FIRST, "gathering", "no_end", *_NEXT)  # A gang that needs a service's agent waits whoever is first.
_BEHIND_SERVICES = (*_FIRST, "no_end", "gathering", *_NEXT)
_ABOUT_OFFERS = ("has_offers", "held_in_offers")
_ABOUT_OTHERS_TURNS = ("queued", "set_aside", "behind")


class Explainer:
    def __init__(self, state: State, stages: Stages) -> None:
        self._state, self._stages = state, stages

    def about_framework(self, framework: Framework, request_name: str | None) -> list[Reason]:
        if request_name is not None:
            if (request := next((it for it in framework.requests if it.name == request_name), None)) is None:
                raise NotFoundError(f"Framework {framework.name!r} has no request named {request_name!r}")
            return _labelled(request.client, self._about_request(request, MAX_JUDGED))
        if not (roles := framework.subscription.roles):
            return [reason("no_roles", "The framework has not subscribed to any role.")]
        return self._about_clients([framework.clients[it] for it in roles if it in framework.clients])

    def briefly(self, subject: Request | Client) -> list[Reason]:
        if isinstance(subject, Request):
            return _labelled(subject.client, self._about_request(subject, MAX_JUDGED_BRIEFLY))
        return _labelled(subject, self._about_offers(subject, MAX_JUDGED_BRIEFLY))

    def about_role(self, name: str) -> list[Reason]:
        role = self._state.roles.by_name.get(name)
        below = self._state.clients.members(role.mask if role else 0)
        if not (clients := [it for it in below if it.role.name in it.framework.subscription.roles]):
            return [reason("no_frameworks", f"No framework is subscribed to role '{name}' or below it.", role=name)]
        return self._about_clients(clients[::-1])

    def never(self, request: Request) -> Reason | None:
        """Return why even an empty cluster could not answer a request that is not open, quota included."""
        self._stages.feasibility.prepare(request)
        return self._obstacle(request) or self._reasons(request).beyond_quota(request)

    def _about_clients(self, clients: list[Client]) -> list[Reason]:
        requesting = self._state.clients.requesting
        shown, reasons = sorted(clients, key=lambda it: not it.mask & requesting)[:MAX_SUBJECTS], []
        for client in shown:
            reasons += _labelled(client, self._about_client(client, MAX_JUDGED // len(shown)))
        if left := len(clients) - len(shown):
            reasons.append(reason("left_out", f"{left} more frameworks or roles are not explained.", count=left))
        return reasons

    def _about_client(self, client: Client, most: int) -> list[Reason]:
        if not client.framework.active:
            return [_deciding(reason("inactive", "The framework is disconnected or deactivated, so it gets nothing."))]
        requests = list(islice(self._state.requests.open.by_client.get(client, ()), MAX_SUBJECTS))
        most //= len(requests) + 1
        found = [it for request in requests for it in self._about_request(request, most)]
        if client.mask & self._state.clients.offerable or client.offers or not requests:
            found += self._about_offers(client, most)
        return found

    def _about_offers(self, client: Client, most: int) -> list[Reason]:
        framework, clients, role = client.framework, self._state.clients, client.role.name
        reasons, found = Reasons(self._state, self._stages, client), []
        if offers := len(client.offers):
            since = reasons.epoch(next(iter(client.offers)).made)
            message = f"The framework has not answered {counted(offers, 'offer')}."
            found.append(reason("has_offers", message, offers=offers, since=since))
        if client.mask & clients.goes_last:
            message = "The framework left an offer unanswered that others wanted, so it goes last until it answers one."
            found.append(reason("goes_last", message))
        if not client.mask & clients.offerable:
            asks = client in self._state.requests.open.by_client
            message = f"The framework asks for nothing in role '{role}', so it is offered nothing."
            return self._in_order(found + [reason("suppressed", message)] * (not asks))
        verdicts, usable = defaultdict(list), []
        most = most * SMALL_MATCH_COST // max(framework.subscription.match_costs.get(role, 0), SMALL_MATCH_COST)
        for agent in reasons.sample(self._state.agents.by_id.values(), most):
            verdicts[(barrier := self._barrier(client, agent)) or self._offer_verdict(client, agent)].append(agent)
            usable += [agent] * (not barrier)
        if is_idle := client.mask & clients.idle:
            message = f"After {DECLINES_UNTIL_IDLE} declined offers in a row, a framework takes turns with others that"
            found.append(reason("idle", f"{message} decline, until it starts a task.", declines=framework.declines))
        if is_idle or "refused" in verdicts or (framework.declines and not client.allocations):
            found.append(reasons.declined(verdicts.get("refused", ()), usable))
        return self._in_order([*found, *reasons.sum_up(verdicts)])

    def _about_request(self, request: Request, most: int) -> list[Reason]:
        agents, most = self._state.agents.having(request.anchor), request.most_agents(most)
        can_see_all = request.match_cost <= SMALL_MATCH_COST or len(agents) <= most
        reasons = self._reasons(request)
        if not request.missing:
            slots = request.count
            found = [_deciding(reason("answered", f"All {counted(slots, 'slot')} have been offered.", slots=slots))]
        elif can_see_all and (obstacle := self._obstacle(request)):
            found = [_deciding(obstacle) | self._times(request, reasons, inf, "cannot start until that changes")]
        elif obstacle := reasons.beyond_quota(request):
            times = self._times(request, reasons, inf, "cannot start until that changes")
            found = [_deciding(obstacle) | times, reasons.waiting(request)]
        else:
            found = self._about_wait(request, reasons, reasons.sample(agents, most), most)
        return [it | {"request": request.name or ""} for it in found]

    def _about_wait(self, request: Request, reasons: Reasons, agents: Iterator[Agent], most: int) -> list[Reason]:
        verdicts, candidates = defaultdict(list), []
        for agent in agents:
            is_candidate = request.admits(agent) and not self._barrier(request.client, agent)
            if is_candidate and self._stages.feasibility.capacity(request, agent):
                verdict, _ = self._verdict(request.client, request, agent, lambda it: request.slot.count(it) > 0)
                verdicts[verdict].append(agent)
                candidates.append(agent)
        found = [*reasons.progress(request), *reasons.sum_up(verdicts)]
        found = found or [reason("available", "It is about to be answered.")]
        is_after_others = not request.holds and any(it["code"] in _ABOUT_OTHERS_TURNS for it in found)
        outlook = Outlook(self._state, self._stages, request, most)
        seconds = max((outlook.seconds_until_quota(*it) for it in reasons.lacking_quota.items()), default=0.0)
        if seconds < inf:
            outlook.endless.clear()
            seconds = max(seconds, outlook.seconds_until_room(candidates, reasons.stride))
        precedence: Sequence[str] = _FOR_GANGS if request.is_gang else _PRECEDENCE
        if seconds == inf and outlook.endless:
            guess = Outlook(self._state, self._stages, request, most, guesses=True)
            if guess.seconds_until_room(candidates, reasons.stride) == inf and guess.endless:
                outlook, precedence = guess, _BEHIND_SERVICES
            found.append(reasons.endless(outlook.endless))
        found = self._in_order(found, precedence)
        if found[0]["code"] == "limit":  # Until the limit allows it, what is free does not matter.
            found = [it for it in found if it["code"] in ("limit", "queued", "no_end")]
        if found[0]["code"] in ("recovering", "held_in_offers") or (is_after_others and not seconds):
            seconds = inf
        found[0] |= self._times(request, reasons, seconds, _prospect(seconds, is_after_others))
        return [*found, reasons.waiting(request)]

    def _times(self, request: Request, reasons: Reasons, seconds: float, prospect: str) -> Reason:
        now = self._state.time.now
        return {
            "since": reasons.epoch(request.since),
            "waited": now - request.since,
            "expected_start": reasons.epoch(now + seconds) if seconds < inf else None,
            "outlook": f"It has waited for {format_time(round(now - request.since, 1))}, and {prospect}.",
        }

    def _in_order(self, found: list[Reason], precedence: Sequence[str] = _PRECEDENCE) -> list[Reason]:
        """Put the deciding reason first. An offer that has only just gone out decides nothing."""
        recently = self._state.time.clock.time() - self._state.settings.allocation_interval

        def rank(it: Reason) -> int:
            is_fresh = it["code"] in _ABOUT_OFFERS and it.get("holders", [it])[0]["since"] > recently
            code = "in_use" if is_fresh else it["code"]
            return precedence.index(code) if code in precedence else len(precedence)

        found = sorted(found, key=rank)
        return [*map(_deciding, found[:1]), *found[1:]]

    def _reasons(self, request: Request) -> Reasons:
        return Reasons(self._state, self._stages, request.client, request)

    def _obstacle(self, request: Request) -> Reason | None:
        """Return why the agents could not answer the request even if they were empty."""
        client, barred = request.client, Counter[str]()

        def usable_totals() -> Iterator[tuple[Agent, Resources]]:
            for agent in filter(request.admits, self._state.agents.having(request.anchor)):
                if (code := self._barrier(client, agent)) is None:
                    yield agent, self._stages.cut.usable(client, agent, agent.total)
                else:
                    barred[code] += 1

        needs_one_site = None not in (request.same, request.distinct) and not request.same_value
        wanted = request.missing if request.is_gang or needs_one_site else 1
        obstacle = find_obstacle(request.slot, wanted, request.new_placement(), usable_totals())
        return obstacle and self._reasons(request).obstacle(request, obstacle, wanted, barred)

    def _barrier(self, client: Client, agent: Agent) -> str | None:
        """Return why the client cannot be offered the agent, whatever is free on it."""
        if not agent.active:
            return "agent_inactive"
        if not self._stages.eligible.capable(agent, client.mask):
            return "gpu_agent" if agent.gpu and not client.framework.subscription.gpus else "remote_agent"
        return None if self._stages.eligible.admits(client, agent) else "constraints"

    def _offer_verdict(self, client: Client, agent: Agent) -> str:
        verdict, cut = self._verdict(client, None, agent, lambda pool: meets(pool, client.minimum))
        if verdict != "available":
            return verdict
        if filtered(agent, cut, client.mask):
            return "refused"
        # A role at its limit is still offered the other resources, but no task fits in those.
        return "quota" if client.mask & self._state.quotas.at_limit.mask else verdict

    def _verdict(
        self, client: Client, request: Request | None, agent: Agent, enough: Callable[[Resources], bool]
    ) -> tuple[str, Resources]:
        """Return what stands in the way, found by widening the client's cut to the agent's total, and the cut."""

        def has_enough(pool: Resources) -> bool:
            return enough(self._stages.cut.usable(client, agent, pool))

        not_held = self._stages.cut.unheld(client, request, agent)
        cut = self._stages.cut.within_quota(client, agent, not_held, request=request)
        if enough(cut):
            return "available" if self._stages.eligible.allowed(agent, client.mask) else "recovering", cut
        if has_enough(not_held):
            return "quota", cut
        if has_enough(agent.free):
            return "set_aside", cut
        if has_enough(Resources.sum([agent.free, *(offer.taken for offer in agent.offers)])):
            return "held_in_offers", cut
        return "reserved" if enough(agent.free) or not has_enough(agent.total) else "in_use", cut


def _deciding(cause: Reason) -> Reason:
    return cause | {"deciding": True}


def _prospect(seconds: float, is_after_others: bool) -> str:
    if seconds == inf:
        return "nothing shows yet when it will start"
    if seconds < 1:
        return "should start at any moment"
    rounded = format_time(round(seconds, -1 if seconds > 120 else None))
    return f"should start in about {rounded}" + (", or later if others go first" if is_after_others else "")


def _labelled(client: Client, reasons: list[Reason]) -> list[Reason]:
    label = {"role": client.role.name} | name_and_id(client.framework)
    return [it | label for it in reasons]
