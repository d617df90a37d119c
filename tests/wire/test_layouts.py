"""What is cached for a message layout changes no JSON, no verdict and no value."""

import random

import msgspec
import pytest

from offerd.model import legacy_json
from offerd.wire import codec, shortcuts
from offerd.wire.errors import WireError
from offerd.wire.json.rendering import renderer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.shortcuts import FieldExtractor

ODD_LETTERS = ['"', "\\", "\n", "%", "\x7f", "é"]
NAMES = ("name", "task_id", "executor_id", "state", "status_update_state", "resources", "statuses", "labels", "limits")
NUMBERS = [0.0, 1.0, -2.5, 1e22, 1e-7, 1999000001.0, 1798866517.2314737, float("inf"), float("nan")]


def task(draw):
    """Few shapes, so that templates are used, and values of every kind."""

    def text(size=10):
        if draw.random() < 0.02:
            return "1999000001"[:size]
        letters = draw.choices("abc-.019 ", k=size)
        if draw.random() < 0.03:
            odd = draw.choice(ODD_LETTERS)
            letters[: len(odd.encode())] = odd
        return "".join(letters)

    port = draw.randrange(16000, 17000)  # Varints of two and of three bytes.
    status = {
        "task_id": {"value": text()},
        "state": draw.choice(["TASK_RUNNING", "TASK_RUNNING", "TASK_FAILED"]),
        "timestamp": draw.choice(NUMBERS),
        "uuid": draw.randbytes(16),
        "healthy": draw.random() < 0.9,
        "container_status": {"container_id": {"value": text()}, "executor_pid": draw.randrange(200, 9000)},
    }
    return pb.Task(
        name=text(draw.choice([0, 10, 10, 10])),
        task_id={"value": text()},
        framework_id={"value": text()},
        agent_id={"value": text()},
        state="TASK_RUNNING",
        resources=[
            {"name": draw.choice(["cpus", "disk"]), "type": "SCALAR", "scalar": {"value": draw.randrange(9) / 4}},
            {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": port, "end": port}]}},
        ],
        statuses=[status],
        labels={"labels": [{"key": text(3), "value": text()}]},
        limits={"1999000001": pb.Value.Scalar(value=2)} if draw.random() < 0.1 else None,
    ).SerializeToString()


def plain(data):
    return msgspec.json.encode(renderer(pb.Task.DESCRIPTOR).members(data))


@pytest.mark.parametrize(
    ("render", "more"),
    [(plain, ()), (legacy_json._render, (legacy_json._SHARED_FIELDS, legacy_json._shared_members.__getitem__))],
    ids=["v1", "legacy"],
)
def test_templates_change_nothing_and_spare_most_renderings(render, more):
    draw, rendered = random.Random(1), []
    cached = shortcuts.JsonTemplates(pb.Task.DESCRIPTOR, lambda data: rendered.append(data) or render(data), *more)
    tasks = [task(draw) for _ in range(4000)]
    assert [cached.render(data) for data in tasks] == [render(data) for data in tasks]
    assert len(rendered) < 0.7 * len(tasks)


def test_text_that_is_not_utf8_and_unknown_fields():
    cached = shortcuts.JsonTemplates(pb.Label.DESCRIPTOR, render := renderer(pb.Label.DESCRIPTOR).render)
    for unknown in (b"", b"\x78\x01", b"\x7b\x08\x01\x7c", b"\x7d1234"):
        for key in [b"abc"] * 100 + [b"a\xffc"]:
            data = b"\x0a\x03" + key + unknown
            assert cached.render(data) == render(data) == msgspec.json.encode({"key": key.decode(errors="replace")})


def tasks_and_damaged_ones():
    draw = random.Random(2)
    for _ in range(8000):
        data = bytearray(task(draw))
        if draw.random() < 0.4:
            data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        yield bytes(data)


def parsed(data):
    """By protobuf alone. None if it is not a whole task."""
    try:
        message = pb.Task.FromString(data)
    except codec.DecodeError:
        return None
    message.DiscardUnknownFields()
    return message if message.IsInitialized() else None


def test_checking_gives_what_protobuf_gives():
    tasks = list(tasks_and_damaged_ones())
    for data in tasks:
        if (message := parsed(data)) is None:
            with pytest.raises(WireError):
                codec.check(pb.Task, data)
        else:
            checked = pb.Task.FromString(codec.check(pb.Task, data))
            assert checked.SerializeToString() == message.SerializeToString()
    assert sum(bool(codec._valid_layouts[pb.Task].find(data)) for data in tasks) > 0.3 * len(tasks)


def test_layouts_that_never_recur_are_seldom_learnt():
    layouts = shortcuts.LayoutCache()
    assert sum(layouts.wants(b"one length") for _ in range(10_000)) < 30


def test_extracted_fields_are_those_of_the_view():
    checks = []
    names = [name for name in NAMES if name != "statuses"]
    check = lambda *it: checks.append(1) or codec.check(*it)  # noqa: E731
    extractor = FieldExtractor(pb.Task, views.Task, check, *names, "statuses.timestamp")
    tasks = list(tasks_and_damaged_ones())
    for data in tasks:
        if parsed(data) is None:
            with pytest.raises(WireError):
                extractor.extract(data)
            continue
        checked, values = extractor.extract(data)
        assert pb.Task.FromString(checked).SerializeToString() == parsed(data).SerializeToString()
        expected = [getattr(views.Task.FromString(checked), name) for name in names]
        assert list(values[:-1]) == [it if isinstance(it, bytes | int) else tuple(it) for it in expected]
        times = tuple(it.timestamp for it in parsed(data).statuses if it.HasField("timestamp"))
        assert repr(values[-1]) == repr(times)  # A damaged one may be NaN.
    assert len(checks) < 0.7 * len(tasks)
