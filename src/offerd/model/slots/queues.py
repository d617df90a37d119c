"""Waiting jobs, queued by shape. Jobs of one shape need the same slots, so one request can ask for all of them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

MAX_REQUESTS = 1000  # In one REQUEST call.
MAX_COUNT = 1_000_000  # Slots in one request.

J = TypeVar("J", bound=Hashable)


class JobQueue(Generic[J]):
    """The jobs of one shape, first come, first served. Subclass it to keep more about the shape."""

    def __init__(self) -> None:
        self.jobs: OrderedDict[J, int] = OrderedDict()  # With how many of the job's tasks wait.
        self.tasks = 0  # How many tasks wait in all.

    @property
    def first(self) -> J:
        return next(iter(self.jobs))


Q = TypeVar("Q", bound=JobQueue[Any])


class QueuesByShape(OrderedDict[Hashable, Q]):
    """A queue for each shape that has a task waiting, oldest queue first."""

    def set_waiting(
        self, shape: Hashable, job: Hashable, tasks: int, new_queue: Callable[[], Q], *, at_front: bool = False
    ) -> Q:
        """Set how many tasks of the job wait, and return its queue. A job or a queue with none left is removed."""
        if (queue := self.get(shape)) is None:
            queue = self[shape] = new_queue()
        queue.tasks += tasks - queue.jobs.get(job, 0)
        queue.jobs[job] = tasks
        if at_front:
            queue.jobs.move_to_end(job, last=False)
        if not tasks:
            del queue.jobs[job]
            if not queue.jobs:
                del self[shape]
        return queue
