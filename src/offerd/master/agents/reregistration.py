"""Agents that return: after a partition, after their own restart, or to a new master.

`reregister` decides whether the agent may return. Once the registry has that, `_finish_reregistration` answers it, and
`_apply_report` brings the master's records in line with what the agent says that it runs.
"""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter

import structlog

from offerd import allocator
from offerd.master.agents import registration
from offerd.master.agents.arrears import charge_arrears
from offerd.master.agents.draining import apply_service_state
from offerd.master.agents.reports import read_reregistration
from offerd.master.frameworks.subscription import recover_framework, tell_agent_of
from offerd.master.frameworks.teardown import shut_down_on
from offerd.master.operations.applying import add_operation
from offerd.master.operations.pending import stored_operations
from offerd.master.state.agents import AgentReport, AlikeTasks
from offerd.master.state.lifecycle import AgentChange
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Executor, Task
from offerd.master.tasks.accounting import add_executor, add_task, complete_task, forget_unreachable, remove_executor
from offerd.master.tasks.kills import repeat_kill
from offerd.master.tasks.statuses import master_status, send_task_status, status_subject
from offerd.master.tasks.time_limits import resume_time_limit
from offerd.master.views.operator import publish_agent_added
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.framing import writer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.splitting import Buffer
from offerd.wire.steps import Job

_REREGISTERED = internal.SlaveReregisteredMessage.DESCRIPTOR.full_name
_reregistered = writer(internal.SlaveReregisteredMessage, "slave_id", "connection")

log = structlog.get_logger()


def reregister(master: Master, sender: str, body: Buffer) -> Job:
    """Decide whether the agent may return. As in Mesos, one that the registry lacks is admitted with what it runs."""
    report = yield from read_reregistration(sender, body)
    agents = master.agents
    if (pending := agents.pending_reports.get(report.id)) and pending.pid == sender and pending.info == report.info:
        agents.pending_reports[report.id] = report  # The agent gets one answer, which is for its latest report.
    is_busy = registration.is_pid_busy(master, sender) or agents.is_in_transition(report.id)
    if is_busy or not registration.check_admission(master, report):
        return
    agent = agents.get(report.id)
    if agent and _crosses_an_operation(agent, report):
        master.ask_to_register(agent)  # The agent may get an older report's answer, and not repeat this one.
        return
    if (earlier := agents.at(sender)) and earlier is not agent:
        registration.displace(master, earlier)
    yield from registration.store_report(master, report, _finish_reregistration)


def _crosses_an_operation(agent: Agent, report: AgentReport) -> bool:
    """Whether the report may be older than an operation that is on its way to the agent.

    1. The agent sends a report with its totals.
    2. The master applies a RESERVE to its own totals and sends it to the agent. It is pending, and `is_fresh`.
    3. The report arrives. Taking its totals would undo the RESERVE, which the agent is about to apply.

    The agent changes its resource version whenever it gives up on its link, and what was on that link may be lost. So
    a report with a new version is refused only once for each operation, and one with the same version for as long as
    a fresh operation is pending.
    """
    if not agent.connected or report.total == agent.account.total:
        return False
    is_repeat = report.resource_version == agent.resource_version
    crossed = [
        operation
        for operation in agent.operations.values()
        if operation.message.latest_status.state == pb.OPERATION_PENDING
        and (not operation.crossed_a_report or (is_repeat and operation.is_fresh))
    ]
    for operation in crossed:
        operation.crossed_a_report = True
    return bool(crossed)


def _finish_reregistration(master: Master, report: AgentReport) -> Job:
    """The registry lists the agent as admitted. Answer it, apply its report, and let it have offers again."""
    agent_id = report.id
    was_recovered, kept_record = agent_id in master.agents.recovered, master.agents.get(agent_id)
    if kept_record:
        _reconnect(master, kept_record, report)
    else:
        forget_unreachable(master, agent_id, pb.TASK_GONE, "Agent reregistered without this task", report.tasks)
        master.metrics.counts["slave_reregistrations"] += 1
    agent = kept_record or registration.add_agent(master, report, is_active=False)
    master.agents.advance(agent_id, AgentChange.REREGISTRATION_STORED)
    agent.reregistered_at = master.clock.time()
    answer = _reregistered(agent_id, master.pinger.connection)
    if agent.tasks:
        questions = _tasks_to_reconcile(master, agent, report)
        answer += internal.SlaveReregisteredMessage(reconciliations=questions).SerializePartialToString()
    master.mailer.send(agent.pid, _REREGISTERED, answer)

    def announce(tasks: list[Task]) -> None:
        # The framework was told that these are lost or unreachable, so correct that. Two cases need nothing: this
        # master has told it nothing of a recovered agent's tasks, and an agent that kept its record repeats the update
        # of an ended task, which is one without an allocation.
        for task in () if was_recovered else tasks:
            if task.allocation or not kept_record:
                reason = pb.TaskStatus.REASON_AGENT_REREGISTERED
                send_task_status(master, task, task.state, reason, "Agent reregistered")

    steps = _apply_report(master, agent, report, announce)
    if was_recovered and not kept_record:
        steps = chain(steps, charge_arrears(master, report, until=agent.reregistered_at))
    for step in steps:
        yield step
        if not agent.connected:  # The rest will be in the agent's next report.
            break
    if agent.removed:
        return
    agent.is_partly_reported = not agent.connected
    master.agents.advance(agent_id, AgentChange.REPORT_APPLIED)
    master.agents.recovered.discard(agent_id)
    apply_service_state(master, agent)
    if not kept_record:
        publish_agent_added(master, agent)


def _reconnect(master: Master, agent: Agent, report: AgentReport) -> None:
    if agent.return_timer:
        agent.return_timer.cancel()
    agent.unanswered_pings, agent.return_timer = 0, None
    if (report.encoded_info, report.total) != (agent.encoded_info, agent.account.total):
        master.allocator.update_agent(agent.account, info=report.info, total=report.total)
    registration.update_agent(master, agent, report)
    log.info("agent reconnected", agent_id=report.info.id.value, pid=agent.pid)


def _tasks_to_reconcile(master: Master, agent: Agent, report: AgentReport) -> list[internal.ReconcileTasksMessage]:
    """Ask the agent about the live tasks that it did not report. They may still be on their way to it."""
    messages: dict[bytes, internal.ReconcileTasksMessage] = {}
    for key, task in agent.tasks.items():
        if key not in report.tasks and task.allocation:
            framework, reason = task.framework, pb.TaskStatus.REASON_RECONCILIATION
            if framework.id not in messages:
                messages[framework.id] = internal.ReconcileTasksMessage(
                    framework_id=framework.info.id, framework=framework.info
                )
            subject = status_subject(task.id, agent.id, task.executor_id)
            status = master_status(master, framework, task.state, reason, "Reconciliation request", subject)
            messages[framework.id].statuses.add().ParseFromString(status)
    return list(messages.values())


def _apply_report(master: Master, agent: Agent, report: AgentReport, on_new: Callable[[list[Task]], None]) -> Job:
    """Add the reported work to the master's records, passing the new tasks to `on_new`, and repeat missed kills."""
    # First, since their resources may be on offer already, and the agent must know of their end before a launch comes.
    remaining = _shut_down_removed(master, agent, report.frameworks)
    if agent.tasks or agent.executors:
        _forget_unreported(master, agent, report)
        for key in agent.tasks.keys() & report.tasks.keys():  # If one ends meanwhile, it must not be added again.
            del report.tasks[key].members[key]
    _restore_pending_operations(master, agent)
    yield from _add_frameworks(master, agent, report)
    if report.executors:
        yield from _add_executors(master, agent, report)
    for batch in report.batches:
        on_new(_add_tasks(master, agent, batch))
        yield None
    _repeat_kills(master, agent, report)
    _shut_down_removed(master, agent, remaining)  # Those that were removed between the steps.


def _shut_down_removed(
    master: Master, agent: Agent, frameworks: dict[bytes, pb.FrameworkInfo]
) -> dict[bytes, pb.FrameworkInfo]:
    """Tell the agent to shut down those of these frameworks that have been removed. Returns the others."""
    remaining = {}
    for framework_id, info in frameworks.items():
        if master.is_removed(framework_id):
            shut_down_on(master, agent, info.id)
        else:
            remaining[framework_id] = info
    return remaining


def _forget_unreported(master: Master, agent: Agent, report: AgentReport) -> None:
    """Remove the executors and ended tasks that the report lacks."""
    reported = {(it.framework_id, it.spec.id) for it in report.executors}
    for executor in agent.all_executors():
        if (executor.framework.id, executor.spec.id) not in reported:
            remove_executor(master, executor)
    for task in [task for key, task in agent.tasks.items() if key not in report.tasks and not task.allocation]:
        # The task has ended. Its agent has had the acknowledgement, or else has dropped the update in a shutdown.
        if task.update_state not in TERMINAL_TASK_STATES:
            reason = pb.TaskStatus.REASON_AGENT_RESTARTED
            send_task_status(master, task, task.state, reason, "The task ended, and its agent did not keep the update")
        complete_task(master, task)


def _add_frameworks(master: Master, agent: Agent, report: AgentReport) -> Job:
    for framework_id, info in report.frameworks.items():
        if (framework := master.frameworks.get(framework_id)) and not framework.recovered:
            tell_agent_of(master, agent, framework, known=info)
        elif framework or not master.is_removed(framework_id):
            recover_framework(master, framework, info)
        if report.frameworks_need_steps:
            yield None


def _add_executors(master: Master, agent: Agent, report: AgentReport) -> Job:
    for framework_id, role, spec in report.executors:
        if (framework := master.frameworks.get(framework_id)) and not agent.executor(framework_id, spec.id):
            executor = Executor(spec, framework, agent)
            reported = allocator.Reported(framework.account, role, [(spec.claim.resources, executor)])
            [[executor.allocation]] = master.allocator.charge(agent.account, [reported])
            add_executor(master, executor)
            yield None


def _restore_pending_operations(master: Master, agent: Agent) -> None:
    """Restore the agent's operations from the registry. The agent is later asked about any that it does not list."""
    stored = stored_operations(master, agent)
    agent.awaits_confirmation, agent.missed_an_operation = bool(stored), False
    for record in stored:
        if record.uuid.value not in agent.operations:
            add_operation(master, agent, record)
    for operation in agent.operations.values():
        operation.is_fresh = False


def _add_tasks(master: Master, agent: Agent, batch: list[AlikeTasks]) -> list[Task]:
    added, live, now = [], [], master.clock.time()
    for alike in batch:
        if not (framework := master.frameworks.get(alike.framework_id)):
            continue
        uses, ages, executor_id, state = [], [], alike.executor_id, alike.state
        for key, it in alike.members.items():
            if key not in agent.tasks:
                update_state = alike.update_state if it.update_uuid else None
                task = Task(key[1], framework, agent, executor_id, it.listing, state, update_state, it.update_uuid)
                add_task(master, task)
                added.append(task)
                uses.append((it.claim.resources, task))
                ages.append(now - it.started_at if 0.0 < it.started_at < now else 0.0)
        if uses and state not in TERMINAL_TASK_STATES:
            live.append(allocator.Reported(framework.account, alike.role, uses, ages, alike.time_limit))
            if executor_id:
                for (_, task), age in zip(uses, ages, strict=True):
                    resume_time_limit(master, task, age, alike.time_limit)
    for allocations in master.allocator.charge(agent.account, live):
        meter = master.usage.start(allocations[0].owner.framework, allocations[0], len(allocations))
        for allocation in allocations:
            task = allocation.owner
            task.allocation, task.meter = allocation, meter
    return added


def _repeat_kills(master: Master, agent: Agent, report: AgentReport) -> None:
    stored, unplaced = master.registry.kills, master.kills.without_agent
    for key, message in list(stored.of(agent.id).items()):
        if (task := agent.tasks.get(key)) and task.allocation:
            task.kill = task.kill or message
        else:
            stored.discard(agent.id, key)
    if unplaced and agent.id in master.agents.recovered:
        for key in agent.tasks.keys() & unplaced.keys():
            agent.tasks[key].kill = unplaced.pop(key)
    for task in filter(attrgetter("kill"), agent.tasks.values()):
        if (alike := report.tasks.get((task.framework.id, task.id))) and alike.state not in TERMINAL_TASK_STATES:
            repeat_kill(master, task)
    for executor in agent.all_executors() if agent.executors else ():
        if executor.shutdown:
            master.tell(agent.pid, executor.shutdown)
