"""Reading input files as text."""

import gzip
import json
import zlib
from pathlib import Path

from offerd.model.errors import InvalidError

MAX_BYTES = 512 * 2**20


def read_text(file: Path) -> str:
    """Return the text with every line end as a newline. A file whose name ends in `.gz` is unpacked."""
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidError(f"{file}: it is not a whole gzip file ({error}). Copy it again, or unpack it.") from None
    except OSError as error:
        raise InvalidError(f"Cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InvalidError(f"{file}: it has more than {MAX_BYTES >> 20} MB. Cut it down to a shorter time.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if data.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise InvalidError(f"{file}: it is a workbook or an archive. Save it as CSV.") from None
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
