"""Validates an `ExecutorInfo`. The result is cached by the message's bytes."""

from offerd.master.state.records import ExecutorSpec
from offerd.master.validation.claims import claim_of
from offerd.master.validation.commands import check_container, check_environment, declared_cgroup_sharing
from offerd.model.errors import InvalidError
from offerd.model.identifiers import validate_id
from offerd.model.resources.algebra import UNIT, format_scalar
from offerd.model.resources.decoding import require_few_resources
from offerd.wire import ids
from offerd.wire.cache import BoundedCache, total_length
from offerd.wire.framing import fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.text import mend_text

Executor = pb.ExecutorInfo

GROUP_MINIMUM = {"cpus": UNIT // 100, "mem": 32 * UNIT, "disk": 1}


def spec_of(info: pb.ExecutorInfo, role: str) -> ExecutorSpec:
    """Describe an executor, validating only its resources. That is enough for one that is already running."""
    claim = claim_of(role, [resource.SerializeToString() for resource in info.resources])
    copy = Executor.FromString(info.SerializeToString())
    del copy.resources[:]
    encoded = copy.SerializeToString()
    copy.command.shell = copy.command.shell
    copy.command.environment.SetInParent()
    unordered = (copy.command.uris, copy.command.environment.variables, copy.labels.labels)
    in_order = [fields(1, sorted([item.SerializeToString() for item in items[:]])) for items in unordered]
    for items in unordered:
        del items[:]
    copy.labels.SetInParent()
    resources = Executor(resources=map(pb.Resource.FromString, claim.encoded)).SerializePartialToString()
    user = info.command.user.encode() or None
    canonical = fields(1, [copy.SerializeToString(), *in_order])
    return ExecutorSpec(info.executor_id.SerializeToString(), encoded + resources, claim, user, canonical)


def _for_task(key: tuple[bytes, str, bytes]) -> ExecutorSpec:
    framework_id, role, encoded = key
    info = mend_text(Executor.FromString(encoded))
    if not info.HasField("framework_id"):
        info.framework_id.MergeFromString(framework_id)
    spec = _check(info, framework_id, role)
    if info.HasField("type") and info.type != Executor.CUSTOM:
        raise InvalidError("'ExecutorInfo.type' must be 'CUSTOM'")
    if not info.HasField("command"):
        raise InvalidError("'ExecutorInfo.command' must be set")
    if any(kind.shared for kind in spec.claim.resources.scalars):
        raise InvalidError(f"Executor resources {spec.claim.resources} should not contain any shared resources")
    return spec


def _for_group(key: tuple[bytes, str, bytes]) -> ExecutorSpec:
    framework_id, role, encoded = key
    info = mend_text(Executor.FromString(encoded))
    spec = _check(info, framework_id, role)
    if info.type == Executor.UNKNOWN:
        raise InvalidError("'ExecutorInfo.type' must be set to 'DEFAULT' or 'CUSTOM'")
    if info.HasField("container") and info.container.type == pb.ContainerInfo.DOCKER:
        raise InvalidError("Docker ContainerInfo is not supported on the executor")
    for name, least in GROUP_MINIMUM.items():
        if (has := spec.claim.resources.quantities.get(name, 0)) < least:
            raise InvalidError(
                f"Executor '{info.executor_id.value}' uses less {name} ({format_scalar(has)}) "
                f"than the minimum required ({format_scalar(least)})"
            )
    return spec


# Looking up a framework's ID, a role and an encoded `ExecutorInfo` validates the executor.
task_executors = BoundedCache(_for_task, size=total_length)
group_executors = BoundedCache(_for_group, size=total_length)


def _check(info: pb.ExecutorInfo, framework_id: bytes, role: str) -> ExecutorSpec:
    _check_type(info)
    validate_id(info.executor_id.value.encode())
    if info.shutdown_grace_period.nanoseconds < 0:
        raise InvalidError("ExecutorInfo's 'shutdown_grace_period' must be non-negative")
    check_environment(info.command.environment)
    if info.HasField("container"):
        check_container(info.container)
        if declared_cgroup_sharing(info.container):
            raise InvalidError("The 'share_cgroups' field cannot be set to 'true' on executor containers")
    if info.framework_id.value != ids.text(framework_id):
        raise InvalidError(
            "ExecutorInfo has an invalid FrameworkID "
            f"(Actual: {info.framework_id.value or 'none'} vs Expected: {ids.text(framework_id)})"
        )
    require_few_resources(info.resources)
    return spec_of(info, role)


def _check_type(info: pb.ExecutorInfo) -> None:
    if info.type == Executor.CUSTOM and not info.HasField("command"):
        raise InvalidError("'ExecutorInfo.command' must be set for 'CUSTOM' executor")
    if info.type == Executor.DEFAULT:
        if info.HasField("command"):
            raise InvalidError("'ExecutorInfo.command' must not be set for 'DEFAULT' executor")
        container = info.container
        if info.HasField("container") and (container.type != container.MESOS or container.mesos.HasField("image")):
            raise InvalidError("'ExecutorInfo.container' must be 'MESOS', with no image, for 'DEFAULT' executor")
