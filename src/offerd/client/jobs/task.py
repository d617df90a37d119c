"""One task of a job: where it runs, and its state."""

import re
import signal
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from msgspec import Struct

from offerd.client.jobs.placement import Agent
from offerd.model.tasks import PARTITION_AWARE_STATES, TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb

GROUP_SUFFIX = ".offerd-group"  # Ends the ID of a task group's executor, whose sandbox holds those of its tasks.
# A job does not wait for an unreachable agent to return.
_ENDED = frozenset(TASK_STATE_NAMES[state] for state in TERMINAL_TASK_STATES | PARTITION_AWARE_STATES)
_SHARED_FIELDS = ("task_id", "agent_id", "executor_id", "source", "timestamp", "container_status")
# Mesos has no field for how a command ended, only these words.
_SIGNALS = {signal.strsignal(number) or "": int(number) for number in signal.valid_signals()}
_SIGNAL_NAMES = "|".join(map(re.escape, filter(None, _SIGNALS)))
# Only the first match counts, since the message may go on to tell how a health check ended.
_ENDING = rf"exited with status (\d+)|terminated with signal ({_SIGNAL_NAMES})(?! ?\w)"


class Slot(Struct, frozen=True):
    """The place that a task has been given."""

    index: int
    agent: Agent
    ports: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Task:
    """A task at one moment. `state` and `reason` have Mesos's names, such as `TASK_RUNNING`."""

    id: str
    slot: Slot
    sandbox: str = field(repr=False)  # The path under which its agent serves its files.
    state: str = "TASK_STAGING"
    reason: str | None = None
    message: str = ""
    is_retried: bool = False  # The task has ended, and another with the same index takes its place.
    name: str = ""
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    executor_id: str | None = None  # Set if the task has a custom executor, or is in a task group.
    healthy: bool | None = None  # None until its health check has a verdict.
    check: int | None = None  # The last result of its check: an exit code, an HTTP status, or whether TCP connects.
    data: bytes = b""  # What its executor sent with this update.
    _status: bytes = field(default=b"", repr=False, compare=False)  # Encoded, since a message costs kilobytes.

    def after(self, status: pb.TaskStatus) -> "Task":
        # A task that has ended is not healthy, but it may have been unhealthy.
        healthy = status.healthy if status.HasField("healthy") else self.healthy
        has_ended = TASK_STATE_NAMES[status.state] in _ENDED
        return replace(
            self,
            state=TASK_STATE_NAMES[status.state],
            reason=pb.TaskStatus.Reason.Name(status.reason) if status.HasField("reason") else None,
            message=status.message,
            healthy=None if healthy and has_ended else healthy,
            check=_result(status.check_status) if status.HasField("check_status") else self.check,
            data=status.data,
            _status=status.SerializeToString(),
        )

    def skipped_by(self, status: pb.TaskStatus) -> Iterator[pb.TaskStatus]:
        """The updates that the agent has left out before this one, so that readers see every state all the same."""
        if status.has_skipped_states and self.state == "TASK_STAGING":
            skipped = pb.TaskStatus(**{name: getattr(status, name) for name in _SHARED_FIELDS})
            for skipped.state in (pb.TASK_STARTING, pb.TASK_RUNNING):
                if skipped.state != status.state:
                    yield skipped

    @property
    def raw(self) -> pb.TaskStatus | None:
        """The task's last status update as a protobuf message, if it has had one."""
        return pb.TaskStatus.FromString(self._status) if self._status else None

    @property
    def agent(self) -> Agent:
        return self.slot.agent

    @property
    def ports(self) -> tuple[int, ...]:
        return self.slot.ports

    @property
    def running(self) -> bool:
        return self.state == "TASK_RUNNING"

    @property
    def index(self) -> int:
        return self.slot.index

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def succeeded(self) -> bool:
        return self.state == "TASK_FINISHED"

    @property
    def was_preempted(self) -> bool:
        return self.reason == "REASON_CONTAINER_PREEMPTED"

    @property
    def exit_code(self) -> int | None:
        """The command's exit code, or 128 plus the number of the signal that killed it. None if neither is known."""
        if self.succeeded:
            return 0
        if self.reason == "REASON_EXECUTOR_TERMINATED":  # The message tells how the executor ended, maybe with 0.
            return None
        if ending := re.search(_ENDING, self.message):
            return int(ending[1]) if ending[1] else 128 + _SIGNALS[ending[2]]
        return None


def job_and_index(task_id: str) -> tuple[str, int] | None:
    """The job's ID and the task's index, if the library has made this ID."""
    parts = re.fullmatch(r"([^.]+)\.([0-9]{1,7})(?:\.[0-9a-f]+)?", task_id)
    return (parts[1], int(parts[2])) if parts else None


def sandbox_path(framework_id: str, task_id: str, executor_id: str | None) -> str:
    sandbox = f"/frameworks/{framework_id}/executors/{executor_id or task_id}/runs/latest"
    return f"{sandbox}/tasks/{task_id}" if executor_id and executor_id.endswith(GROUP_SUFFIX) else sandbox


def _result(check: pb.CheckStatusInfo) -> int | None:
    """Each kind of result has one field, which is left out until there is a result."""
    results = (value for kind in (check.command, check.http, check.tcp) for _, value in kind.ListFields())
    return next(results, None)
