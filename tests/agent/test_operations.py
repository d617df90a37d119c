import json

import pytest

from harness import messages as m
from offerd.model.errors import ConflictError
from offerd.wire.codec import JSON
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

from .world import RESOURCES, World, executor_info

DB = m.dynamic("db")
VOLUME = m.volume("v1", 64, DB)


def apply(world, operation):
    uuid = {"value": world.random.randbytes(16)}
    info = JSON.parse(pb.Offer.Operation, json.dumps(operation).encode())
    world.tell(
        internal.ApplyOperationMessage(
            framework_id={"value": "F"}, operation_info=info, operation_uuid=uuid, resource_version_uuid={"uuid": uuid}
        )
    )


def feedback(world):
    return world.take(internal.UpdateOperationStatusMessage)


def with_volume(world):
    apply(world, m.reserve(m.disk(100, DB)))
    apply(world, m.create(VOLUME))


def test_feedback_follows_the_write_and_repeats_across_a_restart_until_acknowledged(world):
    world.commits_at_once = False
    apply(world, m.reserve(m.cpus(1, DB), id="op"))
    assert feedback(world) == []
    world.commits_at_once = True
    world.advance(10)
    first, second = feedback(world)
    assert (first, first.status.state, first.status.operation_id.value) == (second, pb.OPERATION_FINISHED, "op")
    world.start()
    assert [it.reservations[0].role for it in world.accept_registration().checkpointed_resources] == ["db"]
    assert len(world.take(internal.UpdateSlaveMessage)[0].operations.operations) == 1
    assert feedback(world) == [first]
    uuids = {"status_uuid": first.status.uuid, "operation_uuid": first.operation_uuid}
    world.tell(internal.AcknowledgeOperationStatusMessage(**uuids))
    world.advance(1000)
    assert (feedback(world), world.stored()) == ([], set())


def test_resized_volume_keeps_its_directory_and_a_destroyed_one_loses_it(world):
    with_volume(world)
    apply(world, m.operation("GROW_VOLUME", volume=VOLUME, addition=m.disk(36, DB)))
    apply(world, m.operation("SHRINK_VOLUME", volume=m.volume("v1", 100, DB), subtract={"value": 90}))
    assert world.machine.volumes == {"v1"}
    apply(world, m.destroy(m.volume("v1", 10, DB)))
    apply(world, m.unreserve(m.disk(100, DB)))
    assert (world.machine.volumes, world.agent.total) == (set(), world.agent.declared)
    assert {message.status.state for message in feedback(world)} == {pb.OPERATION_FINISHED}


def test_failed_operation_corrects_the_master(world):
    apply(world, m.reserve(m.disk(100, DB)))
    world.machine.failure = "disk full"
    apply(world, m.create(VOLUME))
    status = feedback(world)[-1].status
    assert (status.state, status.message) == (pb.OPERATION_FAILED, "disk full")
    world.advance(1)
    assert [it.HasField("disk") for it in world.accept_registration().checkpointed_resources] == [False]


def test_reconciliation(world):
    apply(world, m.reserve(m.cpus(1, DB), id="op"))
    [known] = feedback(world)
    asked = [{"operation_uuid": known.operation_uuid}, {"operation_uuid": {"value": bytes(16)}}]
    world.tell(internal.ReconcileOperationsMessage(operations=asked))
    assert [(it.status.state, it.operation_uuid.value) for it in feedback(world)] == [(pb.OPERATION_DROPPED, bytes(16))]
    by_name = [{"operation_id": {"value": "op"}}]
    world.tell(internal.ReconcileOperationsMessage(framework_id={"value": "F"}, operations=by_name))
    assert [(it.status.state, it.status.HasField("uuid")) for it in feedback(world)] == [(pb.OPERATION_FINISHED, False)]


def resource(fields):
    return JSON.parse(pb.Resource, json.dumps(fields).encode())


def test_checkpoint_message_replaces_all_reservations_and_volumes(world):
    with_volume(world)
    world.tell(internal.CheckpointResourcesMessage(resources=[resource(m.volume("v2", 5, DB))]))
    assert world.machine.volumes == {"v2"}
    assert "disk(db)[v2]:5; cpus:4; mem:4096; disk:4091" in repr(world.agent.total)


def test_volume_is_in_the_sandbox_while_its_task_lives(world):
    with_volume(world)
    world.run(executor=executor_info(), resources=[resource(VOLUME)])
    assert world.machine.sandboxes[world.key("e")] == {"data": "v1"}
    world.call("SUBSCRIBE")
    world.report("TASK_FINISHED")
    assert world.machine.sandboxes[world.key("e")] == {}


def test_task_on_a_volume_that_does_not_exist_is_dropped(world):
    world.run(resources=[resource(VOLUME)])
    assert [status.reason for status in world.statuses()] == [pb.TaskStatus.REASON_RESOURCES_UNKNOWN]


def test_new_identity_keeps_volumes_and_must_have_room_for_them(world):
    with_volume(world)
    world.start(cleanup=True)
    with pytest.raises(ConflictError, match="too little for the reservations and volumes"):
        world.start(RESOURCES.replace("disk:4096", "disk:10"))
    world.start()
    assert "v1" in [it.disk.persistence.id for it in world.accept_registration().checkpointed_resources]


@pytest.mark.parametrize(
    ("first", "second", "state"),
    [
        (("MOUNT", "/disk"), ("MOUNT", "/disk/"), pb.OPERATION_FAILED),
        (("MOUNT", "/disk"), ("PATH", "/disk/inner"), pb.OPERATION_FAILED),
        (("PATH", "/disk/inner"), ("MOUNT", "/disk"), pb.OPERATION_FAILED),
        (("MOUNT", "/disk"), ("MOUNT", "/disk2"), pb.OPERATION_FINISHED),
    ],
)
def test_no_volume_is_made_where_destroying_another_would_delete_it(first, second, state):
    def on(kind, root, resource):
        source = {"type": kind, kind.lower(): {"root": root}}
        return resource | {"disk": resource.get("disk", {}) | {"source": source}}

    world, role = World(), m.static("db")
    world.start(json.dumps([on(*place, m.disk(64, role)) for place in (first, second)]))
    world.accept_registration()
    for name, place in (("first", first), ("second", second)):
        apply(world, m.create(on(*place, m.volume(name, 64, role))))
    assert [it.status.state for it in feedback(world)] == [pb.OPERATION_FINISHED, state]
