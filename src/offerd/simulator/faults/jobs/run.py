"""One seed's run with the jobs framework: faults strike while jobs, updates and schedules are in flight."""

from offerd.simulator.faults.actors.operator import SimulatedOperator
from offerd.simulator.faults.environment import Environment
from offerd.simulator.faults.injector import FaultInjector
from offerd.simulator.faults.jobs.daemon import JOBS_HOST, SimulatedJobs
from offerd.simulator.faults.jobs.oracle import JobsOracle
from offerd.simulator.faults.jobs.tasks import ScriptedMachine
from offerd.simulator.faults.jobs.user import SimulatedUsers
from offerd.simulator.faults.run import Run
from offerd.wire import ids

LONGEST_OUTAGE_SECONDS = 20.0
LONGEST_JUMP_SECONDS = 8.0


class JobsRun(Run):
    def __init__(self, env: Environment, fault_seconds: float, steps_per_audit: int) -> None:
        super().__init__(env, fault_seconds, steps_per_audit)
        master = self._master
        self._machines = [ScriptedMachine(env, master, number) for number in range(env.random.randint(2, 3))]
        self._jobs = jobs = SimulatedJobs(master)
        self._operator = SimulatedOperator(env, master, self._machines, divides_resources=False)
        self._injector = FaultInjector(env, master, self._machines, [_Faults(jobs, self._operator)], [jobs])
        self._users = SimulatedUsers(jobs)
        self._oracle = JobsOracle(jobs, self._users)
        jobs.on_kill = self._oracle.check_kill

    def run(self) -> None:
        self._advance(self._fault_seconds)
        self._injector.end()
        self._oracle.check_acknowledged()
        self._wait_until("the end of all jobs and updates", self._oracle.unfinished, self._restore)
        self._oracle.check_acknowledged()
        self._oracle.check_outcomes()
        self._jobs.on_kill = lambda task: None
        self._wait_until("the end of all services", self._oracle.leftovers, self._remove_services)

    def _restore(self) -> None:
        self._operator.restore(list(map(ids.text, self._master.core.frameworks)))
        self._operator.call_off_maintenance()

    def _remove_services(self) -> None:
        self._restore()
        self._users.remove_services()


class _Faults:
    """What the faults of a scheduler mean for the jobs framework."""

    name = JOBS_HOST

    def __init__(self, jobs: SimulatedJobs, operator: SimulatedOperator) -> None:
        self._jobs, self._operator, self._random = jobs, operator, jobs.env.random

    def fail_over(self) -> None:
        """It starts again on a machine whose clock differs."""
        self._jobs.set_clock(self._random.uniform(-1, 1) * LONGEST_JUMP_SECONDS)
        self._jobs.process.die()

    def tear_down(self) -> None:
        if known := list(self._jobs.master.core.frameworks):
            self._operator.tear_down(ids.text(self._random.choice(known)))

    def vanish(self) -> None:
        self._jobs.down_until = self._jobs.env.timeline.now + self._random.uniform(0, LONGEST_OUTAGE_SECONDS)
        self._jobs.process.die()
