"""One worker as the client sees it: a job of one task, and the connection to that task."""

import asyncio
import contextlib
import json
import time
from collections.abc import Awaitable
from concurrent.futures import BrokenExecutor

from offerd.client.futures.calls import FunctionCall, read_answer
from offerd.client.futures.channel import Channel
from offerd.client.futures.program import Program, host_of
from offerd.client.futures.remote import ANNOUNCEMENT, HANDSHAKE_SECONDS, NO_CLIENT_STATUS
from offerd.client.jobs.request import Request
from offerd.client.jobs.task import Task
from offerd.client.racing import race
from offerd.client.sandbox import Sandboxes
from offerd.client.scheduler.scheduler import Scheduler
from offerd.model.errors import NotFoundError, OfferdError, UnavailableError

ANNOUNCE_SECONDS = 20
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.01, 0.25
UPDATE_SECONDS = 5  # How long the agent has to tell how a task ended.
STDERR_TAIL_BYTES = 1000
# TASK_DROPPED is among these because the job has already retried a dropped launch.
_FAILED_START_STATES = ("TASK_FAILED", "TASK_ERROR", "TASK_FINISHED", "TASK_DROPPED")


class WorkerLostError(OfferdError):
    """The worker died during the call, which may have run in part or in full. The executor goes on."""


class Worker:
    """Making a worker submits its job, and so asks the cluster for its resources."""

    task: Task
    channel: Channel
    machine: str
    port: int

    def __init__(self, scheduler: Scheduler, sandboxes: Sandboxes, request: Request, program: Program) -> None:
        self._scheduler, self._sandboxes, self._program = scheduler, sandboxes, program
        self._job = scheduler.submit(request, program.command)
        self._is_running, self._has_ended = asyncio.Event(), asyncio.Event()
        self._is_connected = self._is_stopping = False
        self._known_running_at = 0.0
        self.call: FunctionCall | None = None

    @property
    def is_placed(self) -> bool:
        return not self._job.waiting

    @property
    def host(self) -> str:
        return self.task.slot.agent.hostname

    async def supervise(self, work: Awaitable[None]) -> None:
        """Follow the task during `work`, and then stop it. Raises an `ExceptionGroup` if the framework has ended."""
        try:
            async with asyncio.TaskGroup() as group:
                following = group.create_task(self._follow_task())
                await work
                await self._stop()
                following.cancel()
        finally:
            self.begin_stop()

    async def _follow_task(self) -> None:
        async for task in self._job.updates():
            self.task = task
            if task.state == "TASK_RUNNING":
                self._known_running_at = self._known_running_at or time.monotonic()
                self._is_running.set()
        self._has_ended.set()

    async def start(self, first_call: bytes) -> bool:
        """Connect, and run the initializer.

        Returns False if the worker was stopped or lost. Raises `BrokenExecutor` if another worker would fail too.
        """
        try:
            if await race(self._connect(first_call), self._await_end()):
                return True
            cause = ""
        except (OSError, OfferdError) as error:
            cause = str(error)
        if self._is_stopping:
            return False
        ending = await self.describe_end()
        # While the master is away, a worker may give up on a client that does not know of it yet.
        was_told_late = time.monotonic() - self._known_running_at < UPDATE_SECONDS
        if was_told_late and self.task.exit_code == NO_CLIENT_STATUS and not self._is_connected:
            return False
        if self.task.ended and self.task.state not in _FAILED_START_STATES:
            return False
        raise BrokenExecutor(f"A worker on {self.host} did not start. {ending if self.task.ended else cause or ending}")

    async def await_loss(self) -> None:
        await race(self.channel.closed.wait(), self._has_ended.wait())
        self.channel.close()

    def begin_stop(self) -> None:
        self._is_stopping = True
        if self._is_connected:
            self.channel.close()  # The worker then exits by itself.
        else:
            self._scheduler.kill(self._job)

    async def _stop(self) -> None:
        self.begin_stop()
        await self._await_end(UPDATE_SECONDS)
        self._scheduler.kill(self._job)
        await self._await_end(UPDATE_SECONDS)

    async def describe_end(self) -> str:
        """Sentences for the user about how the worker ended."""
        await self._await_end(UPDATE_SECONDS)
        task = self.task
        if not task.ended:
            return f"The connection to its task {task.id} broke."
        reason = f" ({task.reason})" if task.reason else ""
        ending = f"Its task {task.id} is {task.state}{reason}: {task.message.rstrip('.')}."
        with contextlib.suppress(OfferdError, TimeoutError):
            async with asyncio.timeout(UPDATE_SECONDS):
                _, size = await self._sandboxes.read_chunk(task, "stderr", 0)
                tail, _ = await self._sandboxes.read_chunk(task, "stderr", max(0, size - STDERR_TAIL_BYTES))
            if tail.strip():
                return f"{ending} Its standard error ends:\n{tail.decode(errors='replace').strip()}"
        return ending

    async def _await_end(self, seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_ended.wait(), seconds)
        return False

    async def _connect(self, first_call: bytes) -> bool:
        await self._is_running.wait()
        self.port, token_hash, self.machine = await self._announcement()
        host = host_of(self.task.agent)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                self.channel = await Channel.open(host, self.port, token_hash, self._program.identity)
        except OSError as error:
            raise UnavailableError(
                f"Cannot connect to it at {host}:{self.port}: {str(error) or 'no answer'}. Open the agents' task ports."
            ) from None
        self._is_connected = True
        self.channel.send(self._program.greeting(self.task.slot))
        if not (answer := await self.channel.ask(first_call)):
            return False
        try:
            read_answer(*answer, self.host)
        except BaseException as error:
            raise BrokenExecutor(f"The initializer failed on {self.host}: {error!r}") from error
        return not self._is_stopping

    async def _announcement(self) -> tuple[int, str, str]:
        loop, pause = asyncio.get_running_loop(), FIRST_POLL_SECONDS
        deadline = loop.time() + ANNOUNCE_SECONDS
        while True:
            await asyncio.sleep(pause)
            try:
                port, token_hash, machine = json.loads(await self._sandboxes.read(self.task, ANNOUNCEMENT))
                return port, token_hash, machine
            except (NotFoundError, UnavailableError) as error:
                if loop.time() > deadline:
                    raise UnavailableError(
                        f"The worker has not announced its port in {ANNOUNCE_SECONDS} seconds. {error}"
                    ) from None
            pause = min(pause * 1.5, LAST_POLL_SECONDS)
