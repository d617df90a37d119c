"""The answers of /offerd/usage and usage.csv: resource-hours between two times, by role, user, framework and day."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, TypeAlias

import msgspec

from offerd.master.registry.usage_history import DAY, RETENTION_SECONDS, Charge, Span, UsageAccount, decode_charges
from offerd.master.state.master import Master
from offerd.master.views.paging import gather, page
from offerd.master.views.restricted import RestrictedMaster
from offerd.model.errors import InvalidError
from offerd.model.listings.query import Query
from offerd.model.listings.records import USAGE_GROUPS, UsageRecord
from offerd.model.usage_table import UsageTable
from offerd.wire.steps import Pieces, Steps

_Spanned: TypeAlias = tuple[Span, bytes | list[Charge]]  # Stored charges are decoded one span at a time.
_Totals: TypeAlias = defaultdict[str, float]  # Resource-seconds, by the resource's name.


class _Question(NamedTuple):
    since: float
    until: float
    by: Sequence[str]
    user: str | None
    query: Query  # Its search is for a part of a role or a user.


def usage(master: Master, fields: Mapping[str, str]) -> Pieces:
    def answer(question: _Question) -> Pieces:
        rows = yield from _rows(master, question)
        yield from page("usage", len(rows), rows)

    return answer(_question(master, fields))


def usage_csv(master: Master, fields: Mapping[str, str]) -> Pieces:
    def answer(question: _Question) -> Pieces:
        rows = yield from _rows(master, question)
        yield from map(str.encode, UsageTable(rows, question.by).csv_lines())

    return answer(_question(master, fields))


def _question(master: Master, fields: Mapping[str, str]) -> _Question:
    """`since` and `until` are seconds since the epoch or, if they are negative, seconds before now."""
    now = master.clock.time()
    since, until = _time(fields, "since", now, 0.0), _time(fields, "until", now, math.inf)
    if since >= until:
        raise InvalidError("'since' must be earlier than 'until'")
    by = list(dict.fromkeys(filter(None, fields.get("by", "").split(","))))
    if unknown := [it for it in by if it not in USAGE_GROUPS]:
        raise InvalidError(f"Usage cannot be grouped by {unknown[0]!r}. Choose from: {', '.join(USAGE_GROUPS)}")
    return _Question(max(since, now - RETENTION_SECONDS), until, by, fields.get("user") or None, Query.of(fields))


def _time(fields: Mapping[str, str], name: str, now: float, default: float) -> float:
    if not (text := fields.get(name)):
        return default
    try:
        seconds = msgspec.convert(text, float, strict=False)
    except msgspec.ValidationError:
        seconds = math.nan
    if not math.isfinite(seconds):
        raise InvalidError(f"'{name}' must be seconds since the epoch, or negative seconds from now, and not {text!r}")
    return now + seconds if seconds < 0 else seconds


def _rows(master: Master, question: _Question) -> Steps[list[UsageRecord]]:
    since, until, by, only_user, query = question
    spans: list[_Spanned] = [*master.usage.history.spans.items(), *master.usage.unread()]
    by_day = yield from _add_up(spans, since, until, "day" in by)
    groups: defaultdict[tuple[str, ...], _Totals] = defaultdict(lambda: defaultdict(float))
    for day, accounts in by_day.items():
        date = datetime.fromtimestamp(day * DAY, UTC).date().isoformat()
        for who, amounts in accounts.items():
            user = who.principal or who.user
            is_seen = not isinstance(master, RestrictedMaster) or master.sees_account(who)
            if is_seen and only_user in (None, user) and query.finds(who.role, user):
                names = {"role": who.role, "user": user, "framework": who.framework, "day": date}
                group = groups[tuple(names[it] for it in by)]
                for name, seconds in amounts.items():
                    group[name] += seconds
        yield None
    return (yield from gather(sorted(groups), lambda batch: [_row(by, names, groups[names]) for names in batch]))


def _add_up(
    spans: Iterable[_Spanned], since: float, until: float, is_by_day: bool
) -> Steps[Mapping[float, Mapping[UsageAccount, _Totals]]]:
    """The totals of each account by the number of the day, which is 0 unless `is_by_day`."""
    by_day: defaultdict[float, defaultdict[UsageAccount, _Totals]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(float))
    )
    for (start, end), charges in spans:
        if (share := (min(end, until) - max(start, since)) / (end - start)) > 0:
            accounts = by_day[start // DAY if is_by_day else 0]
            for who, amounts in decode_charges(charges) if isinstance(charges, bytes) else charges:
                totals = accounts[who]
                for name, seconds in amounts.items():
                    totals[name] += seconds * share
            yield None
    return by_day


def _row(by: Sequence[str], names: Sequence[str], totals: _Totals) -> UsageRecord:
    hours = {name: seconds / 3600 for name, seconds in totals.items()}
    return UsageRecord(hours=hours, **dict(zip(by, names, strict=True)))
