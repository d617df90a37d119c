"""Parses the JSON of flags strictly. Mesos skips a misspelt name, and so allows what was meant to be refused."""

import json
from difflib import get_close_matches
from typing import Any, TypeVar

from google.protobuf.message import Message

from offerd.model.errors import InvalidError
from offerd.wire.codec import JSON

M = TypeVar("M", bound=Message)

_RETIRED = {
    "remove_quotas": "update_quotas",
    "set_quotas": "update_quotas",
    "shutdown_frameworks": "teardown_frameworks",
}


def parse_strictly(kind: type[M], text: str) -> M:
    message = JSON.parse(kind, text.encode())
    _refuse_unknown_names(json.loads(text), kind.DESCRIPTOR)
    return message


def _refuse_unknown_names(value: Any, kind: Any) -> None:
    for members in value if isinstance(value, list) else [value]:
        for name, member in members.items() if isinstance(members, dict) else ():
            if (field := kind.fields_by_name.get(name)) is None:
                if name in _RETIRED:
                    raise InvalidError(f"Mesos has ignored '{name}' since 1.3; move its rules to '{_RETIRED[name]}'")
                nearest = get_close_matches(name, list(kind.fields_by_name), n=1)
                hint = f"; did you mean '{nearest[0]}'" if nearest else ""
                raise InvalidError(f"there is no '{name}' in {kind.name}{hint}")
            if field.message_type:
                _refuse_unknown_names(member, field.message_type)
            elif field.enum_type and member not in (allowed := list(field.enum_type.values_by_name)):
                raise InvalidError(f"'{name}' must be one of {', '.join(allowed)}, and not {member!r}")
