"""A machine: its disk, its processes, and an agent's daemon that is started again whenever it ends."""

import signal
from collections.abc import Callable
from functools import partial

from offerd.agent import master_link, recovery
from offerd.agent.executors import executor_calls, reports
from offerd.agent.protocol import messages, shutdown
from offerd.agent.state.agent import Agent, AgentConfig, DaemonHooks
from offerd.agent.state.checkpoints import AGENT, UPDATES
from offerd.agent.state.lifecycles import AgentPhase
from offerd.model.errors import ForbiddenError, InvalidError, require
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.text_forms import parse_resources
from offerd.simulator.clock import Process
from offerd.simulator.faults.actors.executor import EXECUTOR_COMMAND, SimulatedExecutor
from offerd.simulator.faults.actors.host import Program, VirtualHost, VirtualSupervisor
from offerd.simulator.faults.actors.master import SimulatedMaster
from offerd.simulator.faults.checks.oracle import TrackedTask
from offerd.simulator.faults.environment import Environment
from offerd.simulator.network import VirtualMailer, VirtualStream
from offerd.simulator.store import VirtualStore
from offerd.store.group_commit import Changes
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.executor_pb2 import Call

_SHUTDOWN = internal.ShutdownMessage.DESCRIPTOR.full_name


class SimulatedMachine:
    capacity = parse_resources("cpus:3;gpus:1;mem:1024;disk:256;ports:[1-8]")
    core: Agent
    process: Process

    def __init__(self, env: Environment, master: SimulatedMaster, number: int) -> None:
        self._master = master
        self.env, self.hostname, self.ip = env, f"agent{number}", f"10.0.1.{number}"
        self.disk = env.disk(self._on_write)
        self.stored_volumes: set[str] = set()  # All that were ever stored. A crash may leave the directory of another.
        self.supervisor = VirtualSupervisor(env, self.hostname, self._begin)
        self.may_be_shut_down = False  # The operator has made a call after which the master shuts the agent down.
        self._needs_cleanup = False
        self._config = AgentConfig(
            info=pb.AgentInfo(hostname=self.hostname, port=5051, resources=to_messages(self.capacity)),
            pid=f"{self.hostname}@{self.ip}:5051",
            master="" if master.is_elected else master.pid,
            executor_registration_timeout=5.0,
            executor_shutdown_grace_period=2.0,
        )
        env.oracle.capacities[self.hostname] = self.capacity
        if master.is_elected:
            master.on_elected.append(self._look_for_leader)
        self._start()

    def volumes(self) -> set[str]:
        return {kind.volume_id for kind in self.core.total.scalars if kind.volume_id}

    def lose_power(self) -> None:
        self.supervisor.lose_power()
        self.process.die()

    def lose_supervisor(self) -> None:
        processes = self.supervisor.restart()
        if self.process.alive:
            recovery.on_all_processes(self.core, processes)

    def stop(self) -> None:
        if self.process.alive and self.core.phase is not AgentPhase.TERMINATING:
            shutdown.stop(self.core)

    def leave(self) -> None:
        if self.process.alive and self.core.phase is not AgentPhase.TERMINATING:
            self.env.oracle.waive_updates(self.hostname)
            shutdown.leave(self.core)

    def _start(self) -> None:
        env, cleans_up = self.env, self._needs_cleanup
        env.trace.note(self.hostname, "starts with --recover=cleanup" if cleans_up else "starts")
        self.process = process = env.process(self.hostname)
        process.on_death += [
            partial(env.trace.note, self.hostname, "DIES"),
            partial(env.after_downtime, self._start),
        ]
        mailer = VirtualMailer(env.network, process, self._config.pid)
        store, host = VirtualStore(self.disk, process), VirtualHost(self.supervisor, process)
        hooks = DaemonHooks(on_stopped=process.die)
        self.core = core = Agent(self._config, process, store, mailer, host, host, env.random, hooks)
        handlers = {name: partial(self._receive, name, handle) for name, handle in messages.handlers(core).items()}
        mailer.serve(handlers, partial(self._on_exit, core))
        self._needs_cleanup = False
        recovery.restore(core, check=not cleans_up)
        if cleans_up:
            env.oracle.waive_updates(self.hostname)
        processes = self.supervisor.connect(process, partial(reports.on_process, core))
        (recovery.clean_up if cleans_up else recovery.start)(core, processes)
        if self._master.is_elected:
            self._look_for_leader()

    def _on_write(self, changes: Changes) -> None:
        for (table, _), value in changes.items():
            if table == UPDATES and value is not None:
                self.env.oracle.on_update_stored(internal.StatusUpdate.FromString(value).status)
        if resources := changes.get((AGENT, b"resources")):
            self.stored_volumes.update(it for it in self.supervisor.volumes if it.encode() in resources)

    def _look_for_leader(self) -> None:
        def follow() -> None:
            self.env.trace.note(self.hostname, "follows", self._master.pid)
            master_link.follow(self.core, self._master.pid)

        self.process.call_later(self.env.network.disconnect_delay.draw(self.env.random), follow)

    def _receive(self, name: str, handle: Callable[[str, bytes], None], sender: str, body: bytes) -> None:
        try:
            handle(sender, body)
        except ForbiddenError:
            require(sender != self.core.config.master, "an agent refused its own master", machine=self.hostname)
        else:
            if name == _SHUTDOWN:
                self._on_shutdown(body)

    def _on_exit(self, core: Agent, address: str) -> None:
        self.env.trace.note(self.hostname, "loses its link to", address)
        messages.on_exit(core, address)

    def _on_shutdown(self, body: bytes) -> None:
        require(self.may_be_shut_down, "an agent was shut down for no reason", machine=self.hostname)
        self.env.oracle.waive_updates(self.hostname)
        is_gone = "gone" in internal.ShutdownMessage.FromString(body).message
        self._needs_cleanup = is_gone and not self.env.fault_chance(0.5)  # Otherwise it first tries to register.

    def _begin(self, program: Program, command: str) -> None:
        env = self.env
        env.trace.note(self.hostname, "runs", command, "as", program.run.executor_id)
        program.process.on_death.append(partial(env.trace.note, self.hostname, "ends", program.run.executor_id))
        if command == EXECUTOR_COMMAND:
            SimulatedExecutor(env, program, lambda: (partial(_serve_executor, self.core), self.process))
            return
        task = env.oracle.tasks.get(program.run.executor_id) or env.oracle.tasks[command]  # The latter is of a group.
        env.oracle.start(task)
        program.on_abandoned = partial(env.oracle.stop, task)
        program.process.on_death += [partial(env.oracle.stop, task), partial(env.oracle.release, task)]
        self._behave(program, task)

    def _behave(self, program: Program, task: TrackedTask) -> None:
        env = self.env
        program.process.call_later(task.seconds, program.exit, env.fault_chance(0.1) << 8)
        if env.chance(0.7):
            program.on_terminate = partial(program.exit_slowly, signal.SIGTERM)


def _serve_executor(core: Agent, call: Call, open_stream: Callable[[], VirtualStream]) -> bool:
    try:
        executor = executor_calls.caller_of(core, call)
    except (InvalidError, ForbiddenError):
        return False
    if call.type == Call.SUBSCRIBE:
        executor_calls.subscribe(core, executor, call.subscribe, open_stream())
    else:
        executor_calls.handle(core, executor, call)
    return True
