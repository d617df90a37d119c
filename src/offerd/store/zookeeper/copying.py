"""Keeps a local copy up to date: the leader's with each commit, and a standby's soon after."""

import contextlib
import threading
import time

from offerd.store.group_commit import Changes, StoreError
from offerd.store.zookeeper.journal import ZkJournal
from offerd.store.zookeeper.local_copy import LocalCopy
from offerd.store.zookeeper.session import SessionError

COPY_SECONDS = 0.5  # How often a standby looks whether a journal has changed.
COPY_TIME_SHARE = 0.05  # A standby spends at most this share of its time on copying one.


class CopiedJournal:
    """A `Backend` that writes the leader's changes to ZooKeeper, and then to this master's local copy."""

    def __init__(self, journal: ZkJournal, copy: LocalCopy) -> None:
        self._journal, self._copy, self.load = journal, copy, journal.load
        # The copy catches up while the core starts. It reads the tables, so the first commit waits for it.
        self._catching_up = threading.Thread(target=copy.update, args=(journal.position, journal.tables, None, {}))
        self._catching_up.start()

    def write(self, changes: Changes) -> None:
        self._catching_up.join()
        before = self._journal.position
        self._journal.write(changes)
        self._copy.update(self._journal.position, self._journal.tables, before, changes)


def copy_news(journal: ZkJournal, copy: LocalCopy) -> float:
    """Bring a standby's copy up to date, and return the seconds to wait before doing so again."""
    start, before = time.monotonic(), journal.position
    with contextlib.suppress(SessionError, StoreError):  # The next leader finds what is wrong, and reports it.
        if before == copy.position and (changes := journal.read_on()) is not None:
            if journal.position != before:
                copy.update(journal.position, journal.tables, before, changes)
        elif journal.read() is not None:
            copy.update(journal.position, journal.tables, None, {})
    return max(COPY_SECONDS, (time.monotonic() - start) / COPY_TIME_SHARE)
