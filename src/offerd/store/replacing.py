"""A check for code that replaces a file at a path that a user has named."""

import contextlib
import os
import stat


def refuse_special_file(path: bytes | os.PathLike[str], dir_fd: int | None = None) -> None:
    """Raises `OSError`. Otherwise root, who names /dev/null, would put a plain file in place of that device."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_IFMT(os.lstat(path, dir_fd=dir_fd).st_mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFDIR):
            raise OSError(0, "It is a device, a pipe or a socket, and would be replaced. Name a plain file")
