"""The forms that users type: `--resources`, `--attributes`, `--weights`, and lists of quantities."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TypeVar

from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Resources, to_thousandths
from offerd.model.resources.decoding import Entry, entry_of, from_entries
from offerd.model.resources.kinds import USUAL_SCALARS, Kind, Reservation
from offerd.model.resources.ranges import Ranges
from offerd.model.roles import DEFAULT_ROLE, validate_role
from offerd.wire.errors import WireError
from offerd.wire.proto import mesos_pb2 as pb

T = TypeVar("T")

MAX_RANGE_END = 2**64 - 1
MAX_PARSED_LETTERS = 1000  # The master parses each of a call's values in one step.
KNOWN_TYPES = {**dict.fromkeys(USUAL_SCALARS, pb.Value.SCALAR), "ports": pb.Value.RANGES}

_NAME_AND_ROLE = re.compile(r"([^()]+?)\s*(?:\(\s*([^()]*?)\s*\))?")
_SPAN = re.compile(r"([0-9]{1,20})-([0-9]{1,20})")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
# A line end separates items too, except inside brackets.
_ITEM = re.compile(r"(?:\[[^\[\];]*\]|\{[^{};]*\}|[^;\r\n])+")


def parse_resources(text: str, default_role: str = DEFAULT_ROLE) -> Resources:
    return from_entries(parse_resource_entries(text, default_role))


def parse_resource_entries(text: str, default_role: str = DEFAULT_ROLE) -> list[Entry]:
    """Parse `cpus:4;mem(web):512;ports:[1-9];bugs:{a,b}`, or a JSON list of resources.

    Zeroes are kept, since `gpus:0` says that none are to be detected.
    """
    is_json = text.lstrip().startswith(("[", "{"))
    messages = _json_resources(text, default_role) if is_json else _text_resources(text, default_role)
    entries = [entry_of(message) for message in messages]
    types = dict(KNOWN_TYPES)
    for entry in entries:
        _check_declarable(entry.kind, types.setdefault(entry.kind.name, entry.kind.type))
    return entries


def parse_attributes(text: str) -> list[pb.Attribute]:
    """Parse `rack:r1;level:3;keys:[1-9]`. A name may repeat."""
    attributes = []
    for name, written in _pairs(text, "rack:r1"):
        value = parse_value(written)
        if value.type == pb.Value.SET:
            raise InvalidError(f"Attribute {name!r} is a set, which Mesos does not allow; repeat the name instead")
        fields = {field.name: content for field, content in value.ListFields()}
        attributes.append(pb.Attribute(name=name, **fields))
    return attributes


def parse_quantities(text: str) -> dict[str, int]:
    """Parse `cpus:0.5;mem:32` into thousandths."""
    quantities: dict[str, int] = {}
    for name, written in _pairs(text, "cpus:1"):
        quantities[name] = quantities.get(name, 0) + _quantity(name, written)
    return quantities


def parse_quantity_changes(text: str) -> dict[str, int | None]:
    """Parse as `parse_quantities` does, with None for `mem:none`."""
    changes: dict[str, int | None] = {}
    for name, written in _pairs(text, "cpus:1"):
        if name in changes:
            raise InvalidError(f"{name!r} is named twice")
        changes[name] = None if written.lower() == "none" else _quantity(name, written)
    return changes


def parse_weights(text: str) -> dict[str, float]:
    """Parse `web=3,batch=1`."""
    weights = {}
    for item in filter(None, map(str.strip, re.split(r"[,\r\n]", text))):
        role, _, written = map(str.strip, item.rpartition("="))
        if not role or not _NUMBER.fullmatch(written):
            raise InvalidError(f"{item!r} is not a role and its weight; write it as web=2.5")
        weights[validate_role(role)] = validate_weight(role, float(written))
    return weights


def validate_weight(role: str, weight: float) -> float:
    if not 0 < weight < math.inf:
        raise InvalidError(f"Invalid weight {weight:g} for role '{role}': weights must be positive")
    return weight


def parse_value(text: str) -> pb.Value:
    """Parse a number, `[1-5,9-9]`, `{a,b}`, or else text. As in Mesos, white space is dropped."""
    text = "".join(text.split())
    if text.startswith("[") and text.endswith("]"):
        spans = Ranges.of(map(_parse_span, filter(None, text[1:-1].split(",")))).spans()
        ranges = pb.Value.Ranges(range=[pb.Value.Range(begin=first, end=last) for first, last in spans])
        return pb.Value(type=pb.Value.RANGES, ranges=ranges)
    if text.startswith("{") and text.endswith("}"):
        return pb.Value(type=pb.Value.SET, set=pb.Value.Set(item=filter(None, text[1:-1].split(","))))
    if set(text) & set("[]{}"):
        raise InvalidError(f"Mismatched brackets in {text!r}")
    if _NUMBER.fullmatch(text):
        if not 0 <= float(text) < math.inf:
            raise InvalidError(f"Invalid scalar value {text!r}: it must be finite, and not negative")
        return pb.Value(type=pb.Value.SCALAR, scalar=pb.Value.Scalar(value=float(text)))
    return pb.Value(type=pb.Value.TEXT, text=pb.Value.Text(value=text))


def _quantity(name: str, written: str) -> int:
    if (value := parse_value(written)).type != pb.Value.SCALAR:
        raise InvalidError(f"The quantity of {name!r} must be a number, not {written!r}")
    return to_thousandths(value.scalar.value)


def _parse_span(text: str) -> tuple[int, int]:
    match = _SPAN.fullmatch(text)
    if not match or not int(match[1]) <= int(match[2]) <= MAX_RANGE_END:
        raise InvalidError(f"{text!r} is not a range; write it from low to high, as 8000-8009, or 80-80 for one")
    return int(match[1]), int(match[2])


def _pairs(text: str, example: str) -> Iterator[tuple[str, str]]:
    for item in filter(None, map(str.strip, _ITEM.findall(text))):
        name, _, value = map(str.strip, item.partition(":"))
        if not name or not value:
            raise InvalidError(f"{item!r} is not a name and a value; write it as {example}, with ';' between items")
        yield name, value


def _text_resources(text: str, default_role: str) -> Iterator[pb.Resource]:
    for label, written in _pairs(text, "cpus:4"):
        if not (match := _NAME_AND_ROLE.fullmatch(label)):
            raise InvalidError(f"Mismatched parentheses in {label!r}; write a reservation as cpus(web):2")
        if (value := parse_value(written)).type == pb.Value.TEXT:
            raise InvalidError(
                f"The amount {written!r} of {label!r} is not a plain number, [ranges] or a {{set}}; "
                "mem and disk are in megabytes, and ';' goes between items"
            )
        fields = {field.name: content for field, content in value.ListFields()}
        yield pb.Resource(name=match[1], role=default_role if match[2] is None else match[2], **fields)


def _json_resources(text: str, default_role: str) -> Iterator[pb.Resource]:
    from offerd.wire.codec import parse_json_list  # Slow to import, and a client seldom needs it.

    try:
        listed = parse_json_list(pb.Resource, text.encode())
    except WireError as error:
        raise InvalidError(str(error)) from None
    for resource in listed:
        if not resource.HasField("role") and not resource.reservations:
            resource.role = default_role
        yield resource


def _check_declarable(kind: Kind, expected_type: pb.Value.Type.ValueType) -> None:
    if kind.name != kind.name.lower() and kind.name.lower() in KNOWN_TYPES:
        raise InvalidError(f"Resource names are case-sensitive: write {kind.name.lower()!r}, not {kind.name!r}")
    if kind.type != expected_type:
        raise InvalidError(f"Resource {kind.name!r} must be of type {pb.Value.Type.Name(expected_type)} throughout")
    is_dynamic = any(it.type == Reservation.DYNAMIC for it in kind.message().reservations)
    if kind.volume_id is not None or is_dynamic or kind.revocable:
        raise InvalidError(f"{kind} cannot be declared: volumes and dynamic reservations are made through the API")


def text_of(value: pb.Attribute | pb.Value) -> str:
    """Print an attribute's value as Mesos does. Constraints are matched against this text."""
    match value.type:
        case pb.Value.SCALAR:
            return f"{round(value.scalar.value, 3):.15g}"
        case pb.Value.RANGES:
            return "[" + ", ".join(f"{span.begin}-{span.end}" for span in value.ranges.range) + "]"
        case pb.Value.SET:
            return "{" + ", ".join(value.set.item) + "}"
    return value.text.value


def spellings(written: str) -> frozenset[str]:
    """Return the texts that match a typed value: itself, and what an agent prints if `--attributes` has that value.

    Such an agent has `1.1` for `1.10`, and `[1-2, 5-6]` for `[5-6,1-2]`.
    """
    if len(written) <= MAX_PARSED_LETTERS:
        with suppress(InvalidError):
            return frozenset({written, text_of(parse_value(written))})
    return frozenset({written})


def changed(present: Mapping[str, T], changes: Mapping[str, T | None]) -> dict[str, T]:
    """Apply the changes to a quota. None removes a name, and the names that are not given keep their amounts."""
    return {name: amount for name, amount in {**present, **changes}.items() if amount is not None}


def find_misspelling(names: Iterable[str], of_agents: Iterable[str]) -> str | None:
    """Return a sentence about the first name that no agent has. A limit on `cpu` would limit nothing."""
    known = sorted({*of_agents, *USUAL_SCALARS})
    for name in sorted(set(names).difference(known)):
        from difflib import get_close_matches

        nearest = get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The names are {', '.join(known)}."
        return f"No agent has {name!r}. {hint}"
    return None
