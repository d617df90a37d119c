"""A framework's life: subscription, failover to a new connection, and removal.

A framework without a scheduler always has a timer that removes it. A removal takes effect once the registry has it.
"""

from functools import partial

import structlog

from offerd.allocator import Subscription
from offerd.master import events
from offerd.master.operations.status_updates import adopt_operations, release_operations
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.master.tasks.accounting import complete_task, declare, remove_executor
from offerd.master.tasks.unreachable import complete_unreachable
from offerd.master.validation.authorization import authorize_roles
from offerd.master.validation.frameworks import check_change, check_framework, read_subscription
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.model.history import History
from offerd.model.services import EventStream
from offerd.model.tasks import FAILED_TASK_STATES
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job, finish

LOGGED_ROLES = 20
LARGE_INFO_BYTES = 64 << 10
MAX_HISTORY_BYTES = 32 << 20  # Of one framework's completed tasks.
BY_ITSELF = "its scheduler tore it down"

_REMOVED = "Framework has been removed"  # Marathon knows it by this very text.
_TOO_MANY_IDLE = "its owner has too many frameworks with neither a scheduler nor tasks; it may subscribe again"
_UPDATE_FRAMEWORK = internal.UpdateFrameworkMessage.DESCRIPTOR.full_name

log = structlog.get_logger()


def subscribe(
    master: Master,
    call: Call.Subscribe,
    stream: EventStream,
    pid: str = "",
    read: Subscription | InvalidError | None = None,
) -> Framework | None:
    """A refusal is an ERROR on the stream, which is then closed. `read` is from `read_subscription`, if called."""
    info = call.framework_info
    framework = master.frameworks.get(ids.encode(info.id.value))
    if framework:  # As in Mesos, a new scheduler's word on these two is ignored.
        info.user, info.checkpoint = framework.info.user, framework.info.checkpoint
    try:
        terms = _check(master, framework, call, read)
    except (InvalidError, ForbiddenError) as error:
        log.warning("refused a framework", name=info.name, reason=str(error))
        stream.send(events.error(str(error)))
        stream.close()
        return None
    master.counts["messages_reregister_framework" if info.id.value else "messages_register_framework"] += 1
    if not info.id.value:
        info.id.ParseFromString(master.new_framework_id())
    is_new = framework is None
    framework = framework or _add_framework(master, info)
    if pid and pid == framework.pid:  # A driver that repeats itself gets no error, and hears that its offers are void.
        deactivate(master, framework)
        _drop_stream(master, framework)
    else:
        _drop_stream(master, framework, events.error("Framework failed over"))
    master.allocator.deactivate_framework(framework.account)  # No offer of an earlier stream may outlast this.
    framework.stream, framework.pid = stream, pid
    framework.reregistered_at, framework.asked_at = master.clock.time(), master.clock.monotonic()
    if framework.recovered:
        framework.recovered, framework.registered_at = False, framework.reregistered_at
    framework.send(events.subscribed(info.id, master.info))
    _change(master, framework, call, terms)
    master.allocator.activate_framework(framework.account)
    framework.call_counts[Call.SUBSCRIBE] += 1
    master.watchers.framework_changed(framework, is_new)
    roles = ",".join(framework.roles[:LOGGED_ROLES])
    log.info("framework subscribed", framework_id=info.id.value, name=info.name, roles=roles)
    return framework


def update_framework(
    master: Master, framework: Framework, call: Call.UpdateFramework, read: Subscription | InvalidError | None = None
) -> None:
    if call.framework_info.id != framework.info.id:
        raise InvalidError("'framework_id' differs from 'update_framework.framework_info.id'")
    _change(master, framework, call, _check(master, framework, call, read))
    master.watchers.framework_changed(framework, is_new=False)


def recover_framework(master: Master, known: Framework | None, info: pb.FrameworkInfo) -> None:
    """It is known only from agents' reports, until it subscribes. Of their failover timeouts, the longest counts."""
    if known and info.failover_timeout <= known.info.failover_timeout:
        return
    if known:
        known.describe(info)
    framework = known or _add_framework(master, info)
    timeout = max(master.settings.min_recovered_timeout, info.failover_timeout)
    left = timeout - (master.clock.monotonic() - master.started_at_monotonic)
    _expire_in(master, framework, left, f"it did not subscribe within {timeout:g} seconds of the master's election")
    master.watchers.framework_changed(framework, is_new=not known)


def _add_framework(master: Master, info: pb.FrameworkInfo) -> Framework:
    framework_id = info.id.SerializeToString()
    account = master.allocator.add_framework(framework_id)
    framework = Framework(
        framework_id, account, History(master.settings.max_completed_tasks_per_framework, MAX_HISTORY_BYTES)
    )
    framework.describe(info)
    account.owner, account.name = framework, info.name
    master.frameworks[framework_id] = framework
    adopt_operations(master, framework)
    return framework


def deactivate(master: Master, framework: Framework) -> None:
    """It gets no more offers, and stays connected."""
    if framework.stream:
        master.allocator.deactivate_framework(framework.account)
        master.watchers.framework_changed(framework, is_new=False)


def disconnect(master: Master, framework: Framework) -> None:
    """Its tasks run on for its failover timeout."""
    _drop_stream(master, framework)
    timeout = max(framework.info.failover_timeout, 0)
    _expire_in(master, framework, timeout, f"its failover timeout of {timeout:g} seconds ran out")
    log.info("framework disconnected", framework_id=ids.text(framework.id), failover_timeout=timeout)
    if timeout and _is_idle(master, framework):
        master.idle_frameworks.add(framework)
        master.spread(_forget_excess(master))


def tear_down(master: Master, framework_id: str) -> None:
    """At an operator's request."""
    if (framework := master.frameworks.get(ids.encode(framework_id))) is None:
        raise InvalidError(f"No framework found with specified ID '{framework_id}'")
    remove_framework(master, framework, "an operator tore it down")


def remove_framework(master: Master, framework: Framework, cause: str = BY_ITSELF) -> None:
    """For good. Its agents kill its tasks, whose resources are free without waiting for that, as in Mesos."""
    removed = master.removed_frameworks
    if framework.id not in removed:
        removed.add(framework.info, framework.has_work, master.now())
        master.store.when_durable(partial(_remove, master, framework, cause))
        master.spread(removed.prune())


def tell_agent_of(master: Master, agent: Agent, framework: Framework, known: pb.FrameworkInfo | None = None) -> None:
    """Large details that it has already are left out. Those of several frameworks could be more than its link holds."""
    if len(framework.introduction) > LARGE_INFO_BYTES and known == framework.info:
        master.tell(agent.pid, internal.UpdateFrameworkMessage(framework_id=framework.info.id, pid=framework.pid))
    else:
        master.mailer.send(agent.pid, _UPDATE_FRAMEWORK, framework.introduction)


def shut_down_on(master: Master, agent: Agent, framework_id: pb.FrameworkID) -> None:
    if agent.connected:  # If not, it is told when it returns.
        master.tell(agent.pid, internal.ShutdownFrameworkMessage(framework_id=framework_id))


def _check(
    master: Master,
    framework: Framework | None,
    call: Call.Subscribe | Call.UpdateFramework,
    read: Subscription | InvalidError | None,
) -> Subscription:
    info = call.framework_info
    check_framework(info, master.settings)
    if master.settings.acls:
        authorize_roles(master.settings.acls, info)
    if master.is_removed(ids.encode(info.id.value)):
        raise InvalidError(_REMOVED)
    if framework:
        check_change(framework.info, info)
    terms = read or finish(read_subscription(master.allocator, call))
    if isinstance(terms, InvalidError):
        raise InvalidError(str(terms))
    master.allocator.require_room(framework.account if framework else None, terms)
    return terms


def _change(
    master: Master, framework: Framework, call: Call.Subscribe | Call.UpdateFramework, terms: Subscription
) -> None:
    changed = call.framework_info != framework.info or isinstance(call, Call.Subscribe)
    framework.describe(call.framework_info)
    framework.offer_constraints = call.offer_constraints.SerializeToString()
    master.allocator.update_framework(framework.account, terms)
    if changed:
        master.backlog.repeat((_tell_agents, framework), _tell_agents(master, framework))


def _tell_agents(master: Master, framework: Framework) -> Job:
    for agent in framework.agents():
        if agent.connected and not framework.removed:
            tell_agent_of(master, agent, framework)
        yield None


def _expire_in(master: Master, framework: Framework, seconds: float, cause: str) -> None:
    _stop_timer(framework)
    framework.expires_at = master.clock.time() + max(seconds, 0)
    framework.failover_timer = master.clock.call_later(max(seconds, 0), remove_framework, master, framework, cause)


def _stop_timer(framework: Framework) -> None:
    if framework.failover_timer:
        framework.failover_timer.cancel()
        framework.failover_timer = framework.expires_at = None


def _drop_stream(master: Master, framework: Framework, last_event: bytes | None = None) -> None:
    _stop_timer(framework)
    master.idle_frameworks.discard(framework)
    if stream := framework.stream:
        framework.stream = None
        if last_event:
            stream.send(last_event)
        stream.close()
        master.spread(master.allocator.withdraw_framework(framework.account))


def _remove(master: Master, framework: Framework, cause: str) -> None:
    is_told = framework.pid and cause != BY_ITSELF  # A v0 driver has no stream whose end it would notice.
    _drop_stream(master, framework, events.error(_REMOVED) if is_told else None)
    framework.removed, framework.unregistered_at = True, master.clock.time()
    del master.frameworks[framework.id]
    _list_completed(master, framework)
    log.info("framework removed", framework_id=ids.text(framework.id), tasks=len(framework.tasks), reason=cause)
    master.spread(_dismantle(master, framework, cause))


def _is_idle(master: Master, framework: Framework) -> bool:
    return not (framework.has_work or framework.operations or framework.id in master.removed_frameworks)


def _forget_excess(master: Master) -> Job:
    while framework := master.idle_frameworks.pop_excess():
        if _is_idle(master, framework):  # An agent may have returned with a task of it.
            _stop_timer(framework)
            framework.removed = True
            del master.frameworks[framework.id]
            _count_dropped(master, framework)
            log.warning("forgot a framework", framework_id=ids.text(framework.id), reason=_TOO_MANY_IDLE)
            yield from _dismantle(master, framework, _TOO_MANY_IDLE)
        yield None


def _list_completed(master: Master, framework: Framework) -> None:
    master.completed_frameworks[framework.id] = framework
    failed = framework.completed_tasks.failures or any(map(framework.task_counts.get, FAILED_TASK_STATES))
    for dropped in master.framework_history.add(framework, bool(failed)):
        del master.completed_frameworks[dropped.id]
        _count_dropped(master, dropped)


def _count_dropped(master: Master, framework: Framework) -> None:
    ended = framework.completed_tasks
    tasks = ended.dropped + len(ended) + len(framework.tasks) + len(framework.unreachable_tasks)
    master.dropped_tasks = master.dropped_tasks.plus(tasks, ended.dropped_failures + ended.failures)


def _dismantle(master: Master, framework: Framework, cause: str) -> Job:
    for agent in framework.agents():
        shut_down_on(master, agent, framework.info.id)
        yield None
    reason, message = pb.TaskStatus.REASON_FRAMEWORK_REMOVED, f"Framework {ids.text(framework.id)} removed; {cause}"
    for task in [*framework.tasks.values(), *framework.shadowed_tasks]:
        if task.agent.tasks.get((framework.id, task.id)) is task:
            declare(master, task, pb.TASK_KILLED, reason, message)
            complete_task(master, task)
        yield None
    while framework.unreachable_tasks:
        task = next(reversed(framework.unreachable_tasks.values()))
        declare(master, task, pb.TASK_KILLED, reason, message)
        complete_unreachable(master, task)
        yield None
    for executor in list(framework.executors):
        if executor in framework.executors:
            remove_executor(master, executor)
        yield None
    yield from release_operations(master, framework)
    yield from master.allocator.withdraw_framework(framework.account)
    master.allocator.remove_framework(framework.account)
    master.watchers.framework_removed(framework)
