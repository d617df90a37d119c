"""Noticing agents that have fallen silent."""

from collections.abc import Callable
from itertools import count
from math import remainder

from offerd.master.settings import MasterSettings
from offerd.master.state.records import Agent
from offerd.model.services import Clock, Mailer
from offerd.wire.proto.internal_pb2 import PingSlaveMessage

SHIFTS = 256
AGENTS_IN_A_ROW = 16  # Go into one shift, so that a small cluster wakes its master seldom.
STRIDE = 159  # Near the golden part of SHIFTS, so that any number of shifts lie evenly.

_PINGS = {connected: PingSlaveMessage(connected=connected).SerializeToString() for connected in (True, False)}


class Pinger:
    """Agents are dealt into shifts, each with its own point in the interval, so that they are never all pinged at once.

    Silence is counted in pings and not in seconds, so a master that stalls blames no agent for it.
    """

    def __init__(
        self, settings: MasterSettings, clock: Clock, mailer: Mailer, on_silent: Callable[[Agent], None]
    ) -> None:
        self._interval, self._patience = settings.agent_ping_timeout, settings.max_agent_ping_timeouts
        self._clock, self._mailer, self._on_silent = clock, mailer, on_silent
        self._shifts: dict[int, list[Agent]] = {}
        self._serials = count()

    def watch(self, agent: Agent) -> None:
        """Until the agent is removed. Its first ping comes within one interval."""
        shift = next(self._serials) // AGENTS_IN_A_ROW * STRIDE % SHIFTS
        if shift not in self._shifts:
            self._shifts[shift] = []
            self._arm(shift, shift / SHIFTS * self._interval)
        self._shifts[shift].append(agent)

    def _arm(self, shift: int, delay: float) -> None:
        self._clock.call_later(delay, self._ping, shift, self._clock.monotonic() + delay)

    def _ping(self, shift: int, due_at: float) -> None:
        if agents := [agent for agent in self._shifts.pop(shift) if not agent.removed]:
            self._shifts[shift] = agents
            # Back to its own point, or the shifts that one stall delays would stay together for ever.
            self._arm(shift, self._interval - remainder(self._clock.monotonic() - due_at, self._interval))
        for agent in agents:
            if agent.unanswered_pings >= self._patience and not agent.removed:
                self._on_silent(agent)
            agent.unanswered_pings += 1
            if not agent.removed:
                self._mailer.send(agent.pid, PingSlaveMessage.DESCRIPTOR.full_name, _PINGS[agent.connected])
