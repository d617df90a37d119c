"""Draining: every task is killed and no new one is taken, until the last update has been acknowledged."""

import structlog

from offerd.agent import updates
from offerd.agent.protocol import frameworks
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import KillCause, Task
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()

_DRAINING = KillCause("its agent is being drained", pb.TaskStatus.REASON_AGENT_DRAINING)


def begin(agent: Agent, message: internal.DrainSlaveMessage) -> None:
    log.info("draining")
    checkpoints.set_drain(agent, pb.DrainConfig.FromString(message.config.SerializeToString()))
    kill_all(agent)


def cancel(agent: Agent, message: internal.CancelDrainMessage) -> None:
    """Take new tasks again. Those that are being killed still end."""
    if agent.drain is not None:
        log.info("the drain is cancelled")
        checkpoints.set_drain(agent, None)


def kill_all(agent: Agent) -> None:
    """Kill every task if a drain is on. This is repeated after a restart, which may have lost a KILL to an executor."""
    if (drain := agent.drain) is None:
        return
    for task in list(agent.tasks()):
        frameworks.kill(agent, task, _policy(task, drain), _DRAINING)
    updates.end_drain_if_done(agent)


def _policy(task: Task, drain: pb.DrainConfig) -> pb.KillPolicy | None:
    """Cap the task's grace period at the drain's. As in Mesos, a task with none of its own gets the drain's."""
    own = pb.Task.FromString(task.body).kill_policy
    is_shorter = own.HasField("grace_period") and own.grace_period.nanoseconds <= drain.max_grace_period.nanoseconds
    if is_shorter or not drain.HasField("max_grace_period"):
        return None
    return pb.KillPolicy(grace_period=drain.max_grace_period)
