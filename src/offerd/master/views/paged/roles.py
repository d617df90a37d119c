"""Roles, with what each has against its quota."""

from collections.abc import Mapping
from functools import partial

from offerd.master.state.master import Master
from offerd.master.views.paged.frameworks import live_frameworks
from offerd.master.views.paging import keep, page
from offerd.model.errors import InvalidError
from offerd.model.legacy_json import Json, quantities_json
from offerd.model.listings.query import Query, depth_first
from offerd.model.listings.records import RoleRecord, as_json
from offerd.model.parsers import NANOSECONDS
from offerd.model.roles import lineage
from offerd.wire.proto.quota_pb2 import QuotaConfig
from offerd.wire.steps import Pieces


def roles(master: Master, query: Query) -> Pieces:
    """List the tree of roles depth first, or the roles that use the most first."""
    if query.sort not in ("", "name", "use"):
        raise InvalidError(f"Cannot sort by {query.sort!r}. Choose from: name, use")
    names = yield from keep(master.allocator.role_names(), lambda name: query.has_role(name) and query.finds(name))
    if query.user:
        own = {name for it in live_frameworks(master, query) for role in it.roles for name in lineage(role)}
        names = [name for name in names if name in own]
    names.sort(key=depth_first)
    cluster = master.allocator.totals().total
    if query.sort == "use":
        shares = {}
        for name in names:
            used = master.allocator.role_view(name).granted.used
            shares[name] = max((used.get(it, 0) / total for it, total in cluster.items()), default=0)
            yield None
        names.sort(key=shares.__getitem__, reverse=True)
    rows = map(partial(_row, master, master.registry.quotas), query.cut(names))
    yield from page("roles", len(names), rows, cluster=quantities_json(cluster))


def _row(master: Master, configs: Mapping[bytes, QuotaConfig], name: str) -> Json:
    role, config = master.allocator.role_view(name), configs.get(name.encode())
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
        max_run_time=config.max_run_time.nanoseconds / NANOSECONDS or None if config else None,
        held_by=role.held_by,
    )
    return as_json(row, depth=name.count("/"), weighted_share=role.share)
