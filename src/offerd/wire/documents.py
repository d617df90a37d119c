"""Encodes a message that is too large to build at once, piece by piece, as JSON or as protobuf."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from offerd.wire.codec import JSON, Encoding
from offerd.wire.framing import field_head, field_parts
from offerd.wire.json.pieces import JOINED_BYTES, PIECE_BYTES, batches, json_list, json_object, light_batches
from offerd.wire.json.rendering import Renderer, renderer
from offerd.wire.steps import Pieces, Steps


class MessageParts:
    """A message that is still to be encoded.

    `head` holds its small fields as protobuf bytes. Each keyword is a large field: an inner message, or a list's items.
    """

    def __init__(self, head: bytes = b"", /, **fields: "MessageParts | CachedItems[Any] | Iterable[bytes]") -> None:
        self.head, self.fields = head, fields


class _Cached(Protocol):
    encoded: Any  # The protobuf bytes, or None until they are needed.
    json: bytes | None


K = TypeVar("K", bound=_Cached)


class CachedItems(Generic[K]):
    """A list in `MessageParts` whose items never change, so that each can keep its encodings for the next reader."""

    def __init__(self, lists: list[list[K]], encode: Callable[[K], bytes] | None = None) -> None:
        """`encode` is needed unless every item has its `encoded` already."""
        self._lists, self._encode = lists, encode

    def as_protobuf(self) -> Iterator[list[bytes]]:
        for items in self._use_up():
            if self._encode:
                yield from batches(map(self._encode, items))
            else:
                yield from ([item.encoded for item in batch] for batch in light_batches(items))

    def as_json(self, inner: Renderer) -> Iterator[bytes | Pieces]:
        encode = self._encode or attrgetter("encoded")
        for item in chain.from_iterable(self._use_up()):
            if item.json is None and len(encoded := encode(item)) <= PIECE_BYTES:
                item.json = inner.render(encoded)
            yield item.json or inner.pieces(encoded)

    def _use_up(self) -> Iterator[list[K]]:
        """Iterate for the last time. Each list is freed on the way, since freeing all at once would stall the loop."""
        self._lists.reverse()
        return (self._lists.pop() for _ in range(len(self._lists)))


def message_pieces(
    kind: Any, parts: MessageParts, encoding: Encoding, on_length: Callable[[int], object] = int
) -> Pieces:
    """With protobuf, `on_length` is given the total length before the first byte is yielded."""
    if encoding is JSON:
        yield from _json_message(kind.DESCRIPTOR, parts)
    else:
        pieces, length = yield from _protobuf_message(kind.DESCRIPTOR, parts)
        on_length(length)
        yield from chain.from_iterable(pieces)


def encoded_pieces(kind: Any, data: bytes, encoding: Encoding) -> Pieces:
    """Yield a message that already exists as protobuf bytes."""
    return renderer(kind.DESCRIPTOR).pieces(data) if encoding is JSON else iter([data])


def _json_message(descriptor: Any, parts: MessageParts) -> Pieces:
    large = {}
    for name, content in parts.fields.items():
        inner = descriptor.fields_by_name[name].message_type
        if isinstance(content, MessageParts):
            large[name] = _json_message(inner, content)
        elif isinstance(content, CachedItems):
            large[name] = json_list(content.as_json(renderer(inner)))
        else:
            large[name] = renderer(inner).list_pieces(content)
    return json_object(renderer(descriptor).members(parts.head), **large)


def _protobuf_message(descriptor: Any, parts: MessageParts) -> Steps[tuple[list[Iterable[bytes]], int]]:
    """Return the pieces and their total length, which protobuf needs before them."""
    pieces: list[Iterable[bytes]] = [[parts.head]]
    size = len(parts.head)
    for name, content in parts.fields.items():
        declared = descriptor.fields_by_name[name]
        number = declared.number
        if isinstance(content, MessageParts):
            inner, inner_size = yield from _protobuf_message(declared.message_type, content)
            pieces += [head := field_head(number, inner_size)], *inner
            size += len(head) + inner_size
        else:
            for batch in content.as_protobuf() if isinstance(content, CachedItems) else batches(content):
                size += (length := sum(map(len, framed := field_parts(number, batch))))
                pieces.append(_joined_later(framed) if length <= JOINED_BYTES else framed)
                yield None
    return pieces, size


def _joined_later(parts: list[bytes]) -> Iterator[bytes]:
    """Items are copied only as they are sent, so that a reader holds no second copy of the state."""
    joined = b"".join(parts)
    parts.clear()
    yield joined
