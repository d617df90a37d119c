"""Logs as a terminal shows them."""

import random

import pytest

from offerd.master.views.terminal import HEIGHT, WIDTH, Span, render
from offerd.wire.steps import finish

LONG = "x" * 130_000


def part_of(data, offset=0, may_skip=False):
    return finish(render(data, offset, offset + len(data), may_skip=may_skip))


def text_of(part):
    return "\n".join("".join(span.text for span in row or ()) for row in part.rows)


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("one\r\ntwo\r\n", "one\ntwo\n"),
        ("\r 10%\r 50%\r100%\ndone", "100%\ndone"),
        ("10%\r50%\r", "50%"),
        ("abcdef\rXY", "XYcdef"),
        ("abcdef\r\x1b[KXY", "XY"),
        ("abcdef\x1b[2K\x1b[1GXY", "XY"),
        ("work |\b/\b-", "work -"),
        ("a 1\nb 1\n\x1b[2Aa 2\nb 2\n", "a 2\nb 2\n"),
        ("a 1\nb 1\n\x1b[2A\x1b[2Ka 2\r\x1b[2Bend", "a 2\nb 1\nend"),
        ("a\nb\nc\x1b[2F\x1b[Jd", "d\n\n"),
        ("before\n\x1b[2J\x1b[Hafter", "before\nafter"),
        ("a\0b\x07c\td", "abc\td"),
        ("\x1b]0;title\x07a\x1b]8;;http://x\x1b\\link\x1b]8;;\x1b\\ \x1b[?25l\x1b(Bb", "alink b"),
        (f"\x1b[{'1' * 5000}mok", "ok"),
        (f"{LONG}\nError", f"{LONG}\nError"),
    ],
    ids=lambda it: repr(it[:20]),
)
def test_what_is_left_on_the_screen(written, shown):
    assert text_of(part_of(written.encode())) == shown


def test_a_style_lasts_through_lines_and_redrawing():
    rows = part_of(b"\x1b[1;31m10%\r50%\nred\x1b[0m plain \x1b[48;2;1;2;3mlast").rows
    assert rows[0] == [Span("50%", ("bold",), "#800000")]
    assert rows[1] == [Span("red", ("bold",), "#800000"), Span(" plain "), Span("last", background="#010203")]


@pytest.mark.parametrize("unfinished", [b"\x1b", b"\x1b[3", b"\x1b]0;ti", "ü".encode()[:1]])
def test_what_is_half_written_is_left_for_the_next_part(unfinished):
    part = part_of(b"ok" + unfinished, 10)
    assert (part.start, part.end, text_of(part)) == (10, 12, "ok")


def test_a_part_says_how_it_joins_the_one_before():
    assert [part_of(it).appends for it in (b"more\n", b"\r\nnext", b"\r50%")] == [True, True, False]
    part = part_of(b"\b\b/ ok")
    assert (part.appends, part.backspaces, text_of(part)) == (True, 2, "/ ok")
    part = part_of(b"\x1b[2Aa 2\r\x1b[2B")
    assert (part.top, part.rows, part.row) == (-2, [[Span("a 2")], None, None], 0)
    cut = (b"alf\nwhole\n", b"1m50%\r60%", "üü".encode()[1:], b"the end\n")
    assert [text_of(part_of(it, 5, may_skip=True)) for it in cut] == ["whole\n", "60%", "ü", "the end\n"]


def test_only_a_file_that_is_mostly_not_text_is_binary():
    texts = (b"a\0b", bytes(5000) + b"after a crash\n", "café\n".encode("latin-1") * 500)
    assert not any(part_of(it).is_binary for it in texts)
    assert part_of(random.Random(1).randbytes(2000)).is_binary


def test_any_codes_give_a_screen_of_bounded_size():
    draw = random.Random(2)
    words = [*(f"\x1b[{n}{code}" for n in ("", 1, 2, 9999) for code in "ABCDEFGHJKm"), *"\x1b[];:38x\r\n\b\0"]
    for _ in range(200):
        data = "".join(draw.choices(words, k=100)).encode()
        lines = text_of(part_of(data)).split("\n")
        assert len(lines) <= 2 * HEIGHT + 100
        assert max(map(len, lines)) <= WIDTH + len(data)
        assert "\x1b" not in "".join(lines)
