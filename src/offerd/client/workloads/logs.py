"""The output of a job's or a service's attempts, from their agents."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing, suppress
from typing import NamedTuple

from offerd.client.connection.agents import AgentHttp
from offerd.client.containers import stream_logs
from offerd.client.jobs.task import sandbox_path
from offerd.client.operator.operator import Operator
from offerd.model.errors import NotFoundError, OfferdError, UnavailableError
from offerd.model.listings.jobs import AttemptRecord, AttemptState
from offerd.wire.proto.agent_pb2 import ProcessIO

log = logging.getLogger(__name__)

POLL_SECONDS = 0.3
AGENT_RETRY_SECONDS = 30  # How long an agent may be away while its task is followed.
MAX_FOLLOWED = 200  # Each takes a connection. The others are read as these end.
MAX_READ = 8  # Of the logs that are complete, so many are read at a time, on connections that are used again.
PIECES_AHEAD = 2  # Of each of those that waits for its turn.
MAX_LINE_BYTES = 1 << 20  # A longer line comes in pieces.


class Output(NamedTuple):
    """A piece of an attempt's output. It ends at the end of a line, unless it is the last or the line is very long."""

    attempt: AttemptRecord
    is_stderr: bool
    data: bytes


def latest_attempts(attempts: Iterable[AttemptRecord]) -> list[AttemptRecord]:
    """For each index, the attempts that run, or else the last to have run."""
    ordered = sorted(attempts, key=lambda it: (it.index, it.launched))
    live, last = {it.index for it in ordered if not it.ended}, {it.index: it for it in ordered}
    return [it for it in ordered if not it.ended or (it.index not in live and it is last[it.index])]


class AgentUrls:
    """After a restart, an agent may have another port than at the launch."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator
        self._urls: dict[str, str | None] = {}  # By agent ID.
        self._asking: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def of(self, attempt: AttemptRecord) -> str:
        async with self._asking[attempt.agent_id]:
            if attempt.agent_id not in self._urls:
                url = None
                with suppress(OfferdError):
                    url = (await self._operator.agent(attempt.agent_id)).url
                self._urls[attempt.agent_id] = url
        return self._urls[attempt.agent_id] or attempt.agent_url

    def forget(self, attempt: AttemptRecord) -> None:
        self._urls.pop(attempt.agent_id, None)


class LogReader:
    """Reads once. Logs that are missing are passed over, and raise `NotFoundError` after the others."""

    def __init__(
        self, operator: Operator, attempts: Callable[[], AsyncGenerator[AttemptRecord]], number: int | None
    ) -> None:
        self._attempts, self._number = attempts, number
        self._http = AgentHttp(operator)
        self._pieces: asyncio.Queue[Output | None] = asyncio.Queue(16)
        self._urls = AgentUrls(operator)
        self._streams, self._reads = asyncio.Semaphore(MAX_FOLLOWED), asyncio.Semaphore(MAX_READ)
        self._first_missing, self._missing = "", 0

    def read(self, if_none: str) -> AsyncGenerator[Output]:
        """`if_none` is the text of the error if there is no attempt to read."""
        return self._deliver(lambda: self._read(if_none))

    def follow(self, is_over: Callable[[float], Awaitable[bool]]) -> AsyncGenerator[Output]:
        """`is_over` says whether the work has ended, and first waits so many seconds for that."""
        return self._deliver(lambda: self._follow(is_over))

    async def _deliver(self, produce: Callable[[], Coroutine[None, None, None]]) -> AsyncGenerator[Output]:
        async def produce_all() -> BaseException | None:
            failure = None
            try:
                await produce()
            except* Exception as errors:  # It is raised again in the reader's own task.
                failure = errors.exceptions[0]
            await self._pieces.put(None)
            return failure

        async with self._http:
            producer = asyncio.create_task(produce_all())
            try:
                while piece := await self._pieces.get():
                    yield piece
                if failure := await producer:
                    raise failure
            finally:
                producer.cancel()
                await asyncio.wait([producer])
        if self._missing:
            others = f" Those of {self._missing - 1:,} more attempts are missing too." * (self._missing > 1)
            raise NotFoundError(self._first_missing + others)

    async def _read(self, if_none: str) -> None:
        if not (chosen := self._latest([it async for it in self._attempts()])):
            raise NotFoundError(if_none)

        async def read_ahead(attempt: AttemptRecord, pieces: asyncio.Queue[Output | None]) -> str | None:
            problem = await self._copy(attempt, pieces.put, follow=False)
            await pieces.put(None)
            return problem

        ahead: deque[tuple[asyncio.Queue[Output | None], asyncio.Task[str | None]]] = deque()
        async with asyncio.TaskGroup() as copies:
            for number in range(len(chosen)):
                for attempt in chosen[number + len(ahead) : number + MAX_READ]:
                    pieces = asyncio.Queue[Output | None](PIECES_AHEAD)
                    ahead.append((pieces, copies.create_task(read_ahead(attempt, pieces))))
                pieces, copy = ahead.popleft()
                while piece := await pieces.get():
                    await self._pieces.put(piece)
                if problem := await copy:
                    self._first_missing, self._missing = self._first_missing or problem, self._missing + 1

    async def _follow(self, is_over: Callable[[float], Awaitable[bool]]) -> None:
        async def follow_one(attempt: AttemptRecord) -> None:
            if problem := await self._copy(attempt, self._pieces.put, follow=not attempt.ended):
                log.warning("%s", problem)

        begun: set[str] = set()  # Task IDs.
        ended: set[str] = set()
        is_first, is_last = True, False
        async with asyncio.TaskGroup() as copies:
            while not is_last:
                is_last, new = await is_over(0 if is_first else POLL_SECONDS), []
                with suppress(NotFoundError):  # The service has been removed.
                    async with aclosing(self._attempts()) as attempts:
                        async for attempt in attempts:
                            if attempt.task_id in ended and attempt.state is not AttemptState.LOST:
                                break
                            new.append(attempt)
                ended.update(it.task_id for it in new if it.ended)
                wanted = self._latest(new) if is_first else [it for it in reversed(new) if self._is_wanted(it)]
                for attempt in (it for it in wanted if it.task_id not in begun):
                    begun.add(attempt.task_id)
                    copies.create_task(follow_one(attempt))
                begun.update(it.task_id for it in new if is_first and self._is_wanted(it))
                is_first = False

    def _is_wanted(self, attempt: AttemptRecord) -> bool:
        return attempt.state is not AttemptState.STARTING and self._number in (None, attempt.number)

    def _latest(self, attempts: list[AttemptRecord]) -> list[AttemptRecord]:
        return latest_attempts(filter(self._is_wanted, attempts))

    async def _copy(self, attempt: AttemptRecord, put: Callable[[Output], Awaitable[None]], follow: bool) -> str | None:
        """Returns why the logs are missing, if they are."""
        if attempt.state is AttemptState.FAILED and attempt.started is None and attempt.exit_code is None:
            return f"Task {attempt.task_id} has no logs, since it did not start: {attempt.cause}"
        copy, problem = _Copy(attempt, put), None
        try:
            async with self._streams if follow else self._reads:
                await self._copy_through_restarts(copy, follow)
        except (NotFoundError, UnavailableError) as error:
            cause = error if isinstance(error, UnavailableError) else "Its sandbox is gone, or was never made."
            problem = f"The logs of task {attempt.task_id} on {attempt.hostname} cannot be read. {cause}"
        await copy.finish()
        return problem

    async def _copy_through_restarts(self, copy: "_Copy", follow: bool) -> None:
        attempt, deadline = copy.attempt, None
        sandbox = sandbox_path(attempt.framework_id, attempt.task_id, None)
        while True:
            try:
                async with aclosing(stream_logs(self._http, await self._urls.of(attempt), sandbox, follow)) as stream:
                    async for data in stream:
                        deadline = None
                        await copy.add(data)
                return
            except UnavailableError:
                deadline = deadline or time.monotonic() + AGENT_RETRY_SECONDS
                if not follow or time.monotonic() > deadline:
                    raise
            self._urls.forget(attempt)
            copy.rewind()
            await asyncio.sleep(POLL_SECONDS)


class _Copy:
    """Passes on one attempt's output in whole lines, and nothing twice if it is read again from its start."""

    def __init__(self, attempt: AttemptRecord, put: Callable[[Output], Awaitable[None]]) -> None:
        self.attempt, self._put = attempt, put
        self._read, self._taken = Counter[bool](), Counter[bool]()  # Bytes, by whether they are of stderr.
        self._unfinished = {False: b"", True: b""}

    def rewind(self) -> None:
        self._read.clear()

    async def add(self, piece: ProcessIO.Data) -> None:
        is_stderr = piece.type == ProcessIO.Data.STDERR
        new = piece.data[self._taken[is_stderr] - self._read[is_stderr] :]
        self._read[is_stderr] += len(piece.data)
        self._taken[is_stderr] += len(new)
        data = self._unfinished[is_stderr] + new
        cut = len(data) if len(data) > MAX_LINE_BYTES else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished[is_stderr] = data[cut:]
        if cut:
            await self._put(Output(self.attempt, is_stderr, data[:cut]))

    async def finish(self) -> None:
        for is_stderr, data in self._unfinished.items():
            if data:
                await self._put(Output(self.attempt, is_stderr, data))
