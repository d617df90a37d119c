"""The real runtime and its supervisor, with the test in the place of the agent's core."""

import asyncio
import os
import signal
import uuid
from pathlib import Path

import pytest

from harness.cluster import is_running
from harness.waiting import becomes, eventually
from offerd.agent.allotments import Allotment
from offerd.agent.host import ProcessSpec, Run
from offerd.daemons.agent.runtime_flags import RuntimeFlags
from offerd.daemons.agent.runtime_setup import build_host
from offerd.daemons.flags.loader import load_flags
from offerd.runtime.supervisor.stopping import end_all_tasks
from offerd.wire.proto import mesos_pb2 as pb

PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def shell(script, environment=None, container=None, survives=60, stdio=None, **fields):
    environment = environment or {}
    variables = [{"name": name, "value": value} for name, value in environment.items()]
    info = pb.CommandInfo(value=script, environment={"variables": variables}, **fields)
    program, argv = ("/bin/sh", ["sh", "-c", script]) if info.shell else (info.value, info.arguments[:] or [info.value])
    container = container and pb.ContainerInfo(**{"type": "MESOS", **container})
    return ProcessSpec(program, argv, {"PATH": PATH, **environment}, survives, info, container, stdio)


class Machine:
    def __init__(self, work_dir, resources="", **flags):
        work_dir.mkdir(exist_ok=True)
        arguments = [f"--{name}={value}" for name, value in {"work_dir": work_dir, **flags}.items()]
        self.flags, self.resources = load_flags(RuntimeFlags, arguments, {}), resources
        self.work_dir, self.loop, self.runs, self.chores = work_dir, asyncio.new_event_loop(), {}, []

    def connect(self):
        """As a new agent."""
        self.host = build_host(self.flags, self.resources, "*")
        self.reports = {report.key: report for report in self.loop.run_until_complete(self.host.connect())}
        self.chores = [self.loop.create_task(self._follow()), self.loop.create_task(self.host.run_housekeeping())]
        self.layout = self.host.supervisor.layout
        for run, user, allotment in self.runs.values():
            self.host.open_sandbox(run, user)
            if run.container_id not in self.reports or self.reports[run.container_id].running:
                self.host.allot(run, allotment)

    async def _follow(self):
        while True:
            await self.host.listen(lambda report: self.reports.update({report.key: report}))
            self.reports |= {
                report.key: report for report in await self.host.connect() if report.pid or not report.running
            }

    def kill_supervisor_and_reaper(self):
        """At once, so that neither replaces the other. They are the only members of their process group."""
        os.killpg(group := os.getpgid(pid := self.host.supervisor.pid), signal.SIGKILL)
        becomes(lambda: is_running(pid) or is_running(group), False)

    def disconnect(self, wait=False):
        for chore in self.chores:
            chore.cancel()
        self.loop.run_until_complete(self.host.supervisor.close(wait_for_exit=wait))
        self.until(lambda: all(chore.done() for chore in self.chores))

    def close(self):
        self.disconnect()
        end_all_tasks(self.work_dir)
        becomes(lambda: is_running(self.host.supervisor.pid), False)
        self.until(lambda: not asyncio.all_tasks(self.loop))
        self.loop.close()

    def require(self, *controllers):
        if not self.layout.roots or not set(controllers) <= self.layout.roots.keys():
            pytest.skip(f"needs cgroups that it may write {' '.join(controllers)}")

    def until(self, condition):
        return eventually(lambda: self.loop.run_until_complete(asyncio.sleep(0.001)) or condition())

    def open(self, user=None, parent="", attached=None, **allotted):
        key = uuid.uuid4().hex
        run = Run("S", "F", parent or key, key, parent)
        self.runs[key] = run, user, Allotment(**allotted)
        self.host.open_sandbox(run, user)
        if attached:
            self.host.change_volumes(attached.values(), ())
            self.host.attach_volumes(run, attached)
        self.allot(key, **allotted)
        return key

    def allot(self, key, **allotted):
        self.host.allot(self.runs[key][0], Allotment(**allotted))

    def launch(self, command, **options):
        key = self.open(**options)
        command = shell(command) if isinstance(command, str) else command
        command.environment["MESOS_SANDBOX"] = str(self.sandbox(key))
        self.host.launch(self.runs[key][0], command)
        self.until(lambda: key in self.reports)
        return key

    def inside(self, key, command):
        self.host.launch_inside(inner := uuid.uuid4().hex, self.runs[key][0], command)
        self.until(lambda: inner in self.reports)
        return inner

    def ended(self, key):
        self.until(lambda: not self.reports[key].running)
        return self.reports[key]

    def run(self, command, **options):
        """The output of a command that must succeed."""
        report = self.ended(key := self.launch(command, **options))
        assert (report.status, report.error) == (0, ""), report.error or self.read(key, "stderr")
        return self.read(key)

    def refusal(self, command, **options):
        """Why a command did not start."""
        report = self.ended(self.launch(command, **options))
        assert (report.pid, report.status) == (0, None)
        return report.error

    def kill(self, key):
        self.host.signal(key, signal.SIGKILL)
        return self.ended(key)

    def sandbox(self, key):
        return Path(self.host.sandbox_path(self.runs[key][0]))

    def read(self, key, name="stdout"):
        return (self.sandbox(key) / name).read_text()

    def line(self, key):
        return self.until(lambda: self.read(key).endswith("\n") and self.read(key).strip())

    def statistics(self, key):
        return self.host.statistics(self.runs[key][0])

    def cgroups(self):
        """All that exist below the root."""
        roots = map(Path, [*self.layout.directories, *self.layout.others])
        return [path for root in roots if root.exists() for path in root.iterdir() if path.is_dir()]
