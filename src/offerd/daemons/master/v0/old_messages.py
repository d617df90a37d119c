"""Translates the messages from before `Call`, which some drivers still send. Each becomes one call."""

from collections.abc import Callable
from typing import Any

from google.protobuf.message import Message

from offerd.wire import codec
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Steps, map_in_steps


def as_call(kind: type[Message], body: bytes) -> Steps[bytes]:
    message: Any = kind.FromString((yield from codec.PROTOBUF.check_in_steps(kind, body)))
    call = TRANSLATIONS[kind](message)
    if isinstance(message, internal.ReconcileTasksMessage):
        call.reconcile.tasks.extend((yield from map_in_steps(_reconciled_task, message.statuses)))
    call.framework_id.CopyFrom(message.framework_id)
    return call.SerializeToString()


def _launch(message: internal.LaunchTasksMessage) -> Call:
    if not message.tasks:
        return Call(type=Call.DECLINE, decline=Call.Decline(offer_ids=message.offer_ids, filters=message.filters))
    call = Call(type=Call.ACCEPT, accept=Call.Accept(offer_ids=message.offer_ids, filters=message.filters))
    call.accept.operations.add(type=pb.Offer.Operation.LAUNCH).launch.task_infos.extend(message.tasks)
    return call


def _kill(message: internal.KillTaskMessage) -> Call:
    policy = message.kill_policy if message.HasField("kill_policy") else None
    return Call(type=Call.KILL, kill=Call.Kill(task_id=message.task_id, kill_policy=policy))


def _acknowledge(message: internal.StatusUpdateAcknowledgementMessage) -> Call:
    details = Call.Acknowledge(agent_id=message.slave_id, task_id=message.task_id, uuid=message.uuid)
    return Call(type=Call.ACKNOWLEDGE, acknowledge=details)


def _reconciled_task(status: pb.TaskStatus) -> Call.Reconcile.Task:
    return Call.Reconcile.Task(
        task_id=status.task_id, agent_id=status.agent_id if status.HasField("agent_id") else None
    )


def _revive(message: internal.ReviveOffersMessage) -> Call:
    return Call(type=Call.REVIVE, revive=Call.Revive(roles=codec.mend_text(message).roles))


def _request(message: internal.ResourceRequestMessage) -> Call:
    return Call(type=Call.REQUEST, request=Call.Request(requests=message.requests))


def _message(message: internal.FrameworkToExecutorMessage) -> Call:
    details = Call.Message(agent_id=message.slave_id, executor_id=message.executor_id, data=message.data)
    return Call(type=Call.MESSAGE, message=details)


TRANSLATIONS: dict[type[Message], Callable[[Any], Call]] = {
    internal.LaunchTasksMessage: _launch,
    internal.KillTaskMessage: _kill,
    internal.StatusUpdateAcknowledgementMessage: _acknowledge,
    internal.ReconcileTasksMessage: lambda message: Call(type=Call.RECONCILE, reconcile=Call.Reconcile()),
    internal.ReviveOffersMessage: _revive,
    internal.ResourceRequestMessage: _request,
    internal.FrameworkToExecutorMessage: _message,
    internal.UnregisterFrameworkMessage: lambda message: Call(type=Call.TEARDOWN),
}
