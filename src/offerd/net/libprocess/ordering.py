"""A link keeps its messages in order, but a new link may overtake one that is closing.

After a link is lost, a master and its agent start afresh from a registration. What an older link brings after that is
out of date: a launch that has been reported as dropped, say, or a list of tasks that have ended since.
"""

from collections import OrderedDict
from collections.abc import Callable

MAX_PEERS = 200_000
REMEMBERED_SECONDS = 20 * 60  # TCP gives a stalled connection up within 16 minutes, and then it brings nothing more.

_FRESH_STARTS = (
    b".RegisterSlaveMessage",
    b".ReregisterSlaveMessage",
    b".SlaveRegisteredMessage",
    b".SlaveReregisteredMessage",
)


class LinkOrder:
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._floors: OrderedDict[str, tuple[int, float]] = OrderedDict()  # By pid, with its time. Oldest first.

    def admits(self, sender: str, connection: int, name: bytes) -> bool:
        """Connections are numbered as they are accepted. Close one that is not admitted, so that its sender knows."""
        floor, _ = self._floors.get(sender, (-1, 0.0))
        if connection > floor and name.endswith(_FRESH_STARTS):
            self._raise_floor(sender, connection)
        return connection >= floor

    def _raise_floor(self, sender: str, connection: int) -> None:
        floors, now = self._floors, self._now()
        floors.pop(sender, None)
        while floors and (len(floors) >= MAX_PEERS or next(iter(floors.values()))[1] < now - REMEMBERED_SECONDS):
            floors.popitem(last=False)
        floors[sender] = connection, now
