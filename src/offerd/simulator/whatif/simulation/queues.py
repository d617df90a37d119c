"""The jobs that wait in one framework: first come, first served, but a job that fits may pass one that does not."""

from dataclasses import dataclass
from functools import lru_cache
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from offerd.client import Constraint
from offerd.model.resources.algebra import Resources
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.kinds import plain_kind
from offerd.model.slots.fitting import SlotSpec
from offerd.model.slots.queues import JobQueue, QueuesByShape
from offerd.simulator.whatif.model import Job, Shape
from offerd.wire.proto import mesos_pb2 as pb


class ShapeRequest(NamedTuple):
    """A shape as the allocator takes it: the slot of one task, and the request for one task or gang."""

    slot: SlotSpec
    message: pb.Request


@lru_cache(maxsize=16384)
def request_for(shape: Shape) -> ShapeRequest:
    resources = Resources({_kind(name): amount for name, amount in shape.amounts})
    message = pb.Request(
        resources=to_messages(resources),
        count=shape.gang or 1,
        together=bool(shape.gang),
        constraints=[constraint.message() for constraint in shape.constraints],
        distinct=Constraint(shape.one_per, "").message().selector if shape.one_per else None,
        same=Constraint(shape.same, "").message().selector if shape.same else None,
    )
    return ShapeRequest(SlotSpec(resources), message)


_kind = lru_cache(maxsize=256)(plain_kind)


@dataclass(slots=True, eq=False)
class WaitingJob:
    """A job with tasks that have not started, or one task that was preempted."""

    serial: int  # The lower, the older.
    job: Job
    since: float
    is_restart: bool = False


class ShapeQueue(JobQueue[WaitingJob]):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.requested = 0  # How many of the tasks have a request open.
        self.is_checked = False  # Whether `why_never` is known.
        self.why_never: dict[str, object] | None = None  # Why the shape would not fit even in an empty cluster.


class FrameworkQueues:
    """Only the oldest few shapes, the *window*, are scheduled, so that many shapes cost no more than a few."""

    def __init__(self) -> None:
        self.by_shape = QueuesByShape[ShapeQueue]()
        self.window: dict[ShapeQueue, None] = {}
        self.behind: list[tuple[int, int, ShapeQueue]] = []  # A heap by age. A shape that can never fit is in neither.
        self._pushes = count()

    def add(self, waiting: WaitingJob) -> ShapeQueue:
        shape, tasks = waiting.job.shape, waiting.job.tasks
        queue = self.by_shape.set_waiting(shape, waiting, tasks, lambda: ShapeQueue(shape), at_front=waiting.is_restart)
        if queue.tasks == tasks:
            self._push(queue)
        return queue

    def take(self, queue: ShapeQueue, tasks: int) -> tuple[WaitingJob, float]:
        """Remove one task or one gang of the oldest job, and return that job and how long they run."""
        left = queue.jobs[waiting := queue.first]
        if not self.by_shape.set_waiting(queue.shape, waiting, left - tasks, lambda: queue).tasks:
            del self.window[queue]
        durations = waiting.job.durations
        return waiting, durations[-left if len(durations) > 1 else 0]

    def refill(self, size: int) -> None:
        """Make the window the `size` oldest shapes."""
        if self.behind:
            if len(self.window) + len(self.behind) > size:
                for queue in self.window:
                    self._push(queue)
                self.window.clear()
            while self.behind and len(self.window) < size:
                self.window[heappop(self.behind)[2]] = None

    def _push(self, queue: ShapeQueue) -> None:
        heappush(self.behind, (queue.first.serial, next(self._pushes), queue))
