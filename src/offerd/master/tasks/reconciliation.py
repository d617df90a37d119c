"""Reconciliation: tells a framework what the master knows of its tasks."""

from collections.abc import Iterator

from offerd.master.state.master import Master
from offerd.master.state.records import Framework
from offerd.master.tasks.statuses import send_status, send_task_status, status_subject
from offerd.model.errors import UnavailableError
from offerd.model.services import EventStream
from offerd.model.tasks import LATEST_STATE_MESSAGE
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

MAX_WAITING_TASKS = 1_000_000  # How many tasks one framework may have waiting to be reconciled.
RECONCILIATION = pb.TaskStatus.REASON_RECONCILIATION


def reconcile(master: Master, framework: Framework, call: views.SchedulerCall.Reconcile) -> None:
    if not call.tasks:
        master.backlog.repeat((_answer_all, framework), _answer_all(master, framework, framework.stream))
    elif (waiting := framework.tasks_to_reconcile) < MAX_WAITING_TASKS:
        master.backlog.begin(_answer_named(master, framework, call))
    else:
        raise UnavailableError(f"{waiting} tasks are being reconciled already; wait for their updates, and ask again")


def reconcile_task(master: Master, framework: Framework, task_id: bytes, agent_id: bytes) -> None:
    if task := framework.tasks.get(task_id):
        # Never ahead of the updates that the framework is being sent, or it would see states out of order.
        state = task.state if task.update_state is None else task.update_state
        send_task_status(master, task, state, RECONCILIATION, LATEST_STATE_MESSAGE)
        return
    agent = master.agents.get(agent_id)
    if (
        agent_id in master.agents.recovered
        or master.agents.is_in_transition(agent_id)
        or (agent and agent.is_partly_reported)
    ):
        return  # The task may be alive on an agent that has yet to report. The framework asks again.
    if not agent_id and master.agents.recovered:
        return
    since = master.registry.unreachable.get(agent_id)
    if agent:
        state, finding = pb.TASK_GONE, "unknown to the agent"
    elif since is not None:
        state, finding = pb.TASK_UNREACHABLE, "unreachable"
    elif agent_id in master.registry.gone:
        state, finding = pb.TASK_GONE_BY_OPERATOR, "gone"
    else:
        state, finding = pb.TASK_UNKNOWN, "unknown"
    subject = status_subject(task_id, agent_id, since=since)
    send_status(master, framework, state, RECONCILIATION, f"Reconciliation: Task is {finding}", subject)


def _answer_all(master: Master, framework: Framework, stream: EventStream | None) -> Iterator[None]:
    """Answer for each live task, until the scheduler that asked, whose stream is given, has gone."""
    for task_id in list(framework.tasks):
        if framework.stream is not stream:
            return
        if task_id in framework.tasks:
            reconcile_task(master, framework, task_id, b"")
            yield


def _answer_named(master: Master, framework: Framework, call: views.SchedulerCall.Reconcile) -> Iterator[None]:
    stream = framework.stream
    framework.tasks_to_reconcile += len(call.tasks)
    for asked in call.tasks:
        if framework.stream is not stream:
            break
        reconcile_task(master, framework, asked.task_id, asked.agent_id)
        yield
    framework.tasks_to_reconcile -= len(call.tasks)
