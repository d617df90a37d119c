"""`offerd run`: copying tasks' output from their sandboxes to this process's own."""

import asyncio
import contextlib
import os
import stat
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from offerd.cli.console import STDERR, STDOUT, write_all
from offerd.cli.progress import Bar
from offerd.client import Job, Sandboxes, Task
from offerd.client.log_sizes import LogSizes
from offerd.model.errors import OfferdError, UnavailableError

CONCURRENT_READS = 8  # Each holds a chunk until it is written, so this bounds memory behind a slow reader.
MAX_LINE_BYTES = 16 << 20  # A longer line is written in pieces.
# A running task is polled ever less often while it is quiet, and the more so the more tasks there are.
SHORTEST_POLL_SECONDS, LONGEST_POLL_SECONDS = 0.05, 0.5
MOST_POLLS_A_SECOND = 50
AGENT_PATIENCE_SECONDS = 15
_GONE_WITH_AGENT = ("TASK_UNREACHABLE", "TASK_GONE_BY_OPERATOR", "TASK_UNKNOWN")


class Console:
    """Writes each piece whole, and waits for a slow reader without holding up the event loop."""

    def __init__(self, on_closed: Callable[[], None]) -> None:
        self.lost_output = self.has_failed = False  # Some could not be read; some could not be written.
        self._on_closed = on_closed
        self._lock = asyncio.Lock()  # One for both, which may be the same pipe.
        self.closed: set[int] = set()
        self.bar: Bar | None = None
        self._terminals = set(filter(os.isatty, (STDOUT, STDERR)))
        self._is_piped = stat.S_ISFIFO(os.fstat(STDOUT).st_mode)  # What reads the pipe may write to the terminal.
        self._is_in_line = False

    @property
    def has_room_for_bar(self) -> bool:
        return not (self._is_piped or self._is_in_line)

    async def note(self, text: str) -> None:
        printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
        await self.write(STDERR, f"offerd run: {printable}\n".encode())

    async def write(self, descriptor: int, data: bytes | bytearray) -> None:
        try:
            async with self._lock:
                if descriptor in self._terminals and self.bar:
                    self.bar.hide()
                    self._is_in_line = True
                if descriptor not in self.closed:
                    await write_all(descriptor, data)
                if descriptor in self._terminals:
                    self._is_in_line = not data.endswith(b"\n")
        except OSError as error:
            self.closed.add(descriptor)
            if not isinstance(error, BrokenPipeError):
                self.has_failed = True
                await self.note(f"Cannot write the tasks' output: {error.strerror}.")
            self._on_closed()


@dataclass
class _Stream:
    name: str
    descriptor: int
    offset: int = 0
    unfinished_line: bytearray = field(default_factory=bytearray)


class Output:
    def __init__(
        self, sandboxes: Sandboxes, console: Console, whole_lines: bool, on_drained: Callable[[Task], Awaitable[None]]
    ) -> None:
        self._sandboxes = sandboxes
        self._sizes = LogSizes(sandboxes) if whole_lines else None
        self._console = console
        self._whole_lines = whole_lines
        self._on_drained = on_drained
        self._reads = asyncio.Semaphore(CONCURRENT_READS)
        self._endings: dict[str, asyncio.Future[Task]] = {}  # Of running tasks, by ID.

    async def follow(self, job: Job) -> None:
        """Until every task has ended and all its output is written."""
        try:
            async with asyncio.TaskGroup() as followers:
                async for task in job.updates():
                    is_new = task.id not in self._endings
                    if is_new:
                        self._endings[task.id] = asyncio.get_running_loop().create_future()
                        followers.create_task(self._follow(task, self._endings[task.id]))
                    if task.ended:
                        self._endings.pop(task.id).set_result(task)
        except* OfferdError as errors:
            raise errors.exceptions[0] from None

    async def _follow(self, task: Task, ending: asyncio.Future[Task]) -> None:
        streams = [_Stream("stdout", STDOUT), _Stream("stderr", STDERR)]
        has_run, pause = not task.ended, 0.0
        while not ending.done():
            one_round = len(self._endings) / MOST_POLLS_A_SECOND
            shortest, longest = max(SHORTEST_POLL_SECONDS, one_round), max(LONGEST_POLL_SECONDS, one_round)
            pause = min(max(2 * pause, shortest), longest)
            wait = pause - time.monotonic() % pause  # Quiet tasks wake together, and so share a request.
            if not (await asyncio.wait([ending], timeout=wait if pause == longest else pause))[0]:
                with contextlib.suppress(OfferdError):  # The last read reports what is wrong, if it still is.
                    pause = 0.0 if await self._copy(task, streams) else pause
        await self._drain(ending.result(), streams, has_run and ending.result().state != "TASK_DROPPED")
        await self._on_drained(ending.result())

    async def _drain(self, task: Task, streams: list[_Stream], has_run: bool) -> None:
        retries = 0 if task.state in _GONE_WITH_AGENT or not has_run else AGENT_PATIENCE_SECONDS
        for retries_left in range(retries, -1, -1):
            try:
                await self._copy(task, streams)
            except OfferdError as error:
                if isinstance(error, UnavailableError) and retries_left:
                    await asyncio.sleep(1)
                    continue
                if (has_run or task.succeeded) and not self._console.lost_output:
                    self._console.lost_output = True
                    await self._console.note(f"Output of task {task.index}, and maybe of others, is missing. {error}")
            break
        for stream in streams:
            if stream.unfinished_line:
                await self._console.write(stream.descriptor, stream.unfinished_line)

    async def _copy(self, task: Task, streams: list[_Stream]) -> bool:
        """Copy what the files hold now, and say whether that was anything."""
        copied = False
        sizes = self._sizes and await self._sizes.of(task)
        for stream, end in zip(streams, sizes or (None, None), strict=True):
            while (end is None or stream.offset < end) and stream.descriptor not in self._console.closed:
                async with self._reads:
                    data, size = await self._sandboxes.read_chunk(task, stream.name, stream.offset)
                    if not data:
                        break
                    copied, end = True, end or size
                    stream.offset += len(data)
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
