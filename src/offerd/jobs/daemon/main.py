"""`python -m offerd.jobs`, which a master starts with its end of their channel as standard input."""

import asyncio
import ctypes
import os
import random
import signal
import socket
import stat
import sys
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import msgspec
import structlog
import uvloop

from offerd.client.racing import race
from offerd.daemons import garbage
from offerd.daemons.logs import configure_logs
from offerd.daemons.master.jobs.channel import (
    HEARTBEAT_SECONDS,
    Agents,
    Call,
    Channel,
    Config,
    Failure,
    Heartbeat,
    Kill,
    Message,
)
from offerd.daemons.shell import LoopClock, is_bug, keep_expiring_caches
from offerd.jobs.core import JobsCore
from offerd.jobs.daemon.bugs import call_core
from offerd.jobs.daemon.calls import Calls
from offerd.jobs.daemon.links import AgentLister, MasterLink
from offerd.jobs.daemon.storage import open_backend
from offerd.jobs.state.world import World
from offerd.model.errors import OfferdError, UnavailableError
from offerd.model.listings.jobs import JobState, ServiceState
from offerd.net.turn import Turn
from offerd.store.group_commit import GroupedStore, StoreError

_PR_SET_PDEATHSIG = 1

log = structlog.get_logger()


def main() -> None:
    if not stat.S_ISSOCK(os.fstat(0).st_mode):
        sys.exit("The jobs framework is started by 'offerd master' and 'offerd local', and not by hand.")
    # However busy it is, the framework must not outlive its master, whose port and store the next master takes.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    configure_logs("INFO", "logfmt")  # Until the master has spoken. structlog's own form shows variables, with secrets.
    garbage.freeze_survivors()
    uvloop.run(_run())


async def _run() -> NoReturn:
    turn = Turn(asyncio.get_running_loop())
    channel = await Channel.open(turn, socket.socket(fileno=os.dup(0)))
    turn.loop.set_exception_handler(partial(_on_bug, channel))
    try:
        messages = channel.messages()
        if isinstance(config := await anext(messages, None), Config):
            configure_logs(config.logging_level, config.log_format)
            await _serve(config, turn, channel, messages)
    except OfferdError as error:
        _fail(channel, error)
    except Exception as error:
        _on_bug(channel, turn.loop, {"message": "the jobs framework failed", "exception": error})
    os._exit(0)


async def _serve(config: Config, turn: Turn, channel: Channel, messages: AsyncIterator[Message]) -> None:
    """Return once the master has gone."""
    async with open_backend(config) as backend:
        store, lister = GroupedStore(backend, partial(_fail, channel)), AgentLister(config, channel)
        subscribe = partial(MasterLink, config)
        world = World(
            LoopClock(turn), store, random.random, subscribe, lister.ask, lambda *ids: channel.send(Kill(*ids))
        )
        core = call_core(_load, world, channel)
        log.info("the jobs framework has started", pid=os.getpid(), unended_jobs=len(core.queue.unended))
        calls = Calls(core, channel.send)

        async def receive() -> None:
            async for message in messages:
                if isinstance(message, Call):
                    call_core(calls.begin, message)
                elif isinstance(message, Agents):
                    await lister.receive(message)

        await race(receive(), _keep_beating(core, channel), garbage.keep_collecting(), keep_expiring_caches())


def _load(world: World, channel: Channel) -> JobsCore:
    try:
        return JobsCore(world)
    except OfferdError as error:
        _fail(channel, error)
    except msgspec.DecodeError as error:
        _fail(channel, StoreError(f"A record of the jobs store cannot be read: {error}. Restore it from a backup."))


async def _keep_beating(core: JobsCore, channel: Channel) -> NoReturn:
    while True:
        jobs = Counter(map(attrgetter("stored.state"), core.queue.unended.values()))
        services = Counter(it.condition for it in core.services.by_name.values())
        states = JobState.WAITING, JobState.RUNNING
        channel.send(Heartbeat({it.value: jobs[it] for it in states}, {it.value: services[it] for it in ServiceState}))
        await asyncio.sleep(HEARTBEAT_SECONDS)


def _on_bug(channel: Channel, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    log.error(context["message"], exc_info=context.get("exception"))
    if is_bug(context):
        cause = f"It had an internal error ({type(context['exception']).__name__})"
        _fail(channel, UnavailableError(f"{cause}. Report the traceback in the master's log."))


def _fail(channel: Channel, error: OfferdError) -> NoReturn:
    """Exit at once, so that nothing of a change that is half made is stored or sent."""
    channel.send(Failure(str(error), is_lasting=not isinstance(error, UnavailableError)))
    channel.close()
    os._exit(1)
