"""A framework gets an agent's status with what the update says around it, whether or not its layout is known."""

import random

from master.core import Agent, Core, Scheduler
from offerd.wire import shortcuts
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb


def test_the_update_overrides_its_status():
    core, draw = Core(), random.Random(1)
    scheduler = Scheduler(core)
    agent = Agent(core).runs(scheduler.info, "t").returns()
    task = core.master.agents[agent.key].tasks[scheduler.framework.id, b"\n\x01t"]
    stale = {"agent_id": {"value": "b"}, "executor_id": {"value": "x"}, "uuid": bytes(16), "timestamp": 0.0}
    for own, executor_id, latest in ((stale, {"value": "e"}, pb.TASK_STAGING), (stale, None, None), ({}, None, None)):
        for timestamp in range(2 * shortcuts.MISSES_PER_LAYOUT):
            status = pb.TaskStatus(task_id={"value": "t"}, state="TASK_RUNNING", **own)
            around = {"executor_id": executor_id, "uuid": draw.randbytes(16), "timestamp": timestamp}
            update = {"framework_id": scheduler.info.id, "slave_id": agent.id, "status": status, "latest_state": latest}
            agent.tell(internal.StatusUpdateMessage(update=update | around))
            status.MergeFrom(pb.TaskStatus(agent_id=agent.id, **around))
            assert scheduler.events[-1].update.status == status
            assert pb.Task.FromString(task.listing.encoded).statuses[-1] == status
            assert task.state == (pb.TASK_RUNNING if latest is None else latest)
