"""The tree of roles, depth first: a parent comes right before its children."""

from functools import partial

from offerd.master.state.master import Master
from offerd.master.views.paged.paging import keep, page
from offerd.model.legacy_json import Json, quantities_json
from offerd.model.listings.query import Query
from offerd.model.listings.records import RoleRecord, as_json
from offerd.wire.steps import Pieces


def roles(master: Master, query: Query) -> Pieces:
    names = yield from keep(master.allocator.role_names(), lambda name: query.has_role(name) and query.finds(name))
    names.sort(key=lambda name: name.replace("/", " "))  # No name has a space, and all that one has sorts after it.
    cluster = quantities_json(master.allocator.totals().total)
    yield from page("roles", len(names), map(partial(_row, master), query.cut(names)), cluster=cluster)


def _row(master: Master, name: str) -> Json:
    role = master.allocator.role_view(name)
    row = RoleRecord(
        name=name,
        weight=role.weight,
        guarantee=quantities_json(role.quota.guarantees),
        limit=quantities_json(role.quota.limits),
        consumed=quantities_json(role.consumed),
        used=quantities_json(role.granted.used),
        offered=quantities_json(role.granted.offered),
        reserved=quantities_json(role.reserved),
        share=role.granted.share,
        frameworks=len(role.frameworks),
    )
    return as_json(row, depth=name.count("/"), weighted_share=role.share)
