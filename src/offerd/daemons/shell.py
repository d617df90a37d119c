"""What master and agent both need around their cores: a port, a clock, a store, logs and signals."""

import asyncio
import contextlib
import ipaddress
import os
import resource
import signal
import socket
import subprocess
import time
import weakref
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, cast

import structlog
import uvloop

from offerd import __version__
from offerd.daemons import garbage
from offerd.daemons.access import Access
from offerd.daemons.flags.common import DaemonFlags
from offerd.daemons.logs import configure_logs
from offerd.daemons.tls import check_own_certificate, load_tls
from offerd.daemons.work_dir import claim_work_dir, publish_address, withdraw_address
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.parsers import ip_address
from offerd.model.services import Timer
from offerd.net.auth.http_authenticator import ConnectionLogin
from offerd.net.libprocess.transport import MessageTransport
from offerd.net.server.connection import Connection
from offerd.net.server.listener import Listener
from offerd.net.server.router import Router
from offerd.net.tls import Tls
from offerd.net.turn import Turn
from offerd.store.group_commit import GroupedStore
from offerd.store.sqlite import Database
from offerd.wire.codec import JSON
from offerd.wire.errors import WireError
from offerd.wire.proto import mesos_pb2 as pb

BACKLOG = 8192  # After a restart every agent connects at once.
DISCOVERY_SECONDS = 60
_STOPPED_BY_BUG = (
    "Stopped after an internal error ({}), which may have left a change half made. What was acknowledged is stored. "
    "Start the daemon again, and report the traceback in its log."
)

log = structlog.get_logger()


class LoopClock:
    def __init__(self, turn: Turn) -> None:
        self._turn, self._loop = turn, turn.loop
        self.time, self.monotonic = time.time, time.monotonic

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._turn.defer(callback)

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> Timer:
        return self._loop.call_later(delay, callback, *args)


class _TermClock(LoopClock):
    """Its timers end with the term, so that they neither act nor keep the core in memory."""

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._timers: weakref.WeakSet[Timer] = weakref.WeakSet()
        self._stopped = False

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> Timer:
        timer = self._loop.call_later(delay, callback, *args)
        if self._stopped:
            timer.cancel()
        else:
            self._timers.add(timer)
        return timer

    def stop(self) -> None:
        self._stopped = True
        for timer in list(self._timers):
            timer.cancel()


class Shell:
    """Add routes to `router` and handlers to `transport`, then `await serve()`.

    A master that is elected has no store of its own. It has a turn, clock, transport and store for each of its terms.
    """

    def __init__(
        self,
        flags: DaemonFlags,
        access: Access,
        actor: str,
        store_name: str | None,
        open_store: Callable[[Path], Database] = Database,
        adapt_tls: Callable[[Tls], Tls] = lambda tls: tls,
    ) -> None:
        self.flags = flags
        self.domain = _parse_domain(flags.domain)
        ip = _discover_ip(flags.ip_discovery_command) if flags.ip_discovery_command else flags.ip
        access.listen_on(ip)
        self.tls = adapt_tls(tls) if (tls := load_tls(flags)) else None
        self._socket = _bind(ip, flags.port)
        self._lock = claim_work_dir(flags.work_dir)
        self.ip = flags.advertise_ip or _own_address(ip)
        self.hostname = flags.hostname or (socket.getfqdn(self.ip) if flags.hostname_lookup else self.ip)
        if self.tls:
            check_own_certificate(self.tls, self.ip, self.hostname)
            if actor == "master" and not flags.hostname and self.tls.objection_to(self.hostname):
                self.hostname = self.ip  # Callers are redirected to it.
        self._access, access.authenticator.hostname = access, self.hostname
        self.port = flags.advertise_port or self._socket.getsockname()[1]
        self.pid = f"{actor}@{self.ip}:{self.port}"
        self.loop = asyncio.get_running_loop()
        self.loop.set_exception_handler(self._on_bug)
        self.turn = Turn(self.loop)
        self.clock = LoopClock(self.turn)
        self.transport = MessageTransport(self.turn, self.pid, self.tls, access.limits)
        self.router = Router(actor, self.transport.receive, access.guard)
        self._database = open_store(flags.work_dir / store_name) if store_name else None
        if self._database:
            self.store = GroupedStore(self._database, self.stop)
        self._stopped: asyncio.Future[OfferdError | None] = self.loop.create_future()
        self._chores: set[asyncio.Task[None]] = set()

    def run_in_background(self, chore: Coroutine[Any, Any, None]) -> None:
        """The chore is cancelled when the daemon stops, and the daemon stops if the chore raises."""
        self._chores.add(task := self.loop.create_task(chore))
        task.add_done_callback(self._on_chore_done)

    async def serve(self, on_serving: Callable[[], object] = lambda: None) -> None:
        """Return after SIGTERM, SIGINT or `stop()`. Raise what `stop` was given."""
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, self.stop)
        server = Listener(self._socket, self.tls, self._access.limits, self._accept)
        publish_address(self.flags.work_dir, f"{self.ip}:{self.port}")
        log.info("serving", pid=self.pid, work_dir=str(self.flags.work_dir), version=__version__)
        on_serving()
        self.run_in_background(garbage.keep_collecting())
        failure = await self._stopped
        for chore in self._chores:
            chore.cancel()
        log.info("stopping", reason=str(failure or "asked to"))
        server.close()
        with contextlib.suppress(OSError, OfferdError):  # The next start removes the file, or says why not.
            withdraw_address(self.flags.work_dir)
        if failure:
            raise failure
        if self._database:
            await self.store.close()
            self._database.close()

    def _accept(self) -> Connection:
        return Connection(ConnectionLogin(self._access.authenticator, self.router.__call__).enter, self._access.limits)

    def begin_term(self, store: GroupedStore, leads: Callable[[], bool]) -> None:
        """Nothing is answered or sent once `leads()` is false."""
        self.store, self.turn = store, Turn(self.loop, leads)
        self.clock, self.transport = (
            _TermClock(self.turn),
            MessageTransport(self.turn, self.pid, self.tls, self._access.limits),
        )
        self.router.start_over(self.transport.receive, leads)

    def end_term(self) -> None:
        """Fall silent, and leave the connections to `cut_off_peers`."""
        self._fall_silent()
        self.transport.handle_exits(lambda address: None)
        cast(_TermClock, self.clock).stop()

    def cut_off_peers(self) -> None:
        """After a term, so that they look for the leader again."""
        for link in self.transport.links.values():
            link.outbox.abort()
        for connection in self._access.limits.connections.holders():
            if isinstance(connection, Connection):  # The others are still being accepted.
                connection.reset()
        del self.store, self.turn, self.clock, self.transport

    def stop(self, error: OfferdError | None = None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(error)

    def _on_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An exception that nobody expected may have left a change half made, so the daemon stops as if it crashed."""
        error = context.get("exception")
        # asyncio also reports here a background read or dial that failed after its caller had left.
        was_expected = "future" in context and isinstance(error, OSError | OfferdError)
        if error and not was_expected:
            self._fall_silent()  # At once, so that nothing of that change is stored or sent.
            self.stop(OfferdError(_STOPPED_BY_BUG.format(type(error).__name__)))
        log.error(context["message"], exc_info=error)

    def _fall_silent(self) -> None:
        if hasattr(self, "turn"):  # A master has none between two terms.
            self.turn.may_act = lambda: False
        if hasattr(self, "store"):
            self.store.abandon()

    def _on_chore_done(self, chore: asyncio.Task[None]) -> None:
        self._chores.discard(chore)
        if not chore.cancelled() and (error := chore.exception()):
            if isinstance(error, OfferdError):
                self.stop(error)
            else:
                self._on_bug(self.loop, {"message": "background work failed", "exception": error})


def run_daemon(flags: DaemonFlags, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Prepare the process, and run `main`, which makes a `Shell` and serves."""
    configure_logs("ERROR" if flags.quiet else flags.logging_level, flags.log_format)
    if flags.ignored:
        log.warning("these flags of Mesos have no effect in offerd", flags=",".join(flags.ignored))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    garbage.freeze_survivors()
    uvloop.run(main())


def _discover_ip(command: str) -> str:
    try:
        return ip_address(subprocess.check_output(command, shell=True, text=True, timeout=DISCOVERY_SECONDS).strip())
    except (subprocess.SubprocessError, ValueError) as error:
        raise InvalidError(f"Bad --ip_discovery_command: {error}") from None


def _bind(ip: str, port: int) -> socket.socket:
    try:
        return socket.create_server((ip, port), backlog=BACKLOG)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise OfferdError(f"Cannot listen on {ip}:{port}: {cause}. Choose another --ip or --port.") from None


def _own_address(ip: str) -> str:
    if not ipaddress.ip_address(ip).is_unspecified:
        return ip
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        raise OfferdError("This machine's name has no address. Say which to use, with --advertise_ip.") from None


def _parse_domain(text: str | None) -> pb.DomainInfo | None:
    if text is None:
        return None
    try:
        domain = JSON.parse(pb.DomainInfo, text.encode())
    except WireError as error:
        raise InvalidError(f"Bad --domain: {error}") from None
    if not domain.HasField("fault_domain"):
        raise InvalidError('Bad --domain: write {"fault_domain":{"region":{"name":"R"},"zone":{"name":"Z"}}}')
    return domain
