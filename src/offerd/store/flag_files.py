"""Files that a flag or a setting names."""

import os
import re
from pathlib import Path

from offerd.model.parsers import MEGABYTE

_PLAIN_PATH = re.compile(r"(/[\w.@-]{1,40})+")
MAX_FILE_BYTES = 16 * MEGABYTE


def path(text: str) -> Path:
    """Parse a flag as an absolute path. `file://` names the file here, and is not replaced by the file's contents."""
    if not (name := text.removeprefix("file://")):
        raise ValueError("expected a path")
    return Path(name).absolute()


def is_plainly_a_path(file: Path) -> bool:
    """Whether an error may quote the file's name. What was given in place of a path may be a secret."""
    return bool(file.parent != Path.cwd() and _PLAIN_PATH.fullmatch(str(file))) or os.path.lexists(file)


def describe_file(flag: str, file: Path) -> str:
    return f"{flag}={file}" if is_plainly_a_path(file) else f"the file that {flag} names"


def read_text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES >> 20} MB")
    return text
