"""The holds that exist. Only the package `holds/` touches a `Hold`; other modules ask `HoldTable`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from offerd.allocator.state.records import Agent, Client, Request
from offerd.allocator.state.structures.vectors import Vector


@dataclass(slots=True, eq=False, repr=False)
class Hold:
    """The agents chosen for one waiting request. What is held stays free in the ledger, hidden from later clients."""

    request: Request
    site: str | None  # The value of the request's `same`.
    ends_at: float
    stall_seconds: float  # How long an agent may free nothing before another is tried.
    reviewed_at: float
    slots: dict[Agent, int] = field(default_factory=dict)
    by_value: dict[str, Agent] = field(default_factory=dict)  # By the value of the request's `distinct`.
    short: dict[Agent, None] = field(default_factory=dict)  # The agents whose slots are not yet free or lent.
    held: dict[Agent, Vector] = field(default_factory=dict)
    total: Vector = 0  # The sum of `held`.
    progressed: set[Agent] = field(default_factory=set)  # The agents that freed something since the last review.
    tried: set[Agent] = field(default_factory=set)  # The agents that were given up because they freed nothing.
    reclaimed: bool = False  # What was lent on its agents has been taken back.
    displaced: int = 0  # The clients that lost agents to this hold, and may not take them back.

    def next_time(self) -> float:
        return min(self.ends_at, self.reviewed_at + self.stall_seconds)


class HoldTable:
    def __init__(self) -> None:
        self.by_client: dict[Client, Hold] = {}

    def total(self) -> Vector:
        return sum([hold.total for hold in self.by_client.values()])

    def amounts(self) -> Iterator[tuple[Client, Vector]]:
        return ((client, hold.total) for client, hold in self.by_client.items())

    def progress(self, request: Request) -> tuple[Vector, int, int] | None:
        """Return what is held for the request, on how many agents, and how many of those must free more."""
        hold = self.by_client.get(request.client)
        return (hold.total, len(hold.slots), len(hold.short)) if hold and hold.request is request else None

    def short_agents(self, request: Request) -> dict[Agent, None]:
        """Return the agents that must free more before the request's hold is complete."""
        return self.by_client[request.client].short
