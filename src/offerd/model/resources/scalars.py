"""A scalar is a whole number of thousandths, which is Mesos's precision. Only messages and text have floats."""

from offerd.model.errors import InvalidError

UNIT = 1000
MAX_SCALAR = 1e12  # In thousandths, this is still exact as a float.


def to_thousandths(value: float) -> int:
    if not 0 <= value <= MAX_SCALAR:  # NaN fails too.
        raise InvalidError(f"Invalid scalar value {value}: it must be a number from 0 to {MAX_SCALAR:g}")
    return int(value * UNIT + 0.5)


def to_float(thousandths: int) -> float:
    return thousandths / UNIT


def format_scalar(thousandths: int) -> str:
    whole, part = divmod(thousandths, UNIT)
    return f"{whole}.{part:03}".rstrip("0").rstrip(".")
