"""What a task may ask for and the agent does not do. Such a task fails, and is told the field.

The host refuses, in the same way, the container options that it cannot honour.
"""

from collections.abc import Iterator

from offerd.agent.probing import faults_in_checks
from offerd.wire.proto import mesos_pb2 as pb


def unsupported_in_executor(executor: pb.ExecutorInfo) -> Iterator[str]:
    yield from unsupported_in_command(executor.command, "executor.command")
    if executor.type == pb.ExecutorInfo.DEFAULT:  # It has no process that these could be applied to.
        if executor.command.uris:
            yield "URIs on the default executor, only on its tasks (executor.command.uris)"
        for field, value in executor.container.ListFields():
            if field.name != "type" and value != pb.ContainerInfo.MesosInfo():
                yield f"container options on the default executor (executor.container.{field.name})"


def unsupported_in_task(task: pb.TaskInfo) -> Iterator[str]:
    """Of a task that the agent runs itself. What a custom executor's task asks for is that executor's business."""
    yield from unsupported_in_command(task.command, "command")
    if task.HasField("health_check") or task.HasField("check"):
        yield from unsupported_in_command(task.health_check.command, "health_check.command")
        yield from unsupported_in_command(task.check.command.command, "check.command")
        yield from faults_in_checks(task)


def unsupported_in_command(command: pb.CommandInfo, path: str) -> Iterator[str]:
    for variable in command.environment.variables:
        if variable.type == pb.Environment.Variable.SECRET and not variable.secret.HasField("value"):
            yield f"secrets by reference ({variable.name} in {path}.environment)"
