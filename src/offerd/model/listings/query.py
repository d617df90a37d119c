"""What a reader asks of a listing: filters, a name to match, and the page to return."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from offerd.model.errors import InvalidError
from offerd.model.identifiers import is_start_of, natural_key
from offerd.model.listings.records import AGENT_STATES, DEPARTED_STATES, FRAMEWORK_STATES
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
AGENT_STATE_WORDS = {state: [state] for state in (*AGENT_STATES, *DEPARTED_STATES)}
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
    user: str = ""  # A framework's principal or, if it has none, its Unix account.
    state: str = ""
    left_within: int = 0  # Agents that have left the cluster count for so many seconds.
    sort: str = ""
    search: str = ""  # In lower case.
    named: frozenset[str] = frozenset()  # Only these requests, and those that `search` finds.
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
            user=fields.get("user", ""),
            state=fields.get("state", ""),
            left_within=number("left_within", 0),
            sort=fields.get("sort", ""),
            search=fields.get("search", "").strip().lower(),
            named=frozenset(filter(None, fields.get("named", "").split(","))),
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

    def has_user(self, principal: str | None, account: str) -> bool:
        return self.user in ("", principal or account)

    def finds_agent(self, agent_id: str, hostname: str, attributes: Mapping[str, object]) -> bool:
        """A search for `name:value` takes the whole value, so that `rack:r1` does not find `rack:r10`."""
        pairs = [f"{name}:{value}".lower() for name, value in attributes.items()]
        if ":" not in self.search:
            return self.finds(agent_id, hostname, *pairs)
        has_value = not self.search.endswith(":")
        matches = (it == self.search if has_value else it.startswith(self.search) for it in pairs)
        return any(matches) or self.finds(agent_id, hostname)

    def rank(self, key: str, name: str) -> int:
        """How well `match` names the item with this ID and name. Higher is better, and zero is no match."""
        text = self.match
        return (
            4 if key == text else 3 if name == text else 2 if is_start_of(text, key) else int(is_start_of(text, name))
        )

    def cut(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.offset : self.offset + self.limit]


def depth_first(role: str) -> list[tuple[str, str]]:
    """A key that sorts a role right before the roles below it."""
    return [(natural_key(part), part) for part in role.split("/")]
