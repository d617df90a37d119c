"""A timed master, with an agent and schedulers that do no more than a call at its limit needs."""

import asyncio
import http.client
import mmap
import queue
import shlex
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from load.agents import CAPABILITIES, ports, request, scalar
from load.cluster import Cluster
from offerd.wire.proto import internal_pb2, master_pb2, scheduler_pb2

JSON, PROTOBUF = "application/json", "application/x-protobuf"
TIMEOUT_SECONDS = 300
QUIET_SECONDS, QUIET_CPU_SECONDS = 0.15, 0.01
MAX_CPU_SECONDS = 10  # Ends a phase. A master may never fall quiet while frameworks sit on offers.
TIMED_MASTER = Path(__file__).with_name("timed_master.py")
FRAMEWORK_CAPABILITIES = ("MULTI_ROLE", "RESERVATION_REFINEMENT", "SHARED_RESOURCES", "PARTITION_AWARE")
FLAGS = ("--no-jobs", "--agent_ping_timeout=10mins", "--contested_offer_timeout=1secs")
BROKEN = (OSError, ValueError, AttributeError, http.client.HTTPException)  # A stream that is closed under its reader.
HUGE_AGENT = [scalar("cpus", 1e5), scalar("mem", 1e8), scalar("disk", 1e8), ports(1, 200_000)]


class LimitRig(ExitStack):
    def __init__(self, encoding: str, python: str = sys.executable) -> None:
        super().__init__()
        self.encoding, self.phases = encoding, []
        timer = self.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        timer.truncate(8)
        self._longest = memoryview(mmap.mmap(timer.fileno(), 0)).cast("d")
        command = shlex.join([python, str(TIMED_MASTER), timer.name, "master", *FLAGS])
        self.cluster = Cluster(command, seed=0)
        self.callback(self.cluster.close)
        asyncio.run(self.cluster.start_master())

    @contextmanager
    def phase(self, name: str):
        """Notes the master's CPU time, its longest turn and its memory, until it has fallen quiet."""
        self._longest[0], before = 0.0, self._cpu_seconds()
        yield
        spent = 0.0
        while (now := self._cpu_seconds()) - spent > QUIET_CPU_SECONDS or self.cluster.master.status() == "running":
            if now - before > MAX_CPU_SECONDS:
                break
            spent = now
            time.sleep(QUIET_SECONDS)
        self.phases.append((name, now - before, self._longest[0], self.cluster.master.memory_info().rss / 1e6))

    def _cpu_seconds(self) -> float:
        return sum(self.cluster.master.cpu_times()[:2])

    def encode(self, kind, fields: dict) -> bytes:
        return msgspec.json.encode(fields) if self.encoding == JSON else kind(**fields).SerializeToString()

    def open(self, method: str, path: str, body: bytes | None = None, status=(200, 202), **headers: str):
        connection = http.client.HTTPConnection("127.0.0.1", self.cluster.port, timeout=TIMEOUT_SECONDS)
        self.callback(connection.close)
        headers = {"Content-Type": self.encoding, "Accept": self.encoding} | headers
        connection.request(method, path, body, headers)
        if (reply := connection.getresponse()).status not in status:
            raise RuntimeError(f"{path} answered {reply.status}: {reply.read()[:300]!r}")
        return reply

    def operate(self, name: str, **payload: object) -> None:
        body = self.encode(master_pb2.Call, {"type": name, name.lower(): payload})
        with self.phase(name):
            self.open("POST", "/api/v1", body).read()

    def read(self, *names: str) -> None:
        """Read each of these, which is a path or a call of the operator API."""
        with self.phase("reads"):
            for name in names:
                if name.startswith("/"):
                    self.open("GET", name).read()
                else:
                    body = self.encode(master_pb2.Call, {"type": name, "get_metrics": {}})
                    self.open("POST", "/api/v1", body).read()

    def watch(self) -> None:
        """Subscribe to the operator API's events, and discard them."""
        stream = self.open("POST", "/api/v1", self.encode(master_pb2.Call, {"type": "SUBSCRIBE"}))
        threading.Thread(target=_discard, args=[stream.read1], daemon=True).start()

    def listen(self) -> str:
        """Return the address of a new peer that discards what it is sent."""
        server = self.enter_context(socket.create_server(("127.0.0.1", 0)))

        def discard() -> None:
            with suppress(OSError), server.accept()[0] as peer:
                _discard(peer.recv)

        threading.Thread(target=discard, daemon=True).start()
        return f"127.0.0.1:{server.getsockname()[1]}"

    def add_agent(self, resources: list[dict] = HUGE_AGENT, has_feedback: bool = True, copies: int = 1) -> None:
        peer = self.enter_context(socket.create_connection(("127.0.0.1", self.cluster.port)))
        address = self.listen()
        for number in range(copies):
            registration = internal_pb2.RegisterSlaveMessage(
                slave={"hostname": f"node{number}", "resources": resources},
                version="1.11.0",
                agent_capabilities=CAPABILITIES,
                resource_version_uuid={"value": bytes(16)} if has_feedback else None,
            )
            peer.sendall(
                request(
                    f"slave({number})@{address}", registration.DESCRIPTOR.full_name, registration.SerializeToString()
                )
            )


def _discard(read) -> None:
    with suppress(*BROKEN):
        while read(1 << 20):
            pass


class Scheduler:
    def __init__(self, rig: LimitRig, roles=("web",), subscribe: dict | None = None, **info: object) -> None:
        self.rig, self._offers = rig, queue.Queue()
        self.info = {"user": "nobody", "name": "f", "roles": list(roles), **info}
        self.info["capabilities"] = [{"type": it} for it in FRAMEWORK_CAPABILITIES]
        call = {"type": "SUBSCRIBE", "subscribe": {"framework_info": self.info, **(subscribe or {})}}
        body = rig.encode(scheduler_pb2.Call, call | ({"framework_id": info["id"]} if "id" in info else {}))
        with rig.phase("SUBSCRIBE"):
            self._stream = rig.open("POST", "/api/v1/scheduler", body)
            if not (framework_id := self._next_event().subscribed.framework_id.value):
                raise RuntimeError("the master refused the subscription")
            self.info["id"] = {"value": framework_id}
            threading.Thread(target=self._follow, daemon=True).start()
        self._headers = {"Mesos-Stream-Id": self._stream.headers["Mesos-Stream-Id"]}

    def encode(self, name: str, **payload: object) -> bytes:
        call = {"type": name, "framework_id": self.info["id"]} | ({name.lower(): payload} if payload else {})
        return self.rig.encode(scheduler_pb2.Call, call)

    def post(self, body: bytes) -> None:
        self.rig.open("POST", "/api/v1/scheduler", body, **self._headers).read()

    def call(self, name: str, **payload: object) -> None:
        body = self.encode(name, **payload)
        with self.rig.phase(name):
            self.post(body)

    def next_offer(self) -> tuple[dict, dict]:
        """Return the IDs of the next offer and of its agent."""
        return self._offers.get(timeout=TIMEOUT_SECONDS)

    def accept(self, operations) -> None:
        """Accept the next offer. `operations` is given the agent's ID."""
        offer_id, agent_id = self.next_offer()
        self.call("ACCEPT", offer_ids=[offer_id], operations=operations(agent_id), filters={"refuse_seconds": 0})

    def _next_event(self) -> scheduler_pb2.Event:
        data = self._stream.read(int(self._stream.readline()))
        if self.rig.encoding == PROTOBUF:
            return scheduler_pb2.Event.FromString(data)
        event = msgspec.json.decode(data)
        return scheduler_pb2.Event(**event) if event["type"] in ("SUBSCRIBED", "OFFERS") else scheduler_pb2.Event()

    def _follow(self) -> None:
        with suppress(*BROKEN):
            while True:
                for offer in self._next_event().offers.offers:
                    self._offers.put(({"value": offer.id.value}, {"value": offer.agent_id.value}))
