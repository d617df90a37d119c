"""The records that the jobs framework stores, as JSON arrays. A new field goes last, and has a default."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
import structlog

from offerd.client.jobs.placement import Agent
from offerd.client.jobs.template import Template
from offerd.model.errors import ConflictError, OfferdError
from offerd.model.listings.jobs import AttemptState, JobState
from offerd.model.services import Store

FORMAT_VERSION = 1

T = TypeVar("T")
Settings = TypeVar("Settings", bound=Template)

log = structlog.get_logger()


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Owner(msgspec.Struct, array_like=True, frozen=True):
    principal: str | None
    account: str  # The Unix user that tasks run as.

    @property
    def name(self) -> str:
        return self.principal or self.account


class Submitter(msgspec.Struct, array_like=True, frozen=True):
    """Each submitter has a framework of her own, so that the master applies her rights and gives her a fair share."""

    owner: Owner
    role: str
    capabilities: tuple[str, ...]


class StoredFramework(Record):
    submitter: Submitter
    id: str = ""  # Empty while the master has no such framework.


class Attempt(Record):
    """A task that has been launched, and whose end is not known for certain."""

    task_id: str
    framework: int
    work: str  # The ID of its job, or the name of its service.
    index: int
    agent: Agent
    launched: float
    number: int = 1
    failures: int = 0  # Of the earlier attempts of its index.
    losses: int = 0  # The same, for those that were lost or never ran.
    version: int = 0
    has_health_check: bool = False
    has_volume: bool = False
    started: float | None = None
    healthy_since: float | None = None
    endpoint: str | None = None  # The `host:port` of a service's instance.
    is_retired: bool = False  # The instance has left its service's endpoints, and is to be killed.
    is_killed: bool = False
    is_finished: bool = False  # The master has said so, and the agent's own update is still to come.
    is_lost: bool = False  # Its job has given it up, but its agent may yet return.

    def give_up(self) -> None:
        self.is_lost = self.is_killed = True


class Retry(Record):
    """A task that is to run again. The first three fields go to its next `Attempt`."""

    number: int = 1
    failures: int = 0
    losses: int = 0
    not_before: float = 0.0


class StoredJob(Record):
    id: int
    name: str
    framework: int
    shape: int  # Equal for jobs whose requests differ only in their counts.
    count: int
    max_running: int
    retries: int
    backoff: float
    submitted: float
    token: str = ""  # Chosen by the submitter, so that she can repeat a submission.
    after: tuple[int, ...] = ()
    unmet: tuple[int, ...] = ()  # Those of `after` that have yet to succeed.
    behind: int = 0  # An earlier run of the same definition, which must end first.
    definition: str = ""
    due: float | None = None
    state: JobState = JobState.WAITING
    reason: str = ""
    begun: int = 0  # How many of its tasks have had an attempt.
    succeeded: int = 0
    failed: int = 0
    started: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    gang_end: AttemptState | None = None  # Why the gang's other tasks are being killed.
    image_digest: str = ""
    same: str | None = None  # The value of the attribute `same`, once a task has ended for good.


class StoredDefinition(Record):
    framework: int
    settings: msgspec.Raw
    applied: float  # When its schedule last changed.
    next_due: float | None = None
    scheduled_runs: int = 0
    last_run: int = 0
    runs: list[int] = []  # The latest few, with those that were skipped or missed.
    new_runs: dict[str, int] = {}  # By name, the runs of the jobs in `after` that have begun since its own last.
    is_paused: bool = False  # Set by a call, or by a change of the setting `paused`. Then `next_due` is None.


class Version(Record):
    framework: int
    settings: msgspec.Raw
    image_digest: str = ""


class StoredService(Record):
    count: int
    changed: float
    target: int = 0  # The version that all instances are to run.
    newest: int = 0
    versions: dict[int, Version] = {}
    good: list[int] = []  # The versions that have been healthy on all instances, the latest last.
    failures: int = 0  # Of instances of `target`, since it was last healthy on all.
    reason: str = ""
    is_removed: bool = False


class Home(Record):
    """The agent that an instance is bound to, because its volume is there or its service runs on every agent."""

    agent_id: str
    hostname: str


class Table(Generic[T]):
    """One of the store's tables, with keys as text."""

    def __init__(self, store: Store, name: str, kind: type[T]) -> None:
        self._store, self._name, self._decode = store, name, msgspec.json.Decoder(kind).decode
        self.unreadable: list[str] = []  # The keys that `load` has left out.

    def load(self) -> Iterator[tuple[str, T]]:
        """A row that cannot be read is left out, so that it does not stop all other work."""
        rows = self._store.load(self._name)
        while rows:  # Each row is let go as it is decoded.
            key, value = rows.popitem()
            try:
                yield key.decode(), self._decode(value)
            except msgspec.DecodeError as error:
                self.unreadable.append(key.decode())
                log.error("cannot read a stored record", table=self._name, key=key.decode(), cause=str(error))

    def put(self, key: object, value: T) -> None:
        self._store.put(self._name, str(key).encode(), msgspec.json.encode(value))

    def delete(self, key: object) -> None:
        self._store.delete(self._name, str(key).encode())


def read_settings(kind: type[Settings], raw: bytes | msgspec.Raw) -> tuple[Settings, str]:
    """Decode stored settings, and say what is wrong with them, if anything.

    Another release may have stored what this one refuses. Such settings come back unchecked, only to be shown.
    """
    try:
        return msgspec.json.decode(raw, type=kind), ""
    except (msgspec.DecodeError, OfferdError) as error:
        problem = f"This release of offerd does not accept the stored settings: {str(error).rstrip('.')}."
    try:
        return msgspec.json.decode(raw, type=_unchecked(kind)), problem
    except msgspec.DecodeError:
        return _unchecked(kind)(), problem


@cache
def _unchecked(kind: type[Template]) -> Any:
    return type(kind.__name__, (kind,), {"__post_init__": lambda self: None}, forbid_unknown_fields=False)


def claim_format(store: Store) -> None:
    """Mark a new store with the format's version, and refuse one that a later offerd has written."""
    table = Table(store, "format", int)
    version = dict(table.load()).get("version", 0)
    if version > FORMAT_VERSION:
        raise ConflictError(
            f"The stored jobs have format {version}, and this offerd reads up to {FORMAT_VERSION}. Upgrade offerd."
        )
    if version < FORMAT_VERSION:
        table.put("version", FORMAT_VERSION)
