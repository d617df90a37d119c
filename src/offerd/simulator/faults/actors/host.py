"""The processes of one machine, and the `Host` through which its agent reaches them."""

import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from offerd.agent.allotments import Allotment
from offerd.agent.host import ProcessReport, ProcessSpec, Run, Volume
from offerd.agent.probing import Endpoint
from offerd.model.slots.series import TURN_SECONDS
from offerd.simulator.clock import Process, VirtualTimer
from offerd.simulator.faults.environment import Environment
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

REPORT_SECONDS = 0.002
LONGEST_DEATH_SECONDS = 3.0
BRIEF_FACTOR = 10


@dataclass(eq=False)
class Program:
    """A supervised process. The supervisor's `begin` callback gives it its behaviour."""

    supervisor: "VirtualSupervisor"
    run: Run
    process: Process
    pid: int
    outlives_agent: bool
    began_at: float
    on_terminate: Callable[[], object] = lambda: None
    on_abandoned: Callable[[], object] = lambda: None  # Called if it is killed when its agent dies.
    status: int | None = None
    seconds: float = 0
    is_status_lost: bool = False
    is_healthy: bool = False

    def report(self) -> ProcessReport:
        status = None if self.is_status_lost else self.status
        return ProcessReport(self.run.container_id, self.pid, self.status is None, status, seconds=self.seconds)

    def exit_slowly(self, status: int) -> None:
        env = self.supervisor.env
        if env.chance(0.5):
            self.exit(status)
        else:
            self.process.call_later(env.random.uniform(0, LONGEST_DEATH_SECONDS), self.exit, status)

    def exit(self, status: int) -> None:
        if self.process.alive:
            self.status, self.seconds = status, self.process.monotonic() - self.began_at
            self.process.die()
            self.supervisor.report(self)
            self.supervisor.pass_turn(self)


class VirtualSupervisor:
    def __init__(self, env: Environment, hostname: str, begin: Callable[[Program, str], object]) -> None:
        """`begin` is given each new program and the text of its command."""
        self.env, self.hostname, self._begin = env, hostname, begin
        self.programs: dict[str, Program] = {}
        self.volumes: set[str] = set()
        self._waiting: dict[str, tuple[Run, ProcessSpec]] = {}  # The launches of series, by the key that they wait for.
        self._timers = env.process(hostname)
        self._reports: list[VirtualTimer] = []
        self._pids = count(100)

    def connect(self, agent: Process, on_report: Callable[[ProcessReport], object]) -> list[ProcessReport]:
        self._agent, self._on_report = agent, on_report
        agent.on_death.append(self._on_agent_death)
        return self._inventory()

    def report(self, program: Program) -> None:
        self._reports.append(self._agent.call_later(REPORT_SECONDS, self._on_report, program.report()))

    def launch(self, run: Run, command: ProcessSpec) -> None:
        key = command.runs_after
        if not key or (key in self.programs and not self.programs[key].process.alive):
            self._start(run, command)
            return
        self._waiting[key] = run, command
        self._timers.call_later(TURN_SECONDS, self.drop, run.container_id)

    def pass_turn(self, program: Program) -> None:
        if launch := self._waiting.pop(program.run.container_id, None):
            self._start(*launch)

    def drop(self, key: str) -> None:
        for run, command in list(self._waiting.values()):
            if run.container_id == key:
                del self._waiting[command.runs_after]
                report = ProcessReport(key, 0, running=False, is_dropped=True)
                self._reports.append(self._agent.call_later(REPORT_SECONDS, self._on_report, report))

    def _start(self, run: Run, command: ProcessSpec) -> None:
        process = self.env.process(self.hostname)
        program = Program(self, run, process, next(self._pids), command.survives > 0, process.monotonic())
        self.programs[run.container_id] = program
        if command.report_delay:  # Some simulated tasks must end within it, and none is as brief as a real one.
            program.process.call_later(command.report_delay * BRIEF_FACTOR, self.report, program)
        else:
            self.report(program)
        self._begin(program, command.argv[-1])

    def restart(self) -> list[ProcessReport]:
        """The next supervisor adopts the programs, and may never learn their exit statuses."""
        self._drop_reports()
        if self.env.chance(0.3):
            for program in self.programs.values():
                program.is_status_lost |= program.status is None
        return self._inventory()

    def lose_power(self) -> None:
        self._drop_reports()
        for program in self.programs.values():
            program.process.die()
        self.programs = {}

    def _inventory(self) -> list[ProcessReport]:
        return [program.report() for program in self.programs.values()]

    def _drop_reports(self) -> None:
        self._waiting.clear()
        while self._reports:
            self._reports.pop().cancel()

    def _on_agent_death(self) -> None:
        self._waiting.clear()
        for program in self.programs.values():
            if not program.outlives_agent and program.process.alive:
                program.on_abandoned()
                program.exit_slowly(signal.SIGKILL)


class VirtualHost:
    """The `Host` of a simulated agent. It has no sandboxes or limits, since no decision of the cores rests on them."""

    def __init__(self, supervisor: VirtualSupervisor, agent: Process) -> None:
        self._supervisor, self._agent = supervisor, agent

    def launch(self, run: Run, command: ProcessSpec) -> None:
        if self._agent.acts():
            self._supervisor.launch(run, command)

    def signal(self, key: str, number: int) -> None:
        if not self._agent.acts():
            return
        if not (program := self._supervisor.programs.get(key)):
            self._supervisor.drop(key)
        elif number == signal.SIGKILL:
            program.exit_slowly(number)
        else:
            program.process.call_soon(program.on_terminate)

    def forget(self, key: str) -> None:
        if self._agent.acts():
            self._supervisor.programs.pop(key, None)

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        if self._agent.acts():
            for volume in destroyed:
                self._supervisor.env.oracle.on_volume_destroyed(self._supervisor.hostname, volume.id)
            self._supervisor.volumes -= {volume.id for volume in destroyed}
            self._supervisor.volumes |= {volume.id for volume in created}

    def sandbox_path(self, run: Run) -> str:
        return f"/{run.container_id}"

    def remove_sandbox(self, run: Run) -> None: ...

    def join_networks(self, run: Run, container: pb.ContainerInfo, resources: Iterable[pb.Resource]) -> None: ...

    def network_infos(self, run: Run) -> Sequence[pb.NetworkInfo]:
        return ()

    def stderr_tail(self, run: Run) -> str:
        return ""

    def statistics(self, run: Run) -> ResourceStatistics:
        return ResourceStatistics()

    def launch_inside(self, key: str, run: Run, command: ProcessSpec) -> None:
        raise NotImplementedError("No simulated task has a check by a command, or a session")

    def probe(self, endpoint: Endpoint, on_result: Callable[[int | str], object]) -> VirtualTimer:
        program = self._supervisor.programs.get(endpoint.container_id)
        is_healthy = program and program.process.alive and program.is_healthy
        return self._agent.call_later(REPORT_SECONDS, on_result, 0 if is_healthy else "Connection refused")

    def log_sizes(self, run: Run) -> tuple[int, int] | None: ...

    def prepare(self, run: Run, command: ProcessSpec) -> None: ...

    def open_sandbox(self, run: Run, user: str | None) -> None: ...

    def name_task(self, run: Run, task_id: str) -> None: ...

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None: ...

    def close_sandbox(self, run: Run) -> None: ...

    def allot(self, run: Run, allotment: Allotment) -> None: ...
