"""What a framework or an operator may do with roles, accounts, containers and resources."""

from collections.abc import Iterator

from offerd.master.state.master import Master
from offerd.master.state.records import Capability, Framework, capabilities_of, roles_of
from offerd.model.access.audit import audit
from offerd.model.access.privileges import require_granted
from offerd.model.errors import ForbiddenError
from offerd.model.resources.kinds import Kind
from offerd.model.resources.operations import Conversion, Operation
from offerd.wire import ids
from offerd.wire.cache import BoundedCache
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.text import mend_text

# The tasks of a job share these parts, so each is parsed once.
_executors: BoundedCache[bytes, pb.ExecutorInfo] = BoundedCache(lambda it: mend_text(pb.ExecutorInfo.FromString(it)))
_containers: BoundedCache[bytes, pb.ContainerInfo] = BoundedCache(lambda it: mend_text(pb.ContainerInfo.FromString(it)))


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
    permits = master.evaluator.permits(framework.principal or None)
    if permits.is_unrestricted:
        return
    info = framework.info
    try:
        account = info.user
        if task.executor:
            executor = _executors[task.executor]
            account = executor.command.user or account
            if executor.HasField("command"):
                permits.require_account(account)
            if executor.HasField("container"):
                require_granted(permits, executor.container)
        permits.require_account(task.command.user.decode(errors="replace") or account)
        if task.container:
            require_granted(permits, _containers[task.container])
    except ForbiddenError as error:
        named = {"framework_id": info.id.value, "task_id": ids.text(task.task_id)}
        audit("refused", "LAUNCH", principal=permits.principal, **named, reason=str(error))
        raise


def may_run_as_root(master: Master, framework: Framework, task: views.TaskInfo) -> bool:
    """Whether the task has a DOCKER container that may run as its image's user, who can be anyone."""
    container = _executors[task.executor].container if task.executor else _containers[task.container]
    if not container.HasField("type") or container.type != pb.ContainerInfo.DOCKER:
        return False
    permits = master.evaluator.permits(framework.principal or None)
    return master.settings.root_submissions and permits.allow("run_tasks", "root")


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
