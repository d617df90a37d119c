"""Status updates of operations: forwarding, acknowledging and reconciling them.

A framework acknowledges the updates of its operations that have an ID. The master acknowledges all others itself.
"""

from collections.abc import Iterable
from functools import partial

from offerd.master import events
from offerd.master.operations import pending
from offerd.master.operations.applying import add_operation, framework_awaiting, remove_operation, send_operation
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework, Operation
from offerd.master.tasks.updates import check_uuid
from offerd.model.errors import InvalidError
from offerd.model.tasks import TERMINAL_OPERATION_STATES
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job

REMEMBERED_OPERATIONS = 64


def on_operation_status(master: Master, sender: str, message: internal.UpdateOperationStatusMessage) -> None:
    agent = master.agents.at(sender)
    status = message.status
    operation = agent.operations.get(message.operation_uuid.value) if agent else None
    master.metrics.counts["invalid_operation_status_updates"] += operation is None
    if agent is None:
        return
    if operation is None:
        # The acknowledgement was lost, or the agent has not yet listed its operations. The agent retries.
        framework_id = ids.encode(message.framework_id.value)
        is_awaited = status.HasField("operation_id") and not master.is_removed(framework_id)
        if not is_awaited and status.HasField("uuid"):
            _acknowledge(master, agent, message.operation_uuid, status.uuid)
        elif status.HasField("operation_id") and (framework := master.frameworks.get(framework_id)):
            framework.send(events.operation_update(status))
        return
    if pending.is_stored(master, agent, message.operation_uuid):
        if status.state == pb.OPERATION_DROPPED:
            if not operation.is_fresh:  # Mesos's agent would apply it twice.
                operation.is_fresh = True
                send_operation(master, agent, operation.message)
            return
        pending.confirm(master, agent, message.operation_uuid)
    _record(master, operation, message)
    if framework := framework_awaiting(master, operation):
        status.operation_id.CopyFrom(operation.message.info.id)
        status.agent_id.MergeFromString(agent.id)
        framework.send(events.operation_update(status))
        if status.HasField("uuid"):
            return
    elif _framework_may_return(master, operation):
        return
    elif status.HasField("uuid"):
        _acknowledge(master, agent, operation.message.uuid, status.uuid)
    if status.state in TERMINAL_OPERATION_STATES:
        remove_operation(master, operation)


def acknowledge_operation(master: Master, framework: Framework, call: Call.AcknowledgeOperationStatus) -> None:
    check_uuid(call.uuid)
    if not call.HasField("agent_id"):
        raise InvalidError("Expecting 'agent_id' to be present")
    operation = framework.operations.get(call.operation_id.SerializeToString())
    if operation is None or not operation.agent.connected:
        master.metrics.counts["invalid_operation_status_update_acknowledgements"] += 1
        return
    for status in operation.message.statuses:
        if status.uuid.value == call.uuid:
            _acknowledge(master, operation.agent, operation.message.uuid, status.uuid)
            if status.state in TERMINAL_OPERATION_STATES:
                remove_operation(master, operation)
            return


def reconcile_operations(master: Master, framework: Framework, call: Call.ReconcileOperations) -> Job:
    for key in [] if call.operations else list(framework.operations):
        if known := framework.operations.get(key):
            framework.send(events.operation_update(_latest(known)))
        yield None
    for asked in call.operations:
        known = framework.operations.get(asked.operation_id.SerializeToString())
        framework.send(events.operation_update(_latest(known) if known else _status_of_unknown(master, asked)))
        yield None


def on_agent_update(
    master: Master, sender: str, message: internal.UpdateSlaveMessage, operations: Iterable[pb.Operation]
) -> Job:
    """Compare the master's operations with those that an agent lists after each registration."""
    agent = master.agents.sender(sender, message.slave_id.SerializeToString())
    if agent is None:
        return
    if message.HasField("resource_version_uuid"):
        agent.resource_version = internal.ResourceVersionUUID(uuid=message.resource_version_uuid).SerializeToString()
    reported = {operation.uuid.value: operation for operation in operations}
    missing = [
        internal.ReconcileOperationsMessage.Operation(operation_uuid=pb.UUID(value=uuid))
        for uuid in agent.operations
        if uuid not in reported
    ]
    if missing:  # These may still be on their way, so only the agent can say that they were dropped.
        master.tell(agent.pid, internal.ReconcileOperationsMessage(operations=missing))
    for uuid, operation in reported.items():
        yield None
        if agent.removed:
            return
        if uuid in agent.acknowledged_operations:  # The acknowledgement was lost, or has crossed this list.
            _acknowledge(master, agent, operation.uuid, operation.latest_status.uuid)
        elif uuid not in agent.operations:
            add_operation(master, agent, operation)


def claim_orphaned_operations(master: Master, framework: Framework) -> None:
    """Give a returning framework those of its operations that agents reported before it was known."""
    for operation in [it for it in master.agents.orphaned_operations if framework_awaiting(master, it) is framework]:
        master.agents.orphaned_operations.remove(operation)
        framework.operations[operation.message.info.id.SerializeToString()] = operation


def release_operations(master: Master, framework: Framework) -> Job:
    """Acknowledge a removed framework's finished operations. The others are acknowledged when they finish."""
    while framework.operations:
        operation = framework.operations.popitem()[1]
        agent, record = operation.agent, operation.message
        last = record.statuses[-1] if record.statuses else pb.OperationStatus()
        is_listed = agent.connected and agent.operations.get(record.uuid.value) is operation
        if is_listed and last.state in TERMINAL_OPERATION_STATES and last.HasField("uuid"):
            _acknowledge(master, agent, record.uuid, last.uuid)
            remove_operation(master, operation)
        yield None


def abandon_operations(master: Master, agent: Agent, state: pb.OperationState.ValueType, message: str) -> Job:
    """End the operations of a removed agent, which will send no more updates."""
    for operation in list(agent.operations.values()):
        yield None
        record = operation.message
        _set_latest(master, record, pb.OperationStatus(state=state))
        if framework := framework_awaiting(master, operation):
            status = pb.OperationStatus(
                operation_id=record.info.id, state=state, message=message, agent_id=pb.AgentID.FromString(agent.id)
            )
            framework.send(events.operation_update(status))
        remove_operation(master, operation)


def _record(master: Master, operation: Operation, message: internal.UpdateOperationStatusMessage) -> None:
    record = operation.message
    latest = message.latest_status if message.HasField("latest_status") else message.status
    is_lost = latest.state == pb.OPERATION_DROPPED and operation.is_fresh
    if _set_latest(master, record, latest) and (is_lost or latest.state in (pb.OPERATION_FAILED, pb.OPERATION_ERROR)):
        # The master assumed success, so it needs a new report of the resources that the agent really has.
        operation.agent.missed_an_operation = True
        master.ask_to_register(operation.agent)
    if message.status not in record.statuses:
        record.statuses.append(message.status)


def _set_latest(master: Master, record: pb.Operation, status: pb.OperationStatus) -> bool:
    """Record the operation's latest status, unless it has ended already. Returns whether it was recorded."""
    if record.latest_status.state in TERMINAL_OPERATION_STATES:
        return False
    master.metrics.operations[record.info.type, record.latest_status.state] -= 1
    master.metrics.operations[record.info.type, status.state] += 1
    record.latest_status.CopyFrom(status)
    return True


def _framework_may_return(master: Master, operation: Operation) -> bool:
    """After a failover, a framework gets as long as an agent does to come back for its feedback."""
    return (
        operation in master.agents.orphaned_operations
        and not master.is_removed(ids.encode(operation.message.framework_id.value))
        and master.clock.time() - operation.agent.reregistered_at < master.settings.agent_reregister_timeout
    )


def _acknowledge(master: Master, agent: Agent, operation_uuid: pb.UUID, status_uuid: pb.UUID) -> None:
    if operation_uuid.value:
        agent.acknowledged_operations = (*agent.acknowledged_operations[-REMEMBERED_OPERATIONS:], operation_uuid.value)
        message = internal.AcknowledgeOperationStatusMessage(status_uuid=status_uuid, operation_uuid=operation_uuid)
        master.store.when_durable(partial(master.tell, agent.pid, message))  # See `pending.confirm`.


def _latest(operation: Operation) -> pb.OperationStatus:
    """The latest status without its `uuid`, since the answer to a reconciliation is not acknowledged."""
    status = pb.OperationStatus()
    status.CopyFrom(operation.message.latest_status)
    status.ClearField("uuid")
    status.operation_id.CopyFrom(operation.message.info.id)
    return status


def _status_of_unknown(master: Master, asked: Call.ReconcileOperations.Operation) -> pb.OperationStatus:
    agent_id = asked.agent_id.SerializeToString() if asked.HasField("agent_id") else b""
    if agent_id in master.agents.recovered:
        state, finding = pb.OPERATION_RECOVERING, "Agent is recovered but has not re-registered"
    elif agent_id in master.registry.unreachable:
        state, finding = pb.OPERATION_UNREACHABLE, "Agent is unreachable"
    elif agent_id in master.registry.gone:
        state, finding = pb.OPERATION_GONE_BY_OPERATOR, "Agent marked gone by operator"
    else:
        state, finding = pb.OPERATION_UNKNOWN, "Operation is unknown"
    return pb.OperationStatus(
        operation_id=asked.operation_id,
        state=state,
        message=f"Reconciliation: {finding}",
        agent_id=asked.agent_id if asked.HasField("agent_id") else None,
        resource_provider_id=asked.resource_provider_id if asked.HasField("resource_provider_id") else None,
    )
