"""A framework that sends requests for what it needs, as offerd's library does."""

from dataclasses import dataclass
from itertools import islice
from math import inf
from operator import itemgetter

from offerd.allocator import Offer
from offerd.model.errors import require
from offerd.model.resources.algebra import NOTHING
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS
from offerd.model.units import format_time
from offerd.simulator.whatif.model import Workload
from offerd.simulator.whatif.simulation.cluster import SimulatedCluster, TaskRun
from offerd.simulator.whatif.simulation.framework import WorkloadFramework, task_resources
from offerd.simulator.whatif.simulation.queues import ShapeQueue, WaitingJob, request_for
from offerd.wire.proto import mesos_pb2 as pb

JOBS_IN_ORDER = 4  # This many jobs of a shape get a request each, to keep their order. The rest share one request.


@dataclass(slots=True)
class _OpenRequest:
    queue: ShapeQueue
    missing: int
    message: pb.Request
    is_last: bool = False  # Once this is answered, the next jobs of its queue need requests of their own.


class RequestFramework(WorkloadFramework):
    """Stays suppressed, and keeps requests open for its oldest jobs."""

    def __init__(self, cluster: SimulatedCluster, workload: Workload, number: int) -> None:
        super().__init__(cluster, workload, number)
        self._requests: dict[str, _OpenRequest] = {}  # By name.
        self._stale = False

    def submit(self, waiting: WaitingJob) -> None:
        terms = waiting.job.shape.terms
        refusal: dict[str, object] | None = None
        if self.max_run_time < terms.time_limit < inf:
            limit, longest = format_time(terms.time_limit), format_time(self.max_run_time)
            message = f"Its time limit of {limit} is over its role's maximum run time of {longest}."
            refusal = {"code": "max_run_time", "message": message}
        queue = self.queues.add(waiting, refusal)
        self._note_if_stale(queue)
        if queue.tasks == waiting.job.tasks and not self._stale:  # A new shape may belong in a full window.
            self._stale = any(it.shape.terms.priority < terms.priority for it in self.queues.window)

    def update_demand(self) -> None:
        queues = self.queues
        if not (self._stale or (queues.behind and len(queues.window) < self.workload.lookahead)):
            return
        self._refill_window()
        self._stale, self._requests = False, self._new_requests()
        self.allocator.request(self.account, [request.message for request in self._requests.values()])

    def offered(self, offers: list[Offer]) -> None:
        gangs: dict[str, TaskRun] = {}
        for offer in offers:
            request = self._requests[name := offer.request_name or ""]
            queue, acceptance = request.queue, self.allocator.accept([offer])
            if gang := queue.shape.gang:
                if name not in gangs:
                    gangs[name] = self._start(queue, gang)
                gangs[name].take(acceptance, offer.resources)
            else:
                for _ in range(offer.slots):
                    resources = task_resources(queue.shape, acceptance)
                    require(resources, "an answer does not hold its slots", offered=offer.resources)
                    self._start(queue, 1).take(acceptance, resources or NOTHING)
            acceptance.finish(0)
            request.missing -= offer.slots
            queue.requested -= offer.slots
            self._stale |= request.is_last and not request.missing
            self._note_if_stale(queue)
        self.update_demand()

    def _note_if_stale(self, queue: ShapeQueue) -> None:
        """A REQUEST call replaces all requests, which is costly, so it waits until half of a queue is not requested."""
        if queue in self.queues.window:
            wanted = min(queue.tasks, queue.shape.gang * JOBS_IN_ORDER or MAX_COUNT)
            self._stale |= 2 * queue.requested <= wanted

    def _new_requests(self) -> dict[str, _OpenRequest]:
        """A request keeps its name from call to call, since the allocator knows it again by that."""
        window, parts = self.queues.window, list[tuple[float, str, _OpenRequest]]()
        depth = max(1, min(JOBS_IN_ORDER, 2 * self.workload.lookahead // max(len(window), 1)))
        for queue in window:
            queue.requested = 0
            if len(window) > 1 or queue.shape.gang or queue.shape.terms.spread:
                for waiting, left in islice(queue.jobs.items(), depth):
                    parts.append((waiting.serial, name := f"job {waiting.name}", self._request(name, queue, left)))
                    queue.requested += left
            if rest := queue.tasks - queue.requested:
                if queue.requested:
                    parts[-1][2].is_last = True
                if not queue.shape.gang:
                    name, rest = f"jobs from {queue.name}", min(rest, MAX_COUNT)
                    parts.append((inf, name, self._request(name, queue, rest)))
                    queue.requested += rest
        parts.sort(key=itemgetter(0))
        return {name: request for _, name, request in parts[:MAX_REQUESTS]}

    def _request(self, name: str, queue: ShapeQueue, count: int) -> _OpenRequest:
        if (request := self._requests.get(name)) is None or request.queue is not queue:
            request = _OpenRequest(queue, count, pb.Request())
            request.message.CopyFrom(request_for(queue.shape).message)
            request.message.name = name
        request.missing = request.message.count = count
        request.is_last = False
        return request
