"""The steps that all listings share: filtering, keeping the best matches of a name, and writing a page."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import msgspec

from offerd.wire.json.pieces import json_list, json_object
from offerd.wire.steps import Pieces, Steps

ITEMS_PER_STEP = 256

T = TypeVar("T")
U = TypeVar("U")


def gather(items: Sequence[T], step: Callable[[Sequence[T]], Iterable[U]]) -> Steps[list[U]]:
    """Apply `step` to each slice of the items, and join the results. Anything may change between two slices."""
    gathered: list[U] = []
    for start in range(0, len(items), ITEMS_PER_STEP):
        gathered += step(items[start : start + ITEMS_PER_STEP])
        yield None
    return gathered


def keep(items: Sequence[T], test: Callable[[T], object]) -> Steps[list[T]]:
    return gather(items, lambda batch: filter(test, batch))


def best_matches(groups: Sequence[Sequence[T]], rank: Callable[[T], int]) -> Steps[list[list[T]]]:
    """Keep in each group the items whose rank is the highest in all groups, and above zero."""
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


def page(kind: str, total: int, rows: Iterable[object], **more: object) -> Pieces:
    return json_object({"total": total, **more}, **{kind: json_list(map(msgspec.json.encode, rows))})
