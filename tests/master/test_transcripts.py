"""Runs the scenarios in `transcripts/` on the master's core and virtual time. Each shows only what peers see.

The commands are the methods of `Driver`. Every agent has one CPU, and every task takes all of it.
"""

import json
from pathlib import Path

from master.core import COMMIT_SECONDS, Agent, Core, Scheduler, scalar
from offerd.master.agents import maintenance, removal
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.maintenance_pb2 import Schedule
from offerd.wire.proto.scheduler_pb2 import Event
from offerd.wire.steps import finish
from transcripts import check_transcript, each_transcript

ONE_CPU = [scalar("cpus", 1)]


@each_transcript(Path(__file__).parent / "transcripts")
def test_transcript(transcript):
    check_transcript(transcript, Driver())


class Driver(Core):
    """The master's peers. After each command a tenth of a second passes, which is enough for a write."""

    def __init__(self):
        self.lines, self.agents, self.schedulers, self.partitioned = [], {}, {}, set()
        self.offer_ids, self.statuses, self.commit_seconds = [], {}, COMMIT_SECONDS

    def observe(self):
        self.wait()
        self.master.allocator.check_invariants()
        lines, self.lines = self.lines, []
        return lines

    # The master and its operator

    def start(self, **settings):
        """Every transcript begins with this. An agent is unreachable after five pings, 15 seconds apart."""
        settings = {name: json.loads(value) for name, value in settings.items()}
        super().__init__(lambda: self.commit_seconds, **{"max_agent_ping_timeouts": 5} | settings)

    def failover(self):
        self.restart()

    def advance(self, seconds):
        self.wait(float(seconds))

    def slow_registry(self, seconds):
        self.commit_seconds = float(seconds)

    def mark_gone(self, agent):
        removal.mark_gone(self.master, agent)

    def machine_down(self, agent):
        machines = [pb.MachineID(hostname=agent, ip=self.agents[agent].ip)]
        down = self.master.registry.down_machines.values()
        window = {"machine_ids": [*down, *machines], "unavailability": {"start": {"nanoseconds": 0}}}
        finish(maintenance.update_schedule(self.master, Schedule(windows=[window])))
        finish(maintenance.start_maintenance(self.master, machines))

    # Agents

    def reregister(self, agent, without=""):
        """The agent reports the tasks that it was sent. One that the master does not know is admitted."""
        if agent not in self.agents:
            self.agents[agent] = Agent(self, agent, ip=f"10.0.0.{len(self.agents) + 1}", resources=ONE_CPU)
        self.partitioned.discard(agent)
        self.agents[agent].tasks.pop(without, None)
        self.agents[agent].tell(self.agents[agent].report())

    def partition(self, agent):
        """Until it re-registers, the agent gets no message and answers no ping. Its link stays open."""
        self.partitioned.add(agent)

    def close_link(self, agent):
        self.partition(agent)
        self.agents[agent].leaves()

    def update(self, agent, task, state, latest=None):
        self.statuses[task] = self.agents[agent].update(task, state, latest)

    def send(self, pid, name, body, may_wait=False):
        [(agent_name, agent)] = [it for it in self.agents.items() if it[1].pid == pid]
        if agent_name in self.partitioned:
            return
        message = getattr(internal, name.rpartition(".")[2]).FromString(body)
        if isinstance(message, internal.PingSlaveMessage):
            self.process.call_soon(lambda: agent.tell(internal.PongSlaveMessage()))
            if message.connected:
                return
        if isinstance(message, internal.RunTaskMessage):
            agent.runs(message.framework, message.task.task_id.value, resources=ONE_CPU)
        self.lines.append(" ".join([agent_name, "<-", type(message).__name__, *_details(message)]))

    # Schedulers

    def subscribe(self, framework, partition_aware="true", checkpoint="true", failover_timeout="3600"):
        self.schedulers[framework] = _Scheduler(
            self,
            id={"value": framework},
            name=framework,
            checkpoint=json.loads(checkpoint),
            failover_timeout=float(failover_timeout),
            capabilities=[{"type": "PARTITION_AWARE"}] * json.loads(partition_aware),
        )

    def disconnect(self, framework):
        self.schedulers[framework].leaves()

    def accept(self, framework, offer, launch):
        offer_id, agent_id = self.offer_ids[int(offer.removeprefix("o")) - 1]
        task = {"name": launch, "task_id": {"value": launch}, "agent_id": {"value": agent_id}}
        operation = {"type": "LAUNCH", "launch": {"task_infos": [task | {"resources": ONE_CPU, "command": {}}]}}
        self.schedulers[framework].call("ACCEPT", offer_ids=[{"value": offer_id}], operations=[operation])

    def acknowledge(self, framework, task):
        self.schedulers[framework].acknowledge(self.statuses[task])

    def kill(self, framework, task):
        self.schedulers[framework].call("KILL", task_id={"value": task})

    def reconcile(self, framework, task, agent=None):
        named = {"task_id": {"value": task}, "agent_id": agent and {"value": agent}}
        self.schedulers[framework].call("RECONCILE", tasks=[named])

    def teardown(self, framework):
        self.schedulers[framework].call("TEARDOWN")

    def describe(self, event):
        match event.type:
            case Event.OFFERS:
                for offer in event.offers.offers:
                    self.offer_ids.append((offer.id.value, offer.agent_id.value))
                    yield f"o{len(self.offer_ids)} of {offer.agent_id.value}"
            case Event.RESCIND:
                yield f"o{[it[0] for it in self.offer_ids].index(event.rescind.offer_id.value) + 1}"
            case Event.UPDATE:
                status = event.update.status
                yield from (status.task_id.value, pb.TaskState.Name(status.state))
                if status.HasField("reason"):
                    yield pb.TaskStatus.Reason.Name(status.reason)
            case Event.FAILURE:
                yield event.failure.agent_id.value
            case Event.ERROR:
                yield event.error.message


class _Scheduler(Scheduler):
    def __init__(self, driver, **fields):
        self.name = fields["name"]
        super().__init__(driver, **fields)

    def send(self, event):
        event = Event.FromString(event)
        self.core.lines.append(" ".join([self.name, "<-", Event.Type.Name(event.type), *self.core.describe(event)]))

    def close(self):
        self.core.lines.append(f"{self.name} <- end of stream")


def _details(message):
    match message:
        case internal.RunTaskMessage():
            return [message.task.task_id.value]
        case internal.KillTaskMessage() | internal.StatusUpdateAcknowledgementMessage():
            return [message.task_id.value]
        case internal.ShutdownFrameworkMessage() | internal.UpdateFrameworkMessage():
            return [message.framework_id.value]
        case internal.SlaveReregisteredMessage():
            return [f"reconcile={it.task_id.value}" for asked in message.reconciliations for it in asked.statuses]
        case internal.ShutdownMessage():
            return [message.message]
        case internal.PingSlaveMessage():
            return ["connected=false"]
    return []
