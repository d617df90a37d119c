"""Operations on reservations and volumes. The master has applied each to its own totals before it tells the agent."""

from functools import partial

import structlog

from offerd.agent import master_link, updates
from offerd.agent.protocol import pending_launches, volumes
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.footprints import volumes_in
from offerd.agent.state.records import AppliedOperation
from offerd.agent.state.retries import Retry
from offerd.model.errors import OfferdError
from offerd.model.resources.algebra import Resources
from offerd.model.resources.decoding import from_messages
from offerd.model.resources.operations import apply_checkpointed, conversion_of
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()


def apply(agent: Agent, message: internal.ApplyOperationMessage) -> None:
    """Apply an operation and report its status."""
    uuid = message.operation_uuid.value
    if uuid in agent.operations:
        return
    info = message.operation_info
    status = pb.OperationStatus(state=pb.OPERATION_FINISHED, operation_id=info.id if info.HasField("id") else None)
    status.uuid.value, status.agent_id.value = agent.new_uuid(), agent.id
    try:
        conversion = conversion_of(info)
        _set_total(agent, conversion.apply(agent.total), conversion.consumed, conversion.converted)
    except OfferdError as error:
        log.error("cannot apply an operation", type=pb.Offer.Operation.Type.Name(info.type), reason=str(error))
        status.state, status.message = pb.OPERATION_FAILED, str(error)
    body = pb.Operation(
        framework_id=message.framework_id if message.HasField("framework_id") else None,
        agent_id=status.agent_id,
        info=info,
        latest_status=status,
        statuses=[status],
        uuid=message.operation_uuid,
    ).SerializeToString()
    operation = agent.operations[uuid] = AppliedOperation(body)
    checkpoints.save_operation(agent, uuid, operation)
    resume(agent, operation)
    if status.state == pb.OPERATION_FAILED:
        _correct_the_master(agent)


def adopt(agent: Agent, message: internal.CheckpointResourcesMessage) -> None:
    """Replace all reservations and volumes with the master's."""
    try:
        total = apply_checkpointed(agent.declared, from_messages(message.resources))
        _set_total(agent, total, agent.total, total)
    except OfferdError as error:
        log.error("cannot take the master's reservations and volumes", reason=str(error))
        _correct_the_master(agent)


def _correct_the_master(agent: Agent) -> None:
    """Register again, to give the master the true totals. The new version drops tasks sent on the wrong ones."""
    agent.resource_version = agent.new_uuid()
    master_link.reconnect(agent, "the master has a wrong view of this agent's resources")


def _set_total(agent: Agent, total: Resources, consumed: Resources, converted: Resources) -> None:
    # A new directory is made first, so that a failure can be reported. A crash can then leave it behind, empty.
    before, after = volumes_in(consumed), volumes_in(converted)
    volumes.change(agent, created=after - before, destroyed=before - after)
    agent.total = total
    checkpoints.save_resources(agent)
    if agent.volumes_to_remove:
        volumes.destroy_unused(agent)
        pending_launches.review_soon(agent)


def acknowledge(agent: Agent, message: internal.AcknowledgeOperationStatusMessage) -> None:
    operation = agent.operations.get(message.operation_uuid.value)
    if operation and pb.Operation.FromString(operation.body).latest_status.uuid == message.status_uuid:
        forget(agent, message.operation_uuid.value)


def forget(agent: Agent, uuid: bytes) -> None:
    agent.operations.pop(uuid).stop_retries()
    checkpoints.forget_operation(agent, uuid)
    updates.end_drain_if_done(agent)


def reconcile(agent: Agent, message: internal.ReconcileOperationsMessage) -> None:
    """Answer a framework that asks about its operations, or a master that asks about those the agent did not list."""
    if message.HasField("framework_id"):
        uuids = {asked.operation_uuid.value for asked in message.operations}
        names = {asked.operation_id.value for asked in message.operations if asked.HasField("operation_id")}
        for it in listed(agent):
            if it.framework_id == message.framework_id and (it.uuid.value in uuids or it.info.id.value in names):
                it.latest_status.ClearField("uuid")  # An answer is not acknowledged.
                _send_status(agent, it)
        return
    dropped = pb.OperationStatus(state=pb.OPERATION_DROPPED, agent_id=pb.AgentID(value=agent.id))
    for uuid in (asked.operation_uuid for asked in message.operations):
        if uuid.value not in agent.operations:
            agent.send(
                internal.UpdateOperationStatusMessage(slave_id=dropped.agent_id, status=dropped, operation_uuid=uuid)
            )


def listed(agent: Agent) -> list[pb.Operation]:
    return [pb.Operation.FromString(operation.body) for operation in agent.operations.values()]


def resume(agent: Agent, operation: AppliedOperation) -> None:
    operation.stop_retries()
    if agent.registered:
        operation.retry = Retry(agent.clock, partial(_resend, agent, operation))


def _resend(agent: Agent, operation: AppliedOperation) -> bool:
    _send_status(agent, pb.Operation.FromString(operation.body))
    return True


def _send_status(agent: Agent, operation: pb.Operation) -> None:
    agent.send(
        internal.UpdateOperationStatusMessage(
            framework_id=operation.framework_id if operation.HasField("framework_id") else None,
            slave_id=operation.agent_id,
            status=operation.latest_status,
            latest_status=operation.latest_status,
            operation_uuid=operation.uuid,
        )
    )
