"""Notices agents that have fallen silent, and limits how fast they are marked unreachable."""

from collections import defaultdict
from collections.abc import Callable
from itertools import count
from math import remainder

from offerd.master.settings import MasterSettings
from offerd.master.state.records import Agent
from offerd.model.services import Clock, Mailer
from offerd.wire.proto.internal_pb2 import MasterSlaveConnection, PingSlaveMessage

GROUPS = 256
AGENTS_IN_A_ROW = 16  # So many agents in a row join one group, so that a small cluster seldom wakes its master.
STRIDE = 159  # About GROUPS over the golden ratio, so that any number of groups is spread evenly.

_PINGS = {connected: PingSlaveMessage(connected=connected).SerializeToString() for connected in (True, False)}


class Pinger:
    """Pings agents in groups, each at its own point in the interval, so that they are never all pinged at once.

    Silence is counted in pings and not in seconds, so a master that stalls blames no agent for it.
    """

    def __init__(
        self, settings: MasterSettings, clock: Clock, mailer: Mailer, on_silent: Callable[[Agent], None]
    ) -> None:
        self._interval, self._max_missed = settings.agent_ping_timeout, settings.max_agent_ping_timeouts
        self._clock, self._mailer, self._on_silent = clock, mailer, on_silent
        self._groups: dict[int, list[Agent]] = {}
        self._serials = count()
        # Tells a registering agent after how long without pings to give up on this master.
        connection = MasterSlaveConnection(total_ping_timeout_seconds=self._interval * self._max_missed)
        self.connection = connection.SerializeToString()

    def watch(self, agent: Agent) -> None:
        """Ping the agent until it is removed. Its first ping comes within one interval."""
        group = next(self._serials) // AGENTS_IN_A_ROW * STRIDE % GROUPS
        if group not in self._groups:
            self._groups[group] = []
            self._arm(group, group / GROUPS * self._interval)
        self._groups[group].append(agent)

    def _arm(self, group: int, delay: float) -> None:
        self._clock.call_later(delay, self._ping, group, self._clock.monotonic() + delay)

    def _ping(self, group: int, due_at: float) -> None:
        if agents := [agent for agent in self._groups.pop(group) if not agent.removed]:
            self._groups[group] = agents
            # Return to the group's own point, or the groups that one stall delays would stay together for ever.
            self._arm(group, self._interval - remainder(self._clock.monotonic() - due_at, self._interval))
        for agent in agents:
            if agent.unanswered_pings >= self._max_missed and not agent.removed:
                self._on_silent(agent)
            agent.unanswered_pings += 1
            if not agent.removed:
                self._mailer.send(agent.pid, PingSlaveMessage.DESCRIPTOR.full_name, _PINGS[agent.connected])


class RemovalLimit:
    """--agent_removal_rate_limit, which keeps a fault of the network from emptying the cluster at once."""

    def __init__(self, clock: Clock, seconds_apart: float, counts: defaultdict[str, int]) -> None:
        self._clock, self._seconds_apart, self._counts = clock, seconds_apart, counts
        self._waiting: dict[bytes, Callable[[], bool]] = {}
        self._pausing = False

    def ask(self, agent_id: bytes, remove: Callable[[], bool]) -> None:
        """Call `remove` when the limit allows. If the agent was heard from, it returns False, which uses up no turn."""
        if agent_id not in self._waiting:
            self._counts["slave_unreachable_scheduled"] += 1
            self._waiting[agent_id] = remove
        if not self._pausing:
            self._next()

    def _next(self) -> None:
        self._pausing = False
        while self._waiting and not self._pausing:
            removed = self._waiting.pop(next(iter(self._waiting)))()
            self._counts["slave_unreachable_completed" if removed else "slave_unreachable_canceled"] += 1
            if removed and self._seconds_apart:
                self._pausing = True
                self._clock.call_later(self._seconds_apart, self._next)
