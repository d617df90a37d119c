"""The jobs that wait for offers. Jobs whose tasks need the same thing share a queue, and one request to the master."""

import heapq
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

from offerd.client.connection.call_limits import PART_BYTES
from offerd.client.jobs.placement import MergedOffer, Place
from offerd.client.jobs.request import Prefer, Request
from offerd.client.scheduler.pace import Pace
from offerd.model.constraints import MAX_CONSTRAINTS
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS, JobQueue, QueuesByShape
from offerd.wire.proto import mesos_pb2 as pb


class WaitingJob(Hashable, Protocol):
    """What the matcher needs of a job."""

    id: str
    role: str
    request: Request

    @property
    def waiting(self) -> int:
        """How many tasks want a place."""

    def find_places(self, offers: Sequence[MergedOffer], count: int) -> list[Place]: ...

    def launch(self, places: Sequence[Place], framework: pb.FrameworkInfo) -> list[pb.TaskInfo]:
        """A place that is repeated is for a series of tasks."""


class RequestQueue(JobQueue[WaitingJob]):
    """The jobs of one shape, and the request that asks for all their tasks."""

    def __init__(self, name: str, first: WaitingJob, master_takes_requests: bool) -> None:
        super().__init__()
        self.name, self.role, self.priority = name, first.role, first.request.priority
        # The master draws on reservations first, so the other strategies must choose from whole offers.
        self.uses_requests = master_takes_requests and first.request.prefer == Prefer.RESERVED
        self.size = first.request.size + len(name) + len(self.role)  # The most bytes that its message can have.
        self.constraints = len(first.request.constraints)
        self._pace = Pace(first.id)
        self._message: pb.Request | None = None

    @property
    def pace(self) -> Pace:
        """That of the first job."""
        if self._pace.job_id != self.first.id:
            self._pace = Pace(self.first.id)
        return self._pace

    def message(self) -> pb.Request:
        """Offers that are on their way have not lowered `tasks` yet, so the master is to count them against it."""
        if self._message is None:
            self._message = self.first.request.message(self.name, self.role, 1)
            self._message.includes_offered = True
        self._message.count = min(self.tasks, MAX_COUNT)
        return self._message


class WaitingJobs:
    def __init__(self, master_takes_requests: bool) -> None:
        self._master_takes_requests = master_takes_requests
        self._queues = QueuesByShape[RequestQueue]()
        self._named: dict[str, RequestQueue] = {}
        self._numbers = itertools.count(1)
        self._has_priorities = False  # Until a job has a priority, the queues need no sorting.

    def __len__(self) -> int:
        return len(self._queues)

    def front(self) -> Iterator[RequestQueue]:
        """The first queues, as many as fit in one REQUEST call. That cannot be split, since each replaces the last."""
        size = constraints = 0
        queues = self._queues.values()
        in_order = heapq.nsmallest(MAX_REQUESTS, queues, lambda it: -it.priority) if self._has_priorities else queues
        for queue in itertools.islice(in_order, MAX_REQUESTS):
            size, constraints = size + queue.size, constraints + queue.constraints
            if size > PART_BYTES or constraints > MAX_CONSTRAINTS:
                return
            yield queue

    def named(self, name: str) -> RequestQueue | None:
        return self._named.get(name)

    def queue_of(self, job: WaitingJob) -> RequestQueue | None:
        queue = self._queues.get(_shape(job))
        return queue if queue and job in queue.jobs else None

    def recount(self, job: WaitingJob) -> None:
        """Note how many tasks of the job wait now."""

        def new_queue() -> RequestQueue:
            # The master spreads new tasks away from those of earlier requests that had the same name.
            number = 0 if job.request.spread else next(self._numbers)
            return RequestQueue(f"{job.id}-{number}", job, self._master_takes_requests)

        self._has_priorities |= bool(job.request.priority)
        queue = self._queues.set_waiting(_shape(job), job, job.waiting, new_queue)
        self._named[queue.name] = queue
        if not queue.tasks:
            del self._named[queue.name]

    def rotate(self) -> None:
        """Move the queues of `front` to the back."""
        for shape in [_shape(queue.first) for queue in self.front()]:
            self._queues.move_to_end(shape)

    def clear(self) -> None:
        self._queues.clear()
        self._named.clear()


def are_related(request: Request) -> bool:
    """Whether one task's place depends on the others'."""
    return bool(request.gang or request.one_per or request.same or request.spread)


def _shape(job: WaitingJob) -> Hashable:
    request = job.request
    if are_related(request):
        return job
    terms = request.prefer, request.ports, request.nanoseconds, request.priority, request.preemptible
    return job.role, *terms, *request.quantities.items(), *request.constraints
