"""The parent of a local cluster's daemons: `python -m offerd.local.launcher PLAN`.

The launcher runs in a session of its own until its standard input ends or has an empty line. So it cleans up however
the program that started it ends, even by SIGKILL. Other lines of input are orders, in JSON. It prints a report, as a
line of JSON, when the daemons serve, when it has carried out an order, and when a daemon stops by itself.
"""

import contextlib
import json
import os
import select
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.supervisor.stopping import end_all_tasks
from offerd.runtime.supervisor.system import linux, procfs

START_POLL_SECONDS = 0.005
WATCH_POLL_SECONDS = 0.5
STOP_SECONDS = 10.0
STRAGGLER_SECONDS = 2.0
_FOREIGN_VARIABLES = ("MESOS_", "LIBPROCESS_", "SSL_ENABLED")  # Settings meant for another cluster.


class DaemonError(Exception):
    pass


class DaemonProcess:
    """`name` is `master`, or `agent` and a number."""

    def __init__(self, directory: Path, name: str, flags: list[str]) -> None:
        self.kind, self._flags = name.rstrip(string.digits), flags
        self.work_dir, self._log = directory / name, directory / f"{name}.log"
        self.address = ""
        self.start()

    def start(self) -> None:
        """Start the daemon. A restart keeps the port, where its peers look for it."""
        flags = [f"--work_dir={self.work_dir}", *self._flags]
        if self.address:
            flags = [it for it in flags if not it.startswith("--port=")] + [f"--port={self.address.split(':')[1]}"]
        (self.work_dir / "address").unlink(missing_ok=True)
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "offerd", self.kind, *flags],
                env={name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN_VARIABLES)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.is_watched = True

    def is_serving(self) -> bool:
        self.check()
        with contextlib.suppress(FileNotFoundError):
            self.address = (self.work_dir / "address").read_text()
            return True
        return False

    def check(self) -> None:
        """Raise, only once, if the daemon has stopped by itself."""
        if self.is_watched and (status := self.process.poll()) is not None:
            self.is_watched = False
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = f"it was killed by signal {-status}" if status < 0 else last_line or f"it exited with {status}"
            raise DaemonError(f"The local {self.kind} stopped: {cause.removeprefix(f'offerd {self.kind}: ')}")

    def kill(self) -> None:
        self.is_watched = False
        self.process.kill()
        self.process.wait()


class Launcher:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._daemons: dict[str, DaemonProcess] = {}

    def start_all(self, master_flags: list[str], agent_flags: list[list[str]]) -> dict[str, str]:
        _await_serving([self._add("master", master_flags)])
        _await_serving([self._add(f"agent{number}", flags) for number, flags in enumerate(agent_flags, start=1)])
        return {name: daemon.address for name, daemon in self._daemons.items()} | {"directory": str(self._directory)}

    def serve(self) -> None:
        with open(0, "rb", buffering=0, closefd=False) as orders:
            while True:
                has_order = select.select([0], [], [], WATCH_POLL_SECONDS)[0]
                self._report_stopped()
                if not has_order:
                    continue
                if not (line := orders.readline().strip()):
                    return
                try:
                    _report(address=self._carry_out(*json.loads(line)).address)
                except DaemonError as error:
                    _report(error=str(error))

    def stop(self) -> None:
        daemons = self._daemons.values()
        gone = [daemon for daemon in daemons if daemon.process.poll() is not None]
        for daemon in daemons:
            # As in Mesos, SIGUSR1 makes an agent kill its tasks before it exits.
            daemon.process.send_signal(signal.SIGUSR1 if daemon.kind == "agent" else signal.SIGKILL)
            daemon.process.send_signal(signal.SIGCONT)
        for daemon in gone:
            end_all_tasks(daemon.work_dir)
        _wait(lambda: all(daemon.process.poll() is not None for daemon in daemons), STOP_SECONDS)
        _wait(_reap_all, STRAGGLER_SECONDS)
        _wait(_kill_all, STOP_SECONDS)

    def _add(self, name: str, flags: list[str]) -> DaemonProcess:
        master = [] if name == "master" else [f"--master={self._daemons['master'].address}"]
        self._daemons[name] = DaemonProcess(self._directory, name, [*master, *flags])
        return self._daemons[name]

    def _carry_out(self, order: str, name: str, argument: Any = None) -> DaemonProcess:
        daemon = self._add(name, argument) if order == "add" else self._daemons[name]
        match order:
            case "add":
                _await_serving([daemon])
            case "restart":
                daemon.kill()
                daemon.start()
                _await_serving([daemon])
            case "kill":
                daemon.kill()
            case "kill_tasks":
                end_all_tasks(daemon.work_dir)
            case "signal":
                daemon.process.send_signal(argument)
        return daemon

    def _report_stopped(self) -> None:
        for name, daemon in self._daemons.items():
            try:
                daemon.check()
            except DaemonError as error:
                _report(stopped=name, error=str(error))


def main(master_flags: list[str], agent_flags: list[list[str]]) -> None:
    # Whatever outlives its parent, such as the supervisor of a crashed agent, comes to this process.
    linux.become_subreaper()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.dup2(os.open(os.devnull, os.O_RDONLY), 0))  # As if input had ended.
    directory = Path(tempfile.mkdtemp(prefix="offerd-"))
    launcher = Launcher(directory)
    try:
        _report(**launcher.start_all(master_flags, agent_flags))
        launcher.serve()
    except DaemonError as error:
        _report(error=str(error))
    except EOFError:
        pass
    finally:
        launcher.stop()
        try:
            remove_tree(directory)
        except OSError as error:
            print(f"offerd: Cannot remove all of {directory}: {error}. Remove it by hand.", file=sys.stderr)


def _await_serving(daemons: list[DaemonProcess]) -> None:
    while daemons := [daemon for daemon in daemons if not daemon.is_serving()]:
        if select.select([0], [], [], START_POLL_SECONDS)[0]:
            raise EOFError


def _report(**fields: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps(fields).encode() + b"\n")


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(START_POLL_SECONDS)


def _reap_all() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return True
    return False


def _kill_all() -> bool:
    """Each round kills the children, which hands their children to this process."""
    if _reap_all():
        return True
    for pid in procfs.children(os.getpid(), ()):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return False


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
