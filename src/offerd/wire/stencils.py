"""A cache for rendering messages that have one skeleton.

A *stencil* is the JSON of such a message, with its holes. It is cut from what the real renderer makes of a probe with a
token in each hole, so it knows no rule of the JSON, and it is kept only if it gives what the renderer gives.
"""

import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from struct import Struct, pack
from typing import Any

import msgspec

from offerd.wire.framing import field, read_varint, varint
from offerd.wire.memo import Memo
from offerd.wire.skeletons import BLOB, DOUBLE, INTEGER, TEXT, Hole, Outline, Skeletons, Survey

_FIRST_TOKEN = 1_999_000_000
_TOKEN = re.compile(rb"1999([0-9]{6})(?:\.0|AA)?")
_SPOIL_ESCAPES = bytes(it if 0x20 <= it < 0x7F and it not in b'"\\' else ord("?") for it in range(256))
_START_OF_NULL = ord("n")
_TOKEN_FIELDS: dict[int, Callable[[int, int], bytes]] = {
    TEXT: lambda tag, token: field(tag >> 3, b"%d" % token),
    DOUBLE: lambda tag, token: varint(tag) + pack("<d", token),
    INTEGER: lambda tag, token: varint(tag) + varint(token),
    BLOB: lambda tag, token: field(tag >> 3, a2b_base64(b"%dAA" % token)),
}

_encode = msgspec.json.Encoder().encode
_integers: Memo[bytes, bytes] = Memo(lambda data: b"%d" % read_varint(data, 0)[0])


class Stencils:
    """Call it in place of `render`, which must copy texts and numbers, and not act on their values.

    It may act on the top-level fields in `apart`, if its JSON ends with what `ending` makes of their bytes.
    """

    def __init__(
        self,
        descriptor: Any,
        render: Callable[[bytes], bytes],
        apart: Collection[int] = (),
        ending: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._descriptor, self._render, self._apart, self._ending = descriptor, render, apart, ending
        self._fillers: Skeletons[Callable[[bytes], bytes | None]] = Skeletons()

    def render(self, data: bytes) -> bytes:
        if fill := self._fillers.find(data):
            return fill(data) or self._render(data)
        rendered = self._render(data)
        if self._fillers.wants(data):
            self._cut(Survey(self._descriptor, data, self._apart), rendered)
        return rendered

    def _cut(self, survey: Survey, rendered: bytes) -> None:
        # A value outside the holes is in the probe's JSON as it is in this one, where it would be taken for a hole.
        if _TOKEN.search(rendered):
            return
        ending = self._ending(b"".join(survey.data[hole.start : hole.stop] for hole in survey.apart))
        pieces = _TOKEN.split(self._render(_probe(survey.outline, survey.holes)).removesuffix(ending))
        numbers = list(map(int, pieces[1::2]))
        if not numbers or len(set(numbers)) < len(numbers) or max(numbers) >= len(survey.holes):
            return
        template = b"%b".join(piece.replace(b"%", b"%%") for piece in pieces[::2]) + b"%b"
        fill = _filler(template, [survey.holes[number] for number in numbers], survey.apart, self._ending)
        if fill(survey.data) == rendered:
            self._fillers.add(survey, fill)


def _probe(outline: Outline, holes: list[Hole]) -> bytes:
    """The message with a token in each hole."""
    parts = []
    for tag, content in outline:
        if isinstance(content, int):
            parts.append(_TOKEN_FIELDS[holes[content].kind](tag, _FIRST_TOKEN + content))
        else:
            parts.append(content if isinstance(content, bytes) else field(tag >> 3, _probe(content, holes)))
    return b"".join(parts)


def _filler(
    template: bytes, holes: list[Hole], apart: list[Hole], ending: Callable[[bytes], bytes]
) -> Callable[[bytes], bytes | None]:
    """It gives None for a text that needs an escape, or a number that JSON does not have."""
    by_kind = sorted(holes)
    in_order = itemgetter(*map(by_kind.index, holes), -1)
    texts, doubles, integers, blobs = (_reader(it for it in by_kind if it.kind == kind) for kind in _TOKEN_FIELDS)
    rest = _reader(apart)

    def fill(data: bytes) -> bytes | None:
        values = list(texts(data)) if texts else []
        if (text := b"".join(values)).translate(_SPOIL_ESCAPES) != text:
            return None
        if doubles:
            if _START_OF_NULL in (numbers := _encode(doubles(data))):
                return None
            values += numbers[1:-1].split(b",")
        if integers:
            values += map(_integers.__getitem__, integers(data))
        if blobs:
            values += [b2a_base64(blob, newline=False) for blob in blobs(data)]
        values.append(ending(b"".join(rest(data)) if rest else b""))
        filled: bytes = template % in_order(values)
        return filled

    return fill


def _reader(holes: Iterable[Hole]) -> Callable[[bytes], tuple[Any, ...]] | None:
    layout, at = "", 0
    for kind, start, stop in holes:
        layout += f"{start - at}x" + ("d" if kind == DOUBLE else f"{stop - start}s")
        at = stop
    return Struct(f"<{layout}").unpack_from if layout else None
