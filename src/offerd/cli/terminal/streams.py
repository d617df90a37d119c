"""Writing other processes' output to this one's stdout and stderr."""

import asyncio
import os
import select
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from offerd.model.errors import OfferdError

if TYPE_CHECKING:
    from offerd.wire.proto.agent_pb2 import ProcessIO

STDIN, STDOUT, STDERR = 0, 1, 2


async def write_all(descriptor: int, data: bytes | bytearray) -> None:
    """Write without blocking the event loop.

    The descriptor is shared with the shell, so it must stay blocking. When it is writable, it has room for `PIPE_BUF`.
    """
    poller, left = select.poll(), memoryview(data)
    poller.register(descriptor, select.POLLOUT)
    while left:
        while not poller.poll(0):
            await asyncio.to_thread(poller.poll, 100)
        left = left[os.write(descriptor, left[: select.PIPE_BUF]) :]


async def show(output: "AsyncIterator[ProcessIO.Data]") -> None:
    async for piece in output:
        await show_piece(piece.data, is_stderr=piece.type == piece.STDERR)


async def show_piece(data: bytes, *, is_stderr: bool) -> None:
    try:
        await write_all(STDERR if is_stderr else STDOUT, data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OfferdError(f"Cannot write the output: {error.strerror}.") from None
