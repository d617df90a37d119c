"""Reads uploads from the master, over the link on which the agent is known to it. A failover only delays that."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from itertools import count

from google.protobuf.message import Message

from offerd.model.errors import NotFoundError
from offerd.wire import codec
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.internal_pb2 import ReadUploadMessage, UploadPieceMessage

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 2.0, 15.0  # For an answer, before the question is repeated.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.02, 1.0  # After a refusal.


class UploadReader:
    def __init__(self) -> None:
        self._questions: asyncio.Queue[ReadUploadMessage] = asyncio.Queue()
        self._open: dict[int, asyncio.Future[UploadPieceMessage]] = {}
        self._numbers = count(time.time_ns())  # An answer to the agent that ran here before must match no question.

    async def keep_asking(self, tell_master: Callable[[Message], object]) -> None:
        while True:
            tell_master(await self._questions.get())

    def on_piece(self, sender: str, body: bytes) -> None:
        piece = codec.parse(UploadPieceMessage, body)
        if (answer := self._open.get(piece.number)) and not answer.done():
            answer.set_result(piece)

    async def read(self, digest: str, framework_id: Callable[[], str]) -> AsyncGenerator[bytes]:
        """`framework_id` names a framework that wants the upload at that moment. Raises `NotFoundError`."""
        offset, size = 0, 1
        while offset < size:
            piece = await self._piece_at(digest, offset, framework_id)
            offset, size = offset + len(piece.data), piece.size if piece.data else 0
            yield piece.data

    async def _piece_at(self, digest: str, offset: int, framework_id: Callable[[], str]) -> UploadPieceMessage:
        refusal, since, pause = "", 0.0, FIRST_PAUSE_SECONDS
        while (piece := await self._ask(digest, offset, framework_id)).error:
            if piece.error != refusal:
                refusal, since = piece.error, time.monotonic()
            if time.monotonic() - since >= piece.patience_seconds:
                raise NotFoundError(refusal)
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
        return piece

    async def _ask(self, digest: str, offset: int, framework_id: Callable[[], str]) -> UploadPieceMessage:
        number, wait = next(self._numbers), FIRST_WAIT_SECONDS
        answer = self._open[number] = asyncio.Future[UploadPieceMessage]()
        try:
            while not answer.done():
                asker = pb.FrameworkID(value=framework_id())
                self._questions.put_nowait(
                    ReadUploadMessage(number=number, framework_id=asker, digest=digest, offset=offset)
                )
                await asyncio.wait([answer], timeout=wait)
                wait = min(1.5 * wait, LONGEST_WAIT_SECONDS)
        finally:
            del self._open[number]
        return answer.result()
