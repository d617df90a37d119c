"""What the ACLs let a framework or an operator do with roles, users and resources."""

from collections.abc import Iterable, Iterator

from offerd.master.state.records import roles_of
from offerd.model.access.acls import Acls
from offerd.model.resources.kinds import Kind
from offerd.model.resources.operations import Conversion, Operation
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views


def principal_of(info: pb.FrameworkInfo) -> str | None:
    return info.principal if info.HasField("principal") else None


def authorize_roles(acls: Acls, info: pb.FrameworkInfo) -> None:
    permits = acls.permits[principal_of(info)]
    permits.require("register_frameworks", roles_of(info) or ([] if permits.permissive else [None]))


def authorize_tasks(acls: Acls, info: pb.FrameworkInfo, tasks: Iterable[views.TaskInfo]) -> None:
    """Check the user of each task, and that of its custom executor. Each task's `executor` must be filled in."""
    permits = acls.permits[principal_of(info)]
    if permits.allow_all("run_tasks"):
        return
    for task in tasks:
        executor = pb.ExecutorInfo.FromString(task.executor)
        inherited = executor.command.user or info.user
        own = task.command.user.decode(errors="replace") or inherited
        permits.require("run_tasks", [own, inherited] if executor.HasField("command") else [own])


def authorize_operation(acls: Acls, principal: str | None, operation: Operation, conversion: Conversion) -> None:
    permits = acls.permits[principal]
    consumed, converted = list(conversion.consumed.kinds()), list(conversion.converted.kinds())
    match operation.type:
        case Operation.RESERVE if operation.reserve.source:
            permits.require("unreserve_resources", (it.principal for it in _reservations(consumed, converted)))
            permits.require("reserve_resources", (it.role for it in _reservations(converted, consumed)))
        case Operation.RESERVE:
            permits.require("reserve_resources", (kind.role for kind in converted))
        case Operation.UNRESERVE:
            permits.require("unreserve_resources", (kind.reserver for kind in consumed))
        case Operation.CREATE:
            permits.require("create_volumes", (kind.role for kind in converted))
        case Operation.DESTROY:
            permits.require("destroy_volumes", (kind.creator for kind in consumed))
        case _:
            permits.require("resize_volumes", (kind.role for kind in consumed))


def _reservations(kinds: list[Kind], others: list[Kind]) -> Iterator[pb.Resource.ReservationInfo]:
    """The reservations of `kinds`, without the bottom of the stack that all of `kinds` and `others` share."""
    stacks = [kind.message().reservations[:] for kind in (*kinds, *others)]
    shared = 0
    while all(len(stack) > shared and stack[shared] == stacks[0][shared] for stack in stacks):
        shared += 1
    return (reservation for stack in stacks[: len(kinds)] for reservation in stack[shared:])
