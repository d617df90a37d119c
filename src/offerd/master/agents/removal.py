"""Agents that go away.

An agent whose link closes is disconnected: it gets no offers, and checkpointed tasks wait for it. One that stays silent
becomes unreachable, and may still return. One that says goodbye, or whose address a new agent takes, is removed. One
that an operator marks gone is shut down if it ever returns.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import structlog

from offerd.master import events
from offerd.master.operations.status_updates import abandon_operations
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Capability, Task, TaskState
from offerd.master.tasks.accounting import complete_task, declare, remove_executor, remove_task
from offerd.master.tasks.statuses import Reason
from offerd.master.tasks.unreachable import complete_unreachable, forget_unreachable, list_unreachable
from offerd.model.errors import NotFoundError, OfferdError
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job

log = structlog.get_logger()


class RemovalOutcome(NamedTuple):
    """What frameworks are told of the work on an agent."""

    task_state: TaskState
    reason: Reason
    operation_state: pb.OperationState.ValueType


_Reasons = pb.TaskStatus
DISCONNECTED = RemovalOutcome(pb.TASK_LOST, _Reasons.REASON_AGENT_DISCONNECTED, pb.OPERATION_UNREACHABLE)
UNREACHABLE = RemovalOutcome(pb.TASK_UNREACHABLE, _Reasons.REASON_AGENT_REMOVED, pb.OPERATION_UNREACHABLE)
REMOVED = RemovalOutcome(pb.TASK_LOST, _Reasons.REASON_AGENT_REMOVED, pb.OPERATION_GONE_BY_OPERATOR)
GONE = RemovalOutcome(
    pb.TASK_GONE_BY_OPERATOR, _Reasons.REASON_AGENT_REMOVED_BY_OPERATOR, pb.OPERATION_GONE_BY_OPERATOR
)


def on_pong(master: Master, sender: str, message: internal.PongSlaveMessage) -> None:
    if agent := master.agent_at(sender):
        agent.unanswered_pings = 0


def on_unregister(master: Master, sender: str, message: internal.UnregisterSlaveMessage) -> None:
    if agent := master.agent_sending(sender, message.slave_id.SerializeToString()):
        master.counts["slave_removals/reason_unregistered"] += 1
        remove_agent(master, agent, "the agent unregistered")


def on_link_closed(master: Master, address: str) -> None:
    for agent in master.agents_by_address.get(address, {}).values():
        if agent.connected:
            _disconnect(master, agent)


def on_silence(master: Master, agent: Agent) -> None:
    def if_still_silent() -> bool:
        is_silent = agent.unanswered_pings >= master.settings.max_agent_ping_timeouts
        return is_silent and _mark_unreachable(master, agent.id, "health check timed out")

    master.removal_limit.ask(agent.id, if_still_silent)


def give_up_on_awaited(master: Master, admitted: int) -> Iterator[None]:
    """The time for agents to return after a failover is over."""
    master.kills_without_agent.clear()
    missing = sorted(master.awaited_agents)
    if len(missing) > admitted * master.settings.recovery_agent_removal_limit:
        cause = f"{len(missing)} of {admitted} agents have not returned, which is over --recovery_agent_removal_limit."
        master.halt(OfferdError(f"{cause} Find out why, or raise the limit."))
        return

    def if_still_away(agent_id: bytes) -> bool:
        return agent_id in master.awaited_agents and _mark_unreachable(master, agent_id, "it did not return")

    for agent_id in missing:
        master.removal_limit.ask(agent_id, partial(if_still_away, agent_id))
        yield


def remove_agent(master: Master, agent: Agent, cause: str) -> None:
    master.registry.forget(agent.id)
    _leave(master, agent.id, REMOVED, f"Agent {agent.hostname} removed: {cause}")


def mark_gone(master: Master, agent_id: str) -> None:
    key, registry = ids.encode(agent_id), master.registry
    if key in registry.gone:
        return
    if not registry.has_agent(key):
        raise NotFoundError(f"Agent '{agent_id}' not found")
    registry.forget(key)
    registry.gone.put(key, master.now())
    if (agent := master.agents.get(key)) and not agent.removed:
        shut_down(master, agent.pid, "Agent has been marked gone")
    _leave(master, key, GONE, "Agent has been marked gone")


def shut_down(master: Master, pid: str, cause: str) -> None:
    """The agent kills its tasks, so what leads to that must be durable first."""
    log.warning("shutting an agent down", pid=pid, reason=cause)
    master.store.when_durable(partial(master.tell, pid, internal.ShutdownMessage(message=cause)))


def prune_registry(master: Master) -> Iterator[None]:
    """Forget the oldest unreachable and gone agents, and come back later."""
    settings = master.settings
    master.clock.call_later(settings.registry_gc_interval, master.spread, prune_registry(master))
    too_old = (master.clock.time() - settings.registry_max_agent_age) * 1e9
    for table in (master.registry.unreachable, master.registry.gone):
        dated = []
        for agent_id, since in list(table.encoded.items()):
            dated.append((pb.TimeInfo.FromString(since).nanoseconds, agent_id, since))
            yield
        for newer, (nanoseconds, agent_id, since) in enumerate(sorted(dated, reverse=True)):
            is_unchanged = table.encoded.get(agent_id) == since
            if is_unchanged and (nanoseconds < too_old or newer >= settings.registry_max_agent_count):
                master.registry.forget(agent_id)
                forget_unreachable(master, agent_id, pb.TASK_UNKNOWN, "Agent is forgotten, as it did not return")
            yield


def _disconnect(master: Master, agent: Agent) -> None:
    log.info("agent disconnected", agent_id=ids.text(agent.id), pid=agent.pid)
    agent.connected = False
    master.allocator.deactivate_agent(agent.account)
    master.stale_agents.add(agent)
    message = f"Agent {agent.hostname} disconnected; a task whose framework does not checkpoint ends with its agent"
    for task in [task for task in agent.tasks.values() if not task.framework.info.checkpoint]:
        _end(master, task, DISCONNECTED, message)
    for executor in agent.all_executors():
        if not executor.framework.info.checkpoint:
            remove_executor(master, executor)

    def if_still_away() -> bool:
        return not agent.connected and _mark_unreachable(master, agent.id, "agent did not reconnect")

    timeout = master.settings.agent_reregister_timeout
    agent.return_timer = master.clock.call_later(timeout, master.removal_limit.ask, agent.id, if_still_away)


def _mark_unreachable(master: Master, agent_id: bytes, cause: str) -> bool:
    if agent_id not in master.registry.agents or agent_id in master.agents_in_transit:
        return False
    master.registry.agents.discard(agent_id)
    master.registry.unreachable.put(agent_id, master.now())
    master.counts["slave_removals/reason_unhealthy"] += 1
    master.counts["recovery_slave_removals"] += agent_id in master.awaited_agents
    _leave(master, agent_id, UNREACHABLE, cause)
    return True


def _leave(master: Master, agent_id: bytes, fate: RemovalOutcome, message: str) -> None:
    """Nothing more is sent to the agent or taken from it. Frameworks hear of that once the registry has it."""
    if (agent := master.agents.get(agent_id)) and not agent.removed:
        if agent.return_timer:
            agent.return_timer.cancel()
        agent.removed, agent.connected, agent.return_timer = True, False, None
        master.allocator.deactivate_agent(agent.account)
    master.agents_in_transit.add(agent_id)
    since = master.registry.unreachable.get(agent_id)
    steps = _write_off(master, agent_id, fate, message, since)
    master.store.when_durable(partial(master.backlog.in_order, agent_id, steps))


def _write_off(master: Master, agent_id: bytes, fate: RemovalOutcome, message: str, since: pb.TimeInfo | None) -> Job:
    for task in list(master.unreachable_tasks.get(agent_id, ())):
        if task.framework.unreachable_tasks.get(task.id) is task:
            _declare(master, task, fate, message)
            complete_unreachable(master, task)
            yield None
    if agent := master.agents.get(agent_id):
        for key, task in list(agent.tasks.items()):
            if key in agent.tasks:
                _end(master, task, fate, message, since)
                yield None
        yield from abandon_operations(master, agent, fate.operation_state, message)
        for executor in agent.all_executors():
            remove_executor(master, executor)
        del master.agents[agent_id]
        master.allocator.remove_agent(agent.account)
        del agent.account  # The two refer to each other, and old cycles are never collected.
        master.move_agent(agent, "")
        master.stale_agents.discard(agent)
        master.watchers.agent_removed(agent_id)
    master.agents_in_transit.discard(agent_id)
    if agent or agent_id in master.awaited_agents:
        log.warning("agent lost", agent_id=ids.text(agent_id), reason=message)
        master.awaited_agents.discard(agent_id)
        master.counts["slave_removals"] += 1
        event = events.failure(pb.AgentID.FromString(agent_id))
        for framework in master.frameworks.values():
            framework.send(event)


def _end(master: Master, task: Task, fate: RemovalOutcome, message: str, since: pb.TimeInfo | None = None) -> None:
    if task.state in TERMINAL_TASK_STATES:  # Its end is known, and only waited its turn to be told.
        fate, since = fate._replace(task_state=task.state), None
    _declare(master, task, fate, message, since)
    if since is None:
        complete_task(master, task)
    else:
        remove_task(master, task)
        list_unreachable(master, task)


def _declare(master: Master, task: Task, fate: RemovalOutcome, message: str, since: pb.TimeInfo | None = None) -> None:
    is_plain = fate is GONE and Capability.PARTITION_AWARE not in task.framework.capabilities
    reason = REMOVED.reason if is_plain else fate.reason
    declare(master, task, fate.task_state, reason, message, since)
