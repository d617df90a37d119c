"""What all the players of one run share."""

from collections.abc import Callable
from random import Random

from offerd.simulator.clock import Process, Timeline
from offerd.simulator.faults.checks.durability import DurabilityChecks
from offerd.simulator.faults.checks.oracle import Oracle
from offerd.simulator.faults.trace import Trace
from offerd.simulator.network import Delays, Network
from offerd.simulator.store import Disk

ROLES = ("web", "batch", "batch/low")
FOREVER = 1e6  # Seconds: longer than any run.
CALM = Delays(usual=0.005)


class Environment:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.timeline = Timeline()
        self.network = Network(self.timeline, self.random)
        self.trace = Trace(self.timeline)
        self.network.tap = self.trace.mail
        self.oracle, self.durability = Oracle(), DurabilityChecks()
        self.commit_time = self.downtime = CALM
        self.is_injecting_faults = True

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def fault_chance(self, share: float) -> bool:
        return self.is_injecting_faults and self.chance(share)

    def process(self, host: str) -> Process:
        return self.network.attach(Process(self.timeline, host))

    def disk(self) -> Disk:
        return Disk(lambda: self.commit_time.draw(self.random))

    def after_downtime(self, start: Callable[[], object]) -> None:
        self.timeline.after(self.downtime.draw(self.random), start)

    def repeat(self, seconds: float, action: Callable[[], object]) -> None:
        """For ever, at random times that are this far apart on average."""

        def act() -> None:
            self.repeat(seconds, action)
            action()

        self.timeline.after(self.random.expovariate(1 / seconds), act)
