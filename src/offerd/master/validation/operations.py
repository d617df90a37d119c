"""Validates an operation against its caller and its agent, and holds what the operations of one ACCEPT share."""

from dataclasses import dataclass

from offerd.allocator import Acceptance
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Capability, Framework
from offerd.master.validation.authorization import principal_of
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.resources.algebra import Draft, Resources
from offerd.model.resources.decoding import Entry
from offerd.model.resources.operations import Conversion, Operation, check_unique_volumes
from offerd.wire.proto import mesos_pb2 as pb

MAX_ERROR_LENGTH = 2000

AgentCapability = pb.AgentInfo.Capability

MAX_UNACKNOWLEDGED_BYTES = 32 << 20


class InvalidOffersError(OfferdError):
    """The offers of an ACCEPT are invalid, or became invalid while it was being carried out."""


@dataclass(slots=True)
class AcceptContext:
    master: Master
    framework: Framework
    agent: Agent
    role: str
    acceptance: Acceptance
    is_cancelled: bool = False
    owes_checkpoint: bool = False  # See `operations.applying.send_checkpoint`.

    def require_offers(self) -> None:
        """Raise if the ACCEPT has been cancelled. Call this in the same step that uses `acceptance`."""
        if self.is_cancelled:
            raise InvalidOffersError("The agent or the framework changed while the ACCEPT was being carried out")


def shorten_error(error: OfferdError) -> str:
    """Shorten an error, which may quote a long value and is repeated for each task or operation that it fails."""
    text, half = str(error), MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]} ... {text[-half:]}"


def check_framework_operation(operation: Operation, conversion: Conversion, context: AcceptContext) -> None:
    framework, agent, role = context.framework, context.agent, context.role
    if operation.reserve.source:
        raise InvalidError("Only an operator can change a reservation, with 'source'")
    if operation.HasField("id"):
        if AgentCapability.AGENT_OPERATION_FEEDBACK not in agent.capabilities:
            raise InvalidError("Operation requested feedback, but the agent lacks AGENT_OPERATION_FEEDBACK")
        if operation.id.SerializeToString() in framework.operations:
            raise InvalidError(f"Operation ID '{operation.id.value}' is in use; acknowledge its status first")
        if agent.operation_bytes.get(framework.id, 0) >= MAX_UNACKNOWLEDGED_BYTES:
            raise InvalidError(
                f"The framework has {MAX_UNACKNOWLEDGED_BYTES} bytes of unacknowledged operations on this agent; "
                "acknowledge their statuses first"
            )
    check_operation(operation, conversion, agent, context.acceptance.total, principal_of(framework.info))
    for kind in conversion.converted.kinds():
        if operation.type == Operation.RESERVE and kind.role != role:
            raise InvalidError(
                f"A reserve operation was attempted for a resource with role '{kind.role}', "
                f"but the resource was allocated to role '{role}'"
            )
        if kind.shared and Capability.SHARED_RESOURCES not in framework.capabilities:
            raise InvalidError(f"Creating {kind} needs the SHARED_RESOURCES capability")


def check_allocation(operation: Operation, entry: Entry, role: str | None) -> None:
    """Check the role that a resource is allocated to. `role` is the offer's, or None for an operator."""
    if entry.allocated_to not in (None, role) and (role or operation.reserve.resources):
        raise InvalidError(f"Resource '{entry.kind.name}' must not be allocated to role '{entry.allocated_to}' here")


def check_operation(
    operation: Operation, conversion: Conversion, agent: Agent, total: Draft, principal: str | None
) -> None:
    match operation.type:
        case Operation.RESERVE:
            for kind in conversion.converted.kinds():
                _check_principal(principal, kind.reserver, "reservation")
        case Operation.CREATE:
            check_unique_volumes(conversion.converted)
            for kind in conversion.converted.scalars:
                if agent.account.volumes.has_id_of(kind):
                    raise InvalidError(f"Persistence ID '{kind.volume_id}' is not unique")
                _check_principal(principal, kind.creator, "disk.persistence")
        case Operation.DESTROY:
            _check_destroyable(conversion.consumed, agent, total)
        case Operation.GROW_VOLUME | Operation.SHRINK_VOLUME:
            if AgentCapability.RESIZE_VOLUME not in agent.capabilities:
                raise InvalidError("A volume cannot be resized on an agent without RESIZE_VOLUME capability")


def _check_principal(principal: str | None, named: str, place: str) -> None:
    if principal is not None and named != principal:
        raise InvalidError(f"The operation is by principal '{principal}', so '{place}.principal' must be the same")


def _check_destroyable(volumes: Resources, agent: Agent, total: Draft) -> None:
    if volumes not in total:
        raise InvalidError(f"Persistent volumes not found: {volumes}")
    if in_use := volumes.filter(agent.account.volumes.is_in_use):
        raise InvalidError(f"Persistent volumes in use: {in_use}")
