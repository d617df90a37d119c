"""What the tasks of jobs and services do on the simulated machines, and the record of what really became of each.

A task's variables are its program:

    SECONDS   how long it runs; without this, until it is stopped
    FAILS     it exits with `FAILURE` in so many attempts, not counting those that use no retry
    ONLY      only the task with this index fails
    SLOW      the task with this index runs for a second
    READY     after how many seconds its health check passes
"""

import signal
from dataclasses import dataclass
from functools import partial
from math import inf

from offerd.model.resources.decoding import from_messages
from offerd.model.resources.text_forms import parse_resources
from offerd.simulator.faults.actors.host import Program
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.checks.oracle import TrackedTask
from offerd.simulator.faults.environment import FOREVER
from offerd.wire.proto import mesos_pb2 as pb

FAILURE = 3

_AGENT_LOST = (pb.TaskStatus.REASON_AGENT_REMOVED, pb.TaskStatus.REASON_AGENT_RESTARTED)


@dataclass(eq=False, slots=True, kw_only=True)
class ScriptedTask(TrackedTask):
    variables: dict[str, str]
    agent_id: str
    began: float = inf  # These two are virtual seconds.
    ended: float = inf
    program: Program | None = None
    was_signalled: bool = False
    has_served: bool = False
    was_listed: bool = False  # A user has seen it among its service's endpoints.
    kill_was_sent: bool = False
    was_reported_lost: bool = False  # With its agent.
    was_reported_killed: bool = False

    @classmethod
    def of(cls, info: pb.TaskInfo, framework_id: str, hostname: str) -> "ScriptedTask":
        variables = {it.name: it.value for it in info.command.environment.variables}
        resources, seconds = from_messages(info.resources), float(variables.get("SECONDS", FOREVER))
        seconds = 1.0 if variables.get("SLOW") == variables["OFFERD_TASK_INDEX"] else seconds
        own = info.task_id.value, framework_id, True, hostname, resources, seconds
        return cls(*own, variables=variables, agent_id=info.agent_id.value)

    def note(self, status: pb.TaskStatus) -> None:
        """Take in an update that has reached the jobs framework."""
        is_away = status.state in (pb.TASK_UNREACHABLE, pb.TASK_GONE_BY_OPERATOR, pb.TASK_UNKNOWN)
        is_untracked = status.state == pb.TASK_GONE and bool(status.uuid)  # The agent itself has lost track of it.
        self.was_reported_lost |= is_away or is_untracked or status.reason in _AGENT_LOST
        self.was_reported_killed |= status.state == pb.TASK_KILLED

    @property
    def work(self) -> str:
        """The ID of its job, or the name of its service."""
        return self.variables.get("OFFERD_JOB_ID") or self.variables["OFFERD_SERVICE"]

    @property
    def index(self) -> int:
        return int(self.variables["OFFERD_TASK_INDEX"])

    @property
    def status(self) -> int | None:
        """Its wait status, if it has exited."""
        return self.program.status if self.program else None

    @property
    def is_serving(self) -> bool:
        return bool(self.running and self.program and self.program.is_healthy)

    @property
    def is_to_fail(self) -> bool:
        get = self.variables.get
        return int(get("OFFERD_TASK_RETRY", 0)) < int(get("FAILS", 0)) and int(get("ONLY", self.index)) == self.index


class ScriptedMachine(SimulatedMachine):
    capacity = parse_resources("cpus:3;mem:1024;disk:256;ports:[1-8]")

    def _behave(self, program: Program, task: TrackedTask) -> None:
        assert isinstance(task, ScriptedTask)
        timeline, later = self.env.timeline, program.process.call_later

        def terminate() -> None:
            task.was_signalled, program.is_healthy = True, False
            program.exit_slowly(signal.SIGTERM)

        def serve() -> None:
            task.has_served = program.is_healthy = not task.was_signalled

        task.program, task.began, program.on_terminate = program, timeline.now, terminate
        program.process.on_death.append(lambda: setattr(task, "ended", timeline.now))
        later(float(task.variables.get("READY", 0)), serve)
        later(task.seconds, partial(program.exit, FAILURE << 8 if task.is_to_fail else 0))
