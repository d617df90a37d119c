"""What users give the jobs framework: a task's `Template`, with the settings of a job or of a service."""

import re
from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from offerd.client.jobs.command import Command
from offerd.client.jobs.request import megabytes_of, seconds_of
from offerd.client.jobs.template import Template
from offerd.model.errors import InvalidError
from offerd.model.roles import DEFAULT_ROLE
from offerd.model.uploads import is_digest

if TYPE_CHECKING:  # Time zones and cron take milliseconds to import, and `offerd submit` needs neither.
    from offerd.client.jobs.timetable import Timetable

MAX_RETRIES = 1000
MAX_DEPENDENCIES = 1000
MAX_INSTANCES = 10_000
MAX_HOSTS = 100
MAX_IN_MANIFEST = 1000
LAST_START_YEAR = 3000  # Python's dates end with 9999, and several runs after the start are shown.

_NAME = re.compile(r"(?![0-9]+$)[A-Za-z0-9][A-Za-z0-9_-]{0,99}")  # A number would be taken for a job's ID.
_HOST = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?")
_SANDBOX_PATH = re.compile(r"\w[\w.-]{0,254}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidError(
            f"{name!r} cannot name a job or a service. Use up to 100 letters, digits, '-' and '_', "
            "with a letter or a digit first, and not only digits."
        )
    return name


class StoredTemplate(Template, frozen=True, kw_only=True):
    """Settings whose tasks the jobs framework launches. That must never take a user's path for one on its machine."""

    def to_command(self) -> Command:
        if paths := [it for it in (self.upload, self.requirements) if it and not is_digest(it)]:
            raise InvalidError(f"{paths[0][:200]!r} has not been uploaded. Send it first, and give its digest.")
        return super().to_command()


class BatchJob(StoredTemplate, frozen=True, kw_only=True):
    """`count` tasks that run to their end."""

    retries: int = 0  # How often a task that fails is tried again. A gang is tried again whole.
    backoff: float | str = 1  # The wait before a task's first retry. It doubles with each further one.
    max_running: int | None = None
    after: list[str] = msgspec.field(default_factory=list)  # The IDs or names of the jobs that must succeed first.

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_range("retries", self.retries, 0, MAX_RETRIES)
        seconds_of("backoff", self.backoff)
        if len(self.after) > MAX_DEPENDENCIES:
            raise InvalidError(f"`after` names {len(self.after):,} jobs, over the limit of {MAX_DEPENDENCIES:,}.")
        if self.max_running is not None:
            _require_range("max_running", self.max_running, 1)
            if self.gang and self.max_running < self.count:
                raise InvalidError("A gang's tasks all run at once, so `max_running` cannot be below `count`.")


class JobDefinition(BatchJob, frozen=True, kw_only=True):
    """A job in a file. It runs by its `schedule`, or after each run of the jobs in `after`, or else once."""

    schedule: str | None = None  # A cron expression, a word such as "@daily", or an interval such as "@every 10m".
    timezone: str = "UTC"
    start: datetime | None = None  # Nothing is due before this, and an interval counts from it.
    max_runs: int | None = None  # The schedule ends after so many.
    overlap: bool = False  # Whether a run may start before the last has ended.
    catch_up: bool = True  # Whether the last run that an outage has missed is made late.
    paused: bool = False  # Whether it runs only when it is triggered.

    def __post_init__(self) -> None:
        from offerd.client.jobs.timetable import zone_named

        super().__post_init__()
        zone_named(self.timezone)
        if self.max_runs is not None:
            _require_range("max_runs", self.max_runs, 1)
        if self.start and self.start.year > LAST_START_YEAR:
            raise InvalidError(f"`start` cannot be after the year {LAST_START_YEAR}. To hold runs back, pause the job.")
        if self.schedule is None:
            if self.start or self.max_runs:
                raise InvalidError("`start` and `max_runs` are about a `schedule`, and the job has none.")
        elif self.after:
            raise InvalidError("A job with `after` runs whenever those jobs have, so it cannot have a `schedule`.")
        else:
            self.timetable(0)

    def timetable(self, applied: float) -> "Timetable":
        """Without a `start`, an interval counts from when the schedule was `applied`."""
        from offerd.client.jobs.timetable import Timetable, zone_named

        if start := self.start:
            applied = start.replace(tzinfo=start.tzinfo or zone_named(self.timezone)).timestamp()
        return Timetable(self.schedule or "", self.timezone, applied)


class ServiceDefinition(StoredTemplate, frozen=True, kw_only=True):
    """`count` instances that are kept running, spread over hosts unless `spread` or `same` says otherwise."""

    every_agent: bool = False  # One instance on each agent that meets the constraints, in place of `count`.
    persistent_volume: str | None = None  # Where in its sandbox each instance finds a volume that outlives it.
    persistent_size: float | str | None = None
    hosts: list[str] = msgspec.field(default_factory=list)  # Names that a proxy leads here, besides its own.

    update_batch: int | None = None  # How many instances an update replaces at a time. By default a quarter.
    update_deadline: float | str = "10m"  # An update goes back if no further instance gets healthy for so long.
    min_healthy: float | str = 2  # How long a new instance must be healthy before it replaces the old one.
    stop_delay: float | str = 8  # Between leaving the endpoints and SIGTERM. Traefik asks for them every 5 seconds.
    stop_first: bool = False  # Stop an instance before its replacement starts, which then needs no room of its own.

    def __post_init__(self) -> None:
        # A service may be scaled to nothing, which a request may not.
        Template(**{name: getattr(self, name) for name in Template.__struct_fields__ if name != "count"})
        _require_range("count", self.count, 0, MAX_INSTANCES)
        if self.update_batch is not None:
            _require_range("update_batch", self.update_batch, 1)
        for name in ("update_deadline", "min_healthy", "stop_delay"):
            seconds_of(name, getattr(self, name))
        if self.gang:
            raise InvalidError("A service's instances start and stop one by one, so it cannot be a `gang`.")
        if self.every_agent and (self.count != 1 or self.persistent_volume):
            raise InvalidError("A service with `every_agent` can have neither a `count` nor a `persistent_volume`.")
        if len(self.hosts) > MAX_HOSTS or not all(map(_HOST.fullmatch, self.hosts)):
            raise InvalidError(f"`hosts` lists up to {MAX_HOSTS} host names in lower case, such as 'www.example.com'.")
        if self.health and not (self.health.get("command") or self.health.get("port")):
            ports = len(self.publish) or (self.ports if isinstance(self.ports, int) else len(self.ports))
            if ports < (needed := self.health.get("port_index", 0) + 1):
                raise InvalidError(f"A `health` check by HTTP or TCP needs a port. Add ports = {needed}.")
        self._check_volume()

    def _check_volume(self) -> None:
        if self.persistent_volume is None and self.persistent_size is None:
            return
        if not _SANDBOX_PATH.fullmatch(self.persistent_volume or ""):
            raise InvalidError("`persistent_volume` is the name of a folder in the sandbox, such as 'data'.")
        if not 1 <= megabytes_of(self.persistent_size or 0) < 2**40:
            raise InvalidError("A `persistent_volume` needs a `persistent_size` of at least a megabyte, such as '10G'.")
        if self.role == DEFAULT_ROLE:
            raise InvalidError("A `persistent_volume` is reserved for a role. Give the service one, as in role = 'db'.")


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """All that one file defines, by name."""

    service: dict[str, ServiceDefinition] = {}
    job: dict[str, JobDefinition] = {}

    def __post_init__(self) -> None:
        if (count := len(self.service) + len(self.job)) > MAX_IN_MANIFEST:
            raise InvalidError(
                f"A file defines at most {MAX_IN_MANIFEST:,} services and jobs, not {count:,}. Split it."
            )
        for name in (*self.service, *self.job):
            check_name(name)
        if both := self.service.keys() & self.job.keys():
            raise InvalidError(f"{min(both)!r} names both a service and a job. Give each a name of its own.")


def _require_range(setting: str, value: int, least: int, most: int = 2**31) -> None:
    if type(value) is not int or not least <= value <= most:
        raise InvalidError(f"`{setting}` is a whole number from {least} to {most:,}, so it cannot be {value!r}.")
