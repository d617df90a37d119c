"""`offerd run`: copying tasks' output from their sandboxes to this process's own."""

import asyncio
import contextlib
import logging
import os
import stat
import time
from collections.abc import Awaitable, Callable, Iterator

from msgspec import Struct

from offerd.cli.terminal.progress import ProgressBar
from offerd.cli.terminal.streams import STDERR, STDOUT, write_all
from offerd.client import Job, Operator, Sandboxes, Task
from offerd.client.sandbox import LogSizes, final_log_sizes
from offerd.model.errors import OfferdError, UnavailableError

CONCURRENT_READS = 8  # Each read holds a chunk until it is written, so this bounds memory behind a slow reader.
MAX_LINE_BYTES = 16 << 20  # A longer line is written in pieces.
# A running task is polled ever less often while it is quiet, and the more so the more tasks there are.
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 0.5
MOST_POLLS_A_SECOND = 50
# How long to try an agent that does not answer: if the master is in touch with it, and if the master too waits for it.
AGENT_RETRY_SECONDS, AGENT_RESTART_SECONDS = 15, 600
RETRY_SECONDS = 1.0
TAIL_BYTES = 256
_GONE_WITH_AGENT = ("TASK_UNREACHABLE", "TASK_GONE_BY_OPERATOR", "TASK_UNKNOWN")


class Console:
    """Writes each piece whole, and waits for a slow reader without holding up the event loop."""

    def __init__(self, on_closed: Callable[[OSError], None]) -> None:
        self.written = 0  # Bytes written to pipes and files.
        self._on_closed = on_closed
        self._queued: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()  # One lock for stdout and stderr, which may be the same pipe.
        self.closed: set[int] = set()
        self._bar: ProgressBar | None = None
        self._terminals = set(filter(os.isatty, (STDOUT, STDERR)))
        self._is_piped = stat.S_ISFIFO(os.fstat(STDOUT).st_mode)  # What reads the pipe may write to the terminal.
        self._is_mid_line = False

    @property
    def has_room_for_bar(self) -> bool:
        return not (self._is_piped or self._is_mid_line)

    @contextlib.contextmanager
    def progress(self, title: str, total: int) -> Iterator[ProgressBar]:
        """A progress bar that is hidden whenever output goes to the terminal."""
        with ProgressBar(title, total) as self._bar:
            yield self._bar

    def note_soon(self, text: str) -> None:
        self._queued.add(writing := asyncio.create_task(self.note(text)))
        writing.add_done_callback(self._queued.discard)

    async def flush(self) -> None:
        while self._queued:
            await asyncio.wait(self._queued)

    async def note(self, text: str) -> None:
        printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
        await self.write(STDERR, f"offerd run: {printable}\n".encode())

    async def write(self, descriptor: int, data: bytes | bytearray) -> None:
        try:
            async with self._lock:
                if descriptor in self._terminals and self._bar:
                    self._bar.hide()
                    self._is_mid_line = True
                if descriptor not in self.closed:
                    await write_all(descriptor, data)
                if descriptor in self._terminals:
                    self._is_mid_line = not data.endswith(b"\n")
                else:
                    self.written += len(data)
        except OSError as error:
            self.closed.add(descriptor)
            self._on_closed(error)


class ConsoleHandler(logging.Handler):
    """The library's warnings must not tear a task's line, or block the event loop behind a slow reader."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.note_soon(self.format(record))


class _Stream(Struct):
    name: str
    descriptor: int
    offset: int = 0
    tail: bytes = b""  # The last bytes before the offset. They are read again, to notice a truncated or replaced log.
    unfinished_line: bytearray = bytearray()


class OutputFollower:
    def __init__(
        self,
        sandboxes: Sandboxes,
        operator: Operator,
        console: Console,
        whole_lines: bool,
        on_running: Callable[[Task], Awaitable[None]],
        on_drained: Callable[[Task], Awaitable[None]],
    ) -> None:
        self._sandboxes, self._operator = sandboxes, operator
        self._sizes = LogSizes(sandboxes) if whole_lines else None
        self._console = console
        self._whole_lines = whole_lines
        self._on_running, self._on_drained = on_running, on_drained
        self._reads = asyncio.Semaphore(CONCURRENT_READS)
        self._endings: dict[str, asyncio.Future[Task]] = {}  # By task ID, for each task that has not ended.
        self._agent_checks: dict[str, asyncio.Task[bool]] = {}  # By agent ID.
        self._has_reported_loss = self.is_incomplete = False
        self.undrained = 0  # Tasks that have started, and whose output is not all written.
        self.first_failure: Task | None = None  # Tasks are drained in another order than they end.

    async def follow(self, job: Job) -> None:
        """Copy output until every task has ended. If the scheduler fails, copy what is there before raising."""
        failure = None
        async with asyncio.TaskGroup() as followers:
            try:
                async for task in job.updates():
                    if task.id not in self._endings:
                        self._endings[task.id] = asyncio.get_running_loop().create_future()
                        followers.create_task(self._follow(task, self._endings[task.id]))
                    if task.running:
                        await self._on_running(task)
                    if task.ended:
                        self._endings.pop(task.id).set_result(task)
                    if task.ended and not (task.succeeded or task.is_retried):
                        self.first_failure = self.first_failure or task
            except OfferdError as error:
                failure = error
                for task_id, ending in self._endings.items():
                    ending.set_result(job.live[task_id])
        if failure:
            raise failure

    async def _follow(self, task: Task, ending: asyncio.Future[Task]) -> None:
        streams = [_Stream("stdout", STDOUT), _Stream("stderr", STDERR)]
        has_run, pause = not task.ended, 0.0
        self.undrained += 1
        while not ending.done():
            one_round = len(self._endings) / MOST_POLLS_A_SECOND
            shortest, longest = max(SHORTEST_POLL_SECONDS, one_round), max(LONGEST_POLL_SECONDS, one_round)
            pause = min(max(2 * pause, shortest), longest)
            wait = pause - time.monotonic() % pause  # Quiet tasks wake together, and so share a request.
            if not (await asyncio.wait([ending], timeout=wait if pause == longest else pause))[0]:
                try:
                    pause = 0.0 if await self._copy(task, streams) else pause
                except OfferdError as error:  # The last read reports what is wrong, if it still is.
                    if isinstance(error, UnavailableError):
                        await self._check_agent(task.agent.id)
        task = ending.result()
        was_launched = task.state != "TASK_DROPPED" and task.reason != "REASON_CONTAINER_LAUNCH_FAILED"
        await self._drain(task, streams, has_run and was_launched)
        self.undrained -= 1
        if task.ended:
            await self._on_drained(task)

    async def _drain(self, task: Task, streams: list[_Stream], has_run: bool) -> None:
        try:
            if has_run and task.ended and task.state not in _GONE_WITH_AGENT:
                await self._copy_with_retries(task, streams)
            else:
                await self._copy(task, streams)
        except OfferdError as error:
            if has_run or task.succeeded:
                self.is_incomplete |= not task.is_retried
                if not self._has_reported_loss:
                    self._has_reported_loss = True
                    await self._console.note(f"Output of task {task.index}, and maybe of others, is missing. {error}")
        for stream in streams:
            if stream.unfinished_line:
                await self._console.write(stream.descriptor, stream.unfinished_line)

    async def _copy_with_retries(self, task: Task, streams: list[_Stream]) -> None:
        """Copy through restarts of the task's agent. Behind a slow reader, one copy may meet several."""
        copied, failed_at, expected_at = -1, 0.0, 0.0
        while True:
            try:
                await self._copy(task, streams)
                return
            except UnavailableError:
                if copied != (copied := sum(stream.offset for stream in streams)):
                    failed_at = expected_at = time.monotonic()
                if await self._check_agent(task.agent.id):
                    expected_at = time.monotonic()
                if time.monotonic() > min(expected_at + AGENT_RETRY_SECONDS, failed_at + AGENT_RESTART_SECONDS):
                    raise

    def _check_agent(self, agent_id: str) -> asyncio.Task[bool]:
        """Ask the master for the address of an agent that does not answer, and whether it expects the agent back."""
        if agent_id not in self._agent_checks or self._agent_checks[agent_id].done():
            self._agent_checks[agent_id] = asyncio.create_task(self._is_expected_back(agent_id))
        return self._agent_checks[agent_id]

    async def _is_expected_back(self, agent_id: str) -> bool:
        await asyncio.sleep(RETRY_SECONDS)
        try:
            agent = await self._operator.agent(agent_id)
        except OfferdError as error:
            return isinstance(error, UnavailableError)
        if agent.url:
            self._sandboxes.set_agent_url(agent_id, agent.url)
        return agent.state in ("disconnected", "recovering")

    async def _copy(self, task: Task, streams: list[_Stream]) -> bool:
        """Copy what the files hold now, and say whether that was anything."""
        copied = False
        sizes = final_log_sizes(task) or (self._sizes and await self._sizes.of(task))
        for stream, end in zip(streams, sizes or (None, None), strict=True):
            if stream.offset and end is not None and (end < stream.offset or task.ended):
                end = None  # A size does not show whether the log is still the same.
            while (end is None or stream.offset < end) and stream.descriptor not in self._console.closed:
                async with self._reads:
                    found, size = await self._sandboxes.read_chunk(task, stream.name, stream.offset - len(stream.tail))
                    if not found.startswith(stream.tail):
                        stream.offset, stream.tail, end = 0, b"", size
                        continue
                    if not (data := found[len(stream.tail) :]):
                        break
                    copied, end = True, end or size
                    stream.offset, stream.tail = stream.offset + len(data), found[-TAIL_BYTES:]
                    await self._write(stream, data)
        return copied

    async def _write(self, stream: _Stream, data: bytes) -> None:
        cut = data.rfind(b"\n") + 1
        if not self._whole_lines or (not cut and len(stream.unfinished_line) > MAX_LINE_BYTES):
            cut = len(data)
        if cut:
            lines, stream.unfinished_line = stream.unfinished_line + data[:cut], bytearray()
            await self._console.write(stream.descriptor, lines)
        stream.unfinished_line += data[cut:]
