"""The supervisor's children: starting them, signalling them, reaping them and clearing up after them.

Each child leads a session of its own. When it ends, its process group is killed. Processes that left the group
become the supervisor's children once their parent dies, since it is a subreaper, and are killed then.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Iterator

from offerd.runtime.supervisor import procfs
from offerd.runtime.supervisor.journal import Journal, Record

MARKER = "MESOS_SANDBOX"  # The variable by which a daemon is traced to its task.


class Child:
    __slots__ = ("birth", "error", "key", "pid", "running", "sandbox", "status", "survives", "terminating")

    def __init__(self, key: str, sandbox: str = "", survives: float = 0) -> None:
        self.key = key
        self.sandbox = sandbox
        self.survives = survives  # For how many seconds it may run without an agent.
        self.pid = 0
        self.birth = ""
        self.running = False
        self.terminating = False  # It was asked to stop, so its whole group may take the time that it was given.
        self.status: int | None = None
        self.error = ""

    def report(self) -> Record:
        return {"key": self.key, "pid": self.pid, "running": self.running, "status": self.status, "error": self.error}

    def record(self) -> Record:
        return self.report() | {"birth": self.birth}


class Family:
    def __init__(self, journal: Journal, on_change: Callable[[Child], None]) -> None:
        self.children = {record["key"]: _inherit(record) for record in journal.read()}
        self.running: dict[int, Child] = {}
        self._lingering: set[Child] = set()  # Reaped, while the rest of the group uses its grace period.
        self._journal = journal
        self._on_change = on_change
        self.save()

    def launch(
        self,
        key: str,
        program: str,
        argv: list[str],
        environment: dict[str, str],
        sandbox: str,
        user: Record | None,
        survives: float,
    ) -> None:
        if key in self.children:
            return
        child = self.children[key] = Child(key, environment.get(MARKER, ""), survives)
        try:
            child.pid = _spawn(program, argv, environment, sandbox, user or {})
        except OSError as error:
            child.error = f"{error.strerror}: '{error.filename or program}'"
        except (ValueError, subprocess.SubprocessError) as error:
            child.error = f"cannot run '{program}': {error}"
        else:
            child.running, child.birth = True, procfs.birth(child.pid)
            self.running[child.pid] = child
        self._announce(child)

    def signal(self, key: str, number: int) -> None:
        child = self.children.get(key)
        if child is None or not child.running:
            return
        child.terminating = number != signal.SIGKILL
        _signal_group(child.pid, number)
        if child in self._lingering:
            self.reap()

    def forget(self, key: str) -> None:
        if key in self.children and not self.children[key].running:
            del self.children[key]
            if self._journal.is_bloated(len(self.children)):
                self.save()

    def save(self) -> None:
        self._journal.rewrite(child.record() for child in self.children.values())

    def reap(self) -> None:
        for pid, status in _exits():
            if child := self.running.get(pid):
                child.status = status
                self._lingering.add(child)
        ended = [c for c in self._lingering if not (c.terminating and _signal_group(c.pid, 0))]
        for child in ended:
            _signal_group(child.pid, signal.SIGKILL)
            child.running = False
            self._lingering.remove(child)
            del self.running[child.pid]
            self._announce(child)

    def kill_strays(self) -> bool:
        """Kill the adopted processes whose task has ended. Their deaths bring us their children, and another round."""
        adopted = procfs.children(os.getpid(), known=self.running)
        sandboxes = {child.sandbox for child in self.running.values()} if adopted else set()
        killed = False
        for pid in adopted:
            with contextlib.suppress(OSError):
                if not self._may_be_wanted(pid, sandboxes):
                    os.kill(pid, signal.SIGKILL)
                    killed = True
        return killed

    def _may_be_wanted(self, pid: int, sandboxes: set[str]) -> bool:
        if os.getsid(pid) in self.running:
            return True
        sandbox = procfs.variable(pid, MARKER.encode())
        # A daemon that also dropped its environment could be any task's, so it stays while any task runs.
        return bool(sandboxes) if sandbox is None else sandbox in sandboxes

    def _announce(self, child: Child) -> None:
        self._journal.append(child.record())
        self._on_change(child)


def _inherit(record: Record) -> Child:
    """A child of an earlier supervisor. If it still runs nobody can learn how it ends, so it ends now."""
    child = Child(record["key"])
    child.pid, child.status, child.error = record["pid"], record["status"], record["error"]
    if record["running"]:
        child.error = "its supervisor died, or the machine restarted"
        if procfs.birth(child.pid) == record["birth"]:
            _signal_group(child.pid, signal.SIGKILL)
    return child


def _spawn(program: str, argv: list[str], environment: dict[str, str], sandbox: str, user: Record) -> int:
    with _new_log(f"{sandbox}/stdout") as stdout, _new_log(f"{sandbox}/stderr") as stderr:
        if user:
            # The sandbox changes hands last: until then its user cannot put a link in the place of a log.
            for target in (stdout, stderr, sandbox):
                os.chown(target, user["uid"], user["gid"])
        process = subprocess.Popen(
            argv,
            executable=program,
            env=environment,
            cwd=sandbox,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            user=user.get("uid"),
            group=user.get("gid"),
            extra_groups=user.get("groups"),
        )
    process.returncode = 0  # Or `subprocess` would reap it, and the status would be lost.
    return process.pid


@contextlib.contextmanager
def _new_log(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _exits() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended


def _signal_group(group: int, number: int) -> bool:
    """Whether the group had a member."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True
