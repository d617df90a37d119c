"""Listing what goes into an upload, and refusing one that is too large before any of it is read."""

import heapq
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from offerd import archive
from offerd.client.uploads.ignoring import IgnoreRules
from offerd.model.errors import InvalidError
from offerd.model.uploads import MAX_BYTES, MAX_FILES, format_bytes

LARGEST_SHOWN = 5
MOST_LISTED = 4 * MAX_FILES  # The search for the largest files ends here.

_REMEDY = "List what tasks do not need in .gitignore or .offerdignore, and bring large data with --fetch or a volume."


class Member(NamedTuple):
    depth: int
    name: str
    source: Path | bytes | None = None  # What to read, or a file's content, or None for a folder.
    size: int = 0

    def pieces(self) -> Iterable[bytes]:
        name = os.fsencode(self.name)
        if isinstance(self.source, Path):
            return archive.read_member(self.depth, name, bytes(self.source))
        mode = stat.S_IFDIR | 0o755 if self.source is None else stat.S_IFREG | 0o644
        return [archive.member(self.depth, name, mode, self.source or b"")]


def members_of(folder: Path, depth: int) -> Iterator[Member]:
    """What is in a folder and is not ignored, in order. Sockets, pipes and devices are left out. Raises `OSError`."""

    def walk(parent: Path, rules: IgnoreRules, depth: int) -> Iterator[Member]:
        if depth > archive.MAX_DEPTH:
            raise InvalidError(f"Cannot upload {folder}: it is over {archive.MAX_DEPTH} folders deep.")
        rules = rules.entering(parent)
        for path in sorted(parent.iterdir(), key=lambda it: os.fsencode(it.name)):
            status = path.lstat()
            is_folder = stat.S_ISDIR(status.st_mode)
            is_plain = is_folder or stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
            if is_plain and not rules.ignores(path, is_folder):
                yield Member(depth, path.name, path, 0 if is_folder else status.st_size)
                if is_folder:
                    yield from walk(path, rules, depth + 1)

    return walk(folder, IgnoreRules.above(folder), depth)


def pack(members: Iterable[Member], folder: Path) -> Iterator[bytes]:
    """The archive of a folder that has these members. Errors name them as from `folder`."""
    listed = list(islice(members, MOST_LISTED))
    _check_size(listed, folder)
    yield archive.START
    for it in (Member(0, ""), *listed):
        yield from it.pieces()
    yield archive.END


def _check_size(members: list[Member], folder: Path) -> None:
    def name_of(member: Member) -> str:
        return os.path.relpath(member.source, folder) if isinstance(member.source, Path) else member.name

    at_least = "at least " * (len(members) == MOST_LISTED)
    if (size := sum(it.size for it in members)) > MAX_BYTES:
        largest = heapq.nlargest(LARGEST_SHOWN, members, lambda it: it.size)
        named = ", ".join(f"{name_of(it)} ({format_bytes(it.size)})" for it in largest if it.size)
        raise InvalidError(
            f"The upload from {folder} has {at_least}{format_bytes(size)}, over the limit of "
            f"{format_bytes(MAX_BYTES)}. The largest files are {named}. {_REMEDY}"
        )
    if len(members) > MAX_FILES:
        fullest = Counter(name_of(it).partition("/")[0] for it in members).most_common(LARGEST_SHOWN)
        where = ", ".join(f"{name} ({count:,})" for name, count in fullest if count > 1) or "the folder itself"
        raise InvalidError(
            f"The upload from {folder} has {at_least}{len(members):,} files, over the limit of {MAX_FILES:,}. "
            f"Most are in {where}. {_REMEDY}"
        )
