"""Ends all tasks of an agent that is not running. Usage: python -m offerd.runtime.supervisor.stopping WORK_DIR"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

from offerd.runtime.supervisor import SOCKET_NAME

STOP_SECONDS = 10.0


def end_all_tasks(work_dir: Path) -> None:
    """Returns when the supervisor has removed their cgroups and has exited, or when it has had its time."""
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, directory := os.open(work_dir / "supervisor", os.O_PATH))
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(STOP_SECONDS)
        connection.connect(f"/proc/self/fd/{directory}/{SOCKET_NAME}")
        greeting = json.loads(cleanup.enter_context(connection.makefile("rb")).readline())
        cleanup.callback(os.close, process := os.pidfd_open(greeting["pid"]))
        signal.pidfd_send_signal(process, signal.SIGTERM)
        select.select([process], [], [], STOP_SECONDS)


if __name__ == "__main__":
    end_all_tasks(Path(sys.argv[1]))
