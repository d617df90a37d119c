"""The tasks of a series share one allocation, which is free once the last of them has ended."""

import pytest

from master.core import Agent, Core, Scheduler, scalar
from offerd.model.slots.series import MAX_SERIES_TASKS
from offerd.simulator.faults.checks.accounting import check_accounting
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto.scheduler_pb2 import Event

ONE_CPU = [scalar("cpus", 1)]


def offers(scheduler):
    return [offer for event in scheduler.events if event.type == Event.OFFERS for offer in event.offers.offers]


def launch(count, version="0.2.0", resources=ONE_CPU, **last):
    """Tasks 0, 1 and so on, of which the last has some more fields. Returns the IDs that reach the agent too."""
    core = Core()
    agent = Agent(core, resources=resources, offerd_version=version)
    scheduler = Scheduler(core, capabilities=[{"type": "PARTITION_AWARE"}, {"type": "GPU_RESOURCES"}])
    agent.returns()
    core.wait()
    common = {"name": "t", "agent_id": agent.id, "resources": resources, "command": {"value": "true"}}
    tasks = [common | {"task_id": {"value": str(it)}, "runs_after": {"value": str(it - 1)}} for it in range(count)]
    del tasks[0]["runs_after"]
    tasks[-1] |= last
    operation = {"type": "LAUNCH", "launch": {"task_infos": tasks}}
    scheduler.call("ACCEPT", offer_ids=[offers(scheduler)[-1].id], operations=[operation])
    core.wait()
    launched = [it.task.task_id.value for it in agent.take(internal.RunTaskMessage)]
    for task_id in launched:
        agent.runs(scheduler.info, task_id)
    return core, agent, scheduler, launched


@pytest.mark.parametrize("order", ["012", "120", "201"])
def test_slot_is_offered_again_once_all_have_ended_in_whatever_order(order):
    core, agent, scheduler, launched = launch(3)
    assert launched == ["0", "1", "2"]
    for task_id in order:
        assert len(offers(scheduler)) == 1
        assert sum(meter.count for meter in core.master.usage._meters.values()) == 1
        agent.update(task_id, "TASK_FINISHED")
        core.wait(2)
        check_accounting(core.master)
    assert len(offers(scheduler)) == 2
    assert not any(meter.count for meter in core.master.usage._meters.values())


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {"version": ""}),
        (2, {"resources": [*ONE_CPU, scalar("gpus", 1)]}),
        (2, {"runs_after": {"value": "another"}}),
        (2, {"command": None, "executor": {"executor_id": {"value": "e"}, "command": {"value": "e"}}}),
        (MAX_SERIES_TASKS + 1, {}),
    ],
    ids=["older agent", "gpu", "unknown task", "executor", "too long"],
)
def test_task_that_cannot_join_is_dropped(count, options):
    _, _, scheduler, launched = launch(count, **options)
    assert len(launched) == count - 1
    assert scheduler.states(str(count - 1)) == ["TASK_DROPPED"]
