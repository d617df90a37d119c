"""A hold keeps what comes free for one slot or one gang, so that smaller work does not starve it.

`granting.py` decides who gets a hold, and `keeping.py` looks after it until it is answered. `forecast.py` says when an
agent will have room, which `planning.py` needs to choose agents. `state/holds.py` says whom a hold keeps out.
"""

from offerd.allocator.holds.granting import HoldGranter
from offerd.allocator.holds.keeping import Holds

__all__ = ["HoldGranter", "Holds"]
