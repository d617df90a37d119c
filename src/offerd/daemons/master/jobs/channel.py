"""What a master and its jobs framework say to each other, as MessagePack in RecordIO over a pair of sockets.

The framework listens on no port, and trusts every call, since the master has authenticated it. An upgrade may replace
the framework's code under a master that runs, so a new field goes last, and has a default.
"""

import asyncio
import socket
from collections.abc import AsyncIterator
from typing import Self, TypeAlias, cast

import msgspec

from offerd.net.turn import Outbox, Turn
from offerd.store.zookeeper.address import ZkAddress
from offerd.wire import recordio

HEARTBEAT_SECONDS = 5.0
READ_BYTES = 64 << 10


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class Config(_Message):
    """The master's first message. It has secrets, which any user could read on a command line."""

    work_dir: bytes
    master_url: str
    delegate_secret: str  # See `Evaluator`.
    certificate: tuple[bytes, bytes] | None  # The files of the master's own certificate and key.
    zk: ZkAddress | None
    zk_session_timeout: float
    leader_node: str | None  # The master's node in the election. No write to ZooKeeper succeeds once that has gone.
    logging_level: str
    log_format: str


class Call(_Message):
    number: int
    is_change: bool
    path: str  # Below /offerd/jobs.
    input: bytes  # A JSON object: the body of a change, or the query of a read.
    claims: bytes  # The caller's `Permits.claims()`, as JSON.


class Reply(_Message):
    number: int
    status: int
    body: bytes  # JSON with the status 200, and otherwise a line of text.
    subject: str = ""  # For the audit log: the job or the names that a change was about.


class Heartbeat(_Message):
    """The first says that the framework has loaded its store, and takes calls."""

    jobs: dict[str, int]  # How many there are in each state.
    services: dict[str, int]


class Failure(_Message):
    """The framework cannot start or go on, and exits."""

    reason: str
    is_lasting: bool  # An operator must step in.


class ListAgents(_Message):
    """The framework asks here, since it has no principal of its own with which to call the operator API."""


class Agents(_Message):
    listed: list[bytes]  # Each as GET_AGENTS has it, in protobuf.


class Kill(_Message):
    """Kills tasks of a framework that may no longer subscribe, and so cannot do that itself."""

    framework_id: str
    task_ids: list[str]


Message: TypeAlias = Config | Call | Reply | Heartbeat | Failure | ListAgents | Agents | Kill

_decode = msgspec.msgpack.Decoder(Message).decode


class Channel:
    """One end. What is sent in one turn of the event loop leaves in one write."""

    def __init__(self, turn: Turn, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._outbox = Outbox(turn, cast(asyncio.Transport, writer.transport))

    @classmethod
    async def open(cls, turn: Turn, end: socket.socket) -> Self:
        return cls(turn, *await asyncio.open_unix_connection(sock=end, limit=READ_BYTES))

    @property
    def backlog(self) -> int:
        """The bytes that the other end has yet to take."""
        return self._outbox.backlog

    def send(self, message: Message) -> None:
        self._outbox.write(recordio.encode(msgspec.msgpack.encode(message)))

    async def messages(self) -> AsyncIterator[Message]:
        """Yield what arrives, until the other end has gone."""
        decoder = recordio.Decoder()
        try:
            while data := await self._reader.read(READ_BYTES):
                for record in decoder.feed(data):
                    yield _decode(record)
                await asyncio.sleep(0)  # `read` does not pause while it has data.
        except ConnectionError:
            return

    def close(self) -> None:
        self._outbox.flush()
        self._writer.close()
