"""A store's tables as one file: JSON, in gzip for its checksum. Values and keys are in base64."""

import gzip
import os
import tempfile
import zlib
from pathlib import Path
from typing import Literal

import msgspec

from offerd.store.group_commit import StoreError, Tables, check_format
from offerd.store.replacing import refuse_special_file

FORMAT_VERSION = 2  # Version 1 has the same form, and lacks only some tables.


class _Header(msgspec.Struct):
    kind: Literal["offerd registry"]
    format: int


class _Backup(_Header):
    tables: dict[str, list[tuple[bytes, bytes]]]


def write_backup(path: Path, tables: Tables) -> None:
    """Write atomically, so that an earlier file of that name stays whole until the new one is complete."""
    backup = _Backup("offerd registry", FORMAT_VERSION, {name: sorted(rows.items()) for name, rows in tables.items()})
    try:
        if path.is_symlink():  # Such as /dev/stdout.
            raise OSError(0, "It is a link, and would be replaced. Name a plain file")
        refuse_special_file(path)
        descriptor, name = tempfile.mkstemp(dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as draft:
                draft.write(gzip.compress(msgspec.json.encode(backup), 6))
            _sync(Path(name))
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)
        _sync(path.parent)
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror}.") from None


def read_backup(path: Path) -> Tables:
    try:
        text = gzip.decompress(path.read_bytes())
        check_format(path, msgspec.json.decode(text, type=_Header).format, FORMAT_VERSION)
        return {name: dict(rows) for name, rows in msgspec.json.decode(text, type=_Backup).tables.items()}
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise StoreError(f"{path} is damaged, or is no backup of a registry: {error}.") from None
    except OSError as error:
        raise StoreError(f"Cannot read {path}: {error.strerror}.") from None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
