"""The master's core on virtual time, with a real store, and agents and schedulers that are only their messages."""

import random
from collections import defaultdict
from contextlib import suppress
from itertools import count

from offerd.master.agents import removal
from offerd.master.dispatch import begin_call, message_handlers
from offerd.master.frameworks import subscription
from offerd.master.settings import MasterSettings
from offerd.master.startup import start
from offerd.master.state.master import MasterServices
from offerd.master.validation.frameworks import read_subscription
from offerd.model.errors import OfferdError
from offerd.simulator.clock import Process, Timeline
from offerd.simulator.store import Disk, VirtualStore
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call, Event
from offerd.wire.steps import finish

COMMIT_SECONDS = 0.01
MOMENT = 0.1


def scalar(name, value):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}}


def handle_call(master, framework, call):
    """Carry out a call after the framework's earlier ones. Only an error in its first step is raised."""

    def begin_later():
        if not framework.removed:
            yield from begin_call(master, framework, call) or ()

    def unanswered(steps):
        with suppress(OfferdError):
            yield from steps

    if steps := begin_later() if framework in master.backlog.queues else begin_call(master, framework, call):
        master.backlog.in_order(framework, unanswered(steps))


def subscribe(master, call, stream):
    return subscription.subscribe(master, call, stream, finish(read_subscription(master.allocator, call)))


class Core:
    """A master that can be restarted. This object is also the master's `Mailer`."""

    def __init__(self, commit_seconds=lambda: COMMIT_SECONDS, **settings):
        self.timeline, self.disk = Timeline(), Disk(commit_seconds)
        self.settings = MasterSettings(**{"max_agent_ping_timeouts": 10**9} | settings)
        self.process, self._terms, self._random = None, count(), random.Random(1)
        self.restart()

    def restart(self):
        if self.process:
            self.process.die()
        self.process, self.mail = Process(self.timeline), defaultdict(list)
        store, draw = VirtualStore(self.disk, self.process), self._random
        services = MasterServices(self.process, store, self, lambda: draw.randbytes(16), draw.random, None)
        self.master = start(pb.MasterInfo(id=f"m{next(self._terms)}", ip=0, port=1), self.settings, services)
        self.handlers = message_handlers(self.master)

    def wait(self, seconds=MOMENT):
        self.timeline.advance(seconds)

    def send(self, pid, name, body, may_wait=False):
        self.mail[pid, name].append(body)

    def backlog(self, pid):
        return 0

    def unlink(self, pid):
        pass


class Agent:
    def __init__(self, core, name="a", ip=None, resources=None, **facts):
        self.ip, self.resources = ip or name, resources or [scalar("cpus", 64), scalar("mem", 1e5)]
        self.core, self.id, self.pid, self.facts = core, {"value": name}, f"slave(1)@{self.ip}:1", facts
        self.key, self.tasks, self.infos = ids.encode(name), {}, {}

    def runs(self, info, task_id, **fields):
        self.infos[info.id.value] = info
        self.tasks[task_id] = pb.Task(
            **{"name": task_id, "task_id": {"value": task_id}, "framework_id": info.id, "agent_id": self.id}
            | {"state": "TASK_RUNNING", "resources": [scalar("cpus", 0.001)]}
            | fields
        )
        return self

    def report(self, **fields):
        return internal.ReregisterSlaveMessage(
            slave={"hostname": self.id["value"], "id": self.id, "resources": self.resources},
            agent_capabilities=[{"type": it} for it in pb.AgentInfo.Capability.Type.keys()[1:]],
            resource_version_uuid={"value": bytes(16)},
            **{"tasks": self.tasks.values(), "frameworks": self.infos.values()} | self.facts | fields,
        )

    def tell(self, message):
        self.core.handlers[message.DESCRIPTOR.full_name](self.pid, message.SerializeToString())

    def returns(self, **fields):
        self.tell(self.report(**fields))
        self.core.wait()
        return self

    def leaves(self):
        removal.on_link_closed(self.core.master, self.pid.partition("@")[2])
        self.core.wait()

    def update(self, task_id, state, latest=None, **fields):
        """Send a status update, and return the status. `latest` is the state of a later one that waits its turn."""
        task, uuid = self.tasks[task_id], random.Random(task_id + state).randbytes(16)
        task.state, task.status_update_state, task.status_update_uuid = state, state, uuid
        status = pb.TaskStatus(task_id=task.task_id, agent_id=self.id, state=state, uuid=uuid, **fields)
        update = {"framework_id": task.framework_id, "slave_id": self.id, "timestamp": self.core.process.time()}
        self.tell(
            internal.StatusUpdateMessage(update=update | {"status": status, "uuid": uuid, "latest_state": latest})
        )
        return status

    def take(self, kind):
        """The messages of this type that the agent has been sent since the last call."""
        return list(map(kind.FromString, self.core.mail.pop((self.pid, kind.DESCRIPTOR.full_name), ())))


class Scheduler:
    """A subscribed scheduler, which is also its own `EventStream`."""

    def __init__(self, core, info=None, **fields):
        usual = {"user": "nobody", "name": "f", "checkpoint": True, "capabilities": [{"type": "PARTITION_AWARE"}]}
        self.core, self.events, self.is_open = core, [], True
        call = Call.Subscribe(framework_info=info or usual | fields)
        self.framework, self.info = subscribe(core.master, call, self), call.framework_info

    def send(self, event):
        self.events.append(Event.FromString(event))

    def close(self):
        self.is_open = False

    def leaves(self):
        subscription.disconnect(self.core.master, self.framework)

    def call(self, name, **payload):
        call = Call(type=name, framework_id=self.info.id, **({name.lower(): payload} if payload else {}))
        handle_call(self.core.master, self.framework, views.SchedulerCall.FromString(call.SerializeToString()))

    def acknowledge(self, status):
        self.call("ACKNOWLEDGE", agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)

    def states(self, task_id):
        statuses = (it.update.status for it in self.events if it.type == Event.UPDATE)
        return [pb.TaskState.Name(it.state) for it in statuses if it.task_id.value == task_id]

    def errors(self):
        return [it.error.message for it in self.events if it.type == Event.ERROR]
