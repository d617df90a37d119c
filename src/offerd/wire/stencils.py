"""A cache for rendering messages that are alike, though never equal.

The tasks of one job have the same fields with the same lengths, and differ only in names and numbers. A *stencil* is
the JSON of such a message with holes for those. It is cut from what the real renderer makes of a probe with a token in
each hole, so it knows no rule of the JSON, and it is kept only if it gives what the renderer gives.
"""

import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from struct import Struct, pack
from typing import Any, NamedTuple

import msgspec
from google.protobuf.descriptor import FieldDescriptor as Field

from offerd.wire.framing import field, read_varint, varint
from offerd.wire.json_in import is_map
from offerd.wire.memo import Memo

MAX_MESSAGE_BYTES = 4096
MAX_STENCILS = 512
STENCILS_PER_LENGTH = 8
MISSES_PER_STENCIL = 32  # Cutting one costs about five renderings.
MAX_INTEGER_BYTES = 4  # A longer one may be negative, and is left in the stencil.

_TEXT, _DOUBLE, _INTEGER, _BLOB = range(4)
_INTEGER_TYPES = (Field.TYPE_INT32, Field.TYPE_INT64, Field.TYPE_UINT32, Field.TYPE_UINT64)
_FIRST_TOKEN = 1_999_000_000
_TOKEN = re.compile(rb"1999([0-9]{6})(?:\.0|AA)?")
_NEEDS_NO_ESCAPE = bytes(range(0x20, 0x7F)).translate(None, b'"\\')

_encode = msgspec.json.Encoder().encode
_integers: Memo[bytes, bytes] = Memo(lambda data: b"%d" % read_varint(data, 0)[0])


class _Hole(NamedTuple):
    kind: int
    start: int
    stop: int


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
        self._by_length: dict[int, list[tuple[int, int, Callable[[bytes], bytes | None]]]] = {}
        self._misses = self._made = 0

    def render(self, data: bytes) -> bytes:
        if stencils := self._by_length.get(len(data)):
            bits = int.from_bytes(data)
            for mask, skeleton, fill in stencils:
                if bits & mask == skeleton:
                    return fill(data) or self._render(data)
        rendered = self._render(data)
        self._misses += 1
        if self._misses % MISSES_PER_STENCIL == 0 and len(data) <= MAX_MESSAGE_BYTES:
            self._cut(data, rendered)
        return rendered

    def _cut(self, data: bytes, rendered: bytes) -> None:
        survey = _Survey(data)
        probe = survey.probe(self._descriptor, 0, len(data), self._apart)
        ending = self._ending(b"".join(data[hole.start : hole.stop] for hole in survey.apart))
        pieces = _TOKEN.split(self._render(probe).removesuffix(ending))
        numbers = list(map(int, pieces[1::2]))
        if not numbers or len(set(numbers)) < len(numbers) or max(numbers) >= len(survey.holes):
            return
        template = b"%b".join(piece.replace(b"%", b"%%") for piece in pieces[::2]) + b"%b"
        fill = _filler(template, [survey.holes[number] for number in numbers], survey.apart, self._ending)
        if fill(data) == rendered:
            self._made += 1
            if self._made % MAX_STENCILS == 0:
                self._by_length.clear()
            mask, stencils = int.from_bytes(survey.mask), self._by_length.setdefault(len(data), [])
            stencils[:] = (mask, int.from_bytes(data) & mask, fill), *stencils[: STENCILS_PER_LENGTH - 1]


class _Survey:
    """Finds a message's holes, and the mask of the bits that another must share with it."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.mask = bytearray(b"\xff" * len(data))
        self.holes: list[_Hole] = []
        self.apart: list[_Hole] = []

    def probe(self, descriptor: Any, at: int, end: int, apart: Collection[int] = ()) -> bytes:
        """The message between these two places, with a token in each hole."""
        parts: list[bytes] = []
        while at < end:
            head, (tag, start) = at, read_varint(self._data, at)
            match tag & 7:
                case 0:
                    at = read_varint(self._data, start)[1]
                case 2:
                    length, start = read_varint(self._data, start)
                    at = start + length
                case 1 | 5:
                    at = start + (8 if tag & 7 == 1 else 4)
                case _:  # A group, which only an unknown field can be. From here on nothing may differ.
                    return b"".join([*parts, self._data[head:end]])
            declared, replaced = descriptor.fields_by_number.get(tag >> 3), None
            if tag >> 3 in apart:
                self.mask[start:at] = self._mask_of(tag, start, at)
                self.apart.append(_Hole(_TEXT, head, at))
            elif declared and at > start:
                replaced = self._replace(declared, tag, start, at)
            parts.append(replaced or self._data[head:at])
        return b"".join(parts)

    def _replace(self, declared: Any, tag: int, start: int, stop: int) -> bytes | None:
        token = _FIRST_TOKEN + len(self.holes)
        match declared.type, tag & 7:
            case Field.TYPE_MESSAGE, 2 if not is_map(declared):
                return field(declared.number, self.probe(declared.message_type, start, stop))
            case Field.TYPE_STRING, 2:
                kind, replaced = _TEXT, field(declared.number, b"%d" % token)
            case Field.TYPE_BYTES, 2:
                kind, replaced = _BLOB, field(declared.number, a2b_base64(b"%dAA" % token))
            case Field.TYPE_DOUBLE, 1:
                kind, replaced = _DOUBLE, varint(tag) + pack("<d", token)
            case _, 0 if declared.type in _INTEGER_TYPES and stop - start <= MAX_INTEGER_BYTES:
                kind, replaced = _INTEGER, varint(tag) + varint(token)
            case _:
                return None
        self.holes.append(_Hole(kind, start, stop))
        self.mask[start:stop] = self._mask_of(tag, start, stop)
        return replaced

    @staticmethod
    def _mask_of(tag: int, start: int, stop: int) -> bytes:
        """The top bits of a varint give its length."""
        return (b"\x00" if tag & 7 else b"\x80") * (stop - start)


def _filler(
    template: bytes, holes: list[_Hole], apart: list[_Hole], ending: Callable[[bytes], bytes]
) -> Callable[[bytes], bytes | None]:
    """It gives None for a text that needs an escape, or a number that JSON does not have."""
    by_kind = sorted(holes)
    in_order = itemgetter(*map(by_kind.index, holes), -1)
    texts, doubles, integers, blobs = (_reader(it for it in by_kind if it.kind == kind) for kind in range(4))
    rest = _reader(apart)

    def fill(data: bytes) -> bytes | None:
        values = list(texts(data)) if texts else []
        if b"".join(values).translate(None, _NEEDS_NO_ESCAPE):
            return None
        if doubles:
            if b"null" in (numbers := _encode(doubles(data))):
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


def _reader(holes: Iterable[_Hole]) -> Callable[[bytes], tuple[Any, ...]] | None:
    layout, at = "", 0
    for kind, start, stop in holes:
        layout += f"{start - at}x" + ("d" if kind == _DOUBLE else f"{stop - start}s")
        at = stop
    return Struct(f"<{layout}").unpack_from if layout else None
