"""An agent of Mesos or of offerd 0.1.0 gets no task that it would run wrongly."""

import pytest

from master.core import Agent, Core, Scheduler, scalar
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto.scheduler_pb2 import Event


@pytest.mark.parametrize("place", ["command", "executor", "member", "group executor"])
@pytest.mark.parametrize(
    ("version", "name", "is_refused"),
    [
        ("", "OFFERD_UPLOAD", True),
        ("", "OFFERD_REQUIREMENTS", True),
        ("", "OFFERD_WORKDIR", True),
        ("", "OFFERD_TASK_INDEX", False),
        ("0.2.0", "OFFERD_UPLOAD", False),
    ],
)
def test_uploads_requirements_and_workdir_need_an_agent_that_has_them(version, name, is_refused, place):
    core = Core()
    total = [scalar(it, 64) for it in ("cpus", "mem", "disk")]
    agent, scheduler = Agent(core, resources=total, offerd_version=version), Scheduler(core)
    agent.returns()
    [offer] = next(it.offers.offers for it in scheduler.events if it.type == Event.OFFERS)
    command = {"value": "ls", "environment": {"variables": [{"name": name, "value": "OFFERD_UPLOAD"}]}}
    task = {"name": "t", "task_id": {"value": "t"}, "agent_id": agent.id, "resources": [scalar("cpus", 1)]}
    executor = {"executor_id": {"value": "e"}, "command": command if "executor" in place else {"value": "ls"}}
    if is_group := place in ("member", "group executor"):
        needs = [scalar("cpus", 0.1), scalar("mem", 32), scalar("disk", 1)]
        executor |= {"type": "CUSTOM", "framework_id": offer.framework_id, "resources": needs}
        tasks = [task | {"command": command if place == "member" else {"value": "ls"}}]
        operation = {"type": "LAUNCH_GROUP", "launch_group": {"executor": executor, "task_group": {"tasks": tasks}}}
    else:
        task[place] = command if place == "command" else executor
        operation = {"type": "LAUNCH", "launch": {"task_infos": [task]}}
    scheduler.call("ACCEPT", offer_ids=[offer.id], operations=[operation])
    core.wait()
    assert scheduler.states("t") == ["TASK_ERROR"] * is_refused
    assert len(agent.take(internal.RunTaskGroupMessage if is_group else internal.RunTaskMessage)) == (not is_refused)
