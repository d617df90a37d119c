"""Answers that stream a process's output, as `ProcessIO` records."""

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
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
MAX_SHORT_LOG_BYTES = 60 << 10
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

    def of_logs(self, sandbox: Sequence[str], may_grow: Callable[[], bool]) -> Response | Takeover:
        """A stream uses up its connection. So short logs that are complete, as most of an array's are, come whole."""
        if may_grow() or (body := self._short_logs(sandbox)) is None:
            return self.of(partial(copy_logs, sandbox, may_grow))
        headers = dict(self._headers)
        return Response(200, body, headers.pop("Content-Type"), headers)

    def _short_logs(self, sandbox: Sequence[str]) -> bytes | None:
        body = b""
        with contextlib.suppress(OfferdError), contextlib.closing(_read_logs(sandbox, lambda: False)) as pieces:
            for piece in filter(None, pieces):
                body += recordio.encode(self._encoding.encode(_record(*piece)))
                if len(body) > MAX_SHORT_LOG_BYTES:
                    return None
            return body
        return None  # A stream reports the error.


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
        await send(_record(stream, data))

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
        with contextlib.closing(_read_logs(sandbox, may_grow)) as pieces:
            for piece in pieces:
                await (deliver(*piece) if piece else _until_next_poll())
    except OfferdError as error:
        await deliver(ProcessIO.Data.UNKNOWN, str(error).encode(errors="replace"))
        raise


async def _until_next_poll() -> None:
    """All followed logs are looked at in the same turn, since to wake up costs more than to look at one."""
    earliest = asyncio.get_running_loop().time() + LOG_POLL_SECONDS / 2
    await asyncio.sleep(1.5 * LOG_POLL_SECONDS - earliest % LOG_POLL_SECONDS)


def _read_logs(sandbox: Sequence[str], may_grow: Callable[[], bool]) -> Generator[tuple[Stream, bytes] | None]:
    """Yield None each time that all has been read, and more may come."""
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
                            yield ProcessIO.Data.STDERR, _GAP
                        yield stream, piece
            if is_last:
                return
            yield None


def _record(stream: Stream, data: bytes) -> ProcessIO:
    return ProcessIO(type=ProcessIO.DATA, data=ProcessIO.Data(type=stream, data=data))
