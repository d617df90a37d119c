"""Refuses the messages of a closing link that a newer link from the same sender has overtaken.

After a link is lost, a master and its agent start afresh from a registration. What an older link brings after that is
out of date: a launch that has been reported as dropped, say, or a list of tasks that have ended since.
"""

from collections import OrderedDict
from collections.abc import Callable

MAX_PEERS = 200_000
REMEMBERED_SECONDS = 20 * 60  # TCP gives a stalled connection up within 16 minutes, and then it brings nothing more.

_REGISTRATIONS = (
    b".RegisterSlaveMessage",
    b".ReregisterSlaveMessage",
    b".SlaveRegisteredMessage",
    b".SlaveReregisteredMessage",
)


class LinkOrder:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._registered: OrderedDict[str, tuple[int, float]] = OrderedDict()  # By pid: a connection, and when.

    def admits(self, sender: str, connection: int, name: bytes) -> bool:
        """Whether the message is current. If not, the caller closes the connection, so that the sender knows."""
        oldest, _ = self._registered.get(sender, (-1, 0.0))
        if connection > oldest and name.endswith(_REGISTRATIONS):
            self._note_registration(sender, connection)
        return connection >= oldest

    def _note_registration(self, sender: str, connection: int) -> None:
        known, now = self._registered, self._now()
        known.pop(sender, None)
        while known and (len(known) >= MAX_PEERS or next(iter(known.values()))[1] < now - REMEMBERED_SECONDS):
            known.popitem(last=False)
        known[sender] = connection, now
