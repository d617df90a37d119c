"""A master with an agent, two frameworks, a task and an offer, and what must hold after each request to it."""

import json
import re

from differential.samples import RESOURCES
from harness import messages as m
from harness.messages import ident
from harness.wire import call_body
from offerd.model.resources.encoding import encode_resources
from offerd.model.resources.text_forms import parse_resources
from offerd.wire import ids
from offerd.wire.codec import JSON
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call

from .rig import Rig

AGENT_PID, DRIVER_PID = "slave(1)@127.0.0.1:5051", "scheduler@127.0.0.1:5052"
CAPABILITIES = [{"type": name} for name in pb.AgentInfo.Capability.Type.keys()[1:]]
AGENT_INFO = {
    "hostname": "one",
    "port": 5051,
    "resources": [
        json.loads(JSON.encode(pb.Resource.FromString(it))) for it in encode_resources(parse_resources(RESOURCES))
    ],
}
REGISTRATION = {"slave": AGENT_INFO, "version": "1.11.0", "agent_capabilities": CAPABILITIES}
FRAMEWORK_INFO = {
    "user": "nobody",
    "name": "n",
    "roles": ["web"],
    "capabilities": [{"type": "MULTI_ROLE"}, {"type": "RESERVATION_REFINEMENT"}],
}
_STATE_READS = ("GET_STATE", "GET_OPERATIONS", "GET_ROLES")


def request(start, body=b"", *headers):
    lines = [f"{start} HTTP/1.1", *headers, f"Content-Length: {len(body)}"]
    return "\r\n".join(lines).encode("latin-1") + b"\r\n\r\n" + body


def message(sender, name, body):
    return request(f"POST /master/{name}", body, f"User-Agent: libprocess/{sender}", f"Libprocess-From: {sender}")


def json_call(path, call, *headers):
    return request(f"POST {path}", json.dumps(call).encode(), "Content-Type: application/json", *headers)


def status_of(answer):
    return int(answer[9:12])


class World(Rig):
    """The offer goes to the v0 framework if `offers_to_driver`, and else to the HTTP one."""

    def __init__(self, offers_to_driver=False):
        super().__init__()
        self._reader, self._wire, self._state = self.connect(), self.connect(), None
        self._tell(AGENT_PID, internal.RegisterSlaveMessage, REGISTRATION)
        subscription = call_body("SUBSCRIBE", {"framework_info": FRAMEWORK_INFO})
        if offers_to_driver:
            self._tell(DRIVER_PID, Call, subscription)
        else:
            answer = self.connect().exchange(json_call("/api/v1/scheduler", subscription))
            self.stream_header = re.search(rb"Mesos-Stream-Id: \S+", answer)[0].decode()
        self.settle(0.1)
        names = self.names()
        task = {"name": "t", "task_id": ident("t"), "agent_id": ident(names["$agent"]), "command": {"value": "true"}}
        launch = m.launch(task | {"resources": [m.cpus(1), m.mem(32)]})
        operations = [launch] if offers_to_driver else [launch, m.reserve(m.cpus(1, m.dynamic("web")), id="op")]
        accept = {"offer_ids": [ident(names["$offer"])], "operations": operations, "filters": {"refuse_seconds": 0}}
        call = call_body("ACCEPT", accept) | {"framework_id": ident(names["$framework"])}
        if offers_to_driver:
            self._tell(DRIVER_PID, Call, call)
        else:
            self._wire.exchange(json_call("/api/v1/scheduler", call, self.stream_header))
        self.settle(1.1)
        self.settle(1.1)
        assert self.core.offers and all(it.tasks for it in self.core.frameworks.values())

    def names(self):
        core = self.core
        tables = {"$agent": core.agents, "$framework": core.frameworks, "$offer": core.offers}
        return {name: ids.text(next(iter(table))) for name, table in tables.items()}

    def check(self, data, may_be_partial=False):
        """Send one request. Return whether the master is as it was."""
        before = self._state or self._read_state()
        if self._wire.ended:
            self._wire = self.connect()
        answer = self._wire.exchange(data)
        self.settle()
        assert answer or may_be_partial, "no answer"
        self._state = self._read_state()
        if answer and status_of(answer) >= 400 and not may_be_partial:
            assert self._state == before, f"a refusal changed the state: {answer[:400]}"
            return not self._wire.ended
        self._wire.ended |= b"Content-Length" not in answer.partition(b"\r\n\r\n")[0]
        return False

    def check_aftermath(self):
        """What was accepted must not break a later allocation, timer or read."""
        self.settle(2)
        for path in ("/state", "/state-summary", "/metrics/snapshot", "/registrar(1)/registry"):
            assert status_of(self._reader.exchange(request(f"GET {path}"))) == 200
        self.settle(100)
        self.core.allocator.check_invariants()

    def _tell(self, sender, kind, fields):
        body = JSON.check(kind, json.dumps(fields).encode())
        name = "mesos.scheduler.Call" if kind is Call else kind.DESCRIPTOR.full_name
        answer = self._wire.exchange(message(sender, name, body))
        assert status_of(answer) == 202, answer

    def _read_state(self):
        answers = [self._reader.exchange(json_call("/api/v1", {"type": name})) for name in _STATE_READS]
        self.settle()
        assert set(map(status_of, answers)) == {200}
        return answers, dict(self.store.records)
