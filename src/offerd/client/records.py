"""Every record that the operator client returns, with the types of their fields. Times are Unix seconds.

Programs import them from here. The rows of listings are declared in `model/listings/`, since the master makes them.
"""

from collections.abc import Iterator
from typing import Generic, TypeVar

from msgspec import Struct, field

from offerd.model.listings.records import (
    AgentDetail,
    AgentRecord,
    Amounts,
    ContainerId,
    DrainBlocker,
    FrameworkDetail,
    FrameworkRecord,
    HoldingLimit,
    Label,
    Loss,
    LostTask,
    Reservation,
    RoleRecord,
    StatusRecord,
    TaskDetail,
    TaskRecord,
    UsageRecord,
    Volume,
)

__all__ = [
    "AgentDetail",
    "AgentRecord",
    "ContainerId",
    "DrainBlocker",
    "FrameworkDetail",
    "FrameworkRecord",
    "HoldingLimit",
    "Label",
    "Loss",
    "LostTask",
    "Machine",
    "Maintenance",
    "Page",
    "Quota",
    "Reservation",
    "RoleRecord",
    "StatusRecord",
    "TaskDetail",
    "TaskRecord",
    "UsageRecord",
    "Volume",
]

T = TypeVar("T")


class Page(Struct, Generic[T], frozen=True):
    """Part of a listing. `total` counts all that matches."""

    items: list[T]
    total: int
    dropped: int = 0  # Ended items that may have matched, but that the master has dropped from its history.
    dropped_failures: int = 0  # How many of the dropped tasks had failed.

    def __iter__(self) -> Iterator[T]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> T:
        return self.items[index]


class Quota(Struct, frozen=True):
    """With neither guarantees nor limits, a role has no quota."""

    guarantees: Amounts = field(default_factory=dict)
    limits: Amounts = field(default_factory=dict)


class Machine(Struct, frozen=True, omit_defaults=True):
    """An agent is on this machine if both its hostname and its IP address match."""

    hostname: str = ""
    ip: str = ""


class Maintenance(Struct, frozen=True):
    machine: Machine
    start: float
    seconds: float | None  # None if the maintenance has no end.
    down: bool = False
