"""Slots on agents, counted under a request's `distinct` and `same`."""

from collections.abc import Hashable

from offerd.allocator.state.records import Agent
from offerd.model.constraints import Selector


class Site:
    """The agents that share one value of `same`."""

    __slots__ = ("agents", "slots", "values")

    def __init__(self) -> None:
        self.agents: dict[Agent, int] = {}
        self.values: dict[str, int] = {}  # How many of them have each value of `distinct`.
        self.slots = 0  # How many could be used together.


class Placement:
    def __init__(self, distinct: Selector | None, same: Selector | None) -> None:
        self._distinct, self._same = distinct, same
        self.sites: dict[Hashable, Site] = {}

    def site_key(self, agent: Agent) -> Hashable:
        return None if self._same is None else agent.facts.values[self._same]

    def record(self, agent: Agent, slots: int) -> Site:
        """This replaces what was recorded for the agent before."""
        if (site := self.sites.get(key := self.site_key(agent))) is None:
            site = self.sites[key] = Site()
        before = site.agents.pop(agent, 0)
        if slots:
            site.agents[agent] = slots
        if self._distinct is None:
            site.slots += slots - before
        else:
            value = agent.facts.values[self._distinct]
            if sharing := site.values.pop(value, 0) + bool(slots) - bool(before):
                site.values[value] = sharing
            site.slots = len(site.values)
        return site

    def forget_inactive(self) -> None:
        for key, site in list(self.sites.items()):
            for agent in [it for it in site.agents if not it.active]:
                self.record(agent, 0)
            if not site.agents:
                del self.sites[key]

    def most(self) -> int:
        return max((site.slots for site in self.sites.values()), default=0)
