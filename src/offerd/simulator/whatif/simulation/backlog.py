"""The work that waits in one framework: first come, first served, but a job that fits may pass one that does not."""

from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from heapq import heappop, heappush
from typing import NamedTuple

from offerd.client import Constraint
from offerd.model.resources.algebra import Resources
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import plain_kind
from offerd.model.slots.fitting import SlotSpec
from offerd.simulator.whatif.model import Job, Shape
from offerd.wire.proto import mesos_pb2 as pb


class Need(NamedTuple):
    """A shape in the allocator's terms."""

    slot: SlotSpec
    message: pb.Request


@lru_cache(maxsize=16384)
def need_of(shape: Shape) -> Need:
    resources = Resources({_kind(name): amount for name, amount in shape.amounts})
    message = pb.Request(
        resources=to_messages(resources),
        count=shape.gang or 1,
        together=bool(shape.gang),
        constraints=[constraint.message() for constraint in shape.constraints],
        distinct=Constraint(shape.one_per, "").message().selector if shape.one_per else None,
        same=Constraint(shape.same, "").message().selector if shape.same else None,
    )
    return Need(SlotSpec(resources), message)


_kind = lru_cache(maxsize=256)(plain_kind)


@dataclass(slots=True, eq=False)
class Waiting:
    """The tasks of a job that have not started, or one that was preempted."""

    serial: int  # The lower, the older.
    job: Job
    left: int
    since: float
    again: bool = False


@dataclass(slots=True, eq=False)
class Line:
    """All that waits of one shape, oldest first."""

    shape: Shape
    jobs: deque[Waiting] = field(default_factory=deque)
    tasks: int = 0
    asked: int = 0  # How many of those have a request open.
    judged: bool = False
    never: dict[str, object] | None = None  # Why not even an empty cluster would do.


class Backlog:
    """Only the oldest few lines, the *window*, are in play, so that a long queue costs no more than a short one."""

    def __init__(self) -> None:
        self.lines: dict[Shape, Line] = {}
        self.window: dict[Line, None] = {}
        self.behind: list[tuple[int, int, Line]] = []  # A heap, by age. A line that is hopeless is in neither.
        self._pushes = 0

    def add(self, waiting: Waiting) -> Line:
        if (line := self.lines.get(shape := waiting.job.shape)) is None:
            line = self.lines[shape] = Line(shape)
        if waiting.again:
            line.jobs.appendleft(waiting)
        else:
            line.jobs.append(waiting)
        if not line.tasks:
            self._push(line)
        line.tasks += waiting.left
        return line

    def take(self, line: Line, tasks: int) -> tuple[Waiting, float]:
        """One task or one gang of the oldest job, and how long it runs."""
        waiting = line.jobs[0]
        durations = waiting.job.durations
        duration = durations[-waiting.left if len(durations) > 1 else 0]
        waiting.left -= tasks
        line.tasks -= tasks
        if not waiting.left:
            line.jobs.popleft()
            if not line.jobs:
                del self.lines[line.shape], self.window[line]
        return waiting, duration

    def refill(self, size: int) -> None:
        if self.behind:
            if len(self.window) + len(self.behind) > size:
                for line in self.window:
                    self._push(line)
                self.window.clear()
            while self.behind and len(self.window) < size:
                self.window[heappop(self.behind)[2]] = None

    def _push(self, line: Line) -> None:
        self._pushes += 1
        heappush(self.behind, (line.jobs[0].serial, self._pushes, line))
