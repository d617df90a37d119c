"""Agents that go away.

An agent whose link closes is disconnected: it gets no offers, and checkpointed tasks wait for it. One that stays silent
becomes unreachable, and may still return. One that unregisters, or whose address a new agent takes, is removed. One
that an operator marks gone is shut down if it ever returns.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import structlog

from offerd.master import events
from offerd.master.agents.losses import prune_losses, record_loss, record_removal
from offerd.master.operations.status_updates import abandon_operations
from offerd.master.state.lifecycle import AgentChange, AgentState
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Capability, Task, TaskState
from offerd.master.tasks import accounting
from offerd.master.tasks.statuses import Reason
from offerd.model.errors import NotFoundError, OfferdError
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job

_FORGOTTEN = "Agent is forgotten, as it did not return"

log = structlog.get_logger()


class RemovalOutcome(NamedTuple):
    """What frameworks are told of their tasks and operations on an agent that goes away."""

    agent_state: AgentState  # The agent's state while frameworks are being told.
    task_state: TaskState
    reason: Reason
    operation_state: pb.OperationState.ValueType


_Reasons = pb.TaskStatus
DISCONNECTED = RemovalOutcome(
    AgentState.DISCONNECTED, pb.TASK_LOST, _Reasons.REASON_AGENT_DISCONNECTED, pb.OPERATION_UNREACHABLE
)
UNREACHABLE = RemovalOutcome(
    AgentState.MARKING_UNREACHABLE, pb.TASK_UNREACHABLE, _Reasons.REASON_AGENT_REMOVED, pb.OPERATION_UNREACHABLE
)
REMOVED = RemovalOutcome(
    AgentState.REMOVING, pb.TASK_LOST, _Reasons.REASON_AGENT_REMOVED, pb.OPERATION_GONE_BY_OPERATOR
)
GONE = RemovalOutcome(
    AgentState.MARKING_GONE,
    pb.TASK_GONE_BY_OPERATOR,
    _Reasons.REASON_AGENT_REMOVED_BY_OPERATOR,
    pb.OPERATION_GONE_BY_OPERATOR,
)


def on_pong(master: Master, sender: str, message: internal.PongSlaveMessage) -> None:
    if agent := master.agents.at(sender):
        agent.unanswered_pings = 0


def on_unregister(master: Master, sender: str, message: internal.UnregisterSlaveMessage) -> None:
    if agent := master.agents.sender(sender, message.slave_id.SerializeToString()):
        master.metrics.counts["slave_removals/reason_unregistered"] += 1
        remove_agent(master, agent.id, agent.hostname, "the agent unregistered")


def on_link_closed(master: Master, address: str) -> None:
    for agent in master.agents.at_address(address):
        if agent.connected:
            _disconnect(master, agent)


def on_silence(master: Master, agent: Agent) -> None:
    def if_still_silent() -> bool:
        is_silent = agent.unanswered_pings >= master.settings.max_agent_ping_timeouts
        return is_silent and _mark_unreachable(master, agent.id, "health check timed out")

    master.removal_limit.ask(agent.id, if_still_silent)


def give_up_on_recovered(master: Master, recovered: int) -> Iterator[None]:
    """Mark unreachable the agents that did not return in time after a failover, of `recovered` in all."""
    master.kills.without_agent.clear()
    missing = sorted(master.agents.recovered)
    if len(missing) > recovered * master.settings.recovery_agent_removal_limit:
        cause = f"{len(missing)} of {recovered} agents have not returned, which is over --recovery_agent_removal_limit."
        master.services.halt(OfferdError(f"{cause} Find out why, or raise the limit."))
        return

    def if_still_away(agent_id: bytes) -> bool:
        return agent_id in master.agents.recovered and _mark_unreachable(master, agent_id, "it did not return")

    for agent_id in missing:
        master.removal_limit.ask(agent_id, partial(if_still_away, agent_id))
        yield


def remove_agent(master: Master, agent_id: bytes, hostname: str, cause: str) -> None:
    master.agents.advance(agent_id, AgentChange.REMOVED)
    record_removal(master, agent_id, cause)
    master.registry.forget(agent_id)
    _begin_removal(master, agent_id, REMOVED, f"Agent {hostname} removed: {cause}")


def mark_gone(master: Master, agent_id: str) -> None:
    key, registry = ids.encode(agent_id), master.registry
    if key in registry.gone:
        return
    if not registry.has_agent(key):
        raise NotFoundError(f"Agent '{agent_id}' not found")
    pid = agent.pid if (agent := master.agents.get(key)) and not agent.removed else None
    master.agents.advance(key, AgentChange.MARKED_GONE)
    record_loss(master, key, "an operator or a drain marked it gone")
    registry.forget(key)
    registry.gone.put(key, master.now())
    if pid:
        shut_down(master, pid, "Agent has been marked gone")
    _begin_removal(master, key, GONE, "Agent has been marked gone")


def shut_down(master: Master, pid: str, cause: str) -> None:
    """Tell an agent to shut down. It then kills its tasks, so this waits until the cause is durable."""
    log.warning("shutting an agent down", pid=pid, reason=cause)
    master.store.when_durable(partial(master.tell, pid, internal.ShutdownMessage(message=cause)))


def prune_registry(master: Master) -> Iterator[None]:
    """Forget the oldest unreachable and gone agents, and schedule the next pruning."""
    settings = master.settings
    master.clock.call_later(settings.registry_gc_interval, master.backlog.begin, prune_registry(master))
    too_old = (master.clock.time() - settings.registry_max_agent_age) * 1e9
    for table in (master.registry.unreachable, master.registry.gone):
        dated = []
        for agent_id, since in list(table.encoded.items()):
            dated.append((pb.TimeInfo.FromString(since).nanoseconds, agent_id, since))
            yield
        for newer, (nanoseconds, agent_id, since) in enumerate(sorted(dated, reverse=True)):
            is_unchanged = table.encoded.get(agent_id) == since
            if is_unchanged and (nanoseconds < too_old or newer >= settings.registry_max_agent_count):
                master.agents.advance(agent_id, AgentChange.PRUNED)
                master.registry.forget(agent_id)
                master.registry.losses.discard(agent_id)
                accounting.forget_unreachable(master, agent_id, pb.TASK_UNKNOWN, _FORGOTTEN)
            yield
    yield from prune_losses(master, too_old)


def _disconnect(master: Master, agent: Agent) -> None:
    log.info("agent disconnected", agent_id=ids.text(agent.id), pid=agent.pid)
    master.agents.advance(agent.id, AgentChange.LINK_CLOSED)
    record_loss(master, agent.id, "its connection to the master closed")
    master.allocator.deactivate_agent(agent.account)
    message = f"Agent {agent.hostname} disconnected; a task whose framework does not checkpoint ends with its agent"
    for task in [task for task in agent.tasks.values() if not task.framework.info.checkpoint]:
        _end_task(master, task, DISCONNECTED, message)
    for executor in agent.all_executors():
        if not executor.framework.info.checkpoint:
            accounting.remove_executor(master, executor)

    def if_still_away() -> bool:
        return not agent.connected and _mark_unreachable(master, agent.id, "agent did not reconnect")

    timeout = master.settings.agent_reregister_timeout
    agent.return_timer = master.clock.call_later(timeout, master.removal_limit.ask, agent.id, if_still_away)


def _mark_unreachable(master: Master, agent_id: bytes, cause: str) -> bool:
    if agent_id not in master.registry.agents or master.agents.is_in_transition(agent_id):
        return False
    master.agents.advance(agent_id, AgentChange.TIMED_OUT)
    is_recovered = agent_id in master.agents.recovered
    record_loss(master, agent_id, "it did not report to a new master" if is_recovered else "it stopped answering")
    master.registry.agents.discard(agent_id)
    master.registry.unreachable.put(agent_id, master.now())
    master.metrics.counts["slave_removals/reason_unhealthy"] += 1
    master.metrics.counts["recovery_slave_removals"] += is_recovered
    _begin_removal(master, agent_id, UNREACHABLE, cause)
    return True


def _begin_removal(master: Master, agent_id: bytes, outcome: RemovalOutcome, message: str) -> None:
    """Stop offering the agent now. Frameworks are told of the removal once the registry has it."""
    if agent := master.agents.get(agent_id):
        if agent.return_timer:
            agent.return_timer.cancel()
        agent.return_timer = None
        master.allocator.deactivate_agent(agent.account)
    since = master.registry.unreachable.get(agent_id)
    steps = _finish_removal(master, agent_id, outcome, message, since)
    master.store.when_durable(partial(master.backlog.in_order, agent_id, steps))


def _finish_removal(
    master: Master, agent_id: bytes, outcome: RemovalOutcome, message: str, since: pb.TimeInfo | None
) -> Job:
    """Tell frameworks what became of their work, and drop the agent's record. `since` is set if it is unreachable."""
    for task in list(master.agents.unreachable_tasks.get(agent_id, ())):
        if task.framework.unreachable_tasks.get(task.id) is task:
            _declare(master, task, outcome, message)
            accounting.complete_unreachable(master, task)
            yield None
    if agent := master.agents.get(agent_id):
        for key, task in list(agent.tasks.items()):
            if key in agent.tasks:
                _end_task(master, task, outcome, message, since)
                yield None
        yield from abandon_operations(master, agent, outcome.operation_state, message)
        for executor in agent.all_executors():
            accounting.remove_executor(master, executor)
        del master.agents[agent_id]
        master.allocator.remove_agent(agent.account)
        del agent.account  # The two refer to each other, and old cycles are seldom collected.
        master.agents.move(agent, "")
        master.subscribers.publish("AGENT_REMOVED", agent_id=agent_id)
    if master.agents.state_of(agent_id) is outcome.agent_state:  # Otherwise it was marked gone meanwhile.
        master.agents.advance(agent_id, AgentChange.REMOVAL_FINISHED)
    if agent or agent_id in master.agents.recovered:
        log.warning("agent lost", agent_id=ids.text(agent_id), reason=message)
        master.agents.recovered.discard(agent_id)
        master.metrics.counts["slave_removals"] += 1
        event = events.failure(pb.AgentID.FromString(agent_id))
        for framework in master.frameworks.values():
            framework.send(event)


def _end_task(
    master: Master, task: Task, outcome: RemovalOutcome, message: str, since: pb.TimeInfo | None = None
) -> None:
    if task.state in TERMINAL_TASK_STATES:  # The task has ended already, so its real end is told.
        outcome, since = outcome._replace(task_state=task.state), None
    _declare(master, task, outcome, message, since)
    if since is None:
        accounting.complete_task(master, task)
    else:
        accounting.remove_task(master, task)
        accounting.list_unreachable(master, task)


def _declare(
    master: Master, task: Task, outcome: RemovalOutcome, message: str, since: pb.TimeInfo | None = None
) -> None:
    gets_task_lost = outcome is GONE and Capability.PARTITION_AWARE not in task.framework.capabilities
    reason = REMOVED.reason if gets_task_lost else outcome.reason
    accounting.declare_state(master, task, outcome.task_state, reason, message, since)
