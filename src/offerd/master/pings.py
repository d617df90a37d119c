"""Noticing agents that have fallen silent."""

from collections import deque
from collections.abc import Callable

from offerd.master.records import Agent
from offerd.master.settings import Settings
from offerd.model.services import Clock, Mailer
from offerd.wire.proto.internal_pb2 import PingSlaveMessage

PINGS_PER_TURN = 200
WAKES_PER_INTERVAL = 50  # At most: pings that are due together are sent together.

_PINGS = {connected: PingSlaveMessage(connected=connected).SerializeToString() for connected in (True, False)}


class Pinger:
    """All agents have the same interval, so one queue in order of time does the work of a timer for each.

    Silence is counted in pings and not in seconds, so a master that stalls blames no agent for it.
    """

    def __init__(self, settings: Settings, clock: Clock, mailer: Mailer, on_silent: Callable[[Agent], None]) -> None:
        self._interval, self._patience = settings.agent_ping_timeout, settings.max_agent_ping_timeouts
        self._clock, self._mailer, self._on_silent = clock, mailer, on_silent
        self._due: deque[tuple[float, Agent]] = deque()
        self._armed = False

    def watch(self, agent: Agent) -> None:
        """Until the agent is removed. The first ping leaves after whatever is being sent to it now."""
        self._clock.call_soon(lambda: self._ping(agent))

    def _ping(self, agent: Agent) -> None:
        if agent.removed:
            return
        if agent.unanswered_pings >= self._patience:
            self._on_silent(agent)
        agent.unanswered_pings += 1
        if not agent.removed:
            self._mailer.send(agent.pid, PingSlaveMessage.DESCRIPTOR.full_name, _PINGS[agent.connected])
        self._due.append((self._clock.monotonic() + self._interval, agent))
        if not self._armed:
            self._armed = True
            self._clock.call_later(self._interval, self._wake)

    def _wake(self) -> None:
        now, due = self._clock.monotonic(), self._due
        for _ in range(PINGS_PER_TURN):
            if not due:
                self._armed = False
                return
            if due[0][0] > now:
                self._clock.call_later(max(due[0][0] - now, self._interval / WAKES_PER_INTERVAL), self._wake)
                return
            self._ping(due.popleft()[1])
        self._clock.call_soon(self._wake)
