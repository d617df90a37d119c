"""One run of an executor of any kind: the extra processes in its container, its kill, and clearing up after it."""

import signal
from collections.abc import Callable

from offerd.agent import container_resources, updates
from offerd.agent.executors import api_containers
from offerd.agent.host import ProcessReport, ProcessSpec
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import AgentPhase, ExecutorEvent
from offerd.agent.state.records import ApiContainer, Executor, ExecutorKind, Termination
from offerd.model.parsers import NANOSECONDS
from offerd.model.tasks import FAILED_TASK_STATES
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

UNKNOWN_EXIT_STATUS = -1


def start_exec(
    agent: Agent, owner: Executor | ApiContainer, command: ProcessSpec, on_report: Callable[[ProcessReport], object]
) -> str:
    """Start one more process in a running container, and return its key. It is not stored, so a restart kills it."""
    key = agent.new_container_id()
    agent.execs[key] = on_report
    agent.host.launch_inside(key, owner.run, command)
    return key


def seconds_in(duration: pb.DurationInfo) -> float:
    return max(duration.nanoseconds, 0) / NANOSECONDS


def kill_within(agent: Agent, executor: Executor, grace: float) -> None:
    """Send SIGKILL after the grace period. A later order may bring that forward, and never puts it off."""
    now = agent.clock.time()
    executor.transition(ExecutorEvent.STOP_ORDERED)
    executor.stop_checks()
    executor.kill_at = now + grace if executor.kill_at is None else min(executor.kill_at, now + grace)
    checkpoints.save_executor(agent, executor)
    wait = max(0, executor.kill_at - now)
    executor.set_timer(agent.clock.call_later(wait, agent.signal, executor.name, signal.SIGKILL))


def shorten_grace(agent: Agent, executor: Executor, grace: float) -> None:
    """If the executor's processes are being stopped, make SIGKILL come within this time."""
    for holder in executor.children.values() if executor.kind is ExecutorKind.DEFAULT else [executor]:
        if holder.kill_at is not None and holder.kill_at > agent.clock.time() + grace:
            kill_within(agent, holder, grace)


def finish(
    agent: Agent, executor: Executor, termination: Termination, status: int | None, *, as_executor: bool = False
) -> None:
    """Remove an executor whose process has ended or will never start, and end the tasks that it leaves."""
    framework, run = executor.framework, executor.run
    executor.transition(ExecutorEvent.EXITED)
    executor.set_timer(None)
    executor.stop_checks()
    if termination.reason == pb.TaskStatus.REASON_CONTAINER_LAUNCH_FAILED:
        agent.counts["container_launch_errors"] += 1
    for task in list(executor.tasks.values()):
        updates.generate(agent, task, *termination, as_executor=as_executor)
    if executor.stream:
        agent.when_durable(executor.stream.close)
        executor.stream = None
    del agent.executors[run.container_id]
    executor.variables, executor.checks, executor.released = {}, b"", []  # The record stays, for listings.
    container_resources.watch_released(agent, executor)
    checkpoints.forget_executor(agent, executor)
    api_containers.kill_nested(agent, executor.name)
    agent.host.close_sandbox(run)
    if executor.parent:
        del executor.parent.children[run.container_id]
        container_resources.release_unused(agent, executor.parent)
    else:
        del framework.executors[run.executor_id]
        has_failed = status != 0 and termination.state in FAILED_TASK_STATES
        framework.completed_executors.add(executor, has_failed, len(executor.info))
        agent.counts["executors_terminated"] += 1
    if not executor.is_command:
        report_exit(agent, framework.id, run.executor_id, status)
    updates.remove_framework_if_idle(agent, framework)
    agent.when_durable(agent.host.forget, run.container_id)
    agent.hooks.on_executor_terminated(executor, termination, status)
    agent.on_arrived(executor)


def report_exit(agent: Agent, framework_id: str, executor_id: str, status: int | None) -> None:
    """Tell the master that an executor has exited, which frees its resources there."""
    message = internal.ExitedExecutorMessage(status=UNKNOWN_EXIT_STATUS if status is None else status)
    message.slave_id.value, message.framework_id.value, message.executor_id.value = agent.id, framework_id, executor_id
    if agent.phase in (AgentPhase.REGISTERED, AgentPhase.TERMINATING):
        agent.send(message)
    elif agent.link.has_reported:  # Otherwise its absence from the next registration tells the master.
        agent.link.unsent_exits.append(message)
