"""Charges for what an agent ran between the last master's last reading of usage and its report to this one."""

from offerd.master.state.agents import AgentReport
from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import LIGHT_ITEMS_PER_STEP, Job

# A machine's shutdown ends tasks in these states, and their updates have the time at which the agent was back.
_END_UNKNOWN = (pb.TASK_GONE, pb.TASK_LOST, pb.TASK_KILLED)


def charge_arrears(master: Master, agent: Agent, report: AgentReport) -> Job:
    """Charge for a recovered agent's work up to its return, from when its meters run.

    A task's times are those of its updates. An executor has none, so it is taken to be as old as its oldest task.
    """
    usage, until, oldest = master.usage, agent.reregistered_at, dict[tuple[bytes, bytes], float]()
    since = usage.inherited_until
    for number, (key, task) in enumerate(report.tasks.items(), 1):
        start = until if task.started_at is None else since if task.started_at < since else task.started_at
        if report.executors:
            executor = key[0], task.executor_id
            oldest[executor] = min(start, oldest.get(executor, start))
        if (record := agent.tasks.get(key)) and record.meter:
            usage.charge_arrears(record.meter, start, until)
        elif task.state not in _END_UNKNOWN and (framework := master.framework(key[0])):
            end = until if task.ended_at is None else min(task.ended_at, until)
            usage.charge_arrears(usage.meter(framework, task.role, task.claim.resources), start, end)
        if number % LIGHT_ITEMS_PER_STEP == 0:
            yield None
    for framework_id, role, spec in report.executors:
        if framework := master.framework(framework_id):
            start = oldest.get((framework_id, spec.id), since)
            usage.charge_arrears(usage.meter(framework, role, spec.claim.resources), start, until)
        yield None
