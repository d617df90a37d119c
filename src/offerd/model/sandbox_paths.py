"""Where an agent serves a task's files."""

from offerd.wire.proto import mesos_pb2 as pb


def container_of(task: pb.Task) -> pb.ContainerID | None:
    """Its updates name it, so None before the first."""
    statuses = (it.container_status for it in reversed(task.statuses))
    return next((it.container_id for it in statuses if it.HasField("container_id")), None)


def sandbox_of(task: pb.Task, latest: bool = False) -> str:
    """`latest` is the last run of its executor, which is the only one that Mesos's agent serves under such a path."""
    runs = f"/frameworks/{task.framework_id.value}/executors/{task.executor_id.value or task.task_id.value}/runs"
    if (container := container_of(task)) is None:
        return f"{runs}/latest"
    if container.HasField("parent"):
        return f"{runs}/{'latest' if latest else container.parent.value}/containers/{container.value}"
    return f"{runs}/{'latest' if latest else container.value}"
