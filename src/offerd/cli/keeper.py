"""The parent of a local cluster's daemons: `python -m offerd.cli.keeper PLAN`.

It lives in a session of its own and waits for the end of its standard input, so it clears up however the command that
started it ends, SIGKILL included. It prints one line of JSON when the daemons serve, and one if any of them fails.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from offerd.runtime.supervisor import procfs

PR_SET_CHILD_SUBREAPER = 36
START_POLL_SECONDS = 0.005
WATCH_POLL_SECONDS = 0.5
STOP_SECONDS = 10.0
STRAGGLER_SECONDS = 2.0
REMOVERS = 8
REMOVALS_AT_ONCE = 10_000
_SETTINGS = ("MESOS_", "LIBPROCESS_SSL_", "SSL_ENABLED")  # They are meant for another cluster.


class DaemonError(Exception):
    pass


class Daemon:
    def __init__(self, kind: str, work_dir: Path, flags: list[str]) -> None:
        self.kind = kind
        self.address = work_dir / "address"
        self.log = work_dir.with_suffix(".log")
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "offerd", kind, f"--work_dir={work_dir}", *flags],
                env={name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def is_serving(self) -> bool:
        return self.address.exists() and self.address.stat().st_size > 0

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = f"it was killed by signal {-status}" if status < 0 else last_line or f"it exited with {status}"
            raise DaemonError(f"The local {self.kind} stopped: {cause.removeprefix(f'offerd {self.kind}: ')}")


def main(master_flags: list[str], agent_flags: list[list[str]]) -> None:
    # Whatever outlives its parent, such as the supervisor of a crashed agent, comes to this process.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os.dup2(os.open(os.devnull, os.O_RDONLY), 0))  # As if input had ended.
    daemons: list[Daemon] = []
    with tempfile.TemporaryDirectory(prefix="offerd-", ignore_cleanup_errors=True) as directory:
        try:
            daemons.append(Daemon("master", Path(directory, "master"), master_flags))
            _watch(daemons, daemons[0].is_serving, START_POLL_SECONDS)
            master = daemons[0].address.read_text().strip()
            for index, flags in enumerate(agent_flags, start=1):
                daemons.append(Daemon("agent", Path(directory, f"agent{index}"), [f"--master={master}", *flags]))
            _watch(daemons, lambda: all(daemon.is_serving() for daemon in daemons), START_POLL_SECONDS)
            _tell(master=master, directory=directory)
            _watch(daemons, lambda: False, WATCH_POLL_SECONDS)
        except DaemonError as error:
            _tell(error=str(error))
        except EOFError:
            pass
        finally:
            _stop(daemons)
            _remove_sandboxes(Path(directory))


def _watch(daemons: list[Daemon], done: Callable[[], bool], interval: float) -> None:
    while not done():
        if select.select([0], [], [], interval)[0]:
            raise EOFError
        for daemon in daemons:
            daemon.check()


def _tell(**news: str) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(1, json.dumps(news).encode() + b"\n")


def _stop(daemons: list[Daemon]) -> None:
    for daemon in daemons:
        # As in Mesos, SIGUSR1 makes an agent kill its tasks before it exits.
        daemon.process.send_signal(signal.SIGUSR1 if daemon.kind == "agent" else signal.SIGKILL)
    _wait(lambda: all(daemon.process.poll() is not None for daemon in daemons), STOP_SECONDS)
    _wait(_reap_all, STRAGGLER_SECONDS)
    _wait(_kill_all, STOP_SECONDS)


def _remove_sandboxes(directory: Path) -> None:
    """In parallel, since the user waits for it and it mostly waits for the disk. The caller removes what is left."""
    from concurrent.futures import ThreadPoolExecutor, wait

    executors = directory.glob("*/slaves/*/frameworks/*/executors/*")
    with ThreadPoolExecutor(REMOVERS) as pool:
        while batch := list(islice(executors, REMOVALS_AT_ONCE)):
            wait([pool.submit(_remove_all, batch[start::REMOVERS]) for start in range(REMOVERS)])


def _remove_all(paths: list[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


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
