"""Charges for what an agent ran between the last master's last reading of usage and its report to this one."""

from bisect import bisect_left, bisect_right
from itertools import groupby
from math import floor, fsum
from operator import attrgetter

from offerd.master.state.agents import AgentReport
from offerd.master.state.master import Master
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Job

# A machine's shutdown ends tasks in these states, and their updates have the time at which the agent was back.
_END_UNKNOWN = (pb.TASK_GONE, pb.TASK_LOST, pb.TASK_KILLED)
_started_at = attrgetter("started_at")


def charge_arrears(master: Master, report: AgentReport, until: float) -> Job:
    """Charge for a recovered agent's work up to its return, from when its meters run.

    A task's times are those of its updates. An executor has none, so it is taken to be as old as its oldest task.
    """
    usage, since, oldest = master.usage, master.usage.inherited_until, dict[tuple[bytes, bytes], float]()
    for number, batch in enumerate(report.batches):
        if number:
            yield None
        for alike in batch:
            starts = sorted(map(_started_at, alike.members.values()))
            earlier, later = bisect_right(starts, since), bisect_left(starts, until)
            starts = [since] * min(earlier, later) + starts[earlier:later]  # Nothing is charged from before `since`.
            if report.executors and alike.members:
                executor = alike.framework_id, alike.executor_id
                oldest[executor] = min([oldest.get(executor, until), *starts[:1]])
            if starts and alike.state not in _END_UNKNOWN and (framework := master.framework(alike.framework_id)):
                meter, end = usage.meter(framework, alike.role, alike.size), min(alike.ended_at, until)
                for _, group in groupby(starts, floor):  # The history is no finer than a second.
                    together = list(group)
                    usage.charge_arrears(meter, fsum(together) / len(together), end, len(together))
    for framework_id, role, spec in report.executors:
        if framework := master.framework(framework_id):
            start = oldest.get((framework_id, spec.id), since)
            usage.charge_arrears(usage.meter(framework, role, spec.claim.resources), start, until)
        yield None
