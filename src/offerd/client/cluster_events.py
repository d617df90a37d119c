"""The events that `Operator.events` yields."""

from typing import TypeAlias

from msgspec import Struct

from offerd.model.listings.records import AgentDetail, FrameworkDetail, StatusRecord, TaskDetail


class Subscribed(Struct, frozen=True):
    """The whole state. This event comes first, and again after a reconnection, when it replaces all earlier state."""

    agents: list[AgentDetail]
    frameworks: list[FrameworkDetail]
    tasks: list[TaskDetail]


class TaskAdded(Struct, frozen=True):
    task: TaskDetail


class TaskUpdated(Struct, frozen=True):
    framework_id: str
    task_id: str
    state: str  # The task's latest state, which may be ahead of `status`.
    status: StatusRecord


class AgentAdded(Struct, frozen=True):
    agent: AgentDetail


class AgentRemoved(Struct, frozen=True):
    agent_id: str


class FrameworkAdded(Struct, frozen=True):
    framework: FrameworkDetail


class FrameworkUpdated(Struct, frozen=True):
    """The master's event has no counts of tasks, so `framework.tasks` is empty."""

    framework: FrameworkDetail


class FrameworkRemoved(Struct, frozen=True):
    framework_id: str


ClusterEvent: TypeAlias = (
    Subscribed
    | TaskAdded
    | TaskUpdated
    | AgentAdded
    | AgentRemoved
    | FrameworkAdded
    | FrameworkUpdated
    | FrameworkRemoved
)
