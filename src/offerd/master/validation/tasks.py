"""Validates a `TaskInfo`, alone or in a group.

Parts that many tasks share are checked once, and cached by their bytes.
"""

from collections.abc import Callable
from typing import TypeVar

from google.protobuf.message import Message

from offerd.master.state.records import Agent, Claim
from offerd.master.validation.claims import claim_of
from offerd.master.validation.commands import check_container, check_environment, check_probe, declared_cgroup_sharing
from offerd.master.validation.operations import AcceptContext
from offerd.model.errors import InvalidError
from offerd.model.identifiers import validate_id
from offerd.model.resources.algebra import to_float
from offerd.model.tasks import WORKDIR_VARIABLE
from offerd.model.uploads import REQUIREMENTS_VARIABLE, UPLOAD_VARIABLE
from offerd.wire import ids
from offerd.wire.cache import BoundedCache
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.text import mend_text

M = TypeVar("M", bound=Message)

_SPECIAL_VARIABLES = (UPLOAD_VARIABLE, REQUIREMENTS_VARIABLE, WORKDIR_VARIABLE)


def check_task(task: views.TaskInfo, context: AcceptContext, asked: list[bytes], claim: Claim | None) -> Claim:
    """Make the checks that apply to every task, and fill in or upgrade the fields that Mesos does.

    `asked` is the task's encoded resources. `claim` is their validated form, if the caller has it already.
    """
    context.require_offers()
    task_id, has, framework, agent = task.task_id, task.HasField, context.framework, context.agent
    validate_id(ids.raw(task_id))
    if task_id in framework.tasks:
        raise InvalidError(f"Task has duplicate ID: {ids.text(task_id)}")
    if task_id in framework.unreachable_tasks:
        raise InvalidError(f"Task reuses the ID of an unreachable task: {ids.text(task_id)}")
    if task.agent_id != agent.id:
        raise InvalidError(
            f"Task uses invalid agent {ids.text(task.agent_id)} while agent {ids.text(agent.id)} is expected"
        )
    if has("kill_policy") and pb.KillPolicy.FromString(task.kill_policy).grace_period.nanoseconds < 0:
        raise InvalidError("Task's 'kill_policy.grace_period' must be non-negative")
    if has("max_completion_time") and pb.DurationInfo.FromString(task.max_completion_time).nanoseconds < 0:
        raise InvalidError("Task's `max_completion_time` must be non-negative")
    if has("check"):
        _checks[task.check]
    if has("health_check"):
        task.health_check = _health_checks[task.health_check]
    if not asked:
        raise InvalidError("Task uses no resources")
    try:
        claim = claim or claim_of(context.role, asked)
    except InvalidError as error:
        raise InvalidError(f"Task uses invalid resources: {error}") from None
    task.resources[:] = claim.encoded
    if environment := task.command.environment:
        _environments[environment]
    if not agent.offerd_version:
        check_for_older_agent(environment, task.executor, agent)
    if has("container"):
        _containers[task.container]
    if task.limits:
        _check_limits(task, claim, agent)
    return claim


def check_lone_task(task: views.TaskInfo) -> None:
    has = task.HasField
    if has("executor") == has("command"):
        raise InvalidError("Task should have at least one (but not both) of CommandInfo or ExecutorInfo present")
    if has("container") and not shares_cgroups(task.container):
        raise InvalidError("Only tasks in a task group may have 'share_cgroups' set to 'false'")


def check_grouped_task(task: views.TaskInfo) -> None:
    if task.container:
        container = pb.ContainerInfo.FromString(task.container)
        probe = pb.HealthCheck.FromString(task.health_check).type
        if container.network_infos and probe in (pb.HealthCheck.HTTP, pb.HealthCheck.TCP):
            raise InvalidError("HTTP and TCP health checks are not supported for a task with a network of its own")
        if container.type == pb.ContainerInfo.DOCKER:
            raise InvalidError("Docker ContainerInfo is not supported on the task")
    if task.limits and shares_cgroups(task.container):
        raise InvalidError("Resource limits may only be set for a task in a group if 'share_cgroups' is 'false'")


def shares_cgroups(container: bytes) -> bool:
    return declared_cgroup_sharing(pb.ContainerInfo.FromString(container)) is not False


def check_for_older_agent(environment: bytes, executor: bytes, agent: Agent) -> None:
    """An agent of Mesos or of offerd 0.1.0 would ignore these variables, and run the command in an empty sandbox."""
    if name := _task_variables[environment] or (executor and _executor_variables[executor]):
        raise InvalidError(
            f"Task sets {name}, and agent {agent.hostname} is of Mesos or of offerd 0.1.0, which has no uploads, "
            "requirements or workdir; upgrade the agent, or keep the task off it with a constraint"
        )


def _special_variable(environment: pb.Environment) -> str:
    """The name of the first variable that asks something of the agent, or else an empty string."""
    return next((it.name for it in environment.variables if it.name in _SPECIAL_VARIABLES), "")


def _check_limits(task: views.TaskInfo, claim: Claim, agent: Agent) -> None:
    if pb.AgentInfo.Capability.TASK_RESOURCE_LIMITS not in agent.capabilities:
        raise InvalidError("Agent is not capable of handling task resource limits")
    for limit in map(pb.TaskInfo.LimitsEntry.FromString, task.limits):
        if limit.key not in ("cpus", "mem"):
            raise InvalidError("Only cpus and mem may be included in a task's resource limits")
        if not (requested := claim.resources.quantities.get(limit.key)):
            raise InvalidError(f"When a {limit.key} limit is specified, a {limit.key} request must also be specified")
        if not limit.value.value >= to_float(requested):
            raise InvalidError(f"The {limit.key} limit must be greater than or equal to the {limit.key} request")


def _check_health_check(probe: pb.HealthCheck) -> None:
    if not probe.HasField("type") and probe.HasField("command") != probe.HasField("http"):  # As before Mesos 1.0.
        probe.type = pb.HealthCheck.COMMAND if probe.HasField("command") else pb.HealthCheck.HTTP
    check_probe(probe)


def _cached_check(kind: type[M], check: Callable[[M], None], context: str) -> BoundedCache[bytes, bytes]:
    """A cache whose lookup validates a message, and returns its bytes with whatever the check filled in."""

    def checked(encoded: bytes) -> bytes:
        try:
            check(message := mend_text(kind.FromString(encoded)))
        except InvalidError as error:
            raise InvalidError(f"{context}: {error}") from None
        return message.SerializeToString()

    return BoundedCache(checked)


_checks = _cached_check(pb.CheckInfo, check_probe, "Task uses invalid check")
_health_checks = _cached_check(pb.HealthCheck, _check_health_check, "Task uses invalid health check")
_environments = _cached_check(pb.Environment, check_environment, "Task's `CommandInfo` is invalid")
_containers = _cached_check(pb.ContainerInfo, check_container, "Task's `ContainerInfo` is invalid")
_task_variables: BoundedCache[bytes, str] = BoundedCache(lambda it: _special_variable(pb.Environment.FromString(it)))
_executor_variables: BoundedCache[bytes, str] = BoundedCache(
    lambda it: _special_variable(pb.ExecutorInfo.FromString(it).command.environment)
)
