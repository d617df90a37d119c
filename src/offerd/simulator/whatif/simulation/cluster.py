"""The real allocator with a policy's agents, and the tasks that run on them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from random import Random

from offerd.allocator import Acceptance, Allocation, Allocator, Framework, Offer
from offerd.model.resources.algebra import Resources
from offerd.simulator.clock import Process, Timeline
from offerd.simulator.whatif.model import Workload
from offerd.simulator.whatif.scenario.policy import ClusterPolicy
from offerd.simulator.whatif.simulation.queues import WaitingJob
from offerd.wire import ids


@dataclass(slots=True, eq=False)
class TaskRun:
    """One task, or one gang, from its start to its end."""

    workload: Workload
    waiting: WaitingJob
    tasks: int
    start: float
    duration: float  # How long it would run without a limit.
    time_limit: float
    on_preempted: Callable[["TaskRun"], None]
    end: float = inf
    preempted: bool = False
    allocations: list[Allocation] = field(default_factory=list)

    def take(self, acceptance: Acceptance, resources: Resources) -> None:
        self.allocations.append(acceptance.take(resources, self, self.time_limit))


class SimulatedCluster:
    """The allocator's listener, in place of the master."""

    def __init__(self, policy: ClusterPolicy, seed: int) -> None:
        self.timeline = Timeline()
        self.allocator = Allocator(policy.settings(), Process(self.timeline), self, Random(seed).random)
        for number, agent in enumerate(policy.agents):
            self.allocator.add_agent(ids.encode(str(number)), agent.info, agent.resources)
        self.allocator.set_weights(policy.weights)
        self.allocator.set_quotas(policy.quotas)
        self.allocator.set_max_run_times(policy.max_run_times)
        self.runs: list[TaskRun] = []
        self.running = 0  # Runs that have not ended.
        self.started = 0  # Tasks, without restarts.
        self.last_end = 0.0

    def start(self, run: TaskRun) -> None:
        self.runs.append(run)
        self.running += 1
        self.started += run.tasks * (not run.waiting.is_restart)
        if (seconds := min(run.duration, run.time_limit)) < inf:
            self.timeline.after(seconds, self._end, run, False)

    def offered(self, framework: Framework, offers: list[Offer]) -> None:
        framework.owner.offered(offers)

    def rescinded(self, offer: Offer) -> None:
        """Frameworks answer every offer at once, so none is rescinded."""

    def preempt(self, allocation: Allocation) -> None:
        self.timeline.after(allocation.owner.workload.kill_grace, self._end, allocation.owner, True)

    def _end(self, run: TaskRun, preempted: bool) -> None:
        if run.end < inf:
            return
        run.end = self.last_end = self.timeline.now
        run.preempted = preempted
        self.running -= 1
        while run.allocations:
            self.allocator.release(run.allocations.pop())
        if preempted:
            run.on_preempted(run)
