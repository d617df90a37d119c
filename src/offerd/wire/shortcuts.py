"""Fast paths for messages that are alike, though never equal. Each gives exactly what the plain path gives.

The status updates of one job have the same fields with the same lengths, and differ only in strings and numbers. Those
values are a message's *holes*, and the rest is its *layout*. One masked comparison tells whether another message has
the same layout. What was worked out for one message then serves the others:

- `JsonTemplates` keeps the JSON of the layout, and fills in its holes.
- `FieldExtractor` keeps the offsets of some fields, and reads them without parsing.
- `codec.check` keeps the verdict, since no value in a hole can make a message invalid.

With `ENABLED` set to False no layout is learnt, so every message takes the plain path.
"""

import re
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import reduce
from operator import itemgetter
from struct import Struct, pack
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

from offerd.wire import cache
from offerd.wire.cache import BoundedCache
from offerd.wire.framing import (
    GROUP_OR_INVALID,
    LENGTH_PREFIXED,
    VARINT,
    field,
    is_map,
    is_repeated,
    read_field,
    read_varint,
    varint,
)

T = TypeVar("T")

ENABLED = True
MAX_MESSAGE_BYTES = 4096
MAX_LAYOUTS = 512
LAYOUTS_PER_LENGTH = 8
MISSES_PER_LAYOUT = 32  # Learning a layout costs as much as several misses do.
RARELY = 16  # So many times more misses are needed where the layouts of one length do not recur.
MAX_INTEGER_BYTES = 4  # A longer integer may be negative, so it counts as part of the layout.

TEXT, DOUBLE, INTEGER, BLOB = range(4)
_INTEGER_TYPES = (Field.TYPE_INT32, Field.TYPE_INT64, Field.TYPE_UINT32, Field.TYPE_UINT64)
_KINDS = {(Field.TYPE_STRING, 2): TEXT, (Field.TYPE_BYTES, 2): BLOB, (Field.TYPE_DOUBLE, 1): DOUBLE}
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

_bits_of = int.from_bytes
_encode = msgspec.json.Encoder().encode
_integers: BoundedCache[bytes, bytes] = BoundedCache(lambda data: b"%d" % read_varint(data, 0)[0])

Values = tuple[Any, ...]
FieldPath = tuple[int, ...]  # The numbers of the fields that lead to a value, the outermost first.


class Hole(NamedTuple):
    kind: int
    start: int
    stop: int


class LayoutCache(Generic[T]):
    """Maps the layouts of messages to values. Like a `BoundedCache`, it is emptied when it is full or expired."""

    def __init__(self) -> None:
        self._by_length: dict[int, list[tuple[int, int, T]]] = {}
        self._misses: Counter[int] = Counter()  # By length.
        self._added, self._generation = 0, cache.generation

    def find(self, data: bytes) -> T | None:
        if known := self._by_length.get(len(data)):
            bits = _bits_of(data)
            for mask, expected, value in known:
                if bits & mask == expected:
                    return value
        return None

    def wants(self, data: bytes) -> bool:
        """Call this after each miss. It says whether the layout of this message is to be learnt."""
        if not ENABLED or len(data) > MAX_MESSAGE_BYTES:
            return False
        misses = self._misses[len(data)] = self._misses.get(len(data), 0) + 1
        return misses % (MISSES_PER_LAYOUT * (1 if misses <= MISSES_PER_LAYOUT * LAYOUTS_PER_LENGTH else RARELY)) == 0

    def add(self, layout: "MessageLayout", value: T) -> None:
        if self._generation != cache.generation or self._added == MAX_LAYOUTS:
            self._by_length.clear()
            self._misses.clear()
            self._added, self._generation = 0, cache.generation
        self._added += 1
        mask, known = _bits_of(layout.mask), self._by_length.setdefault(len(layout.data), [])
        known[:] = (mask, _bits_of(layout.data) & mask, value), *known[: LAYOUTS_PER_LENGTH - 1]


class MessageLayout:
    """The holes of a valid message, and the mask of the bits that another message must share with it.

    The top-level fields whose numbers are in `apart` are listed separately, each run of them as one hole with its tags.
    """

    def __init__(self, descriptor: Any, data: bytes, apart: Collection[int] = ()) -> None:
        self.data = data
        self.mask = bytearray(b"\xff" * len(data))
        self.holes: list[Hole] = []
        self.apart: list[Hole] = []
        self.spans: list[tuple[FieldPath, int, int]] = []  # Each field, and the offsets of its value.
        self.outline = self._walk(descriptor, (), 0, len(data), apart)

    def _walk(self, descriptor: Any, path: FieldPath, at: int, end: int, apart: Collection[int] = ()) -> "Outline":
        outline: Outline = []
        while at < end:
            head, (tag, start, at) = at, read_field(self.data, at)
            if tag & 7 in GROUP_OR_INVALID:  # Only an unknown field can be a group. From here on nothing may differ.
                return [*outline, (tag, self.data[head:end])]
            declared, content = descriptor.fields_by_number.get(tag >> 3), None
            self.spans.append((inner := (*path, tag >> 3), start, at))
            if tag >> 3 in apart:
                self._unmask(tag, start, at)
                follows = self.apart and self.apart[-1].stop == head
                self.apart.append(Hole(TEXT, self.apart.pop().start if follows else head, at))
            elif declared and at > start:
                content = self._enter(declared, inner, tag, start, at)
            outline.append((tag, self.data[head:at] if content is None else content))
        return outline

    def _enter(self, declared: Any, path: FieldPath, tag: int, start: int, stop: int) -> "Outline | int | None":
        if declared.type == Field.TYPE_MESSAGE and tag & 7 == LENGTH_PREFIXED and not is_map(declared):
            return self._walk(declared.message_type, path, start, stop)
        is_integer = tag & 7 == VARINT and declared.type in _INTEGER_TYPES and stop - start <= MAX_INTEGER_BYTES
        if (kind := INTEGER if is_integer else _KINDS.get((declared.type, tag & 7))) is None:
            return None
        self.holes.append(Hole(kind, start, stop))
        self._unmask(tag, start, stop)
        return len(self.holes) - 1

    def _unmask(self, tag: int, start: int, stop: int) -> None:
        """Let the value differ. The top bits of a varint stay in the mask, since they give its length."""
        self.mask[start:stop] = (b"\x00" if tag & 7 else b"\x80") * (stop - start)


# Each field's tag, with an inner message's outline, or the number of a hole, or else all of the field's bytes.
Outline = list[tuple[int, "Outline | int | bytes"]]


class JsonTemplates:
    """Stands in for `render`, which must copy strings and numbers, and not act on their values.

    A template is made by rendering a probe that has a token in each hole, so it knows no rule of the JSON. It is kept
    only if it reproduces what `render` gave. `render` may act on the top-level fields in `apart`, provided that its
    JSON ends with what `ending` makes of their bytes.
    """

    def __init__(
        self,
        descriptor: Any,
        render: Callable[[bytes], bytes],
        apart: Collection[int] = (),
        ending: Callable[[bytes], bytes] = bytes,
    ) -> None:
        self._descriptor, self._render, self._apart, self._ending = descriptor, render, apart, ending
        self._fillers: LayoutCache[Callable[[bytes], bytes | None]] = LayoutCache()

    def render(self, data: bytes) -> bytes:
        if fill := self._fillers.find(data):
            return fill(data) or self._render(data)
        rendered = self._render(data)
        if self._fillers.wants(data):
            self._learn(MessageLayout(self._descriptor, data, self._apart), rendered)
        return rendered

    def _learn(self, layout: MessageLayout, rendered: bytes) -> None:
        # A value outside the holes that looks like a token would be taken for a hole.
        if _TOKEN.search(rendered):
            return
        ending = self._ending(b"".join(layout.data[hole.start : hole.stop] for hole in layout.apart))
        pieces = _TOKEN.split(self._render(_probe(layout.outline, layout.holes)).removesuffix(ending))
        numbers = list(map(int, pieces[1::2]))
        if not numbers or len(set(numbers)) < len(numbers) or max(numbers) >= len(layout.holes):
            return
        template = b"%b".join(piece.replace(b"%", b"%%") for piece in pieces[::2]) + b"%b"
        fill = _filler(template, [layout.holes[number] for number in numbers], layout.apart, self._ending)
        if fill(layout.data) == rendered:
            self._fillers.add(layout, fill)


def _probe(outline: Outline, holes: list[Hole]) -> bytes:
    """Encode the message with a token in each hole."""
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
    """Return a function that fills the template. It gives None if a string needs escapes, or a number is not finite."""
    by_kind = sorted(holes)
    in_order = itemgetter(*map(by_kind.index, holes), -1)
    texts, doubles, integers, blobs = (_hole_reader(it for it in by_kind if it.kind == kind) for kind in _TOKEN_FIELDS)
    rest = _hole_reader(apart)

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


def _hole_reader(holes: Iterable[Hole]) -> Callable[[bytes], Values] | None:
    struct_format, at = "", 0
    for kind, start, stop in holes:
        struct_format += f"{start - at}x" + ("d" if kind == DOUBLE else f"{stop - start}s")
        at = stop
    return Struct(f"<{struct_format}").unpack_from if struct_format else None


class FieldExtractor:
    """Checks messages of type `kind`, and reads the named fields of their `view`.

    `names` are two or more fields, each of bytes, a double, an enum or a bool, and may lead into inner messages, as
    `update.uuid` does. An inner message itself is given as its bytes.
    One that ends in `?` gives None if its field is absent. A repeated field is given as a tuple.
    `statuses.timestamp` stands for a double in the items of a repeated field, and gives those that are set.
    """

    def __init__(self, kind: Any, view: Any, check: Callable[[Any, bytes], bytes], *names: str) -> None:
        self._kind, self._view, self._check = kind, view, check
        self._fields = [_fields_to(kind.DESCRIPTOR, name.removesuffix("?")) for name in names]
        self._optional = [at for at, name in enumerate(names) if name.endswith("?")]
        self._lists = [at for at, fields in enumerate(self._fields) if is_repeated(fields[0])]
        paths = [tuple(it.name for it in (fields[:1] if is_repeated(fields[0]) else fields)) for fields in self._fields]
        self._messages = [
            at for at, it in enumerate(paths) if _fields_to(view.DESCRIPTOR, ".".join(it))[-1].message_type
        ]
        # Reaching an inner message costs more than reading a field, so each is reached once.
        self._owners, self._names = list({path[:-1] for path in paths}), [path[-1] for path in paths]
        self._owner_of_each = itemgetter(*(self._owners.index(path[:-1]) for path in paths))
        self._readers: LayoutCache[Callable[[bytes], Values]] = LayoutCache()

    def extract(self, data: bytes) -> tuple[bytes, Values]:
        """Return the checked bytes, and the values of the fields."""
        if read := self._readers.find(data):
            return data, read(data)
        values = self._parse(checked := self._check(self._kind, data))
        if checked == data and self._readers.wants(data):
            layout = MessageLayout(self._kind.DESCRIPTOR, data)
            self._readers.add(layout, self._make_reader(layout, values))
        return checked, values

    def _parse(self, checked: bytes) -> Values:
        message = self._view.FromString(checked)
        owners = self._owner_of_each([reduce(getattr, path, message) for path in self._owners])
        values = list(map(getattr, owners, self._names))
        for at in self._messages:
            values[at] = values[at].SerializeToString()
        for at in self._lists:
            outer, *inner = self._fields[at]
            if inner:
                items, name = map(GetMessageClass(outer.message_type).FromString, values[at]), inner[0].name
                values[at] = [getattr(item, name) for item in items if item.HasField(name)]
            values[at] = tuple(values[at][:])
        for at in self._optional:
            if not owners[at].HasField(self._names[at]):
                values[at] = None
        return tuple(values)

    def _make_reader(self, layout: MessageLayout, values: Values) -> Callable[[bytes], Values]:
        """Enums, bools and absent fields are part of the layout, so they keep what they have in `values`."""
        paths = [tuple(it.number for it in fields) for fields in self._fields]
        types = {path: fields[-1].type for path, fields in zip(paths, self._fields, strict=True)}
        spans = [it for it in layout.spans if types.get(it[0]) not in (None, Field.TYPE_ENUM, Field.TYPE_BOOL)]
        # One struct cannot read both a message and fields in it, so a second one reads such messages.
        outer_paths = {path[:length] for path in paths for length in range(len(path))}
        around = [it for it in spans if it[0] in outer_paths]
        inner = [it for it in spans if it[0] not in outer_paths]
        found = [path for path, _, _ in inner + around]
        kinds = {path: DOUBLE if declared == Field.TYPE_DOUBLE else BLOB for path, declared in types.items()}
        unpack = _hole_reader(Hole(kinds[path], start, stop) for path, start, stop in inner) or (lambda data: ())
        unpack_around = _hole_reader(Hole(BLOB, start, stop) for _, start, stop in around)
        places: list[int | slice] = []
        for at, (path, fields) in enumerate(zip(paths, self._fields, strict=True), len(found)):
            first = found.index(path) if path in found else at
            is_list = is_repeated(fields[0]) and first != at
            places.append(slice(first, first + found.count(path)) if is_list else first)
        in_order = itemgetter(*places)
        if unpack_around:
            return lambda data: in_order(unpack(data) + unpack_around(data) + values)
        return lambda data: in_order(unpack(data) + values)


def _fields_to(descriptor: Any, dotted_name: str) -> list[Any]:
    fields = []
    for name in dotted_name.split("."):
        fields.append(descriptor.fields_by_name[name])
        descriptor = fields[-1].message_type
    return fields
