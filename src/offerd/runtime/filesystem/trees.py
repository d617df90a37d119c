"""Walking and removing directory trees that somebody else controls. Nothing else in offerd removes a tree.

A task can put links and mounts into its sandbox, and rename its directories during a walk. So a walk goes from one
descriptor to the next, follows no link, and stays on one mount. A bind mount has the device number of its source, so
mounts are told apart by their IDs.
"""

# `Path` has no `dir_fd`.
# ruff: noqa: PTH101

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from offerd.runtime.supervisor.system.linux import closing, opened, unmount
from offerd.wire.steps import Job

KeepFile: TypeAlias = Callable[[int, str], bool]  # Given a directory and a file's name, says whether to keep it.

OPEN_LEVELS = 16  # Deeper directories are closed on the way down, and found again through "..".
REMOVAL_PASSES = 3  # One is enough unless the tree changes meanwhile.
_DIRECTORY_PATH = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY
_CHANGED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


@dataclass(slots=True)
class _Level:
    name: str
    descriptor: int  # -1 while the directory is closed.
    status: os.stat_result
    has_added_rights: bool
    subdirectories: list[str] = field(default_factory=list)


class Walk:
    """Visits all that is in a directory, depth first. A subclass says what to do there."""

    rights = stat.S_IRUSR | stat.S_IXUSR  # A directory's owner is lent these during the visit, if it lacks them.

    def __init__(self) -> None:
        self.error: OSError | None = None  # The first error. A walk goes on past errors.
        self.mount = -1

    def on_file(self, directory: int, name: str) -> None:
        """Called for each entry that is not a directory."""

    def on_directory(self, status: os.stat_result) -> None:
        """Called before a directory's contents are visited."""

    def after_directory(self, parent: int, name: str) -> None:
        """Called after a directory's contents have been visited, except for the top directory."""

    def on_mount(self, mount: int) -> bool:
        """Returns whether the mount is gone, so that what it covered can be visited."""
        return False

    def steps(self, top: int, name: str = ".") -> Job:
        """Visit the directory `top`, or its entry `name`."""
        self.mount = mount_id(top)
        levels: list[_Level] = []
        try:
            yield from self._enter(levels, top, name)
            while levels:
                if levels[-1].subdirectories:
                    yield from self._enter(levels, levels[-1].descriptor, levels[-1].subdirectories.pop())
                else:
                    self._leave(levels)
                yield None
        finally:
            for level in levels:
                self._close(level)

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        if error.errno not in _CHANGED:
            self.error = self.error or error

    def _enter(self, levels: list[_Level], parent: int, name: str) -> Job:
        with self.noting_errors():
            if (level := self._open(parent, name)) is None:
                return
            levels.append(level)
            if len(levels) > OPEN_LEVELS + 1:
                os.close(parent)
                levels[-2].descriptor = -1
            self.on_directory(level.status)
            with os.scandir(level.descriptor) as entries:
                for entry in entries:
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            level.subdirectories.append(entry.name)
                        else:
                            self.on_file(level.descriptor, entry.name)
                    except OSError as error:
                        self._note(error)
                    yield None

    def _open(self, parent: int, name: str) -> _Level | None:
        while True:
            # Looking up "." would need the right to enter the directory.
            with closing(os.dup(parent) if name == "." else os.open(name, _DIRECTORY_PATH, dir_fd=parent)) as handle:
                if mount_id(handle) == self.mount:
                    status = os.fstat(handle)
                    lacks_rights = status.st_mode & self.rights != self.rights and 0 < status.st_uid == os.geteuid()
                    if lacks_rights:
                        os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(status.st_mode) | self.rights)
                    return _Level(name, os.open(".", os.O_RDONLY, dir_fd=handle), status, lacks_rights)
                if not self.on_mount(handle):
                    return None

    def _leave(self, levels: list[_Level]) -> None:
        level = levels.pop()
        with self.noting_errors():
            if levels and levels[-1].descriptor < 0:
                levels[-1].descriptor = _parent_of(level.descriptor, levels[-1].status)
            if levels:
                self.after_directory(levels[-1].descriptor, level.name)
        self._close(level)
        while levels and levels[-1].descriptor < 0:  # The way back was renamed.
            levels.pop()

    def _close(self, level: _Level) -> None:
        if level.descriptor < 0:
            return
        with closing(level.descriptor), contextlib.suppress(OSError):
            if level.has_added_rights and os.fstat(level.descriptor).st_mode == level.status.st_mode | self.rights:
                os.fchmod(level.descriptor, stat.S_IMODE(level.status.st_mode))


class _Removal(Walk):
    rights = stat.S_IRWXU

    def __init__(self, keep: KeepFile | None) -> None:
        super().__init__()
        self._keep = keep

    def on_file(self, directory: int, name: str) -> None:
        while not (self._keep and self._keep(directory, name)):
            try:
                return os.unlink(name, dir_fd=directory)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)) as handle:
                    if mount_id(handle) == self.mount:
                        raise
                    self.on_mount(handle)
        return None

    def after_directory(self, parent: int, name: str) -> None:
        os.rmdir(name, dir_fd=parent)

    def on_mount(self, mount: int) -> bool:
        unmount(mount)
        return True

    def remove(self, parent: int, name: str) -> Job:
        for passes_left in reversed(range(REMOVAL_PASSES)):
            self.error = None
            yield from self.steps(parent, name)
            if self._keep:
                return None
            try:
                try:
                    return os.rmdir(name, dir_fd=parent)
                except NotADirectoryError:
                    return self.on_file(parent, name)
            except FileNotFoundError:
                return None
            except OSError as error:
                if not passes_left:
                    raise self.error or error from None
        return None


def removal_steps(path: str | Path, within: str | Path | None = None, keep: KeepFile | None = None) -> Job:
    """Remove `path`, if it exists. What is mounted on it or in it is unmounted, and keeps its files.

    The path from `within`, by default its parent, must have no link or mount on it. Raises `OSError` if some is left.
    With `keep`, the files that it chooses stay, as do their directories and whatever cannot be removed.
    """
    top = Path(within or Path(path).parent)
    *parents, name = Path(path).relative_to(top).parts
    with (
        contextlib.suppress(FileNotFoundError),
        opened([f"{top}/."]) as first,
        opened([f"{top}/.", *parents]) as parent,
    ):
        if mount_id(parent) != mount_id(first):
            raise OSError(errno.EXDEV, f"something is mounted between {top} and {name}")
        if name == "..":
            raise OSError(errno.EINVAL, f"{path} does not end in the name of a file")
        yield from _Removal(keep).remove(parent, name)


def emptying_steps(directory: Path) -> Job:
    """Remove all that is in the directory, as `removal_steps` does. The directory stays, and may be a mount point."""
    with contextlib.suppress(FileNotFoundError), opened([f"{directory}/."]) as top:
        yield from (removal := _Removal(None)).steps(top)
        if removal.error:
            raise removal.error


def remove_tree(path: str | Path, within: str | Path | None = None) -> None:
    """Run `removal_steps` to the end."""
    for _ in removal_steps(path, within):
        pass


def mount_id(descriptor: int) -> int:
    with closing(os.open(f"/proc/self/fdinfo/{descriptor}", os.O_RDONLY)) as info:
        return int(os.read(info, 256).partition(b"mnt_id:")[2].split()[0])


def _parent_of(directory: int, expected: os.stat_result) -> int:
    parent = os.open("..", os.O_RDONLY | os.O_DIRECTORY, dir_fd=directory)
    if not os.path.samestat(os.fstat(parent), expected):
        os.close(parent)
        raise FileNotFoundError(errno.ENOENT, "a directory was moved")
    return parent
