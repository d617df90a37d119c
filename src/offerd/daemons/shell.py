"""What master and agent both need around their cores: a port, a clock, a store, logs and signals."""

import asyncio
import contextlib
import errno
import ipaddress
import resource
import signal
import socket
import subprocess
import time
import weakref
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import structlog
import uvloop

from offerd import __version__
from offerd.daemons import garbage
from offerd.daemons.access import Access
from offerd.daemons.audit_log import FILE_NAME, audit_log
from offerd.daemons.flags.common import DaemonFlags
from offerd.daemons.tls import check_own_certificate, keep_renewing, load_tls
from offerd.daemons.work_dir import claim_work_dir, publish_address, withdraw_address
from offerd.model.errors import InvalidError, InvariantError, OfferdError, UnavailableError
from offerd.model.parsers import ip_address
from offerd.model.services import Timer
from offerd.net.auth.http_authenticator import ConnectionLogin
from offerd.net.callers import Caller
from offerd.net.http import Answer, Handler, Request
from offerd.net.libprocess.transport import MessageTransport
from offerd.net.server.connection import Connection
from offerd.net.server.listener import Listener, open_port
from offerd.net.server.router import Router
from offerd.net.tls import Tls
from offerd.net.turn import Turn
from offerd.store.group_commit import GroupedStore
from offerd.store.sqlite import Database
from offerd.wire.cache import expire_caches
from offerd.wire.codec import JSON
from offerd.wire.errors import WireError
from offerd.wire.proto import mesos_pb2 as pb

CACHE_SECONDS = 60
DISCOVERY_SECONDS = 60
_STOPPED_BY_BUG = (
    "Stopped after an internal error ({}), which may have left a change half made. What was acknowledged is stored. "
    "Start the daemon again, and report the traceback in its log."
)

log = structlog.get_logger()


class LoopClock:
    """The `Clock` of a real daemon."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._loop = turn, turn.loop
        self.time, self.monotonic = time.time, time.monotonic

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._turn.defer(callback)

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> Timer:
        return self._loop.call_later(delay, callback, *args)


class _TermClock(LoopClock):
    """A clock whose timers end with the master's term, so that they neither act nor keep the core in memory."""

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


@dataclass(frozen=True)
class _Term:
    """The services of one core, which last as long as it runs."""

    turn: Turn
    clock: LoopClock
    transport: MessageTransport
    store: GroupedStore
    work: list[asyncio.Task[None]] = field(default_factory=list)

    def silence(self) -> None:
        for task in self.work:
            task.cancel()
        self.turn.silence()
        self.store.abandon()


class Shell:
    """A daemon's port and services. Add routes to `router` and handlers to `transport`, then `await serve()`.

    With a `store_name`, the daemon has one term for its whole life. Without one, it is a master that stands for
    election, and has a turn, clock, transport and store only between `begin_term` and `cut_off_peers`.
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
        try:
            self._socket = open_port(ip, flags.port, access.limits)
        except OSError as error:
            remedy = "Choose another --ip or --port"
            if error.errno == errno.EADDRINUSE:
                remedy = "Stop what listens there, or choose another --port"
            raise OfferdError(f"Cannot listen on {ip}:{flags.port}: {error.strerror}. {remedy}.") from None
        self._lock = claim_work_dir(flags.work_dir)
        audit_log.write_to(flags.audit_log or flags.work_dir / FILE_NAME, flags.audit_log_size)
        self.ip = flags.advertise_ip or _own_address(ip)
        self.hostname = flags.hostname or (socket.getfqdn(self.ip) if flags.hostname_lookup else self.ip)
        if self.tls:
            check_own_certificate(self.tls, self.ip, self.hostname)
            if actor == "master" and not flags.hostname and self.tls.objection_to(self.hostname):
                self.hostname = self.ip  # Callers are redirected to this name, so the certificate must have it.
        self._limits, is_on_loopback = access.limits, ipaddress.ip_address(ip).is_loopback
        self._authenticator = replace(access.authenticator, hostname=self.hostname, is_on_loopback=is_on_loopback)
        self.port = flags.advertise_port or self._socket.getsockname()[1]
        self.pid = f"{actor}@{self.ip}:{self.port}"
        own_ip = "127.0.0.1" if ipaddress.ip_address(ip).is_unspecified else ip
        # How this machine reaches the port, whatever address is advertised.
        self.own_url = f"{'https' if self.tls else 'http'}://{own_ip}:{self._socket.getsockname()[1]}"
        self.loop = asyncio.get_running_loop()
        self.loop.set_exception_handler(self._on_bug)
        self._database = open_store(flags.work_dir / store_name) if store_name else None
        self._term: _Term | None = None
        if self._database:
            self._term = self._new_term(LoopClock, Turn(self.loop), GroupedStore(self._database, self.stop))
        self.router = Router(actor, self.transport.receive if self._term else _refuse_message, access.guard)
        self._route = self.router.__call__  # Bound once, for all connections.
        self._stopped: asyncio.Future[OfferdError | None] = self.loop.create_future()
        self._background: set[asyncio.Task[None]] = set()
        self.count_records: Callable[[], int] = _no_records  # For `garbage`. A core may set it, for its term.

    @property
    def turn(self) -> Turn:
        return self._current_term().turn

    @property
    def clock(self) -> LoopClock:
        return self._current_term().clock

    @property
    def transport(self) -> MessageTransport:
        return self._current_term().transport

    @property
    def store(self) -> GroupedStore:
        return self._current_term().store

    def run_in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The work is cancelled when the daemon stops, and the daemon stops if the work raises."""
        self._background.add(task := self.loop.create_task(work))
        task.add_done_callback(self._on_work_done)
        return task

    def run_for_term(self, work: Coroutine[Any, Any, None]) -> None:
        """Like `run_in_background`, but the work is also cancelled when the term ends."""
        self._current_term().work.append(self.run_in_background(work))

    async def serve(self, on_serving: Callable[[], object] = lambda: None) -> None:
        """Return after SIGTERM, SIGINT or `stop()`. Raise what `stop` was given."""
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.add_signal_handler(number, self.stop)
        server = Listener(self._socket, self.tls, self._limits, self._new_handler)
        publish_address(self.flags.work_dir, f"{self.ip}:{self.port}")
        log.info("serving", pid=self.pid, work_dir=str(self.flags.work_dir), version=__version__)
        on_serving()
        self.run_in_background(garbage.keep_collecting(lambda: self.count_records()))
        self.run_in_background(keep_expiring_caches())
        if self.tls:
            self.run_in_background(keep_renewing(self.tls, self.flags, self.ip, self.hostname))
        failure = await self._stopped
        for work in self._background:
            work.cancel()
        log.info("stopping", reason=str(failure or "asked to"))
        server.close()
        with contextlib.suppress(OSError, OfferdError):  # The next start removes the file, or says why not.
            withdraw_address(self.flags.work_dir)
        if failure:
            raise failure
        if self._database:
            await self.store.close()
            self._database.close()

    def begin_term(self, store: GroupedStore, leads: Callable[[], bool]) -> None:
        """Give an elected master new services. Nothing is answered or sent once `leads()` is false."""
        self._term = self._new_term(_TermClock, Turn(self.loop, leads), store)
        self.router.start_over(self.transport.receive, leads)

    def end_term(self) -> None:
        """Stop sending, storing and running timers. The connections stay open until `cut_off_peers`."""
        self._current_term().silence()
        self.transport.handle_exits(lambda address: None)
        cast(_TermClock, self.clock).stop()

    def cut_off_peers(self) -> None:
        """Close every connection after a term, so that peers look for the leader again."""
        for link in self.transport.links.values():
            link.outbox.abort()
        for connection in self._connections():
            connection.reset()
        self._term, self.count_records = None, _no_records

    def end_sessions(self, is_ended: Callable[[Caller], bool]) -> None:
        """Close these callers' connections, and with them their streams and sessions."""
        for connection in self._connections():
            if connection.caller and is_ended(connection.caller):
                connection.reset()

    def stop(self, error: OfferdError | None = None) -> None:
        if not self._stopped.done():
            self._stopped.set_result(error)

    def _on_bug(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An exception that nobody expected may have left a change half made, so the daemon stops as if it crashed."""
        error = context.get("exception")
        if is_bug(context):
            if self._term:
                self._term.silence()  # At once, so that nothing of that change is stored or sent.
            self.stop(OfferdError(_STOPPED_BY_BUG.format(type(error).__name__)))
        log.error(context["message"], exc_info=error)

    def _connections(self) -> list[Connection]:
        return cast("list[Connection]", self._limits.connections.holders())

    def _new_handler(self) -> Handler:
        return ConnectionLogin(self._authenticator, self._route).enter

    def _new_term(self, clock: type[LoopClock], turn: Turn, store: GroupedStore) -> _Term:
        return _Term(turn, clock(turn), MessageTransport(turn, self.pid, self.tls, self._limits), store)

    def _current_term(self) -> _Term:
        if self._term is None:
            raise InvariantError("a master that does not lead has no core to serve")
        return self._term

    def _on_work_done(self, work: asyncio.Task[None]) -> None:
        self._background.discard(work)
        if not work.cancelled() and (error := work.exception()):
            if isinstance(error, OfferdError):
                self.stop(error)
            else:
                self._on_bug(self.loop, {"message": "background work failed", "exception": error})


def run_daemon(flags: DaemonFlags, main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Prepare the process, and run `main`, which makes a `Shell` and serves. The caller has set up the log."""
    if flags.ignored:
        log.warning("these settings of Mesos have no effect in offerd", flags=",".join(flags.ignored))
    for name, difference in flags.differences().items():
        log.warning("a flag does not have its full effect", flag=name, reason=difference)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    garbage.freeze_survivors()
    garbage.reuse_large_blocks()
    uvloop.run(main())


def is_bug(context: dict[str, Any]) -> bool:
    """asyncio also reports to its exception handler a background read or dial that failed after its caller had left."""
    error = context.get("exception")
    return bool(error) and not ("future" in context and isinstance(error, OSError | OfferdError))


async def keep_expiring_caches() -> None:
    while True:
        await asyncio.sleep(CACHE_SECONDS)
        expire_caches()


def _no_records() -> int:
    return 0


def _refuse_message(request: Request) -> Answer:
    raise UnavailableError("No leader elected")


def _discover_ip(command: str) -> str:
    try:
        return ip_address(subprocess.check_output(command, shell=True, text=True, timeout=DISCOVERY_SECONDS).strip())
    except (subprocess.SubprocessError, ValueError) as error:
        raise InvalidError(f"Bad --ip_discovery_command: {error}") from None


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
