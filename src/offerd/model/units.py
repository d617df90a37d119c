"""Amounts, lengths of time and priorities, as users type and read them: `cpus:4;mem:2G` and `1h30m`."""

import re
from collections.abc import Mapping

from offerd.model import parsers

IN_MEGABYTES = ("mem", "disk")
LONGEST_SECONDS = 100 * 365 * 86400.0
MAX_PRIORITY = 2**31 - 1  # The lowest is the negative of this.

_USUAL_ORDER = {name: place for place, name in enumerate(("cpus", "gpus", "mem", "disk", "ports"))}
_SIZE_UNITS = (("T", 1 << 20), ("G", 1 << 10))
# Patterns, and not compiled ones, since every command imports this module and few parse a time.
_CLOCK = r"(?:(\d{1,5})(?:-| days?,? ))?(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d+)?)"
_PART = r"[\d.]+\s*[a-z]+\s*"
_WORDS = r"(s)econds?|(m)inutes?|(h)ours?"


def number(value: float) -> str:
    return f"{value:.15g}"


def size(megabytes: float, *, exact: bool = False) -> str:
    """A size such as `1.5G`. With `exact`, nothing is rounded off, so the text can be typed back in."""
    for unit, factor in _SIZE_UNITS:
        if megabytes >= factor and not (exact and megabytes * 4 % factor):
            return number(round(megabytes / factor, 2 if exact else 1)) + unit
    return f"{number(megabytes)}M" if megabytes else "0"


def amount(name: str, value: float | str, *, exact: bool = False) -> str:
    if isinstance(value, str):
        return value.replace(" ", "")
    return size(value, exact=exact) if name in IN_MEGABYTES else number(value)


def amounts(by_name: Mapping[str, float | str], *, exact: bool = False) -> str:
    return ";".join(f"{name}:{amount(name, by_name[name], exact=exact)}" for name in in_order(by_name))


def in_order(by_name: Mapping[str, object]) -> list[str]:
    return sorted(by_name, key=lambda name: (_USUAL_ORDER.get(name, len(_USUAL_ORDER)), name))


def format_time(seconds: float) -> str:
    """Write a length of time in its two largest units, such as `1h30m`."""
    if seconds < 9.95:
        return f"{round(seconds, 1 if seconds >= 1 else 3):g}s"
    for whole_seconds, large, part, small in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        whole, rest = divmod(round(seconds / part), whole_seconds // part)
        if whole:
            return f"{whole}{large}" + f"{rest}{small}" * bool(rest)
    return f"{seconds:.0f}s"


def parse_time(text: str) -> float:
    """Return the seconds of `90`, `10m`, `1h30m`, `1:30:00` or `2-01:30:00`, or raise `ValueError`."""
    try:
        if not text[-1:].isalpha() and ":" not in text:
            return parsers.number(0, LONGEST_SECONDS)(text)
        if clock := re.fullmatch(_CLOCK, text):
            days, hours, minutes, rest = (float(part or 0) for part in clock.groups())
            return ((days * 24 + hours) * 60 + minutes) * 60 + rest
        short = re.sub(_WORDS, lambda word: word[word.lastindex or 0], text.lower())
        if "".join(parts := re.findall(_PART, short)) == short:
            return sum(parsers.duration(part.strip()) for part in parts)
    except ValueError:
        pass
    raise ValueError("expected a time such as 90 (seconds), 10m, 1h30m, 2d or 1:30:00")


def parse_time_limit(text: str) -> float:
    if not 0.001 <= (seconds := parse_time(text)) <= LONGEST_SECONDS:
        raise ValueError("expected a time above zero and under 100 years")
    return seconds


parse_priority = parsers.integer(-MAX_PRIORITY, MAX_PRIORITY)
