"""Reservations and volumes, asked for by a framework or an operator.

As in Mesos, the master changes its books at once and tells the agent, which stores the result. If the message is lost,
the agent's next registration brings the books back to what it has.
"""

import structlog

from offerd.allocator import Acceptance
from offerd.master import events, pledges
from offerd.master.authority import authorize_operation, principal_of
from offerd.master.records import Agent, Framework, Operation
from offerd.master.state import Master
from offerd.master.validation.operations import check_framework_operation, check_operation
from offerd.model.errors import ConflictError, InvalidError, OfferdError
from offerd.model.operations import needs_checkpoint, resources_in
from offerd.model.resource_decoding import entry_of
from offerd.model.resource_encoding import encode_entry, to_messages
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()


def accept_operation(
    master: Master, framework: Framework, agent: Agent, role: str, acceptance: Acceptance, info: pb.Offer.Operation
) -> None:
    try:
        conversion = check_framework_operation(info, framework, agent, role)
        if acls := master.settings.acls:
            authorize_operation(acls, principal_of(framework.info), info, conversion)
        acceptance.convert(conversion)
    except OfferdError as error:
        refuse_operation(framework, info, str(error))
    else:
        _send(master, agent, info, framework, role)


def refuse_operation(framework: Framework, info: pb.Offer.Operation, cause: str) -> None:
    """Only an operation with an ID gets feedback, so for others the log is all there is."""
    kind = pb.Offer.Operation.Type.Name(info.type)
    log.warning("dropped an operation", type=kind, framework_id=ids.text(framework.id), reason=cause)
    if info.HasField("id"):
        status = pb.OperationStatus(operation_id=info.id, state=pb.OPERATION_ERROR, message=cause)
        framework.send(events.operation_update(status))


def operate(master: Master, agent_id: str, info: pb.Offer.Operation, principal: str | None = None) -> None:
    """An operator's operation, on resources that are free or offered."""
    agent = master.agents.get(ids.encode(agent_id))
    if agent is None:
        raise InvalidError(f"No agent found with specified ID '{agent_id}'")
    conversion = check_operation(info, agent, principal)
    if acls := master.settings.acls:
        authorize_operation(acls, principal, info, conversion)
    if not agent.connected:
        raise ConflictError(f"Agent {agent_id} is disconnected, and could not store this; try when it is back")
    pledges.check_room(master, agent)
    master.allocator.convert(agent.account, conversion)
    _send(master, agent, info)
    pledges.pledge(master, agent)


def add_operation(master: Master, agent: Agent, message: pb.Operation) -> None:
    operation = Operation(agent, pb.Operation.FromString(message.SerializeToString()))
    agent.operations[message.uuid.value] = operation
    master.operation_counts[message.info.type, message.latest_status.state] += 1
    if framework := framework_awaiting(master, operation):
        framework.operations[message.info.id.SerializeToString()] = operation
    elif message.info.HasField("id"):
        master.orphaned_operations.add(operation)


def remove_operation(master: Master, operation: Operation) -> None:
    del operation.agent.operations[operation.message.uuid.value]
    master.orphaned_operations.discard(operation)
    if operation.agent.drain:
        master.on_agent_emptied(operation.agent)
    if framework := framework_awaiting(master, operation):
        framework.operations.pop(operation.message.info.id.SerializeToString(), None)


def framework_awaiting(master: Master, operation: Operation) -> Framework | None:
    """The framework that asked for feedback on this, if it did and the master knows it."""
    message = operation.message
    if message.info.HasField("id") and message.HasField("framework_id"):
        return master.frameworks.get(message.framework_id.SerializeToString())
    return None


def _send(
    master: Master, agent: Agent, info: pb.Offer.Operation, framework: Framework | None = None, role: str | None = None
) -> None:
    master.stale_agents.add(agent)
    if not agent.resource_version:  # An agent from before operations had feedback is sent the result instead.
        stored = to_messages(agent.account.total.filter(needs_checkpoint))
        master.tell(agent.pid, internal.CheckpointResourcesMessage(resources=stored))
        return
    for resource in resources_in(info):
        kind, amount, _ = entry_of(resource)
        resource.ParseFromString(encode_entry(kind, amount, role))
    agent_id, uuid = pb.AgentID.FromString(agent.id), pb.UUID(value=master.new_uuid())
    framework_id = framework.info.id if framework else None
    pending = pb.OperationStatus(
        state=pb.OPERATION_PENDING, operation_id=info.id if info.HasField("id") else None, agent_id=agent_id
    )
    record = pb.Operation(framework_id=framework_id, agent_id=agent_id, info=info, latest_status=pending, uuid=uuid)
    add_operation(master, agent, record)
    send_operation(master, agent, record)


def send_operation(master: Master, agent: Agent, record: pb.Operation) -> None:
    message = internal.ApplyOperationMessage(
        framework_id=record.framework_id if record.HasField("framework_id") else None,
        operation_info=record.info,
        operation_uuid=record.uuid,
        resource_version_uuid=internal.ResourceVersionUUID.FromString(agent.resource_version),
    )
    master.tell(agent.pid, message)
