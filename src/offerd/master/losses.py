"""Agents that go away.

An agent whose link closes is disconnected: it gets no offers, and checkpointed tasks wait for it. One that stays silent
becomes unreachable, and may still return. One that says goodbye, or whose address a new agent takes, is removed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import structlog

from offerd.master import events
from offerd.master.feedback import abandon_operations
from offerd.master.records import Agent, Task, TaskState
from offerd.master.state import Master
from offerd.master.tasks import Reason, complete_task, declare, remove_executor, remove_task
from offerd.model.states import TERMINAL_TASK_STATES
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

AGENT_REMOVED = pb.TaskStatus.REASON_AGENT_REMOVED

log = structlog.get_logger()


def on_pong(master: Master, sender: str, message: internal.PongSlaveMessage) -> None:
    if agent := master.agent_at(sender):
        agent.unanswered_pings = 0


def on_unregister(master: Master, sender: str, message: internal.UnregisterSlaveMessage) -> None:
    agent = master.agent_sending(sender, message.slave_id.SerializeToString())
    if agent and agent.id not in master.agents_in_transit:
        remove_agent(master, agent, "the agent unregistered")


def on_link_closed(master: Master, address: str) -> None:
    for agent in master.agents_by_address.get(address, {}).values():
        if agent.connected:
            _disconnect(master, agent)


def remove_agent(master: Master, agent: Agent, cause: str) -> None:
    master.registry.agents.discard(agent.id)
    message = f"Agent {agent.hostname} removed: {cause}"
    _leave(master, agent, lambda: _write_off(master, agent, pb.TASK_LOST, pb.OPERATION_GONE_BY_OPERATOR, message))


def mark_unreachable(master: Master, agent: Agent, cause: str) -> None:
    if agent.removed or agent.id in master.agents_in_transit:
        return
    since = _store_unreachable(master, agent.id)

    def stored() -> None:
        _write_off(master, agent, pb.TASK_UNREACHABLE, pb.OPERATION_UNREACHABLE, cause, unreachable_time=since)

    _leave(master, agent, stored)


def give_up_on_awaited(master: Master) -> Iterator[None]:
    """The time for agents to return after a failover is over."""
    for agent_id in list(master.awaited_agents):
        if agent_id in master.awaited_agents and agent_id not in master.agents_in_transit:
            _store_unreachable(master, agent_id)
            master.agents_in_transit.add(agent_id)
            master.store.when_durable(partial(_announce, master, agent_id, "it did not return after a failover"))
        yield


def forget_unreachable_tasks(master: Master, agent_id: bytes) -> None:
    for task in master.unreachable_tasks.pop(agent_id, ()):
        if task.framework.unreachable_tasks.get(task.id) is task:
            del task.framework.unreachable_tasks[task.id]


def _disconnect(master: Master, agent: Agent) -> None:
    log.info("agent disconnected", id=ids.text(agent.id), pid=agent.pid)
    agent.connected = False
    master.allocator.deactivate_agent(agent.account)
    master.stale_agents.add(agent)
    # What is not checkpointed dies with the agent.
    reason, message = pb.TaskStatus.REASON_AGENT_DISCONNECTED, f"Agent {agent.hostname} disconnected"
    for task in [task for task in agent.tasks.values() if not task.framework.info.checkpoint]:
        _end(master, task, pb.TASK_LOST, reason, message)
    for executor in agent.all_executors():
        if not executor.framework.info.checkpoint:
            remove_executor(master, executor)
    timeout = master.settings.agent_reregister_timeout
    agent.return_timer = master.clock.call_later(timeout, mark_unreachable, master, agent, "agent did not reconnect")


def _store_unreachable(master: Master, agent_id: bytes) -> pb.TimeInfo:
    since = pb.TimeInfo(nanoseconds=int(master.clock.time() * 1e9))
    master.registry.agents.discard(agent_id)
    master.registry.unreachable.put(agent_id, since)
    return since


def _leave(master: Master, agent: Agent, when_stored: Callable[[], None]) -> None:
    """Nothing more is sent to the agent or taken from it. Frameworks hear of that once the registry has it."""
    if agent.return_timer:
        agent.return_timer.cancel()
    agent.removed, agent.connected, agent.return_timer = True, False, None
    master.allocator.deactivate_agent(agent.account)
    master.move_agent(agent, "")
    master.agents_in_transit.add(agent.id)
    master.store.when_durable(when_stored)


def _write_off(
    master: Master,
    agent: Agent,
    task_state: TaskState,
    operation_state: pb.OperationState.ValueType,
    message: str,
    reason: Reason = AGENT_REMOVED,
    **more: Any,
) -> None:
    for task in list(agent.tasks.values()):
        _end(master, task, task_state, reason, message, **more)
    for executor in agent.all_executors():
        remove_executor(master, executor)
    abandon_operations(master, agent, operation_state, message)
    master.allocator.remove_agent(agent.account)
    del agent.account  # The two refer to each other, and old cycles are never collected.
    del master.agents[agent.id]
    master.stale_agents.discard(agent)
    _announce(master, agent.id, message)


def _end(master: Master, task: Task, state: TaskState, reason: Reason, message: str, **more: Any) -> None:
    if task.state in TERMINAL_TASK_STATES:  # Its end is known, and only waited its turn to be told.
        state, more = task.state, {}
    declare(master, task, state, reason, message, **more)
    if state != pb.TASK_UNREACHABLE:
        complete_task(master, task)
        return
    remove_task(master, task)
    master.unreachable_tasks.setdefault(task.agent.id, []).append(task)
    listed = task.framework.unreachable_tasks
    listed[task.id] = task
    if len(listed) > master.settings.max_unreachable_tasks_per_framework:
        del listed[next(iter(listed))]


def _announce(master: Master, agent_id: bytes, cause: str) -> None:
    log.warning("agent lost", id=ids.text(agent_id), reason=cause)
    master.agents_in_transit.discard(agent_id)
    master.awaited_agents.discard(agent_id)
    event = events.failure(pb.AgentID.FromString(agent_id))
    for framework in master.frameworks.values():
        framework.send(event)
