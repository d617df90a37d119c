"""Tables and JSON. On a terminal a table fits its width; anywhere else it is whole, and plain."""

import os
import sys
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

GAP = "  "
# To fit a table, columns are cut to `ROOMY_WIDTH`, then spare ones are dropped, then the rest are cut to `LEAST_WIDTH`.
ROOMY_WIDTH, LEAST_WIDTH = 20, 8

_BOLD, _RED, _GREEN, _YELLOW = "1", "31", "32", "33"
_STATE_COLOURS = {
    **dict.fromkeys(("running", "active", "succeeded", "healthy"), _GREEN),
    **dict.fromkeys(("staging", "starting", "killing", "draining", "drained", "deactivated", "inactive"), _YELLOW),
    **dict.fromkeys(("waiting", "updating", "stopping", "removing", "skipped", "preempted"), _YELLOW),
    **dict.fromkeys(("failing", "missed", "gone"), _RED),
    **dict.fromkeys(("failed", "error", "lost", "dropped", "unreachable", "disconnected", "unhealthy"), _RED),
}


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor, start a line or reverse the text."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(text: str) -> None:
    print(printable(text), flush=True)


def note(text: str) -> None:
    """Print a remark on stderr, where a program that reads the output does not see it."""
    sys.stdout.flush()
    print(printable(text), file=sys.stderr)


def print_json(value: object) -> None:
    import json

    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2 if sys.stdout.isatty() else None))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one item's fields, each on a line. Empty ones are left out."""
    print_table((), [(name, str(value)) for name, value in fields.items() if value not in (None, "")])


def print_table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str | None]],
    *,
    spare: Sequence[str] | None = None,
    file: TextIO | None = None,
    indent: str = "",
) -> None:
    """`spare` lists the columns that a narrow terminal drops, in order. Without it, no column is dropped or cut."""
    file = file or sys.stdout
    lines = [list(headings)] * bool(headings) + [[printable(cell or "-") for cell in row] for row in rows]
    widths = dict(enumerate(max(map(_width, column)) for column in zip(*lines, strict=True)))
    if file.isatty() and spare is not None:
        widths = _fit(headings, widths, spare, int(os.get_terminal_size(file.fileno()).columns or 80))
    has_colour = file.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for number, line in enumerate(lines):
        cells = []
        for place, width in widths.items():
            text = _cut(line[place], width)
            colour = has_colour and headings and _colour(headings[place], text, is_heading=not number)
            cells.append((f"\x1b[{colour}m{text}\x1b[0m" if colour else text) + " " * (width - _width(text)))
        file.write(indent + GAP.join(cells).rstrip() + "\n")


def _colour(heading: str, text: str, is_heading: bool) -> str | None:
    return _BOLD if is_heading else _STATE_COLOURS.get(text) if heading == "STATE" else None


def _fit(headings: Sequence[str], natural: dict[int, int], spare: Sequence[str], room: int) -> dict[int, int]:
    """The width of each column that is kept. The first column and IDs are never cut, since users type them in."""
    whole = {place for place, heading in enumerate(headings) if not place or heading == "ID"}

    def capped(cap: int) -> dict[int, int]:
        return {place: width if place in whole else min(width, cap) for place, width in natural.items()}

    def fits(cap: int) -> bool:
        return sum(capped(cap).values()) + len(GAP) * (len(natural) - 1) <= room

    for heading in spare:
        if heading in headings and not fits(ROOMY_WIDTH):
            del natural[headings.index(heading)]
    return capped(next(filter(fits, range(room, LEAST_WIDTH, -1)), LEAST_WIDTH))


def _cut(text: str, width: int) -> str:
    if _width(text) <= width:
        return text
    text = text[: width - 1]
    while _width(text) >= width:
        text = text[:-1]
    return text + "…"


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_letter_width, text))


def _letter_width(letter: str) -> int:
    return 0 if unicodedata.category(letter) in ("Mn", "Me") else 1 + (unicodedata.east_asian_width(letter) in "WF")
