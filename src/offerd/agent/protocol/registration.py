"""The master's answers to a registration. `master_link.py` sends the requests."""

import structlog

from offerd.agent import master_link, updates
from offerd.agent.protocol import frameworks, operations
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import DEFAULT_PING_TIMEOUT_SECONDS, Agent
from offerd.agent.state.lifecycles import AgentEvent, AgentPhase
from offerd.wire.proto import internal_pb2 as internal

log = structlog.get_logger()


def on_registered(agent: Agent, message: internal.SlaveRegisteredMessage) -> None:
    # A master that lost its link between two attempts gives two IDs, and keeps the later one.
    is_unused = not (agent.frameworks or agent.operations)
    if agent.phase is not AgentPhase.TERMINATING and (is_unused or not agent.id):
        agent.id = message.slave_id.value
        checkpoints.save_identity(agent)
    if message.slave_id.value != agent.id:
        master_link.reconnect(agent, "the master has given this agent a second ID")
    _accepted(agent, message)


def on_reregistered(agent: Agent, message: internal.SlaveReregisteredMessage) -> None:
    if message.slave_id.value != agent.id:  # The master answers a report from before the agent's second ID.
        master_link.reconnect(agent, "the master knows this agent by an earlier ID")
    if _accepted(agent, message):
        for reconciliation in message.reconciliations:
            frameworks.reconcile(agent, reconciliation)
        if agent.link.is_report_stale:  # The master has gone back to the state in that older registration.
            master_link.reconnect(agent, "the master has answered a registration that is out of date")


def on_refused(agent: Agent, message: internal.RegistrationRefusedMessage) -> None:
    if message.reason != agent.link.refusal:
        agent.link.refusal = message.reason
        log.error("the master refused this agent's registration", master=agent.config.master, reason=message.reason)


def _accepted(agent: Agent, message: internal.SlaveRegisteredMessage | internal.SlaveReregisteredMessage) -> bool:
    if message.slave_id.value != agent.id or not agent.accepts(AgentEvent.MASTER_ACCEPTED):
        return False
    was_registered, link = agent.registered, agent.link
    agent.transition(AgentEvent.MASTER_ACCEPTED)
    link.ping_timeout = message.connection.total_ping_timeout_seconds or DEFAULT_PING_TIMEOUT_SECONDS
    link.refused, link.unanswered, link.refusal = 0, 0, ""
    master_link.expect_ping(agent)
    agent.send(_operations_update(agent))
    if not was_registered:
        log.info("registered", agent_id=agent.id, master=agent.config.master)
        _send_what_waited(agent)
    return True


def _send_what_waited(agent: Agent) -> None:
    for task in agent.tasks():
        updates.resume(agent, task)
    for operation in agent.operations.values():
        operations.resume(agent, operation)
    for message in agent.link.unsent_exits:
        agent.send(message)
    agent.link.unsent_exits, agent.link.has_reported = [], False


def _operations_update(agent: Agent) -> internal.UpdateSlaveMessage:
    message = internal.UpdateSlaveMessage(update_oversubscribed_resources=False)
    message.slave_id.value, message.resource_version_uuid.value = agent.id, agent.resource_version
    message.operations.SetInParent()
    message.operations.operations.extend(operations.listed(agent))
    message.resource_providers.SetInParent()
    return message
