"""What a framework or an operator may do with roles, accounts, containers and resources."""

from collections.abc import Iterator

from google.protobuf.message import Message

from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Framework, capabilities_of, roles_of
from offerd.master.validation.commands import environment_secrets
from offerd.model.access.audit import audit
from offerd.model.access.privileges import Part, parts_to_grant, require_parts_granted
from offerd.model.errors import ForbiddenError
from offerd.model.resources.kinds import Kind
from offerd.model.resources.operations import Conversion, Operation
from offerd.wire import ids
from offerd.wire.cache import BoundedCache
from offerd.wire.codec import mend_text
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views


def principal_of(info: pb.FrameworkInfo) -> str | None:
    return info.principal if info.HasField("principal") else None


def apply_user_defaults(master: Master, info: pb.FrameworkInfo) -> None:
    """Give a user's framework her account, and her default role if it names none.

    Schedulers fill in `user` from their environment, which need not be that of the agents.
    """
    if user := master.evaluator.user(info.principal):
        if user.run_as and info.user not in user.run_as:
            info.user = user.run_as[0]
        if user.roles and not (info.HasField("role") or Capability.MULTI_ROLE in capabilities_of(info)):
            info.role = user.roles[0]


def authorize_roles(master: Master, info: pb.FrameworkInfo) -> None:
    master.evaluator.permits(principal_of(info)).require_roles(roles_of(info))


def authorize_task(master: Master, framework: Framework, task: views.TaskInfo) -> None:
    """Check a task's account and container, and those of its executor. The task's `executor` must be filled in."""
    info = framework.info
    permits = master.evaluator.permits(info.principal or None)
    if permits.is_unrestricted:
        return
    try:
        account, command = info.user, task.command
        asked: tuple[Part, ...] = environment_secrets[command.environment]
        if task.executor:
            own_account, has_command, for_executor = _executors[task.executor]
            account, asked = own_account or account, asked + for_executor
            if has_command:
                permits.require_account(account)
        permits.require_account(command.user.decode(errors="replace") or account)
        if task.container or task.health_check or task.check:
            asked += _containers[task.container] + _health_checks[task.health_check] + _checks[task.check]
        if asked:
            require_parts_granted(permits, asked)
    except ForbiddenError as error:
        named = {"framework_id": info.id.value, "task_id": ids.text(task.task_id)}
        audit("refused", "LAUNCH", principal=permits.principal, **named, reason=str(error))
        raise


def may_run_as_root(master: Master, framework: Framework, task: views.TaskInfo) -> bool:
    """Whether the task has a DOCKER container that may run as its image's user, who can be anyone."""
    parts = _executors[task.executor][2] if task.executor else _containers[task.container]
    if not any(isinstance(it, pb.ContainerInfo) and it.type == pb.ContainerInfo.DOCKER for it in parts):
        return False
    permits = master.evaluator.permits(framework.info.principal or None)
    return master.settings.root_submissions and permits.allow("run_tasks", "root")


def _read_executor(encoded: bytes) -> tuple[str, bool, tuple[Part, ...]]:
    executor = mend_text(pb.ExecutorInfo.FromString(encoded))
    return executor.command.user, executor.HasField("command"), tuple(parts_to_grant(executor))


def _parts_to_grant(kind: type[Message]) -> BoundedCache[bytes, tuple[Part, ...]]:
    return BoundedCache(lambda encoded: tuple(parts_to_grant(mend_text(kind.FromString(encoded)))) if encoded else ())


# The tasks of a job share these parts, so each is parsed once.
_executors = BoundedCache(_read_executor)
_containers, _health_checks, _checks = map(_parts_to_grant, (pb.ContainerInfo, pb.HealthCheck, pb.CheckInfo))


def authorize_operation(master: Master, principal: str | None, operation: Operation, conversion: Conversion) -> None:
    permits = master.evaluator.permits(principal)
    if permits.is_unrestricted:
        return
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
            for volume in (kind for kind in consumed if kind.volume_id):
                permits.require("resize_volumes", [volume.role], owner=volume.creator)


def _reservations(kinds: list[Kind], others: list[Kind]) -> Iterator[pb.Resource.ReservationInfo]:
    """The reservations of `kinds`, without the bottom of the stack that all of `kinds` and `others` share."""
    stacks = [kind.message().reservations[:] for kind in (*kinds, *others)]
    shared = 0
    while all(len(stack) > shared and stack[shared] == stacks[0][shared] for stack in stacks):
        shared += 1
    return (reservation for stack in stacks[: len(kinds)] for reservation in stack[shared:])
