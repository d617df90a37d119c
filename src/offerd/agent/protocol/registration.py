"""Finding the master, and finding it again.

The agent registers anew when its link breaks, when pings stop, or when a ping says that the master has lost it.
While it is not registered its tasks run on, and their updates wait.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import structlog

from offerd import __version__
from offerd.agent import updates
from offerd.agent.protocol import frameworks, operations
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import DEFAULT_MASTER_SILENCE_SECONDS, Agent, AgentPhase
from offerd.model import MESOS_VERSION
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.operations import needs_checkpoint
from offerd.wire.framing import field
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()

CAPABILITIES = [
    pb.AgentInfo.Capability(type=pb.AgentInfo.Capability.Type.Value(name))
    for name in (
        "MULTI_ROLE",
        "HIERARCHICAL_ROLE",
        "RESERVATION_REFINEMENT",
        "RESOURCE_PROVIDER",
        "RESIZE_VOLUME",
        "AGENT_OPERATION_FEEDBACK",
        "AGENT_DRAINING",
        "TASK_RESOURCE_LIMITS",
    )
]
FIRST_REDIAL_SECONDS = 0.02
MIN_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 60.0
REPORT_BYTES_PER_SECOND = 10 << 20  # A master is given this long to read a report before another is sent.
_MAX_DOUBLINGS = 16


def begin(agent: Agent) -> None:
    agent.register_again = partial(_register_again, agent)
    agent.phase = AgentPhase.DISCONNECTED
    _attempt(agent)


def reconnect(agent: Agent, cause: str) -> None:
    """A master that has just come back meets all its agents at once, so each waits for a random time."""
    if not agent.registered:
        return
    log.warning("lost the master, and will register again", master=agent.config.master, reason=cause)
    # A task that is still on its way over an old link will not be in our report, and so must not start.
    agent.phase, agent.resource_version = AgentPhase.DISCONNECTED, agent.new_uuid()
    pause(agent)
    _attempt_in(agent, agent.entropy.uniform(0, agent.config.registration_backoff_factor))


def _register_again(agent: Agent) -> None:
    agent.link.has_news = True
    reconnect(agent, "it counts tasks that have ended without an update")


def follow(agent: Agent, master: str) -> None:
    """This master has been elected. The new version drops a task that an earlier one's term still has on its way."""
    earlier = agent.config.master
    agent.config, agent.resource_version = replace(agent.config, master=master), agent.new_uuid()
    agent.link.refused = agent.link.unanswered = 0
    if earlier:
        agent.mailer.unlink(earlier)
    if agent.phase is AgentPhase.DISCONNECTED:
        _attempt_in(agent, agent.entropy.uniform(0, agent.config.registration_backoff_factor) if earlier else 0)
    reconnect(agent, "there was an election")


def pause(agent: Agent) -> None:
    agent.link.set_timer(None)
    for task in agent.tasks():
        updates.pause(task)
    for operation in agent.operations.values():
        operations.pause(operation)


def on_link_broken(agent: Agent) -> None:
    if agent.phase is not AgentPhase.DISCONNECTED:
        reconnect(agent, "the connection closed")
        return
    # Nobody is there to be overloaded, so the wait stays short, and the master is found soon after it starts.
    link = agent.link
    wait = min(_doubled(FIRST_REDIAL_SECONDS, link.refused), _first_backoff(agent))
    link.refused, link.unanswered = link.refused + 1, 0
    _attempt_in(agent, agent.entropy.uniform(wait / 2, wait))


def on_ping(agent: Agent, message: internal.PingSlaveMessage) -> None:
    if not message.connected:
        reconnect(agent, "it takes this agent to be disconnected")
    elif agent.registered:
        _expect_ping(agent)


def on_registered(agent: Agent, message: internal.SlaveRegisteredMessage) -> None:
    # A master that lost its link between two attempts gives two IDs, and keeps the later one.
    is_unused = not (agent.frameworks or agent.operations)
    if agent.phase is not AgentPhase.TERMINATING and (is_unused or not agent.id):
        agent.id = message.slave_id.value
        checkpoints.save_identity(agent)
    if message.slave_id.value != agent.id:
        reconnect(agent, "it has given this agent a second ID")
    _accepted(agent, message)


def on_reregistered(agent: Agent, message: internal.SlaveReregisteredMessage) -> None:
    if message.slave_id.value != agent.id:  # It answers a report from before the agent was given a second ID.
        reconnect(agent, "it knows this agent by an earlier ID")
    if _accepted(agent, message):
        for reconciliation in message.reconciliations:
            frameworks.reconcile(agent, reconciliation)
        if agent.link.has_news:  # The master has set its books back to what we told it.
            reconnect(agent, "it has answered a registration that is out of date")


def on_refused(agent: Agent, message: internal.RegistrationRefusedMessage) -> None:
    if message.reason != agent.link.refusal:
        agent.link.refusal = message.reason
        log.error("the master refused this agent's registration", master=agent.config.master, reason=message.reason)


def _accepted(agent: Agent, message: internal.SlaveRegisteredMessage | internal.SlaveReregisteredMessage) -> bool:
    if message.slave_id.value != agent.id or agent.phase not in (AgentPhase.DISCONNECTED, AgentPhase.REGISTERED):
        return False
    was_registered, agent.phase, link = agent.registered, AgentPhase.REGISTERED, agent.link
    link.silence = message.connection.total_ping_timeout_seconds or DEFAULT_MASTER_SILENCE_SECONDS
    link.refused, link.unanswered, link.refusal = 0, 0, ""
    _expect_ping(agent)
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
    for message in agent.link.exits_owed:
        agent.send(message)
    agent.link.exits_owed, agent.link.announced = [], False


def _expect_ping(agent: Agent) -> None:
    agent.link.set_timer(agent.clock.call_later(agent.link.silence, _on_silence, agent))


def _on_silence(agent: Agent) -> None:
    agent.mailer.unlink(agent.config.master)  # The connection may be dead without our having been told.
    reconnect(agent, f"no ping for {agent.link.silence:g} seconds")


def _first_backoff(agent: Agent) -> float:
    return min(max(2 * agent.config.registration_backoff_factor, MIN_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)


def _doubled(wait: float, times: int) -> float:
    return min(wait * (1 << min(times, _MAX_DOUBLINGS)), MAX_BACKOFF_SECONDS)


def _attempt_in(agent: Agent, wait: float) -> None:
    agent.link.set_timer(agent.clock.call_later(wait, _attempt, agent))


def _attempt(agent: Agent) -> None:
    if not agent.config.master:  # None has been elected yet.
        return
    link = agent.link
    if link.unanswered == 3:
        log.warning(
            "the master does not answer; can it reach this agent?", master=agent.config.master, agent=agent.config.pid
        )
    wait = _doubled(_first_backoff(agent), link.unanswered)
    link.unanswered, link.announced = link.unanswered + 1, True
    _attempt_in(agent, wait := agent.entropy.uniform(wait / 2, wait))
    # A master forgets who has authenticated whenever its link to them breaks, and does not say so.
    agent.authenticate(partial(_ask, agent, wait))


def _ask(agent: Agent, wait: float) -> None:
    if agent.phase is not AgentPhase.DISCONNECTED:
        return
    # This leaves out the executors that have exited. A late word of that could be taken to be of their next run.
    agent.link.has_news, agent.link.exits_owed = False, []
    message = _request(agent)
    body = b"".join([message.SerializeToString(), *(_report(agent) if agent.id else ())])
    agent.send_encoded(type(message), body)
    _attempt_in(agent, wait + len(body) / REPORT_BYTES_PER_SECOND)


def _request(agent: Agent) -> internal.RegisterSlaveMessage | internal.ReregisterSlaveMessage:
    is_draining = agent.drain is not None
    message = internal.ReregisterSlaveMessage(draining=is_draining) if agent.id else internal.RegisterSlaveMessage()
    message.slave.CopyFrom(agent.info())
    message.version, message.offerd_version = MESOS_VERSION, __version__
    message.agent_capabilities.extend(CAPABILITIES)
    message.checkpointed_resources.extend(to_messages(agent.total.filter(needs_checkpoint)))
    message.resource_version_uuid.value = agent.resource_version
    return message


def _report(agent: Agent) -> Iterator[bytes]:
    """The fields of a ReregisterSlaveMessage that list what runs. They may be large, so they stay encoded."""
    kind = internal.ReregisterSlaveMessage
    for framework in agent.frameworks.values():
        framework.miscounted = framework.terminating
        if framework.tasks or framework.executors:
            yield field(kind.FRAMEWORKS_FIELD_NUMBER, framework.info)
        yield from (field(kind.TASKS_FIELD_NUMBER, task.encoded()) for task in framework.tasks.values() if task.body)
        executors = {
            it.executor_id: it.new_executor for queue in framework.waiting.values() for it in queue if it.new_executor
        }
        executors |= {name: it.info for name, it in framework.executors.items() if not it.is_command}
        yield from (field(kind.EXECUTOR_INFOS_FIELD_NUMBER, info) for info in executors.values())


def _operations_update(agent: Agent) -> internal.UpdateSlaveMessage:
    message = internal.UpdateSlaveMessage(update_oversubscribed_resources=False)
    message.slave_id.value, message.resource_version_uuid.value = agent.id, agent.resource_version
    message.operations.SetInParent()
    message.operations.operations.extend(operations.listed(agent))
    message.resource_providers.SetInParent()
    return message
