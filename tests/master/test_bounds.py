"""What the core keeps does not grow with what its peers repeat or leave behind."""

import random
from collections import Counter
from unittest.mock import Mock

import pytest

from master.core import handle_call, subscribe
from offerd.master import backlog
from offerd.master.agents import removal
from offerd.master.dispatch import message_handlers
from offerd.master.frameworks import teardown
from offerd.master.settings import MasterSettings
from offerd.master.startup import start
from offerd.master.state.master import MasterServices
from offerd.master.tasks import reconciliation
from offerd.master.views.metrics import metrics
from offerd.master.views.paged.frameworks import task_counts
from offerd.model.errors import UnavailableError
from offerd.simulator.clock import Process, Timeline
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call, Event

FRAMEWORK = {"value": "f"}
INFO = {"user": "nobody", "name": "f", "id": FRAMEWORK, "capabilities": [{"type": "PARTITION_AWARE"}]}
AGENTS = list(map(str, range(10)))  # Each runs one task, which has its ID.
MAX_UNREACHABLE = 3
SILENCE_SECONDS = 200


class Scheduler:
    def __init__(self, master):
        self.master, self.updates = master, Counter()
        self.framework = subscribe(master, Call.Subscribe(framework_info=INFO), self)
        master.clock.timeline.settle()

    def send(self, event):
        if (parsed := Event.FromString(event)).type == Event.UPDATE:
            self.updates[parsed.update.status.task_id.value] += 1

    def close(self):
        pass

    def call(self, name, **payload):
        call = Call(type=name, framework_id=FRAMEWORK, **{name.lower(): payload})
        handle_call(self.master, self.framework, views.SchedulerCall.FromString(call.SerializeToString()))


def bring_back(master, agent):
    key = {"value": agent}
    task = {"name": "t", "task_id": key, "framework_id": FRAMEWORK, "agent_id": key, "state": "TASK_RUNNING"}
    report = internal.ReregisterSlaveMessage(slave={"hostname": agent, "id": key}, tasks=[task], frameworks=[INFO])
    message_handlers(master)[report.DESCRIPTOR.full_name](f"slave({agent})@127.0.0.1:1", report.SerializeToString())
    master.clock.timeline.settle()


@pytest.fixture
def master(monkeypatch):
    monkeypatch.setattr(backlog, "STEPS_PER_TURN", 2)
    store = Mock(load=lambda table: {}, when_durable=lambda callback: callback())
    settings = MasterSettings(max_unreachable_tasks_per_framework=MAX_UNREACHABLE)
    services = MasterServices(Process(Timeline()), store, Mock(), Mock(), random.random, Mock())
    master = start(pb.MasterInfo(id="m", ip=0, port=1), settings, services)
    for agent in AGENTS:
        bring_back(master, agent)
    return master


@pytest.fixture
def scheduler(master):
    return Scheduler(master)


def test_implicit_reconciliations_that_come_during_one_share_the_next(master, scheduler):
    for rounds in (2, 4):
        for _ in range(100):
            scheduler.call("RECONCILE")
        master.clock.timeline.settle()
        assert scheduler.updates == dict.fromkeys(AGENTS, rounds)


def test_a_scheduler_that_takes_over_is_told_only_what_it_asks(master, scheduler):
    scheduler.call("RECONCILE")
    scheduler.call("RECONCILE")
    successor = Scheduler(master)
    assert not successor.updates
    successor.call("RECONCILE")
    master.clock.timeline.settle()
    assert successor.updates == dict.fromkeys(AGENTS, 1)


def test_explicit_reconciliations_are_refused_while_too_many_tasks_wait(master, scheduler, monkeypatch):
    monkeypatch.setattr(reconciliation, "MAX_WAITING_TASKS", 2 * len(AGENTS))
    tasks = [{"task_id": {"value": it}} for it in AGENTS]
    for rounds in (2, 4):
        scheduler.call("RECONCILE", tasks=tasks)
        scheduler.call("RECONCILE", tasks=tasks)
        with pytest.raises(UnavailableError, match="wait for their updates"):
            scheduler.call("RECONCILE", tasks=tasks)
        master.clock.timeline.settle()
        assert scheduler.updates == dict.fromkeys(AGENTS, rounds)


def test_agents_get_the_last_of_many_changes_to_a_framework_and_not_each(master, scheduler):
    master.mailer.reset_mock()
    for number in range(100):
        scheduler.call("UPDATE_FRAMEWORK", framework_info=INFO | {"name": str(number)})
    master.clock.timeline.settle()
    sent = [it.args for it in master.mailer.send.call_args_list]
    names = {pid: internal.UpdateFrameworkMessage.FromString(body).framework_info.name for pid, _, body in sent}
    assert list(names.values()) == ["99"] * len(AGENTS)
    assert len(sent) == 2 * len(AGENTS)


def test_only_the_unreachable_tasks_that_are_listed_are_kept(master, scheduler):
    master.clock.timeline.advance(SILENCE_SECONDS)
    assert sum(map(len, master.agents.unreachable_tasks.values())) == MAX_UNREACHABLE
    teardown.remove_framework(master, scheduler.framework)
    master.clock.timeline.settle()
    assert not master.agents.unreachable_tasks


def test_a_task_counts_as_unreachable_only_while_it_is_listed_so(master, scheduler):
    def counts():
        [metric] = (it.value for it in filter(None, metrics(master)) if it.key == "master/tasks_unreachable")
        shown = dict(task_counts(master, scheduler.framework))
        assert shown.get("TASK_UNREACHABLE", 0) == metric
        return shown

    master.clock.timeline.advance(SILENCE_SECONDS)
    assert counts() == {"TASK_UNREACHABLE": MAX_UNREACHABLE}
    removal.mark_gone(master, gone := AGENTS[-1])
    for agent in set(AGENTS) - {gone}:
        bring_back(master, agent)
    assert counts() == {"TASK_RUNNING": len(AGENTS) - 1, "TASK_GONE_BY_OPERATOR": 1}
