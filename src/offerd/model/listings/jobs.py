"""What the jobs framework tells of its jobs, services and schedules. Times are Unix seconds."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

MAX_PAGE = 10_000
MAX_WAIT_SECONDS = 20  # For so long the jobs framework holds back its answer about a job that has not ended.
FRAMEWORK_PREFIX = "jobs-x"  # The IDs of the jobs framework's own frameworks start so.
# These reasons of the master's `why` are about a scheduler's own calls, which its user neither made nor can change.
CODES_ABOUT_OFFERS = ("waiting", "refused", "idle", "has_offers", "answered", "suppressed")


class JobState(StrEnum):
    WAITING = "waiting"  # No task has started yet.
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"  # A job that it comes after did not succeed, or its schedule's last run had not ended.
    MISSED = "missed"  # It was due while no master ran the jobs framework.


class AttemptState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"  # By the jobs framework: for a cancellation, an update, or the failure of its gang.
    PREEMPTED = "preempted"
    DRAINED = "drained"
    LOST = "lost"  # With its agent.


class ServiceState(StrEnum):
    STARTING = "starting"  # Some instances are not healthy yet.
    RUNNING = "running"
    UPDATING = "updating"  # Instances are being replaced, moved or stopped.
    FAILING = "failing"  # Instances keep failing, and there is no other version to go back to.
    REMOVING = "removing"


class AttemptRecord(Struct, frozen=True, kw_only=True):
    """One run of one task of a job, or of one instance of a service."""

    index: int
    number: int  # The first attempt of each index is 1.
    state: AttemptState
    task_id: str
    framework_id: str
    agent_id: str
    hostname: str
    agent_url: str
    launched: float
    started: float | None
    ended: float | None = None
    exit_code: int | None = None
    cause: str = ""
    peak_memory: float | None = None  # In megabytes.
    version: int = 0  # Of its service.


class AttemptPage(Struct, frozen=True):
    """Attempts, with the live ones first and then the latest to end. Pass `next` back to get those that follow."""

    items: list[AttemptRecord]
    next: int | None


class Wait(Struct, frozen=True, omit_defaults=True):
    """Why tasks do not start. If they wait for resources, the master's `why` explains the request that is named."""

    reason: str
    framework_id: str | None = None
    request: str | None = None
    # The client asks the master, puts its deciding cause in `reason`, and fills these in.
    code: str | None = None
    outlook: str | None = None
    remedy: str | None = None


class JobRecord(Struct, frozen=True, kw_only=True):
    id: str
    name: str
    state: JobState
    user: str  # The submitter's principal or, without one, her account.
    role: str
    count: int
    waiting: int
    running: int
    succeeded: int
    failed: int
    submitted: float
    started: float | None
    ended: float | None  # None until every task has ended, even in a job that is cancelled.
    exit_code: int | None  # 0, or that of the first task to fail for good. None if there is neither.
    reason: str  # Why the job did not succeed.
    wait: Wait | None
    after: list[str]
    schedule: str | None  # The name of the definition that this is a run of.
    due: float | None
    settings: dict[str, Any] | None = None  # Only for one job, and only to a caller who may read its sandboxes.


class InstanceRecord(AttemptRecord, frozen=True, kw_only=True):
    healthy: bool
    endpoint: str | None  # `host:port`, while the instance is to get requests.


class ServiceRecord(Struct, frozen=True, kw_only=True):
    name: str
    state: ServiceState
    user: str
    role: str
    version: int  # The one that all instances are to run.
    count: int
    healthy: int
    updated: int  # Healthy instances of `version`.
    endpoints: list[str]
    changed: float
    reason: str  # Why the last update went back, or why instances fail.
    wait: Wait | None
    instances: list[InstanceRecord] | None = None  # Only for one service.
    settings: dict[str, Any] | None = None  # As in `JobRecord`.


class ScheduleRecord(Struct, frozen=True, kw_only=True):
    """A job that a file defines. It runs by its `schedule`, after the jobs in `after`, or once."""

    name: str
    user: str
    role: str
    schedule: str | None
    timezone: str
    after: list[str]
    paused: bool
    next_runs: list[float]
    runs: list[JobRecord]  # The latest first.
    settings: dict[str, Any] | None = None  # As in `JobRecord`.


class Change(Struct, frozen=True, kw_only=True):
    """What applying a file does to one service or job."""

    kind: str  # "service" or "job".
    name: str
    action: str  # "create", "update" or "unchanged".
    settings: dict[str, tuple[Any, Any]]  # The old and the new value of each setting that differs. None is the default.
    job: str | None = None  # The ID of the run that was started.
    version: int | None = None  # The service's version afterwards.
