"""The holder keeps each task's pipes open, so that a task gets no SIGPIPE if supervisor and reaper die together.

The holder never reads the pipes. It takes their paths from its standard input, each ended by a NUL, and closes a pipe
when the last writer has. It exits when it has neither input nor pipes.
"""

import os
import select
import signal

READ_BYTES = 1 << 16
CLOSE_SECONDS = 0.05


def main() -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    poller, watched, rest = select.epoll(), 1, b""
    poller.register(0, select.EPOLLIN)
    while watched:
        select.select([0], [], [], CLOSE_SECONDS)  # This saves waking up for each pipe that ends.
        for descriptor, _ in poller.poll():
            if descriptor == 0 and (data := os.read(0, READ_BYTES)):
                *paths, rest = (rest + data).split(b"\0")
                watched += sum(_hold(path, poller) for path in paths)
            else:
                poller.unregister(descriptor)
                watched -= 1
                if descriptor:
                    os.close(descriptor)


def _hold(path: bytes, poller: select.epoll) -> bool:
    try:
        writer = os.open(path, os.O_RDWR)  # The kernel reports no hang-up to a reader that has never seen a writer.
        try:
            poller.register(os.open(path, os.O_RDONLY | os.O_NONBLOCK), select.EPOLLHUP)
        finally:
            os.close(writer)
    except OSError:  # The task has ended already.
        return False
    return True


if __name__ == "__main__":
    main()
