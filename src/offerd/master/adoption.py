"""Bringing the books in line with what a returning agent says that it runs."""

from collections import defaultdict

from offerd.master.frameworks import recover_framework, shut_down_on, tell_agent_of
from offerd.master.operations import add_operation
from offerd.master.pledges import pledges_of
from offerd.master.records import Agent, Executor, Task
from offerd.master.reports import Report
from offerd.master.state import Master
from offerd.master.statuses import about, master_status
from offerd.master.tasks import add_executor, add_task, complete_task, remove_executor
from offerd.master.updates import repeat_kill
from offerd.model.states import TERMINAL_TASK_STATES
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb


def doubts(master: Master, agent: Agent, report: Report) -> list[internal.ReconcileTasksMessage]:
    """Tasks that the agent did not list. They may be on their way to it, so it has the last word."""
    doubts: dict[bytes, internal.ReconcileTasksMessage] = {}
    for key, task in agent.tasks.items():
        if key not in report.tasks and task.holding:
            framework, reason = task.framework, pb.TaskStatus.REASON_RECONCILIATION
            if framework.id not in doubts:
                doubts[framework.id] = internal.ReconcileTasksMessage(
                    framework_id=framework.info.id, framework=framework.info
                )
            subject = about(task.id, agent.id, task.executor_id)
            status = master_status(master, framework, task.state, reason, "Reconciliation request", subject)
            doubts[framework.id].statuses.add().ParseFromString(status)
    return list(doubts.values())


def adopt(master: Master, agent: Agent, report: Report, was_awaited: bool) -> list[Task]:
    """Returns the tasks that are new to the books."""
    _adopt_frameworks(master, agent, report)
    _adopt_executors(master, agent, report)
    _recall_pledges(master, agent)
    adopted = _adopt_tasks(master, agent, report)
    _repeat_kills(master, agent, report, was_awaited)
    return adopted


def _adopt_frameworks(master: Master, agent: Agent, report: Report) -> None:
    for framework_id, info in report.frameworks.items():
        if (framework := master.frameworks.get(framework_id)) and not framework.recovered:
            tell_agent_of(master, agent, framework)
        elif master.is_removed(framework_id):
            shut_down_on(master, agent, info.id)
        else:
            recover_framework(master, framework, info)


def _adopt_executors(master: Master, agent: Agent, report: Report) -> None:
    reported = {(it.framework_id, it.spec.id) for it in report.executors}
    for executor in agent.all_executors():
        if (executor.framework.id, executor.spec.id) not in reported:
            remove_executor(master, executor)
    for framework_id, role, spec in report.executors:
        if (framework := master.frameworks.get(framework_id)) and not agent.executor(framework_id, spec.id):
            executor = Executor(spec, framework, agent)
            use = spec.claim.spelled_as(agent.account.total), executor
            [executor.holding] = master.allocator.charge(agent.account, {(framework.account, role): [use]})
            add_executor(master, executor)


def _recall_pledges(master: Master, agent: Agent) -> None:
    """The agent lists its operations next, and is then asked about any of these that it lacks."""
    pledged = pledges_of(master, agent)
    agent.awaits_pledges, agent.missed_an_operation = bool(pledged), False
    for record in pledged:
        if record.uuid.value not in agent.operations:
            add_operation(master, agent, record)
    for operation in agent.operations.values():
        operation.is_fresh = False


def _adopt_tasks(master: Master, agent: Agent, report: Report) -> list[Task]:
    for task in [task for key, task in agent.tasks.items() if key not in report.tasks and not task.holding]:
        complete_task(master, task)  # It has ended, and its agent has had the acknowledgement.
    adopted, live, total = [], defaultdict(list), agent.account.total
    for key, it in report.tasks.items():
        if key not in agent.tasks and (framework := master.frameworks.get(key[0])):
            task = Task(key[1], framework, agent, it.executor_id, it.listing, it.state, it.update_state, it.update_uuid)
            adopted.append(task)
            if it.state not in TERMINAL_TASK_STATES:
                live[framework.account, it.role].append((it.claim.spelled_as(total), task))
    for holding in master.allocator.charge(agent.account, live):
        holding.owner.holding = holding
    for task in adopted:
        add_task(master, task)
    return adopted


def _repeat_kills(master: Master, agent: Agent, report: Report, was_awaited: bool) -> None:
    stored, unplaced = master.registry.kills, master.kills_without_agent
    for key, message in list(stored.of(agent.id).items()):
        if (task := agent.tasks.get(key)) and task.holding:
            task.kill = task.kill or message
        else:
            stored.discard(agent.id, key)
    for key, task in agent.tasks.items():
        if was_awaited and key in unplaced:
            task.kill = unplaced.pop(key)
        if task.kill and key in report.tasks and report.tasks[key].state not in TERMINAL_TASK_STATES:
            repeat_kill(master, task)
    for executor in agent.all_executors():
        if executor.shutdown:
            master.tell(agent.pid, executor.shutdown)
