"""Why a framework, a role or a request gets no offer.

Each agent gets a *verdict* from the same stages that allocate, and `reasons.py` sums the verdicts up.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from offerd.allocator.constants import DECLINES_UNTIL_IDLE
from offerd.allocator.holds import Holds
from offerd.allocator.reports.reasons import Reason, Reasons, counted, name_and_id, reason
from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.filters import filtered
from offerd.allocator.state.records import Agent, Client, Framework, Request
from offerd.allocator.state.subscription import SMALL_MATCH_COST, meets
from offerd.model.errors import NotFoundError
from offerd.model.resources.algebra import Resources
from offerd.model.slots.placement import find_obstacle

MAX_JUDGED = 3000  # Verdicts on agents in one answer. Past that, counts are estimated from an even sample.
MAX_JUDGED_BRIEFLY = 200  # The same, for callers that ask about many requests.
MAX_SUBJECTS = 20  # Clients in one answer, and requests of each.


class Explainer:
    def __init__(self, state: State, stages: Stages, holds: Holds) -> None:
        self._state, self._stages, self._holds = state, stages, holds

    def about_framework(self, framework: Framework, request_name: str | None) -> list[Reason]:
        if request_name is not None:
            if (request := next((it for it in framework.requests if it.name == request_name), None)) is None:
                raise NotFoundError(f"Framework {framework.name!r} has no request named {request_name!r}")
            return _labelled(request.client, self._about_request(request, MAX_JUDGED))
        if not (roles := framework.subscription.roles):
            return [reason("no_roles", "The framework has not subscribed to any role.")]
        return self._about_clients([framework.clients[it] for it in roles if it in framework.clients])

    def about_request_briefly(self, request: Request) -> list[Reason]:
        return _labelled(request.client, self._about_request(request, MAX_JUDGED_BRIEFLY))

    def about_role(self, name: str) -> list[Reason]:
        role = self._state.roles.by_name.get(name)
        below = self._state.clients.members(role.mask if role else 0)
        if not (clients := [it for it in below if it.role.name in it.framework.subscription.roles]):
            return [reason("no_frameworks", f"No framework is subscribed to role '{name}' or below it.", role=name)]
        return self._about_clients(clients[::-1])

    def never(self, request: Request) -> Reason | None:
        """Return why even an empty cluster could not answer a request that is not open, quota included."""
        vectors, client = self._state.vectors, request.client
        self._stages.feasibility.prepare(request)
        if obstacle := self._obstacle(request):
            return obstacle
        need = request.need * request.at_once
        needs = f"The request needs {counted(request.at_once, 'slot')} of {request.slot.resources}"
        unreserved = vectors.beyond(need, client.role.top.reserved)
        for role in client.role.quota_path:
            if not vectors.fits(unreserved & role.limited, role.limit):
                return reason("limit", f"{needs}, which is more than the limit of role '{role.name}'.")
        if client.framework.subscription.revocable or self._state.quotas.could_allow(client.role, need):
            return None
        return reason("guarantee", f"{needs}, which is more than the guarantees of other roles leave.")

    def _about_clients(self, clients: list[Client]) -> list[Reason]:
        shown, reasons = clients[:MAX_SUBJECTS], []
        for client in shown:
            reasons += _labelled(client, self._about_client(client, MAX_JUDGED // len(shown)))
        if left := len(clients) - len(shown):
            reasons.append(reason("left_out", f"{left} more frameworks or roles are not explained.", count=left))
        return reasons

    def _about_client(self, client: Client, most: int) -> Iterator[Reason]:
        framework, clients, role = client.framework, self._state.clients, client.role.name
        if not framework.active:
            yield reason("inactive", "The framework is disconnected or deactivated, so it is offered nothing.")
            return
        if offers := len(client.offers):
            yield reason("has_offers", f"The framework has not answered {counted(offers, 'offer')}.", offers=offers)
        if client.mask & clients.goes_last:
            message = "The framework let a contested offer time out, so it goes last until it answers one."
            yield reason("goes_last", message)
        requests = list(islice(self._state.requests.open.by_client.get(client, ()), MAX_SUBJECTS))
        most //= len(requests) + 1
        for request in requests:
            yield from self._about_request(request, most)
        if not client.mask & clients.offerable:
            if not requests:
                message = f"The framework has suppressed offers for role '{role}', and requests nothing."
                yield reason("suppressed", message)
            return
        if client.mask & clients.idle:
            message = f"The framework has declined {DECLINES_UNTIL_IDLE} or more offers in a row, so it takes turns"
            message += " with other idle frameworks until it launches, requests or revives."
            yield reason("idle", message, declines=framework.declines)
        reasons, verdicts = Reasons(self._state, self._stages, client), defaultdict(list)
        most = most * SMALL_MATCH_COST // max(framework.subscription.match_costs.get(role, 0), SMALL_MATCH_COST)
        for agent in reasons.sample(self._state.agents.by_id.values(), most):
            verdicts[self._barrier(client, agent) or self._offer_verdict(client, agent)].append(agent)
        yield from reasons.sum_up(verdicts, None)

    def _about_request(self, request: Request, most: int) -> Iterator[Reason]:
        agents, most = self._state.agents.having(request.anchor), request.most_agents(most)
        can_see_all = request.match_cost <= SMALL_MATCH_COST or len(agents) <= most
        if not request.missing:
            slots = request.count
            found = [reason("answered", f"All {counted(slots, 'slot')} have been offered.", slots=slots)]
        elif can_see_all and (obstacle := self._obstacle(request)):
            found = [obstacle]
        else:
            reasons, verdicts = Reasons(self._state, self._stages, request.client), defaultdict(list)
            for agent in reasons.sample(agents, most):
                is_candidate = request.admits(agent) and not self._barrier(request.client, agent)
                if is_candidate and self._stages.feasibility.capacity(request, agent):
                    verdict, _ = self._verdict(request.client, request, agent, lambda it: request.slot.count(it) > 0)
                    verdicts[verdict].append(agent)
            found = [*reasons.progress(request), *reasons.sum_up(verdicts, request)]
        return (it | {"request": request.name or ""} for it in found)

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
        return obstacle and Reasons(self._state, self._stages, client).obstacle(request, obstacle, wanted, barred)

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


def _labelled(client: Client, reasons: Iterator[Reason]) -> list[Reason]:
    label = {"role": client.role.name} | name_and_id(client.framework)
    return [it | label for it in reasons]
