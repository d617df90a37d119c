"""The fault injector. Each seed picks a few kinds of fault and its own delays, which finds more than all at once."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Protocol

from offerd.simulator.clock import Process
from offerd.simulator.faults.actors.framework import subscribe_and_tear_down
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import FRAMEWORKS_IN_HISTORY, MASTER_HOST, SimulatedMaster
from offerd.simulator.faults.environment import SHORT_DELAYS, Environment
from offerd.simulator.network import Delays, Pipe
from offerd.simulator.store import Disk, Failure

Fault = Callable[[], None]

_LATENCIES = (SHORT_DELAYS, Delays(usual=0.2), Delays(usual=0.02, long=2.5, long_share=0.1))
_DISCONNECT_DELAYS = (SHORT_DELAYS, Delays(usual=0.05, long=6, long_share=0.5))
_COMMIT_TIMES = (SHORT_DELAYS, Delays(usual=0.3), Delays(usual=0.02, long=3, long_share=0.15))
_DOWNTIMES = (Delays(usual=0.5), Delays(usual=1, long=20, long_share=0.3))
_IMPRECISIONS = ((0.0002, 0.0025), (0.003, 0.03), (0.003, 0.03))
_CLOCK_ERRORS = (1.0, 8.0)  # The most seconds by which a time of day is wrong, in either direction.


class Daemon(Protocol):
    process: Process
    disk: Disk


class Scheduler(Protocol):
    name: str  # Also that of its host.

    def fail_over(self) -> None: ...

    def tear_down(self) -> None: ...

    def vanish(self) -> None: ...


def choose_delays(env: Environment) -> None:
    choice, network = env.random.choice, env.network
    network.latency, network.disconnect_delay = choice(_LATENCIES), choice(_DISCONNECT_DELAYS)
    env.commit_time, env.downtime = choice(_COMMIT_TIMES), choice(_DOWNTIMES)


def choose_imprecision(env: Environment) -> None:
    """It lasts after the faults have ended. An event loop is up to 2.5 ms early, and more finds mistakes sooner."""
    env.imprecision.per_reading, env.imprecision.earliness = env.random.choice(_IMPRECISIONS)


class FaultInjector:
    def __init__(
        self,
        env: Environment,
        master: SimulatedMaster,
        machines: list[SimulatedMachine],
        frameworks: Sequence[Scheduler],
        more_daemons: Sequence[Daemon] = (),
    ) -> None:
        self._env, self._master, self._machines, self._frameworks = env, master, machines, frameworks
        self._random = env.random
        self._daemons: list[Daemon] = [master, *machines, *more_daemons]
        usual: list[Fault] = [
            lambda: self._crash(master.process, most_effects=25),
            lambda: self._crash(env.random.choice(machines).process, most_effects=12),
            self._cut_soon,
            self._cut_link_soon,
            self._partition,
            *(
                lambda: self._crash(env.random.choice(more_daemons).process, most_effects=15)
                for _ in 2 * [*more_daemons]
            ),
        ]
        rare: list[Fault] = [
            self._fail_write,
            lambda: self._pick_machine("loses power").lose_power(),
            lambda: self._pick_machine("gets SIGTERM").stop(),
            lambda: self._pick_machine("gets SIGUSR1").leave(),
            lambda: env.random.choice(frameworks).fail_over(),
            self._tear_down,
            lambda: self._pick_machine("loses its supervisor").lose_supervisor(),
        ]
        ends = [fault for fault in (self._vanish, self._tear_down_during_partition) if env.chance(0.4)]
        chosen = [fault for fault in usual if env.chance(0.6)] * 2 + [fault for fault in rare if env.chance(0.3)]
        faults = chosen + ends or usual
        if env.imprecision.per_reading and env.chance(0.5):
            faults += [self._set_clock] * 2
        # Messages until the next cut of any connection, and of a link between master and agent. Counting messages and
        # not seconds makes the cuts fall where things happen.
        self._cuts_in = self._link_cuts_in = inf
        env.network.on_send.append(self._on_send)
        env.repeat(self._random.choice([1.0, 2.0, 4.0]), partial(self._inject, lambda: env.random.choice(faults)()))

    def end(self) -> None:
        """Inject no more faults. Partitions and restarts that are under way run their course."""
        env = self._env
        env.trace.note("fault", "injection ends")
        env.is_injecting_faults = False
        env.network.latency = env.network.disconnect_delay = env.commit_time = SHORT_DELAYS
        env.downtime = _DOWNTIMES[0]
        self._cuts_in = self._link_cuts_in = inf
        for daemon in self._daemons:
            daemon.process.effects_left, daemon.disk.next_failure = inf, None

    def _inject(self, fault: Fault) -> None:
        if self._env.is_injecting_faults:
            fault()

    def _pick_machine(self, what: str) -> SimulatedMachine:
        machine = self._random.choice(self._machines)
        self._env.trace.note("fault", machine.hostname, what)
        return machine

    def _crash(self, process: Process, most_effects: int) -> None:
        if self._env.chance(0.2):
            process.die()
        else:
            process.effects_left = min(process.effects_left, self._random.randrange(most_effects))

    def _set_clock(self) -> None:
        host = self._random.choice(self._daemons).process.host
        error = self._env.clock_errors[host] = self._random.uniform(-1, 1) * self._random.choice(_CLOCK_ERRORS)
        self._env.trace.note("fault", host, f"has its time of day wrong by {error:.3f} s")

    def _fail_write(self) -> None:
        self._random.choice(self._daemons).disk.next_failure = self._random.choice(list(Failure))

    def _tear_down(self) -> None:
        self._random.choice(self._frameworks).tear_down()

    def _vanish(self) -> None:
        self._random.choice(self._frameworks).vanish()
        self._maybe_crash_master_soon()

    def _tear_down_during_partition(self) -> None:
        """When the agent is back, the master may have dropped the framework from its history, or have failed over."""
        env, hostname = self._env, self._pick_machine("is cut off while a framework is torn down").hostname
        seconds = self._random.uniform(5, 20)
        for way in ((hostname, MASTER_HOST), (MASTER_HOST, hostname)):
            env.network.block(*way, seconds)
        for pipe in [it for it in env.network.pipes if {it.source.host, it.target.host} == {hostname, MASTER_HOST}]:
            self._cut(pipe)
        self._tear_down()
        for _ in range(FRAMEWORKS_IN_HISTORY + 1):
            env.timeline.after(self._random.uniform(1, 4), subscribe_and_tear_down, env, self._master)
        self._maybe_crash_master_soon()

    def _maybe_crash_master_soon(self) -> None:
        if self._env.chance(0.5):
            self._env.timeline.after(self._random.uniform(0, 4), self._inject, lambda: self._master.process.die())

    def _cut_soon(self) -> None:
        self._cuts_in = min(self._cuts_in, self._random.randrange(20))

    def _cut_link_soon(self) -> None:
        self._link_cuts_in = min(self._link_cuts_in, self._random.randrange(10))

    def _on_send(self, pipe: Pipe) -> None:
        hosts = {pipe.source.host, pipe.target.host}
        self._cuts_in -= 1
        if MASTER_HOST in hosts and any(machine.hostname in hosts for machine in self._machines):
            self._link_cuts_in -= 1
        if min(self._cuts_in, self._link_cuts_in) < 0:
            self._cuts_in = self._link_cuts_in = inf
            both_ways = [it for it in self._env.network.pipes if {it.source.host, it.target.host} == hosts]
            for victim in both_ways if self._env.chance(0.3) else [pipe]:
                self._cut(victim)

    def _cut(self, pipe: Pipe) -> None:
        self._env.trace.note("fault", "cuts a connection from", pipe.source.host, "to", pipe.target.host)
        pipe.cut()

    def _partition(self) -> None:
        network, random = self._env.network, self._random
        host = random.choice([*(it.hostname for it in self._machines), random.choice(self._frameworks).name])
        seconds, outward, inward = random.uniform(0, 20), (host, MASTER_HOST), (MASTER_HOST, host)
        for way in random.choice([[outward], [inward], [outward, inward], [outward, inward]]):
            self._env.trace.note("fault", f"lets nothing pass from {way[0]} to {way[1]} for {seconds:.1f} s")
            network.block(*way, seconds)
            for pipe in [pipe for pipe in network.pipes if (pipe.source.host, pipe.target.host) == way]:
                if self._env.chance(0.3):  # The connection times out.
                    self._env.timeline.after(random.uniform(0, seconds), self._cut, pipe)
