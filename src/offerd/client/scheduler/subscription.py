"""A framework's subscription to the leading master: one event stream, the calls beside it, and reconnecting.

A call takes effect at most once: it is sent again only after a 503, which says that it was not taken, or if it is an
acknowledgement, which does no harm twice. When a call fails in another way, or heartbeats stop, the stream is dropped
with the calls that are still queued, and the framework subscribes again under the same ID. The scheduler then
reconciles to learn what was lost.
"""

import asyncio
import contextlib
import os
import random
import time
from collections.abc import Callable
from typing import NoReturn

from msgspec import Struct, field
from yarl import URL

from offerd.client.connection.call_limits import bodies_of
from offerd.client.connection.http import ELECTION_SECONDS, PROTOBUF, RESPONSE_SECONDS, Http, NoLeaderError
from offerd.client.connection.leader import Leader
from offerd.client.racing import race
from offerd.model.errors import NotFoundError, OfferdError, UnavailableError
from offerd.model.phrases import FRAMEWORK_REMOVED
from offerd.net.client import ClientResponse
from offerd.wire import recordio
from offerd.wire.proto.mesos_pb2 import FrameworkInfo
from offerd.wire.proto.scheduler_pb2 import Call, Event

MISSED_HEARTBEATS = 3
CONNECTIONS = 8  # So many calls are sent at once, so that they share a round trip.
MAX_BATCH = 256  # So many acknowledgements are sent to offerd's master in one write.
FIRST_RETRY_SECONDS = 0.05
LONGEST_RETRY_SECONDS = 2.0
DRAIN_SECONDS = 2.5  # How long queued calls may delay a teardown.
REFUSAL_MEMORY_SECONDS = 60.0
# Calls of one group may overtake each other. Any other call waits until those before it have been answered.
_GROUPS = {Call.ACCEPT: "answers", Call.DECLINE: "answers", Call.KILL: "kills"}


class FrameworkError(OfferdError):
    """The master has removed this framework, or refuses to let it subscribe."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason  # In the master's own words.

    @property
    def is_removed(self) -> bool:
        return FRAMEWORK_REMOVED in self.reason


class _RefusedCallError(Exception):
    """The master refused a call. Raising this ends the stream, so that calls refused together count as one refusal."""

    def __init__(self, refusal: OfferdError) -> None:
        self.refusal = refusal


class _Stream(Struct):
    url: URL
    headers: dict[str, str]
    calls: asyncio.Queue[tuple[str | None, bytes]] = field(default_factory=asyncio.Queue)  # Each with its group.
    released: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)
    acknowledgements: asyncio.Queue[bytes] = field(default_factory=asyncio.Queue)

    async def release_calls(self) -> None:
        last = None
        while True:
            group, body = await self.calls.get()
            if group is None or group != last:
                await self.released.join()
            self.released.put_nowait(body)
            self.calls.task_done()
            last = group

    async def drain(self) -> None:
        await self.calls.join()
        await self.released.join()
        await self.acknowledgements.join()


def _all_suppressed(info: FrameworkInfo) -> Call.Subscribe:
    return Call.Subscribe(framework_info=info, suppressed_roles=info.roles)


class Subscription:
    """By default it subscribes with every role suppressed, so that offers only come once they are asked for."""

    def __init__(
        self,
        http: Http,
        leader: Leader,
        info: FrameworkInfo,
        on_event: Callable[[Event], None],
        on_lost: Callable[[OfferdError], None],
        master_has_limits: bool,
        on_refused: Callable[[OfferdError, Call], bool] = lambda error, call: False,
        subscribe_with: Callable[[FrameworkInfo], Call.Subscribe] = _all_suppressed,
    ) -> None:
        """`on_refused` returns whether it has dealt with the refusal of a call, so that the stream can go on."""
        self.info = info
        self._http = http
        self._leader = leader
        self._on_event = on_event
        self._on_lost = on_lost
        self._on_refused = on_refused
        self._subscribe_with = subscribe_with
        self._master_has_limits = master_has_limits
        self._stream: _Stream | None = None
        self._subscribed = asyncio.Event()
        self._identity = Call.Subscribe(scheduler_id=os.urandom(16).hex())  # So that it never displaces a successor.
        self._last_refusal = "", 0.0  # The refusal's text, and its time.

    @property
    def connected(self) -> bool:
        return self._stream is not None

    def send(self, call: Call) -> None:
        if self._stream:
            call.framework_id.CopyFrom(self.info.id)
            if call.type == Call.ACKNOWLEDGE:
                self._stream.acknowledgements.put_nowait(call.SerializeToString())
                return
            bodies = bodies_of(call) if self._master_has_limits else [call.SerializeToString()]
            for body in bodies:
                self._stream.calls.put_nowait((_GROUPS.get(call.type) if len(bodies) == 1 else None, body))

    async def run(self, patience: float) -> NoReturn:
        """Stay subscribed. Raises if the master is not there at first, or is later away for `patience` seconds."""
        clock = asyncio.get_running_loop().time
        deadline, pause, elections = clock() + ELECTION_SECONDS, FIRST_RETRY_SECONDS, 0
        while True:
            try:
                await self._leader.run_while_leading(lambda master: self._subscribe(master / "api/v1/scheduler"))
            except (UnavailableError, NotFoundError) as error:  # Mesos listens before it has its routes.
                if self._stream:
                    self._stream = None
                    deadline, pause = clock() + patience, FIRST_RETRY_SECONDS
                    self._on_lost(error)
                elif clock() > deadline or not (self.info.HasField("id") or isinstance(error, NoLeaderError)):
                    raise
                error.__traceback__ = None  # Its frames hold a timeout, which holds the task that holds the error.
            finally:
                self._stream = None
            if elections < self._leader.elections:  # A new leader refuses calls for a moment only.
                elections, pause = self._leader.elections, FIRST_RETRY_SECONDS
            await self._leader.pause(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    async def leave(self, tear_down: bool) -> None:
        """Send what is queued, and maybe end the framework and its tasks. While the master is away, this waits."""
        while True:
            self._subscribed.clear()
            if stream := self._stream:
                has_left = await race(self._leave_on(stream, tear_down), self._until_subscribed())
                if has_left:
                    return
            await race(self._until_subscribed(), asyncio.sleep(LONGEST_RETRY_SECONDS))

    async def _until_subscribed(self) -> None:
        await self._subscribed.wait()

    async def _leave_on(self, stream: _Stream, tear_down: bool) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS if tear_down else None):
                await stream.drain()
        try:
            if tear_down:
                call = Call(type=Call.TEARDOWN, framework_id=self.info.id)
                await self._http.fetch_when_ready(stream.url, call.SerializeToString(), stream.headers)
        except OfferdError:
            return False
        return True

    async def _subscribe(self, url: URL) -> None:
        call = Call(type=Call.SUBSCRIBE, subscribe=self._subscribe_with(self.info))
        call.subscribe.MergeFrom(self._identity)
        if self.info.HasField("id"):
            call.framework_id.CopyFrom(self.info.id)
        try:
            async with (
                asyncio.timeout(RESPONSE_SECONDS) as silence,
                self._http.open(url, call.SerializeToString(), PROTOBUF, endless=True) as response,
            ):
                stream_id = response.headers.get("mesos-stream-id", "")
                stream = _Stream(response.url, {**PROTOBUF, "Mesos-Stream-Id": stream_id})
                queues = [stream.released] if self._master_has_limits else [stream.released, stream.acknowledgements]
                posts = [self._post_each(stream, it) for it in queues * CONNECTIONS]
                posts += [self._acknowledge_in_batches(stream)] if self._master_has_limits else []
                await race(self._read(response, stream, silence), stream.release_calls(), *posts)
        except TimeoutError:
            raise UnavailableError(f"The master at {url.authority} has fallen silent.") from None
        except _RefusedCallError as error:
            raise self._error_for(error.refusal) from None
        raise UnavailableError(f"The master at {url.authority} closed the connection.")

    def _error_for(self, refusal: OfferdError) -> OfferdError:
        """Make a refusal fatal only if it soon comes again, since a new master refuses all calls of an old stream."""
        (words, when), now = self._last_refusal, time.monotonic()
        self._last_refusal = str(refusal), now
        is_repeated = str(refusal) == words and now - when < REFUSAL_MEMORY_SECONDS
        return refusal if is_repeated else UnavailableError(str(refusal))

    async def _read(self, response: ClientResponse, stream: _Stream, silence: asyncio.Timeout) -> None:
        clock, decoder, longest_silence = asyncio.get_running_loop().time, recordio.Decoder(), float(RESPONSE_SECONDS)
        async for data in response.chunks():
            for event in map(Event.FromString, decoder.feed(data)):
                if event.type == Event.ERROR:
                    reason = event.error.message
                    raise FrameworkError(f"The master ended framework {self.info.name!r}: {reason}", reason)
                if event.type == Event.SUBSCRIBED:
                    self.info.id.CopyFrom(event.subscribed.framework_id)
                    self._stream, self._identity.resumes = stream, True
                    self._subscribed.set()
                    longest_silence = MISSED_HEARTBEATS * event.subscribed.heartbeat_interval_seconds or longest_silence
                self._on_event(event)
            if not silence.expired():
                silence.reschedule(clock() + longest_silence)

    async def _post_each(self, stream: _Stream, queue: asyncio.Queue[bytes]) -> None:
        while True:
            await self._post(stream, await queue.get())
            queue.task_done()

    async def _acknowledge_in_batches(self, stream: _Stream) -> None:
        """Most calls are acknowledgements. One that the master did not take is sent again alone, to learn why."""
        queue = stream.acknowledgements
        while True:
            batch = [await queue.get()]
            batch += (queue.get_nowait() for _ in range(min(queue.qsize(), MAX_BATCH - 1)))
            for body in await self._http.pipeline(stream.url, batch, stream.headers):
                await self._post(stream, body)
            for _ in batch:
                queue.task_done()

    async def _post(self, stream: _Stream, body: bytes) -> None:
        try:
            await self._http.fetch_when_ready(stream.url, body, stream.headers)
        except UnavailableError:
            raise
        except OfferdError as error:
            if not self._on_refused(error, Call.FromString(body)):
                raise _RefusedCallError(error) from None
