"""The folders of certificates and secrets that `offerd init-security` and `offerd join` write."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from offerd.daemons.flags.tls_sources import SECURITY_VERSION
from offerd.model.access.agent_logins import HOST_PATTERN
from offerd.model.errors import InvalidError
from offerd.model.parsers import names
from offerd.runtime.filesystem.trees import remove_tree

OPERATOR = "admin"
SECRET_BYTES = 32
VERSION_FILE = {"version": f"{SECURITY_VERSION}\n"}

_PUBLIC = ("ca.pem", "cert.pem")


def hosts(text: str) -> tuple[str, ...]:
    listed = tuple(host.removesuffix(".") for host in names(text.lower()))
    if not listed or not all(re.match(HOST_PATTERN, host) for host in listed):
        raise ValueError("expected names or IPv4 addresses without ports, separated by commas")
    return listed


def aliases(host: str) -> list[str]:
    """The names for a host's certificate. Daemons call each other by address, and local callers may use loopback."""
    try:
        addresses = [host] if re.fullmatch(r"[0-9.]+", host) else socket.gethostbyname_ex(host)[2]
        socket.inet_pton(socket.AF_INET, addresses[0])
    except (OSError, UnicodeError):
        raise InvalidError(f"Cannot find the address of {host!r}. Give its IPv4 address.") from None
    return list(dict.fromkeys([host, *addresses, "localhost", "127.0.0.1"]))


def new_credential(principal: str) -> str:
    return f"{principal} {secrets.token_hex(SECRET_BYTES)}\n"


def agent_secrets(principal: str, secret: str) -> dict[str, str]:
    """The files of an agent with an identity. No other machine has any of these secrets."""
    return VERSION_FILE | {
        "credential": f"{principal} {secret}\n",
        "http_credentials": new_credential(OPERATOR),
        "jwt_secret_key": secrets.token_hex(SECRET_BYTES),
    }


@contextlib.contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidError(f"Cannot use {error.filename}: {error.strerror}.") from None


def write_folder(folder: Path, files: Mapping[str, str]) -> None:
    """Create the folder with all its files, or replace each file in one step, since a daemon may be reading it.

    Others may enter the folder, since executors read `ca.pem`.
    """
    if not (exists := folder.exists()):
        folder.parent.mkdir(0o700, exist_ok=True)
    private = Path(tempfile.mkdtemp(dir=folder if exists else folder.parent, prefix="."))
    try:
        (draft := private / "draft").mkdir()
        for name, text in files.items():
            (draft / name).write_text(text)
            (draft / name).chmod(0o644 if name in _PUBLIC else 0o600)
            if (earlier := folder / name).exists():  # The daemon may run as another user than this command.
                with contextlib.suppress(PermissionError):
                    os.chown(draft / name, earlier.stat().st_uid, earlier.stat().st_gid)
                    shutil.copymode(earlier, draft / name)
        if exists:
            for name in files:
                (draft / name).rename(folder / name)
        else:
            draft.chmod(0o755)
            draft.rename(folder)
    finally:
        remove_tree(private)
    print(f"updated {', '.join(files)} in {folder}" if exists else f"made {folder}")
