"""The rules for IDs, which become names of folders on an agent, and for abbreviating and sorting names."""

import re

from offerd.model.errors import InvalidError

MAX_ID_BYTES = 255
UUID_BYTES = 16

_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f/\\\ufffd]")


def validate_id(value: bytes) -> None:
    if not value:
        raise InvalidError("ID must not be empty")
    if len(value) > MAX_ID_BYTES:
        raise InvalidError(f"ID must not be greater than {MAX_ID_BYTES} characters")
    if value in (b".", b".."):
        raise InvalidError(f"'{value.decode()}' is disallowed")
    if _FORBIDDEN.search(text := value.decode(errors="replace")):
        raise InvalidError(
            f"{text!r} contains invalid characters: an ID is UTF-8 without slashes or control characters"
        )


# A word that ends in a serial number, as in `job.7` or `node12`. Longer runs of digits are parts of random IDs.
_NUMBERED_WORD = re.compile(r"(?<![0-9A-Za-z])[A-Za-z]*([0-9]{2,7})(?![0-9A-Za-z])")
_DIGITS = re.compile(r"[0-9]+")


def natural_key(name: str) -> str:
    """A key that sorts `node2` before `node10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def is_start_of(text: str, whole: str) -> bool:
    """Whether `text` abbreviates `whole`. `node1` does not abbreviate `node10`, since it may name a removed agent."""
    if not whole.startswith(text):
        return False
    return not any(word.start(1) < len(text) < word.end(1) for word in _NUMBERED_WORD.finditer(whole))
