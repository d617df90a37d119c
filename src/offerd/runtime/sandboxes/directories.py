"""Sandboxes, laid out as in Mesos: WORK_DIR/slaves/AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER."""

# Paths are plain strings here: `Path` objects cost more than the system calls, on every launch.
# ruff: noqa: PTH101, PTH102, PTH105, PTH108, PTH115, PTH211

import contextlib
import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from offerd.agent.host import HostError, Run
from offerd.runtime.filesystem.acl import admit
from offerd.runtime.filesystem.confined import descend, file_name, file_names, host_errors
from offerd.runtime.sandboxes.users import Account, account_for

MODE = 0o750
_DEPTH_BELOW_ROOT = 6  # AGENT/frameworks/FRAMEWORK/executors/EXECUTOR/runs


@dataclass(slots=True)
class Sandbox:
    way: list[str]  # One that is nested lies in a directory that a task owns.
    account: Account | None
    links: dict[str, Path] = field(default_factory=dict)  # The volume behind each path in the sandbox.
    guests: frozenset[int] = frozenset()  # The other users whose sandboxes are nested in it.

    @property
    def path(self) -> str:
        return "/".join(self.way)

    def descend(self, names: Sequence[str], *, create: bool = False) -> AbstractContextManager[int]:
        return descend(self.way[0], [*self.way[1:], *names], create_for=self.owner if create else None)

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
        # It counts as live first, so that the collector leaves it alone whatever fails below.
        sandbox = self.live[run.container_id] = Sandbox(self.anchored_path(run), None)
        sandbox.account = account_for(user)
        with host_errors("create the sandbox"), contextlib.suppress(FileExistsError):
            if run.parent:
                _nest(sandbox, self.live.get(run.parent, sandbox), is_task=not run.name)
                return
            self._refuse_foreign(run)
            make_directories(sandbox.path, MODE)
            if run.agent_id:
                _replace_link(self.path(run._replace(container_id="latest")), sandbox.path)

    def name_task(self, run: Run, task_id: str) -> None:
        parent = self.live[run.parent]
        with host_errors("link to the task's sandbox"), parent.descend(["tasks"], create=True) as tasks:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file_name(task_id), dir_fd=tasks)
            os.symlink(f"../containers/{run.container_id}", task_id, dir_fd=tasks)

    def attach(self, run: Run, volumes: Mapping[str, Path]) -> None:
        sandbox = self.live[run.container_id]
        for place in [place for place, target in sandbox.links.items() if volumes.get(place) != target]:
            _unlink(sandbox, place)
        for place, target in volumes.items():
            if place not in sandbox.links:
                with host_errors(f"attach a volume at '{place}'"):
                    # As in Mesos, a volume becomes its task's user's, unless it is shared and another task has it.
                    changes_hands = target.stat().st_uid != sandbox.owner[0] and not self._is_attached(target)
                    if _link(sandbox, place, target) and changes_hands and os.geteuid() == 0:
                        os.chown(target, *sandbox.owner)

    def close(self, run: Run) -> None:
        self.attach(run, {})
        del self.live[run.container_id]

    def move_out(self, run: Run, target: Path) -> None:
        self._refuse_foreign(run)
        top, *names = self.path(run).rsplit("/", 1) if not run.parent else self.anchored_path(run)
        with contextlib.suppress(FileNotFoundError), descend(top, names[:-1]) as directory:
            os.rename(file_name(names[-1]), target, src_dir_fd=directory)

    def _is_attached(self, volume: Path) -> bool:
        return any(volume in sandbox.links.values() for sandbox in self.live.values())

    def _refuse_foreign(self, run: Run) -> None:
        """A client names a standalone container, and the name may be that of a directory that is not the agent's."""
        if run.agent_id or run.parent or not any((path := Path(self.path(run))).glob("*")):
            return
        if stat.S_IMODE(path.stat().st_mode) != MODE and not os.path.lexists(path / "stdout"):
            raise HostError(f"{path} is not a sandbox of this agent; give the container another ID")


def remove_empty_parents(sandbox: Path) -> None:
    """Of one that is gone. This runs on the event loop, as does the making of sandboxes, so the two never cross."""
    with contextlib.suppress(OSError):
        latest = sandbox.with_name("latest")
        if latest.readlink().parent == sandbox.parent and not latest.exists():
            latest.unlink()
    with contextlib.suppress(OSError):
        for parent in sandbox.parents[:_DEPTH_BELOW_ROOT]:
            with contextlib.suppress(FileNotFoundError):
                parent.rmdir()


def make_directories(path: str, mode: int) -> None:
    """`os.makedirs` would let a strict umask close the way to a task's own sandbox or volume."""
    try:
        os.mkdir(path, mode)
    except FileNotFoundError:
        make_directories(path.rpartition("/")[0], 0o755)
        os.mkdir(path, mode)
    os.chmod(path, mode)


def _nest(sandbox: Sandbox, parent: Sandbox, *, is_task: bool) -> None:
    if is_task:  # Its executor has no process, whose launch would have done this.
        os.chown(sandbox.way[0], *parent.owner)
    if sandbox.owner[0] not in (0, parent.owner[0], *parent.guests):
        guests = parent.guests | {sandbox.owner[0]}
        os.chmod(sandbox.way[0], MODE if admit(sandbox.way[0], guests) else MODE | stat.S_IXOTH)
        parent.guests = guests
    with sandbox.descend([], create=True):
        pass


def _replace_link(link: str, target: str) -> None:
    try:
        os.symlink(target, link)
    except FileExistsError:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft := f"{link}.new")
        os.symlink(target, draft)
        os.replace(draft, link)


def names_of(place: str) -> list[str]:
    names = file_names(place)
    if place.startswith("/") or not names or names[0] in ("stdout", "stderr"):
        raise HostError(f"a volume's container_path must be a free path inside the sandbox, not '{place}'")
    return names


def _link(sandbox: Sandbox, place: str, target: Path) -> bool:
    """False if an earlier agent has made the link."""
    is_new = True
    *parents, name = names_of(place)
    with sandbox.descend(parents, create=True) as directory:
        try:
            os.symlink(target, name, dir_fd=directory)
        except FileExistsError:
            if os.readlink(name, dir_fd=directory) != str(target):
                raise
            is_new = False
    sandbox.links[place] = target
    return is_new


def _unlink(sandbox: Sandbox, place: str) -> None:
    *parents, name = names_of(place)
    target = sandbox.links.pop(place)
    with contextlib.suppress(OSError), sandbox.descend(parents) as directory:
        if os.readlink(name, dir_fd=directory) == str(target):
            os.unlink(name, dir_fd=directory)
