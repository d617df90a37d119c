"""Durations as Mesos's messages and texts have them. The core counts in seconds."""

from offerd.wire.proto import mesos_pb2 as pb

NANOSECONDS = 10**9
_UNITS = {
    "weeks": 604800 * NANOSECONDS,
    "days": 86400 * NANOSECONDS,
    "hrs": 3600 * NANOSECONDS,
    "mins": 60 * NANOSECONDS,
    "secs": NANOSECONDS,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}


def seconds(duration: pb.DurationInfo) -> float:
    return max(duration.nanoseconds, 0) / NANOSECONDS


def format_duration(duration: float) -> str:
    """`5secs`, `15mins`: the largest unit that gives a whole number."""
    nanoseconds = round(duration * NANOSECONDS)
    whole = (f"{nanoseconds // size}{unit}" for unit, size in _UNITS.items() if nanoseconds % size == 0)
    return next(whole) if nanoseconds else "0ns"
