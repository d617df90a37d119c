"""Ends all tasks of an agent that is not running. Usage: python -m offerd.runtime.supervisor.stopping WORK_DIR"""

import contextlib
import json
import select
import signal
import socket
import sys
from pathlib import Path

from offerd.runtime.supervisor import dialing, version1
from offerd.runtime.supervisor.processes import journal
from offerd.runtime.supervisor.protocol import JOURNAL_NAME
from offerd.runtime.supervisor.system.linux import closing, pidfd_open, pidfd_send_signal

STOP_SECONDS = 10.0


def end_all_tasks(work_dir: Path) -> None:
    """Returns when the supervisors have removed their cgroups and exited, or after `STOP_SECONDS` for each."""
    directory = work_dir / "supervisor"
    if connection := dialing.dial(directory, version1.SOCKET_NAME):
        _stop(connection)
    for home in (directory / version1.SUCCESSOR, directory):
        was_reached = (connection := dialing.dial(home)) and _stop(connection)
        if not was_reached and journal.has_unended(journal.read(home / JOURNAL_NAME)):
            connection, reaper = dialing.spawn(home, "")
            _stop(connection)
            reaper.wait()


def _stop(connection: socket.socket) -> bool:
    """Returns False if the supervisor was exiting, or had just been killed."""
    with connection, contextlib.suppress(ConnectionError, ProcessLookupError, ValueError):
        connection.settimeout(STOP_SECONDS)
        with connection.makefile("rb") as lines:
            greeting = json.loads(lines.readline())
        with closing(pidfd_open(greeting["pid"])) as process:
            if greeting["version"] == 1:
                pidfd_send_signal(process, signal.SIGTERM)
            else:
                connection.sendall(b'{"stop": {}}\n')
            select.select([process], [], [], STOP_SECONDS)
        return True
    return False


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "supervisor").exists():
        sys.exit("Give the --work_dir of the agent whose tasks are to be ended.")
    try:
        end_all_tasks(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"Cannot end the tasks in {sys.argv[1]}: {error}")
