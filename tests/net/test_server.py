"""The HTTP server and libprocess, through real sockets."""

import asyncio
import gzip
import http.client
import queue
import re
import select
import socket
import threading
import time
from types import SimpleNamespace

import pytest
import uvloop

from offerd.model.errors import ConflictError
from offerd.net.http import ACCEPTED, Response
from offerd.net.libprocess.transport import MessageTransport
from offerd.net.limits import MAX_HEAD_BYTES, ServerLimits
from offerd.net.server.listener import Listener
from offerd.net.server.router import POST, Router
from offerd.net.turn import BUSY_TURN_SECONDS, Turn
from offerd.wire.sizes import MAX_BODY_BYTES

PIECES = [b"%07d," % number * 1000 for number in range(300)]


async def slow(request):
    await asyncio.sleep(0.05)
    return Response(201, b"slow")


def fields(request):
    return Response(200, " ".join(map("=".join, (request.query | request.form).items())).encode())


def refuse(request):
    raise ConflictError("the cause")


@pytest.fixture
def server():
    loop = uvloop.new_event_loop()
    listener = socket.create_server(("127.0.0.1", 0))
    port, inbox = listener.getsockname()[1], queue.Queue()
    transport = MessageTransport(Turn(loop), f"actor(1)@127.0.0.1:{port}")
    transport.handle({"a.Note": lambda sender, body: inbox.put((sender, body))})
    transport.handle_exits(inbox.put)
    router = Router("actor(1)", transport.receive)
    router.add("/echo", lambda request: Response(200, request.body), POST)
    router.add("/bare", lambda request: ACCEPTED)
    router.add("/large", lambda request: Response(200, iter(PIECES)))
    router.add("/measured", lambda request: Response(200, iter(PIECES), length=sum(map(len, PIECES))))
    router.add("/header", lambda request: Response(200, b"<%b>" % request.headers.get(b"x-note", b"")))
    router.add("/host", lambda request: Response(200, b"<%b>" % request.headers.get(b"host", b"")))
    router.add("/fields", fields)
    router.add("/slow", slow)
    router.add("/never", lambda request: loop.create_future())
    router.add("/refuse", refuse)
    limits = ServerLimits()

    async def listen():
        return Listener(listener, None, limits, lambda: router)

    listening = loop.run_until_complete(listen())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield SimpleNamespace(port=port, inbox=inbox, transport=transport, limits=limits, call=loop.call_soon_threadsafe)
    loop.call_soon_threadsafe(listening.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


def fetch(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    return response.status, response.read()


def exchange(server, data):
    """Send bytes, say that there are no more, and return all that comes back."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as peer:
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return peer.makefile("rb").read()


def statuses(replies):
    return [int(reply[:3]) for reply in replies.split(b"HTTP/1.1 ")[1:]]


def test_routes_match_by_prefix_with_or_without_the_actor(server):
    for path in ("/bare", "/bare/", "/bare/more?x=1", "/actor(1)/bare", "/actor%281%29/bare", "//bare"):
        assert fetch(server, "GET", path) == (202, b"")
    assert fetch(server, "GET", "/bare.json")[0] == 404
    assert fetch(server, "GET", "/echo")[0] == 405
    assert fetch(server, "GET", "/refuse") == (409, b"the cause")


def test_pipelined_requests_of_every_kind_are_answered_in_order(server):
    message = b"POST /%b/a.Note HTTP/1.1\r\nLibprocess-From: peer@127.0.0.1:1\r\nHost: \r\n"
    chunked = b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n1\r\nb\r\n0\r\n\r\n"
    requests = [b"GET /%b HTTP/1.1\r\n\r\n" % path for path in (b"bare", b"slow", b"bare", b"large", b"refuse")]
    requests += message % b"actor(1)" + chunked, message % b"other" + chunked
    assert statuses(exchange(server, b"".join(requests))) == [202, 201, 202, 200, 409, 202, 404]
    assert server.inbox.get_nowait() == ("peer@127.0.0.1:1", b"ab")


def test_long_pipeline_gives_way_and_is_answered_whole(server, monkeypatch):
    monkeypatch.setattr("offerd.net.server.connection.SERVE_SECONDS", -1)
    requests = b"GET /bare HTTP/1.1\r\n\r\n" * 500 + b"GET /refuse HTTP/1.1\r\n\r\n"
    assert statuses(exchange(server, requests * 2)) == ([202] * 500 + [409]) * 2


def test_large_body_in_each_framing(server):
    whole = b"".join(PIECES)
    assert fetch(server, "GET", "/large") == (200, whole)
    assert fetch(server, "HEAD", "/large") == (200, b"")
    assert gzip.decompress(fetch(server, "GET", "/large", Accept_Encoding="gzip")[1]) == whole
    assert exchange(server, b"GET /large HTTP/1.0\r\n\r\n").partition(b"\r\n\r\n")[2] == whole
    assert fetch(server, "POST", "/echo", whole[:MAX_BODY_BYTES]) == (200, whole[:MAX_BODY_BYTES])


def test_a_known_length_is_announced_unless_the_body_is_compressed(server):
    whole = b"".join(PIECES)
    head, _, body = exchange(server, b"GET /measured HTTP/1.1\r\n\r\n").partition(b"\r\n\r\n")
    assert b"Content-Length: %d" % len(whole) in head.split(b"\r\n")
    assert body == whole
    assert gzip.decompress(fetch(server, "GET", "/measured", Accept_Encoding="gzip")[1]) == whole


def test_each_request_has_its_own_headers_however_they_repeat(server):
    plain = [b"GET /header HTTP/1.1\r\n%b\r\n" % it for it in (b"X-Note: a\r\n", b"x-note: b\r\n", b"")]
    trailed = b"POST /header HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Note: c\r\n\r\n"
    replies = exchange(server, b"".join([plain[0], plain[0], plain[1], plain[2], trailed, plain[2], plain[0]]))
    assert re.findall(rb"<(.?)>", replies) == [b"a", b"a", b"b", b"", b"", b"", b"a"]


def test_a_change_of_length_hides_no_other_change(server):
    post = b"POST /header HTTP/1.1\r\nContent-Length: %d\r\nX-Note: %b\r\n\r\n"
    requests = [post % (size, note) + b"." * size for size, note in ((1, b"a"), (2, b"a"), (3, b"b"), (3, b"a"))]
    replies = exchange(server, b"".join(requests) + post % (MAX_BODY_BYTES + 1, b"a"))
    assert re.findall(rb"<(.?)>", replies) == [b"a", b"a", b"b", b"a"]
    assert statuses(replies)[-1] == 413


def test_a_wait_whose_caller_has_gone_is_given_up(server):
    server.limits.request_seconds = 0.1
    assert exchange(server, b"GET /never HTTP/1.1\r\n\r\n") == b""


def test_offer_of_another_protocol_is_ignored(server):
    assert fetch(server, "POST", "/echo", b"body", Connection="Upgrade", Upgrade="h2c") == (200, b"body")


def test_continue(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as peer:
        peer.sendall(b"POST /echo HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
        assert statuses(peer.recv(1000)) == [100]
        peer.sendall(b"x")
        assert statuses(peer.recv(1000)) == [200]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"GET /bare HTTP/1.1\r\n\r\nrubbish\r\n\r\n", [202, 400]),
        (b"POST /echo HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1), [413]),
        (b"GET /bare HTTP/1.1\r\nX: " + b"x" * 10 * MAX_HEAD_BYTES, [431]),
        (b"POST /actor(1)/a.Note HTTP/1.1\r\nLibprocess-From: nonsense\r\n\r\n", [400]),
    ],
    ids=["malformed", "body", "head", "sender"],
)
def test_refusals(server, data, expected):
    assert statuses(exchange(server, data)) == expected


def test_messages_arrive_in_order(server):
    for number in range(100):
        server.call(server.transport.send, server.transport.pid, "a.Note", b"%d" % number)
    assert [server.inbox.get(timeout=20) for _ in range(100)] == [(server.transport.pid, b"%d" % n) for n in range(100)]


def test_closed_link_is_an_exit(server):
    with socket.create_server(("127.0.0.1", 0)) as peer:
        address = f"127.0.0.1:{peer.getsockname()[1]}"
        server.call(server.transport.link, f"peer@{address}")
        peer.accept()[0].close()
        assert server.inbox.get(timeout=20) == address


def test_link_older_than_a_registration_is_closed(server):
    def post(peer, name):
        peer.sendall(b"POST /actor(1)/a.%b HTTP/1.1\r\nLibprocess-From: peer@127.0.0.1:1\r\n\r\n" % name)
        return statuses(peer.recv(1000))

    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as old:
        assert post(old, b"Note") == [202]
        with socket.create_connection(("127.0.0.1", server.port), timeout=20) as new:
            assert post(new, b"Note") == post(old, b"Note") == [202]
            assert post(new, b"ReregisterSlaveMessage") == [202]
            assert post(old, b"Note") == []
    assert server.inbox.qsize() == 3


def test_answers_are_held_only_from_a_libprocess_sender_that_does_not_wait_for_them(server):
    def post(name):
        peer.sendall(b"POST /actor(1)/a.%b HTTP/1.1\r\nUser-Agent: libprocess/peer@127.0.0.1:1\r\n\r\n" % name)

    def keep_busy():
        server.inbox.put("busy")
        time.sleep(2 * BUSY_TURN_SECONDS)
        has_sent.wait(20)

    has_sent = threading.Event()
    server.transport.handle({"a.Slow": lambda *_: asyncio.get_running_loop().call_soon(keep_busy)})
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        post(b"Slow")
        assert server.inbox.get(timeout=20) == "busy"
        post(b"Note")
        has_sent.set()
        assert statuses(peer.recv(1000)) == [202, 202]
        post(b"Note")
        assert select.select([peer], [], [], 0.1)[0] == []
        peer.shutdown(socket.SHUT_WR)
        assert statuses(peer.recv(1000)) == [202]


def test_a_gzip_body_is_unpacked_within_the_limit(server):
    def post(body, encoding="gzip"):
        return fetch(server, "POST", "/echo", body, Content_Encoding=encoding)

    assert post(gzip.compress(b"hello")) == post(b"hello", "UTF-8") == (200, b"hello")
    assert post(gzip.compress(bytes(MAX_BODY_BYTES + 1)))[0] == 413
    assert [post(body)[0] for body in (b"hello", gzip.compress(b"hello")[:-3], gzip.compress(b"a") + b"b")] == [400] * 3


@pytest.mark.parametrize(
    ("lines", "is_packed"),
    [
        (["gzip;q=0"], False),
        (["br, GZIP ; q=0.5"], True),
        (["*"], True),
        (["gzip;q=0.000, *"], False),
        (["x-notgzip"], False),
        (["gzip", "br"], True),
    ],
)
def test_a_response_is_packed_only_if_gzip_is_accepted(server, lines, is_packed):
    head = "".join(f"Accept-Encoding: {line}\r\n" for line in lines)
    assert (b"Content-Encoding: gzip" in exchange(server, f"GET /large HTTP/1.1\r\n{head}\r\n".encode())) == is_packed


def test_a_target_may_be_a_whole_url(server):
    requests = b"GET %b HTTP/1.1\r\nHost: a\r\n\r\n" * 3 % (b"/host", b"HTTP://b:1/host?x", b"/host")
    assert re.findall(rb"<(.*?)>", exchange(server, requests)) == [b"a", b"b:1", b"a"]
    assert exchange(server, b"GET /host HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n").startswith(b"HTTP/1.1 400")


def test_http_1_0_keeps_its_connection_while_lengths_are_known(server):
    paths = (b"/bare", b"/host", b"/measured", b"/large", b"/bare")
    answers = exchange(server, b"".join(b"OPTIONS %b HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n" % it for it in paths))
    assert re.findall(rb"Connection: (\S+)", answers) == [b"keep-alive"] * 3 + [b"close"]


def test_fields_are_parted_by_either_sign(server):
    assert fetch(server, "POST", "/fields?a=1;b=%3B", b"c=3;d=4&e=5") == (200, b"a=1 b=; c=3 d=4 e=5")
