"""Whether this caller may apply this operation on this agent."""

from offerd.master.authority import principal_of
from offerd.master.records import Agent, Capability, Framework
from offerd.model.errors import InvalidError
from offerd.model.operations import Conversion, Operation, check_unique_volumes, conversion_of, resources_in
from offerd.model.resource_decoding import entry_of
from offerd.model.resources import Resources
from offerd.wire.proto import mesos_pb2 as pb

AgentCapability = pb.AgentInfo.Capability


def check_framework_operation(operation: Operation, framework: Framework, agent: Agent, role: str) -> Conversion:
    if operation.reserve.source:
        raise InvalidError("Only an operator can change a reservation, with 'source'")
    if operation.HasField("id"):
        if AgentCapability.AGENT_OPERATION_FEEDBACK not in agent.capabilities:
            raise InvalidError("Operation requested feedback, but the agent lacks AGENT_OPERATION_FEEDBACK")
        if operation.id.SerializeToString() in framework.operations:
            raise InvalidError(f"Operation ID '{operation.id.value}' is in use; acknowledge its status first")
    principal = principal_of(framework.info)
    conversion = check_operation(operation, agent, principal, role)
    for kind in conversion.converted.kinds():
        if operation.type == Operation.RESERVE and kind.role != role:
            raise InvalidError(
                f"A reserve operation was attempted for a resource with role '{kind.role}', "
                f"but the resource was allocated to role '{role}'"
            )
        if kind.shared and Capability.SHARED_RESOURCES not in framework.capabilities:
            raise InvalidError(f"Creating {kind} needs the SHARED_RESOURCES capability")
    return conversion


def check_operation(operation: Operation, agent: Agent, principal: str | None, role: str | None = None) -> Conversion:
    """`role` is that of the offer, and None for an operator."""
    conversion = conversion_of(operation)
    for resource in resources_in(operation):
        if (allocated_to := entry_of(resource).allocated_to) not in (None, role) and (
            role or operation.reserve.resources
        ):
            raise InvalidError(f"Resource '{resource.name}' must not be allocated to role '{allocated_to}' here")
    total = agent.account.total
    match operation.type:
        case Operation.RESERVE:
            for kind in conversion.converted.kinds():
                _check_principal(principal, kind.message().reservations[-1].principal, "reservation")
        case Operation.CREATE:
            check_unique_volumes(total + conversion.converted)
            for kind in conversion.converted.scalars:
                if kind in total.scalars:
                    raise InvalidError(f"Persistence ID '{kind.volume_id}' is not unique")
                _check_principal(principal, kind.message().disk.persistence.principal, "disk.persistence")
        case Operation.DESTROY:
            _check_destroyable(conversion.consumed, agent)
        case Operation.GROW_VOLUME | Operation.SHRINK_VOLUME:
            if AgentCapability.RESIZE_VOLUME not in agent.capabilities:
                raise InvalidError("A volume cannot be resized on an agent without RESIZE_VOLUME capability")
    return conversion


def _check_principal(principal: str | None, named: str, place: str) -> None:
    if principal is not None and named != principal:
        raise InvalidError(f"The operation is by principal '{principal}', so '{place}.principal' must be the same")


def _check_destroyable(volumes: Resources, agent: Agent) -> None:
    if volumes not in agent.account.total:
        raise InvalidError(f"Persistent volumes not found: {volumes}")
    if in_use := volumes & agent.account.used:
        raise InvalidError(f"Persistent volumes in use: {in_use}")
