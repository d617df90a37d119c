"""Applies the operations on reservations and volumes that a framework or an operator asks for.

As in Mesos, the master changes its own records at once and tells the agent, which stores the result. If the message is
lost, the agent's next registration sets the master's records back to what the agent has.
"""

from itertools import chain

import structlog

from offerd.master import events
from offerd.master.operations import pending
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework, Operation
from offerd.master.validation import operations as checks
from offerd.master.validation.authorization import authorize_operation, principal_of
from offerd.master.validation.operations import AcceptContext, InvalidOffersError, shorten_error
from offerd.model.access.audit import Event, audit
from offerd.model.errors import ConflictError, ForbiddenError, InvalidError, OfferdError
from offerd.model.resources.algebra import Draft, Resources
from offerd.model.resources.encoding import encode_entry, encode_resources
from offerd.model.resources.operations import (
    Conversion,
    conversion_of,
    decode_operation,
    needs_checkpoint,
    resources_in,
)
from offerd.wire import ids
from offerd.wire.framing import fields
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job, Steps

LEAST_OPERATION_BYTES = 1024

_CHECKPOINT = internal.CheckpointResourcesMessage

log = structlog.get_logger()


def accept_operation(context: AcceptContext, info: pb.Offer.Operation) -> Job:
    master, framework, agent = context.master, context.framework, context.agent
    try:
        context.require_offers()
        conversion = yield from _read(info, context.role)
        context.require_offers()
        checks.check_framework_operation(info, conversion, context)
        authorize_operation(master, principal_of(framework.info), info, conversion)
        context.acceptance.convert(conversion)
    except OfferdError as error:
        if isinstance(error, ForbiddenError):
            _audit("refused", context, info, reason=str(error))
        # A new scheduler may have asked for an operation of the same ID meanwhile.
        is_in_use = info.HasField("id") and info.id.SerializeToString() in framework.operations
        if not (context.is_cancelled and is_in_use):
            refuse_operation(framework, info, error)
    else:
        _audit("changed", context, info, resources=str(conversion.converted))
        if agent.resource_version:
            _send(master, agent, info, framework)
        else:
            context.owes_checkpoint = True
    yield None


def _audit(event: Event, context: AcceptContext, info: pb.Offer.Operation, **fields: str) -> None:
    if principal := context.framework.info.principal:
        named = {"framework_id": ids.text(context.framework.id), "agent_id": ids.text(context.agent.id)}
        audit(event, pb.Offer.Operation.Type.Name(info.type), principal=principal, **named, **fields)


def refuse_operation(framework: Framework, info: pb.Offer.Operation, error: OfferdError) -> None:
    """Log the refusal, and tell the framework if the operation has an ID, which is how it asks for feedback."""
    cause = "Operation attempted with invalid offers: " * isinstance(error, InvalidOffersError) + shorten_error(error)
    kind = pb.Offer.Operation.Type.Name(info.type)
    log.warning("dropped an operation", type=kind, framework_id=ids.text(framework.id), reason=cause)
    if info.HasField("id"):
        status = pb.OperationStatus(operation_id=info.id, state=pb.OPERATION_ERROR, message=cause)
        framework.send(events.operation_update(status))


def send_checkpoint(context: AcceptContext) -> None:
    """Send its new resources to an agent too old for `ApplyOperationMessage`, once for each run of operations."""
    context.owes_checkpoint, agent = False, context.agent
    if not agent.removed:
        total = agent.account.total if context.is_cancelled else context.acceptance.total.resources()
        _send_total(context.master, agent, total)


def operate(master: Master, agent_id: str, info: pb.Offer.Operation, principal: str | None = None) -> Job:
    """Apply an operator's operation to resources that are free or offered."""
    _agent_named(master, agent_id)
    conversion = yield from _read(info, None)
    agent = _agent_named(master, agent_id)
    checks.check_operation(info, conversion, agent, Draft(agent.account.total), principal)
    authorize_operation(master, principal, info, conversion)
    if not agent.connected:
        raise ConflictError(f"Agent {agent_id} is disconnected, and could not store this; try when it is back")
    pending.check_room(master, agent)
    master.allocator.convert(agent.account, conversion)
    if agent.resource_version:
        _send(master, agent, info)
    else:
        _send_total(master, agent, agent.account.total)
    pending.store_unconfirmed(master, agent)


def add_operation(master: Master, agent: Agent, message: pb.Operation) -> None:
    operation = Operation(agent, pb.Operation.FromString(message.SerializeToString()))
    agent.operations[message.uuid.value] = operation
    master.metrics.operations[message.info.type, message.latest_status.state] += 1
    if message.info.HasField("id"):
        operation.size = max(message.ByteSize(), LEAST_OPERATION_BYTES)
        _count_bytes(operation, 1)
    if framework := framework_awaiting(master, operation):
        framework.operations[message.info.id.SerializeToString()] = operation
    elif message.info.HasField("id"):
        master.agents.orphaned_operations.add(operation)


def remove_operation(master: Master, operation: Operation) -> None:
    del operation.agent.operations[operation.message.uuid.value]
    master.agents.orphaned_operations.discard(operation)
    if operation.size:
        _count_bytes(operation, -1)
    if operation.agent.drain:
        master.check_drain_soon(operation.agent)
    if framework := framework_awaiting(master, operation):
        framework.operations.pop(operation.message.info.id.SerializeToString(), None)


def framework_awaiting(master: Master, operation: Operation) -> Framework | None:
    """The framework that asked for feedback on the operation, if one did and the master knows it."""
    message = operation.message
    if message.info.HasField("id") and message.HasField("framework_id"):
        return master.frameworks.get(message.framework_id.SerializeToString())
    return None


def _count_bytes(operation: Operation, sign: int) -> None:
    by_framework, framework_id = operation.agent.operation_bytes, ids.encode(operation.message.framework_id.value)
    if total := by_framework.pop(framework_id, 0) + operation.size * sign:
        by_framework[framework_id] = total


def _agent_named(master: Master, agent_id: str) -> Agent:
    if (agent := master.agents.get(ids.encode(agent_id))) is None:
        raise InvalidError(f"No agent found with specified ID '{agent_id}'")
    return agent


def _read(info: pb.Offer.Operation, role: str | None) -> Steps[Conversion]:
    """Validate the operation, and rewrite its resources as the agent expects them. `role` is None for an operator."""
    entries = yield from decode_operation(info)
    conversion = conversion_of(info, entries)
    for resource, entry in zip(resources_in(info), chain.from_iterable(entries.values()), strict=True):
        checks.check_allocation(info, entry, role)
        resource.ParseFromString(encode_entry(entry.kind, entry.amount, role))
        _ = entry.kind.flat_templates  # Cached here, in steps, ahead of the next offer.
        yield None
    return conversion


def _send_total(master: Master, agent: Agent, total: Resources) -> None:
    stored = fields(_CHECKPOINT.RESOURCES_FIELD_NUMBER, encode_resources(total.filter(needs_checkpoint)))
    master.mailer.send(agent.pid, _CHECKPOINT.DESCRIPTOR.full_name, stored)


def _send(master: Master, agent: Agent, info: pb.Offer.Operation, framework: Framework | None = None) -> None:
    agent_id, uuid = pb.AgentID.FromString(agent.id), pb.UUID(value=master.services.new_uuid())
    framework_id = framework.info.id if framework else None
    status = pb.OperationStatus(
        state=pb.OPERATION_PENDING, operation_id=info.id if info.HasField("id") else None, agent_id=agent_id
    )
    record = pb.Operation(framework_id=framework_id, agent_id=agent_id, info=info, latest_status=status, uuid=uuid)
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
