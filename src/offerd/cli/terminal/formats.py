"""Amounts, times and states, as people read them."""

import time
from collections.abc import Mapping, Sequence

MAX_NAMED = 5

_SIZED = ("mem", "disk")
_USUAL_ORDER = {name: place for place, name in enumerate(("cpus", "gpus", "mem", "disk", "ports"))}
_SIZE_UNITS = (("T", 1 << 20), ("G", 1 << 10))
_TIME_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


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
    return size(value, exact=exact) if name in _SIZED else number(value)


def amounts(by_name: Mapping[str, float | str], *, exact: bool = False) -> str:
    return ";".join(f"{name}:{amount(name, by_name[name], exact=exact)}" for name in in_order(by_name))


def in_order(by_name: Mapping[str, object]) -> list[str]:
    return sorted(by_name, key=lambda name: (_USUAL_ORDER.get(name, len(_USUAL_ORDER)), name))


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


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED:,} more" * (len(names) > MAX_NAMED)
