"""Frameworks, and the offers that they hold."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from offerd.allocator import Offer
from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Dropped, Framework
from offerd.master.views.paging import best_matches, keep, page
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.errors import NotFoundError
from offerd.model.legacy_json import Json, labels_json, quantities_json
from offerd.model.listings.query import FRAMEWORK_STATE_WORDS, Query
from offerd.model.listings.records import FrameworkRecord, as_json
from offerd.model.resources.algebra import Resources
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire import ids
from offerd.wire.steps import Pieces, Steps


def frameworks(master: Master, query: Query) -> Pieces:
    """List the live frameworks and then the completed ones, each newest first."""
    states = query.states(FRAMEWORK_STATE_WORDS)

    def passes(it: Framework) -> bool:
        return (
            state_of(it) in states
            and query.has_user(it.info.principal, it.info.user)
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
    chosen = yield from _offers(master, query)
    yield from page("offers", len(chosen), (_offer(master, offer) for offer in query.cut(chosen) if offer.open))


def offer_holders(master: Master, query: Query) -> Pieces:
    """Sum up the outstanding offers by framework. The holder of the oldest comes first."""
    held = defaultdict(list)
    for offer in (yield from _offers(master, query)):
        held[offer.framework].append(offer)
    yield from page("holders", len(held), map(partial(_holder, master), query.cut(list(held.values()))))


def _offers(master: Master, query: Query) -> Steps[list[Offer]]:
    holders = {it.account for it in live_frameworks(master, query)}

    def passes(it: Offer) -> bool:
        return (
            it.framework in holders
            and query.agent in (b"", it.agent.id)
            and query.has_role(it.role)
            and (not query.search or query.finds(it.framework.name, it.role, it.agent.owner.hostname))
        )

    return keep(list(master.offers.values()), passes)


def state_of(framework: Framework) -> str:
    return "completed" if framework.removed else framework.state.value


def sees_task_counts(master: Master, framework: Framework) -> bool:
    return not isinstance(master, RestrictedMaster) or master.sees_tasks_of(framework.info, b"")


def task_counts(master: Master, framework: Framework) -> Iterator[tuple[str, int]]:
    """Count the framework's tasks by state. Ended tasks are counted since this master was elected."""
    if sees_task_counts(master, framework):
        counts = framework.task_counts
        yield from ((name, counts[state]) for state, name in TASK_STATE_NAMES.items() if counts.get(state))


def live_frameworks(master: Master, query: Query) -> list[Framework]:
    """Those that the query's `framework` and `user` select."""
    chosen = (it for it in master.frameworks.values() if query.framework in (b"", it.id))
    return [it for it in chosen if not query.user or query.has_user(it.info.principal, it.info.user)]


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


def _holder(master: Master, held: list[Offer]) -> Json:
    oldest = held[0]
    return {
        "framework_id": ids.text(oldest.framework.id),
        "framework_name": oldest.framework.name,
        "roles": sorted({it.role for it in held}),
        "offers": len(held),
        "agents": len({it.agent for it in held}),
        "resources": quantities_json(Resources.sum(it.resources for it in held).quantities),
        "age": master.clock.monotonic() - oldest.made,
    }
