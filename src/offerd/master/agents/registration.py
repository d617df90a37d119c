"""Agents that join, and agents that come back.

An agent repeats its registration until it is answered, so one that comes at a bad moment is simply ignored.
"""

from collections.abc import Callable
from functools import cache, partial

import structlog

from offerd.master.agents.draining import apply_service_state
from offerd.master.agents.removal import remove_agent, shut_down
from offerd.master.agents.reports import AgentReport, read_operations, read_registration, read_reregistration
from offerd.master.agents.reregistration import adopt, doubts
from offerd.master.offers.inverse_offers import set_window
from offerd.master.offers.sending import renew_offer_part
from offerd.master.operations.status_updates import on_agent_update
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Task
from offerd.master.tasks.statuses import report_known
from offerd.master.tasks.unreachable import forget_unreachable
from offerd.model.errors import InvalidError, OfferdError
from offerd.wire import ids
from offerd.wire.errors import WireError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.splitting import Buffer
from offerd.wire.steps import Job

NEWCOMERS_PER_LINE, RETURNS_PER_LINE = 16, 1000  # In the log.
MAX_REASON_CHARACTERS = 1000  # An error may quote a long value.

_REGISTERED = internal.SlaveRegisteredMessage.DESCRIPTOR.full_name
_REREGISTERED = internal.SlaveReregisteredMessage.DESCRIPTOR.full_name

log = structlog.get_logger()


def on_register(master: Master, sender: str, body: Buffer) -> None:
    _read_in_turn(master, sender, body, _register)


def on_reregister(master: Master, sender: str, body: Buffer) -> None:
    _read_in_turn(master, sender, body, _reregister)


def on_operations(master: Master, sender: str, body: Buffer) -> None:
    def steps() -> Job:
        yield from on_agent_update(master, sender, *(yield from read_operations(body)))

    master.backlog.in_order(sender, _or_refuse(master, sender, steps()))


def _read_in_turn(master: Master, sender: str, body: Buffer, handle: Callable[[Master, str, Buffer], Job]) -> None:
    """The agent's later messages wait for this. A report that has yet to be begun gives way to a newer one."""
    master.unread_reports.get(sender, []).clear()
    unread = master.unread_reports[sender] = [body]

    def steps() -> Job:
        if unread:
            yield from handle(master, sender, master.unread_reports.pop(sender).pop())

    master.backlog.in_order(sender, _or_refuse(master, sender, steps()))


def _or_refuse(master: Master, sender: str, steps: Job) -> Job:
    try:
        yield from steps
    except (OfferdError, WireError) as error:
        log.warning("refused an agent's report", pid=sender, reason=(reason := str(error)[:MAX_REASON_CHARACTERS]))
        master.tell(sender, internal.RegistrationRefusedMessage(reason=reason))


def _register(master: Master, sender: str, body: Buffer) -> Job:
    report = yield from read_registration(sender, body)
    if _must_wait(master, sender):
        return
    _check_domain(master, report.info)
    if cause := _ban(master, report):
        shut_down(master, sender, cause)
        return
    if earlier := master.agent_at(sender):
        if earlier.connected:  # The answer is on its way.
            _answer_new(master, earlier)
            if earlier.tasks or earlier.operations:  # If it missed the first answer, it missed these too.
                master.ask_to_register(earlier)
            return
        _displace(master, earlier)
    report.id = master.new_agent_id()
    report.info.id.ParseFromString(report.id)
    yield from _when_stored(master, report, _admit)


def _reregister(master: Master, sender: str, body: Buffer) -> Job:
    """As in Mesos, an agent that the registry does not have is admitted, with what it runs."""
    report = yield from read_reregistration(sender, body)
    agent_id = report.id
    if (waiting := master.waiting_reports.get(agent_id)) and waiting.pid == sender and waiting.info == report.info:
        master.waiting_reports[agent_id] = report  # The one answer is for the latest.
    if _must_wait(master, sender) or agent_id in master.agents_in_transit:
        return
    _check_domain(master, report.info)
    if cause := _ban(master, report):
        shut_down(master, sender, cause)
        return
    agent = master.agents.get(agent_id)
    if agent and agent.removed:  # Its work is still being written off.
        return
    if agent and _crosses_an_operation(agent, report):
        master.ask_to_register(agent)  # It may yet get the answer to an earlier report, and then not repeat this one.
        return
    if (earlier := master.agent_at(sender)) and earlier is not agent:
        _displace(master, earlier)
    yield from _when_stored(master, report, _take_back)


def _must_wait(master: Master, sender: str) -> bool:
    earlier = master.agent_at(sender)
    return sender in master.agents_in_transit or (earlier is not None and earlier.id in master.agents_in_transit)


def _check_domain(master: Master, info: pb.AgentInfo) -> None:
    if info.HasField("domain") and not master.info.HasField("domain"):
        raise InvalidError(f"Agent {info.hostname} has a --domain, so the master needs one too")
    if master.settings.require_agent_domain and not info.HasField("domain"):
        raise InvalidError(f"Agent {info.hostname} needs a --domain, since the master has --require_agent_domain")


def _ban(master: Master, report: AgentReport) -> str | None:
    """Why the agent must shut down, if it must."""
    agent_id, machine = report.id, report.machine
    if agent_id in master.registry.gone:
        return "Agent has been marked gone"
    if machine in master.registry.down_machines:
        return "Machine is `DOWN`"
    if (agent := master.agents.get(agent_id)) and agent.machine != machine:
        return f"Agent attempted to reregister with different IP / hostname; it was {agent.hostname} at {agent.pid}"
    return None


def _displace(master: Master, earlier: Agent) -> None:
    master.counts["slave_removals/reason_registered"] += 1
    remove_agent(master, earlier, "a new agent registered at the same address")


def _crosses_an_operation(agent: Agent, report: AgentReport) -> bool:
    """The report may be older than an operation on its way to the agent.

    One that repeats the version of the last may be so for as long as the link stalls. Any other is set aside once.
    """
    if not agent.connected or report.total == agent.account.total:
        return False
    is_repeat = report.resource_version == agent.resource_version
    crossed = [
        operation
        for operation in agent.operations.values()
        if operation.message.latest_status.state == pb.OPERATION_PENDING
        and (not operation.crossed_a_return or (is_repeat and operation.is_fresh))
    ]
    for operation in crossed:
        operation.crossed_a_return = True
    return bool(crossed)


def _when_stored(master: Master, report: AgentReport, then: Callable[[Master, AgentReport], Job]) -> Job:
    agent_id = report.id
    master.registry.unreachable.discard(agent_id)
    master.registry.agents.put(agent_id, report.info)
    master.agents_in_transit.update((agent_id, report.pid))
    master.waiting_reports[agent_id] = report

    def stored() -> Job:
        report = master.waiting_reports.pop(agent_id)
        master.agents_in_transit.difference_update((agent_id, report.pid))
        if cause := _ban(master, report):  # An operator may have acted meanwhile.
            master.registry.agents.discard(agent_id)
            shut_down(master, report.pid, cause)
        elif agent_id in master.registry.agents:
            yield from then(master, report)

    # If nothing is being written, this job goes on, so that the agent's later messages do not come first.
    is_durable = has_returned = False

    def on_durable() -> None:
        nonlocal is_durable
        is_durable = True
        if has_returned:
            master.backlog.in_order(report.pid, stored())

    master.store.when_durable(on_durable)
    has_returned = True
    if is_durable:
        yield from stored()


def _admit(master: Master, report: AgentReport) -> Job:
    agent = _add_agent(master, report, is_active=True)
    master.counts["slave_registrations"] += 1
    _answer_new(master, agent)
    master.watchers.agent_added(agent)
    yield None


def _add_agent(master: Master, report: AgentReport, is_active: bool) -> Agent:
    agent = Agent(report.id, registered_at=master.clock.time())
    agent.account = master.allocator.add_agent(agent.id, report.info, report.total, agent, active=is_active)
    master.agents[agent.id], agent.offered_at = agent, master.clock.monotonic()
    _describe(master, agent, report)
    master.pinger.watch(agent)
    if report.id not in master.awaited_agents:
        if not master.newcomers:
            master.clock.call_soon(partial(_log_newcomers, master))
        master.newcomers.append((ids.text(agent.id), agent.pid, agent.hostname))
    elif (back := len(master.agents)) % RETURNS_PER_LINE == 1 or len(master.awaited_agents) == 1:
        log.info("agents are returning", back=back, awaited=len(master.awaited_agents) - 1)
    return agent


def _log_newcomers(master: Master) -> None:
    """Those that come together share lines, since a line costs half as much as all the rest of admitting one."""
    newcomers, master.newcomers = master.newcomers, []
    for at in range(0, len(newcomers), NEWCOMERS_PER_LINE):
        agent_ids, pids, hostnames = map(",".join, zip(*newcomers[at : at + NEWCOMERS_PER_LINE], strict=True))
        log.info("agent registered", agent_id=agent_ids, pid=pids, hostname=hostnames)


def _describe(master: Master, agent: Agent, report: AgentReport) -> None:
    master.move_agent(agent, report.pid)
    agent.hostname, agent.encoded_info = report.info.hostname, report.info.SerializeToString()
    agent.version, agent.offerd_version, agent.capabilities = report.version, report.offerd_version, report.capabilities
    agent.may_be_draining |= report.is_draining
    agent.resource_version, agent.machine = report.resource_version, report.machine
    renew_offer_part(master, agent)
    set_window(master, agent)
    master.stale_agents.add(agent)


def _answer_new(master: Master, agent: Agent) -> None:
    answer = views.SlaveRegisteredMessage(slave_id=agent.id, connection=_connection(master))
    master.mailer.send(agent.pid, _REGISTERED, answer.SerializeToString())


def _connection(master: Master) -> bytes:
    return _encode_connection(master.settings.agent_ping_timeout * master.settings.max_agent_ping_timeouts)


@cache
def _encode_connection(patience: float) -> bytes:
    return internal.MasterSlaveConnection(total_ping_timeout_seconds=patience).SerializeToString()


def _take_back(master: Master, report: AgentReport) -> Job:
    agent_id = report.id
    was_awaited = agent_id in master.awaited_agents
    if known := master.agents.get(agent_id):
        _reconnect(master, known, report)
    else:
        forget_unreachable(master, agent_id, pb.TASK_GONE, "Agent reregistered without this task", report.tasks)
        master.counts["slave_reregistrations"] += 1
    agent = known or _add_agent(master, report, is_active=False)  # Until all that it runs is on the books.
    agent.reregistered_at = master.clock.time()
    doubted = [it.SerializeToString() for it in doubts(master, agent, report)]
    answer = views.SlaveReregisteredMessage(slave_id=agent_id, connection=_connection(master), reconciliations=doubted)
    master.mailer.send(agent.pid, _REREGISTERED, answer.SerializeToString())

    def announce(task: Task) -> None:
        # Its framework has been told that it is lost or unreachable, unless this is an end whose update is repeated.
        if not was_awaited and (task.holding or not known):
            report_known(master, task, task.state, pb.TaskStatus.REASON_AGENT_REREGISTERED, "Agent reregistered")

    master.agents_in_transit.add(agent_id)
    for step in adopt(master, agent, report, announce):
        yield step
        if not agent.connected:  # What is left is in its next report.
            break
    if agent.removed:
        return
    master.agents_in_transit.discard(agent_id)
    master.awaited_agents.discard(agent_id)
    apply_service_state(master, agent)
    if not known:
        master.watchers.agent_added(agent)


def _reconnect(master: Master, agent: Agent, report: AgentReport) -> None:
    if agent.return_timer:
        agent.return_timer.cancel()
    agent.connected, agent.unanswered_pings, agent.return_timer = True, 0, None
    if (report.info.SerializeToString(), report.total) != (agent.encoded_info, agent.account.total):
        master.allocator.update_agent(agent.account, info=report.info, total=report.total)
    _describe(master, agent, report)
    log.info("agent reconnected", agent_id=report.info.id.value, pid=agent.pid)
