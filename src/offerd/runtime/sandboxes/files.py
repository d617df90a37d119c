"""Reading the files of sandboxes, and nothing else.

A file is named by its real path, or by Mesos's virtual one: /frameworks/FRAMEWORK/executors/EXECUTOR/runs/latest/FILE.
Links are followed as far as they stay inside the sandbox or a volume that is attached to it.
In a name that is not UTF-8, a stray byte is listed as an escape such as \\xe9, and the file can be read by that name.
"""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO

from offerd.agent.host import Run
from offerd.model.errors import ForbiddenError, InvalidError, NotFoundError, OfferdError
from offerd.model.phrases import IS_DIRECTORY, LEAVES_SANDBOX
from offerd.runtime.sandboxes.directories import Sandboxes
from offerd.runtime.supervisor.protocol import AnchoredPath
from offerd.runtime.supervisor.system.linux import opened, reopen

MAX_READ_BYTES = 1 << 20
MAX_LISTED_FILES = 100_000
MAX_PATH_LENGTH = 4096
_SANDBOX_DEPTH = 6  # frameworks/FRAMEWORK/executors/EXECUTOR/runs/CONTAINER
_LAYOUT = ["frameworks", "executors", "runs"]
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")
_ERRORS = {errno.ENOENT: NotFoundError, errno.ENOTDIR: NotFoundError, errno.EACCES: ForbiddenError}


@contextlib.contextmanager
def _file_errors(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _ERRORS.get(error.errno or 0, InvalidError)(f"Cannot read '{name}': {error.strerror}") from error


def open_regular(path: AnchoredPath) -> BinaryIO:
    with _file_errors("/".join(path)), opened(path) as descriptor:
        mode = os.fstat(descriptor).st_mode
        if not stat.S_ISREG(mode):  # Opening a pipe would block the agent.
            raise InvalidError(IS_DIRECTORY if stat.S_ISDIR(mode) else "Cannot read a special file.")
        return os.fdopen(reopen(descriptor), "rb", buffering=0)


def log_sizes_in(sandbox: str) -> tuple[int, int] | None:
    """The sizes of stdout and stderr in an executor's sandbox, or None if only reading them can tell."""
    try:
        out, err = os.lstat(f"{sandbox}/stdout"), os.lstat(f"{sandbox}/stderr")
    except OSError:
        return None
    return (out.st_size, err.st_size) if stat.S_ISREG(out.st_mode) and stat.S_ISREG(err.st_mode) else None


class SandboxFiles:
    def __init__(self, sandboxes: Sandboxes, agent_id: Callable[[], str]) -> None:
        self._sandboxes, self._agent_id = sandboxes, agent_id

    def open(self, path: str) -> BinaryIO:
        return open_regular(self._locate(path))

    def anchored_path(self, path: str) -> list[str]:
        """Resolve the path of a file or a directory that exists."""
        located = self._locate(path)
        with _file_errors(path), opened(located):
            return list(located)

    def sandbox_of(self, path: str) -> str:
        return self._split(path)[0]

    def log_sizes(self, path: str) -> tuple[int, ...] | None:
        with contextlib.suppress(OfferdError):
            sandbox, rest = self._split(path)
            return None if rest else log_sizes_in(sandbox)
        return None

    def is_live(self, sandbox: AnchoredPath) -> bool:
        """Whether this is the sandbox of an executor or a task that has not ended."""
        return sandbox[-1].rpartition("/")[2] in self._sandboxes.live

    def read(self, path: str, offset: int, length: int | None) -> tuple[int, bytes]:
        """Returns the size of the file, and at most `MAX_READ_BYTES` of it."""
        with self.open(path) as file, _file_errors(path):
            size = os.fstat(file.fileno()).st_size
            wanted = min(MAX_READ_BYTES if length is None else length, MAX_READ_BYTES, size - offset)
            return size, os.pread(file.fileno(), wanted, offset) if wanted > 0 else b""

    def list(self, path: str) -> list[tuple[str, os.stat_result]]:
        """The entries of a directory by name. A link is described as itself, unless it leads to a volume."""
        root, *names = self._locate(path)
        with _file_errors(path), opened([root, *names]) as descriptor, contextlib.ExitStack() as cleanup:
            if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
                return []
            cleanup.callback(os.close, directory := reopen(descriptor))
            found = _entries(cleanup.enter_context(os.scandir(directory)))
            for place, volume in self._volumes(root).items():
                if Path(place).parent == Path(*names) and Path(place).name in found:
                    found[Path(place).name] = volume.stat()
        return [(f"{path.rstrip('/')}/{name}", status) for name, status in sorted(found.items())]

    def _volumes(self, sandbox: str) -> dict[str, Path]:
        """The volumes of a sandbox and of those nested in it, by their paths in the sandbox.

        A listing runs in a thread while the event loop opens and closes sandboxes, so this reads copies.
        """
        return {
            "/".join([*it.anchored_path[1:], place]): volume
            for it in self._sandboxes.live.copy().values()
            if it.links and it.anchored_path[0] == sandbox
            for place, volume in it.links.copy().items()
        }

    def _locate(self, path: str) -> AnchoredPath:
        """Resolve links, and return a sandbox or a volume with the names that lead from there to the file."""
        sandbox, rest = self._split(path)
        if "\\x" in path and not os.path.lexists(Path(sandbox, *rest)):
            rest = [_unescaped(name) for name in rest]
        # Following links takes several times as long as a read, and few paths have one.
        steps = islice(accumulate([sandbox, *rest], "{}/{}".format), 1, None)
        if ".." not in rest and not any(map(os.path.islink, steps)):
            return [sandbox, *rest]
        with _file_errors(path):
            target = Path(os.path.realpath(Path(sandbox, *rest)))
        for root in (sandbox, *map(str, self._volumes(sandbox).values())):
            if target.is_relative_to(real_root := os.path.realpath(root)):
                return [real_root, *target.relative_to(real_root).parts]
        raise InvalidError(f"'{path}' {LEAVES_SANDBOX}")

    def _split(self, path: str) -> tuple[str, Sequence[str]]:
        if "\0" in path or len(path) > MAX_PATH_LENGTH:
            raise InvalidError(f"A path has no NUL, and at most {MAX_PATH_LENGTH} characters.")
        below_root = path.removeprefix(f"{self._sandboxes.root}/")
        names = [name for name in below_root.split("/") if name not in ("", ".")]
        agent_id, *names = names if below_root != path and names else [self._agent_id(), *names]
        inside, rest = names[:_SANDBOX_DEPTH], names[_SANDBOX_DEPTH:]
        if len(inside) < _SANDBOX_DEPTH or inside[::2] != _LAYOUT or ".." in (agent_id, *inside):
            raise NotFoundError(f"'{path}' is not in a sandbox.")
        run = Run(agent_id, *inside[1::2])
        if run.container_id == "latest":
            with _file_errors(path):
                run = run._replace(container_id=self._sandboxes.latest(run))
        return self._sandboxes.path(run), rest


def _entries(listing: Iterator[os.DirEntry[str]]) -> dict[str, os.stat_result]:
    found: dict[str, os.stat_result] = {}
    for entry in listing:
        if len(found) == MAX_LISTED_FILES:
            raise InvalidError(f"A directory of over {MAX_LISTED_FILES} files cannot be listed.")
        with contextlib.suppress(FileNotFoundError):
            found[os.fsencode(entry.name).decode(errors="backslashreplace")] = entry.stat(follow_symlinks=False)
    return found


def _unescaped(name: str) -> str:
    return os.fsdecode(_ESCAPED_BYTE.sub(lambda it: bytes([int(it[1], 16)]), os.fsencode(name)))
