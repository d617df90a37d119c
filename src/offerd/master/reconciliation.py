"""Telling a framework what the master knows of its tasks."""

from collections.abc import Iterator

from offerd.master.records import Framework
from offerd.master.state import Master
from offerd.master.statuses import about, report, report_known
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

RECONCILIATION = pb.TaskStatus.REASON_RECONCILIATION


def reconcile(master: Master, framework: Framework, call: views.SchedulerCall.Reconcile) -> None:
    master.spread(_answers(master, framework, call))


def reconcile_task(master: Master, framework: Framework, task_id: bytes, agent_id: bytes) -> None:
    if task := framework.tasks.get(task_id):
        # Never ahead of the updates that the framework is being sent, or it would see states out of order.
        state = task.state if task.update_state is None else task.update_state
        report_known(master, task, state, RECONCILIATION, "Reconciliation: Latest task state")
        return
    if agent_id in master.awaited_agents or agent_id in master.agents_in_transit:
        return  # The task may be alive on an agent that has yet to report. The framework asks again.
    if not agent_id and master.awaited_agents:
        return
    since = master.registry.unreachable.get(agent_id)
    if agent_id in master.agents:
        state, finding = pb.TASK_GONE, "unknown to the agent"
    elif since is not None:
        state, finding = pb.TASK_UNREACHABLE, "unreachable"
    elif agent_id in master.registry.gone:
        state, finding = pb.TASK_GONE_BY_OPERATOR, "gone"
    else:
        state, finding = pb.TASK_UNKNOWN, "unknown"
    subject = about(task_id, agent_id, since=since)
    report(master, framework, state, RECONCILIATION, f"Reconciliation: Task is {finding}", subject)


def _answers(master: Master, framework: Framework, call: views.SchedulerCall.Reconcile) -> Iterator[None]:
    stream = framework.stream
    asked = ((task.task_id, task.agent_id) for task in call.tasks)
    live = ((task_id, b"") for task_id in list(framework.tasks) if task_id in framework.tasks)
    for task_id, agent_id in asked if call.tasks else live:
        if framework.stream is not stream:
            return
        reconcile_task(master, framework, task_id, agent_id)
        yield
