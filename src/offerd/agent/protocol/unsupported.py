"""What a task may ask for and the agent does not support. Such a task fails, with a message that names the field.

The host refuses, in the same way, the container options that it cannot honour.
"""

from collections.abc import Iterator, Sequence

from offerd.agent.host import is_reference
from offerd.agent.probing import unsupported_in_checks
from offerd.model.resources.decoding import entry_of
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import Call

_DEFAULT_EXECUTOR_OPTIONS = ("type", "linux_info", "rlimit_info", "network_infos", "hostname", "volumes")


def unsupported_in_executor(executor: pb.ExecutorInfo) -> Iterator[str]:
    if executor.type == pb.ExecutorInfo.DEFAULT:
        # It has no process. Its tasks share its network and may share its IPC namespace. The rest would not reach them.
        for field, value in executor.container.ListFields():
            if field.name not in _DEFAULT_EXECUTOR_OPTIONS and value != pb.ContainerInfo.MesosInfo():
                yield f"container options on the default executor (executor.container.{field.name})"
        if any(not volume.container_path.startswith("/") for volume in executor.container.volumes):
            yield "volumes in the sandbox of the default executor (executor.container.volumes)"


def unsupported_in_task(task: pb.TaskInfo) -> Iterator[str]:
    """Check a task that the agent runs itself. What a custom executor's task asks for is that executor's business."""
    if task.HasField("health_check") or task.HasField("check"):
        inherited = task.command.environment.variables
        yield from unsupported_in_command(task.health_check.command, "health_check.command", inherited)
        yield from unsupported_in_command(task.check.command.command, "check.command", inherited)
        yield from unsupported_in_checks(task)


def unsupported_in_launch(call: Call.LaunchContainer) -> Iterator[str]:
    """Check a container of the API. The master does not count it, so it may take nothing that has only one user."""
    if call.container_id.parent.HasField("parent"):
        yield "more than one level of nesting, but for sessions (container_id.parent.parent)"
    for kind in (entry_of(resource).kind for resource in call.resources):
        if kind.volume_id is not None:
            yield "persistent volumes (resources)"
        elif not call.container_id.HasField("parent") and (kind.reserved or kind.revocable or kind.name == "gpus"):
            yield f"reserved or revocable resources, or gpus, in a standalone container (resources: {kind.name})"
    for name, limit in call.limits.items():
        if name not in ("cpus", "mem") or not limit.value > 0:
            yield f"a limit of {limit.value} on {name} (limits)"


def unsupported_in_command(
    command: pb.CommandInfo, path: str, inherited: Sequence[pb.Environment.Variable] = ()
) -> Iterator[str]:
    """Check the command of a check or a session. It inherits its container's secrets, and no others are resolved."""
    for variable in command.environment.variables:
        if is_reference(variable) and variable not in inherited:
            yield f"secrets by reference that the task itself lacks ({variable.name} in {path}.environment)"
