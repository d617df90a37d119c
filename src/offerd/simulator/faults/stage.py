"""What all the players of one run share."""

from collections.abc import Callable
from random import Random

from offerd.simulator.clock import Process, Timeline
from offerd.simulator.faults.promises import Promises
from offerd.simulator.faults.trace import Trace
from offerd.simulator.faults.witness import Witness
from offerd.simulator.network import Delays, Network
from offerd.simulator.store import Disk

ROLES = ("web", "batch", "batch/low")
FOR_EVER = 1e6  # Seconds: longer than any run.
CALM = Delays(usual=0.005)


class Stage:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.timeline = Timeline()
        self.network = Network(self.timeline, self.random)
        self.trace = Trace(self.timeline)
        self.network.tap = self.trace.mail
        self.witness, self.promises = Witness(), Promises()
        self.commit_time = self.downtime = CALM
        self.is_stormy = True

    def chance(self, share: float) -> bool:
        return self.random.random() < share

    def mishap(self, share: float) -> bool:
        return self.is_stormy and self.chance(share)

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
