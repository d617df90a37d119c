"""Time limits: a task's `max_completion_time`, which the master lowers to what its request and its role allow.

The agent ends a command, or a task of a group, at its limit, with or without a master. A custom executor is expected to
do the same for its tasks. Since it may not, the master keeps a timer for those.
"""

from math import inf

from offerd.master.state.master import Master
from offerd.master.state.records import Task
from offerd.master.tasks.kills import evict
from offerd.model.parsers import NANOSECONDS
from offerd.model.units import format_time
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

EXECUTORS_TURN_SECONDS = 1.0  # An executor that keeps the limit itself has this long to report that.
LONGEST_START_SECONDS = 600.0  # Up to this much of the time before a task runs does not count.


def lower_time_limit(task: views.TaskInfo, most: float) -> None:
    if most < time_limit_of(task):
        task.max_completion_time = pb.DurationInfo(nanoseconds=max(round(most * NANOSECONDS), 1)).SerializeToString()


def time_limit_of(task: views.TaskInfo) -> float:
    return read_time_limit(encoded) if (encoded := task.max_completion_time) else inf


def read_time_limit(max_completion_time: bytes) -> float:
    """As in Mesos, zero means no limit."""
    nanoseconds = pb.DurationInfo.FromString(max_completion_time).nanoseconds
    return nanoseconds / NANOSECONDS if nanoseconds > 0 else inf


def watch_time_limit(master: Master, task: Task, time_limit: float) -> None:
    """Set the timer of a task that has an executor, and has just been launched."""
    if time_limit < inf:
        _set_timer(master, task, time_limit, master.clock.monotonic() + LONGEST_START_SECONDS)


def resume_time_limit(master: Master, task: Task, age: float, time_limit: float) -> None:
    """Set the timer of a live task that has an executor, and that its agent reports."""
    if time_limit < inf:
        _set_timer(master, task, time_limit, master.clock.monotonic() - age)


def _set_timer(master: Master, task: Task, time_limit: float, latest_start: float) -> None:
    seconds = max(_seconds_left(master, task, time_limit, latest_start), 0.0) + EXECUTORS_TURN_SECONDS
    task.timer = master.clock.call_later(seconds, _expire, master, task, time_limit, latest_start)


def _seconds_left(master: Master, task: Task, time_limit: float, latest_start: float) -> float:
    now = master.clock.monotonic()
    return min(now if task.running_since is None else task.running_since, latest_start) + time_limit - now


def _expire(master: Master, task: Task, time_limit: float, latest_start: float) -> None:
    executor = task.agent.executor(task.framework.id, task.executor_id)
    if executor and pb.ExecutorInfo.FromString(executor.spec.encoded).type == pb.ExecutorInfo.DEFAULT:
        return
    if _seconds_left(master, task, time_limit, latest_start) > 0:
        _set_timer(master, task, time_limit, latest_start)
    else:
        message = f"it ran for longer than its time limit of {format_time(time_limit)}"
        evict(
            master, task, internal.KillCause(reason=pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED, message=message)
        )
