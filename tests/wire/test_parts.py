"""Reading and writing in steps give what doing it at once gives."""

import json
import random

import pytest

from differential import samples
from differential.mutation import mutate
from offerd.wire import codec
from offerd.wire.codec import JSON, PROTOBUF
from offerd.wire.errors import WireError
from offerd.wire.json import parsing, rendering
from offerd.wire.proto import master_pb2, scheduler_pb2
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import finish

SECRET = {"type": "VALUE", "value": {"data": "YQ"}}
CSI = {
    "volume_id": "v",
    "volume_capability": {"access_mode": {"mode": "UNKNOWN"}},
    "volume_context": {"a": "b" * 99},
    "node_stage_secrets": {"k": SECRET},
}
SAMPLES = [
    (master_pb2.Call, samples.operator_call),
    (scheduler_pb2.Call, samples.scheduler_call),
    (pb.Offer.Operation, lambda seeded: samples.offer_operation(seeded, "n")),
    (pb.Volume.Source.CSIVolume, lambda _: {"plugin_name": "é", "static_provisioning": CSI}),
]


def outcome(parse, *arguments):
    try:
        return parse(*arguments)
    except WireError:
        return None


@pytest.mark.parametrize("size", [1, 60])
@pytest.mark.parametrize(("kind", "sample"), SAMPLES)
def test_in_parts_as_at_once(monkeypatch, kind, sample, size):
    for module, name in ((codec, "STEP_BYTES"), (parsing, "PART_BYTES"), (rendering, "PIECE_BYTES")):
        monkeypatch.setattr(module, name, size)
    parsed = 0
    for seed in range(150):
        document = sample(seeded := random.Random(seed))
        body = json.dumps(mutate(seeded, kind.DESCRIPTOR, document), indent=seed % 3 or None).encode()
        whole, in_parts = outcome(JSON.check, kind, body), outcome(finish, JSON.check_in_steps(kind, body))
        assert (whole is None) == (in_parts is None), body
        if whole is not None:
            parsed += 1
            render = rendering.renderer(kind.DESCRIPTOR)
            assert json.loads(b"".join(render.pieces(in_parts))) == json.loads(render.render(whole)), body
    assert parsed > 30


@pytest.mark.parametrize("encoding", [JSON, PROTOBUF])
def test_a_call_near_the_limit_is_checked_in_many_steps(encoding):
    tasks = [{"task_id": {"value": f"{it:030}"}} for it in range(20_000)]
    call = scheduler_pb2.Call(type="RECONCILE", reconcile={"tasks": tasks})
    assert sum(1 for _ in encoding.check_in_steps(scheduler_pb2.Call, encoding.encode(call))) > 50


def test_json_that_is_large_at_every_level_may_not_be_nested_without_end():
    body = b'{"value":"v","parent":' * 200 + b'{"value":"%b"}' % (b"v" * codec.STEP_BYTES) + b"}" * 200
    with pytest.raises(WireError, match="nested too deeply"):
        finish(JSON.check_in_steps(pb.ContainerID, body))
