"""What both kinds of simulated framework share. They answer offers in no time, and know no rule of the allocator."""

from abc import ABC, abstractmethod
from operator import attrgetter

from offerd.allocator import Acceptance, Offer
from offerd.client.jobs.placement import take_or_borrow
from offerd.model.resources.algebra import Quantities, Resources
from offerd.simulator.whatif.model import Shape, Terms, Workload
from offerd.simulator.whatif.simulation.cluster import SimulatedCluster, TaskRun
from offerd.simulator.whatif.simulation.queues import FrameworkQueues, ShapeQueue, WaitingJob, request_for
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.constraints_pb2 import OfferConstraints

SHAPES_REMEMBERED = 8

_placing = attrgetter("constraints", "gang", "one_per", "same", "terms.preemptible")


class WorkloadFramework(ABC):
    def __init__(self, cluster: SimulatedCluster, workload: Workload, number: int) -> None:
        self.cluster, self.workload, self.allocator = cluster, workload, cluster.allocator
        self.queues = FrameworkQueues()
        self.max_run_time = self.allocator.max_run_time(workload.role)
        self._possible: list[Shape] = []  # Some of the largest shapes that are known to fit in an empty cluster.
        self.account = self.allocator.add_framework(ids.encode(str(number)), self)
        shapes = {job.shape for job in workload.jobs}
        gpus = workload.gpu_agents or any(name == "gpus" for shape in shapes for name, _ in shape.amounts)
        capabilities = ["MULTI_ROLE", "RESERVATION_REFINEMENT", "REGION_AWARE"]
        capabilities += ["GPU_RESOURCES"] * gpus + ["REVOCABLE_RESOURCES"] * workload.revocable
        info = pb.FrameworkInfo(name=workload.name, user="", roles=[workload.role])
        info.capabilities.extend(pb.FrameworkInfo.Capability(type=it) for it in capabilities)  # type: ignore[arg-type]
        subscription = self.allocator.read_subscription(info, [workload.role], self._offer_constraints(info, shapes))
        self.allocator.update_framework(self.account, subscription)
        self.allocator.activate_framework(self.account)

    def submit(self, waiting: WaitingJob) -> None:
        """Queue a job. Call `update_demand` after the last job that arrives at this time."""
        self.queues.add(waiting)

    @abstractmethod
    def update_demand(self) -> None:
        """Tell the allocator what the queued jobs need, if that has changed."""

    @abstractmethod
    def offered(self, offers: list[Offer]) -> None: ...

    def can_ever_start(self, queue: ShapeQueue) -> bool:
        shape = queue.shape
        if not queue.is_checked and not any(is_easier(shape, other) for other in self._possible):
            terms = Terms(preemptible=shape.terms.preemptible)
            queue.why_never = self.allocator.why_never(self.account, request_for(shape._replace(terms=terms)).message)
            if queue.why_never is None:
                harder = [other for other in self._possible if not is_easier(other, shape)]
                self._possible = [shape, *harder[:SHAPES_REMEMBERED]]
        queue.is_checked = True
        return queue.why_never is None

    def _offer_constraints(self, info: pb.FrameworkInfo, shapes: set[Shape]) -> OfferConstraints | None:
        """Rule out the offers that none of these shapes could use. A minimum size is written into `info`."""
        return None

    def _start(self, queue: ShapeQueue, tasks: int) -> TaskRun:
        waiting, duration = self.queues.take(queue, tasks)
        time_limit = min(queue.shape.terms.time_limit, self.max_run_time)
        run = TaskRun(self.workload, waiting, tasks, self.cluster.timeline.now, duration, time_limit, self._restart)
        self.cluster.start(run)
        return run

    def _restart(self, run: TaskRun) -> None:
        """A preempted task or gang keeps its place in the queue, and starts again from the beginning."""
        job = run.waiting.job._replace(tasks=run.tasks, durations=[run.duration])
        self.submit(WaitingJob(run.waiting.serial, job, run.end, is_restart=True))
        self.update_demand()

    def _refill_window(self) -> None:
        """Fill the window, and drop the shapes that can never start, so that they do not keep others out."""
        queues = self.queues
        queues.refill(2 * self.workload.lookahead)
        while len(queues.window) >= self.workload.lookahead and (
            impossible := [queue for queue in queues.window if not self.can_ever_start(queue)]
        ):
            for queue in impossible:
                del queues.window[queue]
            queues.refill(2 * self.workload.lookahead)


def task_resources(shape: Shape, acceptance: Acceptance) -> Resources | None:
    """One task's part of what remains of an offer. It borrows a resource only if it must."""
    plain = request_for(shape).slot.resources
    if acceptance.agent.all_plain and plain in acceptance.rest:
        return plain
    return take_or_borrow(acceptance.remaining, plain.quantities)


def fits(shape: Shape, quantities: Quantities) -> bool:
    for name, amount in shape.amounts:  # noqa: SIM110  A generator costs more than the whole check.
        if quantities.get(name, 0) < amount:
            return False
    return True


def is_easier(shape: Shape, other: Shape) -> bool:
    """Whether `shape` could start wherever `other` could. That holds for equal shapes too."""
    return _placing(shape) == _placing(other) and fits(shape, dict(other.amounts))
