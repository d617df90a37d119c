"""The pinger alone, on virtual time."""

from collections import Counter, defaultdict

from offerd.master.settings import MasterSettings
from offerd.master.state.lifecycle import AgentState
from offerd.master.state.pings import Pinger
from offerd.master.state.records import Agent
from offerd.simulator.clock import Process, Timeline


class Mailer:
    def __init__(self, clock):
        self.clock, self.times = clock, defaultdict(list)

    def send(self, pid, name, body):
        self.times[pid].append(self.clock.monotonic())


def test_agents_that_join_at_once_are_pinged_apart_and_once_an_interval():
    clock, settings, silent = Process(Timeline()), MasterSettings(agent_ping_timeout=15, max_agent_ping_timeouts=3), {}
    mailer, start = Mailer(clock), clock.monotonic()

    def on_silent(agent):
        silent[agent.pid], agent.state = clock.monotonic() - start, AgentState.MARKING_UNREACHABLE

    pinger = Pinger(settings, clock, mailer, on_silent)
    for number in range(5000):
        pinger.watch(Agent(b"", pid=str(number), state=AgentState.REGISTERED))
    clock.timeline.advance(100)
    assert len(silent) == 5000
    assert 45 <= min(silent.values()) <= max(silent.values()) < 60
    assert {tuple(round(time - times[0]) for time in times) for times in mailer.times.values()} == {(0, 15, 30)}
    assert max(Counter(int(times[0] - start) for times in mailer.times.values()).values()) < 1.3 * 5000 / 15


def test_pings_that_a_stall_has_bunched_draw_apart_again():
    clock = Process(Timeline())
    mailer = Mailer(clock)
    pinger = Pinger(MasterSettings(agent_ping_timeout=15, max_agent_ping_timeouts=100), clock, mailer, None)
    for number in range(5000):
        pinger.watch(Agent(b"", pid=str(number), state=AgentState.REGISTERED))
    clock.timeline.now += 40
    clock.timeline.advance(40)
    assert {times[0] for times in mailer.times.values()} == {clock.timeline.now - 40}
    assert all(7.5 <= times[1] - times[0] <= 22.5 for times in mailer.times.values())
    assert max(Counter(int(times[1]) for times in mailer.times.values()).values()) < 1.3 * 5000 / 15
