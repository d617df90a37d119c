"""Answers that stream a process's output, as `ProcessIO` records."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeAlias

import structlog

from offerd.model.errors import InvalidError, OfferdError
from offerd.net.http import RECORDIO, Request, Response, Takeover, chunk
from offerd.net.server import calls
from offerd.runtime.sandboxes.logs import LogReader
from offerd.wire import recordio
from offerd.wire.codec import Encoding
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import ProcessIO

log = structlog.get_logger()

MAX_UNSENT_BYTES = 1 << 20  # Past this, the source waits for the client.
DRAIN_POLL_SECONDS = 0.01
LOG_POLL_SECONDS = 0.1
HEARTBEAT_SECONDS = 30
_GAP = b"offerd: A log was rotated away or replaced here, so unread output may be missing.\n"
_HEARTBEAT = ProcessIO(
    type=ProcessIO.CONTROL,
    control=ProcessIO.Control(
        type=ProcessIO.Control.HEARTBEAT,
        heartbeat=ProcessIO.Control.Heartbeat(interval=pb.DurationInfo(nanoseconds=HEARTBEAT_SECONDS * 10**9)),
    ),
)

Stream: TypeAlias = ProcessIO.Data.Type.ValueType
Deliver: TypeAlias = Callable[[Stream, bytes], Awaitable[None]]
Source: TypeAlias = Callable[[Deliver], Awaitable[None]]

_streams: set[asyncio.Task[None]] = set()


def of_records(request: Request) -> Request:
    """The request with its `Message-*` headers as the plain ones, since those describe a RecordIO body's records."""
    prefix = b"message-"
    records = copy.copy(request)
    records.headers = {name.removeprefix(prefix): it for name, it in request.headers.items() if name.startswith(prefix)}
    return records


class OutputResponse:
    """A streamed response. The constructor checks what the client accepts, so call it before starting a process."""

    def __init__(self, request: Request) -> None:
        is_framed = request.headers.get(b"accept") == RECORDIO.encode()  # Before 1.2, clients name the records' type.
        self._encoding = calls.accepted_encoding(of_records(request) if is_framed else request)
        self._headers = {"Content-Type": self._encoding.value}
        if is_framed:
            self._headers = {"Content-Type": RECORDIO, "Message-Content-Type": self._encoding.value}

    def of(self, source: Source, on_end: Callable[[], object] = lambda: None) -> Takeover:
        """Stream what `source` delivers. It is cancelled when the client goes."""

        def begin(transport: asyncio.Transport) -> Callable[[], object]:
            transport.write(Response(headers=self._headers).head("Transfer-Encoding: chunked", "Connection: close"))
            _streams.add(stream := asyncio.create_task(_copy(source, self._encoding, transport)))
            stream.add_done_callback(_streams.discard)
            stream.add_done_callback(lambda _: on_end())
            return stream.cancel

        return Takeover(begin)


async def _copy(source: Source, encoding: Encoding, transport: asyncio.Transport) -> None:
    async def send(record: ProcessIO) -> None:
        if not transport.is_closing():
            transport.write(chunk(recordio.encode(encoding.encode(record))))
        await asyncio.sleep(0)
        while transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    async def send_heartbeats() -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await send(_HEARTBEAT)

    async def deliver(stream: Stream, data: bytes) -> None:
        await send(ProcessIO(type=ProcessIO.DATA, data=ProcessIO.Data(type=stream, data=data)))

    heartbeats = asyncio.create_task(send_heartbeats())
    try:
        await source(deliver)
        if not transport.is_closing():
            transport.write(chunk(b""))
    except (OfferdError, OSError) as error:  # Without the last chunk, the client knows that it has not got all.
        log.warning("cannot stream a container's output", reason=str(error))
    finally:
        heartbeats.cancel()
        transport.close()


async def copy_logs(sandbox: Sequence[str], may_grow: Callable[[], bool], deliver: Deliver) -> None:
    """Deliver a sandbox's logs. The HTTP status has been sent, so an error becomes a last record of neither stream."""
    try:
        await _copy_logs(sandbox, may_grow, deliver)
    except OfferdError as error:
        await deliver(ProcessIO.Data.UNKNOWN, str(error).encode(errors="replace"))
        raise


async def _copy_logs(sandbox: Sequence[str], may_grow: Callable[[], bool], deliver: Deliver) -> None:
    with contextlib.ExitStack() as files:
        readers = {
            stream: files.enter_context(contextlib.closing(LogReader(sandbox, name)))
            for stream, name in ((ProcessIO.Data.STDOUT, "stdout"), (ProcessIO.Data.STDERR, "stderr"))
        }
        while True:
            is_last = not may_grow()
            for stream, reader in readers.items():
                # What a running task has put in the place of its log is moved aside by its next output.
                with contextlib.suppress(*() if is_last else [InvalidError]):
                    for piece in reader.pieces():
                        if reader.has_gap:
                            reader.has_gap = False
                            await deliver(ProcessIO.Data.STDERR, _GAP)
                        await deliver(stream, piece)
            if is_last:
                return
            await asyncio.sleep(LOG_POLL_SECONDS)
