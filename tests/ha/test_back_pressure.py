"""Peers that do not keep up, and a master that does not."""

import asyncio
import contextlib
import itertools
import json
import socket
import threading
import time

import uvloop

from harness import wire
from harness.cluster import USER
from harness.messages import cpus, ident, labels, launch, mem
from harness.waiting import TIMEOUT, becomes, eventually, stays
from offerd.net.server.event_streams import SUBSCRIBER_BACKLOG_BYTES
from offerd.net.turn import MAX_BACKLOG_BYTES, Outbox, Turn
from offerd.wire.proto.scheduler_pb2 import Call

MB = 1 << 20
KERNEL_BYTES = 24 * MB  # More than the two sockets of a connection hold.
DROPPED = "dropping a peer that does not read"


def post(path, call, headers=""):
    body = json.dumps(call)
    head = f"POST {path} HTTP/1.1\r\nContent-Type: application/json\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    return (head + body).encode()


def connect(master, request):
    connection = socket.create_connection((wire.HOST, master.port), TIMEOUT)
    connection.sendall(request)
    return connection


def overfill(master, stream_id, call):
    """Repeat a call that makes the master send as much as it is given."""
    body, headers = call.SerializeToString(), {"Content-Type": "application/x-protobuf", "Mesos-Stream-Id": stream_id}
    for _ in range((MAX_BACKLOG_BYTES + KERNEL_BYTES) // len(body)):
        master.request("POST", "/api/v1/scheduler", body, headers)
    assert DROPPED in master.log.read_text()


def test_a_subscriber_that_stops_reading_is_dropped_and_delays_nobody(cluster):
    master, agent, framework = cluster.master, cluster.add_agent(), cluster.subscribe()
    attentive, name = cluster.watch(), "master/operator_event_stream_subscribers"
    with connect(master, post("/api/v1", {"type": "SUBSCRIBE"})):
        becomes(lambda: master.metrics(name), {name: 2})
        for number in itertools.count():
            task = {"name": "big", "task_id": ident(f"t{number}"), "agent_id": ident(agent.id)}
            task |= {"resources": [cpus(0.1), mem(32)], "command": {"value": "true"}, "labels": labels(x="x" * 2 * MB)}
            framework.accept(framework.offers(agent, cpus=0.1, mem=32), launch(task))
            framework.update(f"t{number}", state="TASK_FINISHED")
            if master.metrics(name) == {name: 1}:
                break
            assert number * 2 * MB < SUBSCRIBER_BACKLOG_BYTES + KERNEL_BYTES
    assert DROPPED in master.log.read_text()
    becomes(lambda: len(attentive.seen("TASK_ADDED")), number + 1)
    assert not attentive.ended


def test_an_agent_that_stops_reading_is_cut_off_and_returns(cluster):
    master = cluster.start_master(agent_ping_timeout="500ms", max_agent_ping_timeouts=1000)  # A ping calls it back.
    slow, other = cluster.add_agent(), cluster.add_agent()
    framework = cluster.subscribe()
    slow.wait_until_it_knows_its_id()
    slow.pause()
    message = {"agent_id": ident(slow.id), "executor_id": ident("none"), "data": bytes(MB // 4)}
    call = Call(type="MESSAGE", framework_id=ident(framework.id), message=message)
    overfill(master, framework.headers["Mesos-Stream-Id"], call)
    framework.run(other, "meanwhile")
    slow.resume()
    eventually(lambda: master.agents()[slow.id]["active"] and "reregistered_time" in master.agents()[slow.id])


def test_a_scheduler_that_stops_reading_is_disconnected(cluster):
    master, other = cluster.master, cluster.subscribe()
    info = {"user": USER, "name": "slow", "failover_timeout": 600}
    subscribe = wire.call_body("SUBSCRIBE", {"framework_info": info})
    with connect(master, post("/api/v1/scheduler", subscribe, "Accept: application/x-protobuf\r\n")) as slow:
        stream_id = slow.recv(4096).partition(b"Mesos-Stream-Id: ")[2].split()[0].decode()
        [slow_id] = master.frameworks().keys() - {other.id}
        reconcile = {"tasks": [{"task_id": ident("x" * (MB // 4))}]}
        overfill(master, stream_id, Call(type="RECONCILE", framework_id=ident(slow_id), reconcile=reconcile))
        becomes(lambda: master.frameworks()[slow_id]["connected"], False)
    assert other.reconcile("nothing")["state"] == "TASK_LOST"


def test_a_master_that_is_paused_or_flooded_blames_no_agent(cluster):
    master = cluster.start_master(agent_ping_timeout="500ms", max_agent_ping_timeouts=4)
    agent, framework = cluster.add_agent(), cluster.subscribe()
    agent.wait_until_it_knows_its_id()
    master.pause()
    time.sleep(3)
    master.resume()

    depth, call = 100_000, wire.call_body("DECLINE", {"offer_ids": [ident("stale")]})
    stream_id = f"Mesos-Stream-Id: {framework.headers['Mesos-Stream-Id']}\r\n"
    request = post("/api/v1/scheduler", call | {"framework_id": ident(framework.id)}, stream_id)
    with connect(master, b"") as flood, flood.makefile("rb") as answers:
        flood.settimeout(None)
        threading.Thread(target=flood.sendall, args=[request * depth], daemon=True).start()
        assert {answers.readline() for _ in range(3 * depth)} == {
            b"HTTP/1.1 202 Accepted\r\n",
            b"Content-Length: 0\r\n",
            b"\r\n",
        }
    stays(lambda: list(master.agents()), [agent.id])
    assert master.metrics("master/slave_removals") == {"master/slave_removals": 0}


def test_a_client_that_pipelines_and_never_reads_is_no_longer_read(cluster):
    master, requests = cluster.master, b"GET /nothing HTTP/1.1\r\n\r\n" * 40_000
    with connect(master, b"") as deaf, contextlib.suppress(TimeoutError):
        deaf.settimeout(1)
        for _ in range(KERNEL_BYTES // len(requests)):
            deaf.sendall(requests)
            assert master.post("GET_HEALTH") == 200
        raise AssertionError("the master has buffered all the answers")
    assert master.post("GET_HEALTH") == 200


def test_a_dial_that_times_out_as_it_opens_silences_no_other_peer():
    """That happens to a master that is far behind."""

    async def main():
        loop, bugs = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda loop, context: bugs.append(context))
        turn, (near, far) = Turn(loop), socket.socketpair()
        late, sound = Outbox(turn), Outbox(turn, (await loop.create_connection(asyncio.Protocol, sock=near))[0])

        class TimingOut(asyncio.Protocol):
            def connection_made(self, transport):
                late.attach(transport)
                dial.cancel()

        with socket.create_server((wire.HOST, 0)) as listener, far:
            dial = loop.create_task(loop.create_connection(TimingOut, *listener.getsockname()))
            await asyncio.wait([dial])
            late.write(b"lost")
            sound.write(b"heard")
            far.setblocking(False)
            assert (await asyncio.wait_for(loop.sock_recv(far, 100), TIMEOUT), bugs) == (b"heard", [])
            sound.abort()

    uvloop.run(main())
