"""The simulated process of the jobs framework: the real core behind thin edges, started again whenever it dies."""

from collections.abc import Callable
from functools import partial

from offerd.client.jobs.placement import Agent
from offerd.jobs.core import JobsCore
from offerd.jobs.state.world import ListedAgent, Listener, World
from offerd.master.state.master import Master
from offerd.master.tasks.kills import kill_for
from offerd.model.errors import InvalidError, require
from offerd.model.phrases import FAILED_OVER
from offerd.model.services import address_of
from offerd.simulator.clock import Process
from offerd.simulator.faults.actors.framework import RECONNECT_SECONDS
from offerd.simulator.faults.actors.master import SchedulerConnection, SimulatedMaster
from offerd.simulator.faults.jobs.tasks import ScriptedTask
from offerd.simulator.store import VirtualStore
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

JOBS_HOST = "jobs"


class SimulatedJobs:
    core: JobsCore
    process: Process

    def __init__(self, master: SimulatedMaster) -> None:
        self.env, self.master, self.disk = master.env, master, master.env.disk()
        self.tasks: dict[str, ScriptedTask] = {}  # All that it has asked a master to launch, by ID.
        self.on_kill: Callable[[ScriptedTask], object] = lambda task: None  # Called before a task's first KILL.
        self.down_until = 0.0  # It does not start again before this virtual time.
        self._start()

    def set_clock(self, error: float) -> None:
        """From now on, its time of day is ahead by so many seconds."""
        self.env.clock_errors[JOBS_HOST] = error

    def _start(self) -> None:
        env = self.env
        if env.timeline.now < self.down_until:
            env.timeline.after(self.down_until - env.timeline.now, self._start)
            return
        env.trace.note(JOBS_HOST, "starts")
        self.process = process = env.process(JOBS_HOST)
        process.on_death += [partial(env.trace.note, JOBS_HOST, "DIES"), partial(env.after_downtime, self._start)]
        store, subscribe = VirtualStore(self.disk, process), partial(_Link, self, process)
        list_agents = partial(self._list_agents, process)
        self.core = JobsCore(World(process, store, env.random.random, subscribe, list_agents, self._kill))

    def _kill(self, framework_id: str, task_ids: list[str]) -> None:
        for task_id in task_ids:
            self.tasks[task_id].kill_was_sent = True
        if self.master.process.alive:
            kill_for(self.master.core, framework_id, task_ids)

    def _list_agents(self, process: Process, on_listed: Callable[[list[ListedAgent] | None], None]) -> None:
        delay = partial(self.env.network.latency.draw, self.env.random)

        def answer() -> None:
            agents = _agents_of(self.master.core) if self.master.process.alive else None
            process.call_later(delay(), on_listed, agents)

        process.call_later(delay(), answer)


class _Link:
    def __init__(self, jobs: SimulatedJobs, process: Process, info: pb.FrameworkInfo, listener: Listener) -> None:
        self._jobs, self._env, self._process, self._info, self._listener = jobs, jobs.env, process, info, listener
        self._hostnames: dict[str, str] = {}  # By agent's ID.
        self._is_subscribed = False
        self._connect()

    def send(self, call: Call) -> None:
        if not (self._is_subscribed and self._process.alive):
            return
        call.framework_id.value = self._info.id.value
        for info in (it for operation in call.accept.operations for it in operation.launch.task_infos):
            task = ScriptedTask.of(info, self._info.id.value, self._hostnames[info.agent_id.value])
            require(task.id not in self._env.oracle.tasks, "an attempt was launched twice", task=task.id)
            self._env.oracle.tasks[task.id] = self._jobs.tasks[task.id] = task
        if (victim := self._jobs.tasks.get(call.kill.task_id.value)) and not victim.kill_was_sent:
            self._jobs.on_kill(victim)
            victim.kill_was_sent = True
        self._connection.call(call)

    def _connect(self) -> None:
        self._connection = SchedulerConnection(
            self._jobs.master, self._process, self._on_event, self._on_end, self._on_refusal
        )
        subscribe = Call.Subscribe(framework_info=self._info, suppressed_roles=self._info.roles)
        self._connection.call(Call(type=Call.SUBSCRIBE, framework_id=self._info.id, subscribe=subscribe))

    def _on_end(self) -> None:
        self._is_subscribed = False
        self._listener.lost()
        self._process.call_later(self._env.random.uniform(0, RECONNECT_SECONDS), self._connect)

    def _on_refusal(self, error: InvalidError) -> None:
        require(self._listener.refused(error), f"the master refused a call of the jobs framework: {error}")

    def _on_event(self, encoded: bytes) -> None:
        event = Event.FromString(encoded)
        self._env.trace.note(JOBS_HOST, "gets", event)
        self._hostnames |= {it.agent_id.value: it.hostname for it in event.offers.offers}
        self._is_subscribed |= event.type == Event.SUBSCRIBED
        if event.type == Event.UPDATE and (task := self._jobs.tasks.get(event.update.status.task_id.value)):
            task.note(event.update.status)
            self._env.oracle.on_update_received(event.update.status)
        if event.type != Event.ERROR:
            self._listener.receive(event)
            return
        self._connection.drop()
        if FAILED_OVER in event.error.message:  # The SUBSCRIBE of an earlier connection has arrived late.
            self._on_end()
        else:
            self._is_subscribed = False
            self._listener.rejected(event.error.message)


def _agents_of(master: Master) -> list[ListedAgent]:
    listed = []
    for agent in master.agents.values():
        ip, _, port = address_of(agent.pid).rpartition(":")
        url = pb.URL(scheme="http", address=pb.Address(ip=ip, port=int(port)))
        volumes = frozenset((it.role, it.volume_id) for it in agent.account.total.scalars if it.volume_id)
        described = Agent.of(ids.text(agent.id), pb.AgentInfo.FromString(agent.encoded_info), url)
        listed.append(ListedAgent(described, agent.account.active, volumes))
    return listed
