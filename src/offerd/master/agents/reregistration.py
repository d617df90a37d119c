"""Bringing the books in line with what a returning agent says that it runs."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

from offerd.master.agents.reports import AgentReport, ReportedTask
from offerd.master.frameworks.subscription import recover_framework, shut_down_on, tell_agent_of
from offerd.master.operations.applying import add_operation
from offerd.master.operations.pending import pledges_of
from offerd.master.registry.tables import TaskKey
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Executor, Task
from offerd.master.tasks.accounting import add_executor, add_task, complete_task, remove_executor
from offerd.master.tasks.statuses import about, master_status
from offerd.master.tasks.updates import repeat_kill
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job

Batch: TypeAlias = list[tuple[TaskKey, ReportedTask]]

BATCH_BYTES = 32 << 10  # Of the tasks that are adopted in one step.


def doubts(master: Master, agent: Agent, report: AgentReport) -> list[internal.ReconcileTasksMessage]:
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


def adopt(master: Master, agent: Agent, report: AgentReport, on_new: Callable[[Task], None]) -> Job:
    """`on_new` gets each task that is new to the books. The caller stops this if the agent goes away."""
    new_tasks = _forget_unreported(master, agent, report)
    _recall_pledges(master, agent)
    yield from _adopt_frameworks(master, agent, report)
    yield from _adopt_executors(master, agent, report)
    for batch in _batches(new_tasks):
        for task in _adopt_tasks(master, agent, batch):
            on_new(task)
        yield None
    _repeat_kills(master, agent, report)
    for framework_id, info in report.frameworks.items():  # Last, since one may have been removed meanwhile.
        if master.is_removed(framework_id):
            shut_down_on(master, agent, info.id)


def _forget_unreported(master: Master, agent: Agent, report: AgentReport) -> Batch:
    """Returns the reverse: the reported tasks that the books lack."""
    reported = {(it.framework_id, it.spec.id) for it in report.executors}
    for executor in agent.all_executors():
        if (executor.framework.id, executor.spec.id) not in reported:
            remove_executor(master, executor)
    for task in [task for key, task in agent.tasks.items() if key not in report.tasks and not task.holding]:
        complete_task(master, task)  # It has ended, and its agent has had the acknowledgement.
    return [it for it in report.tasks.items() if it[0] not in agent.tasks]


def _adopt_frameworks(master: Master, agent: Agent, report: AgentReport) -> Job:
    for framework_id, info in report.frameworks.items():
        if (framework := master.frameworks.get(framework_id)) and not framework.recovered:
            tell_agent_of(master, agent, framework, known=info)
        elif not master.is_removed(framework_id):
            recover_framework(master, framework, info)
        yield None


def _adopt_executors(master: Master, agent: Agent, report: AgentReport) -> Job:
    for framework_id, role, spec in report.executors:
        if (framework := master.frameworks.get(framework_id)) and not agent.executor(framework_id, spec.id):
            executor = Executor(spec, framework, agent)
            use = spec.claim.resources, executor
            [executor.holding] = master.allocator.charge(agent.account, {(framework.account, role): [use]})
            add_executor(master, executor)
            yield None


def _recall_pledges(master: Master, agent: Agent) -> None:
    """The agent lists its operations next, and is then asked about any of these that it lacks."""
    pledged = pledges_of(master, agent)
    agent.awaits_pledges, agent.missed_an_operation = bool(pledged), False
    for record in pledged:
        if record.uuid.value not in agent.operations:
            add_operation(master, agent, record)
    for operation in agent.operations.values():
        operation.is_fresh = False


def _batches(tasks: Batch) -> Iterator[Batch]:
    start = size = 0
    for end, (_, task) in enumerate(tasks, 1):
        if (size := size + len(task.listing.encoded)) > BATCH_BYTES or end == len(tasks):
            yield tasks[start:end]
            start, size = end, 0


def _adopt_tasks(master: Master, agent: Agent, batch: Batch) -> list[Task]:
    adopted, live = [], defaultdict(list)
    for key, it in batch:
        if key not in agent.tasks and (framework := master.frameworks.get(key[0])):
            task = Task(key[1], framework, agent, it.executor_id, it.listing, it.state, it.update_state, it.update_uuid)
            adopted.append(task)
            if it.state not in TERMINAL_TASK_STATES:
                live[framework.account, it.role].append((it.claim.resources, task))
    for holding in master.allocator.charge(agent.account, live):
        holding.owner.holding = holding
    for task in adopted:
        add_task(master, task)
    return adopted


def _repeat_kills(master: Master, agent: Agent, report: AgentReport) -> None:
    stored, unplaced = master.registry.kills, master.kills_without_agent
    was_awaited = agent.id in master.awaited_agents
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
