"""A call costs in proportion to its size, and is done in slices. Work is counted in lines of offerd that are run."""

import random
import sys
from collections import Counter
from contextlib import suppress
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import pytest

import offerd
from harness.messages import (
    cpus,
    create,
    destroy,
    disk,
    dynamic,
    ident,
    labels,
    launch,
    mem,
    operation,
    reserve,
    volume,
)
from master.core import handle_call, subscribe
from offerd.allocator.changes import agents as agent_changes
from offerd.allocator.changes import frameworks as framework_changes
from offerd.allocator.stages import drf
from offerd.master import backlog, roles
from offerd.master.agents import maintenance, removal
from offerd.master.dispatch import message_handlers
from offerd.master.frameworks import teardown
from offerd.master.offers import accept
from offerd.master.operations import applying
from offerd.master.settings import MasterSettings
from offerd.master.startup import start
from offerd.master.state.master import MasterServices
from offerd.master.validation import operations as operation_checks
from offerd.master.views.metrics import metrics
from offerd.model.errors import ConflictError
from offerd.simulator.clock import Process, Timeline
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.maintenance_pb2 import Schedule
from offerd.wire.proto.quota_pb2 import QuotaConfig
from offerd.wire.proto.scheduler_pb2 import Call, Event
from offerd.wire.steps import finish

SOURCE = str(Path(offerd.__file__).parent)
STEPS_PER_TURN = 20
ABILITIES = [{"type": it} for it in ("MULTI_ROLE", "RESERVATION_REFINEMENT", "PARTITION_AWARE")]
INFO = {"user": "nobody", "name": "f", "id": ident("f"), "roles": ["web"], "capabilities": ABILITIES}
AGENT = ident("m-S0")
_serials = count()  # So that no memo of an earlier run helps.


class World:
    """A master with one agent, and the stream of one scheduler."""

    def __init__(self, has_feedback=True):
        self.sent, self.events, self.turns, self.clock = [], [], [], Process(Timeline())
        store = Mock(load=lambda table: {}, when_durable=lambda callback: callback())
        mailer = Mock(
            send=lambda pid, name, body: self.sent.append((name.rpartition(".")[2], body)), backlog=lambda _: 0
        )
        services = MasterServices(self.clock, store, mailer, lambda: next(_serials).to_bytes(16), random.random, Mock())
        self.master = start(pb.MasterInfo(id="m", ip=0, port=1), MasterSettings(), services)
        hello = internal.RegisterSlaveMessage(
            slave={"hostname": "h", "resources": [cpus(1e5), mem(1e6), disk(1e6)]},
            agent_capabilities=[{"type": it} for it in pb.AgentInfo.Capability.Type.keys()[1:]],
            resource_version_uuid={"value": bytes(16)} if has_feedback else None,
            version="1.11.0",
        )
        message_handlers(self.master)[hello.DESCRIPTOR.full_name]("slave(1)@127.0.0.1:1", hello.SerializeToString())
        self.subscribe()
        self.clock.timeline.settle()
        [self.agent] = self.master.agents.values()

    def subscribe(self):
        stream = Mock(send=lambda event: self.events.append(Event.FromString(event)), backlog=0)
        self.framework = subscribe(self.master, Call.Subscribe(framework_info=INFO), stream)

    def call(self, name, **payload):
        call = Call(type=name, framework_id=INFO["id"], **({name.lower(): payload} if payload else {}))
        view = views.SchedulerCall.FromString(call.SerializeToString())
        self.run(lambda: handle_call(self.master, self.framework, view))

    def accept(self, *operations, **more):
        offer_ids = [pb.OfferID.FromString(it) for it in self.master.offers]
        self.call("ACCEPT", offer_ids=offer_ids, operations=operations, filters={"refuse_seconds": 0}, **more)

    def run(self, turn):
        lines = count()

        def trace(frame, event, _):
            next(lines)
            return trace if frame.f_code.co_filename.startswith(SOURCE) else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            return turn()
        finally:
            sys.settrace(before)
            self.turns.append(next(lines))

    def turn(self):
        """Run one callback that is due, and return whether there was one."""
        return self.clock.timeline.step(self.clock.timeline.now)

    def settle(self):
        while self.run(self.turn):
            pass
        self.turns.pop()  # The last call found nothing to run.

    def spread(self, steps):
        self.run(lambda: self.master.backlog.begin(steps))
        self.settle()

    def updates(self):
        return [it.update.status for it in self.events if it.type == Event.UPDATE]

    def launched(self):
        sent = (internal.RunTaskMessage.FromString(body) for name, body in self.sent if name == "RunTaskMessage")
        return [it.task.task_id.value for it in sent]


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(backlog, "STEPS_PER_TURN", STEPS_PER_TURN)
    monkeypatch.setattr(framework_changes, "ROLES_AT_ONCE", STEPS_PER_TURN)
    monkeypatch.setattr(drf, "MANY_CLIENTS", STEPS_PER_TURN)
    monkeypatch.setattr(drf, "RATINGS_PER_TURN", STEPS_PER_TURN)


def labelled(amount=1, **pairs):
    return cpus(amount, dynamic("web", labels=labels(serial=str(next(_serials)), **pairs)))


def task(name, *resources):
    fields = {"name": "t", "task_id": ident(str(name)), "agent_id": AGENT, "command": {"value": "true"}}
    return fields | {"resources": resources or [cpus(1)]}


def group(tasks):
    executor = {"type": "DEFAULT", "executor_id": ident("e"), "framework_id": INFO["id"]}
    return operation(
        "LAUNCH_GROUP", executor=executor | {"resources": [cpus(1), mem(32), disk(1)]}, task_group={"tasks": tasks}
    )


def reservations(world, size):
    world.accept(*(reserve(labelled(other="x")) for _ in range(size)))
    world.settle()
    assert len(world.agent.account.total.scalars) == size + 3


def one_reserve(world, size):
    world.accept(reserve(*(labelled() for _ in range(size))))
    world.settle()
    assert len(world.agent.account.total.scalars) == size + 3


def volumes(world, size):
    made = [volume(str(next(_serials)), 1, dynamic("web")) for _ in range(size)]
    uses = launch(*(task(number, it) for number, it in enumerate(made[::2])))
    world.accept(reserve(disk(size, dynamic("web"))), *map(create, made), uses, *map(destroy, made))
    world.settle()
    assert len(world.agent.account.volumes.kinds) == len(world.launched()) == size // 2


def failures(world, size):
    world.accept(*(reserve(labelled()) for _ in range(size)), launch(*(task(it, mem(1e7)) for it in range(size))))
    world.settle()
    assert [it.state for it in world.updates()] == [pb.TASK_ERROR] * size


def groups(world, size):
    world.accept(launch(*(task(-1 - it) for it in range(size))), *(group([task(it)]) for it in range(size)))
    world.settle()
    assert len(world.agent.tasks) == 2 * size


def many_roles(world, size):
    names = [f"top/r{it}" for it in range(size)]
    for name, payload in (
        ("UPDATE_FRAMEWORK", {"framework_info": INFO | {"roles": names}}),
        ("SUPPRESS", {"roles": names}),
        ("REVIVE", {"roles": names}),
    ):
        world.call(name, **payload)
        world.settle()
    assert world.framework.account.mask.bit_count() == size
    world.call("TEARDOWN")
    world.settle()
    assert not world.master.allocator.role_names()


def quota_names(world, size):
    configs = [QuotaConfig(role=f"r{it}", guarantees={f"n{it}": {"value": 1}}) for it in range(size)]
    world.spread(roles.update_quota(world.master, configs, force=True))
    world.spread(None for _ in metrics(world.master))
    assert len(world.master.allocator.quotas) == size


def many_small_quotas(world, size):
    for number in range(size):
        config = QuotaConfig(role=f"r{number}", guarantees={"cpus": {"value": 1}})
        world.spread(roles.update_quota(world.master, [config], force=False))
    assert len(world.master.allocator.quotas) == size


def machines(world, size):
    named = [pb.MachineID(hostname=f"m{it}") for it in range(size)]
    windows = [{"machine_ids": [it], "unavailability": {"start": {"nanoseconds": 0}}} for it in named]
    world.spread(maintenance.update_schedule(world.master, Schedule(windows=windows)))
    world.spread(maintenance.start_maintenance(world.master, named))
    assert len(world.master.registry.down_machines) == size


@pytest.mark.parametrize(
    "case", [reservations, one_reserve, volumes, failures, groups, many_roles, quota_names, many_small_quotas, machines]
)
def test_work_is_linear_and_no_turn_has_much_of_it(case):
    case(World(), 2)  # What is made once, such as parsers, must not count.
    case(small := World(), 100)
    case(large := World(), 400)
    assert sum(large.turns) < 4.4 * sum(small.turns)
    assert max(large.turns) < sum(large.turns) / 4
    large.master.allocator.check_invariants()


def test_an_agent_without_feedback_is_sent_one_checkpoint_for_a_run_of_operations():
    world = World(has_feedback=False)
    world.sent.clear()
    held = [labelled() for _ in range(50)]
    world.accept(*map(reserve, held), launch(task(0, held[0])), reserve(labelled()))
    world.settle()
    assert [name for name, _ in world.sent] == [
        "CheckpointResourcesMessage",
        "RunTaskMessage",
        "CheckpointResourcesMessage",
    ]
    assert len(internal.CheckpointResourcesMessage.FromString(world.sent[0][1]).resources) == len(held)


def test_a_frameworks_next_call_waits_for_its_long_one():
    world = World()
    world.accept(launch(*map(task, range(100))))
    assert len(world.launched()) == STEPS_PER_TURN
    world.call("KILL", task_id=ident("99"))
    world.settle()
    assert [name for name, _ in world.sent[-2:]] == ["RunTaskMessage", "KillTaskMessage"]


INTERRUPTIONS = {
    "deactivation": lambda world: world.master.allocator.deactivate_agent(world.agent.account),
    "removal": lambda world: removal.mark_gone(world.master, AGENT["value"]),
    "failover": World.subscribe,
    "teardown": lambda world: teardown.remove_framework(world.master, world.framework),
}


@pytest.mark.parametrize("interruption", INTERRUPTIONS)
@pytest.mark.parametrize("turns", [0, 3, 9])
def test_an_interrupted_accept_loses_no_task_and_no_resource(interruption, turns):
    world, held = World(), [labelled() for _ in range(60)]
    world.accept(*(it for number in range(60) for it in (reserve(held[number]), launch(task(number, held[number])))))
    for _ in range(turns):
        assert world.turn()
    INTERRUPTIONS[interruption](world)
    launched = len(world.launched())
    world.master.allocator.check_invariants()
    while world.turn():
        world.master.allocator.check_invariants()
    assert len(world.launched()) == launched < 60
    if interruption != "teardown":
        dropped = [it.task_id.value for it in world.updates() if it.reason == pb.TaskStatus.REASON_INVALID_OFFERS]
        assert Counter(world.launched() + dropped) == Counter(map(str, range(60)))


def test_what_a_paused_accept_holds_is_offered_to_nobody_and_counts_against_quota():
    world = World()
    world.accept(launch(*map(task, range(100))))
    allocator = world.master.allocator
    while len(world.launched()) < 100:
        assert not world.master.offers
        assert allocator.role_view("web").consumed["cpus"] == 1e8
        assert world.turn()
    world.settle()
    assert len(world.master.offers) == 1


def test_an_offer_can_be_accepted_in_parts():
    world = World()
    [offer_id], offers = world.master.offers, len(world.events)
    for number in range(3):
        world.accept(launch(task(number)), keep_rest=True)
        world.settle()
        world.master.allocator.check_invariants()
        assert list(world.master.offers) == [offer_id]
    assert len(world.launched()) == 3
    assert len(world.events) == offers


def test_a_full_agent_takes_no_more_reservations_until_some_are_given_up(monkeypatch):
    monkeypatch.setattr(agent_changes, "MAX_ENTRIES", 10)
    monkeypatch.setattr(agent_changes, "FEW_ENTRIES", 2)
    world, held = World(), [labelled() for _ in range(7)]
    give_up = operation("UNRESERVE", resources=held[:1])
    too_long = reserve(labelled(long="x" * 600), id="long")
    world.accept(*map(reserve, held), reserve(labelled(), id="full"), give_up, too_long, reserve(labelled(), id="fits"))
    world.settle()
    refused = [it.update_operation_status.status for it in world.events if it.HasField("update_operation_status")]
    assert [it.operation_id.value for it in refused] == ["full", "long"]
    assert "unreserve or destroy some" in refused[0].message


def test_a_role_that_fills_an_agent_locks_no_other_out(monkeypatch):
    monkeypatch.setattr(agent_changes, "MAX_ENTRIES", 10)
    monkeypatch.setattr(agent_changes, "SPARE_ENTRIES", 3)
    monkeypatch.setattr(agent_changes, "FEW_ENTRIES", 2)
    world = World()
    world.accept(*(reserve(labelled()) for _ in range(20)))
    world.settle()
    for role in ("web/child", "db", "db/a", "db/b", "ml", "late"):
        wanted = pb.Offer.Operation(**reserve(cpus(1, dynamic(role))))
        with suppress(ConflictError):
            finish(applying.operate(world.master, AGENT["value"], wanted))
    reserved = Counter(kind.role for kind in world.agent.account.total.kinds() if kind.reserved)
    assert reserved == {"web": 7, "db": 1, "db/a": 1, "ml": 1}
    world.master.allocator.check_invariants()


@pytest.mark.parametrize("catches_up", [True, False])
def test_a_long_accept_waits_a_while_for_an_agent_that_is_behind(catches_up):
    world = World()
    world.master.mailer.backlog = lambda _: accept.MAX_UNSENT_BYTES + 1
    world.accept(launch(*map(task, range(100))))
    world.clock.timeline.advance(5)
    assert len(world.launched()) == STEPS_PER_TURN
    if catches_up:
        world.master.mailer.backlog = lambda _: 0
    world.clock.timeline.advance(1 if catches_up else accept.MAX_WAITS * accept.WAIT_SECONDS)
    assert len(world.launched()) == 100


def test_the_rest_of_an_accept_reports_no_end_for_what_a_new_scheduler_has_begun():
    world = World()
    call = Call.Accept(
        offer_ids=[pb.OfferID.FromString(it) for it in world.master.offers],
        operations=[launch(*map(task, range(100))), *(reserve(labelled(), id=it) for it in ("again", "once", None))],
    )
    old = accept.accept(world.master, world.framework, views.SchedulerCall.Accept.FromString(call.SerializeToString()))
    next(old)
    world.subscribe()
    next(old)
    world.clock.timeline.advance(2)
    world.accept(launch(task(99)), reserve(labelled(), id="again"))
    list(old)
    assert {it.task_id.value for it in world.updates()} == set(map(str, range(STEPS_PER_TURN, 99)))
    refused = [it.update_operation_status.status for it in world.events if it.HasField("update_operation_status")]
    assert [it.operation_id.value for it in refused] == ["once"]


def test_a_framework_must_acknowledge_its_operations_before_it_has_too_many(monkeypatch):
    monkeypatch.setattr(operation_checks, "MAX_UNACKNOWLEDGED_BYTES", 3 * applying.LEAST_OPERATION_BYTES)
    world = World()
    world.accept(*(reserve(labelled(), id=str(it)) for it in range(4)), reserve(labelled()))
    world.settle()
    assert len(world.framework.operations) == 3
    assert len(world.agent.operations) == 4
    for it in list(world.agent.operations.values()):
        applying.remove_operation(world.master, it)
    assert not world.agent.operation_bytes


def test_only_a_framework_with_many_roles_is_refused_when_the_cluster_has_too_many(monkeypatch):
    monkeypatch.setattr(framework_changes, "MAX_SUBSCRIBED_ROLES", 0)
    world = World()
    for size in (STEPS_PER_TURN, STEPS_PER_TURN + 1):
        world.call("UPDATE_FRAMEWORK", framework_info=INFO | {"roles": [f"r{it}" for it in range(size)]})
        world.settle()
        assert len(world.framework.roles) == STEPS_PER_TURN


@pytest.mark.parametrize("kind", pb.Offer.Operation.Type.keys())
def test_an_operation_without_its_details_changes_nothing(kind):
    world = World()
    total = world.agent.account.total
    world.accept({"type": kind})
    world.settle()
    assert world.agent.account.free or world.master.offers
    assert world.agent.account.total is total
