"""The master's two edges. An input is a few requests, one after another.

Each is a line that says where it goes, and then its body. They are separated by `NEXT`.
"""

import contextlib
import json
from functools import cache
from urllib.parse import urlencode

from differential import samples
from differential.mutation import mutate
from harness import messages as m
from harness.messages import ident
from harness.wire import call_body
from offerd.wire.codec import JSON
from offerd.wire.errors import WireError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import master_pb2, scheduler_pb2
from offerd.wire.proto.maintenance_pb2 import Schedule
from offerd.wire.proto.quota_pb2 import QuotaRequest

from .world import AGENT_INFO, AGENT_PID, DRIVER_PID, FRAMEWORK_INFO, REGISTRATION, World, message, request

NEXT = b"\n~~\n"
MAX_REQUESTS = 4
_CHUNKED = (
    b"POST /api/v1 HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Type: application/json\r\n"
    b"Upgrade: h2c\r\nConnection: Upgrade\r\n\r\n"
)


class Edge:
    offers_to_driver = False

    def __init__(self):
        self._world = None

    def run(self, data):
        """A world is used again as long as it has refused everything."""
        world, self._world = self._world or World(self.offers_to_driver), None
        with contextlib.ExitStack() as stack:
            stack.enter_context(world)
            steps = (step.partition(b"\n") for step in data.split(NEXT)[:MAX_REQUESTS])
            if all([self.send(world, line.decode("latin-1"), body) for line, _, body in steps]):  # noqa: C419  Send all.
                self._world = world
                stack.pop_all()
            else:
                world.check_aftermath()

    def close(self):
        if self._world:
            self._world.close()
            self._world = None

    def sample(self, random):
        return NEXT.join(self.sample_request(random) for _ in range(random.choice([1, 1, 2, 3])))

    def document(self, random, kind, fields):
        text = json.dumps(mutate(random, kind.DESCRIPTOR, json.loads(json.dumps(fields))))
        for name, value in self.names().items():
            text = text.replace(name, value)
        return text.encode()

    @cache  # noqa: B019  There are two edges.
    def names(self):
        with World(self.offers_to_driver) as world:
            return world.names()


def _scheduler_call(random):
    draw, own = random.random(), {"framework_id": ident("$framework")}
    if draw < 0.4:
        operations = [samples.offer_operation(random, f"t{number}") for number in range(random.choice([1, 2]))]
        return call_body("ACCEPT", {"offer_ids": [ident("$offer")], "operations": operations}) | own
    if draw < 0.5:
        return call_body("SUBSCRIBE", samples.subscription(random))
    if draw < 0.6:
        update = {"framework_info": FRAMEWORK_INFO | {"id": ident("$framework")}}
        return call_body(random.choice(["UPDATE_FRAMEWORK", "SUBSCRIBE"]), update) | own
    return samples.scheduler_call(random)


class JsonEdge(Edge):
    """The line is a method and a target. With `raw`, the body is sent as it is, in place of a request."""

    def send(self, world, line, body):
        if line == "raw":
            return world.check(body, may_be_partial=True)
        headers = ["Content-Type: application/json", *([] if b"SUBSCRIBE" in body else [world.stream_header])]
        return world.check(request(line, body, *headers), may_be_partial=not line.isprintable())

    def sample_request(self, random):
        draw = random.random()
        if draw < 0.5:
            return b"POST /api/v1/scheduler\n" + self.document(random, scheduler_pb2.Call, _scheduler_call(random))
        if draw < 0.8:
            return b"POST /api/v1\n" + self.document(random, master_pb2.Call, samples.operator_call(random))
        agent, framework = self.names()["$agent"], self.names()["$framework"]
        form = {"slaveId": agent, "resources": samples.reservable(random), "volumes": [samples.volume(random)]}
        form = urlencode({name: it if name == "slaveId" else json.dumps(it) for name, it in form.items()})
        operation = random.choice(["reserve", "unreserve", "create-volumes", "destroy-volumes"])
        read = random.choice(["tasks", "slaves", "frameworks", "offerd/why", "logging/toggle", "files/read", "roles"])
        return random.choice(
            [
                b"POST /quota\n" + self.document(random, QuotaRequest, samples.quota_request(random)),
                b"POST /maintenance/schedule\n" + self.document(random, Schedule, samples.schedule(random)),
                f"PUT /weights\n{json.dumps(samples.weights(random))}".encode(),
                f"POST /machine/{random.choice(['up', 'down'])}\n{json.dumps(samples.MACHINES[:1])}".encode(),
                f"POST /master/{operation}\n{form}".encode(),
                f"POST /teardown\nframeworkId={framework}".encode(),
                b"DELETE /quota/db\n",
                f"GET /{read}?limit=1&offset=0&jsonp=f&name=web&slave_id={agent}&path=/a\n".encode(),
                b"raw\n" + _CHUNKED + b'13\r\n{"type":"GET_STATE"\r\n1\r\n}\r\n0\r\n\r\n',
                b"raw\nGET /state HTTP/1.0\r\nHost: [::1]:1\r\nAuthorization: Basic YTpi\r\nExpect: 1\r\n\r\n",
            ]
        )


class LibprocessEdge(Edge):
    """The line is the sender and the name of the message."""

    offers_to_driver = True

    def send(self, world, line, body):
        sender, _, name = line.partition(" ")
        return world.check(message(sender, name, body), may_be_partial=not line.isprintable())

    def sample_request(self, random):
        while True:
            if random.random() < 0.3:
                sender, kind, fields = DRIVER_PID, scheduler_pb2.Call, _scheduler_call(random)
            else:
                sender, name, fields = random.choice(_messages(random))
                kind = getattr(internal, f"{name}Message")
            if random.random() < 0.1:
                sender = random.choice([AGENT_PID, DRIVER_PID, "other@127.0.0.1:5053"])
            name = "mesos.scheduler.Call" if kind is scheduler_pb2.Call else kind.DESCRIPTOR.full_name
            with contextlib.suppress(WireError):
                return f"{sender} {name}\n".encode() + JSON.check(kind, self.document(random, kind, fields))


def _messages(random):
    agent, framework = {"slave_id": ident("$agent")}, {"framework_id": ident("$framework")}
    both, task, uuid = agent | framework, {"task_id": ident("t")}, {"uuid": samples.UUID}
    executor, identified = {"executor_id": ident("t")}, FRAMEWORK_INFO | {"id": ident("$framework")}
    state = {"state": random.choice(["TASK_RUNNING", "TASK_FINISHED", "TASK_LOST", "TASK_KILLING"])}
    resources = {"resources": [m.cpus(1) | {"allocation_info": {"role": "web"}}]}
    running = {"name": "t", "task_id": ident(random.choice("tu")), "agent_id": ident("$agent")} | both | state
    operation = {
        "info": m.reserve(m.cpus(1, samples.WEB), id="op"),
        "latest_status": {"state": random.choice(["OPERATION_PENDING", "OPERATION_FINISHED"])},
        "uuid": ident(samples.UUID),
    }
    returning = REGISTRATION | {
        "slave": AGENT_INFO | {"id": ident(random.choice(["$agent", "stranger"]))},
        "tasks": [running | resources],
        "executor_infos": [executor | framework | resources | {"command": {"value": "true"}}],
        "frameworks": [identified],
    }
    offers = {"offer_ids": [ident("$offer")], "filters": {}}
    of_agents = {
        "RegisterSlave": REGISTRATION,
        "ReregisterSlave": returning,
        "UnregisterSlave": agent,
        "PongSlave": {},
        "UpdateSlave": agent | {"operations": {"operations": [operation | framework]}},
        "UpdateOperationStatus": both | {"status": operation["latest_status"], "operation_uuid": operation["uuid"]},
        "StatusUpdate": {"update": both | uuid | {"status": task | state | uuid, "timestamp": 1}, "pid": AGENT_PID},
        "ExecutorToFramework": both | executor | {"data": samples.UUID},
        "ExitedExecutor": both | executor | {"status": 0},
    }
    of_drivers = {
        "RegisterFramework": {"framework": FRAMEWORK_INFO},
        "ReregisterFramework": {"framework": identified, "failover": True},
        "UnregisterFramework": framework,
        "DeactivateFramework": framework,
        "LaunchTasks": framework | offers | {"tasks": [samples.lone_task(random, "u")]},
        "KillTask": framework | task,
        "ReviveOffers": framework,
        "ReconcileTasks": framework | {"statuses": [task | state]},
        "StatusUpdateAcknowledgement": both | task | uuid,
        "FrameworkToExecutor": both | executor | {"data": samples.UUID},
        "ResourceRequest": framework,
        "Authenticate": {"pid": DRIVER_PID},
    }
    senders = {AGENT_PID: of_agents, DRIVER_PID: of_drivers}
    return [(sender, name, fields) for sender, table in senders.items() for name, fields in table.items()]
