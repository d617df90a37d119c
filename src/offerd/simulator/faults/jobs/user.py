"""Users who submit and cancel jobs, update services and define schedules, and remember what was acknowledged."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from offerd.client.jobs.definitions import BatchJob, JobDefinition, Manifest, ServiceDefinition
from offerd.jobs.access import Caller
from offerd.jobs.core import JobsCore
from offerd.jobs.state.stored import StoredJob
from offerd.jobs.views import Views
from offerd.model.access.evaluator import Permits
from offerd.model.errors import OfferdError
from offerd.model.listings.jobs import Change, JobState, ServiceRecord
from offerd.simulator.clock import EPOCH
from offerd.simulator.faults.environment import FOREVER
from offerd.simulator.faults.jobs.daemon import SimulatedJobs

CALLERS = (Caller(Permits("ann"), "ann"), Caller(Permits("bob"), "bob"))
WEB = "web"  # The service whose updates must keep the wanted number healthy.
SCHEDULED, FOLLOWER = "tick", "tock"
INTERVAL, SCHEDULED_RUNS = 5, 5
MOST_JOBS = 4
ARRAY_TASKS = 24

T = TypeVar("T")


@dataclass
class Submission:
    caller: Caller
    settings: BatchJob
    name: str  # Also its token.
    job: int = 0  # Its ID, once that has been acknowledged.
    is_cancelled: bool = False  # This too has been acknowledged.


class SimulatedUsers:
    def __init__(self, jobs: SimulatedJobs) -> None:
        self._jobs, self._env, self._random = jobs, jobs.env, jobs.env.random
        self.submissions: list[Submission] = []
        self.versions: dict[str, int] = {}  # By service, the latest that was acknowledged.
        self.has_schedule = False
        self._web_count = self._random.randint(1, 3)
        self._other: dict[str, Any] = self._random.choice(
            [{"every_agent": True}, {"role": "db", "persistent_volume": "data", "persistent_size": 10}, {"count": 2}]
        )
        kinds = [[self._submit] * 3 + [self._cancel], [self._update_web] * 2 + [self._roll_back], [self._update_other]]
        actions = [it for kind in (*kinds, [self._define] * 2) if self._env.chance(0.6) for it in kind] or kinds[0]
        self._env.repeat(2.0, lambda: self._env.is_injecting_faults and self._random.choice(actions)())
        self._env.repeat(1.0, self._look_again)
        for action in dict.fromkeys(actions):
            action()

    def remove_services(self) -> None:
        for name in list(self._jobs.core.services.by_name):
            self._call(f"removes {name}", partial(_remove, name))

    def _call(
        self, what: str, call: Callable[[JobsCore], T], on_answer: Callable[[T], object] = lambda _: None
    ) -> None:
        """As in the real shell, the answer waits until the store is durable, and so is lost with the process."""
        core, process, note = self._jobs.core, self._jobs.process, self._env.trace.note
        if not process.alive:
            return
        if what:
            note("user", what)
        try:
            answer = call(core)
        except OfferdError as error:
            note("user", "is refused:", error)
        else:
            core.state.store.when_durable(lambda: process.acts() and on_answer(answer))

    def _look_again(self) -> None:
        def see(services: list[ServiceRecord]) -> None:
            for instance in (it for service in services for it in service.instances or () if it.endpoint):
                self._jobs.tasks[instance.task_id].was_listed = True

        for submission in self.submissions:
            if not submission.job:
                self._send(submission)
        self._call("", _web_in_full, see)

    def _submit(self) -> None:
        if len(self.submissions) == MOST_JOBS:
            return
        choice, chance = self._random.choice, self._env.chance
        program = {"SECONDS": choice(["0.1", "1", "4"]), "FAILS": choice("00012"), "ONLY": "0"}
        settings = _settings(program, cpus=choice([0.5, 1]), count=choice([1, 2, 3]), retries=choice([0, 1, 2]))
        if chance(0.25):  # An array of tasks so brief that they are launched in series, perhaps with one that is not.
            program |= {"SECONDS": "0.001", "SLOW": str(self._random.randrange(2 * ARRAY_TASKS))}
            settings |= _settings(program, cpus=1, count=ARRAY_TASKS)
        else:
            settings |= {"gang": True, "cpus": 0.5} if chance(0.3) else {"max_running": choice([None, 1, 2])}
        if (earlier := [it.job for it in self.submissions if it.job]) and chance(0.3):
            settings["after"] = [str(choice(earlier))]
        self.submissions.append(Submission(choice(CALLERS), BatchJob(**settings), f"job{len(self.submissions)}"))
        self._send(self.submissions[-1])

    def _send(self, it: Submission) -> None:
        def acknowledged(job: StoredJob) -> None:
            it.job = it.job or job.id

        self._call(f"submits {it}", lambda core: core.submit(it.caller, it.settings, it.name, it.name), acknowledged)

    def _cancel(self) -> None:
        if known := [it for it in self.submissions if it.job]:
            it = self._random.choice(known)
            self._call(
                f"cancels job {it.job}",
                lambda core: core.cancel(it.caller, str(it.job)).state is JobState.CANCELLED,
                partial(setattr, it, "is_cancelled"),
            )

    def _update_web(self) -> None:
        is_bad = WEB in self.versions and self._env.chance(0.3)
        self._deploy(WEB, {"READY": str(FOREVER), "SECONDS": "1"} if is_bad else {}, count=self._web_count)

    def _update_other(self) -> None:
        self._deploy("other", {}, **self._other)

    def _deploy(self, name: str, program: dict[str, str], **more: Any) -> None:
        def acknowledged(changes: list[Change]) -> None:
            self.versions[name] = changes[0].version or 0

        program = {"READY": f"{self._random.uniform(0, 2):.2f}"} | program
        timing = {"min_healthy": self._random.choice([0, 1]), "stop_delay": self._random.choice([0, 1])}
        settings = _settings(program, cpus=0.1, ports=1, health={"tcp": True, "interval": 2}, **timing, **more)
        manifest = Manifest(service={name: ServiceDefinition(**settings)})
        self._call(f"applies {manifest}", lambda core: core.apply(CALLERS[0], manifest), acknowledged)

    def _roll_back(self) -> None:
        self._call(f"rolls {WEB} back", lambda core: core.roll_back(CALLERS[0], WEB))

    def _define(self) -> None:
        if self.has_schedule:
            return
        settings = _settings(
            {"SECONDS": self._random.choice(["0.1", "1", "6"])}, cpus=0.5, overlap=self._env.chance(0.5)
        )
        timing: dict[str, Any] = {"schedule": f"@every {INTERVAL}s", "start": datetime.fromtimestamp(EPOCH, UTC)}
        jobs = {SCHEDULED: JobDefinition(**settings | timing, max_runs=SCHEDULED_RUNS)}
        manifest = Manifest(job=jobs | {FOLLOWER: JobDefinition(**settings, after=[SCHEDULED])})
        self._call(
            f"applies {manifest}",
            lambda core: core.apply(CALLERS[1], manifest),
            lambda _: setattr(self, "has_schedule", True),
        )


def _settings(program: dict[str, str], **more: Any) -> dict[str, Any]:
    return {"command": ["work"], "env": program, "mem": 32} | more


def _remove(name: str, core: JobsCore) -> None:
    core.remove(CALLERS[0], name)


def _web_in_full(core: JobsCore) -> list[ServiceRecord]:
    service = core.services.by_name.get(WEB)
    return [Views(core, CALLERS[0]).service(service, in_full=True)] if service else []
