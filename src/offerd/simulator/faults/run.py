"""One seed's run: faults are injected with checks after every step, and then the cluster must recover."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle

from offerd.model.errors import InvariantError
from offerd.simulator.faults.actors.framework import SimulatedFramework
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import SimulatedMaster
from offerd.simulator.faults.actors.operator import SimulatedOperator
from offerd.simulator.faults.checks.accounting import check_accounting
from offerd.simulator.faults.environment import Environment
from offerd.simulator.faults.injector import FaultInjector, choose_delays, choose_imprecision
from offerd.simulator.faults.liveness import LivenessChecks

FAULT_SECONDS = 20.0
RECOVERY_TIMEOUT = 400.0  # Seconds for each goal. An agent's retries are minutes apart after a long absence.
POLL_SECONDS = 2.0
MAX_STEPS = 20_000  # A run with more than FAULT_SECONDS of faults may take more, in proportion.
SEEDS_PER_IMPRECISE_RUN = 5
STEPS_PER_AUDIT = 32  # Steps of the master. The allocator's recount of its sums costs as much as twenty.


@dataclass(frozen=True)
class SeedResult:
    seed: int
    steps: int
    failure: str  # Empty if the run passed.
    trace: list[str]


class Run(ABC):
    """What every kind of run has: a master, machines, and the checks of those after each step."""

    _machines: list[SimulatedMachine]

    def __init__(self, env: Environment, fault_seconds: float, steps_per_audit: int) -> None:
        choose_delays(env)
        self._fault_seconds, self._max_steps = fault_seconds, MAX_STEPS * max(1, fault_seconds / FAULT_SECONDS)
        self._env, self._audits = env, cycle(range(steps_per_audit))
        self._master = SimulatedMaster(env)

    @abstractmethod
    def run(self) -> None:
        """Raises `InvariantError` if a check fails."""

    def _wait_until(self, goal: str, obstacles: Callable[[], Iterator[str]], retry: Callable[[], None]) -> None:
        """Let time pass until there are no obstacles."""
        self._env.trace.note("liveness", "waits for", goal)
        deadline = self._env.timeline.now + RECOVERY_TIMEOUT
        while any(obstacles()):
            if self._env.timeline.now >= deadline:
                raise InvariantError(f"no progress towards {goal}: {'; '.join(obstacles())}")
            retry()
            self._advance(POLL_SECONDS)

    def _advance(self, seconds: float) -> None:
        timeline, durability = self._env.timeline, self._env.durability
        disks = {machine.hostname: machine.disk for machine in self._machines}
        until = timeline.now + seconds
        while timeline.step(until):
            if timeline.steps > self._max_steps:
                raise InvariantError("the run does not come to an end")
            if self._master.process.has_run:
                self._check_master()
            durability.check_disks(self._master.disk, disks)

    def _check_master(self) -> None:
        core, process = self._master.core, self._master.process
        process.has_run = False
        if process.alive:
            self._env.oracle.watch_frameworks(core)
            self._env.durability.check_master(core)
            check_accounting(core)
            if next(self._audits) == 0:
                core.allocator.check_invariants()


class FrameworksRun(Run):
    """A run with made-up frameworks, which do all that the scheduler API allows."""

    def __init__(self, env: Environment, fault_seconds: float, steps_per_audit: int) -> None:
        super().__init__(env, fault_seconds, steps_per_audit)
        master = self._master
        self._machines = [SimulatedMachine(env, master, number) for number in range(env.random.randint(1, 3))]
        self._frameworks = [SimulatedFramework(env, master, f"f{number}") for number in range(env.random.randint(1, 3))]
        self._operator = SimulatedOperator(env, master, self._machines)
        self._injector = FaultInjector(env, master, self._machines, self._frameworks)

    def run(self) -> None:
        liveness = LivenessChecks(self._env, self._master, self._machines, self._frameworks)
        self._advance(self._fault_seconds)
        self._injector.end()
        self._wait_for("agreement", liveness.disagreements, SimulatedFramework.reconcile)
        self._wait_for("the end of all tasks", liveness.task_leftovers, SimulatedFramework.kill_all)
        for machine, framework in zip(self._machines, cycle(self._frameworks)):
            framework.probe(machine.hostname)
        self._wait_for("a new task on each agent", liveness.task_leftovers, SimulatedFramework.reconcile)
        self._wait_for("the end of all frameworks", liveness.framework_leftovers, SimulatedFramework.leave)
        self._master.core.allocator.check_invariants()

    def _wait_for(
        self, goal: str, obstacles: Callable[[], Iterator[str]], retry: Callable[[SimulatedFramework], None]
    ) -> None:
        def keep_trying() -> None:
            # A framework that has left does not reconnect, and its teardown may have been lost with its connection.
            self._operator.restore([it.info.id.value for it in self._frameworks if it.is_subscribed or not it.has_left])
            for framework in self._frameworks:
                retry(framework)

        self._wait_until(goal, obstacles, keep_trying)


def run_seed(
    seed: int, *, kind: type[Run] = FrameworksRun, fault_seconds: float = FAULT_SECONDS, traced: bool = False
) -> SeedResult:
    """The same arguments give the same run. A traced run audits the allocator after each of the master's steps."""
    env, failure = Environment(seed), ""
    if seed % SEEDS_PER_IMPRECISE_RUN == 0:
        choose_imprecision(env)
    with env.trace.capturing_logs():
        try:
            kind(env, fault_seconds, 1 if traced else STEPS_PER_AUDIT).run()
        except InvariantError as error:
            failure = str(error)
        except Exception as error:
            failure = f"{error!r} escaped a handler\n{traceback.format_exc()}"
    return SeedResult(seed, env.timeline.steps, failure, env.trace.lines() if traced else [])
