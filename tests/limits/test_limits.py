"""Input past each limit is refused at once, by a master that has little memory and goes on serving others.

The master's CPU time stands for the wait, which on a busy machine says little.
"""

import contextlib
import http.client
import json
import resource
import select
import socket

import psutil
import pytest

from harness import messages as m
from harness import wire
from harness.cluster import Cluster
from harness.messages import ident
from harness.waiting import eventually
from offerd.master.offers.accept import MAX_OPERATIONS
from offerd.model.identifiers import MAX_ID_BYTES
from offerd.model.resources.decoding import MAX_PARTS
from offerd.model.roles import MAX_ROLE_DEPTH, MAX_ROLE_LENGTH, MAX_ROLES_IN_A_CALL
from offerd.net import limits
from offerd.wire.codec import JSON, MAX_DEPTH, MAX_LISTED
from offerd.wire.errors import WireError
from offerd.wire.framing import field
from offerd.wire.proto import agent_pb2
from offerd.wire.proto.master_pb2 import Call

SPARE_MEMORY = 400 << 20
SCHEDULER = "/api/v1/scheduler"
HEALTH = b"GET /health HTTP/1.1\r\n\r\n"


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("limits"))) as cluster:
        process = psutil.Process(cluster.master.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + SPARE_MEMORY,) * 2)
        yield cluster


@pytest.fixture
def sockets():
    with contextlib.ExitStack() as stack:

        def connect(master, data=b""):
            link = stack.enter_context(socket.create_connection((wire.HOST, master.port), wire.TIMEOUT))
            link.sendall(data)
            return link

        yield connect


def head(path, length, *headers, kind="json"):
    lines = [f"POST {path} HTTP/1.1", f"Content-Type: application/{kind}", f"Content-Length: {length}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n"


def post(path, body, *headers, kind="json"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(path, len(body), *headers, kind=kind) + body


def answer(link):
    response = http.client.HTTPResponse(link)
    response.begin()
    return response.status, response.read().decode()


def weight_of(*roles):
    return post(
        "/api/v1", wire.call_body("UPDATE_WEIGHTS", {"weight_infos": [{"role": it, "weight": 1} for it in roles]})
    )


def nested_container(depth):
    container = field(1, b"c")
    for _ in range(depth):
        container = field(1, b"c") + field(2, container)
    update = field(1, field(4, field(13, field(4, container))))
    sender = "Libprocess-From: slave(1)@127.0.0.1:1"
    return post("/master/mesos.internal.StatusUpdateMessage", update, sender)


def many_ranges():
    ports = m.ports(*((2 * it, 2 * it) for it in range(MAX_PARTS + 1)))
    call = Call(type=Call.SET_QUOTA, set_quota={"quota_request": {"role": "a", "guarantee": [ports]}})
    return post("/api/v1", call.SerializeToString(), kind="x-protobuf")


CHUNKED = b"POST /api/v1 HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
PAST_A_LIMIT = {
    "body": (lambda: head("/api/v1", limits.MAX_BODY_BYTES + 1), 413, "over the limit"),
    "scheduler's body": (lambda: head(SCHEDULER, limits.MAX_TASK_CALL_BYTES + 1), 413, "over the limit"),
    "message": (lambda: head("/master/a", limits.MAX_MESSAGE_BYTES + 1, "Libprocess-From: a"), 413, "over the limit"),
    "chunks": (lambda: CHUNKED + b"fffffff\r\n" + b" " * (limits.MAX_BODY_BYTES + 1), 413, "over the limit"),
    "whole header": (lambda: head("/health", 0, "A: " + "a" * limits.MAX_HEAD_BYTES), 431, "over the limit"),
    "endless target": (lambda: b"GET /" + b"a" * 2 * limits.MAX_HEAD_BYTES, 431, "over the limit"),
    "JSON nesting": (lambda: post("/api/v1", b'{"a":' + b"[" * 1_000_000), 400, "nested too deeply"),
    "protobuf nesting": (lambda: nested_container(200), 400, "Failed to parse"),
    "JSON fields": (lambda: post(SCHEDULER, b'{"accept":{"operations":[%b{}]}}' % (b"{}," * 5_000_000)), 400, "fields"),
    "protobuf fields": (lambda: post(SCHEDULER, field(4, b"\x12\0" * 8_000_000), kind="x-protobuf"), 400, "fields"),
    "list": (lambda: post("/machine/down", [{}] * (MAX_LISTED + 1)), 400, "items"),
    "form": (lambda: post("/teardown", b"a=b&" * 100_000), 400, "at most"),
    "role length": (lambda: weight_of("a" * (MAX_ROLE_LENGTH + 1)), 400, "characters"),
    "role depth": (lambda: weight_of("a/" * MAX_ROLE_DEPTH + "a"), 400, "levels"),
    "roles": (lambda: weight_of(*(f"{it}/a" for it in range(MAX_ROLES_IN_A_CALL // 2 + 1))), 400, "ancestors"),
    "ranges": (many_ranges, 400, "ranges or items"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_refused_at_once(capped, sockets, name):
    (request, expected, cause), master = PAST_A_LIMIT[name], capped.master
    process = psutil.Process(master.process.pid)
    before = sum(process.cpu_times()[:2])
    status, reason = answer(sockets(master, request()))
    assert status == expected and cause in reason, reason
    assert sum(process.cpu_times()[:2]) - before < 1
    assert answer(sockets(master, HEALTH))[0] == 200


def test_json_is_held_to_the_nesting_of_protobuf():
    container = b'{"value":"c","parent":' * MAX_DEPTH + b'{"value":"c"}' + b"}" * MAX_DEPTH
    with pytest.raises(WireError, match="Failed to parse"):
        JSON.check(agent_pb2.Call, b'{"wait_container":{"container_id":%b}}' % container)


def test_a_framework_past_a_limit_is_refused(capped, sockets):
    assert "255" in capped.connect(id=ident("a" * (MAX_ID_BYTES + 1))).take("ERROR")["message"]
    framework = capped.subscribe()
    call = wire.call_body("ACCEPT", {"operations": [{}] * (MAX_OPERATIONS + 1)}) | {
        "framework_id": framework.info["id"]
    }
    link = sockets(capped.master, post(SCHEDULER, call, f"Mesos-Stream-Id: {framework.headers['Mesos-Stream-Id']}"))
    assert answer(link) == (
        400,
        f"An ACCEPT may have at most {MAX_OPERATIONS} operations; a LAUNCH may hold many tasks",
    )


def test_large_bodies_share_one_allowance(capped, sockets):
    size, master = limits.MAX_TASK_CALL_BYTES, capped.master
    unfinished = head(SCHEDULER, size) + b" " * (size - 1)
    links = [sockets(master, unfinished) for _ in range(limits.MAX_ARRIVING_BYTES // size)]
    large = post("/api/v1", b'{"type": "GET_HEALTH"}' + b" " * (1 << 20))
    eventually(lambda: answer(sockets(master, large))[0] == 503 or select.select(links, [], [], 0)[0])
    assert master.post("GET_HEALTH") == 200
    for link in links:
        link.close()
    eventually(lambda: answer(sockets(master, large))[0] == 200)


def test_a_slow_request_times_out_and_an_idle_connection_never(cluster, sockets):
    master = cluster.start_master(request_timeout="300ms")
    unused, idle = sockets(master), sockets(master, HEALTH)
    assert answer(idle)[0] == 200
    for slow in (b"GET /health HTTP/1.1\r\nA: ", head("/api/v1", 10) + b"{"):
        assert answer(sockets(master, slow)) == (408, "The request took over 0.3 s (--request_timeout)")
    for link in (unused, idle):
        link.sendall(HEALTH)
        assert answer(link)[0] == 200


def test_a_caller_who_stops_reading_gives_up_its_open_request(cluster, sockets):
    master = cluster.start_master(max_open_requests=1, request_timeout="1secs")
    for _ in range(12):
        cluster.subscribe(name="n" * 1_000_000)
    assert sockets(master, b"GET /state HTTP/1.1\r\n\r\n").recv(12) == b"HTTP/1.1 200"
    eventually(lambda: master.post("GET_VERSION") == 200)


def test_silent_connections_give_way_and_those_in_use_do_not(cluster, sockets):
    master = cluster.start_master(max_connections=4)
    silent, used = [sockets(master) for _ in range(20)], []
    for _ in range(4):
        used.append(sockets(master, HEALTH))
        assert answer(used[-1])[0] == 200
    assert answer(sockets(master)) == (503, "4 connections are open already (--max_connections)")
    assert silent[0].recv(1) == b""
    for link in used:
        link.sendall(HEALTH)
        assert answer(link)[0] == 200


def test_open_requests_are_limited_and_frameworks_go_on(cluster, sockets):
    master = cluster.start_master(max_open_requests=1)
    framework = cluster.subscribe(name="n" * 12_000_000)  # The state is then more than the kernel's buffers take.
    reader = sockets(master, b"GET /state HTTP/1.1\r\n\r\n")
    assert reader.recv(12) == b"HTTP/1.1 200"
    assert master.post("GET_VERSION") == 503
    assert answer(sockets(master, HEALTH))[0] == 200
    assert framework.post("REVIVE") == 202
    reader.close()
    eventually(lambda: master.post("GET_VERSION") == 200)
