"""What all the actors of one run share: the random source, time, the network, the trace and the checks."""

from collections.abc import Callable
from random import Random

from offerd.simulator.clock import Process, Timeline
from offerd.simulator.faults.checks.durability import DurabilityChecks
from offerd.simulator.faults.checks.oracle import Oracle
from offerd.simulator.faults.clocks import ImpreciseProcess, Imprecision
from offerd.simulator.faults.trace import Trace
from offerd.simulator.network import Delays, Network
from offerd.simulator.store import Disk
from offerd.store.group_commit import Changes

ROLES = ("web", "batch", "batch/low")
FOREVER = 1e6  # Seconds: longer than any run.
SHORT_DELAYS = Delays(usual=0.005)


class Environment:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.timeline = Timeline()
        self.trace = Trace(self.timeline)
        self.network = Network(self.timeline, self.random, self.trace.note_message)
        self.oracle, self.durability = Oracle(), DurabilityChecks()
        self.commit_time = self.downtime = SHORT_DELAYS
        self.imprecision = Imprecision(self.random)
        self.clock_errors: dict[str, float] = {}  # By host, what is added to its time of day.
        self.is_injecting_faults = True

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def fault_chance(self, share: float) -> bool:
        """Draw a chance that is never true once the faults have ended."""
        return self.is_injecting_faults and self.chance(share)

    def process(self, host: str) -> Process:
        process = ImpreciseProcess(self.timeline, host, self.imprecision, self.clock_errors)
        process.on_death.append(lambda: self.network.cut_off(process))
        return process

    def disk(self, on_write: Callable[[Changes], object] = lambda changes: None) -> Disk:
        return Disk(lambda: self.commit_time.draw(self.random), on_write)

    def after_downtime(self, start: Callable[[], object]) -> None:
        self.timeline.after(self.downtime.draw(self.random), start)

    def repeat(self, seconds: float, action: Callable[[], object]) -> None:
        """Call `action` until the run ends, at random times that are `seconds` apart on average."""

        def act() -> None:
            self.repeat(seconds, action)
            action()

        self.timeline.after(self.random.expovariate(1 / seconds), act)
