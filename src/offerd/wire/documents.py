"""Documents too large to build at once, as iterators of pieces that each take little time to make.

An empty piece carries nothing, and only lets the reader pause.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import msgspec

from offerd.wire.codec import JSON, Encoding
from offerd.wire.framing import field_head, fields, fields_length
from offerd.wire.json_out import renderer

ITEMS_PER_PIECE = 64

T = TypeVar("T")
Pieces: TypeAlias = Iterator[bytes]


class Parts:
    """A message: its small fields already encoded, then each message field as `Parts`, or each list as its items."""

    def __init__(self, head: bytes = b"", /, **fields: "Parts | Kept[Any] | Iterable[bytes]") -> None:
        self.head, self.fields = head, fields


class _Keeper(Protocol):
    json: bytes | None


K = TypeVar("K", bound=_Keeper)


class Kept(Generic[K]):
    """A list in `Parts` whose items never change, and so can keep their JSON for the next reader."""

    def __init__(self, lists: list[list[K]], encode: Callable[[K], bytes]) -> None:
        self._lists, self._encode = lists, encode

    def lengths(self) -> Iterator[int]:
        return map(len, map(self._encode, chain.from_iterable(self._lists)))

    def as_protobuf(self) -> Iterator[bytes]:
        return map(self._encode, self._use_up())

    def as_json(self, render: Callable[[bytes], bytes]) -> Iterator[bytes]:
        for item in self._use_up():
            if item.json is None:
                item.json = render(self._encode(item))
            yield item.json

    def _use_up(self) -> Iterator[K]:
        """The last pass frees each list as it goes, since freeing them all at once would stall."""
        self._lists.reverse()
        return chain.from_iterable(self._lists.pop() for _ in range(len(self._lists)))


def message_pieces(kind: Any, parts: Parts, encoding: Encoding, on_length: Callable[[int], object] = int) -> Pieces:
    """Of protobuf, the length is known before the first byte."""
    if encoding is JSON:
        yield from _json_message(kind.DESCRIPTOR, parts)
    else:
        pieces, length = yield from _protobuf_message(kind.DESCRIPTOR, parts)
        on_length(length)
        yield from chain.from_iterable(pieces)


def json_object(members: Mapping[str, object], /, **large: Pieces) -> Pieces:
    yield msgspec.json.encode(members)[:-1]
    for number, (name, pieces) in enumerate(large.items(), len(members)):
        yield b'%b"%b":' % (b"," * (number > 0), name.encode())
        yield from pieces
    yield b"}"


def json_list(items: Iterable[bytes]) -> Pieces:
    """Of small items, each already JSON."""
    yield b"["
    for number, batch in enumerate(batches(items)):
        yield b"," * (number > 0) + b",".join(batch)
    yield b"]"


def json_nested_list(items: Iterable[Pieces]) -> Pieces:
    yield b"["
    for number, pieces in enumerate(items):
        yield b"," * (number > 0)
        yield from pieces
    yield b"]"


def _json_message(descriptor: Any, parts: Parts) -> Pieces:
    large = {}
    for name, content in parts.fields.items():
        inner = descriptor.fields_by_name[name].message_type
        if isinstance(content, Parts):
            large[name] = _json_message(inner, content)
        else:
            render = renderer(inner).render
            large[name] = json_list(content.as_json(render) if isinstance(content, Kept) else map(render, content))
    return json_object(renderer(descriptor).members(parts.head), **large)


def _protobuf_message(descriptor: Any, parts: Parts) -> Generator[bytes, None, tuple[list[Iterable[bytes]], int]]:
    """Returns the pieces, and their length, which must be sent first. It only yields to pause."""
    pieces: list[Iterable[bytes]] = [[parts.head]]
    size = len(parts.head)
    for name, content in parts.fields.items():
        declared = descriptor.fields_by_name[name]
        number = declared.number
        if isinstance(content, Parts):
            inner, inner_size = yield from _protobuf_message(declared.message_type, content)
            pieces += [head := field_head(number, inner_size)], *inner
            size += len(head) + inner_size
        elif isinstance(content, Kept):  # Going through it twice costs less than keeping what the first time finds.
            for lengths in batches(content.lengths()):
                size += fields_length(number, lengths)
                yield b""
            pieces.append(map(partial(fields, number), batches(content.as_protobuf())))
        else:
            for batch in batches(content):
                pieces.append([piece := fields(number, batch)])
                size += len(piece)
                yield b""
    return pieces, size


def batches(items: Iterable[T]) -> Iterator[list[T]]:
    items = iter(items)
    return iter(lambda: list(islice(items, ITEMS_PER_PIECE)), [])
