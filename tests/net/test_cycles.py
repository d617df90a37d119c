"""Whatever has ended is freed by its reference count alone, since a daemon's collector seldom reaches old objects."""

import asyncio
import contextlib
import gc
import socket
import types
from collections import Counter
from functools import partial

import pytest
import uvloop
from yarl import URL

from offerd import cli
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.tls import load_tls
from offerd.model.access.credentials import Credential
from offerd.model.access.evaluator import Evaluator
from offerd.model.errors import ConflictError
from offerd.net.auth.cram_md5 import Authenticatee, Authenticator
from offerd.net.auth.http_authenticator import ConnectionLogin, HttpAuthenticator, Requirement
from offerd.net.callers import Realm
from offerd.net.client import BrokenConnectionError, ClientConnection
from offerd.net.http import OK, Response
from offerd.net.libprocess.transport import MessageTransport
from offerd.net.limits import ServerLimits
from offerd.net.server.connection import Connection
from offerd.net.server.event_streams import RecordStream
from offerd.net.server.listener import Listener
from offerd.net.server.router import Router
from offerd.net.turn import Turn, reset
from offerd.wire.codec import PROTOBUF
from offerd.wire.proto.scheduler_pb2 import Event

HOST = "127.0.0.1"
STREAMED = b"POST /input HTTP/1.1\r\nContent-Type: application/recordio\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"
MESSAGE = b"POST /actor/a.%b HTTP/1.1\r\nUser-Agent: libprocess/peer@127.0.0.1:%d\r\n\r\n"


def get(path):
    return b"GET /%b HTTP/1.1\r\n\r\n" % path


def endless():
    while True:
        yield bytes(1 << 16)


async def never(request):
    async with asyncio.timeout(600):
        await asyncio.Event().wait()


async def refuse_later(request):
    failure = asyncio.get_running_loop().create_future()
    failure.set_exception(ConflictError("no"))
    await failure


async def read_input(request):
    await request.stream.read()
    return OK


class Server:
    def __init__(self, tls):
        loop = asyncio.get_running_loop()
        self.listener, self.tls, self.limits = socket.create_server((HOST, 0)), tls, ServerLimits(request_seconds=0.2)
        self.port, turn = self.listener.getsockname()[1], Turn(loop)
        self.transport = MessageTransport(turn, f"actor@{HOST}:{self.port}", tls, self.limits)
        self.transport.handle({"a.First": self.transport.once_linked(lambda sender, body: None)})
        clock = types.SimpleNamespace(call_later=loop.call_later, time=loop.time)
        self.cram_md5 = Authenticator(self.transport, clock, Evaluator(None, {"a": Credential("a", "b")}), 600)
        self.router, self.authenticator = (
            Router("actor", self.transport.receive),
            HttpAuthenticator({Realm.PUBLIC: Requirement.NOTHING}, ()),
        )

        def subscribe(first, request):
            return RecordStream(turn, PROTOBUF, Event).response(lambda: None, first and first())

        for path, handler in {
            "/small": lambda request: Response(200, b"small"),
            "/endless": lambda request: Response(200, endless()),
            "/never": never,
            "/refuse": refuse_later,
            "/input": read_input,
            "/events": partial(subscribe, None),
            "/opening": partial(subscribe, lambda: iter(bytes, None)),
        }.items():
            self.router.add(path, handler)

    def new_handler(self):
        return ConnectionLogin(self.authenticator, self.router).enter

    async def hang_up_on(self, data, wait=0.02):
        _, writer = await asyncio.open_connection(HOST, self.port, ssl=self.tls and self.tls.client)
        writer.write(data)
        await asyncio.sleep(wait)
        reset(writer.transport)


def hanging_up_on(data, **options):
    return lambda server: server.hang_up_on(data, **options)


async def links(server):
    with socket.create_server((HOST, 0)) as silent, socket.socket() as refusing:
        refusing.bind((HOST, 0))
        for port in (it.getsockname()[1] for it in (silent, refusing)):
            await server.hang_up_on(MESSAGE % (b"First", port))
        await server.transport.is_running(server.transport.pid, server.limits.account_of(HOST, 0))


async def authentication(server):
    for secret in "bc":
        done = asyncio.get_running_loop().create_future()
        Authenticatee(server.transport, server.transport.pid, Credential("a", secret), done.set_result)
        await done


async def client(server):
    for path in ("small", "never"):
        url = URL(f"http://{HOST}:{server.port}/{path}")
        with contextlib.closing(await ClientConnection.dial(url, server.tls and server.tls.client)) as connection:
            response = connection.send(url, None, {}, 0.05)
            with contextlib.suppress(BrokenConnectionError):
                await response.read()
            response.release()


SCENES = {
    "silence": hanging_up_on(b""),
    "answers": hanging_up_on(get(b"small") + get(b"refuse") + get(b"nothing") + MESSAGE % (b"Note", 0)),
    "large answer": hanging_up_on(get(b"endless") + get(b"small")),
    "stalled reader": hanging_up_on(get(b"endless"), wait=0.5),
    "wait": hanging_up_on(get(b"never")),
    "half a request": hanging_up_on(b"GET /small HTTP/1.1\r\nA: "),
    "slow request": hanging_up_on(b"GET /small HTTP/1.1\r\nA: ", wait=0.3),
    "malformed": hanging_up_on(b"rubbish\r\n\r\n"),
    "too large": hanging_up_on(b"POST /small HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n"),
    "streamed body": hanging_up_on(STREAMED),
    "broken streamed body": hanging_up_on(STREAMED + b"rubbish"),
    "event stream": hanging_up_on(get(b"events")),
    "first event": hanging_up_on(get(b"opening")),
    "links": links,
    "authentication": authentication,
    "client": client,
}


@pytest.fixture(scope="module", params=["plain", "tls"])
def tls(request, tmp_path_factory):
    if request.param == "plain":
        return None
    folder = tmp_path_factory.mktemp("tls") / "keys"
    assert cli.main(["init-security", str(folder), "--masters", HOST, "--agents", "127.0.0.2"]) == 0
    return load_tls(load_flags(MasterFlags, ["--work_dir=unused", f"--security_dir={folder}/masters/{HOST}"], {}))


def test_the_loop_gets_only_sockets_that_it_closes_once(tls):
    """uvloop closes any other type twice, and in between a thread may have opened a file with the same descriptor."""
    given = []

    class Loop(uvloop.Loop):
        def connect_accepted_socket(self, factory, sock, **options):
            given.append(("accepted", isinstance(sock, socket.socket)))
            return super().connect_accepted_socket(factory, sock, **options)

        def create_connection(self, *arguments, **options):
            given.append(("dialled", isinstance(options["sock"], socket.socket)))
            return super().create_connection(*arguments, **options)

    async def main():
        server = Server(tls)
        with contextlib.closing(Listener(server.listener, tls, server.limits, server.new_handler)):
            await authentication(server)
        for link in list(server.transport.links.values()):
            link.abort("")

    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(main())
    assert set(given) == {("accepted", True), ("dialled", True)}


def is_ours(garbage):
    module = garbage.f_globals["__name__"] if isinstance(garbage, types.FrameType) else type(garbage).__module__
    return module.startswith("offerd.net")


@pytest.mark.parametrize("scene", SCENES)
def test_nothing_is_left_for_the_collector(scene, tls):
    async def main():
        loop, server, bugs = asyncio.get_running_loop(), Server(tls), []
        loop.set_exception_handler(lambda loop, context: bugs.append(str(context)))
        listening = Listener(server.listener, tls, server.limits, server.new_handler)
        await SCENES[scene](server)
        for link in list(server.transport.links.values()):
            link.abort("")
        link = None
        async with asyncio.timeout(20):
            while server.limits.connections.used or len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)
        await asyncio.sleep(0.02)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        listening.close()
        assert bugs == []
        assert Counter(repr(it) for it in gc.garbage if is_ours(it)) == {}
        assert not any(isinstance(it, Connection) for it in gc.get_objects())
        pools = (server.limits.links, server.limits.open_requests, server.limits.arriving, server.limits.unsent)
        assert [it.used for it in pools] == [0] * len(pools)

    gc.collect()
    gc.freeze()  # What other tests have left is not looked at.
    gc.disable()
    try:
        uvloop.run(main())
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
        gc.enable()
