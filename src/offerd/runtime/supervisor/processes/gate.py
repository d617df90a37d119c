"""Holds forked processes back until they are in the journal, so that none runs unrecorded."""

import os
from pathlib import Path

from offerd.runtime.supervisor.processes import journal
from offerd.runtime.supervisor.processes.spawning import Steps
from offerd.runtime.supervisor.system import procfs

_PASS, _EXIT = b"y", b"n"


class Gate:
    def __init__(self, journal_path: Path) -> None:
        self._reader, self._writer = os.pipe()
        self._journal_path = journal_path

    def steps(self, key: str) -> Steps:
        return [(os.close, (self._writer,)), (self._wait, (key,))]

    def answer(self, processes: int, *, are_recorded: bool) -> None:
        os.write(self._writer, (_PASS if are_recorded else _EXIT) * processes)
        os.close(self._reader)
        os.close(self._writer)

    def _wait(self, key: str) -> None:
        answer = os.read(self._reader, 1)
        if answer != _PASS and (answer or not self._is_recorded(key)):
            os._exit(1)

    def _is_recorded(self, key: str) -> bool:
        """The supervisor has died without an answer, and the next one goes by the journal."""
        record = journal.read(self._journal_path).get(key, {})
        return (record.get("leader"), record.get("birth")) == (os.getpid(), procfs.birth(os.getpid()))
