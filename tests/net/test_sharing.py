"""A caller that uses something up hurts only itself. Each address of a trusted user counts as a caller."""

import asyncio
import contextlib
import os
import socket
import types

import pytest
import uvloop

from offerd.model.access.credentials import Credential
from offerd.model.access.evaluator import Evaluator
from offerd.net import accounts, turn
from offerd.net.accounts import MAX_READS, SLICE_SECONDS, CallerAccount, SharedPool
from offerd.net.auth import cram_md5
from offerd.net.auth.http_authenticator import ConnectionLogin, HttpAuthenticator, Requirement
from offerd.net.callers import Realm
from offerd.net.http import OK, Response
from offerd.net.libprocess import sender_bindings, transport
from offerd.net.limits import ServerLimits
from offerd.net.server import connection
from offerd.net.server.listener import Listener
from offerd.net.server.router import Router
from offerd.net.turn import Turn
from offerd.wire.proto import internal_pb2 as internal

SERVER, HOG, OTHER = "127.0.0.1", "127.0.0.2", "127.0.0.3"
MB = 1 << 20


def get(path):
    return b"GET /%b HTTP/1.1\r\n\r\n" % path


def message(name, sender, body=b""):
    head = f"POST /actor/{name} HTTP/1.1\r\nLibprocess-From: {sender}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


class Server(contextlib.ExitStack):
    """`served` has the address of each request, and of each step of a read, in order."""

    def __init__(self, is_trusted=True, **limits):
        super().__init__()
        self.loop, self.listener = asyncio.get_running_loop(), socket.create_server((SERVER, 0), backlog=1024)
        self.limits = ServerLimits(trusted_users=[os.geteuid()] * is_trusted, **limits)
        self.port, self.served, self.reading = self.listener.getsockname()[1], [], 0
        self.transport = transport.MessageTransport(Turn(self.loop), f"actor@{SERVER}:{self.port}", None, self.limits)
        self.router = Router("actor", self.transport.receive)
        self.router.add("/health", self._note)
        self.router.add("/never", lambda request: self.loop.create_future())
        self.router.add("/endless", lambda request: Response(200, self._endless()))
        self.router.add("/long", self._long)
        authenticator = HttpAuthenticator({Realm.PUBLIC: Requirement.NOTHING}, [os.geteuid()] * is_trusted)
        listener = Listener(self.listener, None, self.limits, lambda: ConnectionLogin(authenticator, self.router).enter)
        self.callback(listener.close)

    def _note(self, request):
        self.served.append(request.peer.ip)
        return OK

    async def _long(self, request):
        while self._note(request):
            await asyncio.sleep(0)

    def _endless(self):
        self.reading += 1
        try:
            while True:
                yield bytes(MB // 4)
        finally:
            self.reading -= 1

    async def send(self, source, data):
        link = self.enter_context(socket.socket())
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.bind((source, 0))
        link.connect((SERVER, self.port))
        link.setblocking(False)
        await self.loop.sock_sendall(link, data)
        return link

    async def status(self, link):
        return int((await self.loop.sock_recv(link, 4096))[9:12] or 0)

    async def ask(self, source, data=b""):
        return await self.status(await self.send(source, data or get(b"health")))


def run(scene, **options):
    async def main():
        bugs = []
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: bugs.append(context))
        with Server(**options) as server:
            await asyncio.wait_for(scene(server), 20)
        assert bugs == []

    uvloop.run(main())


def test_the_largest_holder_is_evicted_until_the_shares_are_even():
    first, second, dropped = CallerAccount(), CallerAccount(), []
    pool = SharedPool(10, dropped.append)

    def take(account, count):
        return sum(pool.take(account, (account, it)) for it in range(count))

    assert (take(first, 20), take(second, 20)) == (10, 5)
    assert dropped == [(first, it) for it in (9, 8, 7, 6, 5)]


def test_a_user_who_is_not_trusted_is_one_caller_at_all_addresses():
    limits = ServerLimits(trusted_users=[0])
    callers = [(HOG, 7), (OTHER, 7), (HOG, None), (OTHER, None), (HOG, 0), (OTHER, 0), ("192.0.2.1", None)]
    found = [limits.account_of(*it) for it in callers]
    assert [found.index(it) for it in found] == [0, 0, 2, 2, 4, 5, 6]


def test_connections():
    async def scene(server):
        assert [await server.ask(HOG) for _ in range(9)] == [200] * 8 + [503]
        assert [await server.ask(OTHER) for _ in range(3)] == [200] * 3
        silent = await server.send(OTHER, b"")
        assert await server.ask(HOG) == 503
        await server.loop.sock_sendall(silent, get(b"health"))
        assert await server.status(silent) == 200

    run(scene, max_connections=8)


def test_open_requests():
    async def scene(server):
        for _ in range(8):
            await server.send(HOG, get(b"never"))
        await until(lambda: server.limits.open_requests.used == 8)
        assert [await server.ask(it, get(b"endless")) for it in (HOG, OTHER)] == [503, 200]

    run(scene, max_open_requests=8)


def test_room_for_bodies():
    async def scene(server):
        server.limits.arriving.capacity = 4 * MB
        request = b"POST /health HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (MB + 1, bytes(MB))
        unfinished = [await server.send(HOG, request) for _ in range(4)]
        await until(lambda: server.limits.arriving.used == 4 * MB)
        assert [await server.ask(it, request + b".") for it in (HOG, OTHER)] == [503, 200]
        assert await server.status(unfinished[-1]) == 503

    run(scene)


def test_small_unfinished_requests_add_up():
    async def scene(server):
        server.limits.arriving_from_strangers.capacity = MB
        links = [await server.send(HOG, b"GET /health HTTP/1.1\r\nA: " + b"a" * 60_000) for _ in range(30)]
        assert await server.status(links[-1]) == 503
        assert server.limits.arriving_from_strangers.used <= MB

    run(scene, is_trusted=False)


def test_strangers_from_many_addresses_take_no_connection_and_no_room_from_those_who_log_in():
    """A request that names a proxy is a stranger's, even though its user is trusted."""

    async def scene(server):
        limits, body = server.limits, b"Content-Length: %d\r\n\r\n%b" % (MB + 1, bytes(MB))
        limits.arriving.capacity = limits.arriving_from_strangers.capacity = 3 * MB
        known = [await server.send(OTHER, get(b"health")) for _ in range(6)]
        assert [await server.status(it) for it in known] == [200] * 6
        for number in range(40):
            stranger = b"POST /health HTTP/1.1\r\nVia: proxy\r\n"
            await server.ask(f"127.0.1.{number}", stranger + b"\r\n")
            with contextlib.suppress(ConnectionError):
                await server.send(f"127.0.2.{number}", stranger + body)
        assert limits.arriving.used == 0 < limits.arriving_from_strangers.used <= 3 * MB
        assert await server.ask(OTHER, b"POST /health HTTP/1.1\r\n" + body + b".") == 200
        for link in known:
            await server.loop.sock_sendall(link, get(b"health"))
            assert await server.status(link) == 200

    run(scene, max_connections=16)


def test_answers_that_are_not_read(monkeypatch):
    monkeypatch.setattr(connection, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(accounts, "MAX_READS", 4)

    async def scene(server):
        for _ in range(12):
            assert await server.ask(HOG, get(b"endless")) == 200
            assert server.reading <= 4
        server.limits.unsent.capacity = MB // 4
        await until(lambda: server.reading < 4 and server.limits.unsent.used <= MB // 4)
        assert await server.ask(OTHER, get(b"endless")) == 200

    run(scene)


@pytest.mark.parametrize("requests", [get(b"health") * 2000, get(b"long")], ids=["pipelines", "reads"])
def test_the_loop(monkeypatch, requests):
    """Each request or step takes a millisecond of a false clock."""

    async def scene(server):
        for module in (accounts, connection):
            monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: len(server.served) / 1000))
        other = await server.send(OTHER, b"")
        for _ in range(MAX_READS):
            await server.send(HOG, requests)
        await until(lambda: server.limits.connections.used > MAX_READS)
        for _ in range(5):
            other.send(get(b"health"))
            before = len(server.served)
            assert await server.status(other) == 200
            assert server.served.index(OTHER, before) - before < 2.5 * SLICE_SECONDS * 1000
        for it in server.limits.connections.holders():
            it.reset()

    run(scene)


def test_a_caller_behind_many_new_connections_waits_few_turns():
    async def scene(server):
        for _ in range(300):
            await server.send(HOG, b"")
        await server.send(OTHER, get(b"health"))
        for _ in range(20):
            await asyncio.sleep(0)
        assert server.served == [OTHER]

    run(scene)


def test_agents_that_register_at_once_share_a_slice(monkeypatch):
    """Each is a caller of its own, whose request takes a millisecond of a false clock. Half of them hang up at once."""
    path, agents = "/master/mesos.internal.ReregisterSlaveMessage", [f"127.0.1.{number}" for number in range(1, 101)]

    async def scene(server):
        monkeypatch.setattr(turn, "time", types.SimpleNamespace(monotonic=lambda: len(server.served) / 1000))
        server.router.add(path, server._note)
        *links, other = [await server.send(ip, b"") for ip in (*agents, OTHER)]
        assert await server.ask(HOG) == 200  # So all have been accepted.
        server.served.clear()
        for link in links:
            link.send(f"POST {path} HTTP/1.1\r\n\r\n".encode())
        for link in links[::2]:
            link.shutdown(socket.SHUT_WR)
        while not server.served:
            await asyncio.sleep(0)
        other.send(get(b"health"))
        assert [await server.status(it) for it in (other, *links)] == [200] * 101
        assert server.served.index(OTHER) < 50

    run(scene)


def test_links():
    async def scene(server):
        heard = []
        server.transport.handle({"Hello": server.transport.once_linked(lambda sender, body: heard.append(sender))})

        def hello(ip):
            port = server.enter_context(socket.create_server((ip, 0))).getsockname()[1]
            return message("Hello", f"peer@{ip}:{port}")

        await server.send(HOG, b"".join(hello(HOG) for _ in range(20)))
        await until(lambda: len(heard) == len(server.transport.links) == 4)
        await server.send(OTHER, hello(OTHER))
        await until(lambda: len(heard) == 5 and len(server.transport.links) == 4)
        assert OTHER in heard[-1]

    run(scene, max_sockets=8)


def test_authentications_and_the_messages_that_wait_for_a_link(monkeypatch):
    monkeypatch.setattr(cram_md5, "MAX_SESSIONS", 4)
    monkeypatch.setattr(transport, "MAX_WAITING", 8)

    async def scene(server):
        clock = types.SimpleNamespace(call_later=server.loop.call_later)
        cram_md5.Authenticator(server.transport, clock, Evaluator(None, {"a": Credential("a", "b")}), 600)

        async def challenges(ip, count, expected):
            port = server.enter_context(socket.create_server((ip, 0)))
            port.setblocking(False)
            pids = [f"peer{it}@{ip}:{port.getsockname()[1]}" for it in range(count)]
            asks = [internal.AuthenticateMessage(pid=it) for it in pids]
            await server.send(
                ip, b"".join(message(it.DESCRIPTOR.full_name, it.pid, it.SerializeToString()) for it in asks)
            )
            link, received = server.enter_context((await server.loop.sock_accept(port))[0]), b""
            while received.count(b"POST") < expected:
                received += await server.loop.sock_recv(link, MB)
            return received.count(b"MechanismsMessage")

        assert await challenges(HOG, 20, expected=8) == 4
        assert await challenges(OTHER, 1, expected=1) == 1

    run(scene)


def test_names(monkeypatch):
    monkeypatch.setattr(sender_bindings, "MAX_BINDINGS", 4)

    async def scene(server):
        bound = sender_bindings.SenderBindings()
        server.transport.handle({"Note": lambda sender, body: bound.bind(sender, server.transport.receiving.peer)})
        assert [await server.ask(HOG, message("Note", f"p{it}@{HOG}:1")) for it in range(5)] == [202] * 4 + [503]
        assert await server.ask(OTHER, message("Note", f"p@{OTHER}:1")) == 202
        assert len(bound.holders) == 4

    run(scene)
