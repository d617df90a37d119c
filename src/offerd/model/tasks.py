"""Facts about tasks and operations that master, agent and client share.

As in Mesos, a live task may move to any state, so there are sets of terminal states and no table of transitions.
"""

from offerd.wire.proto import mesos_pb2 as pb

TERMINAL_TASK_STATES = frozenset(
    {
        pb.TASK_FINISHED,
        pb.TASK_FAILED,
        pb.TASK_KILLED,
        pb.TASK_ERROR,
        pb.TASK_LOST,
        pb.TASK_DROPPED,
        pb.TASK_GONE,
        pb.TASK_GONE_BY_OPERATOR,
    }
)
FAILED_TASK_STATES = TERMINAL_TASK_STATES - {pb.TASK_FINISHED, pb.TASK_KILLED}

# A framework without the capability PARTITION_AWARE is told TASK_LOST in place of each of these.
PARTITION_AWARE_STATES = frozenset(
    {pb.TASK_DROPPED, pb.TASK_UNREACHABLE, pb.TASK_GONE, pb.TASK_GONE_BY_OPERATOR, pb.TASK_UNKNOWN}
)

# Mesos's words in the answer to a reconciliation, if the master has a record of the task.
LATEST_STATE_MESSAGE = "Reconciliation: Latest task state"

TERMINAL_OPERATION_STATES = frozenset(
    {
        pb.OPERATION_FINISHED,
        pb.OPERATION_FAILED,
        pb.OPERATION_ERROR,
        pb.OPERATION_DROPPED,
        pb.OPERATION_GONE_BY_OPERATOR,
    }
)

TASK_STATE_NAMES = {number: name for name, number in pb.TaskState.items()}

# A task sets this to the name of a variable, which its agent then sets to the interface that has the agent's address.
INTERFACE_VARIABLE = "OFFERD_SET_INTERFACE"
WORKDIR_VARIABLE = "OFFERD_WORKDIR"  # A task sets this to the directory in which its command is to start.

# A framework chooses its tasks' grace periods. This caps them where another framework waits for the resources.
MAX_EVICTION_SECONDS = 60.0

FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 0.25, 60.0


def next_backoff(last: float, ran_for: float) -> float:
    """The wait before a task that is kept alive restarts. It doubles each time, until a run outlasts the longest."""
    if not last or ran_for > LONGEST_BACKOFF_SECONDS:
        return FIRST_BACKOFF_SECONDS
    return min(2 * last, LONGEST_BACKOFF_SECONDS)


def container_of(task: pb.Task) -> pb.ContainerID | None:
    """Return the container that the task's status updates name, or None before the first update."""
    statuses = (it.container_status for it in reversed(task.statuses))
    return next((it.container_id for it in statuses if it.HasField("container_id")), None)


def sandbox_of(task: pb.Task, latest: bool = False) -> str:
    """Return the path at which the agent serves the task's files.

    `latest` names the executor's last run, which is the only one that Mesos's agent serves under such a path.
    """
    runs = f"/frameworks/{task.framework_id.value}/executors/{task.executor_id.value or task.task_id.value}/runs"
    if (container := container_of(task)) is None:
        return f"{runs}/latest"
    if container.HasField("parent"):
        return f"{runs}/{'latest' if latest else container.parent.value}/containers/{container.value}"
    return f"{runs}/{'latest' if latest else container.value}"
