"""A link keeps its messages in order, but a new link may overtake one that is closing.

After a link is lost, a master and its agent start afresh from a registration. What an older link brings after that is
out of date: a launch that has been reported as dropped, say, or a list of tasks that have ended since.
"""

MAX_PEERS = 200_000

_FRESH_STARTS = (
    b".RegisterSlaveMessage",
    b".ReregisterSlaveMessage",
    b".SlaveRegisteredMessage",
    b".SlaveReregisteredMessage",
)


class LinkOrder:
    def __init__(self) -> None:
        self._floors: dict[str, int] = {}  # By the sender's pid.

    def admits(self, sender: str, connection: int, name: bytes) -> bool:
        """Connections are numbered as they are accepted. Close one that is not admitted, so that its sender knows."""
        floor = self._floors.get(sender, -1)
        if connection > floor and name.endswith(_FRESH_STARTS):
            if len(self._floors) >= MAX_PEERS:
                self._floors.clear()
            self._floors[sender] = connection
        return connection >= floor
