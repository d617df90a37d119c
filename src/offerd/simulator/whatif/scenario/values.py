"""Parsers for the values in scenarios and traces. Each takes text, and raises `ValueError` with what it expected."""

import math
import re
from collections.abc import Callable
from typing import Any

from offerd.client import Constraint
from offerd.model import parsers
from offerd.model.resources.algebra import MAX_SCALAR
from offerd.model.units import IN_MEGABYTES, parse_priority, parse_time, parse_time_limit
from offerd.simulator.whatif.model import MAX_TASKS

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

amount = parsers.number(0, MAX_SCALAR)
task_count = parsers.integer(1, MAX_TASKS)


def lifetime(text: str) -> float:
    return math.inf if text.lower() == "forever" else parse_time(text)


def time_limit(text: str) -> float:
    return math.inf if text.lower() in ("none", "unlimited", "forever") else parse_time_limit(text)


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


TERMS: dict[str, Callable[[str], Any]] = {
    "time_limit": time_limit,
    "priority": parse_priority,
    "preemptible": yes_or_no,
    "spread": name,
}
