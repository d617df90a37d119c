"""The link to the master: noticing that it is lost, and asking to register until a master answers.

The agent registers again when the connection breaks, when pings stop, or when a ping says that the master has lost it.
Meanwhile its tasks run on, and their updates wait. `protocol/registration.py` handles the master's answer.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import structlog

from offerd import __version__
from offerd.agent.state.agent import Agent
from offerd.agent.state.lifecycles import AgentEvent, AgentPhase
from offerd.model import MESOS_VERSION
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.operations import needs_checkpoint
from offerd.model.slots.series import TURN_SECONDS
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
    """Recovery has ended, so ask to register."""
    agent.transition(AgentEvent.RECOVERED)
    _attempt(agent)


def reconnect(agent: Agent, cause: str) -> None:
    """Register again, after a random wait, since a master that has just come back meets all its agents at once."""
    if not agent.accepts(AgentEvent.MASTER_LOST):
        return
    agent.transition(AgentEvent.MASTER_LOST)
    log.warning("lost the master, and will register again", master=agent.config.master, reason=cause)
    # A task that is still on its way over an old link will not be in the agent's report, and so must not start.
    agent.resource_version = agent.new_uuid()
    pause(agent)
    _attempt_in(agent, agent.entropy.uniform(0, agent.config.registration_backoff_factor))


def follow(agent: Agent, master: str) -> None:
    """Turn to a newly elected master. The new resource version drops any launch that the old one has on its way."""
    earlier = agent.config.master
    agent.config, agent.resource_version = replace(agent.config, master=master), agent.new_uuid()
    agent.link.refused = agent.link.unanswered = 0
    if earlier:
        agent.mailer.unlink(earlier)
    if agent.phase is AgentPhase.DISCONNECTED:
        _attempt_in(agent, agent.entropy.uniform(0, agent.config.registration_backoff_factor) if earlier else 0)
    reconnect(agent, "there was an election")


def pause(agent: Agent) -> None:
    """Stop the timers of everything that would be sent to the master."""
    agent.link.set_timer(None)
    for task in agent.tasks():
        task.stop_retries()
    for operation in agent.operations.values():
        operation.stop_retries()


def on_link_broken(agent: Agent) -> None:
    if agent.phase is not AgentPhase.DISCONNECTED:
        reconnect(agent, "the connection closed")
        return
    # A master that is down cannot be overloaded, so the wait stays short, and it is found soon after it starts.
    link = agent.link
    wait = min(_doubled(FIRST_REDIAL_SECONDS, link.refused), _first_backoff(agent))
    link.refused, link.unanswered = link.refused + 1, 0
    _attempt_in(agent, agent.entropy.uniform(wait / 2, wait))


def on_ping(agent: Agent, message: internal.PingSlaveMessage) -> None:
    if not message.connected:
        reconnect(agent, "the master takes this agent to be disconnected")
    elif agent.registered:
        expect_ping(agent)


def expect_ping(agent: Agent) -> None:
    agent.link.set_timer(agent.clock.call_later(agent.link.ping_timeout, _on_ping_timeout, agent))


def _on_ping_timeout(agent: Agent) -> None:
    agent.mailer.unlink(agent.config.master)  # The connection may be dead although the kernel has not said so.
    reconnect(agent, f"no ping for {agent.link.ping_timeout:g} seconds")


def _first_backoff(agent: Agent) -> float:
    return min(max(2 * agent.config.registration_backoff_factor, MIN_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)


def _doubled(wait: float, times: int) -> float:
    return min(wait * (1 << min(times, _MAX_DOUBLINGS)), MAX_BACKOFF_SECONDS)


def _attempt_in(agent: Agent, wait: float) -> None:
    agent.link.set_timer(agent.clock.call_later(wait, _attempt, agent))


def _attempt(agent: Agent) -> None:
    if not agent.config.master:  # No master has been elected yet.
        return
    link = agent.link
    if link.unanswered == 3:
        log.warning(
            "the master does not answer; can it reach this agent?", master=agent.config.master, agent=agent.config.pid
        )
    wait = _doubled(_first_backoff(agent), link.unanswered)
    link.unanswered, link.has_reported = link.unanswered + 1, True
    _attempt_in(agent, wait := agent.entropy.uniform(wait / 2, wait))
    # A master silently forgets an agent's authentication whenever its link to that agent breaks.
    agent.hooks.authenticate(agent.config.master, partial(_send_request, agent, wait))


def _send_request(agent: Agent, wait: float) -> None:
    if agent.phase is not AgentPhase.DISCONNECTED:
        return
    if any(executor.awaits_turn for executor in agent.executors.values()):
        _attempt_in(agent, TURN_SECONDS)  # A new master would count the resources of a series once for each task.
        return
    # The request omits executors that have exited. A later message of the exit could be mistaken for their next run's.
    agent.link.is_report_stale, agent.link.unsent_exits = False, []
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
        framework.is_stale_at_master = framework.terminating
        if framework.tasks or framework.executors:
            yield field(kind.FRAMEWORKS_FIELD_NUMBER, framework.info)
        yield from (field(kind.TASKS_FIELD_NUMBER, task.encoded()) for task in framework.tasks.values() if task.body)
        launches = chain.from_iterable(framework.pending_launches.values())
        executors = {it.executor_id: it.new_executor for it in launches if it.new_executor}
        executors |= {name: it.info for name, it in framework.executors.items() if not it.is_command}
        yield from (field(kind.EXECUTOR_INFOS_FIELD_NUMBER, info) for info in executors.values())
