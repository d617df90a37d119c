"""The states, reasons and messages with which the agent reports the ends of processes, mostly in Mesos's words."""

import signal
from collections.abc import Sequence

from offerd.agent.host import ProcessReport
from offerd.agent.state.records import Executor, Task, Termination
from offerd.model.phrases import LAUNCH_FAILED
from offerd.wire.proto import mesos_pb2 as pb

_SIGNAL_BITS, _CORE_BIT = 0x7F, 0x80
DROPPED_IN_RESTART = Termination(
    pb.TASK_DROPPED, pb.TaskStatus.REASON_AGENT_RESTARTED, "Task launched during agent restart"
)
TURN_DID_NOT_COME = Termination(
    pb.TASK_DROPPED,
    message="The task before it in its series did not pass its slot on in time",
    details=pb.TaskStatus(has_missed_turn=True).SerializePartialToString(),
)
LIMITATIONS = {
    "mem": pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY,
    "disk": pb.TaskStatus.REASON_CONTAINER_LIMITATION_DISK,
    "pids": pb.TaskStatus.REASON_CONTAINER_LIMITATION,
}


def exit_code(status: int | None) -> int | None:
    return None if status is None or status & _SIGNAL_BITS else status >> 8


def shell_code(status: int) -> int:
    """The exit code by which a shell, or Docker, reports this wait status."""
    return 128 + (status & _SIGNAL_BITS) if status & _SIGNAL_BITS else status >> 8


def describe_status(status: int) -> str:
    if number := status & _SIGNAL_BITS:
        return f"terminated with signal {signal.strsignal(number)}" + " (core dumped)" * bool(status & _CORE_BIT)
    return f"exited with status {status >> 8}"


def describe_end(executor: Executor, status: int) -> str:
    is_by_operator = executor.operator_signal and status & _SIGNAL_BITS == executor.operator_signal
    return describe_status(status) + ("; the signal was sent through the agent's API" if is_by_operator else "")


def killed_before_delivery(tasks: Sequence[Task]) -> Termination:
    subject = "Killed" if len(tasks) == 1 else "A task within the task group was killed"
    reason = pb.TaskStatus.REASON_TASK_KILLED_DURING_LAUNCH
    return Termination(pb.TASK_KILLED, reason, f"{subject} before delivery to the executor")


def by_limit(executor: Executor, report: ProcessReport) -> Termination:
    status = pb.TaskStatus()
    own = pb.ExecutorInfo.FromString(executor.info).resources
    for resources in (own, *(pb.Task.FromString(task.body).resources for task in executor.tasks.values())):
        status.limitation.resources.extend(it for it in resources if it.name == report.limitation)
    return Termination(pb.TASK_FAILED, LIMITATIONS[report.limitation], report.error, status.SerializePartialToString())


def without_status(report: ProcessReport) -> Termination:
    if report.is_dropped:
        return DROPPED_IN_RESTART if report.pid else TURN_DID_NOT_COME
    if report.pid:
        message = f"Lost track of the process: {report.error}"
        return Termination(pb.TASK_GONE, pb.TaskStatus.REASON_EXECUTOR_TERMINATED, message)
    return launch_failure(report.error)


def launch_failure(cause: str) -> Termination:
    reason = pb.TaskStatus.REASON_CONTAINER_LAUNCH_FAILED
    return Termination(pb.TASK_FAILED, reason, f"{LAUNCH_FAILED}: {cause}")
