"""Sets of whole numbers, such as ports, kept as sorted and disjoint spans."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from operator import lt
from typing import cast

import msgspec


class Ranges(msgspec.Struct, frozen=True, gc=False):
    """Immutable, with the operators of `frozenset`.

    `edges` holds each span's first number and the one after its last. A number is inside if an odd count of edges
    are at or below it, so taking one port from many spans is a binary search and a copy.
    """

    edges: tuple[int, ...] = ()

    @classmethod
    def of(cls, spans: Iterable[tuple[int, int]]) -> "Ranges":
        """Make ranges from (first, last) pairs, in any order. Spans that touch or overlap are merged."""
        return cls.union([(first, last + 1) for first, last in spans])

    @classmethod
    def union(cls, parts: Iterable[tuple[int, ...]]) -> "Ranges":
        """Join the edges of several parts. There is a gap wherever as many spans have stopped as have started."""
        if len(edges := list(chain.from_iterable(parts))) <= 2:
            return cls(tuple(edges))
        starts, stops = sorted(edges[::2]), sorted(edges[1::2])
        gaps = compress(zip(stops, starts[1:]), map(lt, stops, starts[1:]))  # noqa: B905
        return cls((*starts[:1], *chain.from_iterable(gaps), *stops[-1:]))

    def spans(self) -> list[tuple[int, int]]:
        """Return the (first, last) pair of each span."""
        return [(start, stop - 1) for start, stop in self.pairs()]

    @property
    def size(self) -> int:
        """The count of numbers, which can be more than `len` may return."""
        edges = self.edges
        return edges[1] - edges[0] if len(edges) == 2 else sum(edges[1::2]) - sum(edges[::2])

    def lowest(self, count: int) -> "Ranges":
        """The first `count` numbers, or all if there are fewer."""
        edges: list[int] = []
        for start, stop in self.pairs():
            if count <= 0:
                break
            edges += start, min(stop, start + count)
            count -= stop - start
        return Ranges(tuple(edges))

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(range(start, stop) for start, stop in self.pairs())

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.edges, number) % 2 == 1

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __or__(self, other: "Ranges") -> "Ranges":
        if len(other.edges) > len(self.edges):
            return other._paint(self, 0)
        return self._paint(other, 0)

    def __sub__(self, other: "Ranges") -> "Ranges":
        return Ranges() if self.edges == other.edges else self._paint(other, 1)

    def __and__(self, other: "Ranges") -> "Ranges":
        return self - (self - other)

    def __le__(self, other: "Ranges") -> bool:
        edges = other.edges
        if self.edges == edges:
            return True
        own = iter(self.edges)
        for start in own:
            at = bisect_right(edges, start)
            if at % 2 == 0 or edges[at] < next(own):
                return False
        return True

    def __repr__(self) -> str:
        return "[" + ", ".join([f"{start}-{stop - 1}" for start, stop in self.pairs()]) + "]"

    def pairs(self) -> Iterator[tuple[int, int]]:
        """Iterate over each span's first number, and the one after its last."""
        edges = iter(self.edges)
        return zip(edges, edges)  # noqa: B905  A keyword would double the cost of this call.

    def _paint(self, other: "Ranges", erase: int) -> "Ranges":
        """Fill or erase the other's spans: the edges under a span go, and its own stay where they mark a change."""
        edges, others, done = self.edges, iter(other.edges), 0
        painted: list[int] = []
        for start in others:
            stop, left = next(others), bisect_left(edges, start, done)
            painted += edges[done:left]
            done = bisect_right(edges, stop, left)
            if left % 2 == erase:
                painted.append(start)
            if done % 2 == erase:
                painted.append(stop)
        painted += edges[done:]
        return Ranges(tuple(painted))


class EditableRanges(Ranges, frozen=True):
    """Ranges whose edges are a list, which `-=` changes in place, as it does a `set`."""

    def __isub__(self, other: Ranges) -> "EditableRanges":
        edges = cast("list[int]", self.edges)
        for start, stop in other.pairs():
            left, right = bisect_left(edges, start), bisect_right(edges, stop)
            edges[left:right] = [start] * (left % 2) + [stop] * (right % 2)
        return self
