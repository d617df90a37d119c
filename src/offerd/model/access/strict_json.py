"""Parses the JSON of flags strictly. Mesos skips a misspelt name, and so allows what was meant to be refused."""

import json
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any, TypeVar

from google.protobuf.message import Message

from offerd.model.errors import InvalidError
from offerd.wire.codec import JSON

M = TypeVar("M", bound=Message)


def parse_strictly(kind: type[M], text: str) -> M:
    message = JSON.parse(kind, text.encode())
    for mistake in _unknown_names(json.loads(text), kind.DESCRIPTOR):
        raise InvalidError(mistake)
    return message


def _unknown_names(value: Any, kind: Any) -> Iterator[str]:
    for members in value if isinstance(value, list) else [value]:
        for name, member in members.items() if isinstance(members, dict) else ():
            if (field := kind.fields_by_name.get(name)) is None:
                yield f"there is no '{name}' in {kind.name}" + _hint(name, kind.fields_by_name)
            elif field.message_type:
                yield from _unknown_names(member, field.message_type)
            elif field.enum_type and member not in list(field.enum_type.values_by_name):
                yield f"'{name}' must be one of {', '.join(field.enum_type.values_by_name)}, and not {member!r}"


def _hint(name: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean '{it}'" for it in get_close_matches(name, list(known), n=1))
