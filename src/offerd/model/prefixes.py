"""When the start of an ID or a name may stand for the whole."""

import re

# A word that ends in a serial number, as in `job.7` or `node12`. Longer runs of digits are parts of random IDs.
_NUMBERED_WORD = re.compile(r"(?<![0-9A-Za-z])[A-Za-z]*([0-9]{2,7})(?![0-9A-Za-z])")


def is_start_of(text: str, whole: str) -> bool:
    """`node1` is not the start of `node10`: it is the whole name of another, which may have been removed."""
    if not whole.startswith(text):
        return False
    return not any(word.start(1) < len(text) < word.end(1) for word in _NUMBERED_WORD.finditer(whole))
