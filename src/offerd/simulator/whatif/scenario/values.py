"""Parsers for the values in scenarios and traces. Each takes text, and raises `ValueError` with what it expected."""

import math
import re
from collections.abc import Callable

from offerd.client import Constraint
from offerd.model import parsers
from offerd.model.resources.algebra import MAX_SCALAR
from offerd.simulator.whatif.model import IN_MEGABYTES, MAX_TASKS

LONGEST = 100 * 365 * 86400.0

_CLOCK = re.compile(r"(?:(\d{1,5})(?:-| days?,? ))?(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_PART = re.compile(r"[\d.]+\s*[a-z]+\s*")
_WORDS = re.compile(r"(s)econds?|(m)inutes?|(h)ours?")

amount = parsers.number(0, MAX_SCALAR)
task_count = parsers.integer(1, MAX_TASKS)
_plain_seconds = parsers.number(0, LONGEST)


def seconds(text: str) -> float:
    """Parse `90`, `10m`, `1h30m`, `1:30:00` or `2-01:30:00`."""
    try:
        if not text[-1:].isalpha() and ":" not in text:
            return _plain_seconds(text)
        if clock := _CLOCK.fullmatch(text):
            days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + rest
        short = _WORDS.sub(lambda word: word[word.lastindex or 0], text.lower())
        if "".join(parts := _PART.findall(short)) == short:
            return sum(parsers.duration(part.strip()) for part in parts)
    except ValueError:
        pass
    raise ValueError("expected a time such as 90 (seconds), 10m, 1h30m, 2d or 1:30:00")


def lifetime(text: str) -> float:
    return math.inf if text.lower() == "forever" else seconds(text)


def megabytes(text: str) -> float:
    try:
        return parsers.byte_size(text, "mb") / parsers.MEGABYTE if text[-1:].isalpha() else amount(text)
    except ValueError:
        raise ValueError("expected a size such as 512 (megabytes) or 2G") from None


def size_of(resource: str) -> Callable[[str], float]:
    return megabytes if resource in IN_MEGABYTES else amount


def name(text: str) -> str:
    if not text or _CONTROL.search(text):
        raise ValueError("expected a name without control characters")
    return text


def yes_or_no(text: str) -> bool:
    if (word := text.lower()) not in ("true", "yes", "y", "1", "false", "no", "n", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "y", "1")


def constraints(text: str) -> tuple[Constraint, ...]:
    """Parse `rack=r1;kind!=spot`."""
    return tuple(Constraint.parse(name(part.strip())) for part in re.split("[;,]", text) if part.strip())
