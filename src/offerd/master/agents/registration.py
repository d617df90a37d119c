"""Agents that join, and the steps that they share with agents that return (see `reregistration`).

An agent repeats its report until it is answered, so a report that comes at a bad moment is simply ignored.
"""

from collections.abc import Callable
from functools import partial

import structlog

from offerd.master.agents import identities
from offerd.master.agents.removal import remove_agent, shut_down
from offerd.master.agents.reports import read_operations, read_registration
from offerd.master.offers.inverse_offers import set_window
from offerd.master.offers.sending import renew_offer_fields
from offerd.master.operations.status_updates import on_agent_update
from offerd.master.state.agents import AgentReport
from offerd.master.state.lifecycle import AgentChange
from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.master.views.operator import publish_agent_added
from offerd.model.errors import InvalidError, OfferdError
from offerd.wire.errors import WireError
from offerd.wire.framing import writer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.splitting import Buffer
from offerd.wire.steps import Job

NEW_AGENTS_PER_LINE, RETURNS_PER_LINE = 16, 1000  # How many agents one line of the log stands for.
# While so many reports wait for the registry, others stay unread. Or a scheduler's call could queue behind thousands.
MAX_PENDING_REPORTS = 200
MAX_PENDING_WITHOUT_TASKS = 1000  # These are quickly applied, and a registry on ZooKeeper needs large commits.
POLL_SECONDS = 0.002
MAX_REASON_CHARACTERS = 1000  # An error may quote a long value.

_REGISTERED = internal.SlaveRegisteredMessage.DESCRIPTOR.full_name
_registered = writer(internal.SlaveRegisteredMessage, "slave_id", "connection")

log = structlog.get_logger()


def on_operations(master: Master, sender: str, body: Buffer) -> None:
    def steps() -> Job:
        yield from on_agent_update(master, sender, *(yield from read_operations(body)))

    master.backlog.in_order(sender, _refusing_errors(master, sender, steps()))


def queue_report(handle: Callable[[Master, str, Buffer], Job], master: Master, sender: str, body: Buffer) -> None:
    """Queue a report behind the sender's earlier messages, in place of an older report that is still unread."""
    agents, backlog = master.agents, master.backlog
    if sender in agents.unread_reports:
        agents.unread_reports[sender].clear()
    unread = agents.unread_reports[sender] = [body]

    def steps() -> Job:
        if unread:
            yield from handle(master, sender, agents.unread_reports.pop(sender).pop())

    is_crowded = agents.held_reports or _is_registry_behind(master) or not backlog.has_time
    # A sender with a pending report is not held, since that report is finished by one of the sender's jobs.
    if is_crowded and sender not in backlog.queues and sender not in agents.pending_pids:
        if not agents.held_reports:
            backlog.add(_read_held_reports(master))
        agents.held_reports.append(backlog.hold(sender))
    backlog.in_order(sender, _refusing_errors(master, sender, steps()))


def _is_registry_behind(master: Master) -> bool:
    if len(pending := master.agents.pending_reports) < MAX_PENDING_REPORTS:
        return False
    newest = next(reversed(pending.values()))
    return bool(newest.tasks) or len(pending) >= MAX_PENDING_WITHOUT_TASKS


def _read_held_reports(master: Master) -> Job:
    held = master.agents.held_reports
    while True:
        while _is_registry_behind(master):
            yield POLL_SECONDS
        master.backlog.begin(held.popleft())
        if not held:
            return
        yield None


def _refusing_errors(master: Master, sender: str, steps: Job) -> Job:
    """Run the steps, and tell the agent if they find its report wrong."""
    try:
        yield from steps
    except (OfferdError, WireError) as error:
        log.warning("refused an agent's report", pid=sender, reason=(reason := str(error)[:MAX_REASON_CHARACTERS]))
        master.tell(sender, internal.RegistrationRefusedMessage(reason=reason))


def register(master: Master, sender: str, body: Buffer) -> Job:
    report = yield from read_registration(sender, body)
    if is_pid_busy(master, sender) or not check_admission(master, report):
        return
    if earlier := master.agents.at(sender):
        if earlier.connected:  # This is a retry, which crossed the answer or follows a lost one.
            _send_registered(master, earlier)
            if earlier.tasks or earlier.operations:  # If the agent missed the answer, it missed these too.
                master.ask_to_register(earlier)
            return
        displace(master, earlier)
    report.id = master.agents.new_id()
    report.info.id.ParseFromString(report.id)
    report.encoded_info = report.info.SerializeToString()
    yield from store_report(master, report, _finish_registration)


def is_pid_busy(master: Master, pid: str) -> bool:
    """Whether an earlier report from this pid is still being handled."""
    agents = master.agents
    return pid in agents.pending_pids or (
        (earlier := agents.at(pid)) is not None and agents.is_in_transition(earlier.id)
    )


def check_admission(master: Master, report: AgentReport) -> bool:
    """Whether the agent may join. One that is banned is shut down, and one that is set up wrongly raises."""
    info = report.info
    if info.HasField("domain") and not master.info.HasField("domain"):
        raise InvalidError(f"Agent {info.hostname} has a --domain, so the master needs one too")
    if master.settings.require_agent_domain and not info.HasField("domain"):
        raise InvalidError(f"Agent {info.hostname} needs a --domain, since the master has --require_agent_domain")
    identities.check_identity(master, report)
    if cause := _ban(master, report):
        shut_down(master, report.pid, cause)
    return cause is None


def _ban(master: Master, report: AgentReport) -> str | None:
    """The reason why the agent must shut down, or None if it may join."""
    agent_id, machine = report.id, report.machine
    if agent_id in master.registry.gone.encoded:
        return "Agent has been marked gone"
    if identities.is_revoked(master, agent_id):
        return identities.REVOKED
    if machine in master.registry.down_machines.encoded:
        return "Machine is `DOWN`"
    if (agent := master.agents.get(agent_id)) and agent.machine != machine:
        return f"Agent attempted to reregister with different IP / hostname; it was {agent.hostname} at {agent.pid}"
    return None


def displace(master: Master, earlier: Agent) -> None:
    """Remove the agent whose address another has taken."""
    master.metrics.counts["slave_removals/reason_registered"] += 1
    remove_agent(master, earlier.id, earlier.hostname, "a new agent registered at the same address")


def store_report(master: Master, report: AgentReport, then: Callable[[Master, AgentReport], Job]) -> Job:
    """List the agent in the registry as admitted, and run `then` once that is durable. The caller runs the result."""
    agent_id, pid, agents = report.id, report.pid, master.agents
    agents.advance(agent_id, AgentChange.REPORT_RECEIVED)
    master.registry.unreachable.discard(agent_id)
    master.registry.losses.discard(agent_id)
    master.registry.agents.put_encoded(agent_id, report.encoded_info)
    identities.record_identity(master, report)
    agents.pending_pids.add(pid)
    agents.pending_reports[agent_id] = report

    stored, is_durable, has_returned = _once_stored(master, agent_id, then), False, False

    def on_durable() -> None:
        nonlocal is_durable
        is_durable = True
        if has_returned:
            master.backlog.in_order(pid, stored)

    master.store.when_durable(on_durable)
    has_returned = True
    # If nothing is being written, go on in this job, so that the agent's later messages cannot overtake the report.
    return stored if is_durable else iter(())


def _once_stored(master: Master, agent_id: bytes, then: Callable[[Master, AgentReport], Job]) -> Job:
    agents = master.agents
    report = agents.pending_reports.pop(agent_id)
    agents.pending_pids.remove(report.pid)
    if cause := _ban(master, report):  # An operator may have acted meanwhile.
        shut_down(master, report.pid, cause)
        if agents.allows(agent_id, AgentChange.REMOVED):
            remove_agent(master, agent_id, report.info.hostname, cause)
    elif agent_id in master.registry.agents.encoded:
        yield from then(master, report)


def _finish_registration(master: Master, report: AgentReport) -> Job:
    agent = add_agent(master, report, is_active=True)
    master.agents.advance(agent.id, AgentChange.REGISTRATION_STORED)
    master.metrics.counts["slave_registrations"] += 1
    _send_registered(master, agent)
    publish_agent_added(master, agent)
    return iter(())


def add_agent(master: Master, report: AgentReport, is_active: bool) -> Agent:
    agent = Agent(report.id, registered_at=master.clock.time())
    agent.account = master.allocator.add_agent(agent.id, report.info, report.total, agent, active=is_active)
    master.agents[agent.id], agent.offered_at = agent, master.clock.monotonic()
    update_agent(master, agent, report)
    master.pinger.watch(agent)
    if report.id not in master.agents.recovered:
        if not master.agents.unlogged:
            master.clock.call_soon(partial(_log_new_agents, master))
        master.agents.unlogged.append((report.info.id.value, agent.pid, agent.hostname))
    elif (back := len(master.agents)) % RETURNS_PER_LINE == 1 or len(master.agents.recovered) == 1:
        log.info("agents are returning", back=back, awaited=len(master.agents.recovered) - 1)
    return agent


def _log_new_agents(master: Master) -> None:
    """Log agents that joined together in shared lines, since a line costs half as much as admitting an agent."""
    new_agents, master.agents.unlogged = master.agents.unlogged, []
    for at in range(0, len(new_agents), NEW_AGENTS_PER_LINE):
        agent_ids, pids, hostnames = map(",".join, zip(*new_agents[at : at + NEW_AGENTS_PER_LINE], strict=True))
        log.info("agent registered", agent_id=agent_ids, pid=pids, hostname=hostnames)


def update_agent(master: Master, agent: Agent, report: AgentReport) -> None:
    """Copy what the report says of the agent itself to its record."""
    master.agents.move(agent, report.pid)
    agent.hostname, agent.encoded_info = report.info.hostname, report.encoded_info
    agent.version, agent.offerd_version, agent.capabilities = report.version, report.offerd_version, report.capabilities
    agent.may_be_draining |= report.is_draining
    agent.resource_version, agent.machine = report.resource_version, report.machine
    renew_offer_fields(master, agent)
    set_window(master, agent)


def _send_registered(master: Master, agent: Agent) -> None:
    master.mailer.send(agent.pid, _REGISTERED, _registered(agent.id, master.pinger.connection))
