"""Agents that join, and agents that come back.

An agent repeats its registration until it is answered, so one that comes at a bad moment is simply ignored.
"""

from collections.abc import Callable

import structlog

from offerd.master.adoption import adopt, doubts
from offerd.master.losses import forget_unreachable_tasks, remove_agent
from offerd.master.offers import offer_part
from offerd.master.records import Agent
from offerd.master.reports import Report, read_registration, read_reregistration
from offerd.master.state import Master
from offerd.master.tasks import report_known
from offerd.model.errors import InvalidError
from offerd.model.services import address_of
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

log = structlog.get_logger()


def on_register(master: Master, sender: str, message: internal.RegisterSlaveMessage) -> None:
    if _must_wait(master, sender):
        return
    report = read_registration(sender, message)
    _check_domain(master, report.info)
    if earlier := master.agent_at(sender):
        if earlier.connected:  # The answer is on its way.
            _answer_new(master, earlier)
            return
        remove_agent(master, earlier, "a new agent registered at the same address")
    report.info.id.ParseFromString(master.new_agent_id())
    _when_stored(master, report, lambda: _answer_new(master, _add_agent(master, report)))


def on_reregister(master: Master, sender: str, message: views.ReregisterSlaveMessage) -> None:
    """As in Mesos, an agent that the registry does not have is admitted, with what it runs."""
    agent_id = ids.encode(message.slave.id.value)
    if _must_wait(master, sender) or agent_id in master.agents_in_transit:
        return
    report = read_reregistration(sender, message)
    _check_domain(master, report.info)
    agent = master.agents.get(agent_id)
    if agent and (_host(agent.pid), agent.hostname) != (_host(sender), report.info.hostname):
        cause = f"Agent attempted to reregister with different IP / hostname; it was {agent.hostname} at {agent.pid}"
        master.tell(sender, internal.ShutdownMessage(message=cause))
        return
    if agent and _crosses_an_operation(agent, report):
        return
    if (earlier := master.agent_at(sender)) and earlier is not agent:
        remove_agent(master, earlier, "another agent registered at the same address")
    _when_stored(master, report, lambda: _take_back(master, report))


def _must_wait(master: Master, sender: str) -> bool:
    earlier = master.agent_at(sender)
    return sender in master.agents_in_transit or (earlier is not None and earlier.id in master.agents_in_transit)


def _check_domain(master: Master, info: pb.AgentInfo) -> None:
    if info.HasField("domain") and not master.info.HasField("domain"):
        raise InvalidError(f"Agent {info.hostname} has a --domain, so the master needs one too")
    if master.settings.require_agent_domain and not info.HasField("domain"):
        raise InvalidError(f"Agent {info.hostname} needs a --domain, since the master has --require_agent_domain")


def _host(pid: str) -> str:
    return address_of(pid).rpartition(":")[0]


def _crosses_an_operation(agent: Agent, report: Report) -> bool:
    """The report may be older than an operation on its way to the agent. The agent's next one will not be."""
    if not agent.connected or report.total == agent.account.total:
        return False
    crossed = [
        operation
        for operation in agent.operations.values()
        if operation.message.latest_status.state == pb.OPERATION_PENDING and not operation.crossed_a_return
    ]
    for operation in crossed:
        operation.crossed_a_return = True
    return bool(crossed)


def _when_stored(master: Master, report: Report, then: Callable[[], None]) -> None:
    agent_id = report.info.id.SerializeToString()
    master.registry.unreachable.discard(agent_id)
    master.registry.agents.put(agent_id, report.info)
    master.agents_in_transit.update((agent_id, report.pid))

    def stored() -> None:
        master.agents_in_transit.difference_update((agent_id, report.pid))
        then()

    master.store.when_durable(stored)


def _add_agent(master: Master, report: Report) -> Agent:
    agent = Agent(report.info.id.SerializeToString(), registered_at=master.clock.time())
    agent.account = master.allocator.add_agent(agent.id, report.info, report.total, agent)
    master.agents[agent.id] = agent
    _describe(master, agent, report)
    master.pinger.watch(agent)
    log.info("agent registered", id=report.info.id.value, pid=agent.pid, hostname=agent.hostname)
    return agent


def _describe(master: Master, agent: Agent, report: Report) -> None:
    master.move_agent(agent, report.pid)
    agent.hostname, agent.encoded_info = report.info.hostname, report.info.SerializeToString()
    agent.version, agent.capabilities = report.version, report.capabilities
    agent.resource_version = report.resource_version
    agent.offer_part = offer_part(report.info, report.pid)
    master.stale_agents.add(agent)


def _answer_new(master: Master, agent: Agent) -> None:
    agent_id = pb.AgentID.FromString(agent.id)
    master.tell(agent.pid, internal.SlaveRegisteredMessage(slave_id=agent_id, connection=_connection(master)))


def _connection(master: Master) -> internal.MasterSlaveConnection:
    patience = master.settings.agent_ping_timeout * master.settings.max_agent_ping_timeouts
    return internal.MasterSlaveConnection(total_ping_timeout_seconds=patience)


def _take_back(master: Master, report: Report) -> None:
    agent_id = report.info.id.SerializeToString()
    was_awaited = agent_id in master.awaited_agents
    master.awaited_agents.discard(agent_id)
    if agent := master.agents.get(agent_id):
        _reconnect(master, agent, report)
    else:
        agent = _add_agent(master, report)
        forget_unreachable_tasks(master, agent_id)
    agent.reregistered_at = master.clock.time()
    answer = internal.SlaveReregisteredMessage(
        slave_id=report.info.id, connection=_connection(master), reconciliations=doubts(master, agent, report)
    )
    master.tell(agent.pid, answer)
    for task in adopt(master, agent, report):
        if not was_awaited:  # Its framework has been told that it is lost or unreachable.
            report_known(master, task, task.state, pb.TaskStatus.REASON_AGENT_REREGISTERED, "Agent reregistered")


def _reconnect(master: Master, agent: Agent, report: Report) -> None:
    if agent.return_timer:
        agent.return_timer.cancel()
    agent.connected, agent.unanswered_pings, agent.return_timer = True, 0, None
    if (report.info.SerializeToString(), report.total) != (agent.encoded_info, agent.account.total):
        master.allocator.update_agent(agent.account, info=report.info, total=report.total)
    _describe(master, agent, report)
    master.allocator.activate_agent(agent.account)
    log.info("agent reconnected", id=report.info.id.value, pid=agent.pid)
