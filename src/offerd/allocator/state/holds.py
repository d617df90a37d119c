"""The agents that were chosen for one waiting gang or large slot."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from offerd.allocator.requests.reading import Request
from offerd.allocator.state.records import Agent
from offerd.allocator.state.vectors import Packed


@dataclass(slots=True, eq=False, repr=False)
class Plan:
    """Nothing moves in the books: what is set aside stays free, and is hidden from clients that come later in order."""

    request: Request
    site: Hashable
    ends_at: float
    patience: float  # How long an agent may free nothing before another is tried.
    reviewed_at: float
    slots: dict[Agent, int] = field(default_factory=dict)
    by_value: dict[str, Agent] = field(default_factory=dict)  # Under `distinct`.
    short: dict[Agent, None] = field(default_factory=dict)  # Where the slots are not yet free or lent.
    aside: dict[Agent, Packed] = field(default_factory=dict)
    total_aside: Packed = 0
    progressed: set[Agent] = field(default_factory=set)  # Since the last review.
    tried: set[Agent] = field(default_factory=set)  # Given up, for they freed nothing.
    reclaimed: bool = False  # What it lent has been called in.
    displaced: int = 0  # The clients that lost agents to it, and so may not take them back.

    def next_time(self) -> float:
        return min(self.ends_at, self.reviewed_at + self.patience)

    def set_aside(self, agent: Agent, amount: Packed) -> None:
        self.total_aside += amount - self.aside.get(agent, 0)
        self.aside[agent] = amount

    def assign(self, agent: Agent, slots: int) -> None:
        """Zero lets the agent go."""
        distinct = self.request.distinct
        if slots:
            agent.plan, self.slots[agent] = self, slots
            if distinct is not None:
                self.by_value[agent.facts.values[distinct]] = agent
            return
        agent.plan = None
        self.set_aside(agent, 0)
        del self.slots[agent], self.aside[agent]
        self.short.pop(agent, None)
        self.progressed.discard(agent)
        if distinct is not None:
            del self.by_value[agent.facts.values[distinct]]
