"""Which function handles each scheduler's call and each agent's message, whichever way it came."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import structlog
from google.protobuf.message import Message

from offerd.master import admission, answers, feedback, frameworks, inverse_offers, losses, reconciliation, updates
from offerd.master.records import Framework
from offerd.master.state import Master
from offerd.model.errors import InvalidError, UnsupportedError
from offerd.wire import codec, ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call

_SUBSCRIBE = Call.SUBSCRIBE

log = structlog.get_logger()


class _Handler(NamedTuple):
    handle: Callable[[Master, Framework, Any], None]
    payload: str
    required: bool = True


class _Route(NamedTuple):
    kind: type[Message]
    handle: Callable[[Master, str, Any], None]
    counter: str
    read: Callable[[bytes], object] | None = None  # In place of parsing it in full.


def check_call(call: views.SchedulerCall) -> int:
    """What can be said of a call without knowing its framework. Returns its type."""
    if not (kind := call.type) and not call.HasField("type"):
        raise InvalidError("Expecting 'type' to be present, and to be the name of a call")
    if kind == _SUBSCRIBE:
        if not call.HasField("subscribe"):
            raise InvalidError("Expecting 'subscribe' to be present")
        claimed = codec.mend_text(call.subscribe).framework_info.id.value
        if claimed != (ids.text(call.framework_id) if call.framework_id else ""):
            raise InvalidError("'framework_id' differs from 'subscribe.framework_info.id'")
    elif not call.framework_id:
        raise InvalidError("Expecting 'framework_id' to be present")
    return kind


def handle_call(master: Master, framework: Framework, call: views.SchedulerCall) -> int:
    """Any call of a subscribed framework. Returns its type."""
    if (kind := call.type) not in _HANDLERS:
        raise UnsupportedError(f"The call {Call.Type.Name(kind)} is not supported")
    handle, payload, required = _HANDLERS[kind]
    if required and not call.HasField(payload):  # type: ignore[arg-type]
        raise InvalidError(f"Expecting '{payload}' to be present")
    master.call_counts[kind] += 1
    framework.call_counts[kind] += 1
    handle(master, framework, getattr(call, payload))
    return kind


def message_handlers(master: Master) -> dict[str, Callable[[str, bytes], None]]:
    """For libprocess messages from agents, by full name."""
    return {route.kind.DESCRIPTOR.full_name: _receiver(master, route) for route in _MESSAGES}


def _receiver(master: Master, route: _Route) -> Callable[[str, bytes], None]:
    handle, counter, read = route.handle, route.counter, route.read or partial(codec.parse, route.kind)

    def receive(sender: str, body: bytes) -> None:
        master.counts[counter] += 1
        handle(master, sender, read(body))

    return receive


def _viewed(kind: type[Message], view: type[Message], handle: Callable[[Master, str, Any], None], name: str) -> _Route:
    return _Route(kind, handle, name, lambda body: view.FromString(codec.check(kind, body)))


def _teardown(master: Master, framework: Framework, _: object) -> None:
    frameworks.remove_framework(master, framework)


def _shutdown(master: Master, framework: Framework, call: views.SchedulerCall.Shutdown) -> None:
    updates.shut_down_executor(master, framework, call.agent_id, call.executor_id)


def _suppress(master: Master, framework: Framework, call: Call.Suppress) -> None:
    if _has_roles(framework, call):
        master.allocator.suppress(framework.account, call.roles[:])


def _revive(master: Master, framework: Framework, call: Call.Revive) -> None:
    if _has_roles(framework, call):
        framework.asked_at = master.clock.monotonic()
        master.allocator.revive(framework.account, call.roles[:])


def _has_roles(framework: Framework, call: Call.Suppress | Call.Revive) -> bool:
    """Mesos accepts a call that names another role, and drops it."""
    foreign = set(codec.mend_text(call).roles).difference(framework.roles)
    if foreign:
        log.warning("dropped a call for roles that its framework does not have", roles=",".join(sorted(foreign)))
    return not foreign


def _request(master: Master, framework: Framework, call: Call.Request) -> None:
    framework.asked_at = master.clock.monotonic()
    master.allocator.request(framework.account, codec.mend_text(call).requests[:])


def _update_framework(master: Master, framework: Framework, call: Call.UpdateFramework) -> None:
    frameworks.update_framework(master, framework, codec.mend_text(call))


_HANDLERS = {
    Call.TEARDOWN: _Handler(_teardown, "framework_id"),
    Call.ACCEPT: _Handler(answers.accept, "accept"),
    Call.DECLINE: _Handler(answers.decline, "decline"),
    Call.ACCEPT_INVERSE_OFFERS: _Handler(inverse_offers.answer, "accept_inverse_offers"),
    Call.DECLINE_INVERSE_OFFERS: _Handler(inverse_offers.answer, "decline_inverse_offers"),
    Call.REVIVE: _Handler(_revive, "revive", required=False),
    Call.SUPPRESS: _Handler(_suppress, "suppress", required=False),
    Call.REQUEST: _Handler(_request, "request"),
    Call.KILL: _Handler(updates.kill, "kill"),
    Call.SHUTDOWN: _Handler(_shutdown, "shutdown"),
    Call.ACKNOWLEDGE: _Handler(updates.acknowledge, "acknowledge"),
    Call.ACKNOWLEDGE_OPERATION_STATUS: _Handler(feedback.acknowledge_operation, "acknowledge_operation_status"),
    Call.RECONCILE: _Handler(reconciliation.reconcile, "reconcile"),
    Call.RECONCILE_OPERATIONS: _Handler(feedback.reconcile_operations, "reconcile_operations"),
    Call.MESSAGE: _Handler(updates.message_executor, "message"),
    Call.UPDATE_FRAMEWORK: _Handler(_update_framework, "update_framework"),
}

_MESSAGES = [
    _viewed(
        internal.RegisterSlaveMessage, views.RegisterSlaveMessage, admission.on_register, "messages_register_slave"
    ),
    _Route(internal.ReregisterSlaveMessage, admission.on_reregister, "messages_reregister_slave", read=bytes),
    _Route(internal.UnregisterSlaveMessage, losses.on_unregister, "messages_unregister_slave"),
    _Route(internal.PongSlaveMessage, losses.on_pong, "messages_pong"),
    _Route(internal.UpdateSlaveMessage, feedback.on_agent_update, "messages_update_slave"),
    _Route(internal.UpdateOperationStatusMessage, feedback.on_operation_status, "messages_operation_status_update"),
    _viewed(
        internal.StatusUpdateMessage, views.StatusUpdateMessage, updates.on_status_update, "messages_status_update"
    ),
    _Route(internal.ExecutorToFrameworkMessage, updates.on_executor_message, "messages_executor_to_framework"),
    _Route(internal.ExitedExecutorMessage, updates.on_executor_exit, "messages_exited_executor"),
]
