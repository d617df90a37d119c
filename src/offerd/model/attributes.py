"""The text of an agent's attribute, which constraints are matched against. It is spelled as Mesos prints it."""

from contextlib import suppress

from offerd.model.errors import InvalidError
from offerd.model.text_forms import parse_value
from offerd.wire.proto import mesos_pb2 as pb

MAX_PARSED_LETTERS = 1000  # The master parses each of a call's values in one step.


def text_of(value: pb.Attribute | pb.Value) -> str:
    match value.type:
        case pb.Value.SCALAR:
            return f"{round(value.scalar.value, 3):.15g}"
        case pb.Value.RANGES:
            return "[" + ", ".join(f"{span.begin}-{span.end}" for span in value.ranges.range) + "]"
        case pb.Value.SET:
            return "{" + ", ".join(value.set.item) + "}"
    return value.text.value


def spellings(written: str) -> frozenset[str]:
    """The texts that a value stands for: itself, and that of an agent that was given it in `--attributes`.

    Such an agent has `1.1` for `1.10`, and `[1-2, 5-6]` for `[5-6,1-2]`.
    """
    if len(written) <= MAX_PARSED_LETTERS:
        with suppress(InvalidError):
            return frozenset({written, text_of(parse_value(written))})
    return frozenset({written})
