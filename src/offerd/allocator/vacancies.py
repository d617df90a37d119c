"""Parked agents by their free cpus and mem, so that a search in a full cluster need not look at them all."""

from collections.abc import Iterator

from offerd.allocator.state.records import Agent
from offerd.allocator.state.vectors import LANE, WIDTH, Packed

SIGNIFICANT_BITS = 3


class Vacancies:
    """An agent is filed by no less than it has free, and may stay filed when it is no longer parked."""

    def __init__(self) -> None:
        self.unfiled: dict[Agent, None] = {}  # Filing waits for a search, which may never come.
        self._files: dict[tuple[int, int], dict[Agent, None]] = {}
        self._filed: dict[Agent, tuple[int, int]] = {}

    def remove(self, agent: Agent) -> None:
        self.unfiled.pop(agent, None)
        if (key := self._filed.pop(agent, None)) is not None:
            del self._files[key][agent]
            if not self._files[key]:
                del self._files[key]

    def with_room_for(self, need: Packed) -> Iterator[Agent]:
        """And perhaps others. Agents may come and go while this is read."""
        for agent in list(self.unfiled):
            self.remove(agent)
            key = self._filed[agent] = _rounded_up(agent.free_size & LANE), _rounded_up(agent.free_size >> WIDTH & LANE)
            self._files.setdefault(key, {})[agent] = None
        cpus, mem = need & LANE, need >> WIDTH & LANE
        yield from [agent for key, file in self._files.items() if key[0] >= cpus and key[1] >= mem for agent in file]


def _rounded_up(amount: int) -> int:
    return amount | (1 << max(amount.bit_length() - SIGNIFICANT_BITS, 0)) - 1
