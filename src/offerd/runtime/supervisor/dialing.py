"""Reaching the supervisor of a directory, and starting one where there is none."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from offerd.runtime.supervisor.protocol import SOCKET_NAME
from offerd.runtime.supervisor.system.linux import closing


def dial(directory: Path, name: str = SOCKET_NAME) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), _address(directory, name) as address:
        connection.connect(address)
        return connection
    connection.close()
    return None


def spawn(
    directory: Path, hierarchy: str, launcher: Sequence[str] = ()
) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Start a supervisor with our connection already waiting, so that nobody polls and it notices if we die at once."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    (directory / SOCKET_NAME).unlink(missing_ok=True)
    main = Path(__file__).with_name("__main__.py")
    with socket.socket(socket.AF_UNIX) as listener, (directory / "log").open("ab") as errors:
        with _address(directory, SOCKET_NAME) as address:
            listener.bind(address)
            listener.listen()
            (connection := socket.socket(socket.AF_UNIX)).connect(address)
        return connection, subprocess.Popen(
            [*launcher, sys.executable, "-IS", "-Xutf8", main, directory, str(listener.fileno()), hierarchy],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=errors,
            stderr=errors,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )


@contextlib.contextmanager
def _address(directory: Path, name: str) -> Iterator[str]:
    """A socket's path is limited to 107 bytes, and a work directory's is not."""
    with closing(os.open(directory, os.O_PATH)) as descriptor:
        yield f"/proc/self/fd/{descriptor}/{name}"
