"""Opening paths inside directories that belong to somebody else.

The agent may be root, and a task can swap any part of its sandbox for a link at any moment. So a path is
walked from a directory of ours, one descriptor after another, and no link is followed on the way.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

from offerd.agent.host import HostError

NAME_MAX = 255


def file_name(text: str) -> str:
    """Somebody's ID as one component of a path."""
    if text in ("", ".", "..") or "/" in text or "\0" in text or len(os.fsencode(text)) > NAME_MAX:
        raise HostError(f"{text[:NAME_MAX]!r} cannot be the name of a directory")
    return text


def file_names(path: str) -> list[str]:
    """The components of somebody's path, none of which leads upwards."""
    return [file_name(name) for name in path.split("/") if name not in ("", ".")]


@contextlib.contextmanager
def host_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {action}: {error}") from error


@contextlib.contextmanager
def descend(root: str, names: Sequence[str], *, create_for: tuple[int, int] | None = None) -> Iterator[int]:
    """An `O_PATH` descriptor of `root/names...`. Given a user and a group, missing directories are made for them."""
    descriptor = os.open(root, os.O_PATH | os.O_NOFOLLOW)
    try:
        for name in names:
            made = create_for is not None and _make_directory(descriptor, name)
            parent, descriptor = descriptor, os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(parent)
            if made and create_for:
                _hand_over(descriptor, create_for)
        yield descriptor
    finally:
        os.close(descriptor)


def reopen(descriptor: int, flags: int = 0) -> int:
    """Open for reading the very file that an `O_PATH` descriptor stands for."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | flags)


def _make_directory(parent: int, name: str) -> bool:
    try:
        os.mkdir(name, 0o755, dir_fd=parent)
    except FileExistsError:
        return False
    return True


def _hand_over(directory: int, owner: tuple[int, int]) -> None:
    opened = reopen(directory, os.O_DIRECTORY)
    try:
        os.chown(opened, *owner)
        os.fchmod(opened, 0o755)  # Whatever the agent's umask.
    finally:
        os.close(opened)
