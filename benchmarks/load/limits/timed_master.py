"""The `offerd` command, with a timer on its event loop that keeps the longest CPU time between two of its ticks.

The first argument is a file of eight bytes, which holds that time as a double. Whoever reads it may reset it.
"""

import mmap
import sys
import time
from pathlib import Path

from offerd.cli import main
from offerd.net.turn import Turn

TICK_SECONDS = 0.005


def time_turns(path: str) -> None:
    with Path(path).open("r+b") as file:
        longest = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
    make_turn = Turn.__init__

    def tick(loop, since: float) -> None:
        now = time.thread_time()
        longest[0] = max(longest[0], now - since)
        loop.call_later(TICK_SECONDS, tick, loop, now)

    def begin(turn, loop, *more) -> None:
        make_turn(turn, loop, *more)
        loop.call_soon(tick, loop, time.thread_time())

    Turn.__init__ = begin


if __name__ == "__main__":
    time_turns(sys.argv.pop(1))
    sys.exit(main())
