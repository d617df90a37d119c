"""The processes of one machine, and the `Host` through which its agent reaches them."""

import signal
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import count

from offerd.agent.allotments import Allotment
from offerd.agent.ports import Command, ProcessReport, Run, Volume
from offerd.agent.probing import Endpoint
from offerd.simulator.clock import Alarm, Process
from offerd.simulator.faults.stage import Stage
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

REPORT_SECONDS = 0.002


@dataclass(eq=False)
class Program:
    """A supervised process. What it does is up to whoever is given it at its launch."""

    supervisor: "Supervisor"
    run: Run
    process: Process
    pid: int
    outlives_agent: bool
    on_terminate: Callable[[], object] = field(default=lambda: None)
    status: int | None = None

    def report(self) -> ProcessReport:
        return ProcessReport(self.run.container_id, self.pid, self.status is None, self.status)

    def exit(self, status: int) -> None:
        if self.process.alive:
            self.status = status
            self.process.die()
            self.supervisor.tell(self)


class Supervisor:
    def __init__(self, stage: Stage, hostname: str, begin: Callable[[Program, str], object]) -> None:
        """`begin` is given each new program and the text of its command."""
        self.stage, self.hostname, self._begin = stage, hostname, begin
        self.programs: dict[str, Program] = {}
        self.volumes: set[str] = set()
        self.tell: Callable[[Program], object] = lambda program: None
        self._reports: list[Alarm] = []
        self._pids = count(100)

    def connect(self, agent: Process, on_report: Callable[[ProcessReport], object]) -> list[ProcessReport]:
        def tell(program: Program) -> None:
            self._reports.append(agent.call_later(REPORT_SECONDS, on_report, program.report()))

        self.tell = tell
        agent.on_death.append(self._on_agent_death)
        return [program.report() for program in self.programs.values()]

    def launch(self, run: Run, command: Command) -> None:
        program = Program(self, run, self.stage.process(self.hostname), next(self._pids), command.survives > 0)
        self.programs[run.container_id] = program
        self.tell(program)
        self._begin(program, command.argv[-1])

    def die(self) -> None:
        """Its programs end with it, and nobody learns how."""
        for report in self._reports:
            report.cancel()
        for program in self.programs.values():
            program.process.die()
        self.programs = {}

    def _on_agent_death(self) -> None:
        for program in self.programs.values():
            if not program.outlives_agent:
                program.exit(signal.SIGKILL)


class VirtualHost:
    """Sandboxes and limits are left out, since no decision of the cores rests on them."""

    def __init__(self, supervisor: Supervisor, agent: Process) -> None:
        self._supervisor, self._agent = supervisor, agent

    def launch(self, run: Run, command: Command) -> None:
        if self._agent.acts():
            self._supervisor.launch(run, command)

    def signal(self, key: str, number: int) -> None:
        if self._agent.acts() and (program := self._supervisor.programs.get(key)):
            if number == signal.SIGKILL:
                program.exit(number)
            else:
                program.process.call_soon(program.on_terminate)

    def forget(self, key: str) -> None:
        if self._agent.acts():
            self._supervisor.programs.pop(key, None)

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        if self._agent.acts():
            self._supervisor.volumes -= {volume.id for volume in destroyed}
            self._supervisor.volumes |= {volume.id for volume in created}

    def sandbox_path(self, run: Run) -> str:
        return f"/{run.container_id}"

    def remove_sandbox(self, run: Run) -> None:
        pass

    def stderr_tail(self, run: Run) -> str:
        return ""

    def statistics(self, run: Run) -> ResourceStatistics:
        return ResourceStatistics()

    def launch_inside(self, key: str, run: Run, command: Command) -> None:
        raise NotImplementedError("No simulated task has a command check or a session")

    def probe(self, endpoint: Endpoint, on_result: Callable[[int | None], object]) -> Alarm:
        raise NotImplementedError("No simulated task has a check")

    def open_sandbox(self, run: Run, user: str | None) -> None: ...

    def name_task(self, run: Run, task_id: str) -> None: ...

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None: ...

    def close_sandbox(self, run: Run) -> None: ...

    def allot(self, run: Run, allotment: Allotment) -> None: ...
