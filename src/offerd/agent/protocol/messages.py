"""The libprocess messages that an agent takes, and who may send them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from offerd.agent import master_link, updates
from offerd.agent.protocol import draining, frameworks, launches, operations, registration, shutdown
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import AgentPhase
from offerd.model.errors import ForbiddenError
from offerd.model.services import address_of
from offerd.wire import codec
from offerd.wire.proto import internal_pb2 as internal

_HANDLERS: dict[type[Message], Callable[[Agent, Any], None]] = {
    internal.SlaveRegisteredMessage: registration.on_registered,
    internal.SlaveReregisteredMessage: registration.on_reregistered,
    internal.RegistrationRefusedMessage: registration.on_refused,
    internal.ShutdownMessage: shutdown.on_shutdown,
    internal.DrainSlaveMessage: draining.begin,
    internal.CancelDrainMessage: draining.cancel,
    internal.RunTaskMessage: launches.run_task,
    internal.RunTaskGroupMessage: launches.run_task_group,
    internal.KillTaskMessage: frameworks.kill_task,
    internal.UpdateFrameworkMessage: frameworks.update,
    internal.FrameworkToExecutorMessage: frameworks.pass_message,
    internal.ShutdownExecutorMessage: frameworks.on_shutdown_executor,
    internal.ShutdownFrameworkMessage: frameworks.on_shutdown_framework,
    internal.StatusUpdateAcknowledgementMessage: updates.acknowledge,
    internal.ApplyOperationMessage: operations.apply,
    internal.CheckpointResourcesMessage: operations.adopt,
    internal.AcknowledgeOperationStatusMessage: operations.acknowledge,
    internal.ReconcileOperationsMessage: operations.reconcile,
}
# These messages change what a registration would report.
_NEED_REGISTRATION = (
    internal.RunTaskMessage,
    internal.RunTaskGroupMessage,
    internal.StatusUpdateAcknowledgementMessage,
    internal.ApplyOperationMessage,
    internal.ShutdownFrameworkMessage,
)


def handlers(agent: Agent) -> dict[str, Callable[[str, bytes], None]]:
    """The handler for each message, by its type's full name. A handler takes the sender's pid and the body."""
    by_name = {kind.DESCRIPTOR.full_name: partial(_receive, agent, kind) for kind in _HANDLERS}
    return {**by_name, internal.PingSlaveMessage.DESCRIPTOR.full_name: partial(_on_ping, agent)}


def _receive(agent: Agent, kind: type[Message], sender: str, body: bytes) -> None:
    # A scheduler on the v0 driver writes to its executors without the master.
    if kind is not internal.FrameworkToExecutorMessage:
        require_master(agent, sender)
    if kind in _NEED_REGISTRATION:
        # A registration may be on its way, and must stay true. The master reconciles what is ignored here.
        if not agent.registered:
            return
        agent.link.is_report_stale = True
    if agent.phase is not AgentPhase.RECOVERING:
        _HANDLERS[kind](agent, codec.parse(kind, body))


def _on_ping(agent: Agent, sender: str, body: bytes) -> None:
    """Answer a ping at its sender, since Mesos's master pings from a process of its own for each agent."""
    require_master(agent, sender)
    master_link.on_ping(agent, codec.parse(internal.PingSlaveMessage, body))
    agent.mailer.send(sender, internal.PongSlaveMessage.DESCRIPTOR.full_name, b"")


def require_master(agent: Agent, sender: str) -> None:
    if address_of(sender) != address_of(agent.config.master):
        raise ForbiddenError(f"This agent follows {agent.config.master}. --master must be the master's own address.")


def on_exit(agent: Agent, address: str) -> None:
    """The connection to this `ip:port` closed, or could not be made."""
    if address == address_of(agent.config.master):
        master_link.on_link_broken(agent)
