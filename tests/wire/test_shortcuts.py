"""No value can alter a rendering: every shortcut gives what the plain path gives, also for its own constants."""

import json
import pickle
import random
import subprocess
import sys

import pytest
from google.protobuf.descriptor import FieldDescriptor as Field

from offerd.model.legacy_json import task_json
from offerd.wire import codec, framing, shortcuts
from offerd.wire.framing import is_map, is_repeated, is_required
from offerd.wire.json.rendering import renderer
from offerd.wire.proto import mesos_pb2 as pb

TOKENS = [shortcuts._FIRST_TOKEN + number for number in range(12)]
TEXTS = [*map(str, TOKENS), "%b%%%s%d%b", "%b%b%b%b%b", "null,null,", '","a":"bcd', "Infinity,1", "plain text", "1999"]
BLOBS = [shortcuts.a2b_base64(b"%dAA" % token) for token in TOKENS] + [b"%b%b%b%b%", b"\xff" * 9]
DOUBLES = [*map(float, TOKENS), 0.0, -0.0, 0.5, 1e22, float("inf"), float("nan")]
INTEGERS = [*TOKENS, 0, 1, 37, 1999, 2 ** (7 * shortcuts.MAX_INTEGER_BYTES) - 1, 2 ** (7 * shortcuts.MAX_INTEGER_BYTES)]
VALUES = {Field.TYPE_STRING: TEXTS, Field.TYPE_BYTES: BLOBS, Field.TYPE_DOUBLE: DOUBLES, Field.TYPE_BOOL: [False, True]}
KINDS = [pb.Task, pb.TaskStatus, pb.ContainerStatus, pb.CgroupInfo, pb.Offer, pb.ExecutorInfo, pb.FrameworkInfo]
CPUS = pb.Resource(name="cpus", type="SCALAR", scalar={"value": 1})


def fill(message, shape, value_of, depth=0):
    """`shape` chooses the fields, so one seed of it gives messages that mostly have one layout."""
    for field in message.DESCRIPTOR.fields:
        if not is_required(field) and (depth > 3 or shape.random() < 0.6):
            continue
        held = getattr(message, field.name)
        if is_map(field):
            fill(held[value_of(TEXTS)], shape, value_of, depth + 1)
        elif field.message_type is pb.Resource.DESCRIPTOR:
            held.append(CPUS)
        elif field.message_type:
            inner = held.add() if is_repeated(field) else held
            inner.SetInParent()
            fill(inner, shape, value_of, depth + 1)
        else:
            enum = field.enum_type
            value = shape.choice(enum.values).number if enum else value_of(VALUES.get(field.type, INTEGERS))
            held.append(value) if is_repeated(field) else setattr(message, field.name, value)
    return message


def families(kind, seed):
    """One message often enough to be given a template, and then others in which only its holes differ."""
    draw = random.Random(seed)
    for _ in range(40):
        few = draw.randrange(2, 14)  # So that a constant often equals the text in a hole.
        first = fill(kind(), draw, lambda values, few=few: draw.choice(values[:few] + values[-few // 2 :]))
        data = first.SerializeToString()
        yield from [data] * (shortcuts.MISSES_PER_LAYOUT + 1)
        holes = [it for it in shortcuts.MessageLayout(kind.DESCRIPTOR, data).holes if it.kind == shortcuts.TEXT]
        for _, start, stop in draw.sample(holes, min(len(holes), 8)):
            if b"cpus" not in data[start:stop]:
                yield data[:start] + draw.choice(TEXTS).ljust(10)[: stop - start].encode() + data[stop:]


def renderings(messages):
    return [
        (renderer(kind.DESCRIPTOR).render(data), task_json(data) if kind is pb.Task else b"{}")
        for kind, data in ((getattr(pb, name), data) for name, data in messages)
    ]


def test_renderings_are_those_of_a_process_without_shortcuts():
    messages = [(kind.__name__, data) for seed, kind in enumerate(KINDS) for data in families(kind, seed)]
    plain = subprocess.run([sys.executable, __file__], input=pickle.dumps(messages), capture_output=True, check=True)
    for found, expected in zip(renderings(messages), pickle.loads(plain.stdout), strict=True):
        assert found == expected
        assert all(isinstance(json.loads(it), dict) for it in found)


@pytest.mark.parametrize("token", TOKENS)
def test_a_classid_that_equals_a_token_and_a_text_stays_a_number(token):
    def task(text):
        status = {"task_id": {"value": text}, "state": "TASK_RUNNING", "message": text, "timestamp": 1}
        status["container_status"] = {"cgroup_info": {"net_cls": {"classid": token}}}
        ids = {name: {"value": text} for name in ("task_id", "framework_id", "agent_id")}
        return pb.Task(name=text, state="TASK_RUNNING", statuses=[status], **ids).SerializeToString()

    for text in [str(token)] * 2 * shortcuts.MISSES_PER_LAYOUT + ["other text"]:
        for rendered in (task_json(task(text)), codec.JSON.encode(pb.Task.FromString(task(text)))):
            [status] = json.loads(rendered)["statuses"]
            assert status["container_status"]["cgroup_info"]["net_cls"]["classid"] == token


def test_a_message_that_is_written_from_a_template_is_the_one_that_protobuf_writes():
    write = framing.writer(pb.Label, "key", "value")
    for key in ("k", "%b", "%" * ord("%"), "%%" * 100):  # A length of 37 is written as a percent sign.
        for value in ("%s", "b" * ord("%"), "%" * ord("b")):
            assert write(key.encode(), value.encode()) == pb.Label(key=key, value=value).SerializeToString()


if __name__ == "__main__":
    shortcuts.ENABLED = False
    sys.stdout.buffer.write(pickle.dumps(renderings(pickle.loads(sys.stdin.buffer.read()))))
