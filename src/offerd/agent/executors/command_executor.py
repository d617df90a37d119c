"""Mesos's command executor, as a behaviour of the agent: the supervised process is the task's own command."""

import signal
from functools import partial

from offerd.agent import updates
from offerd.agent.durations import format_duration, seconds
from offerd.agent.executors import checks, runs
from offerd.agent.executors.environment import command_for, variables_of
from offerd.agent.host import ProcessReport
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Capability, Cause, Executor, ExecutorPhase, Verdict
from offerd.wire.proto import mesos_pb2 as pb

DEFAULT_KILL_GRACE_SECONDS = 3.0
_SHOWN_COMMAND_LENGTH = 15


def executor_info(task: pb.TaskInfo) -> pb.ExecutorInfo:
    """What stands for the task in lists of executors. It has no resources, since it has no process."""
    command = task.command
    text = command.value if command.shell else ", ".join([command.value, *command.arguments])
    shown = text if len(text) <= _SHOWN_COMMAND_LENGTH else text[: _SHOWN_COMMAND_LENGTH - 3] + "..."
    shown = f"sh -c '{shown}'" if command.shell else f"[{shown}]"
    task_id = task.task_id.value
    info = pb.ExecutorInfo(name=f"Command Executor (Task: {task_id}) (Command: {shown})", source=task_id)
    info.executor_id.value = task_id
    if command.HasField("user"):
        info.command.user = command.user
    if task.HasField("labels"):
        info.labels.CopyFrom(task.labels)
    return info


def start(agent: Agent, executor: Executor, info: pb.TaskInfo) -> None:
    executor.phase = ExecutorPhase.RUNNING
    executor.kill_grace = _grace(info.kill_policy, DEFAULT_KILL_GRACE_SECONDS)
    if info.kill_policy.HasField("grace_period"):
        executor.shutdown_grace = executor.kill_grace
    executor.time_limit = seconds(info.max_completion_time)
    role = info.resources[0].allocation_info.role if info.resources else ""
    executor.variables = variables_of(info.command) | {"MESOS_ALLOCATION_ROLE": role}
    executor.checks = checks.declared_by(info)
    runs.start(agent, executor, command_for(agent, executor, info))
    _announce(agent, executor, pb.TASK_STARTING)


def watch(agent: Agent, executor: Executor) -> None:
    """Set the timer that the record calls for. After a restart, a SIGTERM may not have been sent."""
    if executor.kill_at is not None:
        runs.send_signal(agent, executor, signal.SIGTERM)
        runs.kill_within(agent, executor, executor.kill_at - agent.clock.time())
    elif executor.expires_at is not None:
        wait = max(0, executor.expires_at - agent.clock.time())
        executor.set_timer(agent.clock.call_later(wait, _expire, agent, executor))


def kill(agent: Agent, executor: Executor, policy: pb.KillPolicy) -> None:
    stop(agent, executor, _grace(policy, executor.kill_grace))


def stop(agent: Agent, executor: Executor, grace: float, cause: Cause | None = None) -> None:
    if executor.verdict:
        runs.kill_within(agent, executor, grace)
        return
    _terminate(agent, executor, Verdict(pb.TASK_KILLED, None, ""), grace, cause)
    if Capability.TASK_KILLING_STATE in executor.framework.capabilities:
        _announce(agent, executor, pb.TASK_KILLING)


def on_process(agent: Agent, executor: Executor, report: ProcessReport) -> None:
    # A command that ran and ended while the agent was away has still been running.
    if report.pid > 0 and not executor.pid:
        _on_started(agent, executor, report.pid)
    if report.running:
        if executor.checks and executor.pid and not executor.checkers and not executor.verdict:
            checks.start(agent, executor, on_unhealthy=partial(stop, agent, executor, executor.kill_grace))
    elif report.limitation:
        runs.finish(agent, executor, runs.verdict_of_limitation(executor, report), report.status)
    elif report.status is None:
        runs.finish(agent, executor, runs.verdict_without_status(report), None)
    else:
        runs.finish(agent, executor, _verdict(executor, report.status, report.error), report.status, as_executor=True)


def _on_started(agent: Agent, executor: Executor, pid: int) -> None:
    executor.pid = pid
    if executor.time_limit and not executor.verdict:
        executor.expires_at = agent.clock.time() + executor.time_limit
        watch(agent, executor)
    checkpoints.save_executor(agent, executor)
    if all(task.state == pb.TASK_STARTING for task in executor.tasks.values()):
        _announce(agent, executor, pb.TASK_RUNNING)


def _verdict(executor: Executor, status: int, why_stopped: str) -> Verdict:
    message = f"Command {runs.describe_end(executor, status)}"
    if executor.verdict:
        return executor.verdict._replace(message=message)
    if why_stopped:
        return Verdict(pb.TASK_KILLED, None, f"{message}; {why_stopped}")
    return Verdict(pb.TASK_FAILED if status else pb.TASK_FINISHED, None, message)


def _expire(agent: Agent, executor: Executor) -> None:
    cause = Cause(f"it ran for longer than its max_completion_time of {format_duration(executor.time_limit)}")
    _terminate(agent, executor, Verdict(pb.TASK_FAILED, pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED, ""), 0, cause)


def _terminate(agent: Agent, executor: Executor, verdict: Verdict, grace: float, cause: Cause | None) -> None:
    for task in executor.tasks.values():
        updates.note_cause(agent, task, cause)
    executor.verdict = verdict
    runs.kill_within(agent, executor, grace)
    runs.send_signal(agent, executor, signal.SIGTERM)


def _announce(agent: Agent, executor: Executor, state: int) -> None:
    for task in executor.tasks.values():
        updates.announce(agent, task, Verdict(state, None, ""), as_executor=True)


def _grace(policy: pb.KillPolicy, default: float) -> float:
    return seconds(policy.grace_period) if policy.HasField("grace_period") else default
