"""Files that a flag or a setting names."""

import os
import re
from pathlib import Path

from offerd.model.parsers import MEGABYTE

_PLAIN_PATH = re.compile(r"(/[\w.@-]{1,40})+")
MAX_FILE_BYTES = 16 * MEGABYTE


def path(text: str) -> Path:
    """An absolute path. With this parser `file://` names the file, and is not replaced by what it holds."""
    if not (name := text.removeprefix("file://")):
        raise ValueError("expected a path")
    return Path(name).absolute()


def describe_file(flag: str, file: Path) -> str:
    """A flag's file, for an error. A value that names no file and is not plainly a path may be the secret itself."""
    is_plainly_a_path = file.parent != Path.cwd() and _PLAIN_PATH.fullmatch(str(file))
    return f"{flag}={file}" if is_plainly_a_path or os.path.lexists(file) else f"the file that {flag} names"


def read_text(file: Path) -> str:
    """Of a file that a flag names."""
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES >> 20} MB")
    return text
