"""The lifecycles of the agent, of an executor and of a task, as tables of (phase, event) -> next phase.

The phases are Mesos's, but for REGISTERED, which it calls RUNNING. A phase changes only through its table. Input from a
peer is checked before it becomes an event, so an event without a row is a bug of the agent, and stops it.

A task's phase says where the task is, and is not the state that its updates report. As in Mesos, an executor may move a
live task between any states in any order, even from TASK_RUNNING back to TASK_STARTING, so all those are one event.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import TypeVar

from offerd.model.errors import InvariantError


class AgentPhase(Enum):
    RECOVERING = auto()  # Custom executors from before a restart have yet to subscribe again.
    DISCONNECTED = auto()
    REGISTERED = auto()
    TERMINATING = auto()


class AgentEvent(Enum):
    RECOVERED = auto()
    MASTER_ACCEPTED = auto()
    MASTER_LOST = auto()
    STOP_ORDERED = auto()


AGENT_TRANSITIONS = {
    (AgentPhase.RECOVERING, AgentEvent.RECOVERED): AgentPhase.DISCONNECTED,
    (AgentPhase.DISCONNECTED, AgentEvent.MASTER_ACCEPTED): AgentPhase.REGISTERED,
    # The agent repeats its request until it is answered, so it may be answered twice.
    (AgentPhase.REGISTERED, AgentEvent.MASTER_ACCEPTED): AgentPhase.REGISTERED,
    (AgentPhase.REGISTERED, AgentEvent.MASTER_LOST): AgentPhase.DISCONNECTED,
    # No row leaves TERMINATING. A second order may end more than the first, as SIGUSR1 does after SIGTERM.
    **{(phase, AgentEvent.STOP_ORDERED): AgentPhase.TERMINATING for phase in AgentPhase},
}


class ExecutorPhase(Enum):
    """The values are stored, and are the labels of metrics. Only a custom executor is ever REGISTERING."""

    REGISTERING = "registering"
    RUNNING = "running"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


class ExecutorEvent(Enum):
    SUBSCRIBED = auto()
    AGENT_RESTARTED = auto()  # Only for a custom executor, which must then subscribe again.
    STOP_ORDERED = auto()
    EXITED = auto()  # Also when its process could not be started, or was lost.


EXECUTOR_TRANSITIONS = {
    (ExecutorPhase.REGISTERING, ExecutorEvent.SUBSCRIBED): ExecutorPhase.RUNNING,
    (ExecutorPhase.REGISTERING, ExecutorEvent.AGENT_RESTARTED): ExecutorPhase.REGISTERING,
    (ExecutorPhase.REGISTERING, ExecutorEvent.STOP_ORDERED): ExecutorPhase.TERMINATING,
    (ExecutorPhase.REGISTERING, ExecutorEvent.EXITED): ExecutorPhase.TERMINATED,
    (ExecutorPhase.RUNNING, ExecutorEvent.SUBSCRIBED): ExecutorPhase.RUNNING,  # After a lost connection.
    (ExecutorPhase.RUNNING, ExecutorEvent.AGENT_RESTARTED): ExecutorPhase.REGISTERING,
    (ExecutorPhase.RUNNING, ExecutorEvent.STOP_ORDERED): ExecutorPhase.TERMINATING,
    (ExecutorPhase.RUNNING, ExecutorEvent.EXITED): ExecutorPhase.TERMINATED,
    # An order to stop is never taken back. An executor that subscribes after it is sent SHUTDOWN.
    (ExecutorPhase.TERMINATING, ExecutorEvent.SUBSCRIBED): ExecutorPhase.TERMINATING,
    (ExecutorPhase.TERMINATING, ExecutorEvent.AGENT_RESTARTED): ExecutorPhase.TERMINATING,
    (ExecutorPhase.TERMINATING, ExecutorEvent.STOP_ORDERED): ExecutorPhase.TERMINATING,
    (ExecutorPhase.TERMINATING, ExecutorEvent.EXITED): ExecutorPhase.TERMINATED,
}


class TaskPhase(Enum):
    """Each value is the list of GET_TASKS that shows such a task."""

    PENDING = "pending_tasks"  # The task has no executor yet, and may be waiting for a dying process's resources.
    QUEUED = "queued_tasks"  # The task's custom executor has yet to subscribe.
    LAUNCHED = "launched_tasks"
    TERMINATED = "terminated_tasks"  # The task has a terminal state, and updates that are not acknowledged.
    COMPLETED = "completed_tasks"


class TaskEvent(Enum):
    QUEUED = auto()
    DELIVERED = auto()
    LIVE_UPDATE = auto()
    TERMINAL_UPDATE = auto()
    STREAM_CLOSED = auto()  # The last update was acknowledged, or nobody is left to acknowledge it.


TASK_TRANSITIONS = {
    (TaskPhase.PENDING, TaskEvent.QUEUED): TaskPhase.QUEUED,
    (TaskPhase.PENDING, TaskEvent.DELIVERED): TaskPhase.LAUNCHED,
    (TaskPhase.PENDING, TaskEvent.TERMINAL_UPDATE): TaskPhase.TERMINATED,
    (TaskPhase.QUEUED, TaskEvent.DELIVERED): TaskPhase.LAUNCHED,
    (TaskPhase.QUEUED, TaskEvent.TERMINAL_UPDATE): TaskPhase.TERMINATED,
    (TaskPhase.LAUNCHED, TaskEvent.LIVE_UPDATE): TaskPhase.LAUNCHED,
    (TaskPhase.LAUNCHED, TaskEvent.TERMINAL_UPDATE): TaskPhase.TERMINATED,
    # No update has a row from here on: the first terminal state stands.
    (TaskPhase.TERMINATED, TaskEvent.STREAM_CLOSED): TaskPhase.COMPLETED,
}

_Phase = TypeVar("_Phase", bound=Enum)
_Event = TypeVar("_Event", bound=Enum)


def next_phase(table: Mapping[tuple[_Phase, _Event], _Phase], phase: _Phase, event: _Event, subject: str) -> _Phase:
    if (following := table.get((phase, event))) is None:
        raise InvariantError(f"The lifecycle of {subject} has no transition from {phase} on {event}")
    return following
