"""An agent of Mesos or of offerd 0.1.0 gets no task that it would run wrongly."""

import pytest

from master.core import Agent, Core, Scheduler, scalar
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto.scheduler_pb2 import Event


@pytest.mark.parametrize("has_executor", [False, True])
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
def test_uploads_requirements_and_workdir_need_an_agent_that_has_them(version, name, is_refused, has_executor):
    core = Core()
    agent, scheduler = Agent(core, offerd_version=version), Scheduler(core)
    agent.returns()
    [offer] = next(it.offers.offers for it in scheduler.events if it.type == Event.OFFERS)
    work = {"command": {"value": "ls", "environment": {"variables": [{"name": name, "value": "OFFERD_UPLOAD"}]}}}
    if has_executor:
        work = {"executor": {"executor_id": {"value": "e"}} | work}
    task = {"name": "t", "task_id": {"value": "t"}, "agent_id": agent.id, "resources": [scalar("cpus", 1)]} | work
    scheduler.call("ACCEPT", offer_ids=[offer.id], operations=[{"type": "LAUNCH", "launch": {"task_infos": [task]}}])
    core.wait()
    assert scheduler.states("t") == ["TASK_ERROR"] * is_refused
    assert len(agent.take(internal.RunTaskMessage)) == (not is_refused)
