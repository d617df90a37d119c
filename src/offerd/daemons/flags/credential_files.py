"""The files that hold secrets. The flags have only the path, so no secret is in the state."""

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import structlog

from offerd.daemons.flags.common import FlagError
from offerd.model.access.credentials import Credential, parse_credential, parse_credentials
from offerd.model.errors import InvalidError
from offerd.store.flag_files import describe_file, read_text

T = TypeVar("T")

log = structlog.get_logger()


def read_credentials(file: Path, flag: str = "--credentials") -> dict[str, Credential]:
    return _read(flag, file, parse_credentials)


def read_credential(file: Path) -> Credential:
    return _read("--credential", file, parse_credential)


def read_key(file: Path) -> bytes:
    """Read --jwt_secret_key, which may hold any bytes."""
    try:
        key = file.read_bytes()
    except OSError as error:  # What was given may be the key itself, which in base64 looks like a path.
        raise FlagError(f"Cannot read the file that --jwt_secret_key names: {error.strerror}.") from None
    if not key.strip():
        raise FlagError(f"--jwt_secret_key={file} is empty. Fill it with 32 random bytes or more.")
    warn_if_exposed("--jwt_secret_key", file)
    return key


def _read(flag: str, file: Path, parse: Callable[[str], T]) -> T:
    try:
        parsed = parse(read_text(file))
    except OSError as error:
        remedy = "" if os.path.lexists(file) else f" {flag} takes the path of a file, and not what the file holds."
        raise FlagError(f"Cannot read {describe_file(flag, file)}: {error.strerror}.{remedy}") from None
    except (ValueError, InvalidError) as error:
        raise FlagError(f"Bad {describe_file(flag, file)}: {error}.") from None
    warn_if_exposed(flag, file)
    return parsed


def warn_if_exposed(flag: str, file: Path) -> None:
    if file.stat().st_mode & stat.S_IRWXO:
        log.warning("other users can reach the secrets; run chmod o-rwx on the file", flag=flag, file=str(file))
