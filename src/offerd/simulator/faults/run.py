"""One run: a storm, checked after every step, and then the demand that all comes right again."""

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, cycle

from offerd.model.errors import InvariantError, require
from offerd.simulator.faults import progress
from offerd.simulator.faults.books import check_books
from offerd.simulator.faults.framework import ModelFramework
from offerd.simulator.faults.machine import Machine
from offerd.simulator.faults.master import MasterDaemon
from offerd.simulator.faults.operator import ModelOperator
from offerd.simulator.faults.stage import Stage
from offerd.simulator.faults.storm import Storm, set_weather

STORM_SECONDS = 20.0
PATIENCE_SECONDS = 400.0  # For each stage of recovery. An agent's retries are minutes apart after a long absence.
LOOK_SECONDS = 2.0
MAX_STEPS = 20_000  # With the usual storm. A longer one may take more, in proportion.
STEPS_PER_AUDIT = 32  # Of the master. The allocator's recount of its own sums costs as much as twenty steps.


@dataclass(frozen=True)
class Outcome:
    seed: int
    steps: int
    failure: str  # Empty if the run passed.
    trace: list[str]


def run_seed(seed: int, *, storm_seconds: float = STORM_SECONDS, traced: bool = False) -> Outcome:
    """The same arguments give the same run. A traced one audits the allocator after each of the master's steps."""
    stage, failure = Stage(seed), ""
    with stage.trace.taking_logs():
        try:
            _Run(stage, storm_seconds, 1 if traced else STEPS_PER_AUDIT).play()
        except InvariantError as error:
            failure = str(error)
        except Exception as error:
            failure = f"{error!r} escaped a handler\n{traceback.format_exc()}"
    return Outcome(seed, stage.timeline.steps, failure, stage.trace.lines() if traced else [])


class _Run:
    def __init__(self, stage: Stage, storm_seconds: float, steps_per_audit: int) -> None:
        set_weather(stage)
        self._storm_seconds, self._max_steps = storm_seconds, MAX_STEPS * max(1, storm_seconds / STORM_SECONDS)
        self._stage, self._audits = stage, cycle(range(steps_per_audit))
        self._master = master = MasterDaemon(stage)
        self._machines = [Machine(stage, master, number) for number in range(stage.random.randint(1, 3))]
        self._frameworks = [ModelFramework(stage, master, f"f{number}") for number in range(stage.random.randint(1, 3))]
        self._operator = ModelOperator(stage, master, self._machines)
        self._storm = Storm(stage, master, self._machines, self._frameworks)
        self._disks = {machine.hostname: machine.disk for machine in self._machines}

    def play(self) -> None:
        self._advance(self._storm_seconds)
        self._storm.end()
        self._demand("agreement", self._disagreements, ModelFramework.reconcile)
        self._demand("the end of all tasks", self._leftovers, ModelFramework.kill_all)
        for machine, framework in zip(self._machines, cycle(self._frameworks)):
            framework.probe(machine.hostname)
        self._demand("a new task on each agent", self._leftovers, ModelFramework.reconcile)
        self._demand("the end of all frameworks", self._remains, ModelFramework.leave)
        self._master.core.allocator.check_invariants()

    def _disagreements(self) -> Iterator[str]:
        if not self._master.process.alive:
            yield "the master is down"
        yield from progress.disagreements(self._stage, self._master.core, self._machines, self._frameworks)

    def _leftovers(self) -> Iterator[str]:
        return chain(progress.leftovers(self._master.core, self._machines, self._frameworks), self._disagreements())

    def _remains(self) -> Iterator[str]:
        return progress.remains(self._stage, self._master.core, self._machines)

    def _demand(
        self, goal: str, faults: Callable[[], Iterator[str]], help_along: Callable[[ModelFramework], None]
    ) -> None:
        self._stage.trace.note("judge", "waits for", goal)
        deadline = self._stage.timeline.now + PATIENCE_SECONDS
        while any(faults()):
            require(self._stage.timeline.now < deadline, f"no progress towards {goal}: {'; '.join(faults())}")
            # One that is leaving does not dial again, and its teardown may have been lost with its connection.
            self._operator.restore([it.info.id.value for it in self._frameworks if it.is_subscribed or not it.has_left])
            for framework in self._frameworks:
                help_along(framework)
            self._advance(LOOK_SECONDS)

    def _advance(self, seconds: float) -> None:
        timeline, promises = self._stage.timeline, self._stage.promises
        until = timeline.now + seconds
        while timeline.step(until):
            if timeline.steps > self._max_steps:
                raise InvariantError("the run does not come to an end")
            if self._master.process.has_run:
                self._check_master()
            promises.check_disks(self._master.disk, self._disks)

    def _check_master(self) -> None:
        core, process = self._master.core, self._master.process
        process.has_run = False
        if process.alive:
            self._stage.witness.watch_frameworks(core)
            self._stage.promises.check_master(core)
            check_books(core)
            if next(self._audits) == 0:
                core.allocator.check_invariants()
