"""What a reader asks of a listing: filters, a name to match, and the page to return."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from offerd.model.errors import InvalidError
from offerd.model.identifiers import is_start_of
from offerd.model.listings.records import AGENT_STATES, FRAMEWORK_STATES
from offerd.model.roles import is_within
from offerd.model.tasks import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire import ids

T = TypeVar("T")

DEFAULT_LIMIT = 100

# The words that a query's `state` may hold, each with the states that it stands for.
TASK_STATE_WORDS = {
    "active": TASK_STATE_NAMES.keys() - TERMINAL_TASK_STATES,
    "ended": TERMINAL_TASK_STATES,
    **{name.removeprefix("TASK_").lower(): {state} for state, name in TASK_STATE_NAMES.items()},
}
AGENT_STATE_WORDS = {state: [state] for state in AGENT_STATES}
FRAMEWORK_STATE_WORDS = {
    "live": [state for state in FRAMEWORK_STATES if state != "completed"],
    **{state: [state] for state in FRAMEWORK_STATES},
}


@dataclass(frozen=True)
class Query:
    """A field that is empty filters nothing out."""

    offset: int = 0
    limit: int = DEFAULT_LIMIT
    id: bytes = b""
    framework: bytes = b""
    agent: bytes = b""
    role: str = ""
    state: str = ""
    sort: str = ""
    search: str = ""  # In lower case.
    match: str = ""

    @classmethod
    def of(cls, fields: Mapping[str, str]) -> Self:
        def number(name: str, default: int) -> int:
            if not re.fullmatch(r"[0-9]{1,18}", text := fields.get(name) or str(default)):
                raise InvalidError(f"'{name}' must be a whole number from 0 up, and not {text!r}")
            return int(text)

        def key(name: str) -> bytes:
            return ids.encode(fields[name]) if fields.get(name) else b""

        return cls(
            offset=number("offset", 0),
            limit=number("limit", DEFAULT_LIMIT),
            id=key("id"),
            framework=key("framework"),
            agent=key("agent"),
            role=fields.get("role", ""),
            state=fields.get("state", ""),
            sort=fields.get("sort", ""),
            search=fields.get("search", "").strip().lower(),
            match=fields.get("match", ""),
        )

    def states(self, choices: Mapping[str, Collection[T]]) -> frozenset[T]:
        """The states that the query's words stand for in `choices`, or all states if it has no word."""
        words = [it.strip().lower().removeprefix("task_") for it in self.state.split(",") if it.strip()]
        if unknown := [word for word in words if word not in choices]:
            raise InvalidError(f"There is no state {unknown[0]!r}. Choose from: {', '.join(choices)}")
        return frozenset(state for word in words or choices for state in choices[word])

    def has_role(self, role: str) -> bool:
        return not self.role or is_within(role, self.role)

    def finds(self, *texts: str) -> bool:
        return self.search in "\n".join(texts).lower()

    def rank(self, key: str, name: str) -> int:
        """How well `match` names the item with this ID and name. Higher is better, and zero is no match."""
        text = self.match
        return (
            4 if key == text else 3 if name == text else 2 if is_start_of(text, key) else int(is_start_of(text, name))
        )

    def cut(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.offset : self.offset + self.limit]
