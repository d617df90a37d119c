"""Custom executors: their start, their events and their end. `executor_calls` takes what they send."""

from offerd.agent import updates
from offerd.agent.durations import format_duration
from offerd.agent.executors import runs
from offerd.agent.executors.environment import command_for, variables_of
from offerd.agent.host import ProcessReport
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Delivery, Executor, ExecutorPhase, Task, Verdict
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Event

# An executor may write its last update and exit without waiting for the answer. The update must win that race.
LAST_WORDS_SECONDS = 0.05
SHUTDOWN_EVENT = Event(type=Event.SHUTDOWN).SerializeToString()


def start(agent: Agent, executor: Executor, info: pb.ExecutorInfo) -> None:
    executor.variables = variables_of(info.command)
    runs.start(agent, executor, command_for(agent, executor, info))
    timeout = agent.config.executor_registration_timeout
    reason = pb.TaskStatus.REASON_EXECUTOR_REGISTRATION_TIMEOUT
    verdict = Verdict(pb.TASK_FAILED, reason, f"Executor did not register within {format_duration(timeout)}")
    executor.set_timer(agent.clock.call_later(timeout, _give_up, agent, executor, verdict))


def expect_back(agent: Agent, executor: Executor) -> None:
    """After a restart of the agent. One on the v1 API keeps calling, and one on the v0 driver waits to be called."""
    if executor.driver:
        agent.send(internal.ReconnectExecutorMessage(slave_id=pb.AgentID(value=agent.id)), to=executor.driver)
    if executor.kill_at is not None:
        runs.kill_within(agent, executor, executor.kill_at - agent.clock.time())
        return
    executor.phase = ExecutorPhase.REGISTERING
    timeout = agent.config.executor_reregistration_timeout
    reason = pb.TaskStatus.REASON_EXECUTOR_REREGISTRATION_TIMEOUT
    verdict = Verdict(pb.TASK_GONE, reason, f"Executor did not reregister within {format_duration(timeout)}")
    executor.set_timer(agent.clock.call_later(timeout, _give_up, agent, executor, verdict))


def _give_up(agent: Agent, executor: Executor, verdict: Verdict) -> None:
    executor.verdict = verdict
    runs.kill_within(agent, executor, 0)


def tell(agent: Agent, executor: Executor, event: bytes) -> None:
    if executor.stream:
        agent.when_durable(executor.stream.send, event)


def deliver(agent: Agent, executor: Executor, delivery: Delivery) -> None:
    if executor.phase is ExecutorPhase.RUNNING:
        tell(agent, executor, delivery.event)
    else:
        executor.queue |= {task.id: delivery for task in delivery.tasks}


def kill(agent: Agent, executor: Executor, task: Task, policy: pb.KillPolicy | None) -> None:
    if delivery := executor.queue.get(task.id):
        for member in delivery.tasks:
            updates.announce(agent, member, runs.killed_before_delivery(delivery.tasks))
    elif executor.phase is ExecutorPhase.RUNNING:
        order = Event.Kill(task_id=pb.TaskID(value=task.id), kill_policy=policy)
        tell(agent, executor, Event(type=Event.KILL, kill=order).SerializeToString())


def shut_down(agent: Agent, executor: Executor) -> None:
    if executor.phase is not ExecutorPhase.TERMINATING:
        runs.kill_within(agent, executor, executor.shutdown_grace)
        tell(agent, executor, SHUTDOWN_EVENT)


def on_process(agent: Agent, executor: Executor, report: ProcessReport) -> None:
    if report.running:
        executor.pid = report.pid
        checkpoints.save_executor(agent, executor)
    elif executor.stream and executor.tasks:
        # Not the executor's own timer, which a call or a kill could replace.
        agent.clock.call_later(LAST_WORDS_SECONDS, _ended, agent, executor, report)
    else:
        _ended(agent, executor, report)


def _ended(agent: Agent, executor: Executor, report: ProcessReport) -> None:
    if executor.phase is not ExecutorPhase.TERMINATED:
        runs.finish(agent, executor, _verdict(agent, executor, report), report.status)


def _verdict(agent: Agent, executor: Executor, report: ProcessReport) -> Verdict:
    if report.limitation:
        return runs.verdict_of_limitation(executor, report)
    if report.status is None:
        return runs.verdict_without_status(report)
    message = f"Executor terminated: it {runs.describe_end(executor, report.status)}"
    verdict = executor.verdict or Verdict(pb.TASK_FAILED, pb.TaskStatus.REASON_EXECUTOR_TERMINATED, message)
    stderr = agent.host.stderr_tail(executor.run) if executor.tasks else ""
    details = [verdict.message, report.error, stderr and f"its stderr ends with: {stderr}"]
    return verdict._replace(message="; ".join(filter(None, details)))
