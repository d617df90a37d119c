import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from offerd.wire import codec, ids, recordio
from offerd.wire.cache import BoundedCache, expire_caches
from offerd.wire.codec import JSON, PROTOBUF
from offerd.wire.errors import WireError
from offerd.wire.framing import field, writer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.text import mend_text

TASK = pb.TaskInfo(
    name="naïve \U0001f600",
    task_id={"value": "t"},
    agent_id={"value": "a"},
    resources=[{"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 2**63}]}}],
    command={"value": "true", "shell": True, "arguments": ["a", "b"]},
    data=bytes(range(256)),
    limits={"cpus": pb.Value.Scalar(value=math.inf), "mem": pb.Value.Scalar(value=2)},
)


def from_json(kind, document):
    return JSON.parse(kind, json.dumps(document).encode())


@pytest.mark.parametrize("encoding", [JSON, PROTOBUF])
def test_round_trip(encoding):
    assert encoding.parse(pb.TaskInfo, encoding.encode(TASK)) == TASK


def test_json_has_the_form_of_mesos():
    text = JSON.encode(TASK)
    assert text.isascii()
    assert b"\n" not in text
    assert b'"end":9223372036854775808' in text
    assert b'"mem":{"value":2.0}' in text
    assert json.loads(text)["limits"]["cpus"] == {"value": "Infinity"}
    assert json.loads(text)["resources"][0]["type"] == "RANGES"


def test_json_has_defaults_except_deprecated_ones():
    written = json.loads(JSON.encode(pb.FrameworkInfo(user="u", name="n")))
    assert written == {"user": "u", "name": "n", "failover_timeout": 0, "checkpoint": False}


def test_json_is_read_leniently():
    loose = {"user": "u", "name": "n", "checkpoint": "true", "roles": "web", "hostname": None, "novel": [1]}
    info = from_json(pb.FrameworkInfo, loose | {"capabilities": [{"type": "NOVEL"}]})
    assert info == pb.FrameworkInfo(user="u", name="n", checkpoint=True, roles=["web"], capabilities=[{}])
    assert from_json(pb.TimeInfo, {"nanoseconds": "5000000000"}).nanoseconds == 5_000_000_000
    assert from_json(pb.UUID, {"value": "YQ"}).value == b"a"


def test_recursive_type():
    nested = pb.ContainerID(value="child", parent={"value": "parent"})
    assert JSON.parse(pb.ContainerID, JSON.encode(nested)) == nested


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "truncated"),
        (b"[]", "object"),
        (b'{"accept": {"offer_ids": [{}]}}', r"accept.offer_ids\[0\].value"),
        (b'{"kill": {"task_id": {"value": 5}}}', "kill.task_id.value"),
        (b'{"kill": {"task_id": {"value": "\xff"}}}', "utf-8"),
        (b'{"request": {"requests": [{"count": -1}]}}', "range"),
        (b'{"x":' + b"[" * 1_000_000 + b"]" * 1_000_000 + b"}", "nested"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_json_names_its_cause(body, cause):
    with pytest.raises(WireError, match=f"(?i){cause}"):
        JSON.check(Call, body)


def test_checking_drops_unknown_fields_and_merges_repeats():
    framework_id = field(1, ids.encode("old")) + field(1, ids.encode("new") + field(99, b"junk"))
    assert codec.check(Call, framework_id) == field(1, ids.encode("new"))


def test_text_that_is_not_utf8_becomes_text():
    assert codec.parse(pb.TaskID, field(1, b"a\xff")).value == "a\ufffd"
    assert JSON.encoder(pb.TaskID)(field(1, b"a\xff")) == b'{"value":"a\\ufffd"}'


@settings(derandomize=True, max_examples=300)
@given(st.binary(max_size=60), st.sampled_from([JSON, PROTOBUF]))
def test_any_bytes_give_a_message_or_a_wire_error(body, encoding):
    try:
        call = encoding.parse(Call, body)
    except WireError:
        return
    assert call.IsInitialized()


@settings(derandomize=True)
@given(st.text(max_size=300))
def test_id_is_the_bytes_of_its_message(text):
    assert ids.encode(text) == pb.TaskID(value=text).SerializeToString()
    assert ids.text(ids.encode(text)) == text


@settings(derandomize=True)
@given(st.lists(st.binary(max_size=40)), st.integers(1, 50))
def test_records_survive_any_split(records, size):
    stream, decoder = b"".join(map(recordio.encode, records)), recordio.Decoder()
    assert [it for start in range(0, len(stream), size) for it in decoder.feed(stream[start : start + size])] == records


@pytest.mark.parametrize("stream", [b"x\n", b"-1\n", b"\n", b"1" * 30, b"11\n"])
def test_bad_records(stream):
    with pytest.raises(WireError):
        recordio.Decoder(max_record_bytes=10).feed(stream)


def test_a_cache_stays_within_its_budget():
    cache = BoundedCache(bytes.upper, budget=10_000)
    assert all(cache[b"key%d" % number] == b"KEY%d" % number for number in range(1000))
    assert cache[b"x" * 20_000] == b"X" * 20_000
    assert sum(map(len, cache)) < 10_000


@given(st.binary(max_size=6) | st.text(max_size=3).map(str.encode))
def test_text_is_mended_at_any_depth(text):
    labels = field(1, field(1, text)) + field(1, field(1, b"sound"))
    resource = pb.Resource.FromString(field(13, field(2, labels)))
    keys = [label.key for label in mend_text(resource).reservations[0].labels.labels]
    assert keys == [text.decode(errors="replace"), "sound"]


@pytest.mark.parametrize("size", [0, 1, ord("%"), 127, 128, 20_000])
def test_a_writer_writes_what_a_message_does(size):
    text = b"%" * size
    written = writer(views.Task, "name", "labels", "user")(text, b"", b"%b")
    assert written == views.Task(name=text or None, user=b"%b").SerializeToString()


def test_an_expired_cache_starts_afresh_at_its_next_miss():
    cache = BoundedCache(bytes.upper)
    assert cache[b"a"] == b"A"
    expire_caches()
    assert cache[b"b"] == b"B"
    assert cache == {b"b": b"B"}


@pytest.mark.parametrize(
    ("written", "value"),
    [("1.7987616e+18", 1798761600 * 10**9), ('"1.7987616e+18"', 1798761600 * 10**9), ("-2.9", -2), ("1e3", 1000)],
)
def test_an_integer_may_be_written_as_a_float(written, value):
    assert JSON.parse(pb.TimeInfo, b'{"nanoseconds": %b}' % written.encode()).nanoseconds == value


@pytest.mark.parametrize("written", [b"1e19", b"1e999", b'"NaN"', b'"soon"', b"true"])
def test_what_no_integer_can_hold_is_refused(written):
    with pytest.raises(WireError):
        JSON.parse(pb.TimeInfo, b'{"nanoseconds": %b}' % written)


def test_a_map_may_lie_in_the_value_of_another():
    minimum = '{"min_allocatable_resources": {"quantities": [{"quantities": {"cpus": {"value": "3"}}}]}}'
    info = JSON.parse(pb.FrameworkInfo, f'{{"user": "u", "name": "n", "offer_filters": {{"web": {minimum}}}}}'.encode())
    assert info.offer_filters["web"].min_allocatable_resources.quantities[0].quantities["cpus"].value == 3
