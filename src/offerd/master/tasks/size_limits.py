"""What keeps an agent's report of its work within the 2 GiB that one protobuf message can have."""

from collections import Counter

from offerd.master.state.records import Agent, Framework
from offerd.master.validation.executors import ExecutorSpec
from offerd.model.errors import InvalidError
from offerd.wire.proto import views_pb2 as views

MAX_STATUSES = 32  # In one task's history. Only a task that swings between two states reaches it.
MAX_STATUS_BYTES = 64 << 10  # In that history. The framework gets each update whole.
KEPT_MESSAGE_CHARACTERS = 4096
SMALL_LAUNCH_BYTES = 64 << 10
MAX_LARGE_BYTES = 1 << 30  # For one agent. The rest of a report is left for small tasks, statuses and reservations.


def kept_status(status: views.TaskStatus) -> bytes:
    """As it is kept in a task's history. The status is changed, and need not have been checked."""
    status.ClearField("data")
    if _is_large(status) and len(message := status.message) > KEPT_MESSAGE_CHARACTERS:
        start: str | bytes = message[:KEPT_MESSAGE_CHARACTERS]  # It is bytes if it is not UTF-8.
        status.message = (start.decode(errors="replace") if isinstance(start, bytes) else start) + "..."
    for name in ("labels", "check_status", "container_status"):
        if _is_large(status):
            status.ClearField(name)
    return status.SerializePartialToString()


def _is_large(status: views.TaskStatus) -> bool:
    return len(status.SerializePartialToString()) > MAX_STATUS_BYTES


def check_room_in_report(agent: Agent, framework: Framework, size: int, spec: ExecutorSpec | None) -> None:
    """For new tasks whose records have this size, and their executor.

    A framework may take half of the room that the others leave, so none takes it all. A small launch always fits.
    """
    if spec and not agent.executor(framework.id, spec.id):
        size += len(spec.encoded)
    if size + len(framework.encoded_info) <= SMALL_LAUNCH_BYTES:
        return
    taken = Counter({framework: size})
    for task in agent.tasks.values():
        taken[task.framework] += len(task.listing.encoded)
    for executor in agent.all_executors():
        taken[executor.framework] += len(executor.spec.encoded)
    taken.update({it: len(it.encoded_info) for it in taken})
    if taken[framework] > (room := max(MAX_LARGE_BYTES - taken.total() + taken[framework], 0) // 2):
        raise InvalidError(
            f"This framework's tasks and executors on agent {agent.hostname} would have {taken[framework]} bytes of "
            f"labels and other details, and the agent has room to report {room}; send less, or use another agent"
        )
