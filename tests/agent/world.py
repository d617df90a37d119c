"""Virtual time, disk, network and processes around the real core of an agent."""

import random
from collections import defaultdict

from offerd.agent import recovery
from offerd.agent.executors import executor_calls, reports
from offerd.agent.host import HostError, ProcessReport
from offerd.agent.protocol import messages
from offerd.agent.state.agent import Agent, AgentConfig, DaemonHooks
from offerd.daemons.agent import executor_v0
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.text_forms import parse_attributes, parse_resources
from offerd.simulator.clock import Process, Timeline, VirtualTimer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call, Event
from offerd.wire.proto.statistics_pb2 import ResourceStatistics

MASTER = "master@10.0.0.1:5050"
AGENT_ID = "S0"
RESOURCES = "cpus:4;mem:4096;disk:4096;ports:[31000-31099]"


class Store:
    """Nothing is durable until `commit`."""

    def __init__(self, disk):
        self.disk, self.changes, self.waiting = disk, {}, []

    def load(self, table):
        return dict(sorted(self.disk[table].items()))

    def put(self, table, key, value):
        self.changes[table, key] = value

    def put_lazily(self, table, key, make):
        self.put(table, key, make())

    def delete(self, table, key):
        self.changes[table, key] = None

    def when_durable(self, callback):
        if self.changes or self.waiting:
            self.waiting.append(callback)
        else:
            callback()

    def write(self):
        for (table, key), value in self.changes.items():
            self.disk[table][key] = value
            if value is None:
                del self.disk[table][key]
        self.changes = {}

    def commit(self):
        self.write()
        while self.waiting:
            self.waiting.pop(0)()


class Machine:
    """The host and its supervisor, which outlive agents."""

    def __init__(self):
        self.launches, self.processes, self.signals = [], {}, []
        self.sandboxes, self.volumes, self.failure = {}, set(), None
        self.allotments, self.execs, self.probes = {}, [], []
        self.gpus, self.history = 0, ""

    def sandbox_path(self, run):
        return "/" + "/".join(run)

    def open_sandbox(self, run, user):
        if user == "nobody-at-all":
            raise HostError("no such user")
        self.sandboxes.setdefault(run.container_id, {})

    def attach_volumes(self, run, volumes):
        self.sandboxes[run.container_id] = {place: volume.id for place, volume in volumes.items()}

    def close_sandbox(self, run):
        self.sandboxes.pop(run.container_id, None)
        self.allotments.pop(run.container_id, None)

    def name_task(self, run, task_id):
        assert run.parent in self.sandboxes

    def allot(self, run, allotment):
        others = sum(it.gpus for key, it in self.allotments.items() if key != run.container_id)
        if allotment.gpus and allotment.gpus + others > self.gpus:
            raise HostError("no free GPU")
        self.allotments[run.container_id] = allotment

    def log_sizes(self, run):
        return None

    def prepare(self, run, command):
        pass

    def launch_inside(self, key, run, command):
        self.execs.append((key, command))
        self.processes[key] = ProcessReport(key, 99, True)

    def probe(self, endpoint, on_result):
        self.probes.append((endpoint, timer := VirtualTimer(None, on_result, ())))
        return timer

    def statistics(self, run):
        return ResourceStatistics()

    def join_networks(self, run, container, resources):
        assert run.container_id in self.sandboxes

    def network_infos(self, run):
        return ()

    def stderr_tail(self, run):
        return "last words"

    def launch(self, run, command):
        self.launches.append((run, command))
        pid = 0 if command.runs_after else 100 + len(self.launches)
        self.processes[run.container_id] = ProcessReport(run.container_id, pid, True)

    def signal(self, key, number):
        self.signals.append((key, number))

    def forget(self, key):
        self.processes.pop(key, None)

    def change_volumes(self, created, destroyed):
        if self.failure:
            raise HostError(self.failure)
        self.volumes = self.volumes - {it.id for it in destroyed} | {it.id for it in created}


class Stream:
    def __init__(self):
        self.events, self.closed, self.backlog = [], False, 0

    def send(self, event):
        self.events.append(Event.FromString(event))

    def close(self):
        self.closed = True

    def take(self):
        events, self.events = self.events, []
        return [Event.Type.Name(event.type) for event in events]


class World:
    def __init__(self, seed=0):
        self.random = random.Random(seed)
        self.disk, self.machine, self.timeline = defaultdict(dict), Machine(), Timeline(now=1000.0)
        self.clock = Process(self.timeline)
        self.mail, self.unlinked, self.stopped = [], 0, False
        self.commits_at_once, self.is_link_stalled = True, False

    def start(self, resources=RESOURCES, attributes="", hostname="host", cleanup=False, **options):
        """Start an agent. Any earlier one has crashed, and lost what it had not committed."""
        info = pb.AgentInfo(
            hostname=hostname,
            resources=to_messages(parse_resources(resources)),
            attributes=parse_attributes(attributes),
        )
        config = AgentConfig(info=info, pid="slave(1)@10.0.0.2:5051", master=MASTER, **options)
        self.clock.die()
        self.clock, self.store, self.mail = Process(self.timeline), Store(self.disk), []
        hooks = DaemonHooks(on_stopped=self.on_stopped)
        self.agent = Agent(config, self.clock, self.store, self, self.machine, self.machine, self.random, hooks)
        self.handlers = messages.handlers(self.agent) | executor_v0.handlers(self.agent)
        recovery.restore(self.agent, check=not cleanup)
        self.reported = dict(self.machine.processes)
        if cleanup:
            recovery.clean_up(self.agent, list(self.reported.values()))
        else:
            recovery.start(self.agent, list(self.reported.values()), self.machine.history)
        self.settle()

    def on_stopped(self):
        self.stopped = True

    def settle(self):
        while self.commits_at_once:
            self.store.commit()
            if not self.report_processes():
                return

    def report_processes(self):
        news = [report for key, report in self.machine.processes.items() if self.reported.get(key) != report]
        for report in news:
            self.reported[report.key] = report
            reports.on_process(self.agent, report)
        return news

    def advance(self, seconds):
        end = self.timeline.now + seconds
        while self.timeline.step(end):
            self.settle()

    # The network.

    def send(self, pid, name, body):
        self.mail.append((pid, getattr(internal, name.rpartition(".")[2]).FromString(body)))

    def backlog(self, pid):
        return sum(message.ByteSize() for _, message in self.mail) if self.is_link_stalled else 0

    def unlink(self, pid):
        self.unlinked += 1

    def tell(self, message, sender=MASTER):
        self.handlers[message.DESCRIPTOR.full_name](sender, message.SerializeToString())
        self.settle()

    def take(self, kind):
        taken = [message for _, message in self.mail if isinstance(message, kind)]
        self.mail = [item for item in self.mail if not isinstance(item[1], kind)]
        return taken

    def break_link(self):
        messages.on_exit(self.agent, MASTER.partition("@")[2])

    # The master.

    def accept_registration(self, *reconciliations, silence=10**6):
        """Answer the agent's request, and return it."""
        request = (self.take(internal.RegisterSlaveMessage) or self.take(internal.ReregisterSlaveMessage))[-1]
        answer = {"slave_id": {"value": AGENT_ID}, "connection": {"total_ping_timeout_seconds": silence}}
        if isinstance(request, internal.RegisterSlaveMessage):
            self.tell(internal.SlaveRegisteredMessage(**answer))
        else:
            self.tell(internal.SlaveReregisteredMessage(**answer, reconciliations=reconciliations))
        return request

    def run(self, name="t", framework=None, launch_executor=None, **fields):
        task = task_info(name, **fields)
        order = {"framework": framework or framework_info(), "task": task, "launch_executor": launch_executor}
        self.tell(internal.RunTaskMessage(**order))

    def run_group(self, *names, executor=None, framework=None, **fields):
        tasks = [task_info(name, **{"command": {"value": name}, **fields}) for name in names]
        order = {"framework": framework or framework_info(), "executor": executor or executor_info()}
        self.tell(internal.RunTaskGroupMessage(**order, task_group={"tasks": tasks}))

    def kill(self, name="t", grace=None, cause=None):
        policy = None if grace is None else {"grace_period": duration(grace)}
        names = {"framework_id": {"value": "F"}, "task_id": {"value": name}}
        self.tell(internal.KillTaskMessage(**names, kill_policy=policy, cause=cause))

    def tear_down(self, framework="F"):
        self.tell(internal.ShutdownFrameworkMessage(framework_id={"value": framework}))

    def updates(self):
        return [message.update for message in self.take(internal.StatusUpdateMessage)]

    def acknowledge(self, update):
        names = {"slave_id": update.slave_id, "framework_id": update.framework_id, "task_id": update.status.task_id}
        self.tell(internal.StatusUpdateAcknowledgementMessage(**names, uuid=update.uuid))

    def statuses(self):
        """Acknowledge updates until there are no more, and return their statuses."""
        seen = []
        while updates := self.updates():
            seen += [update.status for update in updates]
            for update in updates:
                self.acknowledge(update)
        return seen

    def states(self):
        return [pb.TaskState.Name(status.state).removeprefix("TASK_") for status in self.statuses()]

    # Processes.

    def key(self, executor="t"):
        """Of an executor, a command task, or the task of a group whose command is its name."""
        launches = reversed(self.machine.launches)
        return next(run.container_id for run, command in launches if executor in (run.executor_id, command.info.value))

    def signals(self):
        taken, self.machine.signals = self.machine.signals, []
        return [number for _, number in taken]

    def end(self, executor="t", status=0, heard=True, **report):
        key = executor if executor in self.machine.processes else self.key(executor)
        self.machine.processes[key] = ProcessReport(key, self.machine.processes[key].pid, False, status, **report)
        if heard:
            self.settle()

    # A custom executor.

    def call(self, kind, executor="e", framework="F", stream=None, **payload):
        names = {"framework_id": {"value": framework}, "executor_id": {"value": executor}}
        call = Call(type=kind, **names, **{kind.lower(): payload or {}})
        caller, stream = executor_calls.caller_of(self.agent, call), stream or Stream()
        if kind == "SUBSCRIBE":
            executor_calls.subscribe(self.agent, caller, call.subscribe, stream)
        else:
            executor_calls.handle(self.agent, caller, call)
        self.settle()
        return stream

    def report(self, state, name="t", framework="F", **fields):
        status = {"task_id": {"value": name}, "state": state, "source": "SOURCE_EXECUTOR"}
        status |= {"uuid": self.random.randbytes(16), **fields}
        self.call("UPDATE", framework=framework, status=status)
        return status

    def stored(self):
        """The tables that hold anything, but for the agent's own."""
        return {table for table, rows in self.disk.items() if rows} - {"agent"}


def duration(seconds):
    return {"nanoseconds": int(seconds * 1e9)}


def framework_info(*capabilities, checkpoint=True, id="F"):
    listed = [{"type": capability} for capability in capabilities]
    return pb.FrameworkInfo(id={"value": id}, user="me", name="test", checkpoint=checkpoint, capabilities=listed)


def executor_info(**fields):
    return pb.ExecutorInfo(**{"executor_id": {"value": "e"}, "command": {"value": "./executor"}, **fields})


def task_info(name, **fields):
    defaults = {"resources": to_messages(parse_resources("cpus:1"), "web")}
    defaults |= {} if "executor" in fields else {"command": {"value": "work"}}
    return pb.TaskInfo(name=name, task_id={"value": name}, agent_id={"value": AGENT_ID}, **(defaults | fields))
