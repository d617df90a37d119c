"""The agents that a service's instances are bound to, because their volumes are there or each agent has one."""

from collections.abc import Mapping
from itertools import count

from offerd.jobs.services.versions import Release
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import Home, Table
from offerd.jobs.state.world import ListedAgent


class Homes:
    def __init__(self, state: State, service: str) -> None:
        self._clock, self._service, self._table = state.clock, service, Table(state.store, "homes", Home)
        self.by_index: dict[int, Home] = {}
        self.are_known = False  # Until the agents have been listed, a volume that exists might be made again.
        self._created_at = state.clock.monotonic()
        self._used_at: dict[int, float] = {}  # By index, when an instance with a volume last ended.

    def volume_id(self, index: int) -> str:
        return f"{self._service}.{index}"

    def set(self, index: int, home: Home | None) -> None:
        if home:
            self.by_index[index] = home
            self._table.put(f"{self._service}/{index}", home)
        else:
            del self.by_index[index]
            self._table.delete(f"{self._service}/{index}")

    def note_use(self, index: int) -> None:
        """Call this when an instance with a volume ends. A list of agents that is on its way may lack that volume."""
        self._used_at[index] = self._clock.monotonic()

    def follow(
        self, agents: Mapping[str, ListedAgent], asked_at: float, release: Release, busy: frozenset[int]
    ) -> bool:
        """Give homes and take them away, by a list that was asked for at a monotonic time. Returns if that is news."""
        if asked_at < self._created_at:
            return False
        before, were_known, self.are_known = dict(self.by_index), self.are_known, True
        if release.settings.every_agent:
            self._follow_agents(agents, release, busy)
        else:
            self._follow_volumes(agents, release, busy | {it for it, at in self._used_at.items() if at >= asked_at})
        return self.by_index != before or not were_known

    def _follow_agents(self, agents: Mapping[str, ListedAgent], release: Release, busy: frozenset[int]) -> None:
        """A new master lists no agent until it has returned, so an absent one keeps its index while that is busy."""
        request = release.maker.request
        for index, home in list(self.by_index.items()):
            listed = agents.get(home.agent_id)
            if not listed.agent.suits(request) if listed and listed.is_active else index not in busy:
                self.set(index, None)
        housed = {it.agent_id for it in self.by_index.values()}
        free = (it for it in count() if it not in self.by_index and it not in busy)
        for agent_id, listed in agents.items():
            if listed.is_active and agent_id not in housed and listed.agent.suits(request):
                self.set(next(free), Home(agent_id, listed.agent.hostname))

    def _follow_volumes(self, agents: Mapping[str, ListedAgent], release: Release, busy: frozenset[int]) -> None:
        """A volume may be left by an earlier service of this name, be destroyed, or never have been made.

        Its machine may also have come back as a new agent.
        """
        role = release.framework.role
        for index, home in list(self.by_index.items()):
            listed = agents.get(home.agent_id)
            if (
                index not in busy
                and listed
                and listed.is_active
                and (role, self.volume_id(index)) not in listed.volumes
            ):
                self.set(index, None)
        for listed in agents.values():
            for its_role, volume_id in sorted(listed.volumes):
                service, _, number = volume_id.rpartition(".")
                if (its_role, service) != (role, self._service) or not (number.isdecimal() and len(number) < 10):
                    continue
                known, found = self.by_index.get(int(number)), Home(listed.agent.id, listed.agent.hostname)
                is_vacant = not known or (known.agent_id not in agents and known.hostname == found.hostname)
                if is_vacant and int(number) not in busy:
                    self.set(int(number), found)
