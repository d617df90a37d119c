"""Charges for what an agent ran between the last master's last reading of usage and its report to this one."""

from offerd.master.state.agents import AgentReport
from offerd.master.state.master import Master
from offerd.model.tasks import TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.steps import Job

# A machine's shutdown ends tasks in these states, and their updates have the time at which the agent was back.
_END_UNKNOWN = (pb.TASK_GONE, pb.TASK_LOST, pb.TASK_KILLED)


def charge_arrears(master: Master, report: AgentReport, until: float) -> Job:
    """Charge for a recovered agent's work up to `until`, from when its meters run.

    A task's times are those of its updates. An executor has none, so it is taken to be as old as its oldest task.
    """
    usage, oldest = master.usage, dict[tuple[bytes, bytes], float]()
    for (framework_id, _), task in report.tasks.items():
        statuses = views.Task.FromString(task.listing.encoded).statuses
        start = max(_time_of(statuses[0]), usage.inherited_until) if statuses else until
        executor = framework_id, task.executor_id
        oldest[executor] = min(start, oldest.get(executor, start))
        if statuses and task.state not in _END_UNKNOWN and (framework := master.framework(framework_id)):
            end = min(_time_of(statuses[-1]), until) if task.state in TERMINAL_TASK_STATES else until
            usage.charge_arrears(usage.meter(framework, task.role, task.claim.resources), start, end)
        yield None
    for framework_id, role, spec in report.executors:
        if framework := master.framework(framework_id):
            start = oldest.get((framework_id, spec.id), usage.inherited_until)
            usage.charge_arrears(usage.meter(framework, role, spec.claim.resources), start, until)
        yield None


def _time_of(status: bytes) -> float:
    return views.TaskStatus.FromString(status).timestamp
