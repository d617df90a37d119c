"""Mesos's command executor, as a behaviour of the agent: the supervised process is the task's own command."""

import signal
from functools import partial

from offerd.agent import updates
from offerd.agent.executors import checks, runs, terminations
from offerd.agent.executors.environment import container_of, process_spec, variables_of
from offerd.agent.host import ProcessReport
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import TaskEvent
from offerd.agent.state.records import Capability, Executor, Framework, KillCause, Termination
from offerd.model.slots.series import START_REPORT_SECONDS
from offerd.model.units import format_time
from offerd.wire.proto import mesos_pb2 as pb

DEFAULT_KILL_GRACE_SECONDS = 3.0
BRIEF_SECONDS = 0.005  # With `may_skip_states`, a command that ends so soon has one update: its last.
_SHOWN_COMMAND_LENGTH = 15


def executor_info(task: pb.TaskInfo) -> pb.ExecutorInfo:
    """The ExecutorInfo that stands for a command task in listings. It has no resources, since it has no process."""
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


def start(agent: Agent, executor: Executor, info: pb.TaskInfo, *, may_run_as_root: bool) -> None:
    task = executor.tasks[info.task_id.value]
    task.transition(TaskEvent.DELIVERED)
    executor.is_docker = info.HasField("container") and info.container.type == pb.ContainerInfo.DOCKER
    if executor.is_docker:  # Mesos's Docker executor waits for the longer of the two, on a kill and on a shutdown.
        executor.shutdown_grace = max(executor.shutdown_grace, agent.config.docker_stop_timeout)
    usual_grace = executor.shutdown_grace if executor.is_docker else DEFAULT_KILL_GRACE_SECONDS
    executor.kill_grace = _grace(info.kill_policy, usual_grace)
    if info.kill_policy.HasField("grace_period"):
        executor.shutdown_grace = executor.kill_grace
    executor.time_limit = runs.seconds_in(info.max_completion_time)
    role = info.resources[0].allocation_info.role if info.resources else ""
    executor.variables = variables_of(info.command) | {"MESOS_ALLOCATION_ROLE": role}
    executor.checks = checks.declared_by(info)
    checkpoints.save_executor(agent, executor)
    if not executor.parent:
        executor.runs_after = executor.framework.executors.get(info.runs_after.value)
    skips_states = info.may_skip_states and not (info.command.uris or container_of(agent, executor, info))
    delay = (START_REPORT_SECONDS if executor.runs_after else BRIEF_SECONDS) if skips_states else 0
    agent.launch(executor, process_spec(agent, executor, info, may_run_as_root=may_run_as_root, report_delay=delay))
    if skips_states:
        checkpoints.save_task(agent, task)
    else:
        _generate_update(agent, executor, pb.TASK_STARTING)


def can_join_series(framework: Framework, info: pb.TaskInfo) -> bool:
    """Whether the task before this one has been launched and has not ended, or else has had its turn."""
    earlier = framework.tasks.get(info.runs_after.value)
    return bool(earlier and earlier.executor and (earlier.executor.pid or not earlier.ended))


def watch(agent: Agent, executor: Executor) -> None:
    """Set the timer for the task's kill or time limit. SIGTERM is repeated, since a restart may have lost it."""
    if executor.kill_at is not None:
        agent.signal(executor.name, signal.SIGTERM)
        runs.kill_within(agent, executor, executor.kill_at - agent.clock.time())
    elif executor.expires_at is not None:
        left = max(0, executor.expires_at - agent.clock.time())
        wait = min(left, executor.time_limit or left)  # The clock may have been set back.
        executor.set_timer(agent.clock.call_later(wait, _expire, agent, executor))


def kill(agent: Agent, executor: Executor, policy: pb.KillPolicy) -> None:
    stop(agent, executor, _grace(policy, executor.kill_grace))


def stop(agent: Agent, executor: Executor, grace: float, cause: KillCause | None = None) -> None:
    if executor.termination:
        runs.kill_within(agent, executor, grace)
        return
    _terminate(agent, executor, Termination(pb.TASK_KILLED), grace, cause)
    if Capability.TASK_KILLING_STATE in executor.framework.capabilities:
        _generate_update(agent, executor, pb.TASK_KILLING)


def on_process(agent: Agent, executor: Executor, report: ProcessReport) -> None:
    if report.pid or not report.running:
        executor.runs_after = None
    if report.pid > 0 and not executor.pid:
        executor.pid = report.pid
        # A command that has ended already is still reported as TASK_RUNNING first, unless it may skip states.
        if report.running or _is_in(executor, pb.TASK_STARTING):
            _on_started(agent, executor)
    if report.ended_by_itself:
        _forget_kill(executor)
    if report.running:
        if executor.checks and executor.pid and not executor.checkers and not executor.termination:
            checks.start(agent, executor, on_unhealthy=partial(stop, agent, executor, executor.kill_grace))
    elif report.limitation:
        _finish(agent, executor, terminations.by_limit(executor, report), report)
    elif executor.termination and (report.is_dropped or (report.status is not None and not report.pid)):
        termination = executor.termination._replace(message="Killed before its command started")
        _finish(agent, executor, termination, report, as_executor=True)
    elif report.status is None:
        _finish(agent, executor, terminations.without_status(report), report)
    else:
        _finish(agent, executor, _termination(executor, report.status, report.error), report, as_executor=True)


def _forget_kill(executor: Executor) -> None:
    """A kill that came after the command's exit must not hide that outcome, or its framework might run it again."""
    executor.termination = None
    for task in executor.tasks.values():
        task.cause = None


def _finish(
    agent: Agent, executor: Executor, termination: Termination, report: ProcessReport, *, as_executor: bool = False
) -> None:
    used = pb.TaskStatus(peak_memory_bytes=report.peak_memory or None, slot_seconds=report.seconds or None)
    if executor.pid and _is_in(executor, pb.TASK_STAGING):  # Asking for these would cost more than so brief a task.
        used.log_bytes.extend(agent.host.log_sizes(executor.run) or ())
    termination = termination._replace(details=termination.details + used.SerializePartialToString())
    runs.finish(agent, executor, termination, report.status, as_executor=as_executor)


def _on_started(agent: Agent, executor: Executor) -> None:
    if executor.time_limit and not executor.termination:
        executor.expires_at = agent.clock.time() + executor.time_limit
        watch(agent, executor)
    checkpoints.save_executor(agent, executor)
    if _is_in(executor, pb.TASK_STAGING, pb.TASK_STARTING):
        _generate_update(agent, executor, pb.TASK_RUNNING)


def _is_in(executor: Executor, *states: int) -> bool:
    return all(task.state in states for task in executor.tasks.values())


def _termination(executor: Executor, status: int, why_stopped: str) -> Termination:
    message = f"Command {terminations.describe_end(executor, status)}"
    if executor.is_docker:
        message = f"Container exited with status {terminations.shell_code(status)}"
    if executor.termination:
        return executor.termination._replace(message=message)
    if why_stopped:
        return Termination(pb.TASK_KILLED, None, f"{message}; {why_stopped}")
    return Termination(pb.TASK_FAILED if status else pb.TASK_FINISHED, None, message)


def _expire(agent: Agent, executor: Executor) -> None:
    cause = KillCause(f"it ran for longer than its time limit of {format_time(executor.time_limit)}")
    _terminate(agent, executor, Termination(pb.TASK_FAILED, pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED), 0, cause)


def _terminate(
    agent: Agent, executor: Executor, termination: Termination, grace: float, cause: KillCause | None
) -> None:
    for task in executor.tasks.values():
        updates.set_kill_cause(agent, task, cause)
    executor.termination = termination
    runs.kill_within(agent, executor, grace)
    agent.signal(executor.name, signal.SIGTERM)


def _generate_update(agent: Agent, executor: Executor, state: int) -> None:
    for task in executor.tasks.values():
        updates.generate(agent, task, state, as_executor=True)


def _grace(policy: pb.KillPolicy, default: float) -> float:
    return runs.seconds_in(policy.grace_period) if policy.HasField("grace_period") else default
