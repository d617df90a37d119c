"""What stands between a framework, a role or a request and an offer.

Each agent is judged by the predicates that allocate, and the verdicts are then summed up.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING

from offerd.allocator.changes.activity import DECLINES_UNTIL_IDLE
from offerd.allocator.reports.reasons import Reason, Reasons, counted, naming, reason
from offerd.allocator.requests.reading import Request
from offerd.allocator.state.filters import refusers
from offerd.allocator.state.records import Agent, Client, Framework
from offerd.allocator.state.subscription import SMALL_EFFORT, meets
from offerd.model.errors import NotFoundError
from offerd.model.resources.algebra import Resources

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts

MAX_JUDGED = 3000  # Verdicts on agents in one answer. Past that, counts are of an even sample.
MAX_GLANCED = 200
MAX_SUBJECTS = 20  # Clients, and requests of each.


def about_framework(parts: "Parts", framework: Framework, request_name: str | None) -> list[Reason]:
    if request_name is not None:
        if (request := next((it for it in framework.requests if it.name == request_name), None)) is None:
            raise NotFoundError(f"Framework {framework.name!r} has no request named {request_name!r}")
        return _labelled(request.client, _about_request(parts, request, MAX_JUDGED))
    if not framework.subscription.roles:
        return [reason("no_roles", "The framework has not subscribed to any role.")]
    return _about_clients(
        parts, [framework.clients[it] for it in framework.subscription.roles if it in framework.clients]
    )


def glance_at_request(parts: "Parts", request: Request) -> list[Reason]:
    return _labelled(request.client, _about_request(parts, request, MAX_GLANCED))


def about_role(parts: "Parts", name: str) -> list[Reason]:
    role = parts.roles.by_name.get(name)
    clients = [
        it for it in parts.demand.members(role.mask if role else 0) if it.role.name in it.framework.subscription.roles
    ]
    if not clients:
        return [reason("no_frameworks", f"No framework is subscribed to role '{name}' or below it.", role=name)]
    return _about_clients(parts, clients[::-1])


def never(parts: "Parts", request: Request) -> Reason | None:
    """Why it could not be answered even on an empty cluster."""
    client = request.client
    request.need = parts.lanes.known(request.slot.quantities)
    request.anchor = parts.survey.best_anchor(request)
    if obstacle := Reasons(parts, client).obstacle(request, lambda agent: _barrier(parts, client, agent)):
        return obstacle
    need, wanted = request.need * request.at_once, f"{counted(request.at_once, 'slot')} of {request.slot.resources}"
    firm = parts.lanes.beyond(need, client.role.path[-2].reserved)
    for role in client.role.ruled:
        if not parts.lanes.fits(firm & role.limited, role.limit):
            return reason("limit", f"It needs {wanted}, which is more than the limit of role '{role.name}'.")
    if client.framework.subscription.revocable or parts.quotas.could_allow(client, need - client.held):
        return None
    return reason("guarantee", f"It needs {wanted}, which is more than the guarantees of other roles leave.")


def _about_clients(parts: "Parts", clients: list[Client]) -> list[Reason]:
    shown, reasons = clients[:MAX_SUBJECTS], []
    for client in shown:
        reasons += _labelled(client, _about_client(parts, client, MAX_JUDGED // len(shown)))
    if left_out := len(clients) - len(shown):
        reasons.append(reason("left_out", f"{left_out} more frameworks or roles are not explained.", count=left_out))
    return reasons


def _labelled(client: Client, reasons: Iterator[Reason]) -> list[Reason]:
    label = {"role": client.role.name} | naming(client.framework)
    return [it | label for it in reasons]


def _about_client(parts: "Parts", client: Client, most: int) -> Iterator[Reason]:
    framework, demand, reasons = client.framework, parts.demand, Reasons(parts, client)
    if not framework.active:
        yield reason("inactive", "The framework is disconnected or deactivated, so it is offered nothing.")
        return
    if offers := len(client.offers):
        yield reason("has_offers", f"It holds {counted(offers, 'offer')} that it has not answered.", offers=offers)
    if client.mask & demand.last:
        yield reason("goes_last", "An offer that it did not answer was contested. It goes last until it answers one.")
    requests = list(islice(parts.board.open.by_client.get(client, ()), MAX_SUBJECTS))
    most //= len(requests) + 1
    for request in requests:
        yield from _about_request(parts, request, most)
    if not client.mask & demand.offerable:
        if not requests:
            yield reason("suppressed", f"It has suppressed offers for role '{client.role.name}', and requests nothing.")
        return
    if client.mask & demand.idle:
        message = f"It has declined {DECLINES_UNTIL_IDLE} or more offers in a row, so it takes turns with other idle"
        yield reason(
            "idle", f"{message} frameworks until it launches, requests or revives.", declines=framework.declines
        )
    verdicts = defaultdict(list)
    most = most * SMALL_EFFORT // max(framework.subscription.efforts.get(client.role.name, 0), SMALL_EFFORT)
    for agent in reasons.sample(parts.survey.agents.values(), most):
        verdicts[_barrier(parts, client, agent) or _offer_verdict(parts, client, agent)].append(agent)
    yield from reasons.sum_up(verdicts, None)


def _about_request(parts: "Parts", request: Request, most: int) -> Iterator[Reason]:
    reasons, most = Reasons(parts, request.client), request.most_agents(most)
    can_see_all = request.effort <= SMALL_EFFORT or len(parts.survey.having(request.anchor)) <= most
    if not request.missing:
        found = [reason("answered", f"All {counted(request.count, 'slot')} have been offered.", slots=request.count)]
    elif can_see_all and (obstacle := reasons.obstacle(request, lambda agent: _barrier(parts, request.client, agent))):
        found = [obstacle]
    else:
        verdicts = defaultdict(list)
        for agent in reasons.sample(parts.survey.having(request.anchor), most):
            if request.admits(agent) and not _barrier(parts, request.client, agent):
                verdicts[_slot_verdict(parts, request, agent)].append(agent)
        verdicts.pop("too_large", None)
        found = [*reasons.progress(request), *reasons.sum_up(verdicts, request)]
    return (it | {"request": request.name or ""} for it in found)


def _barrier(parts: "Parts", client: Client, agent: Agent) -> str | None:
    """Why the client cannot be offered the agent, whatever is free on it."""
    if not agent.active:
        return "agent_inactive"
    if not parts.demand.capable(agent, client.mask):
        return "gpu_agent" if agent.gpu and not client.framework.subscription.gpus else "remote_agent"
    return None if parts.cutter.admits(client, agent) else "constraints"


def _offer_verdict(parts: "Parts", client: Client, agent: Agent) -> str:
    verdict, cut = _verdict(parts, client, None, agent, lambda pool: meets(pool, client.minimum))
    if verdict == "available" and client.mask & parts.quotas.capped.mask:
        verdict = verdict if refusers(agent, cut, client.mask) else "quota"  # It is offered only what no task fits in.
    return "refused" if verdict == "available" and refusers(agent, cut, client.mask) else verdict


def _slot_verdict(parts: "Parts", request: Request, agent: Agent) -> str:
    if not parts.survey.capacity(request, agent):
        return "too_large"
    return _verdict(parts, request.client, request, agent, lambda pool: request.slot.count(pool) > 0)[0]


def _verdict(
    parts: "Parts", client: Client, request: Request | None, agent: Agent, enough: Callable[[Resources], bool]
) -> tuple[str, Resources]:
    """The first step from the agent's total to the client's cut that leaves too little."""
    cutter = parts.cutter
    own_plan = agent.plan is not None and agent.plan.request is request
    visible = agent.free if own_plan else parts.planner.visible(agent)
    cut = cutter.cut(client, agent, visible)
    if enough(cut):
        return "available" if cutter.allowed(agent, client.mask) else "recovering", cut
    if enough(cutter.usable(client, agent, visible)):
        return "quota", cut
    if enough(cutter.usable(client, agent, agent.free)):
        return "set_aside", cut
    if enough(cutter.usable(client, agent, Resources.sum([agent.free, *(offer.taken for offer in agent.offers)]))):
        return "held_in_offers", cut
    return "reserved" if enough(agent.free) or not enough(cutter.usable(client, agent, agent.total)) else "in_use", cut
