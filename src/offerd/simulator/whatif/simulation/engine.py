"""One run: a load under one policy, on virtual time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from operator import itemgetter
from random import Random

from offerd.allocator import Acceptance, Allocation, Allocator, Offer
from offerd.allocator import Framework as Account
from offerd.model.resources.algebra import Resources
from offerd.model.roles import lineage
from offerd.simulator.clock import Process, Timeline
from offerd.simulator.whatif.model import Job, Workload
from offerd.simulator.whatif.scenario.policy import Policy
from offerd.simulator.whatif.simulation.backlog import Line, Waiting
from offerd.simulator.whatif.simulation.framework import Framework
from offerd.simulator.whatif.simulation.offer_taker import OfferTaker
from offerd.simulator.whatif.simulation.requester import Requester
from offerd.wire import ids

STEPS_PER_REPORT = 500
SETTLING_SECONDS = 3600.0  # With no task left to come or to end, the allocator has this long beyond its timeouts.


@dataclass(slots=True, eq=False)
class Run:
    """One task, or one gang, from its start to its end."""

    framework: Framework
    waiting: Waiting
    tasks: int
    start: float
    duration: float
    end: float = inf
    preempted: bool = False
    holdings: list[Allocation] = field(default_factory=list)

    def hold(self, acceptance: Acceptance, resources: Resources) -> None:
        self.holdings.append(acceptance.take(resources, self))


class Simulation:
    def __init__(self, policy: Policy, workloads: list[Workload], seed: int, until: float) -> None:
        self.policy, self._until = policy, until
        self.timeline = Timeline()
        self._settings = policy.settings()
        self.allocator = allocator = Allocator(self._settings, Process(self.timeline), self, Random(seed).random)
        for number, machine in enumerate(policy.machines):
            allocator.add_agent(ids.encode(str(number)), machine.info, machine.resources)
        allocator.set_weights(policy.weights)
        allocator.set_quotas(policy.quotas)
        self.frameworks = [
            (OfferTaker if workload.offers else Requester)(self, workload, number)
            for number, workload in enumerate(workloads)
        ]
        self._borrowers = any(workload.revocable for workload in workloads)
        arrivals = [(job.arrival, it, job) for it in self.frameworks for job in it.workload.jobs if job.arrival < until]
        self._arrivals: list[tuple[float, Framework, Job]] = sorted(arrivals, key=itemgetter(0))
        self.runs: list[Run] = []
        self.end = 0.0  # Of the simulated time.
        self.tasks = sum(job.tasks for _, _, job in arrivals)
        self._arrived = self._started = self._running = 0

    def run(self, report: Callable[[int], object] = lambda started: None) -> None:
        timeline, until = self.timeline, self._until
        timeline.advance(0)  # All agents are there before the first job.
        self._expect_arrival()
        patience = self._settings.set_aside_timeout + SETTLING_SECONDS
        while timeline.step(
            until if until < inf or self._running or self._arrived < len(self._arrivals) else self.end + patience
        ):
            if not timeline.steps % STEPS_PER_REPORT:
                report(self._started)
        self.end = self.end if until == inf else until

    def start(self, framework: Framework, line: Line, tasks: int) -> Run:
        waiting, duration = framework.backlog.take(line, tasks)
        self.runs.append(run := Run(framework, waiting, tasks, self.timeline.now, duration))
        self._running += 1
        self._started += tasks * (not waiting.again)
        if duration < inf:
            self.timeline.after(duration, self._finish, run, False)
        return run

    def may_have_lent(self, role: str) -> bool:
        quotas = self.policy.quotas
        return self._borrowers and any(name in quotas and quotas[name].guarantees for name in lineage(role))

    # The allocator's listener

    def offered(self, framework: Account, offers: list[Offer]) -> None:
        framework.owner.offered(offers)

    def rescinded(self, offer: Offer) -> None:
        """No offer is ever left unanswered."""

    def preempt(self, holding: Allocation) -> None:
        self.timeline.after(holding.owner.framework.workload.kill_grace, self._finish, holding.owner, True)

    def _expect_arrival(self) -> None:
        if self._arrived < len(self._arrivals):
            self.timeline.after(self._arrivals[self._arrived][0] - self.timeline.now, self._arrive)

    def _arrive(self) -> None:
        arrivals, woken = self._arrivals, dict[Framework, None]()
        time, self.end = arrivals[self._arrived][0], self.timeline.now
        while self._arrived < len(arrivals) and arrivals[self._arrived][0] == time:
            _, framework, job = arrivals[self._arrived]
            framework.submit(Waiting(self._arrived, job, job.tasks, self.end))
            woken[framework] = None
            self._arrived += 1
        self._expect_arrival()
        for framework in woken:
            framework.ask()

    def _finish(self, run: Run, preempted: bool) -> None:
        if run.end < inf:
            return
        run.end = self.end = self.timeline.now
        self._running -= 1
        while run.holdings:
            self.allocator.release(run.holdings.pop())
        if preempted:  # It starts again from the beginning.
            run.preempted, job = True, run.waiting.job._replace(tasks=1, durations=[run.duration])
            run.framework.submit(Waiting(run.waiting.serial, job, 1, run.end, again=True))
            run.framework.ask()
