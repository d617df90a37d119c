"""One run: a storm, checked after every step, and then the demand that all comes right again."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle

from offerd.model.errors import InvariantError, require
from offerd.simulator.faults import liveness
from offerd.simulator.faults.actors.framework import SimulatedFramework
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import SimulatedMaster
from offerd.simulator.faults.actors.operator import SimulatedOperator
from offerd.simulator.faults.checks.accounting import check_accounting
from offerd.simulator.faults.environment import Environment
from offerd.simulator.faults.injector import FaultInjector, set_weather

FAULT_SECONDS = 20.0
PATIENCE_SECONDS = 400.0  # For each env of recovery. An agent's retries are minutes apart after a long absence.
LOOK_SECONDS = 2.0
MAX_STEPS = 20_000  # With the usual storm. A longer one may take more, in proportion.
STEPS_PER_AUDIT = 32  # Of the master. The allocator's recount of its own sums costs as much as twenty steps.


@dataclass(frozen=True)
class Outcome:
    seed: int
    steps: int
    failure: str  # Empty if the run passed.
    trace: list[str]


def run_seed(seed: int, *, fault_seconds: float = FAULT_SECONDS, traced: bool = False) -> Outcome:
    """The same arguments give the same run. A traced one audits the allocator after each of the master's steps."""
    env, failure = Environment(seed), ""
    with env.trace.taking_logs():
        try:
            _Run(env, fault_seconds, 1 if traced else STEPS_PER_AUDIT).play()
        except InvariantError as error:
            failure = str(error)
        except Exception as error:
            failure = f"{error!r} escaped a handler\n{traceback.format_exc()}"
    return Outcome(seed, env.timeline.steps, failure, env.trace.lines() if traced else [])


class _Run:
    def __init__(self, env: Environment, fault_seconds: float, steps_per_audit: int) -> None:
        set_weather(env)
        self._fault_seconds, self._max_steps = fault_seconds, MAX_STEPS * max(1, fault_seconds / FAULT_SECONDS)
        self._env, self._audits = env, cycle(range(steps_per_audit))
        self._master = master = SimulatedMaster(env)
        self._machines = [SimulatedMachine(env, master, number) for number in range(env.random.randint(1, 3))]
        self._frameworks = [SimulatedFramework(env, master, f"f{number}") for number in range(env.random.randint(1, 3))]
        self._operator = SimulatedOperator(env, master, self._machines)
        self._injector = FaultInjector(env, master, self._machines, self._frameworks)
        self._disks = {machine.hostname: machine.disk for machine in self._machines}

    def play(self) -> None:
        self._advance(self._fault_seconds)
        self._injector.end()
        self._demand("agreement", self._disagreements, SimulatedFramework.reconcile)
        self._demand("the end of all tasks", self._leftovers, SimulatedFramework.kill_all)
        for machine, framework in zip(self._machines, cycle(self._frameworks)):
            framework.probe(machine.hostname)
        self._demand("a new task on each agent", self._leftovers, SimulatedFramework.reconcile)
        self._demand("the end of all frameworks", self._remains, SimulatedFramework.leave)
        self._master.core.allocator.check_invariants()

    def _disagreements(self) -> Iterator[str]:
        if not self._master.process.alive:
            yield "the master is down"
        yield from liveness.disagreements(self._env, self._master.core, self._machines, self._frameworks)

    def _leftovers(self) -> Iterator[str]:
        return chain(liveness.leftovers(self._master.core, self._machines, self._frameworks), self._disagreements())

    def _remains(self) -> Iterator[str]:
        return liveness.remains(self._env, self._master.core, self._machines)

    def _demand(
        self, goal: str, faults: Callable[[], Iterator[str]], help_along: Callable[[SimulatedFramework], None]
    ) -> None:
        self._env.trace.note("judge", "waits for", goal)
        deadline = self._env.timeline.now + PATIENCE_SECONDS
        while any(faults()):
            require(self._env.timeline.now < deadline, f"no progress towards {goal}: {'; '.join(faults())}")
            # One that is leaving does not dial again, and its teardown may have been lost with its connection.
            self._operator.restore([it.info.id.value for it in self._frameworks if it.is_subscribed or not it.has_left])
            for framework in self._frameworks:
                help_along(framework)
            self._advance(LOOK_SECONDS)

    def _advance(self, seconds: float) -> None:
        timeline, durability = self._env.timeline, self._env.durability
        until = timeline.now + seconds
        while timeline.step(until):
            if timeline.steps > self._max_steps:
                raise InvariantError("the run does not come to an end")
            if self._master.process.has_run:
                self._check_master()
            durability.check_disks(self._master.disk, self._disks)

    def _check_master(self) -> None:
        core, process = self._master.core, self._master.process
        process.has_run = False
        if process.alive:
            self._env.oracle.watch_frameworks(core)
            self._env.durability.check_master(core)
            check_accounting(core)
            if next(self._audits) == 0:
                core.allocator.check_invariants()
