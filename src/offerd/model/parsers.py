"""Parsers for durations, sizes and other values that users type. Each raises `ValueError` with what it expected."""

import ipaddress
import math
import re
from collections.abc import Callable

_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)")
_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 1e-3,
    **dict.fromkeys(("s", "sec", "secs"), 1),
    **dict.fromkeys(("m", "min", "mins"), 60),
    **dict.fromkeys(("h", "hr", "hrs"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 604800),
}
_PRINTED_UNITS = ("weeks", "days", "hrs", "mins", "secs", "ms", "us", "ns")
_BYTES = {"b": 1} | {
    prefix + suffix: 1024**power for power, prefix in enumerate("kmgt", start=1) for suffix in ("", "b", "ib")
}
_SIZED = re.compile(
    r"((?:^|;)[ \t]*(?:mem|disk)[ \t]*(?:\([^();]*\)[ \t]*)?:[ \t]*)"
    r"((?:\d+\.?\d*|\.\d+)[ \t]*([A-Za-z]+))(?=[ \t\r]*(?:;|$))",
    re.MULTILINE,
)
NANOSECONDS = 10**9  # In a second.
MEGABYTE = _BYTES["mb"]
_LARGEST = 2**63 - 1  # Mesos keeps nanoseconds and bytes in 64 bits.


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("expected true or false")
    return text.lower() in ("true", "1")


def duration(text: str) -> float:
    """Return the seconds of `5secs`, `100ms`, `1.5hrs` and the like."""
    match = _AMOUNT.fullmatch(text.lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError("expected a duration such as 100ms, 5secs, 10mins, 2hrs, 1days or 1weeks")
    seconds = float(match[1]) * _SECONDS[match[2]]
    if seconds * NANOSECONDS > _LARGEST:
        raise ValueError("expected a duration under 292 years")
    return seconds


def format_duration(seconds: float) -> str:
    """Write a duration as Mesos does, in the largest unit that gives a whole number: `5secs`, `15mins`."""
    nanoseconds = round(seconds * NANOSECONDS)
    sizes = {unit: round(_SECONDS[unit] * NANOSECONDS) for unit in _PRINTED_UNITS}
    whole = (f"{nanoseconds // size}{unit}" for unit, size in sizes.items() if nanoseconds % size == 0)
    return next(whole) if nanoseconds else "0ns"


def positive_duration(text: str) -> float:
    if not (seconds := duration(text)):
        raise ValueError("expected a duration above zero")
    return seconds


def byte_size(text: str, default_unit: str = "") -> int:
    """Return the bytes of `512MB`, `2G` and the like. As in Mesos, a kilobyte has 1,024 bytes."""
    match = _AMOUNT.fullmatch(text.lower())
    if not match or (unit := match[2] or default_unit) not in _BYTES:
        raise ValueError("expected a size such as 512MB or 2GB")
    if (size := float(match[1]) * _BYTES[unit]) > _LARGEST:
        raise ValueError("expected a size under 8 million TB")
    return round(size)


def with_megabytes(resources: str) -> str:
    """Rewrite sizes such as `mem:2G`, in a list of resources, as plain numbers of megabytes."""

    def convert(match: re.Match[str]) -> str:
        return f"{match[1]}{byte_size(match[2]) / MEGABYTE:.3f}" if match[3].lower() in _BYTES else match[0]

    return _SIZED.sub(convert, resources)


def integer(lowest: int = 0, highest: int = _LARGEST) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]{1,20}", text) or not lowest <= int(text) <= highest:
            bounds = f"of at least {lowest}" if highest == _LARGEST else f"from {lowest} to {highest}"
            raise ValueError(f"expected a whole number {bounds}")
        return int(text)

    return parse


def number(lowest: float = 0, highest: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and lowest <= value <= highest):
            bounds = f"of at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise ValueError(f"expected a number {bounds}")
        return value

    return parse


def choice(*allowed: str) -> Callable[[str], str]:
    """Return a parser that takes one of `allowed`, in any letter case."""
    by_lower_case = {name.lower(): name for name in allowed}

    def parse(text: str) -> str:
        if text.lower() not in by_lower_case:
            raise ValueError(f"expected one of {', '.join(allowed)}")
        return by_lower_case[text.lower()]

    return parse


def names(text: str) -> tuple[str, ...]:
    """Split a list at commas or line ends."""
    return tuple(filter(None, (name.strip() for name in re.split(r"[,\n]", text))))


def ip_address(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise ValueError("expected an IPv4 address such as 127.0.0.1") from None


port_number = integer(0, 65535)
