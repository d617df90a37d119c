"""A tree of files as a stream of bytes: the form of an upload, and of what `offerd cp` gets from an agent.

After `START` come the members, each folder before what is in it, and then `END`. A member is a `_HEAD`, a name and a
content, which for a link is its target. A name is one component, and its depth says which folder it is in. So, unlike
in tar, no member can name a place outside the tree. There are no times or owners, so equal trees have equal bytes.
"""

# `Path` has no `dir_fd`.

import contextlib
import os
import stat
import struct
from collections.abc import Generator, Iterator
from typing import NamedTuple, TypeAlias

from offerd.model.errors import InvalidError
from offerd.store.replacing import refuse_special_file

_HEAD = struct.Struct("!HHBQ")  # Depth, mode, and the lengths of the name and of the content.
START, END = b"offerd archive 1\n", bytes(_HEAD.size)
MAX_DEPTH = 200
PIECE_BYTES = 256 << 10
LEFT_OUT = 0  # In place of a mode, for what could not be read. The content says why.

_MAX_LINK_BYTES = 4096
_PERMISSIONS = 0o777
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_Reader: TypeAlias = Generator[None, bytes, bytes]  # Is sent more bytes each time that it yields.


def member(depth: int, name: bytes, mode: int, content: bytes = b"") -> bytes:
    return _HEAD.pack(depth, mode, len(name), len(content)) + name + content


def read_member(depth: int, name: bytes, path: bytes, dir_fd: int | None = None) -> Iterator[bytes]:
    """The member for a file, a link or a folder, without what is in the folder. No link at `path` is followed."""
    mode = os.stat(path, dir_fd=dir_fd, follow_symlinks=False).st_mode
    if stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
        yield member(depth, name, mode, os.readlink(path, dir_fd=dir_fd) if stat.S_ISLNK(mode) else b"")
        return
    with contextlib.ExitStack() as cleanup:
        if stat.S_ISREG(mode):  # A task can swap the name meanwhile, and opening a pipe must not block.
            cleanup.callback(os.close, file := os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=dir_fd))
            mode = os.fstat(file).st_mode
        if not stat.S_ISREG(mode):
            raise OSError(0, "It is a special file")
        left = os.fstat(file).st_size
        yield _HEAD.pack(depth, mode, len(name), left) + name
        while left:  # The size is announced, so a file that shrinks meanwhile is filled up, as tar does.
            wanted = min(left, PIECE_BYTES)
            yield (piece := os.read(file, wanted) or bytes(wanted))
            left -= len(piece)


def read_tree(dir_fd: int, name: bytes) -> Iterator[bytes]:
    """The archive of a file or a folder that may be changing. What cannot be read is a member that is `LEFT_OUT`."""
    yield START
    yield from _read_tree(dir_fd, name, 0)
    yield END


def _read_tree(dir_fd: int, name: bytes, depth: int) -> Iterator[bytes]:
    with contextlib.ExitStack() as cleanup:
        pieces, inside = read_member(depth, name, name, dir_fd), None
        try:
            head = next(pieces)
            if stat.S_ISDIR(_HEAD.unpack_from(head)[1]):
                if depth == MAX_DEPTH:
                    raise OSError(0, f"It is over {MAX_DEPTH} folders deep")
                cleanup.callback(os.close, folder := os.open(name, _FOLDER, dir_fd=dir_fd))
                inside = cleanup.enter_context(os.scandir(folder))
        except OSError as error:
            yield member(depth, name, LEFT_OUT, str(error.strerror).encode())
            return
        yield head
        yield from pieces
        for entry in inside or ():
            yield from _read_tree(folder, os.fsencode(entry.name), depth + 1)


class _Folder(NamedTuple):
    name: bytes
    descriptor: int
    mode: int | None  # Set once the folder is full, unless it was there before.


class Unpacker:
    """Writes an archive as `name` in a folder. It follows no link, so it writes nowhere else. Close it afterwards.

    Raises `InvalidError` or `OSError`. With `overwrites`, files are replaced, and folders that exist are added to.
    """

    def __init__(
        self, dir_fd: int, name: bytes, *, owner: tuple[int, int] | None = None, overwrites: bool = False
    ) -> None:
        self.left_out: list[tuple[str, str]] = []  # Each path that the sender could not read, and why.
        self._name, self._owner, self._overwrites = name, owner, overwrites
        self._folders = [_Folder(b"", dir_fd, None)]
        self._pending, self._is_whole = memoryview(b""), False
        self._reader = self._read()
        next(self._reader)

    def feed(self, data: bytes) -> None:
        with contextlib.suppress(StopIteration):
            self._reader.send(data)

    def finish(self) -> None:
        if not self._is_whole:
            raise InvalidError("the archive is cut short")

    def close(self) -> None:
        self._reader.close()
        while self._folders[1:]:
            os.close(self._folders.pop().descriptor)

    def _read(self) -> Generator[None, bytes, None]:
        if (yield from self._take(len(START))) != START:
            raise InvalidError("this is not an archive that this version of offerd can read")
        lowest = 0  # Only the first member is the top.
        while (head := (yield from self._take(_HEAD.size))) != END:
            depth, mode, name_length, size = _HEAD.unpack(head)
            name = yield from self._take(name_length)
            is_name = not depth or (name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name)
            if not (is_name and lowest <= depth < len(self._folders) <= MAX_DEPTH + 2):
                raise InvalidError(f"the archive has no place for {os.fsdecode(name)!r}")
            self._leave_folders(depth)
            name, lowest = name if depth else self._name, 1
            try:
                yield from self._write(name, mode, size)
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._path_of(name)) from None
        self._leave_folders(0)
        self._is_whole = bool(lowest)

    def _write(self, name: bytes, mode: int, size: int) -> Generator[None, bytes, None]:
        parent = self._folders[-1].descriptor
        if stat.S_ISREG(mode):
            self._clear(name)
            with os.fdopen(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent), "wb") as file:
                while size:
                    size -= file.write((yield from self._take_some(size)))
                self._hand_over(file.fileno(), mode)
            return
        content = (yield from self._take(size)) if size <= _MAX_LINK_BYTES else b"\0"
        if b"\0" in content or not (stat.S_ISDIR(mode) or stat.S_ISLNK(mode) or mode == LEFT_OUT):
            raise InvalidError(f"{self._path_of(name)!r} in the archive is neither a file, a folder nor a link")
        if mode == LEFT_OUT:
            self.left_out.append((self._path_of(name), content.decode(errors="replace")))
        elif stat.S_ISLNK(mode):
            self._clear(name)
            os.symlink(content, name, dir_fd=parent)
        else:
            new_mode = None
            with contextlib.suppress(*[FileExistsError] * self._overwrites):
                os.mkdir(name, 0o700, dir_fd=parent)
                new_mode = mode
            self._folders.append(_Folder(name, os.open(name, _FOLDER, dir_fd=parent), new_mode))

    def _clear(self, name: bytes) -> None:
        if self._overwrites:
            refuse_special_file(name, self._folders[-1].descriptor)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self._folders[-1].descriptor)

    def _leave_folders(self, depth: int) -> None:
        while len(self._folders) > depth + 1:
            if (mode := self._folders[-1].mode) is not None:
                self._hand_over(self._folders[-1].descriptor, mode)
            os.close(self._folders.pop().descriptor)

    def _hand_over(self, descriptor: int, mode: int) -> None:
        os.fchmod(descriptor, mode & _PERMISSIONS)
        if self._owner:
            os.fchown(descriptor, *self._owner)

    def _path_of(self, name: bytes) -> str:
        return os.fsdecode(b"/".join([*(it.name for it in self._folders[1:]), name]))

    def _take(self, size: int) -> _Reader:
        taken = b""
        while len(taken) < size:
            taken += yield from self._take_some(size - len(taken))
        return taken

    def _take_some(self, most: int) -> Generator[None, bytes, memoryview]:
        while not self._pending:
            self._pending = memoryview((yield))
        taken, self._pending = self._pending[:most], self._pending[most:]
        return taken


def unpacking_steps(
    archive: str | os.PathLike[str], dir_fd: int, name: str, owner: tuple[int, int] | None
) -> Generator[None]:
    """Unpack a file, with a pause after each piece."""
    with open(archive, "rb") as file, contextlib.closing(Unpacker(dir_fd, name.encode(), owner=owner)) as unpacker:  # noqa: PTH123
        while piece := file.read(PIECE_BYTES):
            unpacker.feed(piece)
            yield
        unpacker.finish()
