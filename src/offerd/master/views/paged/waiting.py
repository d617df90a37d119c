"""The requests that wait, the frameworks that only decline, and why they get no offers."""

from functools import partial
from math import inf
from operator import attrgetter

from offerd.allocator import Client, Request
from offerd.master.state.master import Master
from offerd.master.views.paged.frameworks import live_frameworks
from offerd.master.views.paging import gather, keep, page
from offerd.model.errors import NotFoundError
from offerd.model.legacy_json import Json, quantities_json
from offerd.model.listings.query import Query
from offerd.wire import ids
from offerd.wire.steps import Pieces, Steps

_LACK_OF_AGENTS = ("no_agents", "no_match", "too_large", "too_many")


def requests(master: Master, query: Query) -> Pieces:
    chosen = yield from waiting_requests(master, query)
    rows = (_row(master, it) for it in query.cut(chosen) if still_waits(it))
    yield from page("requests", len(chosen), rows)


def waiting_requests(master: Master, query: Query) -> Steps[list[Request | Client]]:
    """List the requests, the longest waiting first, and then each role of the frameworks that only decline."""

    def matches(client: Client, request_name: str | None = None) -> bool:
        account, role = client.framework, client.role.name
        texts = ids.text(account.id), account.name, role, request_name or ""
        is_found = query.finds(*texts) if query.search else not query.named
        return (is_found or request_name in query.named) and query.has_role(role)

    chosen: list[Request] = []
    declining: list[Client] = []
    for account in (yield from gather(live_frameworks(master, query), partial(map, attrgetter("account")))):
        chosen += yield from keep(account.requests, lambda it: it.missing and matches(it.client, it.name))
        if account.declines and account.active and not any(it.missing for it in account.requests):
            declining += yield from keep(list(account.clients.values()), lambda it: still_waits(it) and matches(it))
    return [*sorted(chosen, key=attrgetter("since")), *declining]


def still_waits(subject: Request | Client) -> bool:
    if isinstance(subject, Request):
        return bool(subject.missing) and not subject.replaced
    account, role = subject.framework, subject.role.name
    takes_offers = account.clients.get(role) is subject and role not in account.suppressed_roles
    return takes_offers and not subject.allocations


def requester(client: Client) -> Json:
    account = client.framework
    return {"framework_id": ids.text(account.id), "framework_name": account.name, "role": client.role.name}


def _row(master: Master, subject: Request | Client) -> Json:
    if isinstance(subject, Request):
        row = requester(subject.client) | _request(subject)
    else:
        row = requester(subject) | {"declines": subject.framework.declines}
    return row | _allowing_for_recovery(master, master.allocator.why_request(subject))


def _allowing_for_recovery(master: Master, explanation: Json) -> Json:
    """The allocator knows only the agents that have reported to this master, so it would advise adding some."""
    if not (absent := len(master.agents.recovered)):
        return explanation
    note = f"The master has just started, and has yet to hear from {absent:,} of its agents."
    reasons = [
        it | {"code": "recovering", "message": f"{note} {it['message']}", "remedy": "Wait for them.", "outlook": ""}
        if it["code"] in _LACK_OF_AGENTS
        else it
        for it in explanation["reasons"]
    ]
    return explanation | {"reasons": reasons}


def _request(request: Request) -> Json:
    return {
        "name": request.name,
        "count": request.count,
        "missing": request.missing,
        "together": request.is_gang,
        "resources": quantities_json(request.slot.resources.quantities),
        "constraints": [constraint.text for constraint in request.constraints],
        "time_limit": request.time_limit if request.time_limit < inf else None,
        "priority": request.priority,
        "preemptible": request.preemptible,
    }


def why(master: Master, name: str, request: str | None = None) -> Json:
    """Explain why frameworks of this ID or name, or a role, get no offers. `request` narrows that to one request."""
    by_id = master.frameworks.get(ids.encode(name))
    frameworks = [by_id] if by_id else [it for it in master.frameworks.values() if it.info.name == name]
    subjects = [
        {"kind": "framework", "id": framework.info.id.value, "name": framework.info.name}
        | master.allocator.why_framework(framework.account, request)
        for framework in frameworks
    ]
    if not by_id and name in master.allocator.role_names():
        subjects.append({"kind": "role", "name": name} | master.allocator.why_role(name))
    if not subjects:
        raise NotFoundError(f"No framework or role is called {name!r}. A role is known once it is used or configured.")
    return {"subjects": [_allowing_for_recovery(master, it) for it in subjects]}
