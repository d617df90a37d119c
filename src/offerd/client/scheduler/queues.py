"""The jobs that wait for places. Those that ask for the same thing stand in one line, and share one request."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator

from offerd.client.connection.call_limits import PART_BYTES
from offerd.client.jobs.request import MAX_COUNT, Prefer
from offerd.client.jobs.requested_job import RequestedJob
from offerd.model.constraints import MAX_CONSTRAINTS
from offerd.wire.proto import mesos_pb2 as pb

MAX_LINES = 1000  # Served at once: the most requests that the master takes in a call.


class Line:
    def __init__(self, name: str, first: RequestedJob, master_takes_requests: bool) -> None:
        self.name, self.role = name, first.role
        # The master draws on reservations first, so the other strategies must choose from whole offers.
        self.uses_requests = master_takes_requests and first.request.prefer == Prefer.RESERVED
        self.jobs: OrderedDict[RequestedJob, int] = OrderedDict()  # With how many of its tasks wait.
        self.waiting = 0
        self.size = first.request.size + len(name) + len(self.role)  # Of its message.
        self.constraints = len(first.request.constraints)

    @property
    def first(self) -> RequestedJob:
        return next(iter(self.jobs))

    def message(self) -> pb.Request:
        return self.first.request.message(self.name, self.role, min(self.waiting, MAX_COUNT))


class Backlog:
    def __init__(self, master_takes_requests: bool) -> None:
        self._master_takes_requests = master_takes_requests
        self._lines: OrderedDict[Hashable, Line] = OrderedDict()
        self._named: dict[str, Line] = {}
        self._numbers = itertools.count(1)

    def __len__(self) -> int:
        return len(self._lines)

    def front(self) -> Iterator[Line]:
        """As many as one call can ask for. Each REQUEST replaces the last, so it cannot be split."""
        size = constraints = 0
        for line in itertools.islice(self._lines.values(), MAX_LINES):
            size, constraints = size + line.size, constraints + line.constraints
            if size > PART_BYTES or constraints > MAX_CONSTRAINTS:
                return
            yield line

    def named(self, name: str) -> Line | None:
        return self._named.get(name)

    def recount(self, job: RequestedJob) -> None:
        shape = _shape(job)
        if not (line := self._lines.get(shape)):
            line = Line(f"{job.id}-{next(self._numbers)}", job, self._master_takes_requests)
            self._lines[shape] = self._named[line.name] = line
        line.waiting += job.waiting - line.jobs.get(job, 0)
        line.jobs[job] = job.waiting
        if not job.waiting:
            del line.jobs[job]
        if not line.waiting:
            del self._lines[shape], self._named[line.name]

    def rotate(self) -> None:
        for shape in [shape for shape, _ in zip(self._lines, self.front(), strict=False)]:
            self._lines.move_to_end(shape)

    def clear(self) -> None:
        self._lines.clear()
        self._named.clear()


def _shape(job: RequestedJob) -> Hashable:
    request = job.request
    if request.gang or request.one_per or request.same:  # Where one task goes depends on the job's others.
        return job
    return job.role, request.prefer, *request.quantities.items(), *request.constraints
