"""Frameworks that subscribe, fail over to a new scheduler, change, or lose their connection."""

import structlog

from offerd.allocator import Subscription
from offerd.master import events
from offerd.master.frameworks.owners import check_claim, record_owner
from offerd.master.frameworks.teardown import drop_stream, expire_in, forget_excess, holds_nothing
from offerd.master.operations.status_updates import claim_orphaned_operations
from offerd.master.state.lifecycle import FrameworkChange
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework, TaskListing
from offerd.master.validation.authorization import apply_user_defaults, authorize_roles, principal_of
from offerd.master.validation.frameworks import Parsed, check_change, check_framework, read_subscription
from offerd.master.views.operator import publish_framework
from offerd.model.access.audit import audit
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.model.history import History
from offerd.model.phrases import FAILED_OVER, FRAMEWORK_REMOVED
from offerd.model.services import EventStream
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job

LOGGED_ROLES = 20
LARGE_INFO_BYTES = 64 << 10
MAX_HISTORY_BYTES = 32 << 20  # The bound on one framework's completed tasks.

_UPDATE_FRAMEWORK = internal.UpdateFrameworkMessage.DESCRIPTOR.full_name

log = structlog.get_logger()


def subscribe(
    master: Master, call: Call.Subscribe, stream: EventStream, parsed: Parsed, pid: str = ""
) -> Framework | None:
    """Subscribe a scheduler. A refusal is an ERROR on the stream, which is then closed, and None is returned."""
    info = call.framework_info
    framework = master.frameworks.get(ids.encode(info.id.value))
    if framework:  # As in Mesos, a new scheduler cannot change these two.
        info.user, info.checkpoint = framework.info.user, framework.info.checkpoint
    try:
        checked = _check(master, framework, info, parsed)
        if call.resumes and framework and not framework.recovered and framework.scheduler_id != call.scheduler_id:
            raise ForbiddenError(FAILED_OVER)
    except (InvalidError, ForbiddenError) as error:
        log.warning("refused a framework", name=info.name, reason=str(error))
        audit("refused", "SUBSCRIBE", principal=principal_of(info), name=info.name, reason=str(error))
        stream.send(events.error(str(error)))
        stream.close()
        return None
    master.metrics.counts["messages_reregister_framework" if info.id.value else "messages_register_framework"] += 1
    if not info.id.value:
        info.id.ParseFromString(_new_id(master))
    record_owner(master, info)
    is_new = framework is None
    framework = framework or _add_framework(master, info)
    if pid and pid == framework.pid:  # A driver that repeats itself gets no error, and hears that its offers are void.
        deactivate(master, framework)
        drop_stream(master, framework)
    else:
        drop_stream(master, framework, events.error(FAILED_OVER))
    master.allocator.deactivate_framework(framework.account)  # No offer of an earlier stream may outlast this.
    framework.stream, framework.pid, framework.scheduler_id = stream, pid, call.scheduler_id
    framework.reregistered_at, framework.asked_at = master.clock.time(), master.clock.monotonic()
    if framework.recovered:
        framework.registered_at = framework.reregistered_at
    framework.advance(FrameworkChange.SUBSCRIBED)
    framework.send(events.subscribed(info.id, master.info))
    _change(master, framework, call, checked)
    master.allocator.activate_framework(framework.account)
    framework.call_counts[Call.SUBSCRIBE] += 1
    publish_framework(master, framework, is_new)
    roles = ",".join(framework.roles[:LOGGED_ROLES])
    log.info("framework subscribed", framework_id=info.id.value, name=info.name, roles=roles)
    return framework


def update_framework(master: Master, framework: Framework, call: Call.UpdateFramework) -> Job:
    apply_user_defaults(master, call.framework_info)
    parsed = yield from read_subscription(master.allocator, call)
    if call.framework_info.id != framework.info.id:
        raise InvalidError("'framework_id' differs from 'update_framework.framework_info.id'")
    _change(master, framework, call, _check(master, framework, call.framework_info, parsed))
    publish_framework(master, framework, is_new=False)


def reauthorize(master: Master, framework: Framework) -> None:
    """Apply a change of its user to a framework. It gets her present account, or is disconnected if it lacks a role."""
    info = pb.FrameworkInfo.FromString(framework.encoded_info)
    apply_user_defaults(master, info)
    if info.user != framework.info.user:
        framework.set_info(info)
        master.backlog.repeat((_tell_agents, framework), _tell_agents(master, framework))
    try:
        authorize_roles(master, framework.info)
    except ForbiddenError as error:
        dismiss(master, framework, str(error))


def dismiss(master: Master, framework: Framework, cause: str) -> None:
    """Disconnect a framework's scheduler, if it has one, with an error."""
    if framework.stream:
        framework.send(events.error(cause))
        disconnect(master, framework)


def recover_framework(master: Master, known: Framework | None, info: pb.FrameworkInfo) -> None:
    """Note a framework that an agent reports and that has not subscribed. The longest failover timeout counts."""
    if known and info.failover_timeout <= known.info.failover_timeout:
        return
    if known:
        known.set_info(info)
    framework = known or _add_framework(master, info)
    timeout = max(master.settings.min_recovered_timeout, info.failover_timeout)
    left = timeout - (master.clock.monotonic() - master.started_at_monotonic)
    expire_in(master, framework, left, f"it did not subscribe within {timeout:g} seconds of the master's election")
    publish_framework(master, framework, is_new=not known)


def _new_id(master: Master) -> bytes:
    """The next numbered ID, skipping any that a scheduler has chosen for itself."""
    candidates = iter(master.removed_frameworks.next_id, None)
    return next(it for it in candidates if it not in master.frameworks and it not in master.removed_frameworks)


def _add_framework(master: Master, info: pb.FrameworkInfo) -> Framework:
    framework_id = info.id.SerializeToString()
    account = master.allocator.add_framework(framework_id)
    history = History[TaskListing](master.settings.max_completed_tasks_per_framework, MAX_HISTORY_BYTES)
    framework = Framework(framework_id, account, history)
    framework.set_info(info)
    account.owner, account.name = framework, info.name
    master.frameworks[framework_id] = framework
    claim_orphaned_operations(master, framework)
    return framework


def deactivate(master: Master, framework: Framework) -> None:
    """Stop making offers to a framework that stays connected."""
    if framework.stream:
        framework.advance(FrameworkChange.DEACTIVATED)
        master.allocator.deactivate_framework(framework.account)
        publish_framework(master, framework, is_new=False)


def disconnect(master: Master, framework: Framework) -> None:
    """Note that the scheduler's stream has closed. The framework's tasks run on until its failover timeout."""
    framework.advance(FrameworkChange.STREAM_CLOSED)
    drop_stream(master, framework)
    timeout = max(framework.info.failover_timeout, 0)
    expire_in(master, framework, timeout, f"its failover timeout of {timeout:g} seconds ran out")
    log.info("framework disconnected", framework_id=ids.text(framework.id), failover_timeout=timeout)
    if timeout and holds_nothing(master, framework):
        master.absent_frameworks.add(framework)
        master.backlog.begin(forget_excess(master))


def tell_agent_of(master: Master, agent: Agent, framework: Framework, known: pb.FrameworkInfo | None = None) -> None:
    """Send an agent the framework's info. A large one that it has already is left out, or it could fill the link."""
    if len(framework.update_message) > LARGE_INFO_BYTES and known == framework.info:
        master.tell(agent.pid, internal.UpdateFrameworkMessage(framework_id=framework.info.id, pid=framework.pid))
    else:
        master.mailer.send(agent.pid, _UPDATE_FRAMEWORK, framework.update_message)


def _check(master: Master, framework: Framework | None, info: pb.FrameworkInfo, parsed: Parsed) -> Subscription:
    check_framework(info, master.settings)
    if master.is_removed(ids.encode(info.id.value)):
        raise InvalidError(FRAMEWORK_REMOVED)
    authorize_roles(master, info)
    if framework:
        check_change(framework.info, info)
    else:
        check_claim(master, info)
    if isinstance(parsed, InvalidError):
        raise InvalidError(str(parsed))
    master.allocator.require_room(framework.account if framework else None, parsed)
    return parsed


def _change(
    master: Master, framework: Framework, call: Call.Subscribe | Call.UpdateFramework, checked: Subscription
) -> None:
    changed = call.framework_info != framework.info or isinstance(call, Call.Subscribe)
    framework.set_info(call.framework_info)
    framework.offer_constraints = call.offer_constraints.SerializeToString()
    master.allocator.update_framework(framework.account, checked)
    if changed:
        master.backlog.repeat((_tell_agents, framework), _tell_agents(master, framework))


def _tell_agents(master: Master, framework: Framework) -> Job:
    for agent in framework.agents():
        if agent.connected and not framework.removed:
            tell_agent_of(master, agent, framework)
        yield None
