"""The three ways in which an agent stops. Each waits for the processes that it kills, and then calls `on_stopped`."""

from collections.abc import Iterable

import structlog

from offerd.agent import master_link
from offerd.agent.executors import api_containers
from offerd.agent.protocol import frameworks
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import AgentEvent
from offerd.agent.state.records import Framework, KillCause
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()


def stop(agent: Agent) -> None:
    """Handle SIGTERM. Checkpointed tasks and standalone containers run on, for the agent's next start."""
    _terminate(agent, [framework for framework in agent.frameworks.values() if not framework.checkpoint])


def on_shutdown(agent: Agent, message: internal.ShutdownMessage) -> None:
    log.warning(
        "shut down by the master",
        reason=message.message,
        remedy="if it was marked gone, run once with --recover=cleanup to get a new ID",
    )
    shut_down(agent)


def shut_down(agent: Agent, *, forget_identity: bool = False) -> None:
    """Kill every task and container, and stop."""
    api_containers.kill_nested(agent, "")
    _terminate(agent, agent.frameworks.values(), forget_identity=forget_identity)


def leave(agent: Agent) -> None:
    """Handle SIGUSR1. The agent unregisters and shuts down, and the master at once reports its tasks as lost."""
    if agent.id:
        agent.send(internal.UnregisterSlaveMessage(slave_id=pb.AgentID(value=agent.id)))
    shut_down(agent)


def _terminate(agent: Agent, ending_frameworks: Iterable[Framework], *, forget_identity: bool = False) -> None:
    def done() -> None:
        if forget_identity:
            checkpoints.forget_identity(agent)
        agent.when_durable(agent.hooks.on_stopped)

    agent.transition(AgentEvent.STOP_ORDERED)
    master_link.pause(agent)
    for framework in list(ending_frameworks):
        frameworks.shut_down(agent, framework, KillCause("its agent was shut down"))
    ending = [executor for executor in agent.executors.values() if executor.framework.terminating]
    agent.wait_for([*ending, *(it for it in agent.containers.values() if not it.is_stored)], done)
