"""Amounts, times and states, as people read them."""

import time
from collections.abc import Sequence

from offerd.model.listings.records import Label
from offerd.model.units import amount as amount
from offerd.model.units import amounts as amounts
from offerd.model.units import in_order as in_order
from offerd.model.units import number as number
from offerd.model.units import size as size

MAX_NAMED = 5

_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def percent(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def age(since: float | None) -> str:
    if since is None:
        return ""
    seconds = max(time.time() - since, 0)
    return next(
        (f"{seconds // span:.0f}{unit}" for unit, span in _TIME_UNITS if seconds >= 2 * span), f"{seconds:.0f}s"
    )


def moment(when: float | None) -> str:
    """A timestamp in local time. One that is out of range, as an executor may report, is shown as a number."""
    try:
        return "" if when is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
    except (OverflowError, OSError, ValueError):
        return str(when)


def moment_and_age(when: float | None) -> str:
    return "" if when is None else f"{moment(when)} ({age(when)} ago)"


def word(constant: str | None) -> str:
    """`TASK_RUNNING` as `running`, and likewise for sources and reasons."""
    return (constant or "").partition("_")[2].lower()


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}{'s' * (how_many != 1)}"


def labels(pairs: Sequence[Label]) -> str:
    return ", ".join(f"{it.key}={it.value}" for it in pairs)


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
