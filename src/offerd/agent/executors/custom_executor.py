"""Custom executors: their start, their events and their end. `executor_calls.py` handles their calls."""

from offerd.agent import updates
from offerd.agent.executors import runs, terminations
from offerd.agent.executors.environment import process_spec, variables_of
from offerd.agent.host import ProcessReport
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorEvent, ExecutorPhase, TaskEvent
from offerd.agent.state.records import Executor, QueuedLaunch, Task, Termination
from offerd.model.parsers import format_duration
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event

# An executor may write its last update and exit without waiting for the answer. The update must win that race.
LAST_UPDATE_SECONDS = 0.05
SHUTDOWN_EVENT = Event(type=Event.SHUTDOWN).SerializeToString()


def start(agent: Agent, executor: Executor, info: pb.ExecutorInfo, *, may_run_as_root: bool) -> None:
    executor.variables = variables_of(info.command)
    checkpoints.save_executor(agent, executor)
    agent.launch(executor, process_spec(agent, executor, info, may_run_as_root=may_run_as_root))
    timeout = agent.config.executor_registration_timeout
    reason = pb.TaskStatus.REASON_EXECUTOR_REGISTRATION_TIMEOUT
    termination = Termination(pb.TASK_FAILED, reason, f"Executor did not register within {format_duration(timeout)}")
    executor.set_timer(agent.clock.call_later(timeout, _give_up, agent, executor, termination))


def await_reregistration(agent: Agent, executor: Executor) -> None:
    """After a restart of the agent, wait for the executor. A v1 executor redials, and a v0 driver must be called."""
    executor.transition(ExecutorEvent.AGENT_RESTARTED)
    if executor.driver:
        agent.send(internal.ReconnectExecutorMessage(slave_id=pb.AgentID(value=agent.id)), to=executor.driver)
    if executor.kill_at is not None:
        runs.kill_within(agent, executor, executor.kill_at - agent.clock.time())
        return
    timeout = agent.config.executor_reregistration_timeout
    reason = pb.TaskStatus.REASON_EXECUTOR_REREGISTRATION_TIMEOUT
    termination = Termination(pb.TASK_GONE, reason, f"Executor did not reregister within {format_duration(timeout)}")
    executor.set_timer(agent.clock.call_later(timeout, _give_up, agent, executor, termination))


def _give_up(agent: Agent, executor: Executor, termination: Termination) -> None:
    executor.termination = termination
    runs.kill_within(agent, executor, 0)


def send_event(agent: Agent, executor: Executor, event: bytes) -> None:
    if executor.stream:
        agent.when_durable(executor.stream.send, event)


def deliver(agent: Agent, executor: Executor, launch: QueuedLaunch) -> None:
    """Send a task or a group to the executor, or queue it until the executor subscribes."""
    if executor.phase is ExecutorPhase.RUNNING:
        for task in launch.tasks:
            task.transition(TaskEvent.DELIVERED)
        send_event(agent, executor, launch.event)
    else:
        for task in launch.tasks:
            task.transition(TaskEvent.QUEUED)
            executor.queue[task.id] = launch


def kill(agent: Agent, executor: Executor, task: Task, policy: pb.KillPolicy | None) -> None:
    if queued := executor.queue.get(task.id):
        for member in queued.tasks:
            updates.generate(agent, member, *terminations.killed_before_delivery(queued.tasks))
    elif executor.phase is ExecutorPhase.RUNNING:
        order = Event.Kill(task_id=pb.TaskID(value=task.id), kill_policy=policy)
        send_event(agent, executor, Event(type=Event.KILL, kill=order).SerializeToString())


def shut_down(agent: Agent, executor: Executor) -> None:
    if executor.phase is not ExecutorPhase.TERMINATING:
        runs.kill_within(agent, executor, executor.shutdown_grace)
        send_event(agent, executor, SHUTDOWN_EVENT)


def on_process(agent: Agent, executor: Executor, report: ProcessReport) -> None:
    if report.running:
        executor.pid = report.pid
        checkpoints.save_executor(agent, executor)
    elif executor.stream and executor.tasks:
        # This does not use the executor's own timer, which a call or a kill could replace.
        agent.clock.call_later(LAST_UPDATE_SECONDS, _ended, agent, executor, report)
    else:
        _ended(agent, executor, report)


def _ended(agent: Agent, executor: Executor, report: ProcessReport) -> None:
    if executor.phase is not ExecutorPhase.TERMINATED:
        runs.finish(agent, executor, _termination(agent, executor, report), report.status)


def _termination(agent: Agent, executor: Executor, report: ProcessReport) -> Termination:
    if report.limitation:
        return terminations.by_limit(executor, report)
    if report.status is None:
        return terminations.without_status(report)
    message = f"Executor terminated: it {terminations.describe_end(executor, report.status)}"
    termination = executor.termination or Termination(pb.TASK_FAILED, pb.TaskStatus.REASON_EXECUTOR_TERMINATED, message)
    stderr = agent.host.stderr_tail(executor.run) if executor.tasks else ""
    details = [termination.message, report.error, stderr and f"its stderr ends with: {stderr}"]
    return termination._replace(message="; ".join(filter(None, details)))
