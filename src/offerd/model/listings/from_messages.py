"""The records of a task and of its statuses, made from their protobuf messages."""

from typing import Any

from offerd.model.legacy_json import quantities_json, resources_json
from offerd.model.listings.jobs import FRAMEWORK_PREFIX
from offerd.model.listings.records import ContainerId, Label, StatusRecord, TaskDetail
from offerd.model.resources.decoding import from_messages
from offerd.model.tasks import TASK_STATE_NAMES, container_of, sandbox_of
from offerd.wire.proto import mesos_pb2 as pb


def task_detail(
    task: pb.Task, *, framework_name: str, framework_user: str, hostname: str | None, agent_url: str | None
) -> TaskDetail:
    statuses, resources = list(map(status_record, task.statuses)), from_messages(task.resources)
    container = container_of(task)
    return TaskDetail(
        id=task.task_id.value,
        name=task.name,
        state=TASK_STATE_NAMES[task.state],
        framework_id=task.framework_id.value,
        framework_name=framework_name,
        agent_id=task.agent_id.value,
        hostname=hostname,
        role=task.resources[0].allocation_info.role if task.resources else "",
        user=task.user or framework_user,
        resources=quantities_json(resources.quantities),
        started=statuses[0].time if statuses else None,
        updated=statuses[-1].time if statuses else None,
        healthy=statuses[-1].healthy if statuses else None,
        message=statuses[-1].message if statuses else "",
        **work_of(task.framework_id.value, task.task_id.value, task.name),
        executor_id=task.executor_id.value or None,
        labels=[Label(it.key, it.value) for it in task.labels.labels],
        image=task.container.docker.image or task.container.mesos.image.docker.name or None,
        ports=resources_json(resources).get("ports"),
        statuses=statuses,
        agent_url=agent_url,
        sandbox=sandbox_of(task),
        container_id=None if container is None else _container_id(container),
    )


def work_of(framework_id: str, task_id: str, name: str) -> dict[str, Any]:
    """The `job` or `service` of a task. The jobs framework begins a task's ID with `NAME-JOB.` or with `SERVICE.`."""
    if not framework_id.startswith(FRAMEWORK_PREFIX):
        return {}
    start = task_id.partition(".")[0]
    return {"service": name} if start == name else {"job": start.rpartition("-")[2]}


def status_record(status: pb.TaskStatus) -> StatusRecord:
    return StatusRecord(
        state=TASK_STATE_NAMES[status.state],
        time=status.timestamp or None,
        source=pb.TaskStatus.Source.Name(status.source) if status.HasField("source") else None,
        reason=pb.TaskStatus.Reason.Name(status.reason) if status.HasField("reason") else None,
        message=status.message,
        healthy=status.healthy if status.HasField("healthy") else None,
    )


def _container_id(container: pb.ContainerID) -> ContainerId:
    return ContainerId(container.value, _container_id(container.parent) if container.HasField("parent") else None)
