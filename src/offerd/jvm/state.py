"""What `ZooKeeperState.java` does: a framework's variables, kept in ZooKeeper as libmesos keeps them.

Each variable is a node that holds an `Entry`. A write succeeds only if the node still has the UUID that the writer
read. Requests are answered in order, and wait for as long as ZooKeeper is away.
"""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

from google.protobuf.message import DecodeError
from kazoo import exceptions

from offerd.jvm.channel import Channel, Frame
from offerd.model.errors import InvalidError, OfferdError, UnsupportedError
from offerd.store.zookeeper.address import ZkAddress, is_server
from offerd.store.zookeeper.session import SessionError, ZkSession
from offerd.wire.proto.state_pb2 import Entry

MAX_ENTRY_BYTES = 1 << 20  # As in libmesos.
MAX_LOST_WRITES = 5
MIN_SESSION_SECONDS = 1.0
RETRY_SECONDS = 0.1

_LOSSES = (SessionError, exceptions.ConnectionLoss, exceptions.SessionExpiredError)
_RACES = (exceptions.BadVersionError, exceptions.NodeExistsError)

_Request = Callable[[ZkSession], Any]  # Makes one of kazoo's `*_async` calls.

log = logging.getLogger(__name__)


class Variables:
    """The variables below one node. One request may be under way at a time."""

    def __init__(self, address: ZkAddress, timeout: float) -> None:
        self._address, self._timeout = address, max(timeout, MIN_SESSION_SECONDS)
        self._session: ZkSession | None = None
        self._opened = contextlib.AsyncExitStack()

    async def aclose(self) -> None:
        self._session = None
        await self._opened.aclose()

    async def names(self) -> list[str]:
        with contextlib.suppress(exceptions.NoNodeError):
            return sorted(await self._read(lambda it: it.client.get_children_async(self._address.path)))
        return []

    async def fetch(self, name: str) -> Entry:
        """A variable that was never stored is empty."""
        stored, _ = await self._stored(name)
        return stored or Entry(name=name, uuid=uuid.uuid4().bytes)

    async def store(self, name: str, expected: bytes, value: bytes) -> bytes | None:
        """Return the variable's new UUID, or None if it has another than `expected`."""
        entry = Entry(name=name, uuid=uuid.uuid4().bytes, value=value)
        data, losses = entry.SerializeToString(), 0
        if len(data) > MAX_ENTRY_BYTES:
            raise InvalidError(f"Serialized data is too big (> 1 MB): '{name}' needs {len(data)} bytes. Split it.")
        while True:
            stored, version = await self._stored(name)
            if stored and stored.uuid != expected:
                # The UUID is ours if an earlier attempt has succeeded, and its answer was lost.
                return entry.uuid if stored.uuid == entry.uuid else None
            if losses == MAX_LOST_WRITES:  # ZooKeeper refuses a large request by closing the connection.
                raise InvalidError(
                    f"ZooKeeper dropped the connection at each attempt to store the {len(data)} bytes of '{name}'. "
                    "Store less, or raise its jute.maxbuffer."
                )
            try:
                await self._write(self._path(name), data, version)
            except _LOSSES:
                losses += 1
            except _RACES:
                continue
            except exceptions.NoNodeError:
                if not stored:  # Its name has a slash, and the variable before the slash is missing.
                    raise
            else:
                return entry.uuid

    async def expunge(self, name: str, expected: bytes) -> bool:
        """Delete the variable, unless it is missing or has another UUID than `expected`."""
        was_answer_lost = False
        while True:
            stored, version = await self._stored(name)
            if not stored or stored.uuid != expected:
                return was_answer_lost and not stored
            try:
                await self._delete(self._path(name), version)
            except _LOSSES:
                was_answer_lost = True
            except (*_RACES, exceptions.NoNodeError):
                continue
            else:
                return True

    async def _stored(self, name: str) -> tuple[Entry | None, int | None]:
        """The node's entry and version, if there is one."""
        path = self._path(name)
        try:
            data, stat = await self._read(lambda it: it.client.get_async(path))
        except exceptions.NoNodeError:
            return None, None
        with contextlib.suppress(DecodeError):
            if (entry := Entry.FromString(data or b"")).IsInitialized():
                return entry, stat.version
        raise InvalidError(f"Failed to deserialize Entry: the ZooKeeper node {path} holds no variable.")

    async def _write(self, path: str, data: bytes, version: int | None) -> None:
        if version is not None:
            await self._ask(lambda it: it.client.set_async(path, data, version))
            return
        await self._ask(lambda it: it.client.ensure_path_async(self._address.path, it.public_acl))
        await self._ask(lambda it: it.client.create_async(path, data, it.public_acl))

    async def _delete(self, path: str, version: int | None) -> None:
        await self._ask(lambda it: it.client.delete_async(path, version))

    async def _read(self, request: _Request) -> Any:
        losses = 0
        while True:
            with contextlib.suppress(*_LOSSES):
                return await self._ask(request)
            if (losses := losses + 1) == 2:  # The first may only mean that the session has expired.
                log.warning("Cannot reach ZooKeeper at %s. Requests wait until it is back.", self._address.servers)
            await asyncio.sleep(RETRY_SECONDS)

    async def _ask(self, request: _Request) -> Any:
        """Ask once. After a loss comes a new session, which is all the same to nodes that are not ephemeral."""
        if not self._session:
            self._session = await self._opened.enter_async_context(ZkSession(self._address, self._timeout))
        try:
            return await self._session.result(request(self._session))
        except _LOSSES:
            await self.aclose()
            raise

    def _path(self, name: str) -> str:
        if {"", ".", ".."} & set(name.split("/")):
            raise InvalidError(f"'{name}' cannot be the name of a variable, since ZooKeeper allows no such node.")
        return f"{self._address.path}/{name}"


async def serve(channel: Channel) -> None:
    if not (settings := await anext(channel, None)):
        return
    servers, znode, milliseconds, scheme = settings.text(), settings.text(), int(settings.text()), settings.text()
    address = _address(servers, znode, scheme, settings.data())
    requests = asyncio.Queue[Frame]()
    # Frames are read on while a request waits for ZooKeeper, so that the end of the JVM is noticed.
    async with contextlib.aclosing(Variables(address, milliseconds / 1000)) as variables, asyncio.TaskGroup() as group:
        answering = group.create_task(_answer_all(requests, variables, address, channel))
        async for frame in channel:
            requests.put_nowait(frame)
        answering.cancel()


def _address(servers: str, znode: str, scheme: str, credentials: bytes) -> ZkAddress:
    """`servers` may end in a path, which `znode` is below."""
    servers, _, root = servers.replace(" ", "").partition("/")
    steps = [step for step in f"{root}/{znode}".split("/") if step]
    if not all(map(is_server, servers.split(","))) or {".", ".."} & set(steps):
        raise InvalidError("ZooKeeperState needs servers such as zk1:2181,zk2:2181, and a node such as /chronos/state.")
    if scheme not in ("", "digest"):
        raise UnsupportedError(f"ZooKeeperState logs in with the scheme 'digest' only, and was given '{scheme}'.")
    return ZkAddress(servers, "".join(f"/{step}" for step in steps), credentials.decode(errors="replace"))


async def _answer_all(
    requests: asyncio.Queue[Frame], variables: Variables, address: ZkAddress, channel: Channel
) -> NoReturn:
    while True:
        request = await requests.get()
        try:
            channel.send("done", *await _answer(request, variables))
        except OfferdError as error:
            channel.send("failed", str(error))
        except exceptions.NoAuthError:
            remedy = "Give ZooKeeperState the digest login that its nodes were made with."
            channel.send("failed", f"ZooKeeper denies a {request.name} in {address}. {remedy}")
        except exceptions.KazooException as error:
            channel.send("failed", f"ZooKeeper refuses a {request.name} in {address}: {type(error).__name__}.")


async def _answer(request: Frame, variables: Variables) -> list[bytes | str | int]:
    match request.name:
        case "fetch":
            entry = await variables.fetch(request.text())
            return [entry.uuid, entry.value]
        case "store":
            return [await variables.store(request.text(), request.data(), request.data()) or b""]
        case "expunge":
            return [int(await variables.expunge(request.text(), request.data()))]
        case _:
            names = await variables.names()
            return [len(names), *names]
