"""The pipes between a JVM and its child. `Frame.java` is the other end.

A frame is a row of parts, of which the first is its name. The frame and each part begin with their size, in four bytes.
Numbers and booleans are text. A list from the JVM is a count, and then that many parts.
"""

import asyncio
import io
import os
from collections.abc import AsyncIterator
from typing import Self, TypeVar

from google.protobuf.message import Message

M = TypeVar("M", bound=Message)

PROTOCOL = "1"  # Raise it when a frame changes, since users copy the built classes to other machines.
INPUT_FD, OUTPUT_FD = 3, 4
_SIZE_BYTES = 4


class Frame:
    """Each method takes the next part, or the next list."""

    def __init__(self, body: bytes) -> None:
        self._parts = io.BytesIO(body)
        self.name = self.text()

    def data(self) -> bytes:
        return self._parts.read(int.from_bytes(self._parts.read(_SIZE_BYTES)))

    def text(self) -> str:
        return self.data().decode()

    def flag(self) -> bool:
        return self.text() == "true"

    def message(self, kind: type[M]) -> M:
        return kind.FromString(self.data())

    def texts(self) -> list[str]:
        return [self.text() for _ in range(int(self.text()))]

    def messages(self, kind: type[M]) -> list[M]:
        return [self.message(kind) for _ in range(int(self.text()))]


class Channel:
    """Use it inside `async with`. Iterating gives the JVM's frames, until it closes the channel or ends."""

    async def __aenter__(self) -> Self:
        loop = asyncio.get_running_loop()
        self._reader, self._writer = asyncio.StreamReader(), _Writer()
        # uvloop closes the descriptors. A second close could hit a file that a thread has just opened.
        incoming, outgoing = os.fdopen(INPUT_FD, "rb", closefd=False), os.fdopen(OUTPUT_FD, "wb", closefd=False)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(self._reader), incoming)
        self._pipe, _ = await loop.connect_write_pipe(lambda: self._writer, outgoing)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pipe.close()
        await self._writer.closed.wait()

    def __aiter__(self) -> AsyncIterator[Frame]:
        return self

    async def __anext__(self) -> Frame:
        try:
            return Frame(await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(_SIZE_BYTES))))
        except asyncio.IncompleteReadError:
            raise StopAsyncIteration from None

    def send(self, name: str, *parts: bytes | str | int | Message) -> None:
        """Never waits, so a JVM that is paused does not keep the child from hearing heartbeats."""
        if not self._pipe.is_closing():
            self._pipe.write(_sized(b"".join(_sized(_encode(part)) for part in (name, *parts))))


class _Writer(asyncio.Protocol):
    def __init__(self) -> None:
        self.closed = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


def _encode(part: bytes | str | int | Message) -> bytes:
    if isinstance(part, Message):
        return part.SerializePartialToString()
    return part if isinstance(part, bytes) else str(part).encode(errors="replace")


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(_SIZE_BYTES) + data
