"""A container's network namespace, which an idle shell keeps in being.

The namespace must outlive both the agent and the container, since the plug-ins look in it for what to undo. A bind
mount would keep it too, but an agent that restarts in another mount namespace would not see that.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from offerd.runtime.supervisor.system import linux, procfs

EXIT_SECONDS = 5.0
_OWN = "/proc/thread-self/ns/net"
# The shell waits for a line, and ends if none comes. Then it waits for ever, on a pipe that it holds both ends of.
_KEEPER_SCRIPT = "trap '' HUP INT TERM; cd /; read _ && read _ <>/proc/self/fd/0"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# As in Docker, any user of the container may listen on a low port, and ping.
_SYSCTLS = {"ip_unprivileged_port_start": "0", "ping_group_range": "0 2147483647"}
_COUNTERS = {"rx_bytes": 0, "rx_packets": 1, "rx_errors": 2, "rx_dropped": 3}  # Columns of /proc/net/dev.
_COUNTERS |= {name.replace("rx", "tx"): column + 8 for name, column in _COUNTERS.items()}


class Keeper(NamedTuple):
    """The process that keeps a namespace."""

    pid: int
    birth: str

    @property
    def path(self) -> str:
        """The namespace's path, or nothing if the keeper has died."""
        fields = procfs.stat(self.pid)
        is_alive = fields and procfs.birth_in(fields) == self.birth and not procfs.is_zombie(fields)
        return f"/proc/{self.pid}/ns/net" if is_alive else ""

    def traffic(self) -> dict[str, int]:
        """The sums over all interfaces but loopback."""
        lines = procfs.read(f"/proc/{self.pid}/net/dev").splitlines()[2:] if self.path else []
        rows = [line.partition(b":")[2].split() for line in lines if not line.lstrip().startswith(b"lo:")]
        return {name: sum(int(row[column]) for row in rows) for name, column in _COUNTERS.items()} if rows else {}

    def end(self) -> None:
        # The keeper is this process's child only if no restart came between.
        with contextlib.suppress(OSError), linux.closing(linux.pidfd_open(self.pid)) as process:
            if procfs.birth(self.pid) == self.birth:
                linux.pidfd_send_signal(process, signal.SIGKILL)
                (exited := select.poll()).register(process, select.POLLIN)
                exited.poll(EXIT_SECONDS * 1000)
                os.waitid(linux.P_PIDFD, process, os.WEXITED | os.WNOHANG)


@contextlib.contextmanager
def created(name: str) -> Iterator[Keeper]:
    """Make a namespace with only loopback. It lasts only if the block finishes, so the block can put it on record."""
    reader, writer = os.pipe()
    streams = [
        (os.POSIX_SPAWN_DUP2, reader, 0),
        *((os.POSIX_SPAWN_OPEN, it, os.devnull, os.O_WRONLY, 0) for it in (1, 2)),
    ]
    with linux.closing(reader), linux.closing(writer):
        with entered(None):
            _set_up_loopback()
            argv = ["sh", "-c", _KEEPER_SCRIPT, "offerd-network", name]
            # In a group of its own, it outlives a kill of the agent's. Not every build of Python has `setsid` here.
            pid = os.posix_spawn("/bin/sh", argv, {}, file_actions=streams, setpgroup=0)
        keeper = Keeper(pid, procfs.birth(pid))
        try:
            yield keeper
        except BaseException:
            keeper.end()
            raise
        os.write(writer, b"\n")


@contextlib.contextmanager
def entered(path: str | None) -> Iterator[None]:
    """Move this thread into a network namespace or, with None, into a new one. Other threads stay."""
    with linux.closing(os.open(_OWN, os.O_RDONLY)) as own:
        linux.leave_network_namespace() if path is None else linux.join_network_namespace(path)
        try:
            yield
        finally:
            linux.join_network_namespace(own)


def _set_up_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    for name, value in _SYSCTLS.items():
        with contextlib.suppress(OSError):  # /proc/sys is read-only if the agent itself is in a container.
            procfs.write(f"/proc/sys/net/ipv4/{name}", value)
