"""The jobs that wait in one framework: by priority and then by age, but a job that fits may pass one that does not."""

from dataclasses import dataclass, field
from functools import lru_cache, partial
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from offerd.client.jobs.request import selector_of
from offerd.model.parsers import NANOSECONDS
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
    terms = shape.terms
    resources = Resources({_kind(name): amount for name, amount in shape.amounts})
    message = pb.Request(
        resources=to_messages(resources),
        count=shape.gang or 1,
        together=bool(shape.gang),
        constraints=[constraint.message() for constraint in shape.constraints],
        distinct=selector_of(shape.one_per),
        same=selector_of(shape.same),
        spread=selector_of(terms.spread),
        time_limit=pb.DurationInfo(nanoseconds=round(terms.time_limit * NANOSECONDS))
        if terms.time_limit < inf
        else None,
        priority=terms.priority or None,
        preemptible=terms.preemptible or None,
    )
    return ShapeRequest(SlotSpec(resources), message)


_kind = lru_cache(maxsize=256)(plain_kind)


@dataclass(slots=True, eq=False)
class WaitingJob:
    """A job with tasks that have not started, or one task or gang that was preempted."""

    serial: int  # The lower, the older.
    job: Job
    since: float
    is_restart: bool = False
    name: int = field(default_factory=count().__next__)  # Unlike the serial, no other has it.


class ShapeQueue(JobQueue[WaitingJob]):
    def __init__(self, shape: Shape, name: int) -> None:
        super().__init__()
        self.shape, self.name = shape, name  # The name is that of the job that began the queue.
        self.requested = 0  # How many of the tasks have a request open.
        self.is_checked = False  # Whether `why_never` is known.
        self.why_never: dict[str, object] | None = None  # Why the shape would not fit even in an empty cluster.

    @property
    def rank(self) -> tuple[int, int]:
        return -self.shape.terms.priority, self.first.serial


class FrameworkQueues:
    """Only the first few shapes, the *window*, are scheduled, so that many shapes cost no more than a few."""

    def __init__(self) -> None:
        self.by_shape = QueuesByShape[ShapeQueue]()
        self.window: dict[ShapeQueue, None] = {}
        # A heap by rank. A shape that can never start is in neither.
        self.behind: list[tuple[tuple[int, int], int, ShapeQueue]] = []
        self._pushes = count()

    def add(self, waiting: WaitingJob, refusal: dict[str, object] | None = None) -> ShapeQueue:
        """`refusal` says why the master would not take a request for the job."""
        shape, tasks = waiting.job.shape, waiting.job.tasks
        new_queue = partial(ShapeQueue, shape, waiting.name)
        queue = self.by_shape.set_waiting(shape, waiting, tasks, new_queue, at_front=waiting.is_restart)
        if refusal:
            queue.is_checked, queue.why_never = True, refusal
        elif queue.tasks == tasks:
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
        """Make the window the `size` first shapes."""
        if self.behind:
            if len(self.window) + len(self.behind) > size:
                for queue in self.window:
                    self._push(queue)
                self.window.clear()
            while self.behind and len(self.window) < size:
                self.window[heappop(self.behind)[2]] = None

    def _push(self, queue: ShapeQueue) -> None:
        heappush(self.behind, (queue.rank, next(self._pushes), queue))
