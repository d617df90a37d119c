"""Turns the JSON of a valid message into one that is nearly right, by way of its schema."""

import copy

from google.protobuf.descriptor import FieldDescriptor as Field

from harness.messages import encode
from offerd.wire.framing import is_repeated, is_required

TEXTS = ["", "a", "*", "web", "web/shop", "db", "cpus", "disk", "a/b", "..", "-a", "a b", "é", "/a", "x" * 300]
NUMBERS = [0, 1, -1, 2, 0.5, 64, 0.0001, 100000, "3"]
WHOLE_NUMBERS = [0, 1, 2, 80, 31000, 31001, 10**9, "3"]
MISFITS = [None, [], {}, "text", 7, True]
OUR_FIRST_FIELD = 1000


def mutate(random, descriptor, message):
    """Up to two changes: a field is dropped, added, repeated, or given another value, seldom of the wrong type."""
    message = copy.deepcopy(message)
    for _ in range(random.choice([0, 1, 1, 1, 2])):
        kind, part = random.choice(list(_parts(descriptor, message)))
        fields = _shared_fields(kind)
        present = [it for it in fields if it.name in part]
        if not fields:
            continue
        field, draw = random.choice(present if present and random.random() < 0.5 else fields), random.random()
        if draw < 0.2 and field.name in part:
            del part[field.name]
        elif draw < 0.5 and isinstance(part.get(field.name), list):
            part[field.name] += copy.deepcopy(part[field.name][:1])
        else:
            part[field.name] = copy.copy(random.choice(MISFITS)) if draw > 0.95 else _value(random, field)
    for kind, part in list(_parts(descriptor, message)):
        for choice in kind.oneofs:  # Which of two alternatives wins is up to a JSON parser.
            for name in [it.name for it in choice.fields if it.name in part][:-1]:
                del part[name]
    return message


def _shared_fields(descriptor):
    """Only offerd has its own fields, and only Mesos has resource providers."""
    return [it for it in descriptor.fields if it.number < OUR_FIRST_FIELD and not it.name.endswith("provider_id")]


def _is_map(field):
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _parts(descriptor, message):
    yield descriptor, message
    for field in descriptor.fields:
        value = message.get(field.name)
        if field.message_type and isinstance(value, dict | list):
            kind, items = field.message_type, value if isinstance(value, list) else [value]
            if _is_map(field) and isinstance(value, dict):
                kind, items = kind.fields_by_name["value"].message_type, value.values()
            for item in items:
                if kind and isinstance(item, dict):
                    yield from _parts(kind, item)


def _value(random, field):
    if _is_map(field):
        return {random.choice(["cpus", "mem", "web"]): _item(random, field.message_type.fields_by_name["value"])}
    return (
        [_item(random, field) for _ in range(random.choice([0, 1, 1, 2]))]
        if is_repeated(field)
        else _item(random, field)
    )


def _item(random, field):
    if field.message_type:
        fields = _shared_fields(field.message_type)
        return {it.name: _value(random, it) for it in fields if is_required(it) or random.random() < 0.25}
    if field.enum_type:
        return random.choice([it.name for it in field.enum_type.values if it.number < OUR_FIRST_FIELD] + ["NOVEL"])
    choices = {
        Field.TYPE_STRING: TEXTS,
        Field.TYPE_BYTES: [encode(b""), encode(b"\0x"), encode(b"D" * 16)],
        Field.TYPE_BOOL: [True, False, "true"],
        Field.TYPE_DOUBLE: NUMBERS,
        Field.TYPE_INT64: [*WHOLE_NUMBERS, -1],
    }
    return random.choice(choices.get(field.type, WHOLE_NUMBERS))
