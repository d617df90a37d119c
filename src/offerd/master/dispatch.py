"""Which function handles each scheduler call and each agent message. The two tables are at the end."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import structlog
from google.protobuf.message import Message
from msgspec import Struct

from offerd.master.agents import removal
from offerd.master.agents.registration import on_operations, queue_report, register
from offerd.master.agents.reregistration import reregister
from offerd.master.frameworks import subscription, teardown
from offerd.master.offers import accept, inverse_offers
from offerd.master.operations import status_updates
from offerd.master.state.master import Master
from offerd.master.state.records import Framework
from offerd.master.tasks import kills, reconciliation, statuses, updates
from offerd.model.access.audit import audit
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError, UnsupportedError
from offerd.model.roles import MAX_ROLE_LENGTH
from offerd.model.services import EventStream
from offerd.wire import codec, ids
from offerd.wire.errors import WireError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job, Steps
from offerd.wire.text import mend_in_steps

_SUBSCRIBE, _ACCEPT = Call.SUBSCRIBE, Call.ACCEPT

log = structlog.get_logger()


class _Handler(Struct, frozen=True):
    handle: Callable[[Master, Framework, Any], Job | None]
    payload: str
    required: bool = True


class _Route(NamedTuple):
    kind: type[Message]
    handle: Callable[[Master, str, Any], None]
    counter: str
    read: Callable[[bytes], object] | None = None  # Without this, the message is parsed in full.
    waits: bool = True  # Whether it queues behind a report that its sender sent earlier.


def check_call(call: views.SchedulerCall) -> int:
    """Check what can be checked without knowing the call's framework, and return the call's type."""
    if not (kind := call.type) and not call.HasField("type"):
        raise InvalidError("Expecting 'type' to be present, and to be the name of a call")
    if kind == _SUBSCRIBE:
        if not call.HasField("subscribe"):
            raise InvalidError("Expecting 'subscribe' to be present")
        info = call.subscribe.framework_info
        claimed = ids.raw(info.id.SerializeToString()) if info.HasField("id") else b""
        if claimed != (ids.raw(call.framework_id) if call.framework_id else b""):
            raise InvalidError("'framework_id' differs from 'subscribe.framework_info.id'")
    elif not call.framework_id:
        raise InvalidError("Expecting 'framework_id' to be present")
    return kind


def begin_call(master: Master, framework: Framework, call: views.SchedulerCall) -> Job | None:
    """Begin a subscribed framework's call. Returns the steps that are left, which must end before its next call."""
    if (handler := _HANDLERS.get(kind := call.type)) is None:
        raise UnsupportedError(f"The call {Call.Type.Name(kind)} is not supported")
    payload = handler.payload
    if handler.required and not call.HasField(payload):  # type: ignore[arg-type]
        raise InvalidError(f"Expecting '{payload}' to be present")
    master.metrics.calls[kind] += 1
    framework.call_counts[kind] += 1
    steps = handler.handle(master, framework, getattr(call, payload))
    return steps if steps is None or kind == _ACCEPT else _while_subscribed(framework, framework.stream, steps)


def _while_subscribed(framework: Framework, stream: EventStream | None, steps: Job) -> Job:
    """Drop the rest of a call when the scheduler's stream closes. An ACCEPT has its own check for that."""
    while framework.stream is stream:
        try:
            yield next(steps)
        except StopIteration:
            return
    raise ForbiddenError("Framework is not subscribed: its stream closed before the call was carried out")


def message_handlers(master: Master) -> dict[str, Callable[[str, bytes], object]]:
    """The handlers of agents' libprocess messages, by the message's full name."""
    return {route.kind.DESCRIPTOR.full_name: _receiver(master, route) for route in _MESSAGES}


def _receiver(master: Master, route: _Route) -> Callable[[str, bytes], None]:
    handle, counter, read = route.handle, route.counter, route.read or partial(codec.parse, route.kind)
    queues = master.backlog.queues if route.waits else {}

    def later(sender: str, body: bytes) -> Job:
        try:
            handle(master, sender, read(body))
        except (OfferdError, WireError) as error:
            log.warning("refused a message", message=route.kind.DESCRIPTOR.full_name, sender=sender, reason=str(error))
        yield None

    def receive(sender: str, body: bytes) -> None:
        master.metrics.counts[counter] += 1
        if sender in queues:
            master.backlog.in_order(sender, later(sender, body))
        else:
            handle(master, sender, read(body))

    return receive


def _report(kind: type[Message], handle: Callable[[Master, str, Any], None], name: str) -> _Route:
    """Route a message that may be very large. Its handler gets the raw bytes, and queues its own work."""
    return _Route(kind, handle, name, lambda body: body, waits=False)


def _teardown(master: Master, framework: Framework, _: object) -> None:
    teardown.remove_framework(master, framework)
    _audit_kill(framework, "TEARDOWN")


def _kill(master: Master, framework: Framework, call: views.SchedulerCall.Kill) -> None:
    kills.kill(master, framework, call)
    _audit_kill(framework, "KILL", task_id=call.task_id)


def _shutdown(master: Master, framework: Framework, call: views.SchedulerCall.Shutdown) -> None:
    kills.shut_down_executor(master, framework, call.agent_id, call.executor_id)
    _audit_kill(framework, "SHUTDOWN", executor_id=call.executor_id)


def _audit_kill(framework: Framework, action: str, **named: bytes) -> None:
    if principal := framework.info.principal:
        texts = {name: ids.text(it) for name, it in named.items()}
        audit("killed", action, principal=principal, framework_id=ids.text(framework.id), **texts)


def _suppress(master: Master, framework: Framework, call: Call.Suppress) -> Job:
    if (roles := (yield from _own_roles(framework, call))) is not None:
        master.allocator.suppress(framework.account, roles)


def _revive(master: Master, framework: Framework, call: Call.Revive) -> Job:
    if (roles := (yield from _own_roles(framework, call))) is not None:
        framework.asked_at = master.clock.monotonic()
        master.allocator.revive(framework.account, roles)


def _own_roles(framework: Framework, call: Call.Suppress | Call.Revive) -> Steps[list[str] | None]:
    """The roles that the call names, or None if the framework lacks one. Mesos accepts such a call, and drops it."""
    roles = list(dict.fromkeys(call.roles[:]))
    if len(roles) > 1:
        yield None
    for role in roles:
        if role not in framework.account.subscription.roles:
            log.warning("dropped a call for a role that its framework does not have", role=role[:MAX_ROLE_LENGTH])
            return None
    return roles


def _request(master: Master, framework: Framework, call: Call.Request) -> Job:
    framework.asked_at = master.clock.monotonic()
    yield from mend_in_steps(call)
    yield from master.allocator.request_in_steps(framework.account, call.requests[:])


_HANDLERS = {
    Call.TEARDOWN: _Handler(_teardown, "framework_id"),
    Call.ACCEPT: _Handler(accept.accept, "accept"),
    Call.DECLINE: _Handler(accept.decline, "decline"),
    Call.ACCEPT_INVERSE_OFFERS: _Handler(inverse_offers.answer, "accept_inverse_offers"),
    Call.DECLINE_INVERSE_OFFERS: _Handler(inverse_offers.answer, "decline_inverse_offers"),
    Call.REVIVE: _Handler(_revive, "revive", required=False),
    Call.SUPPRESS: _Handler(_suppress, "suppress", required=False),
    Call.REQUEST: _Handler(_request, "request"),
    Call.KILL: _Handler(_kill, "kill"),
    Call.SHUTDOWN: _Handler(_shutdown, "shutdown"),
    Call.ACKNOWLEDGE: _Handler(updates.acknowledge, "acknowledge"),
    Call.ACKNOWLEDGE_OPERATION_STATUS: _Handler(status_updates.acknowledge_operation, "acknowledge_operation_status"),
    Call.RECONCILE: _Handler(reconciliation.reconcile, "reconcile"),
    Call.RECONCILE_OPERATIONS: _Handler(status_updates.reconcile_operations, "reconcile_operations"),
    Call.MESSAGE: _Handler(updates.message_executor, "message"),
    Call.UPDATE_FRAMEWORK: _Handler(subscription.update_framework, "update_framework"),
}

_MESSAGES = [
    _report(internal.RegisterSlaveMessage, partial(queue_report, register), "messages_register_slave"),
    _report(internal.ReregisterSlaveMessage, partial(queue_report, reregister), "messages_reregister_slave"),
    _report(internal.UpdateSlaveMessage, on_operations, "messages_update_slave"),
    _Route(internal.UnregisterSlaveMessage, removal.on_unregister, "messages_unregister_slave"),
    _Route(internal.PongSlaveMessage, removal.on_pong, "messages_pong", waits=False),
    _Route(
        internal.UpdateOperationStatusMessage, status_updates.on_operation_status, "messages_operation_status_update"
    ),
    _Route(internal.StatusUpdateMessage, updates.on_status_update, "messages_status_update", statuses.read_update),
    _Route(internal.ExecutorToFrameworkMessage, updates.on_executor_message, "messages_executor_to_framework"),
    _Route(internal.ExitedExecutorMessage, updates.on_executor_exit, "messages_exited_executor"),
]
