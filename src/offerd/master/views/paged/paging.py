"""What a reader asks of a list, and the steps that all lists share: filtering, matching names, and cutting a page."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import msgspec

from offerd.model.errors import InvalidError
from offerd.model.identifiers import is_start_of
from offerd.model.legacy_json import Json
from offerd.model.roles import is_within
from offerd.wire import ids
from offerd.wire.json.pieces import json_object
from offerd.wire.steps import Pieces, Steps

DEFAULT_LIMIT = 100
ITEMS_PER_STEP = 256

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Query:
    """An empty field asks for nothing."""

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
        """`choices` has what each word stands for. Without a word, it is all of them."""
        words = [it.strip().lower().removeprefix("task_") for it in self.state.split(",") if it.strip()]
        if unknown := [word for word in words if word not in choices]:
            raise InvalidError(f"There is no state {unknown[0]!r}. Choose from: {', '.join(choices)}")
        return frozenset(state for word in words or choices for state in choices[word])

    def has_role(self, role: str) -> bool:
        return not self.role or is_within(role, self.role)

    def finds(self, *texts: str) -> bool:
        return self.search in "\n".join(texts).lower()

    def rank(self, key: str, name: str) -> int:
        """How well `match` names the thing that has this ID and this name. Zero for not at all."""
        text = self.match
        return (
            4 if key == text else 3 if name == text else 2 if is_start_of(text, key) else int(is_start_of(text, name))
        )

    def cut(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.offset : self.offset + self.limit]


def gather(items: Sequence[T], step: Callable[[Sequence[T]], Iterable[U]]) -> Steps[list[U]]:
    """What `step` makes of each slice of the items. Anything may change between two slices."""
    gathered: list[U] = []
    for start in range(0, len(items), ITEMS_PER_STEP):
        gathered += step(items[start : start + ITEMS_PER_STEP])
        yield None
    return gathered


def keep(items: Sequence[T], test: Callable[[T], object]) -> Steps[list[T]]:
    return gather(items, lambda batch: filter(test, batch))


def best_matches(groups: Sequence[Sequence[T]], rank: Callable[[T], int]) -> Steps[list[list[T]]]:
    """Of each group, those that have the highest rank of any in all groups."""
    ranked, best = [], 1
    for group in groups:
        ranks = yield from gather(group, lambda batch: map(rank, batch))
        ranked.append(ranks)
        best = max([best, *ranks])
    chosen = []
    for group, ranks in zip(groups, ranked, strict=True):
        chosen.append([item for item, its_rank in zip(group, ranks, strict=True) if its_rank == best])
        yield None
    return chosen


def page(kind: str, total: int, rows: Iterable[Json], **more: object) -> Pieces:
    return json_object({"total": total, **more}, **{kind: _rows(rows)})


def _rows(rows: Iterable[Json]) -> Pieces:
    """A piece for each, since some take a while to make."""
    yield b"["
    for number, row in enumerate(rows):
        yield b"," * (number > 0) + msgspec.json.encode(row)
    yield b"]"
