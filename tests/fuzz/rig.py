"""A whole master in this process: its real connections, router and core, with a false network, disk and clock.

It calls nobody, whatever address an input names: every link that it opens ends in a `Wire`.
"""

import asyncio
import contextlib
import os
import random
import socket
import tempfile
import uuid
from functools import cache
from itertools import count
from types import SimpleNamespace
from unittest import mock

import structlog

from offerd.daemons import shell
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master import main
from offerd.daemons.master.flags import MasterFlags
from offerd.net import accounts, turn
from offerd.net.libprocess import link, transport
from offerd.net.server import bodies, connection
from offerd.simulator.clock import EPOCH

MAX_TURNS = 10_000


class Wire(asyncio.Transport):
    """One connection, which keeps what the master writes."""

    def __init__(self, loop, protocol):
        near, _ = _own_connection()
        super().__init__({"peername": near.getpeername(), "sockname": near.getsockname(), "socket": near})
        self.loop, self.protocol, self.written, self.ended, self._closed = loop, protocol, bytearray(), False, False
        protocol.connection_made(self)

    def write(self, data):
        self.written += data

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.ended = True

    def close(self):
        if not self._closed:
            self._closed = self.ended = True
            self.loop.call_soon(self.protocol.connection_lost, None)

    abort = close

    def is_closing(self):
        return self._closed

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        """Requests come one at a time, so there is nothing to hold back."""

    resume_reading = pause_reading

    def exchange(self, request):
        self.written.clear()
        self.loop.call_soon(self.protocol.data_received, request)
        self.loop.settle()
        return bytes(self.written)


@cache
def _own_connection():
    """The master asks the kernel whose a connection is, so each `Wire` passes for this real one."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        far = socket.create_connection(server.getsockname())
        return server.accept()[0], far


def _connect_to_kernel_only(link, address, connect=socket.socket.connect):
    assert link.family == socket.AF_NETLINK, f"the rig must not call {address}"
    connect(link, address)


class _Loop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now

    def add_signal_handler(self, *_):
        """Signals stay with the fuzzer."""

    async def create_connection(self, make_protocol, **_):
        wire = Wire(self, make_protocol())
        return wire, wire.protocol

    def settle(self, seconds=0.0):
        self.now += seconds
        for _ in range(MAX_TURNS):
            self.stop()
            self.run_forever()
            if not self._ready:
                return
        raise AssertionError("the master does not come to rest")


class _Store:
    def __init__(self):
        self.records = {}

    def load(self, table):
        return {}

    def put(self, table, key, value):
        self.records[table, key] = value

    def put_lazily(self, table, key, make):
        self.put(table, key, make())

    def delete(self, table, key):
        self.records.pop((table, key), None)

    def when_durable(self, callback):
        asyncio.get_running_loop().call_soon(callback)

    async def durable(self):
        await asyncio.sleep(0)

    close = durable


@cache
def _flags():
    work_dir = tempfile.TemporaryDirectory(prefix="offerd-fuzz-")
    arguments = [f"--work_dir={work_dir.name}", "--hostname=localhost", "--port=0", "--advertise_port=5050"]
    return load_flags(MasterFlags, [*arguments, "--no-jobs"], {}), work_dir


class Rig(contextlib.ExitStack):
    """Every rig gives out the same IDs, so an input can name them."""

    def __init__(self):
        super().__init__()
        self.loop, self.store, self.faults = _Loop(), _Store(), []
        _own_connection()
        numbers, start = count(1), main.start

        def keep_core(*arguments):
            self.core = start(*arguments)
            return self.core

        def keep_accept(port, tls, limits, new_handler):
            self._accept = lambda: connection.Connection(new_handler(), limits, "127.0.0.1", os.getuid())
            return port

        for owner, name, stand_in in [
            (shell, "Listener", keep_accept),
            (shell, "Database", lambda path: contextlib.ExitStack()),
            (shell, "GroupedStore", lambda *_: self.store),
            (shell, "claim_work_dir", lambda path: None),
            (shell, "time", SimpleNamespace(time=lambda: EPOCH + self.loop.now, monotonic=self.loop.time)),
            *(
                (it, "time", SimpleNamespace(monotonic=self.loop.time))
                for it in (accounts, bodies, connection, transport, turn)
            ),
            (link.Link, "_dial", mock.AsyncMock()),
            (socket.socket, "connect", _connect_to_kernel_only),
            (socket, "getaddrinfo", None),
            (main, "start", keep_core),
            (uuid, "uuid4", lambda: uuid.UUID(int=next(numbers), version=4)),
            (random, "random", random.Random(0).random),
        ]:
            self.enter_context(mock.patch.object(owner, name, stand_in))
        self.callback(structlog.configure, **structlog.get_config())
        structlog.configure(processors=[self._note_errors], cache_logger_on_first_use=False)
        self._serving = self.loop.create_task(main._serve(_flags()[0]))
        self.callback(self._end)
        with contextlib.ExitStack() as on_failure:  # Or the stand-ins would stay, and fail every later test.
            on_failure.callback(self.close)
            self.settle()
            on_failure.pop_all()

    def connect(self):
        made = []
        self.loop.call_soon(lambda: made.append(Wire(self.loop, self._accept())))
        self.settle()
        return made[0]

    def settle(self, seconds=0.0):
        """Let time pass, and raise whatever the master took for a bug of its own."""
        self.loop.settle(seconds)
        if self.faults:
            raise AssertionError(self.faults[0]["event"]) from self.faults[0].get("exc_info")
        if self._serving.done():
            raise AssertionError("the master has stopped") from self._serving.exception()

    def _note_errors(self, logger, level, entry):
        if level in ("error", "exception"):
            self.faults.append(entry if isinstance(entry.get("exc_info"), Exception) else {"event": entry})
        raise structlog.DropEvent

    def _end(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.loop.settle()
        self.loop.close()
