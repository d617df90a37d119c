"""Where the bytes of a URI come from."""

import base64
import contextlib
import encodings.idna  # noqa: F401 (the task's user may be unable to read Python's library later on)
import os
import re
import stat
import string
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from offerd.runtime.provisioner.bounds import time_limit
from offerd.runtime.provisioner.request import FetchSettings, ProvisionError

CHUNK_BYTES = 1 << 20
MIN_BYTES_PER_SECOND, MIN_TRICKLE_SECONDS = 1024, 10
_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://")
# A colon that no port follows begins a password, even one with a slash that should have been escaped.
_LOGIN = re.compile(r"://([^/]*|[^/:\[]*:(?![0-9]*/)[^@]*)@")

Source = Callable[[], Iterator[bytes]]


def source_of(uri: str, settings: FetchSettings) -> Source:
    """Import what the scheme needs, while still root. The result does the reading, and is called as the task's user."""
    scheme = _scheme(uri)
    if scheme in ("", "file"):
        return partial(_from_file, _local_path(uri, settings.frameworks_home))
    return _from_web(uri) if scheme in ("http", "https") else _through_fsspec(uri, scheme)


def mode_of(uri: str, settings: FetchSettings) -> int:
    """As in Mesos, a copy of a file on the agent has the file's mode."""
    if _scheme(uri) in ("", "file"):
        with contextlib.suppress(OSError):  # The cache may still have it. If not, reading it fails.
            return _local_path(uri, settings.frameworks_home).stat().st_mode
    return 0o644


def name_of(uri: str) -> str:
    return (uri if _scheme(uri) in ("", "file") else urlsplit(uri).path).rpartition("/")[2]


def shown(uri: str) -> str:
    """The URI for messages: without a password, and without a query, which may hold a token."""
    return _LOGIN.sub("://", uri).partition("?")[0] if _scheme(uri) not in ("", "file") else uri


def is_built_in(uri: str) -> bool:
    return _scheme(uri) in ("", "file", "http", "https")


def unless_stalled(chunks: Iterator[bytes], timeout: float) -> Iterator[bytes]:
    """A trickle counts as a stall too. Only the time spent waiting for the source is held against it."""
    waited, arrived = 0.0, 0
    while True:
        began = time.monotonic()
        with time_limit(timeout, f"nothing arrived for {timeout:g} s (--fetcher_stall_timeout)"):
            chunk = next(chunks, None)
        if chunk is None:
            return
        waited, arrived = waited + time.monotonic() - began, arrived + len(chunk)
        if waited >= max(timeout, MIN_TRICKLE_SECONDS):
            if arrived < waited * MIN_BYTES_PER_SECOND:
                raise ProvisionError(f"only {arrived} bytes arrived in {waited:.0f} s (--fetcher_stall_timeout)")
            waited, arrived = 0.0, 0
        yield chunk


def _scheme(uri: str) -> str:
    return match[1].lower() if (match := _SCHEME.match(uri)) else ""


def _local_path(uri: str, frameworks_home: str) -> Path:
    path = Path(re.sub(r"(?i)^file://(localhost(?=/))?", "", uri))
    if not path.is_absolute() and (_scheme(uri) or not frameworks_home):
        raise ProvisionError("the path is relative; make it absolute, or start the agent with --frameworks_home")
    return frameworks_home / path


def _from_file(path: Path) -> Iterator[bytes]:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:  # noqa: PTH123
        status = os.fstat(file.fileno())
        # The kernel lets a process read its own entries in /proc, and this one has the agent's environment.
        if not stat.S_ISREG(status.st_mode) or status.st_dev == Path("/proc/self").stat().st_dev:
            raise ProvisionError("it is not a regular file")
        yield from iter(partial(file.read, CHUNK_BYTES), b"")


def _from_web(uri: str) -> Source:
    import ssl
    import urllib.request

    parts = urlsplit(uri)
    try:
        _ = parts.port
    except ValueError:  # The error would quote the start of such a password as the port.
        raise ProvisionError("its port is not a number; in a password, write '/' as %2F and '?' as %3F") from None
    path, query = (quote(it, safe=string.punctuation) for it in (parts.path, parts.query))
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query=query)
    request = urllib.request.Request(bare.geturl(), headers={"User-Agent": "offerd"})
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=ssl.create_default_context()))

    def chunks() -> Iterator[bytes]:
        with opener.open(request) as response:
            yield from iter(partial(response.read1, CHUNK_BYTES), b"")
            if missing := getattr(response, "length", 0):
                raise ProvisionError(f"the connection closed with {missing} bytes to go")

    return chunks


def _through_fsspec(uri: str, scheme: str) -> Source:
    try:
        import fsspec

        kind = fsspec.get_filesystem_class(scheme)
    except (ImportError, ValueError) as error:
        raise ProvisionError(f"{scheme}:// needs fsspec and its plug-in, in the agent's Python: {error}") from None
    if "::" in uri or getattr(kind, "local_file", False):
        raise ProvisionError("chained URIs and fsspec's local file systems are not supported")

    def chunks() -> Iterator[bytes]:
        with fsspec.open(uri, "rb", expand=False) as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    return chunks
