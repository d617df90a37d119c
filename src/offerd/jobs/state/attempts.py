"""What a status update means for an attempt, and how an attempt is recorded."""

from typing import Any, NamedTuple

from offerd.client.jobs.task import Slot, Task
from offerd.jobs.state.stored import Attempt
from offerd.model.listings.jobs import AttemptState
from offerd.model.parsers import MEGABYTE
from offerd.model.tasks import LATEST_STATE_MESSAGE, PARTITION_AWARE_STATES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb

MAX_CAUSE_LENGTH = 500
ENDED = TERMINAL_TASK_STATES | PARTITION_AWARE_STATES

_Status = pb.TaskStatus
_BY_REASON = {
    _Status.REASON_CONTAINER_PREEMPTED: AttemptState.PREEMPTED,
    _Status.REASON_AGENT_DRAINING: AttemptState.DRAINED,
    _Status.REASON_AGENT_RESTARTED: AttemptState.LOST,
    _Status.REASON_AGENT_REMOVED: AttemptState.LOST,
    _Status.REASON_AGENT_REMOVED_BY_OPERATOR: AttemptState.LOST,
    _Status.REASON_FRAMEWORK_REMOVED: AttemptState.LOST,
}


class End(NamedTuple):
    state: AttemptState
    time: float
    cause: str = ""
    exit_code: int | None = None
    peak_memory: float | None = None
    never_ran: bool = False  # The launch was lost or dropped, so it does not count as an attempt.
    is_refused: bool = False  # The task is not valid, or not allowed, so every other attempt would be refused too.
    has_missed_turn: bool = False  # Its series was cut short, which says nothing of the task or of its agent.
    started: float | None = None  # Set if it ended so soon that it was never reported as running.


def is_summary_of_end(status: pb.TaskStatus) -> bool:
    """Whether the master says that a task has ended, ahead of the agent's own update."""
    is_summary = status.message == LATEST_STATE_MESSAGE or status.reason == _Status.REASON_AGENT_REREGISTERED
    return is_summary and not status.uuid and status.state in TERMINAL_TASK_STATES


def end_of(attempt: Attempt, status: pb.TaskStatus, now: float) -> End:
    """Read an update whose state is one of `ENDED`."""
    time = status.timestamp if status.uuid and status.timestamp else now
    peak = round(status.peak_memory_bytes / MEGABYTE, 1) if status.HasField("peak_memory_bytes") else None
    started = time - status.slot_seconds if status.has_skipped_states else None
    if status.state == pb.TASK_FINISHED or attempt.is_finished:
        return End(AttemptState.SUCCEEDED, time, exit_code=0, peak_memory=peak, started=started)
    if status.state in PARTITION_AWARE_STATES or status.state == pb.TASK_LOST:
        state = AttemptState.LOST
    elif attempt.is_killed and status.state == pb.TASK_KILLED:
        state = AttemptState.STOPPED
    else:
        state = _BY_REASON.get(status.reason, AttemptState.FAILED)
    is_unknown_to_agent = status.state == pb.TASK_GONE and status.reason == _Status.REASON_RECONCILIATION
    cause = status.message[:MAX_CAUSE_LENGTH] or pb.TaskState.Name(status.state)
    if status.state == pb.TASK_UNREACHABLE:  # Mesos's words speak of a health check, which is not the task's.
        cause = "Its agent became unreachable."
    elif status.HasField("healthy") and not status.healthy and "health" not in cause.lower():
        cause = f"Its health check failed. {cause}"
    return End(
        state,
        time,
        cause,
        Task("", Slot(0, attempt.agent, ()), "").after(status).exit_code,
        peak,
        never_ran=attempt.started is None and (status.state == pb.TASK_DROPPED or is_unknown_to_agent),
        is_refused=status.state == pb.TASK_ERROR,
        has_missed_turn=status.has_missed_turn,
        started=started,
    )


def fields_of(attempt: Attempt, framework_id: str, end: End | None = None) -> dict[str, Any]:
    """The fields of an `AttemptRecord`."""
    live = AttemptState.RUNNING if attempt.started else AttemptState.STARTING
    started = (end and end.started) or attempt.started
    fields = {
        "index": attempt.index,
        "number": attempt.number,
        "state": AttemptState.STOPPING if attempt.is_killed or attempt.is_retired else live,
        "task_id": attempt.task_id,
        "framework_id": framework_id,
        "agent_id": attempt.agent.id,
        "hostname": attempt.agent.hostname,
        "agent_url": attempt.agent.url,
        "launched": round(attempt.launched, 3),
        "started": started and round(started, 3),
        "version": attempt.version,
    }
    if end:
        fields |= {"state": end.state, "ended": round(end.time, 3), "cause": end.cause}
        fields |= {"exit_code": end.exit_code, "peak_memory": end.peak_memory}
    return fields
