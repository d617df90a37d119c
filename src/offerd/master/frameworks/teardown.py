"""Ends a framework: by a teardown, when its failover timeout runs out, or when too many are absent.

A framework without a scheduler always has a timer that removes it. A removal takes effect once the registry has it.
"""

from functools import partial

import structlog

from offerd.master import events
from offerd.master.operations.status_updates import release_operations
from offerd.master.state.lifecycle import FrameworkChange
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework, tenant_of
from offerd.master.tasks.accounting import complete_task, complete_unreachable, declare_state, remove_executor
from offerd.model.errors import InvalidError
from offerd.model.phrases import FRAMEWORK_REMOVED
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job

BY_ITSELF = "its scheduler tore it down"
_TOO_MANY_ABSENT = "its owner has too many frameworks with neither a scheduler nor tasks; it may subscribe again"

log = structlog.get_logger()


def tear_down(master: Master, framework_id: str) -> None:
    """Remove a framework at an operator's request."""
    if (framework := master.frameworks.get(ids.encode(framework_id))) is None:
        raise InvalidError(f"No framework found with specified ID '{framework_id}'")
    remove_framework(master, framework, "an operator tore it down")


def remove_framework(master: Master, framework: Framework, cause: str = BY_ITSELF) -> None:
    """Remove a framework for good. As in Mesos, its resources are free before its agents have killed its tasks."""
    removed = master.removed_frameworks
    if framework.id not in removed:
        removed.add(framework.id, tenant_of(framework.info), framework.has_work, master.now())
        master.registry.framework_owners.discard(framework.id)
        master.store.when_durable(partial(_remove, master, framework, cause))
        master.backlog.begin(removed.prune())


def shut_down_on(master: Master, agent: Agent, framework_id: pb.FrameworkID) -> None:
    if agent.connected:  # A disconnected agent is told when it returns.
        master.tell(agent.pid, internal.ShutdownFrameworkMessage(framework_id=framework_id))


def expire_in(master: Master, framework: Framework, seconds: float, cause: str) -> None:
    _stop_timer(framework)
    framework.expires_at = master.clock.time() + max(seconds, 0)
    framework.failover_timer = master.clock.call_later(max(seconds, 0), remove_framework, master, framework, cause)


def _stop_timer(framework: Framework) -> None:
    if framework.failover_timer:
        framework.failover_timer.cancel()
        framework.failover_timer = framework.expires_at = None


def drop_stream(master: Master, framework: Framework, last_event: bytes | None = None) -> None:
    _stop_timer(framework)
    master.absent_frameworks.discard(framework)
    if stream := framework.stream:
        framework.stream = None
        if last_event:
            stream.send(last_event)
        stream.close()
        master.backlog.begin(master.allocator.deactivate_framework_in_steps(framework.account))


def _remove(master: Master, framework: Framework, cause: str) -> None:
    is_told = framework.pid and cause != BY_ITSELF  # A v0 driver has no stream whose end it would notice.
    drop_stream(master, framework, events.error(FRAMEWORK_REMOVED) if is_told else None)
    framework.advance(FrameworkChange.REMOVAL_STORED)
    framework.unregistered_at = master.clock.time()
    del master.frameworks[framework.id]
    master.completed_frameworks.add(framework)
    log.info("framework removed", framework_id=ids.text(framework.id), tasks=len(framework.tasks), reason=cause)
    master.backlog.begin(_end_work(master, framework, cause))


def holds_nothing(master: Master, framework: Framework) -> bool:
    return not (framework.has_work or framework.operations or framework.id in master.removed_frameworks)


def forget_excess(master: Master) -> Job:
    """Forget absent frameworks until the rest are within their bound on memory."""
    while framework := master.absent_frameworks.pop_excess():
        if holds_nothing(master, framework):  # An agent may have returned with one of its tasks.
            _stop_timer(framework)
            framework.advance(FrameworkChange.FORGOTTEN)
            del master.frameworks[framework.id]
            master.registry.framework_owners.discard(framework.id)
            master.completed_frameworks.count_dropped_tasks(framework)
            log.warning("forgot a framework", framework_id=ids.text(framework.id), reason=_TOO_MANY_ABSENT)
            yield from _end_work(master, framework, _TOO_MANY_ABSENT)
        yield None


def _end_work(master: Master, framework: Framework, cause: str) -> Job:
    for agent in framework.agents():
        shut_down_on(master, agent, framework.info.id)
        yield None
    reason, message = pb.TaskStatus.REASON_FRAMEWORK_REMOVED, f"Framework {ids.text(framework.id)} removed; {cause}"
    for task in [*framework.tasks.values(), *framework.shadowed_tasks]:
        if task.agent.tasks.get((framework.id, task.id)) is task:
            declare_state(master, task, pb.TASK_KILLED, reason, message)
            complete_task(master, task)
        yield None
    while framework.unreachable_tasks:
        task = next(reversed(framework.unreachable_tasks.values()))
        declare_state(master, task, pb.TASK_KILLED, reason, message)
        complete_unreachable(master, task)
        yield None
    for executor in list(framework.executors):
        if executor in framework.executors:
            remove_executor(master, executor)
        yield None
    yield from release_operations(master, framework)
    yield from master.allocator.deactivate_framework_in_steps(framework.account)
    master.allocator.remove_framework(framework.account)
    master.subscribers.publish("FRAMEWORK_REMOVED", framework_info=framework.encoded_info)
