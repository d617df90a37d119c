"""Limits on tasks and statuses that keep an agent's report within protobuf's 2 GiB for one message."""

from collections import Counter

from offerd.master.state.records import Agent, ExecutorSpec, Framework
from offerd.model.errors import InvalidError
from offerd.wire.proto import views_pb2 as views

MAX_STATUSES = 32  # A task's history keeps so many. Only a task that flaps between two states has more.
MAX_STATUS_BYTES = 64 << 10  # A larger status is trimmed in the history. The framework gets it whole.
KEPT_MESSAGE_CHARACTERS = 4096
SMALL_LAUNCH_BYTES = 64 << 10
MAX_LARGE_BYTES = 1 << 30  # On one agent. The rest of its report is for small tasks, statuses and reservations.


def kept_status(status: views.TaskStatus) -> bytes:
    """Trim a status, in place, to what a task's history keeps, and encode it. It need not be valid."""
    status.ClearField("data")
    if _is_large(status) and len(message := status.message) > KEPT_MESSAGE_CHARACTERS:
        start: str | bytes = message[:KEPT_MESSAGE_CHARACTERS]  # Protobuf gives bytes for invalid UTF-8.
        status.message = (start.decode(errors="replace") if isinstance(start, bytes) else start) + "..."
    for name in ("labels", "check_status", "container_status"):
        if _is_large(status):
            status.ClearField(name)
    return status.SerializePartialToString()


def _is_large(status: views.TaskStatus) -> bool:
    return len(status.SerializePartialToString()) > MAX_STATUS_BYTES


def check_room_in_report(agent: Agent, framework: Framework, size: int, spec: ExecutorSpec | None) -> None:
    """Refuse new tasks of `size` bytes, and their executor, if the agent's report has no room for them.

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
