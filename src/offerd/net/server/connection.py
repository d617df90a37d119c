"""One inbound HTTP connection. Each request is answered in place, in order.

There is no task or future for a request that needs none: those cost several times what handling a call does.
"""

import asyncio
import bisect
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import structlog

from offerd.model.errors import OfferdError
from offerd.net.accounts import SLICE_SECONDS
from offerd.net.callers import Caller, Peer
from offerd.net.http import Answer, Handler, HttpError, Request, Response, Takeover, refusal
from offerd.net.limits import REGISTRATIONS, SMALL_BYTES, ServerLimits, is_report
from offerd.net.server.bodies import frame
from offerd.net.server.reader import RequestReader
from offerd.net.turn import reset

LINGER_SECONDS = 2  # After a refusal, so that a peer that is still sending gets to read it.
SERVE_SECONDS = 0.005  # After so long on one peer's pipelined requests, the others get a turn.
WATCH_SECONDS = 1.0  # Between looks at a peer that is behind with reading.
MAX_UNWRITTEN_BYTES = 1 << 20
MAX_IMMEDIATE_BYTES = 64 << 10  # A larger body is written by a task.
ENTRY_BYTES = 256  # About what a parsed request or header takes, apart from its text.

_NOT_OPEN_YET = asyncio.Transport()

log = structlog.get_logger()


class Connection(RequestReader, asyncio.Protocol):
    __slots__ = (
        "_awaits_answer", "_has_leftovers", "_has_served", "_is_deferred", "_is_lost", "_is_queued",
        "_on_lost", "_output", "_parsed_bytes", "_peer_is_done", "_sender", "_sending", "_sends_ahead",
        "_unparsed", "_was_refused", "_watch", "_writable", "has_tls", "opening",
    )  # fmt: skip

    def __init__(self, handler: Handler, limits: ServerLimits, ip: str, uid: int | None) -> None:
        super().__init__(handler, limits)
        self._peer = Peer(_NOT_OPEN_YET, ip, uid, limits.account_of(ip, uid))
        self.opening: asyncio.Task[None] | None = None  # The listener's task, until it has made the transport.
        self._unparsed = b""  # Input that came while the caller's slice was spent.
        self._parsed_bytes = 0  # The size of the read that brought the waiting requests.
        self._output = bytearray()
        self._sending: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # Set while the peer is behind.
        self._watch: asyncio.TimerHandle | None = None
        self._on_lost: Callable[[], object] | None = None  # Set once a `Takeover` has begun.
        self._sender = b""  # This connection's key in `ServerLimits.deferred_senders`, while it is there.
        self._sends_ahead = False  # The peer has been seen to send more before it had its answers.
        self._is_queued = False  # It waits in `ServerLimits.registrations`.
        self._is_deferred = self._has_leftovers = self._has_served = self._was_refused = False
        self._peer_is_done = self._awaits_answer = self._is_lost = self.has_tls = False

    @property
    def caller(self) -> Caller | None:
        return self._peer.caller

    def admit(self) -> bool:
        """Count this connection against its caller, and return whether there was room."""
        return self._limits.admit(self._peer.account, self)

    def forget(self) -> None:
        self._limits.forget(self._peer.account, self)

    def guard(self, check: Callable[[Handler, Request], Answer]) -> None:
        """Give each request to `check`, which may pass it on to the handler."""
        self._handler = partial(check, self._handler)

    def reset(self) -> None:
        """Drop the requests that are not yet served, and the output that is not yet delivered."""
        if not self.opening:
            self._stop_reading()
            reset(self._transport)

    # asyncio's callbacks.

    def connection_made(self, transport: Any) -> None:
        peer = self._peer
        self._transport = peer.transport = transport
        if self.opening and self.opening.cancelling():  # uvloop is about to close it, without `connection_lost`.
            return
        self.opening, peer.on_login = None, partial(self._limits.strangers.release, peer.account, self)
        self._start_reading()

    def data_received(self, data: bytes) -> None:
        """Serve what waits, with or without new data, as far as the caller's slice and the peer's reading allow."""
        if self._is_queued or (data.startswith(REGISTRATIONS) and self._is_between_requests()):
            self._queue_registration(data)
            return
        account, waiting, started = self._peer.account, self._waiting, time.monotonic()
        if data and self._output:
            self._sends_ahead = True
        if (is_spent := account.spent > SLICE_SECONDS) or self._unparsed:
            data = self._hold_back(data, is_spent)
        if data:
            self._parse(data)
        if waiting and not (is_spent or self._is_deferred) and (self._has_served or self._is_next()):
            self._answer_waiting(started + SERVE_SECONDS)
        account.spent += time.monotonic() - started
        if waiting or self._target or self._has_leftovers:
            self._handle_leftovers(len(data))
        if self._peer_is_done and not (waiting or self._unparsed or self._sending):
            (self._end if self._is_lost else self._close)()
        elif self._discards_answers and len(self._output) < MAX_UNWRITTEN_BYTES:
            # A write costs more than a message does, so the answers that nobody reads are saved up.
            may_wait = (self._sends_ahead or self.has_tls) and not self._was_refused
            (self._limits.flush_after_pause if may_wait else self._limits.flush_when_idle).add(self._flush_if_idle)
        else:
            self._flush()

    def eof_received(self) -> bool:
        self._peer_is_done = True
        is_busy = (self._sending or self._waiting or self._unparsed) and not self._on_lost
        if not is_busy:
            self._flush()
        if self._stream:
            self._stream.feed_eof()
        if stays_open := bool(is_busy) and self._transport.can_write_eof():  # TLS cannot stay half open.
            if self._deadline:
                self._deadline.cancel()
            self._after_half_timeout(self._after_half_timeout, self._abort_if_unanswered)
        return stays_open

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost, self._peer_is_done, self._writable = True, True, None
        if self._watch:
            self._watch.cancel()
            self._watch = None
        if self._sending:
            self._sending.cancel()
            self._sending = None
        if on_lost := self._on_lost:
            self._on_lost = None
            on_lost()
        self._serve()  # libprocess hangs up as soon as it has written, and counts on its messages being handled.

    def pause_writing(self) -> None:
        self._writable = asyncio.get_running_loop().create_future()
        if not (self._on_lost or self._stream):
            self._transport.pause_reading()
        if not self._watch:
            self._watch = asyncio.get_running_loop().call_later(0, self._watch_output, None, 0, 0)

    def resume_writing(self) -> None:
        if self._writable and not self._writable.done():
            self._writable.set_result(None)
        self._writable = None
        if not self._on_lost:
            self._defer()

    # Serving.

    def _serve(self) -> None:
        self.data_received(b"")

    def _is_between_requests(self) -> bool:
        return bool(self._parser) and not (self._target or self._stream or self._waiting or self._unparsed)

    def _queue_registration(self, data: bytes) -> None:
        """Keep the input unparsed until the registrations that came earlier have been served."""
        if not self._is_queued:
            self._is_queued = True
            self._limits.registrations.add(self._leave_queue)
        elif data:
            self._transport.pause_reading()
        self._unparsed += data
        if len(self._unparsed) > SMALL_BYTES and not self._peer.account.is_trusted:
            self._has_leftovers = True
            self._charge_memory()

    def _leave_queue(self) -> None:
        self._is_queued = False
        self._continue()

    def _hold_back(self, data: bytes, is_spent: bool) -> bytes:
        """Return what may be parsed now. Parsing takes time too, so large input waits while the slice is spent."""
        if not self._unparsed and (len(data) <= SMALL_BYTES or self._stream or not self._parser):
            return data
        self._unparsed += data
        if is_spent or self._waiting:
            self._has_leftovers = True
            return b""
        data, self._unparsed = self._unparsed, b""
        return data

    def _answer_waiting(self, deadline: float) -> None:
        waiting, peer, handler, self._has_served = self._waiting, self._peer, self._handler, True
        is_crowded = self._limits.open_requests.used >= self._limits.open_requests.capacity
        while waiting and not (self._sending or self._writable):
            request = waiting.pop(0)  # An empty deque would take 600 bytes for each connection.
            if not isinstance(request, Request):
                self._end_with(request)
                return
            if self._is_lost and not request.is_message:
                log.warning("dropped requests whose caller had gone", caller=str(self._peer), count=len(waiting) + 1)
                self._stop_reading()
                return
            peer.is_writing = False
            try:
                if is_crowded:
                    self._limits.shed(request)
                answer = handler(request)
                if type(answer) is Response and (bare := answer.bare) and request.keep_alive and request.chunks_allowed:
                    self._output += bare
                else:
                    self._answer(request, answer)
            except Exception as error:
                self._answer(request, self._failure(error))
                self._was_refused = True  # An impostor must not hold up the sender whose name it uses.
                self._leave_senders_queue()
            if waiting and (time.monotonic() > deadline or len(self._output) > MAX_UNWRITTEN_BYTES):
                return

    def _handle_leftovers(self, parsed_bytes: int) -> None:
        """Charge for the input that is not yet served, start its timeout, and arrange to serve it later."""
        self._has_leftovers = bool(self._waiting or self._target or self._unparsed)
        self._parsed_bytes = parsed_bytes or self._parsed_bytes
        if self._target and not self._deadline and self._parser:
            self._after_half_timeout(self._after_half_timeout, self._time_out, 0)
        self._charge_memory()
        if not (self._waiting or self._unparsed):
            self._leave_senders_queue()
            return
        if not (self._is_lost or self._stream):  # A stream pauses and resumes by itself.
            self._transport.pause_reading()
        if self._sending or self._writable:  # Serving resumes when the write ends.
            self._leave_senders_queue()
        else:
            self._defer()
            if self._discards_answers and not (self._sender or self._was_refused):
                self._sender = self._headers[b"user-agent"]
                bisect.insort(self._limits.deferred_senders.setdefault(self._sender, []), self._number)

    def _defer(self) -> None:
        if not self._is_deferred:
            self._is_deferred = True
            self._peer.account.defer(self._resume)

    def _resume(self) -> None:
        self._is_deferred = False
        self._continue()

    def _continue(self) -> None:
        if not (self._stream or self._writable or self._peer_is_done):
            self._transport.resume_reading()
        self._serve()

    def _is_next(self) -> bool:
        """Whether no older connection of this sender has messages waiting. A driver may open one for each message."""
        deferred = self._limits.deferred_senders.get(self._headers.get(b"user-agent", b""))
        return not deferred or deferred[0] >= self._number

    def _leave_senders_queue(self) -> None:
        if sender := self._sender:
            self._sender, queue = b"", self._limits.deferred_senders[sender]
            del queue[bisect.bisect_left(queue, self._number)]
            if not queue:
                del self._limits.deferred_senders[sender]

    def _charge_memory(self) -> None:
        """Charge the caller for buffered requests. A trusted caller, who may be many agents, pays only for a body."""
        account, limits, size = self._peer.account, self._limits, len(self._body)
        if not account.is_trusted:
            size += self._head_bytes + len(self._unparsed) + ENTRY_BYTES * (len(self._waiting) + self._header_count)
            if self._waiting and isinstance(first := self._waiting[0], Request):  # Only the first outgrows a read.
                size += self._parsed_bytes + (0 if is_report(first.target, first.headers) else len(first.body))
        limits.arriving.release(account, self)
        limits.arriving_from_strangers.release(account, self)
        if self._peer.on_login and self._body and self._parser:
            self._log_in_early()
        usual = limits.arriving_from_strangers if self._peer.on_login else limits.arriving
        pool = limits.reports if self._is_large_report else usual
        if size > SMALL_BYTES and not pool.take(account, self, size):
            self.refuse_for_memory()

    def _log_in_early(self) -> None:
        """Look at the credentials of a request whose body is still arriving."""
        head = Request(b"POST", self._target, self._headers, False, b"", self._transport, True, True, self._peer)
        head.authorize_only = True
        with contextlib.suppress(OfferdError):  # The whole request will get the same refusal.
            self._handler(head)

    def refuse_for_memory(self) -> None:
        reason = "There is no room for more requests, and this caller has sent the most; try again"
        log.warning("refused requests", caller=str(self._peer), reason=reason)
        self._stop_reading()
        self._refuse(HttpError(503, reason))
        self._defer()

    # Answering.

    def _answer(self, request: Request, answer: Answer) -> None:
        if isinstance(answer, Takeover):
            self._hand_over(answer)
        elif isinstance(answer, Response) and _is_small(answer):
            self._output += b"".join(frame(request, answer))
            self._close_if_asked(request)
        elif self._is_lost:  # The message has been handled, and there is nobody to answer.
            _discard(answer)
        else:
            self._awaits_answer, account = True, self._peer.account
            sending = self._send(request, answer)
            self._start(sending if self._peer.is_writing else account.read(sending), sending, answer)
            self._limits.open_requests.hold(account, self)

    def _start(self, work: Coroutine[Any, Any, None], *parts: object) -> None:
        self._sending = asyncio.create_task(work)
        self._sending.add_done_callback(partial(self._on_sent, parts))

    async def _send(self, request: Request, answer: Response | Awaitable[Response | Takeover]) -> None:
        try:
            response = answer if isinstance(answer, Response) else await answer
        except Exception as error:
            response = self._failure(error)
        self._awaits_answer = False
        if isinstance(response, Takeover) or _is_small(response):
            self._answer(request, response)
            return
        self._flush()
        for number, data in enumerate(frame(request, response)):
            if number:
                await (self._writable or asyncio.sleep(0))
            self._transport.write(data)
        self._close_if_asked(request)

    def _on_sent(self, parts: tuple[object, ...], task: asyncio.Task[None]) -> None:
        self._limits.open_requests.release(self._peer.account, self)
        _discard(*parts)  # A task that is cancelled early has not started its coroutines.
        if not task.cancelled() and (error := task.exception()):
            log.error("a response broke off", exc_info=error)
            self._stop_reading()
            self._transport.abort()
        if self._sending is task:
            self._sending = None
            if not self._on_lost or self._peer_is_done:
                self._continue()

    def _hand_over(self, takeover: Takeover) -> None:
        self._flush()
        self._stop_reading()
        self._transport.resume_reading()  # Only to notice the end.
        self._on_lost = takeover.begin(self._transport)
        if takeover.opening:
            self._start(self._open(takeover.opening))

    async def _open(self, opening: Callable[[asyncio.Transport], Coroutine[Any, Any, None]]) -> None:
        async with self._peer.account.subscribing:
            await self._peer.account.read(opening(self._transport))

    def _failure(self, error: Exception) -> Response:
        if response := refusal(error):
            error.__traceback__ = None  # The frames may hold the future or stream that holds the error.
            return response
        if self._peer.is_writing:
            context = {"message": "a request failed in the middle of a change", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)
        else:
            log.error("a request failed", exc_info=error)
        return Response(500, b"Internal error; the daemon's log has the details")

    def _ask_for_body(self) -> None:
        if not self._waiting and not self._sending:
            self._output += b"HTTP/1.1 100 Continue\r\n\r\n"
            self._flush()

    def _flush(self) -> None:
        if output := self._output:
            if not (self._is_lost or self._transport.is_closing()):
                self._transport.write(bytes(output))
            output.clear()

    def _flush_if_idle(self) -> None:
        """A write to a sender that has hung up resets the connection, which loses what has not been read yet."""
        if not (self._target or self._waiting or self._unparsed):
            self._flush()

    # Ends.

    def _after_half_timeout(self, *then: Any) -> None:
        """Timeouts run in two halves, so that a daemon that was paused first reads what came meanwhile."""
        self._deadline = asyncio.get_running_loop().call_later(self._limits.request_seconds / 2, *then)

    def _time_out(self, earlier_size: int) -> None:
        is_held_back = self._sending or self._on_lost or self._waiting or self._unparsed
        if is_held_back or (self._is_large_report and len(self._body) > earlier_size):
            self._after_half_timeout(self._after_half_timeout, self._time_out, len(self._body))
            return
        self._refuse(HttpError(408, f"The request took over {self._limits.request_seconds:g} s (--request_timeout)"))
        self._serve()

    def _abort_if_unanswered(self) -> None:
        """A peer that has half closed may have gone. Only a write would tell, and a handler can wait for long."""
        if self._awaits_answer:
            self._transport.abort()
        else:
            self._after_half_timeout(self._after_half_timeout, self._abort_if_unanswered)

    def _watch_output(self, behind_since: asyncio.Future[None] | None, waited: float, earlier_size: int) -> None:
        """Charge a peer that is behind with reading, and evict it if need be. A stream may stay behind."""
        account, unsent, self._watch = self._peer.account, self._limits.unsent, None
        unsent.release(account, self)
        if not self._writable:
            return
        size, waited = self._transport.get_write_buffer_size(), waited if self._writable is behind_since else 0
        is_answer = not self._on_lost or self._transport.is_closing()
        if waited and is_answer and (waited >= self._limits.request_seconds or account.has_reads_waiting):
            self.evict("it has stopped reading")
        elif not unsent.make_room(account, size) and (size == earlier_size or unsent.held_by(account)):
            self.evict()
        else:
            unsent.hold(account, self, size)
            pause, loop = min(WATCH_SECONDS, self._limits.request_seconds), asyncio.get_running_loop()
            self._watch = loop.call_later(pause, self._watch_output, self._writable, waited + pause, size)

    def evict(self, reason: str = "the daemon is at a limit, and this caller holds the most") -> None:
        self.forget()
        if self.opening:
            self.opening.cancel()
            return
        log.warning("closed a connection", caller=str(self._peer), reason=reason)
        self._stop_reading()
        self._transport.abort()

    def _close_if_asked(self, request: Request) -> None:
        if not request.keep_alive:
            self._stop_reading()
            self._close()

    def _end_with(self, refusal: Response) -> None:
        self._output += b"".join(frame(None, refusal))
        self._flush()
        if not self._is_lost:
            if self._transport.can_write_eof():
                self._transport.write_eof()
            self._abort_after(LINGER_SECONDS)

    def _close(self) -> None:
        self._flush()
        if not (self._is_lost or self._transport.is_closing()):
            self._transport.close()
            if self._transport.get_write_buffer_size():
                self._abort_after(self._limits.request_seconds)

    def _abort_after(self, seconds: float) -> None:
        self._forget_request()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._transport.abort)

    def _stop_reading(self) -> None:
        self._parser, self._target, self._unparsed = None, b"", b""
        self._waiting.clear()
        self._forget_request()

    def _end(self) -> None:
        """Release everything, once the transport is lost and nothing is left to serve."""
        peer, limits = self._peer, self._limits
        if self._target and self._is_message:
            self._refuse(HttpError(400, "The connection was lost in the middle of it"))
        self._stop_reading()
        self._stream = peer.caller = None  # A caller refers to its peer, which would be a cycle.
        self.forget()
        limits.arriving.release(peer.account, self)
        limits.arriving_from_strangers.release(peer.account, self)
        limits.unsent.release(peer.account, self)
        peer.on_login = None
        limits.flush_after_pause.discard(self._flush_if_idle)
        while peer.on_lost:
            peer.on_lost.pop()(peer)


def _is_small(response: Response) -> bool:
    return isinstance(response.body, bytes) and len(response.body) <= MAX_IMMEDIATE_BYTES


def _discard(*awaitables: object) -> None:
    for awaitable in awaitables:
        if isinstance(awaitable, Coroutine):
            awaitable.close()
