"""What a task may ask for and offerd does not do. Such a task fails, and is told the field."""

from collections.abc import Iterable, Iterator

from offerd.wire.proto import mesos_pb2 as pb


def unsupported_in_executor(executor: pb.ExecutorInfo) -> Iterator[str]:
    if executor.type == pb.ExecutorInfo.DEFAULT:
        yield "the DEFAULT executor (executor.type)"
    yield from _in_command(executor.command, "executor.command")
    if executor.HasField("container"):
        yield from _in_container(executor.container, "executor.container")
    yield from _in_resources(executor.resources)


def unsupported_in_task(task: pb.TaskInfo, *, is_command: bool) -> Iterator[str]:
    if task.limits:
        yield "resource limits (limits)"
    yield from _in_resources(task.resources)
    if not is_command:  # All else is for its executor to honour.
        return
    yield from _in_command(task.command, "command")
    if task.HasField("container"):
        yield from _in_container(task.container, "container")
    if task.HasField("health_check"):
        yield "health checks (health_check)"
    if task.HasField("check"):
        yield "checks (check)"


def _in_command(command: pb.CommandInfo, path: str) -> Iterator[str]:
    if command.uris:
        yield f"fetching URIs ({path}.uris)"
    if any(variable.type == pb.Environment.Variable.SECRET for variable in command.environment.variables):
        yield f"secrets ({path}.environment)"


def _in_container(container: pb.ContainerInfo, path: str) -> Iterator[str]:
    if container.type == pb.ContainerInfo.DOCKER or container.mesos.HasField("image"):
        yield f"container images ({path}.{'mesos.image' if container.mesos.HasField('image') else 'docker'})"
    for field, _ in container.ListFields():
        if field.name not in ("type", "docker", "mesos"):
            yield f"container options ({path}.{field.name})"


def _in_resources(resources: Iterable[pb.Resource]) -> Iterator[str]:
    for resource in resources:
        if resource.disk.HasField("volume") and resource.disk.volume.mode == pb.Volume.RO:
            yield f"read-only volumes (the mode of '{resource.disk.persistence.id}')"
