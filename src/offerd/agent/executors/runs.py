"""What command tasks and custom executors share: a sandbox, one process, and the way that both end."""

import signal
from collections.abc import Callable, Sequence

from offerd.agent import container_resources, updates
from offerd.agent.executors import api_containers
from offerd.agent.host import ProcessReport, ProcessSpec
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent, AgentPhase
from offerd.agent.state.records import Container, Executor, ExecutorKind, ExecutorPhase, Task, Verdict
from offerd.model.tasks import FAILED_TASK_STATES
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

UNKNOWN_EXIT_STATUS = -1
_SIGNAL_BITS, _CORE_BIT = 0x7F, 0x80
DROPPED_IN_RESTART = Verdict(
    pb.TASK_DROPPED, pb.TaskStatus.REASON_AGENT_RESTARTED, "Task launched during agent restart"
)
LIMITATIONS = {
    "mem": pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY,
    "disk": pb.TaskStatus.REASON_CONTAINER_LIMITATION_DISK,
    "pids": pb.TaskStatus.REASON_CONTAINER_LIMITATION,
}


def start(agent: Agent, executor: Executor, command: ProcessSpec) -> None:
    """The record is durable before the process exists, and a recovered record is never started: so, at most once."""
    checkpoints.save_executor(agent, executor)
    agent.when_durable(_launch, agent, executor, command)


def _launch(agent: Agent, executor: Executor, command: ProcessSpec) -> None:
    executor.launched = True
    agent.host.launch(executor.run, command)


def start_guest(
    agent: Agent, owner: Executor | Container, command: ProcessSpec, on_report: Callable[[ProcessReport], object]
) -> str:
    """One more process in a running container. Returns its key. It is not stored, so a restart kills it."""
    key = agent.new_container_id()
    agent.guests[key] = on_report
    agent.host.launch_inside(key, owner.run, command)
    return key


def send_signal(agent: Agent, executor: Executor, number: int) -> None:
    agent.when_durable(agent.host.signal, executor.run.container_id, int(number))


def kill_within(agent: Agent, executor: Executor, grace: float) -> None:
    """A later order may bring SIGKILL forward, and never puts it off."""
    now = agent.clock.time()
    executor.phase = ExecutorPhase.TERMINATING
    executor.stop_checks()
    executor.kill_at = now + grace if executor.kill_at is None else min(executor.kill_at, now + grace)
    checkpoints.save_executor(agent, executor)
    wait = max(0, executor.kill_at - now)
    executor.set_timer(agent.clock.call_later(wait, send_signal, agent, executor, signal.SIGKILL))


def hasten(agent: Agent, executor: Executor, grace: float) -> None:
    """If its processes are being stopped, SIGKILL comes within this time."""
    for holder in executor.children.values() if executor.kind is ExecutorKind.DEFAULT else [executor]:
        if holder.kill_at is not None and holder.kill_at > agent.clock.time() + grace:
            kill_within(agent, holder, grace)


def exit_code(status: int | None) -> int | None:
    return None if status is None or status & _SIGNAL_BITS else status >> 8


def describe_status(status: int) -> str:
    if number := status & _SIGNAL_BITS:
        return f"terminated with signal {signal.strsignal(number)}" + " (core dumped)" * bool(status & _CORE_BIT)
    return f"exited with status {status >> 8}"


def describe_end(executor: Executor, status: int) -> str:
    is_by_operator = executor.operator_signal and status & _SIGNAL_BITS == executor.operator_signal
    return describe_status(status) + ("; the signal was sent through the agent's API" if is_by_operator else "")


def killed_before_delivery(tasks: Sequence[Task]) -> Verdict:
    subject = "Killed" if len(tasks) == 1 else "A task within the task group was killed"
    reason = pb.TaskStatus.REASON_TASK_KILLED_DURING_LAUNCH
    return Verdict(pb.TASK_KILLED, reason, f"{subject} before delivery to the executor")


def verdict_of_limitation(executor: Executor, report: ProcessReport) -> Verdict:
    status = pb.TaskStatus()
    own = pb.ExecutorInfo.FromString(executor.info).resources
    for resources in (own, *(pb.Task.FromString(task.body).resources for task in executor.tasks.values())):
        status.limitation.resources.extend(it for it in resources if it.name == report.limitation)
    return Verdict(pb.TASK_FAILED, LIMITATIONS[report.limitation], report.error, status.SerializePartialToString())


def verdict_without_status(report: ProcessReport) -> Verdict:
    if report.is_dropped:
        return DROPPED_IN_RESTART
    if report.pid:
        message = f"Lost track of the process: {report.error}"
        return Verdict(pb.TASK_GONE, pb.TaskStatus.REASON_EXECUTOR_TERMINATED, message)
    return launch_failure(report.error)


def launch_failure(cause: str) -> Verdict:
    return Verdict(pb.TASK_FAILED, pb.TaskStatus.REASON_CONTAINER_LAUNCH_FAILED, f"Failed to launch container: {cause}")


def finish(
    agent: Agent, executor: Executor, verdict: Verdict, status: int | None, *, as_executor: bool = False
) -> None:
    """The process has ended, or will never start. The tasks that it leaves get the verdict."""
    framework, run = executor.framework, executor.run
    executor.phase = ExecutorPhase.TERMINATED
    executor.set_timer(None)
    executor.stop_checks()
    if verdict.reason == pb.TaskStatus.REASON_CONTAINER_LAUNCH_FAILED:
        agent.counts["container_launch_errors"] += 1
    for task in list(executor.tasks.values()):
        updates.announce(agent, task, verdict, as_executor=as_executor)
    if executor.stream:
        agent.when_durable(executor.stream.close)
        executor.stream = None
    del agent.executors[run.container_id]
    executor.variables, executor.checks, executor.released = {}, b"", []  # The record stays, for listings.
    container_resources.watch_released(agent, executor)
    checkpoints.forget_executor(agent, executor)
    api_containers.end_family(agent, executor.name)
    agent.host.close_sandbox(run)
    _unlist(agent, executor, failed=status != 0 and verdict.state in FAILED_TASK_STATES)
    if not executor.is_command:
        report_exit(agent, framework.id, run.executor_id, status)
    updates.retire_if_idle(agent, framework)
    agent.when_durable(agent.host.forget, run.container_id)
    agent.on_run_ended(executor, verdict, status)
    agent.stop_waiting_for(executor)


def _unlist(agent: Agent, executor: Executor, *, failed: bool) -> None:
    if executor.parent:
        del executor.parent.children[executor.run.container_id]
        container_resources.release_unused(agent, executor.parent)
    else:
        del executor.framework.executors[executor.run.executor_id]
        executor.framework.completed_executors.add(executor, failed, len(executor.info))
        agent.counts["executors_terminated"] += 1


def report_exit(agent: Agent, framework_id: str, executor_id: str, status: int | None) -> None:
    """This frees the executor's resources at the master."""
    message = internal.ExitedExecutorMessage(status=UNKNOWN_EXIT_STATUS if status is None else status)
    message.slave_id.value, message.framework_id.value, message.executor_id.value = agent.id, framework_id, executor_id
    if agent.phase in (AgentPhase.REGISTERED, AgentPhase.TERMINATING):
        agent.send(message)
    elif agent.link.announced:  # Otherwise the master will miss it in the list that we register with.
        agent.link.exits_owed.append(message)
