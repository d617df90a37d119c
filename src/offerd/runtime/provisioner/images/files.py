"""Reading the files of a container from outside. Its links must not lead to the host's files."""

import contextlib
import os
import stat
from pathlib import PurePath

from offerd.runtime.supervisor.system import linux


def resolved(root: str, path: str) -> PurePath:
    """Resolve the links in a path, as a container with this root would."""
    with linux.changed_root(root):
        return PurePath(os.path.realpath(path))


def read(root: str, path: str, most_bytes: int, *, is_program: bool = False) -> bytes | None:
    """Returns None unless the path is that of a regular file, which as a program must be executable."""
    with contextlib.suppress(OSError, ValueError), linux.opened([root, *resolved(root, path).parts[1:]]) as found:
        mode = os.fstat(found).st_mode
        if stat.S_ISREG(mode) and (mode & 0o111 or not is_program):
            with linux.closing(linux.reopen(found)) as descriptor:
                return os.read(descriptor, most_bytes)
    return None
