"""The operator client's records, under the module name that the manual of offerd 0.1.0 gives for them."""

from offerd.client.operator.records import Machine, Maintenance, Page, Quota
from offerd.model.listings.records import (
    AgentDetail,
    AgentRecord,
    ContainerId,
    FrameworkDetail,
    FrameworkRecord,
    Label,
    Reservation,
    RoleRecord,
    StatusRecord,
    TaskDetail,
    TaskRecord,
    Volume,
)

__all__ = [
    "AgentDetail",
    "AgentRecord",
    "ContainerId",
    "FrameworkDetail",
    "FrameworkRecord",
    "Label",
    "Machine",
    "Maintenance",
    "Page",
    "Quota",
    "Reservation",
    "RoleRecord",
    "StatusRecord",
    "TaskDetail",
    "TaskRecord",
    "Volume",
]
