"""Long work as a generator that yields wherever it may be put aside, and returns its result."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Steps: TypeAlias = Generator[float | None, None, T]
Job: TypeAlias = Iterator[float | None]  # Any iterator of steps that has no result.
Pieces: TypeAlias = Iterator[bytes | float | None]

# A step yields None, or else the seconds to wait before the next. With any number, the slice ends there.
PAUSE = 0.0
LIGHT_ITEMS_PER_STEP = 16


def finish(steps: Steps[T]) -> T:
    """All at once, for small work, or where nobody else is waiting."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def without_result(job: Job) -> Steps[None]:
    yield from job


def map_in_steps(function: Callable[[T], R], items: Iterable[T]) -> Steps[list[R]]:
    """For items that each take microseconds."""
    results = []
    for number, item in enumerate(items, 1):
        results.append(function(item))
        if number % LIGHT_ITEMS_PER_STEP == 0:
            yield None
    return results


def join_pieces(pieces: Iterable[bytes | float | None]) -> bytes:
    return b"".join([piece for piece in pieces if isinstance(piece, bytes)])
