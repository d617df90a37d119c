"""libprocess: one-way messages between processes named `name@ip:port`, each message an HTTP POST.

A message is answered by another message, on a link that the answering side opens. A link that closes or cannot be
opened is how a peer's exit is noticed.
"""

import asyncio
import contextlib
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeAlias, TypeVar
from urllib.parse import unquote

import structlog
from google.protobuf.message import Message
from msgspec.structs import replace

from offerd.model.errors import ForbiddenError, InvalidError, NotFoundError, OfferdError, UnavailableError
from offerd.model.services import address_of, host_of
from offerd.net.accounts import CallerAccount, SharedPool
from offerd.net.http import ACCEPTED, Answer, HttpError, Request, Response
from offerd.net.libprocess.link import CONNECT_SECONDS, ExitHandler, Link, LinkOwner, MessageHandler
from offerd.net.libprocess.ordering import LinkOrder
from offerd.net.limits import ServerLimits
from offerd.net.tls import Tls
from offerd.net.turn import Outbox, Turn
from offerd.wire.cache import BoundedCache, cached, no_size
from offerd.wire.errors import WireError
from offerd.wire.steps import Job, Slice

T = TypeVar("T")

CACHED_PIDS_PER_LINK = 256
REMEMBERED_FAILURES = 10_000
SLICE_SECONDS = 0.01
MAX_PROBE_BYTES = 4096
MAX_WAITING = 100_000  # First messages whose senders are being called back. After a restart every agent sends one.
BYTES_PER_WAITING = 64 << 10  # A first message that is larger counts as several.

Authorizer: TypeAlias = Callable[[Request, str], object]  # Raises unless the request may come from this pid.

_PID = re.compile(r"([!-~]{1,255})@([A-Za-z0-9._-]{1,255}):([0-9]{1,5})")
_STATUS = re.compile(rb"HTTP/1\.1 ([0-9]{3}) ")

_CANNOT_CALL_BACK = (
    "cannot call back a peer, so it is not admitted: open its port to this machine, or have it give an address that "
    "is reachable from here (LIBPROCESS_ADVERTISE_IP for a scheduler, --advertise_ip for an agent)"
)
_TOO_MANY_WAITING = "Too many peers wait to be called back, and this caller has the most; try again"

_length: Callable[[int], bytes] = cached(b"%d\r\n\r\n".__mod__, size=no_size)

log = structlog.get_logger()


class Actor:
    """One process of a daemon: a name that messages are sent to and from."""

    def __init__(self, transport: "MessageTransport", pid: str) -> None:
        self.pid, self._transport = pid, transport
        self.handlers: dict[str, MessageHandler] = {}
        headers = (
            f" HTTP/1.1\r\nUser-Agent: libprocess/{pid}\r\nLibprocess-From: {pid}\r\n"
            "Connection: Keep-Alive\r\nHost: \r\nContent-Length: "
        )
        self._head: Callable[[str], bytes] = cached(lambda name: f"{name}{headers}".encode())

    def send(self, pid: str, name: str, body: bytes, may_wait: bool = False) -> None:
        outbox, start = self._transport.targets.get(pid) or self._transport.add_target(pid)
        outbox.write(b"".join((start, self._head(name), _length(len(body)), body)), may_wait)

    def tell(self, pid: str, message: Message) -> None:
        self.send(pid, message.DESCRIPTOR.full_name, message.SerializeToString())


class MessageTransport(Actor):
    """The daemon's main actor, which sends and receives all its messages, and is the `Mailer` of its core."""

    def __init__(self, turn: Turn, pid: str, tls: Tls | None = None, limits: ServerLimits | None = None) -> None:
        super().__init__(self, pid)
        self._link_owner = LinkOwner(turn, host_of(pid), tls, limits or ServerLimits(), self._opened, self._lost)
        self._on_exit: ExitHandler = lambda address: None
        self.links: dict[str, Link] = {}
        self.targets: dict[str, tuple[Outbox, bytes]] = {}  # For each pid, with the start of a request to it.
        self._turn = turn
        self._actors: dict[str, Actor] = {pid: self}
        self._failures: dict[str, str] = {}  # What was last logged of each address that cannot be reached.
        self._ready_links: deque[Link] = deque()  # Links that have opened, and have first messages waiting.
        self._waiting = SharedPool(MAX_WAITING, self._drop_waiting)
        self._order = LinkOrder(time.monotonic)
        self._authorizers: Mapping[str, Authorizer] | None = None
        self._unhandled: Authorizer = _allow_all
        self.receiving: Request | None = None  # While a handler runs, the request that brought its message.
        # A handler sets this to have its connection read no further until then.
        self.pause_reading_until: Awaitable[object] | None = None
        self._routes = BoundedCache(self._route)

    def handle(self, handlers: Mapping[str, MessageHandler]) -> None:
        """Add handlers, by the full name of each message's type. A handler refuses by raising an `OfferdError`."""
        self.handlers.update(handlers)
        self._routes.clear()

    def handle_exits(self, on_exit: ExitHandler) -> None:
        """Call `on_exit` with the address of each link that is lost."""
        self._on_exit = on_exit

    def authorize(self, authorizers: Mapping[str, Authorizer], unhandled: Authorizer) -> None:
        """Refuse each message that has a handler, in any actor, unless its authorizer passes it."""
        for name in {name for actor in self._actors.values() for name in actor.handlers}.difference(authorizers):
            log.error("a message has no rule of access, so everyone is refused", message=name)
        self._authorizers, self._unhandled = authorizers, unhandled
        self._routes.clear()

    def spawn(self, name: str, handlers: Mapping[str, MessageHandler]) -> Actor:
        """Start another actor at this address."""
        actor = Actor(self, f"{name}@{address_of(self.pid)}")
        actor.handlers.update(handlers)
        self._actors[actor.pid] = actor
        return actor

    def terminate(self, actor: Actor) -> None:
        self._actors.pop(actor.pid, None)
        actor.handlers.clear()  # The handlers and the actor's owner refer to each other.
        self._routes.clear()

    def receive(self, request: Request) -> Answer:
        if request.method != b"POST":
            raise HttpError(405, "A libprocess message must be a POST", Allow="POST")
        headers = request.headers
        named = headers.get(b"libprocess-from") or headers.get(b"user-agent", b"").partition(b"/")[2]
        if (sender := named.strip().decode("utf-8", "replace")) not in self.targets:
            validate_pid(sender)
        try:
            authorize, handler = self._routes[request.target]
            self.receiving = request
            authorize(request, sender)
            if request.authorize_only:
                return ACCEPTED
            if not self._order.admits(sender, request.connection, request.target):
                request.transport.close()
                raise HttpError(409, "This connection is older than the one on which its sender last registered")
            request.peer.is_writing = True
            handler(sender, request.body)
        except (OfferdError, WireError) as error:
            _log_refusal(request.path, sender, error)
            raise
        finally:
            self.receiving, hold, self.pause_reading_until = None, self.pause_reading_until, None
        return ACCEPTED if hold is None else _accept_after(hold)

    def receive_again(self, request: Request) -> None:
        """Handle a message that its authorizer had put off."""
        request.authorize_only = False
        with contextlib.suppress(OfferdError, WireError):  # The refusal has been logged.
            if self._turn.may_act():
                self.receive(request)

    def backlog(self, pid: str) -> int:
        """Bytes that wait to be written to the pid's address."""
        link = self.links.get(address_of(pid))
        return link.outbox.backlog if link else 0

    def link(self, pid: str) -> None:
        self.link_to(address_of(pid))

    def unlink(self, pid: str) -> None:
        """Close the link to the pid's address, unless something else watches it or waits for it."""
        if (link := self.links.get(address_of(pid))) and not link.watchers and not link.waiting:
            del self.links[link.address]
            self._forget_pids(link)
            link.close()

    def watch(self, pid: str, on_exit: ExitHandler) -> None:
        """Link, and call back once when that link is lost."""
        if on_exit not in (link := self.link_to(address_of(pid))).watchers:
            link.watchers += (on_exit,)

    def once_linked(self, handler: MessageHandler) -> MessageHandler:
        """Wrap the handler of a peer's first message, so that it runs once an answer can be sent, or not at all."""

        def handle(sender: str, body: bytes) -> None:
            link = self.link_to(address_of(sender))
            if sender not in self.targets:  # `receive` has validated it.
                self._add_target(link, sender)
            if link.is_open and not link.waiting:
                handler(sender, body)
                return
            request = self.receiving
            assert request
            if sender in link.waiting:
                self._take_waiting(link, sender)
            if not self._waiting.take(request.peer.account, (link, sender), 1 + len(body) // BYTES_PER_WAITING):
                raise UnavailableError(_TOO_MANY_WAITING)
            link.waiting[sender] = (handler, request)

        return handle

    async def is_running(self, pid: str, account: CallerAccount) -> bool:
        """Probe for an actor. libprocess answers 202 for an actor that it has, and 404 for a made-up name."""
        (actor, _, address), answers, done = pid.rpartition("@"), bytearray(), asyncio.Event()

        def on_answers(data: bytes) -> None:
            answers.extend(data)
            if len(_STATUS.findall(answers)) > 1 or len(answers) > MAX_PROBE_BYTES:
                done.set()

        owner = replace(self._link_owner, on_open=lambda _: None, on_lost=lambda *_: done.set(), on_answers=on_answers)
        link = Link(owner, address)
        link.charge(account)
        for name in (actor, f"not-{actor}"):
            link.outbox.write(b"POST /%b/%b%b" % (name.encode(), self._head("offerd.Probe"), _length(0)))
        timer = self._turn.loop.call_later(CONNECT_SECONDS, done.set)
        try:
            await done.wait()
        finally:
            timer.cancel()
            link.abort("")
        return _STATUS.findall(answers) == [b"202", b"404"]

    def link_to(self, address: str) -> Link:
        if (link := self.links.get(address)) is None:
            link = self.links[address] = Link(self._link_owner, address)
            if self.receiving:
                link.charge(self.receiving.peer.account)
        return link

    def add_target(self, pid: str) -> tuple[Outbox, bytes]:
        return self._add_target(self.link_to(address_of(validate_pid(pid))), pid)

    def _add_target(self, link: Link, pid: str) -> tuple[Outbox, bytes]:
        if len(link.pids) >= CACHED_PIDS_PER_LINK:
            self._forget_pids(link)
        link.pids += (pid,)
        target = self.targets[pid] = link.outbox, b"POST /%b/" % pid.rpartition("@")[0].encode()
        return target

    def _forget_pids(self, link: Link) -> None:
        for pid in link.pids:
            del self.targets[pid]
        link.pids = ()

    def _opened(self, link: Link) -> None:
        self._failures.pop(link.address, None)
        if link.waiting:
            if not self._ready_links:
                self._turn.defer(self._handle_waiting)
            self._ready_links.append(link)

    def _handle_waiting(self) -> None:
        """Handle a slice of the waiting messages. After a failover, thousands of links open in one turn."""
        try:
            Slice(time.monotonic, SLICE_SECONDS).run(self._waiting_messages())
        finally:
            self.receiving = None
            if self._ready_links:
                self._turn.defer(self._handle_waiting)

    def _waiting_messages(self) -> Job:
        links = self._ready_links
        while links:
            if (link := links[0]).waiting and link.is_open:
                sender = next(reversed(link.waiting))
                handler, self.receiving = self._take_waiting(link, sender)
                try:
                    handler(sender, self.receiving.body)
                except (OfferdError, WireError) as error:
                    _log_refusal(self.receiving.path, sender, error)
            if not (link.waiting and link.is_open):
                links.popleft()
            yield None

    def _take_waiting(self, link: Link, sender: str) -> tuple[MessageHandler, Request]:
        handler, request = link.waiting.pop(sender)
        if not link.waiting:
            link.waiting.clear()  # This frees its table.
        self._waiting.release(request.peer.account, (link, sender))
        return handler, request

    def _drop_waiting(self, place: tuple[Link, str]) -> None:
        link, sender = place
        _log_refusal(link.waiting.pop(sender)[1].path, sender, UnavailableError(_TOO_MANY_WAITING))

    def _lost(self, link: Link, failure: str) -> None:
        """Peers retry without end, so a failure to connect is logged once."""
        event = _CANNOT_CALL_BACK if link.waiting else "cannot connect to a peer"
        if failure and self._failures.get(link.address) not in (event, _CANNOT_CALL_BACK):
            if len(self._failures) >= REMEMBERED_FAILURES:
                self._failures.clear()
            self._failures[link.address] = event
            log.warning(event, address=link.address, reason=failure)
        for sender in list(link.waiting):
            self._take_waiting(link, sender)
        if self.links.get(link.address) is link:
            del self.links[link.address]
            self._forget_pids(link)
            for on_exit in [*link.watchers, self._on_exit]:
                on_exit(link.address)

    def _route(self, target: bytes) -> tuple[Authorizer, MessageHandler]:
        actor_name, _, name = unquote(target.decode(errors="replace")).removeprefix("/").partition("/")
        actor = self._actors.get(f"{actor_name}@{address_of(self.pid)}")
        if actor is None:
            raise NotFoundError(f"There is no process {actor_name!r} here; this is {self.pid}")
        if name not in actor.handlers:
            return self._unhandled, partial(_drop, name)
        if self._authorizers is not None and name not in self._authorizers:
            raise ForbiddenError(f"The message {name} has no rule of access")
        return self._authorizers[name] if self._authorizers else _allow_all, actor.handlers[name]


def validate_pid(pid: str) -> str:
    if not (match := _PID.fullmatch(pid)) or not 0 < int(match[3]) < 1 << 16:
        raise InvalidError(f"{pid!r} is not a libprocess pid, which looks like name@127.0.0.1:5051")
    return pid


def by_full_name(by_kind: Mapping[type[Message], T]) -> dict[str, T]:
    return {kind.DESCRIPTOR.full_name: value for kind, value in by_kind.items()}


async def _accept_after(hold: Awaitable[object]) -> Response:
    await hold
    return ACCEPTED


def _allow_all(request: Request, sender: str) -> None:
    """The authorizer of a transport that has been given none."""


def _log_refusal(name: str, sender: str, error: Exception) -> None:
    """Mesos's senders discard the response, so the log is the only place where anyone will see this."""
    log.warning("refused a message", message=name, sender=sender, reason=str(error))


def _drop(name: str, sender: str, body: bytes) -> None:
    log.warning("dropped a message of a type that is not handled", message=name, sender=sender)
