"""A part of a log, as a terminal would show it. rich reads the escape codes, except for those that move the cursor.

The screen has no right edge and is never cleared, so that nothing but a redrawn line is lost.
"""

import codecs
import re
from functools import lru_cache
from itertools import groupby
from typing import TypeAlias

from msgspec import Struct
from rich.ansi import AnsiDecoder
from rich.style import Style

from offerd.wire.steps import Steps

# How far the cursor can be moved into space that has no text.
HEIGHT, WIDTH = 100, 200
TOKENS_PER_STEP = 200
SEAM_BYTES = 1024  # How far into a part the start of a line is looked for.

_TOKEN = re.compile(
    r"\x1b\[(?P<count>[0-9]{0,4})(?P<move>[A-GJK])|(?P<key>[\n\r\x08])"
    r"|\x1b\][^\x07\x1b\n]*|\x1b\[[0-?]{100,}.?"  # Titles, links, and numbers too long to parse are left out.
    r"|(?P<text>\x1b[^\0-\x08\n-\x1f]*|[^\0-\x08\n-\x1f]+)"
)
_UNFINISHED_ESCAPE = re.compile(rb"\x1b(\[[0-?]{0,99}|\][^\x07\x1b\n]{0,999}|\()?\Z")
_SEAMS = (re.compile(rb"(?<=\n)"), re.compile(rb"[\r\x1b]"), re.compile(rb"[^\x80-\xbf]"))
_NOT_TEXT = bytes([*range(1, 7), *range(16, 27), *range(28, 32)])
_FONTS = ("bold", "dim", "italic", "underline", "strike", "reverse")


class Span(Struct, omit_defaults=True):
    text: str
    fonts: tuple[str, ...] = ()
    color: str | None = None
    background: str | None = None


class Part(Struct):
    """Rows are counted from the one in which the cursor was at `start`."""

    start: int
    end: int
    size: int  # Of the whole file.
    is_binary: bool
    top: int  # The number of the first of `rows`. It is negative if the part redraws earlier lines.
    rows: list[list[Span] | None]  # None for a row that was not written to.
    appends: bool  # Whether row 0 goes on where the text before it stopped, and does not replace it.
    backspaces: int  # If so, how many letters of that text it takes back first.
    row: int  # Where the cursor is at `end`.
    column: int


_Row: TypeAlias = tuple[list[str], list[Style]]


def render(data: bytes, offset: int, size: int, *, may_skip: bool) -> Steps[Part]:
    """Render `data`, which is at `offset` of its file. The part ends before an unfinished character or escape code.

    With `may_skip` it also starts at a line, or at least at a character.
    """
    seams = (seam.search(data, 0, min(SEAM_BYTES, len(data) - 1)) for seam in _SEAMS) if may_skip and offset else ()
    first = next((found.start() for found in seams if found), 0)
    unfinished = _UNFINISHED_ESCAPE.search(data, max(first, len(data) - SEAM_BYTES))
    text, length = codecs.utf_8_decode(data[first : unfinished.start() if unfinished else None], "replace", False)
    screen = _Screen()
    for number, token in enumerate(_TOKEN.finditer(text), 1):
        if token["text"]:
            screen.write(token["text"])
        elif token["key"] or token["move"]:
            screen.move(token["key"] or token["move"], int(token["count"] or 0))
        if number % TOKENS_PER_STEP == 0:
            yield None
    rows: list[list[Span] | None] = []
    for number in range(top := min(0, screen.row, *screen.rows), screen.bottom + 1):
        rows.append(_spans(screen.rows[number]) if number in screen.rows else None)
        if number % TOKENS_PER_STEP == 0:
            yield None
    # Text has hardly any of these bytes, and a tenth of random bytes are such. NULs are also what a crash leaves.
    is_binary = (len(data) - len(data.translate(None, _NOT_TEXT))) * 30 > len(data) - data.count(0) + 100
    start = offset + first
    joint, cursor = (screen.appends, screen.backspaces), (screen.row, screen.column)
    return Part(start, start + length, size, is_binary, top, rows, *joint, *cursor)


class _Screen:
    def __init__(self) -> None:
        self.rows: dict[int, _Row] = {}
        self.row = self.column = self.bottom = self.backspaces = 0
        self.appends = True
        self._has_moved, self._decoder = False, AnsiDecoder()

    def write(self, text: str) -> None:
        """`text` may begin with an escape code."""
        if text.startswith("\x1b"):
            text = self._decoder.decode_line(text).plain.replace("\x1b", "")
        if text:
            letters, styles = self._touch()
            gap, end = self.column - len(letters), self.column + len(text)
            letters += " " * gap
            styles += [Style.null()] * gap
            letters[self.column : end], styles[self.column : end] = text, [self._decoder.style] * len(text)
            self.column = end

    def move(self, code: str, count: int) -> None:
        """`code` is a control character, or the last letter of an escape code whose number is `count`."""
        steps, row, column = count or 1, self.row, self.column
        match code:
            case "J" | "K":
                self._erase(code, count)
                return
            case "\n":
                row, column = row + 1, 0
            case "\r" | "G":
                column = min(steps - 1, WIDTH)
            case "\x08" | "D" if not self._has_moved:
                if steps > column:  # Into the text before the part.
                    self.backspaces, self.rows[0] = self.backspaces + steps - column, ([], [])
                self.column = max(0, column - steps)
                return
            case "\x08" | "D":
                column = max(0, column - steps)
            case "C":
                column = max(column, min(column + steps, WIDTH))
            case "A" | "F":
                row = max(row - steps, self.bottom - HEIGHT)
            case "B" | "E":
                row = min(row + steps, max(self.bottom, HEIGHT))
        self.column = 0 if code in "EF" else column if row == self.row else min(column, WIDTH)
        self.row, self.bottom, self._has_moved = row, max(self.bottom, row), True

    def _erase(self, code: str, mode: int) -> None:
        """Erase the rest of the line and, for `J`, what is below. A `K` with another mode than 0 erases the line."""
        if mode and code == "J":
            return
        if mode:
            self.column, self._has_moved = min(self.column, WIDTH), True
        for cells in self._touch():
            del cells[0 if mode else self.column :]
        if code == "J":
            self.rows |= {below: ([], []) for below in range(self.row + 1, self.bottom + 1)}

    def _touch(self) -> _Row:
        self.appends &= not (self.row == 0 and self._has_moved)
        return self.rows.setdefault(self.row, ([], []))


def _spans(row: _Row) -> list[Span]:
    (letters, styles), spans, start = row, [], 0
    for style, run in groupby(styles):
        end = start + len(list(run))
        spans.append(Span("".join(letters[start:end]), *_looks(style)))
        start = end
    return spans


@lru_cache(maxsize=1024)
def _looks(style: Style) -> tuple[tuple[str, ...], str | None, str | None]:
    color, background = (
        it.get_truecolor().hex if it and not it.is_default else None for it in (style.color, style.bgcolor)
    )
    return tuple(it for it in _FONTS if getattr(style, it)), color, background
