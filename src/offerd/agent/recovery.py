"""The start and the stop of an agent, and the processes that it finds or loses on the way.

restore(agent)              read the store, and refuse flags that contradict it
start(agent, processes)     take up what still runs, wait for custom executors to return, and register
stop(agent) or leave(agent) end what must not outlive this process, or everything; then `agent.on_stopped`
"""

import contextlib
import signal
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import structlog

from offerd.agent import container_resources, updates
from offerd.agent.executors import api_containers, command_executor, custom_executor, default_executor, runs
from offerd.agent.host import HostError, ProcessReport
from offerd.agent.protocol import draining, frameworks, operations, pending_launches, registration
from offerd.agent.reconfiguration import forbidden_changes
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent, AgentPhase
from offerd.agent.state.records import Cause, ExecutorKind, ExecutorPhase, Framework
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import Resources, ShortfallError
from offerd.model.resources.operations import apply_checkpointed
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()

_UNKNOWN_PID = -1


def restore(agent: Agent, *, check: bool = True) -> None:
    before, checkpointed = checkpoints.load_identity(agent)
    checkpoints.load_doomed_volumes(agent)
    if check:
        agent.total = _total(agent, checkpointed)
    changes = list(forbidden_changes(before, agent.config.info, additive=agent.config.additive)) if before else []
    if changes and check and checkpoints.has_rebooted(agent):
        # As in Mesos. Nothing runs any more, and a machine that came back with less memory should come back by itself.
        log.warning("the machine has restarted and changed, so it joins as a new agent", changes="; ".join(changes))
        checkpoints.forget_all_but_resources(agent)
        return
    checkpoints.load_work(agent)
    if before:
        agent.id = before.id.value
        if check:
            _refuse([*changes, *_port_change(agent, before)], agent.id)


def _total(agent: Agent, checkpointed: Resources) -> Resources:
    try:
        return apply_checkpointed(agent.declared, checkpointed)
    except ShortfallError:
        raise ConflictError(
            f"--resources gives '{agent.declared}', too little for the reservations and volumes '{checkpointed}'. "
            "Restore the old --resources and release them, or start with an empty --work_dir."
        ) from None


def _port_change(agent: Agent, before: pb.AgentInfo) -> Iterator[str]:
    has_callers = any(executor.kind is ExecutorKind.CUSTOM for executor in agent.executors.values())
    if before.port != agent.config.info.port and has_callers and not checkpoints.has_rebooted(agent):
        yield f"--port is now {agent.config.info.port}, and its executors know it at {before.port}"


def _refuse(changes: list[str], agent_id: str) -> None:
    if changes:
        raise ConflictError(
            f"Cannot recover agent {agent_id}: {'; '.join(changes)}. Restore the old flags, or run once with "
            "--recover=cleanup, which ends the agent's tasks so that it can join as a new one."
        )


def start(agent: Agent, processes: Sequence[ProcessReport], history: str = "") -> None:
    if agent.id:
        checkpoints.save_identity(agent)
    _take_up(agent)
    on_all_processes(agent, processes, history)
    if agent.volumes_to_remove:
        pending_launches.review_soon(agent)
    expected = {executor for executor in agent.executors.values() if executor.phase is ExecutorPhase.REGISTERING}
    agent.wait_for(expected, partial(_recovered, agent))


def _recovered(agent: Agent) -> None:
    agent.recovered_at = agent.clock.time()
    draining.kill_all(agent)
    registration.begin(agent)


def clean_up(agent: Agent, processes: Sequence[ProcessReport]) -> None:
    """In place of `start`: end everything and forget the agent's ID. Reservations and volumes stay."""
    _take_up(agent)
    on_all_processes(agent, processes)
    for uuid in list(agent.operations):
        operations.forget(agent, uuid)
    shut_down(agent, forget_identity=True)


def _take_up(agent: Agent) -> None:
    for executor in agent.executors.values():
        with contextlib.suppress(HostError):  # A process that runs is worth more than its sandbox.
            agent.host.open_sandbox(executor.run, executor.user)
            container_resources.apply(agent, executor)
        if executor.is_command:
            command_executor.watch(agent, executor)
        elif executor.kind is ExecutorKind.CUSTOM:
            custom_executor.expect_back(agent, executor)
        container_resources.watch_released(agent, executor)
    for task in [task for task in agent.tasks() if not (task.executor or task.ended)]:
        updates.announce(agent, task, runs.DROPPED_IN_RESTART)  # It was waiting for resources.
    api_containers.take_up(agent)


def on_all_processes(agent: Agent, processes: Sequence[ProcessReport], history: str = "") -> None:
    """All that the supervisor knows. It is a new one, or the agent is.

    While its history stays the same it has forgotten nothing by itself, so what it does not know has never started.
    """
    is_whole = checkpoints.continues_history(agent, history)
    known = {report.key for report in processes}
    agent.orphans &= known
    launched = [*agent.guests, *(key for key, it in (agent.executors | agent.containers).items() if it.launched)]
    missing = [key for key in launched if key not in known]
    cause = (
        "the agent died during the launch"
        if is_whole
        else "the machine restarted, or the supervisor's journal was lost"
    )
    lost = partial(ProcessReport, pid=_UNKNOWN_PID, running=False, error=cause, is_dropped=is_whole)
    for report in (*processes, *map(lost, missing)):
        on_process(agent, report)


def on_process(agent: Agent, report: ProcessReport) -> None:
    if not report.running:
        agent.orphans.discard(report.key)
    if executor := agent.executors.get(report.key):
        keeper = default_executor if executor.parent else command_executor if executor.is_command else custom_executor
        keeper.on_process(agent, executor, report)
        return
    if container := agent.containers.get(report.key):
        api_containers.on_process(agent, container, report)
        return
    if report.key in agent.guests:
        (agent.guests[report.key] if report.running else agent.guests.pop(report.key))(report)
    elif report.running:  # It was not checkpointed.
        agent.orphans.add(report.key)
        agent.when_durable(agent.host.signal, report.key, int(signal.SIGKILL))
    if not report.running:
        agent.when_durable(agent.host.forget, report.key)


def stop(agent: Agent) -> None:
    """Checkpointed tasks and standalone containers run on, for the next agent in this work directory."""
    _wind_down(agent, [framework for framework in agent.frameworks.values() if not framework.checkpoint])


def shut_down(agent: Agent, *, forget_identity: bool = False) -> None:
    """End everything."""
    api_containers.end_family(agent, "")
    _wind_down(agent, agent.frameworks.values(), forget_identity=forget_identity)


def leave(agent: Agent) -> None:
    """The master removes the agent at once, and reports its tasks as lost."""
    if agent.id:
        agent.send(internal.UnregisterSlaveMessage(slave_id=pb.AgentID(value=agent.id)))
    shut_down(agent)


def _wind_down(agent: Agent, doomed: Iterable[Framework], *, forget_identity: bool = False) -> None:
    def done() -> None:
        if forget_identity:
            checkpoints.forget_identity(agent)
        agent.when_durable(agent.on_stopped)

    agent.phase = AgentPhase.TERMINATING
    registration.pause(agent)
    for framework in list(doomed):
        frameworks.shut_down(agent, framework, Cause("its agent was shut down"))
    ending = [executor for executor in agent.executors.values() if executor.framework.terminating]
    agent.wait_for([*ending, *(it for it in agent.containers.values() if not it.is_stored)], done)
