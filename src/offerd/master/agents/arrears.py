"""Charges for what an agent ran between the last master's last reading of usage and its report to this one."""

from itertools import groupby
from math import floor, fsum

from offerd.master.state.agents import AgentReport, alike_tasks
from offerd.master.state.master import Master
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job

# A machine's shutdown ends tasks in these states, and their updates have the time at which the agent was back.
_END_UNKNOWN = (pb.TASK_GONE, pb.TASK_LOST, pb.TASK_KILLED)


def charge_arrears(master: Master, report: AgentReport, until: float) -> Job:
    """Charge for a recovered agent's work up to its return, from when its meters run.

    A task's times are those of its updates. An executor has none, so it is taken to be as old as its oldest task.
    """
    usage, since, oldest = master.usage, master.usage.inherited_until, dict[tuple[bytes, bytes], float]()
    for alike in alike_tasks(report.tasks.values()):
        task = alike[0]
        starts = sorted([it.started_at if it.started_at > since else since for it in alike if it.started_at < until])
        executor = task.framework_id, task.executor_id
        oldest[executor] = min([oldest.get(executor, until), *starts[:1]])
        if task.state not in _END_UNKNOWN and (framework := master.framework(task.framework_id)):
            meter, end = usage.meter(framework, task.role, task.claim.resources), min(task.ended_at, until)
            for _, group in groupby(starts, floor):  # The history is no finer than a second.
                together = list(group)
                usage.charge_arrears(meter, fsum(together) / len(together), end, len(together))
        yield None
    for framework_id, role, spec in report.executors:
        if framework := master.framework(framework_id):
            start = oldest.get((framework_id, spec.id), since)
            usage.charge_arrears(usage.meter(framework, role, spec.claim.resources), start, until)
        yield None
