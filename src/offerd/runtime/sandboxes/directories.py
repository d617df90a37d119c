"""Sandboxes, laid out as in Mesos: WORK_DIR/slaves/AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER."""

# Paths are plain strings here: `Path` objects cost more than the system calls, on every launch.
# ruff: noqa: PTH101, PTH102, PTH105, PTH108, PTH115, PTH123, PTH211

import contextlib
import os
import pwd
import stat
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from offerd.agent.host import HostError, Run
from offerd.runtime.filesystem.acl import allow_users
from offerd.runtime.filesystem.paths import file_name, file_names, host_errors
from offerd.runtime.supervisor.protocol import User
from offerd.runtime.supervisor.system.linux import opened

MODE, _PARENT_MODE = 0o750, 0o755
_DEPTH_BELOW_ROOT = 6  # AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs
_OWNER_FILE = "principal"  # It lies beside a framework's `executors`.


@dataclass(slots=True)
class Sandbox:
    anchored_path: list[str]  # A nested sandbox lies in a directory that a task owns.
    account: User | None  # None for the agent's own user.
    links: dict[str, Path] = field(default_factory=dict)  # The volume behind each path in the sandbox.
    nested_users: frozenset[int] = frozenset()  # The other users whose sandboxes are nested in this one.

    @property
    def path(self) -> str:
        return "/".join(self.anchored_path)

    def open_directory(self, names: Sequence[str], *, create: bool = False) -> AbstractContextManager[int]:
        return opened([*self.anchored_path, *names], create=create, owner=self.owner if create else None)

    @property
    def owner(self) -> tuple[int, int]:
        return self.account[:2] if self.account else (os.geteuid(), os.getegid())


class Sandboxes:
    def __init__(self, work_dir: Path) -> None:
        self.root = work_dir / "slaves"
        self._standalone_root = work_dir / "containers"
        self.live: dict[str, Sandbox] = {}  # By container ID.

    def path(self, run: Run) -> str:
        return "/".join(self.anchored_path(run))

    def anchored_path(self, run: Run) -> list[str]:
        agent, framework, executor, container, parent, name = run
        if agent:
            top = f"{self.root}/{agent}/frameworks/{framework}/executors/{executor}/runs/{parent or container}"
        else:
            top = f"{self._standalone_root}/{executor}"
        return [top, "containers", name or container] if parent else [top]

    def latest(self, run: Run) -> str:
        """The container ID of the newest run of the same executor."""
        return os.readlink(self.path(run._replace(container_id="latest"))).rpartition("/")[2]

    def open(self, run: Run, user: str | None) -> None:
        for name in run[:4] if run.agent_id else [run.executor_id]:
            file_name(name)
        # The sandbox counts as live first, so that the collector leaves it alone whatever fails below.
        sandbox = self.live[run.container_id] = Sandbox(self.anchored_path(run), None)
        sandbox.account = _account_for(user)
        with host_errors("create the sandbox"), contextlib.suppress(FileExistsError):
            if run.parent:
                _nest(sandbox, self.live.get(run.parent, sandbox), is_task=not run.name)
                return
            self._check_is_sandbox(run)
            _make_run(sandbox.path) if run.agent_id else make_directories(sandbox.path, MODE)

    def record_owner(self, run: Run, principal: str) -> None:
        """Sandboxes outlast the agent's record of their framework. Without this file, no user could read them later."""
        path = f"{self.root}/{run.agent_id}/frameworks/{run.framework_id}/{_OWNER_FILE}"
        with contextlib.suppress(OSError), open(path, "xb") as file:  # Usually an earlier task has made it.
            file.write(principal.encode())

    def name_task(self, run: Run, task_id: str) -> None:
        parent = self.live[run.parent]
        with host_errors("link to the task's sandbox"), parent.open_directory(["tasks"], create=True) as tasks:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file_name(task_id), dir_fd=tasks)
            os.symlink(f"../containers/{run.container_id}", task_id, dir_fd=tasks)

    def attach(self, run: Run, volumes: Mapping[str, Path]) -> None:
        """Link exactly these volumes into the sandbox, each at its container path."""
        sandbox = self.live[run.container_id]
        for container_path in [it for it, target in sandbox.links.items() if volumes.get(it) != target]:
            _unlink(sandbox, container_path)
        for container_path, target in volumes.items():
            if container_path not in sandbox.links:
                with host_errors(f"attach a volume at '{container_path}'"):
                    # As in Mesos, a volume becomes its task's user's, unless it is shared and another task has it.
                    users = (it for it in self.live.values() if target in it.links.values())
                    needs_chown = target.stat().st_uid != sandbox.owner[0] and not any(users)
                    if _link(sandbox, container_path, target) and needs_chown and os.geteuid() == 0:
                        os.chown(target, *sandbox.owner)

    def close(self, run: Run) -> None:
        self.attach(run, {})
        del self.live[run.container_id]

    def move_out(self, run: Run, target: Path) -> None:
        self._check_is_sandbox(run)
        top, *names = self.path(run).rsplit("/", 1) if not run.parent else self.anchored_path(run)
        with contextlib.suppress(FileNotFoundError), opened([top, *names[:-1]]) as directory:
            os.rename(file_name(names[-1]), target, src_dir_fd=directory)

    def _check_is_sandbox(self, run: Run) -> None:
        """A client names a standalone container, and the name may be that of a directory that is not the agent's."""
        if run.agent_id or run.parent or not any((path := Path(self.path(run))).glob("*")):
            return
        if stat.S_IMODE(path.stat().st_mode) != MODE and not os.path.lexists(path / "stdout"):
            raise HostError(f"{path} is not a sandbox of this agent; give the container another ID")


def remove_empty_parents(sandbox: Path) -> None:
    """Tidy up after a removed sandbox. This runs on the event loop, as does `open`, so the two never cross."""
    with contextlib.suppress(OSError):
        latest = sandbox.with_name("latest")
        if (sandbox.parent / latest.readlink()).parent == sandbox.parent and not latest.exists():
            latest.unlink()
    with contextlib.suppress(OSError):
        for parent in sandbox.parents[:_DEPTH_BELOW_ROOT]:
            with contextlib.suppress(FileNotFoundError):
                parent.rmdir()
            if parent == sandbox.parents[2]:
                parent.with_name(_OWNER_FILE).unlink(missing_ok=True)


def recorded_owner(sandbox: Path) -> str | None:
    """The principal of the framework that an executor's sandbox was made for."""
    with contextlib.suppress(OSError):
        return sandbox.parents[2].with_name(_OWNER_FILE).read_bytes().decode(errors="replace")
    return None


def make_directories(path: str, mode: int) -> None:
    """`os.makedirs` would let a strict umask close the way to a task's own sandbox or volume."""
    try:
        os.mkdir(path, mode)
    except FileNotFoundError:
        make_directories(path.rpartition("/")[0], _PARENT_MODE)
        os.mkdir(path, mode)
    os.chmod(path, mode)


def _make_run(sandbox: str) -> None:
    runs, _, name = sandbox.rpartition("/")
    with contextlib.suppress(FileExistsError):  # Most executors run once, so their directories are new too.
        make_directories(runs.rpartition("/")[0], _PARENT_MODE)
        make_directories(runs, _PARENT_MODE)
    make_directories(sandbox, MODE)
    _replace_link(f"{runs}/latest", name)  # A link this short needs no block of the disk.


def _nest(sandbox: Sandbox, parent: Sandbox, *, is_task: bool) -> None:
    top = sandbox.anchored_path[0]
    if is_task:  # A launch gives a sandbox to its user, but a default executor has no process to launch.
        os.chown(top, *parent.owner)
    if sandbox.owner[0] not in (0, parent.owner[0], *parent.nested_users):
        nested_users = parent.nested_users | {sandbox.owner[0]}
        os.chmod(top, MODE if allow_users(top, nested_users) else MODE | stat.S_IXOTH)
        parent.nested_users = nested_users
    with sandbox.open_directory([], create=True):
        pass


def _replace_link(link: str, target: str) -> None:
    try:
        os.symlink(target, link)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft := f"{link}.new")
        os.symlink(target, draft)
        os.replace(draft, link)


def container_path_names(container_path: str) -> list[str]:
    names = file_names(container_path)
    if container_path.startswith("/") or not names or names[0] in ("stdout", "stderr"):
        raise HostError(f"a volume's container_path must be a free path inside the sandbox, not '{container_path}'")
    return names


def _link(sandbox: Sandbox, container_path: str, target: Path) -> bool:
    """Returns False if an earlier agent has made the link."""
    is_new = True
    *parents, name = container_path_names(container_path)
    with sandbox.open_directory(parents, create=True) as directory:
        try:
            os.symlink(target, name, dir_fd=directory)
        except FileExistsError:
            if os.readlink(name, dir_fd=directory) != str(target):
                raise
            is_new = False
    sandbox.links[container_path] = target
    return is_new


def _unlink(sandbox: Sandbox, container_path: str) -> None:
    *parents, name = container_path_names(container_path)
    target = sandbox.links.pop(container_path)
    with contextlib.suppress(OSError), sandbox.open_directory(parents) as directory:
        if os.readlink(name, dir_fd=directory) == str(target):
            os.unlink(name, dir_fd=directory)


def _account_for(user: str | None) -> User | None:
    """The account to switch to, or None where the agent's own will do."""
    if user is None:
        return None
    try:
        entry = pwd.getpwnam(user)
    except (KeyError, ValueError):
        raise HostError(
            f"the user '{user}' does not exist on this agent; create that account, or run the task as another"
        ) from None
    if entry.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise HostError(
            f"the agent is not root, so it cannot run tasks as '{user}'; start it as root, or with --no-switch_user"
        )
    return entry.pw_uid, entry.pw_gid, os.getgrouplist(user, entry.pw_gid)
