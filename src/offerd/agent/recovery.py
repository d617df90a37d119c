"""The start of an agent: matching what it had stored with the processes that the supervisor still has.

The daemon calls `restore`, connects to the supervisor, and calls `start`, or `clean_up` for --recover=cleanup.
"""

import contextlib
from collections.abc import Sequence
from functools import partial

import structlog

from offerd.agent import container_resources, master_link, updates
from offerd.agent.executors import api_containers, command_executor, custom_executor, reports, terminations
from offerd.agent.host import HostError, ProcessReport
from offerd.agent.protocol import draining, operations, pending_launches, shutdown
from offerd.agent.reconfiguration import forbidden_changes
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import ExecutorPhase
from offerd.agent.state.records import ExecutorKind
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import Resources, ShortfallError
from offerd.model.resources.operations import apply_checkpointed

log = structlog.get_logger()

_UNKNOWN_PID = -1


def restore(agent: Agent, *, check: bool = True) -> None:
    """Load the records from the store. With `check`, refuse flags that contradict them."""
    before, checkpointed = checkpoints.load_identity(agent)
    if check:
        agent.total = _total(agent, checkpointed)
    changes = list(forbidden_changes(before, agent.config.info, additive=agent.config.additive)) if before else []
    if changes and check and checkpoints.has_rebooted(agent):
        # As in Mesos. Nothing runs any more, and a machine that came back with less memory should come back by itself.
        log.warning("the machine has restarted and changed, so it joins as a new agent", changes="; ".join(changes))
        checkpoints.forget_all_but_resources(agent)
        return
    checkpoints.load_work(agent)
    if before is None:
        return
    agent.id, port = before.id.value, agent.config.info.port
    has_custom_executors = any(executor.kind is ExecutorKind.CUSTOM for executor in agent.executors.values())
    if before.port != port and has_custom_executors and not checkpoints.has_rebooted(agent):
        changes.append(f"--port is now {port}, and its executors know it at {before.port}")
    if changes and check:
        raise ConflictError(
            f"Cannot recover agent {agent.id}: {'; '.join(changes)}. Restore the old flags, or run once with "
            "--recover=cleanup, which ends the agent's tasks so that it can join as a new one."
        )


def _total(agent: Agent, checkpointed: Resources) -> Resources:
    try:
        return apply_checkpointed(agent.declared, checkpointed)
    except ShortfallError:
        raise ConflictError(
            f"--resources gives '{agent.declared}', too little for the reservations and volumes '{checkpointed}'. "
            "Restore the old --resources and release them, or start with an empty --work_dir."
        ) from None


def start(agent: Agent, processes: Sequence[ProcessReport], history: str = "") -> None:
    """Resume what still runs, wait for custom executors to subscribe again, and then register."""
    if agent.id:
        checkpoints.save_identity(agent)
    _recover_work(agent)
    on_all_processes(agent, processes, history)
    if agent.volumes_to_remove:
        pending_launches.review_soon(agent)
    expected = {executor for executor in agent.executors.values() if executor.phase is ExecutorPhase.REGISTERING}
    agent.wait_for(expected, partial(_recovered, agent))


def _recovered(agent: Agent) -> None:
    agent.recovered_at = agent.clock.time()
    draining.kill_all(agent)
    master_link.begin(agent)


def clean_up(agent: Agent, processes: Sequence[ProcessReport]) -> None:
    """End everything and forget the agent's ID, in place of `start`. Reservations and volumes stay."""
    _recover_work(agent)
    on_all_processes(agent, processes)
    for uuid in list(agent.operations):
        operations.forget(agent, uuid)
    shutdown.shut_down(agent, forget_identity=True)


def _recover_work(agent: Agent) -> None:
    for executor in agent.executors.values():
        with contextlib.suppress(HostError):  # A running process is kept even if its sandbox is broken.
            agent.host.open_sandbox(executor.run, executor.user)
            container_resources.apply(agent, executor)
        if executor.is_command:
            command_executor.watch(agent, executor)
        elif executor.kind is ExecutorKind.CUSTOM:
            custom_executor.await_reregistration(agent, executor)
        container_resources.watch_released(agent, executor)
    for task in [task for task in agent.tasks() if not (task.executor or task.ended)]:
        updates.generate(agent, task, *terminations.DROPPED_IN_RESTART)  # The task was waiting for resources.
    api_containers.recover(agent)


def on_all_processes(agent: Agent, processes: Sequence[ProcessReport], history: str = "") -> None:
    """Compare the records with the supervisor's full list, after either the agent or the supervisor has restarted.

    `history` identifies the supervisor's journal. While that stays the same the supervisor has forgotten nothing by
    itself, so a process that it does not list has never started.
    """
    is_same_journal = checkpoints.continues_history(agent, history)
    known = {report.key for report in processes}
    agent.orphans &= known
    launched = [*agent.execs, *(key for key, it in (agent.executors | agent.containers).items() if it.launched)]
    missing = [key for key in launched if key not in known]
    cause = "the machine restarted, or the supervisor's journal was lost"
    if is_same_journal:
        cause = "the agent died during the launch"
    lost = partial(ProcessReport, pid=_UNKNOWN_PID, running=False, error=cause, is_dropped=is_same_journal)
    for report in (*processes, *map(lost, missing)):
        reports.on_process(agent, report)
