"""A framework that keeps every agent busy, an operator who keeps changing things, and what both were told."""

import asyncio
import contextlib
import itertools
from collections import defaultdict

from harness.cluster import USER
from offerd.client import Quota
from offerd.client.scheduler.subscription import Subscription
from offerd.model.errors import UnavailableError
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

ROLE = "work"
WHOLE_RUN, LONG = 1, 2  # The ports of a task that lasts to the end, and of those that last through a fault.
# A port is what a task holds. The kernel's lock tells if another task has it too, whatever the cluster believes.
TASK = """
cd "$1"; exec 9>"port-$3"
echo "start $2" >>records
flock -n 9 || echo "clash $2" >>records
if [ "$4" = ever ]; then until [ -e stop ]; do sleep 1; done; else sleep "$4"; fi
echo "end $2" >>records
"""


def scalar(name, value, **fields):
    return pb.Resource(name=name, type=pb.Value.SCALAR, scalar={"value": value}, **fields)


class Work:
    def __init__(self, http, operator, directory, rng):
        self._operator, self._directory, self._rng = operator, directory, rng
        self._numbers, self._wants_reservation = itertools.count(), False
        self.epoch, self.launching = 0, True
        self.finished_on = defaultdict(set)  # The hosts, by the epoch in which the task was launched.
        self.launched = {}  # Each task's epoch and host.
        self.updates = defaultdict(list)  # The states of each task that came from its agent.
        self.master_states = defaultdict(set)  # The states of each task that came from a master.
        self.weights, self.quotas, self.reservations = set(), set(), set()  # Those that were acknowledged.
        capabilities = [{"type": name} for name in ("MULTI_ROLE", "RESERVATION_REFINEMENT", "PARTITION_AWARE")]
        info = pb.FrameworkInfo(
            name="work", user=USER, roles=[ROLE], checkpoint=True, failover_timeout=3600, capabilities=capabilities
        )
        self.subscription = Subscription(
            http, operator.leader, info, self._receive, lambda error: None, master_has_limits=True
        )

    def next_epoch(self):
        self.epoch, self._wants_reservation = self.epoch + 1, True

    async def keep_operating(self):
        for role in map("role{}".format, itertools.count()):
            with contextlib.suppress(UnavailableError, TimeoutError):
                async with asyncio.timeout(2):
                    await self._operator.set_weights({role: 2})
                    self.weights.add(role)
                    await self._operator.set_quotas({role: Quota(limits={"cpus": 1})})
                    self.quotas.add(role)
            await asyncio.sleep(0.25)

    def _send(self, kind, **fields):
        self.subscription.send(Call(type=kind, **{kind.lower(): fields}))

    def _receive(self, event):
        if event.type == Event.SUBSCRIBED:
            self._send("REVIVE")
        elif event.type == Event.OFFERS:
            for offer in event.offers.offers:
                self._use(offer)
        elif event.type == Event.UPDATE:
            self._on_update(event.update.status)
        elif event.type == Event.UPDATE_OPERATION_STATUS:
            self._on_operation(event.update_operation_status.status)

    def _use(self, offer):
        spans = [span for it in offer.resources if it.name == "ports" for span in it.ranges.range]
        free = {it.name: it.scalar.value for it in offer.resources if not it.reservations}
        ports = [port for span in spans for port in range(span.begin, span.end + 1)][: int(free.get("cpus", 0))]
        tasks = [self._task(offer, port) for port in ports if self.launching]
        operations = [{"type": "LAUNCH", "launch": {"task_infos": tasks}}] if tasks else []
        if self._wants_reservation and free.get("disk"):
            self._wants_reservation, name = False, f"reservation{self.epoch}"
            reservation = {"type": "DYNAMIC", "role": ROLE, "labels": {"labels": [{"key": name}]}}
            reserve = {"resources": [scalar("disk", 1, reservations=[reservation])]}
            operations.append({"type": "RESERVE", "id": {"value": name}, "reserve": reserve})
        self._send("ACCEPT", offer_ids=[offer.id], operations=operations, filters={"refuse_seconds": 0.5})

    def _task(self, offer, port):
        name, seconds = f"task{next(self._numbers)}", self._rng.uniform(0, 8 if port == LONG else 0.6)
        self.launched[name] = self.epoch, offer.hostname
        arguments = [self._directory, name, f"{offer.hostname}-{port}", "ever" if port == WHOLE_RUN else seconds]
        held = pb.Resource(name="ports", type=pb.Value.RANGES, ranges={"range": [{"begin": port, "end": port}]})
        return pb.TaskInfo(
            name=name,
            task_id={"value": name},
            agent_id=offer.agent_id,
            resources=[scalar("cpus", 1), scalar("mem", 64), held],
            command={"shell": False, "value": "sh", "arguments": ["sh", "-c", TASK, "task", *map(str, arguments)]},
        )

    def _on_update(self, status):
        name, state = status.task_id.value, pb.TaskState.Name(status.state)
        if not status.uuid:
            self.master_states[name].add(state)
            return
        self.updates[name].append(state)
        self._send("ACKNOWLEDGE", agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)
        if state == "TASK_FINISHED":
            epoch, host = self.launched[name]
            self.finished_on[epoch].add(host)

    def _on_operation(self, status):
        if status.state == pb.OPERATION_FINISHED:
            self.reservations.add(status.operation_id.value)
        if status.HasField("uuid"):
            fields = {"agent_id": status.agent_id, "operation_id": status.operation_id, "uuid": status.uuid.value}
            self._send("ACKNOWLEDGE_OPERATION_STATUS", **fields)
