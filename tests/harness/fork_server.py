"""Starts daemons as forks of a process that has imported them, which takes a tenth of the CPU of a fresh Python.

The tests start over a thousand daemons. Those of local clusters, benchmarks and wrapped commands start afresh.
"""

import contextlib
import gc
import json
import os
import select
import signal
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

MAX_ORDER_BYTES = 1 << 20
_NETWORK = Path("/proc/thread-self/ns/net")
_FIRST_NETWORK = _NETWORK.readlink()


def can_fork():
    """A fork would not be in a network namespace that a test has entered."""
    return "PYTEST_CURRENT_TEST" in os.environ and _NETWORK.readlink() == _FIRST_NETWORK


class ForkedProcess:
    """`offerd ARGUMENTS` in a session of its own, with the methods of `Popen` that the tests use."""

    def __init__(self, arguments, environment, log):
        self.args, self.returncode = arguments, None
        self._reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        os.umask(umask := os.umask(0o022))
        with theirs:
            order = json.dumps([arguments, environment, str(Path.cwd()), umask])
            socket.send_fds(_server()[0], [order.encode()], [log.fileno(), theirs.fileno()])
        self.pid = int(self._reports.recv(32))

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._reports], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.recv(32))
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@cache
def _server():
    """The socket for orders, and the server's process, which ends when that socket is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return ours, subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, cwd="/", start_new_session=True)


def _serve():
    """Returns only in a fork that is to be a daemon."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=0) as orders:
        while (received := socket.recv_fds(orders, MAX_ORDER_BYTES, 2))[0]:
            order, (log, reports), *_ = received
            if not os.fork():
                break
            os.close(log)
            os.close(reports)
        else:
            os._exit(0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():  # Only a parent learns an exit status, so one stays to pass it on.
        try:
            os.write(reports, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)  # Descriptor 0 is the lowest that is free.
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.write(reports, b"%d" % os.getpid())
    os.close(log)
    os.close(reports)
    sys.argv[1:], environment, directory, umask = json.loads(order)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)


if __name__ == "__main__":
    import offerd.cli.setup.daemons
    import offerd.daemons.agent.main
    import offerd.daemons.master.main

    gc.freeze()
    _serve()
    sys.exit(offerd.cli.main())
