"""Any failure of one task ends its gang."""

import pytest

from offerd import Command, Request, Scheduler
from offerd.wire.proto import mesos_pb2 as pb

from .support import in_loop, running

SLEEP = Command(["sleep", "600"])
GANG = Request(cpus=1, mem=32, count=3, gang=True)
ENDINGS = {
    "TASK_FAILED": Command(["sh", "-c", "exit 3"]),
    "TASK_ERROR": Command(["true"], extra=pb.TaskInfo(kill_policy={"grace_period": {"nanoseconds": -1}})),
}


@pytest.mark.parametrize("state", ENDINGS)
@in_loop
async def test_a_task_that_fails_ends_the_others(cluster, state):
    cluster.add_agent()
    async with Scheduler(cluster.master.address) as scheduler:
        tasks = await scheduler.submit(GANG, lambda slot: ENDINGS[state] if slot.index == 1 else SLEEP).wait()
    assert [task.state for task in tasks] == ["TASK_KILLED", state, "TASK_KILLED"]


@in_loop
async def test_a_kill_or_a_drain_ends_the_others_and_a_success_does_not(cluster):
    for _ in range(2):
        cluster.add_agent("cpus:2;mem:1024")
    async with Scheduler(cluster.master.address) as scheduler:
        operator = scheduler.operator
        job = scheduler.submit(GANG, lambda slot: Command(["sleep", str(slot.index * 0.2)]))
        assert all(task.succeeded for task in await job.wait())
        for end in (lambda it: operator.kill(scheduler.framework_id, it.id), lambda it: operator.drain(it.agent.id)):
            job = scheduler.submit(GANG, SLEEP)
            await end((await running(job, 3))[0])
            assert [task.state for task in await job.wait()] == ["TASK_KILLED"] * 3
