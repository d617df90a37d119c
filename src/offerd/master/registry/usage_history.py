"""The stored usage: what each account held in each span of time. Spans are merged as they age, so they stay few.

A span never crosses midnight in UTC. Spans may overlap, since a new master charges for the time without a master. A
reader takes the usage to be even within a span.
"""

import heapq
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import msgspec

from offerd.model.services import Store
from offerd.wire.steps import Job

DAY = 86400
RETENTION_SECONDS = 400 * DAY
# From this age on, the spans within each period of this many seconds are merged. The oldest is first.
RESOLUTIONS = ((8 * DAY, DAY), (3 * 3600, 3600), (1800, 60), (180, 10), (5, 1))
MAX_NAMES = 200  # In a span with more accounts, the smallest keep their role and user, and lose their framework's name.
MAX_NAME_LENGTH = 100
OTHERS = "(others)"

_TABLE, _CHARGED_UNTIL = "usage", b"charged_until"
_SPAN, _TIME = struct.Struct(">dd"), struct.Struct(">d")


class UsageAccount(NamedTuple):
    role: str
    principal: str
    user: str  # The framework's Unix account.
    framework: str  # Its name.


Span: TypeAlias = tuple[float, float]
Charge: TypeAlias = tuple[UsageAccount, dict[str, float]]  # Resource-seconds, by the resource's name.

decode_charges = msgspec.msgpack.Decoder(list[Charge]).decode


class UsageHistory:
    def __init__(self, store: Store) -> None:
        self._store, rows = store, store.load(_TABLE)
        until = rows.pop(_CHARGED_UNTIL, None)
        self.charged_until: float | None = _TIME.unpack(until)[0] if until else None
        self.spans: dict[Span, bytes] = {_SPAN.unpack(key): charges for key, charges in rows.items()}

    def add(self, span: Span, charges: list[Charge]) -> None:
        start, end = span
        for part in _by_day(start, end):
            share = (part[1] - part[0]) / (end - start)
            scaled = charges if part == span else [(who, _times(amounts, share)) for who, amounts in charges]
            self._put(part, scaled)

    def set_charged_until(self, time: float) -> None:
        self.charged_until = time
        self._store.put(_TABLE, _CHARGED_UNTIL, _TIME.pack(time))

    def compact(self, now: float) -> Job:
        """Merge the spans that have aged, and drop those that are past the retention."""
        groups: defaultdict[object, list[Span]] = defaultdict(list)
        for span in list(self.spans):
            if span[1] < now - RETENTION_SECONDS:
                self._take(span)
            else:
                groups[_period_of(span, now)].append(span)
        for group in groups.values():
            if len(group) > 1:
                charges = [charge for span in group for charge in self._take(span)]
                self._put((min(start for start, _ in group), max(end for _, end in group)), charges)
                yield None

    def _take(self, span: Span) -> list[Charge]:
        if (encoded := self.spans.pop(span, None)) is None:
            return []
        self._store.delete(_TABLE, _SPAN.pack(*span))
        return decode_charges(encoded)

    def _put(self, span: Span, charges: list[Charge]) -> None:
        totals = _summed([*self._take(span), *charges])
        if len(totals) > MAX_NAMES:
            named = set(heapq.nlargest(MAX_NAMES, totals, key=lambda who: totals[who].get("cpus", 0.0)))
            totals = _summed(
                (who if who in named else who._replace(framework=OTHERS), it) for who, it in totals.items()
            )
        self.spans[span] = encoded = msgspec.msgpack.encode(list(totals.items()))
        self._store.put(_TABLE, _SPAN.pack(*span), encoded)


def _by_day(start: float, end: float) -> Iterator[Span]:
    while start < end:
        midnight = (start // DAY + 1) * DAY
        yield start, min(end, midnight)
        start = midnight


def _period_of(span: Span, now: float) -> object:
    """What the spans that are merged with this one have in common. A long one is kept apart from short ones."""
    start, end = span
    for age, seconds in RESOLUTIONS:
        period = (start + end) / 2 // seconds
        if (period + 1) * seconds <= now - age:
            return seconds, period, round((end - start) / seconds)
    return span


def _times(amounts: dict[str, float], factor: float) -> dict[str, float]:
    return {name: amount * factor for name, amount in amounts.items()}


def _summed(charges: Iterable[Charge]) -> dict[UsageAccount, dict[str, float]]:
    totals: dict[UsageAccount, dict[str, float]] = {}
    for who, amounts in charges:
        total = totals.setdefault(who, {})
        for name, amount in amounts.items():
            total[name] = total.get(name, 0.0) + amount
    return totals
