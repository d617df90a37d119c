"""Counting a request's slots over many agents, and finding why not even an empty cluster would have enough."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from offerd.model.resources.algebra import UNIT, Resources
from offerd.model.slots.fitting import SlotSpec, count_members

A = TypeVar("A", bound=Hashable)  # The caller's record of an agent.


class Site(Generic[A]):
    """The agents that share one value of a request's `same`, or all agents if it has no `same`."""

    __slots__ = ("agents", "slots", "values")

    def __init__(self) -> None:
        self.agents: dict[A, int] = {}  # The slots on each.
        self.values: dict[str, int] = {}  # How many of the agents have each value of `distinct`.
        self.slots = 0  # How many slots could be used together.


class Placement(Generic[A]):
    """Slots by agent, where no two slots may share the attribute `distinct`, and all must share `same`."""

    def __init__(self, distinct: Hashable, same: Hashable, attributes: Callable[[A], Mapping[Any, str]]) -> None:
        self._distinct, self._same, self._attributes = distinct, same, attributes
        self.sites: dict[str | None, Site[A]] = {}

    def site_key(self, agent: A) -> str | None:
        return None if self._same is None else self._attributes(agent)[self._same]

    def record(self, agent: A, slots: int) -> Site[A]:
        """Set the number of slots on the agent, and return the agent's site."""
        if (site := self.sites.get(key := self.site_key(agent))) is None:
            site = self.sites[key] = Site()
        before = site.agents.pop(agent, 0)
        if slots:
            site.agents[agent] = slots
        if self._distinct is None:
            site.slots += slots - before
        else:
            value = self._attributes(agent)[self._distinct]
            if sharing := site.values.pop(value, 0) + bool(slots) - bool(before):
                site.values[value] = sharing
            site.slots = len(site.values)
        return site

    def slots_on(self, agent: A) -> int:
        site = self.sites.get(self.site_key(agent))
        return site.agents.get(agent, 0) if site else 0

    def keep_only(self, is_kept: Callable[[A], bool]) -> None:
        for key, site in list(self.sites.items()):
            for agent in [it for it in site.agents if not is_kept(it)]:
                self.record(agent, 0)
            if not site.agents:
                del self.sites[key]

    def most(self) -> int:
        """Return the most slots that could be used together."""
        return max((site.slots for site in self.sites.values()), default=0)


class Obstacle(NamedTuple):
    """Why a request can never fit. Each caller words it for its own users."""

    code: Literal["no_match", "too_large", "too_many"]
    room: int = 0  # With `too_many`: the slots that do fit.
    resource: str | None = None  # With `too_large`: a name of which no agent has enough, if there is one.
    needed: int = 0  # How much of that resource a slot needs, in thousandths.
    largest: int = 0  # The most that an agent has of it.


def find_obstacle(
    slot: SlotSpec, wanted: int, placement: Placement[A], totals: Iterable[tuple[A, Resources]]
) -> Obstacle | None:
    """Return why `wanted` slots can never run at the same time, or None if they can.

    `totals` has each agent that matches the request, with all that the request may use of it. It is read only until
    enough slots are found. `placement` must be empty.
    """
    pools: list[Resources] = []
    slots = 0
    for agent, pool in totals:
        if not pools or pool != pools[-1]:  # Neighbouring agents are often alike.
            pools.append(pool)
            slots = slot.count(pool)
        if slots and placement.record(agent, slots).slots >= wanted:
            return None
    if not pools:
        return Obstacle("no_match")
    if room := placement.most():
        return Obstacle("too_many", room=room)
    for name, needed in slot.resources.quantities.items():
        largest = max(pool.quantities.get(name) or count_members(pool, name) * UNIT for pool in pools)
        if largest < needed:
            return Obstacle("too_large", resource=name, needed=needed, largest=largest)
    return Obstacle("too_large")
