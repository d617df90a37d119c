"""The IDs of removed frameworks, which must neither subscribe again nor come back with an agent.

A master numbers the IDs that it gives out, so those are stored as runs of numbers. Two runs are separated only by a
framework that is not removed, so any number of short-lived frameworks takes almost no room. Any other ID, chosen by a
scheduler or given by an earlier master, has a record of its own.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b
from operator import attrgetter

from offerd.master.registry.tables import Table
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.registry_pb2 import RemovedFramework

MAX_RECORDS = 10_000  # The bound for each kind of record: runs, frameworks that left tasks or executors, and others.
RECORDS_BETWEEN_PRUNINGS = 1000

_NUMBERED = re.compile(r"(.*)-([0-9]{4}|[1-9][0-9]{4,17})")
_start = attrgetter("start")


def numbered_id(master_id: str, number: int) -> bytes:
    return ids.encode(f"{master_id}-{number:04}")


def is_numbered(framework_id: bytes) -> bool:
    """Whether the ID has the form of those that masters give out."""
    return _split(framework_id)[1] >= 0


class RemovedFrameworks:
    """A set of IDs. A change shows here at once, but no peer may hear of it before `Store.when_durable`."""

    def __init__(self, table: Table[RemovedFramework], master_id: str) -> None:
        self._table, self._master_id = table, master_id
        self._runs: dict[str, list[range]] = {}  # In order, by the ID of the master that gave them out.
        self._numbers_given, self._prune_at = 0, MAX_RECORDS + RECORDS_BETWEEN_PRUNINGS
        for key, record in table.items():
            if record.run_length:
                master_id, first = _split(key)
                self._runs.setdefault(master_id, []).append(range(first, first + record.run_length))
        for runs in self._runs.values():
            runs.sort(key=_start)

    def __contains__(self, framework_id: bytes) -> bool:
        master_id, number = _split(framework_id)
        runs = self._runs.get(master_id, ())
        place = bisect_right(runs, number, key=_start)
        return (place > 0 and number in runs[place - 1]) or framework_id in self._table

    def next_id(self) -> bytes:
        self._numbers_given += 1
        return numbered_id(self._master_id, self._numbers_given - 1)

    def add(self, framework_id: bytes, tenant: str, had_work: bool, now: pb.TimeInfo) -> None:
        master_id, number = _split(framework_id)
        if master_id == self._master_id and number < self._numbers_given:
            self._add_to_runs(number, now)
        else:
            digest = blake2b(tenant.encode(), digest_size=8).digest()
            self._table.put(framework_id, RemovedFramework(timestamp=now, tenant=digest, had_work=had_work))

    def prune(self) -> Iterator[None]:
        """Forget the records beyond `MAX_RECORDS` of each kind. The tenant with the most records loses its oldest."""
        if len(self._table) < self._prune_at:
            return
        self._prune_at = len(self._table) + RECORDS_BETWEEN_PRUNINGS
        kinds: dict[tuple[bool, bool], list[tuple[int, bytes, bytes]]] = {}
        stored = dict(self._table.encoded)
        for key, value in stored.items():
            record = RemovedFramework.FromString(value)
            dated = record.timestamp.nanoseconds, record.tenant, key
            kinds.setdefault((bool(record.run_length), record.had_work), []).append(dated)
            yield
        for records in kinds.values():
            for key in _beyond_the_bound(records):
                if self._table.encoded.get(key) == stored[key]:
                    self._forget(key)
                yield
        self._prune_at = max(len(self._table), MAX_RECORDS) + RECORDS_BETWEEN_PRUNINGS

    def _add_to_runs(self, number: int, now: pb.TimeInfo) -> None:
        runs = self._runs.setdefault(self._master_id, [])
        low = high = bisect_right(runs, number, key=_start)
        start, stop = number, number + 1
        if low > 0 and runs[low - 1].stop == start:
            low, start = low - 1, runs[low - 1].start
        if high < len(runs) and runs[high].start == stop:
            self._table.discard(numbered_id(self._master_id, stop))
            high, stop = high + 1, runs[high].stop
        runs[low:high] = [range(start, stop)]
        self._table.put(numbered_id(self._master_id, start), RemovedFramework(timestamp=now, run_length=stop - start))

    def _forget(self, key: bytes) -> None:
        if self._table[key].run_length:
            master_id, first = _split(key)
            runs = self._runs[master_id]
            del runs[bisect_right(runs, first, key=_start) - 1]
        self._table.discard(key)


def _split(framework_id: bytes) -> tuple[str, int]:
    """Split an ID that a master gave out into that master's ID and a number. Any other ID gives ("", -1)."""
    match = _NUMBERED.fullmatch(ids.text(framework_id))
    return (match[1], int(match[2])) if match else ("", -1)


def _beyond_the_bound(records: list[tuple[int, bytes, bytes]]) -> list[bytes]:
    """The keys to forget. Every tenant's newest record is kept before any tenant's second newest, and so on."""
    seen = Counter[bytes]()
    ranked: list[tuple[int, int, bytes]] = []
    for _, tenant, key in sorted(records, reverse=True):
        seen[tenant] += 1
        ranked.append((seen[tenant], len(ranked), key))
    return [key for _, _, key in sorted(ranked)[MAX_RECORDS:]]
