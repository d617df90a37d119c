"""A snapshot takes many turns to fill, and shows one moment."""

import random
from unittest.mock import Mock

import pytest

from offerd.master import backlog
from offerd.master.dispatch import message_handlers
from offerd.master.settings import MasterSettings
from offerd.master.startup import start
from offerd.master.state.master import MasterServices
from offerd.master.views.snapshot import take_snapshot
from offerd.simulator.clock import Process, Timeline
from offerd.wire.json.pieces import LIGHT_ITEMS_PER_PIECE
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

PID, AGENT, FRAMEWORK = "slave(1)@127.0.0.1:1", {"value": "a"}, {"value": "f"}
TASK_IDS = [{"value": str(number)} for number in range(LIGHT_ITEMS_PER_PIECE + 100)]


def tell(master, message):
    message_handlers(master)[message.DESCRIPTOR.full_name](PID, message.SerializeToString())


@pytest.fixture
def master(monkeypatch):
    monkeypatch.setattr(backlog, "STEPS_PER_TURN", 1)
    store = Mock(load=lambda table: {}, when_durable=lambda callback: callback())
    master = start(
        pb.MasterInfo(id="m"),
        MasterSettings(),
        MasterServices(Process(Timeline()), store, Mock(), Mock(), random.random, Mock()),
    )
    common = {"name": "t", "framework_id": FRAMEWORK, "agent_id": AGENT, "state": "TASK_RUNNING"}
    report = internal.ReregisterSlaveMessage(
        slave={"hostname": "one", "id": AGENT},
        tasks=[{"task_id": task_id, **common} for task_id in TASK_IDS],
        frameworks=[{"user": "nobody", "name": "f", "id": FRAMEWORK}],
    )
    tell(master, report)
    master.clock.timeline.settle()
    return master


def states(reading):
    with pytest.raises(StopIteration) as end:
        while True:
            next(reading)
    return [pb.Task.FromString(listing.encoded).state for listing in end.value.value.frameworks[0].tasks]


def test_what_changes_while_it_fills_does_not_show(master):
    next(reading := take_snapshot(master))
    for task_id in TASK_IDS:
        status = {"task_id": task_id, "state": "TASK_FINISHED"}
        update = {"framework_id": FRAMEWORK, "slave_id": AGENT, "status": status, "timestamp": 1, "uuid": bytes(16)}
        tell(master, internal.StatusUpdateMessage(update=update))
    assert states(reading) == [pb.TASK_RUNNING] * len(TASK_IDS)
    assert states(take_snapshot(master)) == [pb.TASK_FINISHED] * len(TASK_IDS)


@pytest.mark.parametrize("leaves", [True, False], ids=["leaves", "stalls"])
def test_a_reader_that_does_not_finish_costs_nothing_later(master, leaves):
    next(reader := take_snapshot(master))
    assert master.earlier_listings
    (reader.close if leaves else master.clock.timeline.settle)()
    assert not master.earlier_listings
