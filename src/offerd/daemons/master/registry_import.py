"""Converts a registry that another master has exported into tables that can be stored."""

from collections.abc import Callable

from offerd.master.registry.tables import Registry
from offerd.master.registry.transfer import import_registry
from offerd.store.group_commit import Tables
from offerd.wire.proto import registry_pb2 as stored


class _MemoryStore:
    """A `Store` that collects its writes in memory."""

    def __init__(self) -> None:
        self.tables: Tables = {}

    def load(self, table: str) -> dict[bytes, bytes]:
        return {}

    def put(self, table: str, key: bytes, value: bytes) -> None:
        self.tables.setdefault(table, {})[key] = value

    def put_lazily(self, table: str, key: bytes, make: Callable[[], bytes]) -> None:
        self.put(table, key, make())

    def delete(self, table: str, key: bytes) -> None:
        del self.tables[table][key]

    def when_durable(self, callback: Callable[[], object]) -> None:
        callback()


def tables_of(whole: stored.Registry) -> Tables:
    draft = _MemoryStore()
    import_registry(Registry(draft), whole)
    return draft.tables
