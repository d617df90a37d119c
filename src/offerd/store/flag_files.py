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


def describe_file(flag: str, file: Path) -> str:
    """Name a flag's file in an error. A value that is not plainly a path is left out, since it may be a secret."""
    is_plainly_a_path = file.parent != Path.cwd() and _PLAIN_PATH.fullmatch(str(file))
    return f"{flag}={file}" if is_plainly_a_path or os.path.lexists(file) else f"the file that {flag} names"


def read_text(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(MAX_FILE_BYTES + 1)
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES >> 20} MB")
    return text
