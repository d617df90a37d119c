"""The jobs framework as a child of the leading master, which starts it again whenever it dies.

A single master that has never had a call for the framework does not start it until one comes.
The framework survives a crash at any moment, so the master only ever ends it with SIGKILL.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import NoReturn

import msgspec
import structlog

from offerd.daemons.master.jobs.channel import (
    Agents,
    Call,
    Channel,
    Config,
    Failure,
    Heartbeat,
    Kill,
    ListAgents,
    Reply,
)
from offerd.daemons.master.jobs.stores import JOBS_FILE
from offerd.model.errors import OfferdError, UnavailableError
from offerd.model.metrics import Family, Sample, Samples
from offerd.net.http import HttpError
from offerd.net.turn import Turn

FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 1.0  # Work waits for the next framework, so this is short.
LONGEST_PAUSE_AFTER_FAILED_START_SECONDS = 15.0
LOAD_SECONDS = 300.0  # A framework that is silent for so long at its start is killed.
SILENCE_SECONDS = 30.0  # The same, once it has started.
WAIT_FOR_START_SECONDS = 20.0
BRIEF_WAIT_FOR_START_SECONDS = 2.0  # Enough for a framework with little to load.
MAX_BACKLOG_BYTES = 32 << 20
BAD_GATEWAY = 502

UP = Family("offerd_jobs_framework_up", "gauge", "1 while the jobs framework takes calls, or has yet to be needed.")
RESTARTS = Family(
    "offerd_jobs_framework_restarts", "counter", "How often this leader has restarted the jobs framework."
)
JOBS = Family("offerd_jobs", "gauge", "Jobs that have not ended.", ("state",))
SERVICES = Family("offerd_services", "gauge", "Services.", ("state",))

log = structlog.get_logger()


class JobsProcess:
    def __init__(
        self,
        turn: Turn,
        config: Config,
        list_agents: Callable[[Callable[[list[bytes]], None]], None],
        kill: Callable[[str, list[str]], None],
    ) -> None:
        """`list_agents` calls back with what `Agents` holds."""
        self._turn, self._config, self._list_agents, self._kill = turn, config, list_agents, kill
        self._channel: Channel | None = None  # Set while the framework takes calls.
        self._failure: Failure | None = None  # Why the last framework ended, until another takes calls.
        self._has_news = asyncio.Event()  # Set while a call need not wait: it is either taken or refused.
        self._is_wanted = asyncio.Event()  # Set by the first call.
        self._has_begun = False
        self._numbers = count()
        self._open_calls: dict[int, asyncio.Future[Reply | None]] = {}
        self._heartbeat: Heartbeat | None = None  # The latest of the framework that runs.
        self._restarts = 0

    async def keep_running(self, delay: float = 0.0) -> NoReturn:
        """The first start is at the first call or, if work may be stored, after `delay` seconds at the latest."""
        may_have_work = self._config.zk or Path(os.fsdecode(self._config.work_dir), JOBS_FILE).exists()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(delay if may_have_work else None):
                await self._is_wanted.wait()
        self._has_begun, pause = True, FIRST_PAUSE_SECONDS
        while True:
            began = self._turn.loop.time()
            could_start = await self._run_once()
            if self._turn.loop.time() - began > SILENCE_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            pause = min(pause, LONGEST_PAUSE_SECONDS if could_start else LONGEST_PAUSE_AFTER_FAILED_START_SECONDS)
            await asyncio.sleep(pause)
            self._restarts, pause = self._restarts + 1, 2 * pause

    async def call(self, is_change: bool, path: str, given: bytes, claims: bytes, *, may_wait: bool = True) -> Reply:
        """The arguments are those of a `Call`. Raises `UnavailableError` only if the call has changed nothing."""
        seconds = WAIT_FOR_START_SECONDS if may_wait else BRIEF_WAIT_FOR_START_SECONDS
        channel = self._channel or await self._started(seconds)
        if channel.backlog > MAX_BACKLOG_BYTES:
            raise UnavailableError("The jobs framework is behind with its calls. Try again.")
        number = next(self._numbers)
        answered = self._open_calls[number] = asyncio.Future[Reply | None]()
        channel.send(Call(number, is_change, path, given, claims))
        try:
            if reply := await answered:
                return reply
        finally:
            self._open_calls.pop(number, None)
        if is_change:
            raise HttpError(BAD_GATEWAY, "The jobs framework stopped during this call, which may have taken effect.")
        raise UnavailableError("The jobs framework is restarting. Try again.")

    def metrics(self) -> Samples:
        heartbeat = self._heartbeat
        yield Sample("", heartbeat is not None or not self._has_begun, UP)
        yield Sample("", self._restarts, RESTARTS)
        for family, counts in ((JOBS, heartbeat.jobs), (SERVICES, heartbeat.services)) if heartbeat else ():
            yield from (Sample("", number, family, (state,)) for state, number in counts.items())

    async def _started(self, seconds: float) -> Channel:
        self._is_wanted.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_news.wait()
        if self._channel:
            return self._channel
        if self._failure:
            kind = OfferdError if self._failure.is_lasting else UnavailableError
            raise kind(f"The jobs framework is not running. {self._failure.reason}")
        raise UnavailableError("The jobs framework is starting. Try again.")

    async def _run_once(self) -> bool:
        """Return, once the framework has ended, whether it had come to take calls, or was killed on its way there."""
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                # In a session of its own, it does not get the Ctrl-C that is meant for the master.
                command = [sys.executable, "-P", "-m", "offerd.jobs"]
                process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
        except OSError as error:
            self._note_end(Failure(f"It cannot be started: {error.strerror}.", is_lasting=False))
            return False
        try:
            with contextlib.closing(await Channel.open(self._turn, ours)) as channel:
                failure = await self._converse(channel)
        finally:
            process.kill()
            has_started, self._channel, self._heartbeat = self._channel is not None, None, None
            if has_started:
                self._has_news.clear()
            while self._open_calls:
                self._answer(next(iter(self._open_calls)), None)
            status = await asyncio.to_thread(process.wait)
        self._note_end(failure or Failure(f"It ended with status {status}. See the master's log.", is_lasting=False))
        return has_started or (status < 0 and not failure)

    async def _converse(self, channel: Channel) -> Failure | None:
        channel.send(self._config)
        try:
            async with asyncio.timeout(LOAD_SECONDS) as silence:
                async for message in channel.messages():
                    match message:
                        case Reply():
                            self._answer(message.number, message)
                        case Heartbeat():
                            self._channel, self._failure, self._heartbeat = channel, None, message
                            self._has_news.set()
                            if not silence.expired():
                                silence.reschedule(self._turn.loop.time() + SILENCE_SECONDS)
                        case ListAgents():
                            self._list_agents(lambda listed: channel.send(Agents(listed)))
                        case Kill():
                            self._kill(message.framework_id, message.task_ids)
                        case Failure():
                            return message
        except TimeoutError:
            return Failure("It fell silent, and was killed.", is_lasting=False)
        except msgspec.DecodeError:
            return Failure("It is of another version of offerd than the master. Restart the master.", is_lasting=True)
        return None

    def _answer(self, number: int, reply: Reply | None) -> None:
        if (answered := self._open_calls.pop(number, None)) and not answered.cancelled():
            answered.set_result(reply)

    def _note_end(self, failure: Failure) -> None:
        log.error("the jobs framework has stopped, and will be started again", reason=failure.reason)
        self._failure = failure
        (self._has_news.set if failure.is_lasting else self._has_news.clear)()
