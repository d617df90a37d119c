"""Recognising messages that are alike, though never equal.

The updates of one job have the same fields with the same lengths, and differ only in texts and numbers. Those are a
message's *holes*, and the rest is its *skeleton*. One masked comparison tells whether another message has the same.
"""

import time
from collections.abc import Collection
from typing import Any, Generic, NamedTuple, TypeVar

from google.protobuf.descriptor import FieldDescriptor as Field

from offerd.wire.framing import read_varint
from offerd.wire.json_in import is_map
from offerd.wire.memo import LIFE_SECONDS

T = TypeVar("T")

MAX_MESSAGE_BYTES = 4096
MAX_SKELETONS = 512
SKELETONS_PER_LENGTH = 8
MISSES_PER_SKELETON = 32  # Adding one costs as much as several misses do.
MAX_INTEGER_BYTES = 4  # A longer one may be negative, and is left in the skeleton.

TEXT, DOUBLE, INTEGER, BLOB = range(4)
_INTEGER_TYPES = (Field.TYPE_INT32, Field.TYPE_INT64, Field.TYPE_UINT32, Field.TYPE_UINT64)
_KINDS = {(Field.TYPE_STRING, 2): TEXT, (Field.TYPE_BYTES, 2): BLOB, (Field.TYPE_DOUBLE, 1): DOUBLE}


class Hole(NamedTuple):
    kind: int
    start: int
    stop: int


class Skeletons(Generic[T]):
    """A map from skeletons. Like a `Memo`, it starts afresh when it is full or old."""

    def __init__(self, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._by_length: dict[int, list[tuple[int, int, T]]] = {}
        self._misses, self._added, self._old_at = 0, 0, 0.0

    def find(self, data: bytes) -> T | None:
        if known := self._by_length.get(len(data)):
            bits = int.from_bytes(data)
            for mask, skeleton, value in known:
                if bits & mask == skeleton:
                    return value
        return None

    def wants(self, data: bytes) -> bool:
        """Ask after each miss."""
        if len(data) > self._max_bytes:
            return False
        self._misses += 1
        return self._misses % MISSES_PER_SKELETON == 0

    def add(self, survey: "Survey", value: T) -> None:
        if (now := time.monotonic()) > self._old_at or self._added == MAX_SKELETONS:
            self._by_length.clear()
            self._added, self._old_at = 0, now + LIFE_SECONDS
        self._added += 1
        mask, known = int.from_bytes(survey.mask), self._by_length.setdefault(len(survey.data), [])
        known[:] = (mask, int.from_bytes(survey.data) & mask, value), *known[: SKELETONS_PER_LENGTH - 1]


class Survey:
    """A valid message's holes, and the mask of the bits that another must share with it.

    The top-level fields in `apart` are listed by themselves, each run of them as one hole with its tags.
    """

    def __init__(self, descriptor: Any, data: bytes, apart: Collection[int] = ()) -> None:
        self.data = data
        self.mask = bytearray(b"\xff" * len(data))
        self.holes: list[Hole] = []
        self.apart: list[Hole] = []
        self.spans: list[tuple[int, int, int]] = []  # Each top-level field's number, and where its value is.
        self.outline = self._walk(descriptor, 0, len(data), apart)

    def _walk(self, descriptor: Any, at: int, end: int, apart: Collection[int] = ()) -> "Outline":
        outline: Outline = []
        spans = [] if at else self.spans
        while at < end:
            head, (tag, start) = at, read_varint(self.data, at)
            match tag & 7:
                case 0:
                    at = read_varint(self.data, start)[1]
                case 2:
                    length, start = read_varint(self.data, start)
                    at = start + length
                case 1 | 5:
                    at = start + (8 if tag & 7 == 1 else 4)
                case _:  # A group, which only an unknown field can be. From here on nothing may differ.
                    return [*outline, (tag, self.data[head:end])]
            declared, content = descriptor.fields_by_number.get(tag >> 3), None
            spans.append((tag >> 3, start, at))
            if tag >> 3 in apart:
                self._uncover(tag, start, at)
                follows = self.apart and self.apart[-1].stop == head
                self.apart.append(Hole(TEXT, self.apart.pop().start if follows else head, at))
            elif declared and at > start:
                content = self._enter(declared, tag, start, at)
            outline.append((tag, self.data[head:at] if content is None else content))
        return outline

    def _enter(self, declared: Any, tag: int, start: int, stop: int) -> "Outline | int | None":
        if declared.type == Field.TYPE_MESSAGE and tag & 7 == 2 and not is_map(declared):
            return self._walk(declared.message_type, start, stop)
        is_integer = tag & 7 == 0 and declared.type in _INTEGER_TYPES and stop - start <= MAX_INTEGER_BYTES
        if (kind := INTEGER if is_integer else _KINDS.get((declared.type, tag & 7))) is None:
            return None
        self.holes.append(Hole(kind, start, stop))
        self._uncover(tag, start, stop)
        return len(self.holes) - 1

    def _uncover(self, tag: int, start: int, stop: int) -> None:
        """The top bits of a varint give its length."""
        self.mask[start:stop] = (b"\x00" if tag & 7 else b"\x80") * (stop - start)


# Each field's tag, with an inner message's outline, or the number of a hole, or else all of the field's bytes.
Outline = list[tuple[int, "Outline | int | bytes"]]
