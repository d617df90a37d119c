"""A framework that sends requests for what it needs, as offerd's library does."""

from dataclasses import dataclass
from itertools import islice
from math import inf

from offerd.allocator import Offer
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS
from offerd.simulator.whatif.model import Workload
from offerd.simulator.whatif.simulation.cluster import SimulatedCluster, TaskRun
from offerd.simulator.whatif.simulation.framework import WorkloadFramework
from offerd.simulator.whatif.simulation.queues import ShapeQueue, WaitingJob, request_for
from offerd.wire.proto import mesos_pb2 as pb

JOBS_IN_ORDER = 4  # This many jobs of a shape get a request each, to keep their order. The rest share one request.


@dataclass(slots=True)
class _OpenRequest:
    queue: ShapeQueue
    missing: int
    is_last: bool = False  # Once this is answered, the next jobs of its queue need requests of their own.


class RequestFramework(WorkloadFramework):
    """Stays suppressed, and keeps requests open for its oldest jobs."""

    def __init__(self, cluster: SimulatedCluster, workload: Workload, number: int) -> None:
        super().__init__(cluster, workload, number)
        self._requests: list[_OpenRequest] = []
        self._stale = False

    def submit(self, waiting: WaitingJob) -> None:
        self._note_if_stale(self.queues.add(waiting))

    def update_demand(self) -> None:
        queues = self.queues
        if not (self._stale or (queues.behind and len(queues.window) < self.workload.lookahead)):
            return
        self._refill_window()
        self._stale, self._requests = False, self._new_requests()
        messages = []
        for position, request in enumerate(self._requests):
            messages.append(message := pb.Request())
            message.CopyFrom(request_for(request.queue.shape).message)
            message.name, message.count = str(position), request.missing
        self.allocator.request(self.account, messages)

    def offered(self, offers: list[Offer]) -> None:
        gangs: dict[int, TaskRun] = {}
        for offer in offers:
            request = self._requests[position := int(offer.request_name or 0)]
            queue, acceptance = request.queue, self.allocator.accept([offer])
            if gang := queue.shape.gang:
                if position not in gangs:
                    gangs[position] = self._start(queue, gang)
                gangs[position].take(acceptance, offer.resources)
            else:
                slot = request_for(queue.shape).slot
                for _ in range(offer.slots):
                    resources = slot.resources if offer.agent.all_plain else slot.take(acceptance.remaining, 1)
                    self._start(queue, 1).take(acceptance, resources)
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

    def _new_requests(self) -> list[_OpenRequest]:
        window, parts = self.queues.window, list[tuple[float, _OpenRequest]]()
        depth = max(1, min(JOBS_IN_ORDER, 2 * self.workload.lookahead // max(len(window), 1)))
        for queue in window:
            queue.requested = 0
            if len(window) > 1 or queue.shape.gang:
                for waiting, left in islice(queue.jobs.items(), depth):
                    parts.append((waiting.serial, _OpenRequest(queue, left)))
                    queue.requested += left
            if rest := queue.tasks - queue.requested:
                if queue.requested:
                    parts[-1][1].is_last = True
                if not queue.shape.gang:
                    parts.append((inf, _OpenRequest(queue, min(rest, MAX_COUNT))))
                    queue.requested += min(rest, MAX_COUNT)
        parts.sort(key=lambda part: part[0])
        return [request for _, request in parts[:MAX_REQUESTS]]
