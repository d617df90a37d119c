"""The main loop: jobs arrive at their frameworks, and virtual time runs until no more can happen."""

from collections import deque
from collections.abc import Callable
from itertools import count
from math import inf
from operator import itemgetter

from offerd.model.roles import lineage
from offerd.simulator.whatif.model import Workload
from offerd.simulator.whatif.scenario.policy import ClusterPolicy
from offerd.simulator.whatif.simulation.cluster import SimulatedCluster
from offerd.simulator.whatif.simulation.framework import WorkloadFramework
from offerd.simulator.whatif.simulation.offer_framework import OfferFramework
from offerd.simulator.whatif.simulation.queues import WaitingJob
from offerd.simulator.whatif.simulation.request_framework import RequestFramework

STEPS_PER_REPORT = 500
SETTLING_SECONDS = 3600.0  # With no task left to come or to end, the allocator has this long beyond its timeouts.


class Simulation:
    def __init__(self, policy: ClusterPolicy, workloads: list[Workload], seed: int, until: float) -> None:
        self.policy, self._until = policy, until
        self.cluster = cluster = SimulatedCluster(policy, seed)
        has_borrowers = any(workload.revocable for workload in workloads)
        lenders = {role for role, quota in policy.quotas.items() if quota.guarantees and has_borrowers}
        self.frameworks: list[WorkloadFramework] = [
            OfferFramework(cluster, it, number, may_lend=not lenders.isdisjoint(lineage(it.role)))
            if it.offers
            else RequestFramework(cluster, it, number)
            for number, it in enumerate(workloads)
        ]
        arrivals = [(job.arrival, it, job) for it in self.frameworks for job in it.workload.jobs if job.arrival < until]
        self._arrivals = deque(sorted(arrivals, key=itemgetter(0)))  # The jobs that are still to come.
        self.tasks = sum(job.tasks for _, _, job in arrivals)
        self._serials, self._last_arrival = count(), 0.0

    @property
    def end(self) -> float:
        """The end of the simulated time: the limit if there is one, or else the last arrival or end of a task."""
        return self._until if self._until < inf else max(self._last_arrival, self.cluster.last_end)

    def run(self, report: Callable[[int], object] = lambda started: None) -> None:
        cluster, timeline, until = self.cluster, self.cluster.timeline, self._until
        timeline.advance(0)  # The allocator takes in all agents before the first job comes.
        self._schedule_arrival()
        idle_limit = self.policy.settings().set_aside_timeout + SETTLING_SECONDS
        while timeline.step(until if until < inf or cluster.running or self._arrivals else self.end + idle_limit):
            if not timeline.steps % STEPS_PER_REPORT:
                report(cluster.started)

    def _schedule_arrival(self) -> None:
        if self._arrivals:
            timeline = self.cluster.timeline
            timeline.after(self._arrivals[0][0] - timeline.now, self._arrive)

    def _arrive(self) -> None:
        arrivals, woken = self._arrivals, dict[WorkloadFramework, None]()
        time, self._last_arrival = arrivals[0][0], self.cluster.timeline.now
        while arrivals and arrivals[0][0] == time:
            _, framework, job = arrivals.popleft()
            framework.submit(WaitingJob(next(self._serials), job, self._last_arrival))
            woken[framework] = None
        self._schedule_arrival()
        for framework in woken:
            framework.update_demand()
