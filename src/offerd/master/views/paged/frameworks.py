"""Frameworks, the offers that they hold, their requests that wait, and why they get no offers."""

from collections.abc import Iterator
from functools import partial
from math import inf
from operator import attrgetter

from offerd.allocator import Client, Offer, Request
from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Dropped, Framework
from offerd.master.views.paging import best_matches, gather, keep, page
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.errors import NotFoundError
from offerd.model.legacy_json import Json, labels_json, quantities_json
from offerd.model.listings.query import FRAMEWORK_STATE_WORDS, Query
from offerd.model.listings.records import FrameworkRecord, as_json
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.steps import Pieces, Steps


def frameworks(master: Master, query: Query) -> Pieces:
    """List the live frameworks and then the completed ones, each newest first."""
    states = query.states(FRAMEWORK_STATE_WORDS)

    def passes(it: Framework) -> bool:
        return (
            state_of(it) in states
            and (not query.role or any(map(query.has_role, it.roles)))
            and (not query.search or query.finds(ids.text(it.id), it.info.name))
        )

    chosen = yield from keep([*master.completed_frameworks.values(), *master.frameworks.values()][::-1], passes)
    if query.match:
        (chosen,) = yield from best_matches([chosen], lambda it: query.rank(ids.text(it.id), it.info.name))
    dropped = master.completed_frameworks.dropped if "completed" in states else Dropped()
    yield from page("frameworks", len(chosen), map(partial(_row, master), query.cut(chosen)), **dropped._asdict())


def framework(master: Master, query: Query) -> Json:
    if not (found := master.framework(query.id)):
        raise NotFoundError(f"There is no framework {ids.text(query.id)!r}.")
    return _row(master, found) | {
        "capabilities": [Capability.Type.Name(it.type) for it in found.info.capabilities],
        "checkpoint": found.info.checkpoint,
        "failover_timeout": found.info.failover_timeout,
        "labels": labels_json(found.info.labels.SerializeToString()),
    }


def offers(master: Master, query: Query) -> Pieces:
    """List the outstanding offers, the oldest first."""
    holders = {it.account for it in _live(master, query)}

    def passes(offer: Offer) -> bool:
        return offer.framework in holders and query.agent in (b"", offer.agent.id) and query.has_role(offer.role)

    chosen = yield from keep(list(master.offers.values()), passes)
    rows = (_offer(master, offer) for offer in query.cut(chosen) if offer.open)
    yield from page("offers", len(chosen), rows)


def requests(master: Master, query: Query) -> Pieces:
    chosen = yield from waiting_requests(master, query)
    rows = (_wait(master, it) for it in query.cut(chosen) if _still_waits(it))
    yield from page("requests", len(chosen), rows)


def waiting_requests(master: Master, query: Query) -> Steps[list[Request | Client]]:
    """List the requests that wait, and then each role of the frameworks that do nothing but decline."""
    chosen: list[Request | Client] = []
    declining: list[Client] = []
    for account in (yield from gather(_live(master, query), partial(map, attrgetter("account")))):
        chosen += yield from keep(account.requests, lambda it: it.missing and query.has_role(it.client.role.name))
        if account.declines and account.active and not any(it.missing for it in account.requests):
            clients = list(account.clients.values())
            declining += yield from keep(clients, lambda it: _still_waits(it) and query.has_role(it.role.name))
    return [*chosen, *declining]


def _still_waits(subject: Request | Client) -> bool:
    if isinstance(subject, Request):
        return bool(subject.missing) and not subject.replaced
    account, role = subject.framework, subject.role.name
    takes_offers = account.clients.get(role) is subject and role not in account.suppressed_roles
    return takes_offers and not subject.allocations


def state_of(framework: Framework) -> str:
    return "completed" if framework.removed else framework.state.value


def sees_task_counts(master: Master, framework: Framework) -> bool:
    return not isinstance(master, RestrictedMaster) or master.sees_tasks_of(framework.info, b"")


def task_counts(master: Master, framework: Framework) -> Iterator[tuple[str, int]]:
    """Count the framework's tasks by state. Ended tasks are counted since this master was elected."""
    if sees_task_counts(master, framework):
        counts = framework.task_counts
        yield from ((name, counts[state]) for state, name in TASK_STATE_NAMES.items() if counts.get(state))


def _live(master: Master, query: Query) -> list[Framework]:
    return [it for it in master.frameworks.values() if query.framework in (b"", it.id)]


def _row(master: Master, framework: Framework) -> Json:
    info, account = framework.info, framework.account
    held = master.allocator.framework_view(account)
    row = FrameworkRecord(
        id=ids.text(framework.id),
        name=info.name,
        state=state_of(framework),
        user=info.user,
        principal=info.principal or None,
        hostname=info.hostname,
        webui_url=info.webui_url,
        roles=list(framework.roles),
        used=quantities_json(held.used),
        offered=quantities_json(held.offered),
        share=held.share,
        offers=len(account.offers),
        requests=sum(1 for request in account.requests if request.missing),
        tasks=dict(task_counts(master, framework)),
        registered=framework.registered_at or None,
        unregistered=framework.unregistered_at or None,
    )
    return as_json(row, suppressed_roles=sorted(account.suppressed_roles), expires=framework.expires_at)


def _offer(master: Master, offer: Offer) -> Json:
    return {
        "id": ids.text(offer.owner),
        "framework_id": ids.text(offer.framework.id),
        "framework_name": offer.framework.name,
        "agent_id": ids.text(offer.agent.id),
        "hostname": offer.agent.owner.hostname,
        "role": offer.role,
        "resources": quantities_json(offer.resources.quantities),
        "age": master.clock.monotonic() - offer.made,
        "request": offer.request_name,
    }


def _wait(master: Master, subject: Request | Client) -> Json:
    client = subject.client if isinstance(subject, Request) else subject
    account = client.framework
    row = {"framework_id": ids.text(account.id), "framework_name": account.name, "role": client.role.name}
    details = _request(subject) if isinstance(subject, Request) else {"declines": account.declines}
    return row | details | master.allocator.why_request(subject)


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
    return {"subjects": subjects}
