"""One ZooKeeper session, for the event loop. kazoo keeps it alive from threads of its own."""

import asyncio
import contextlib
import logging
import ssl
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from kazoo import exceptions
from kazoo.client import KazooClient
from kazoo.handlers.threading import SequentialThreadingHandler
from kazoo.security import CREATOR_ALL_ACL, OPEN_ACL_UNSAFE, READ_ACL_UNSAFE, Permissions

from offerd.model.errors import ForbiddenError, InvalidError, UnavailableError
from offerd.store.flag_files import describe_file
from offerd.store.zookeeper.address import SESSION_SECONDS, TlsFiles, ZkAddress

CLOSE_SECONDS = 1.0
DIAL_SECONDS = 1.5
REDIAL = {"max_tries": -1, "delay": 0.05, "max_delay": 0.5}

_SILENT = logging.Logger("kazoo", logging.CRITICAL + 1)  # kazoo's debug lines hold the password.


class SessionError(UnavailableError):
    """The session is of no more use, and the caller should open another."""


class _Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Makes kazoo's connections. kazoo's own TLS would also trust the machine's CAs, and not say why it failed."""

    def __init__(self, tls: TlsFiles | None) -> None:
        super().__init__()
        self._tls, self.tls_failure = tls, ""
        if tls:
            _context(tls)  # A file that is wrong from the start is an error, and no reason to wait.

    def create_connection(self, timeout: float, hostname: str, **options: Any) -> Any:
        # kazoo would spend a whole session on one server whose machine is down.
        link = super().create_connection(timeout=min(timeout, DIAL_SECONDS), **options)
        if not self._tls:
            return link
        with link:
            try:
                link.settimeout(timeout)
                return _context(self._tls).wrap_socket(link, server_hostname=hostname)
            except (OSError, InvalidError) as error:
                self.tls_failure = f"{hostname}: {getattr(error, 'verify_message', error)}".rstrip(".")
                raise ConnectionError(self.tls_failure) from None

    def select(self, readers: list[Any], *others: Any) -> Any:
        """One TLS record may hold several answers, and the kernel knows nothing of those that are not yet read."""
        pending = [it for it in readers if isinstance(it, ssl.SSLSocket) and it.pending()]
        return (pending, [], []) if pending else super().select(readers, *others)


def _context(files: TlsFiles) -> ssl.SSLContext:
    """The files are read for each connection, so that a renewed certificate needs no restart."""
    try:
        context = ssl.create_default_context(cafile=files.ca_file)
        if files.cert_file:
            context.load_cert_chain(files.cert_file, files.key_file, password="")
    except OSError as error:
        given = ", ".join(describe_file(name, Path(file)) for name, file in files._asdict().items() if file)
        raise InvalidError(f"Cannot use {given} for TLS to ZooKeeper: {error.strerror}.") from None
    return context


class ZkSession:
    """Use a session inside `async with`, which waits for the connection and turns kazoo's errors into ours."""

    def __init__(self, address: ZkAddress, timeout: float = SESSION_SECONDS) -> None:
        self.address, self.timeout = address, timeout
        self._replicas_path = f"{address.path}/log_replicas"  # Some clients take any other node for a master.
        self.own_path = f"{self._replicas_path}/offerd"
        self.private_acl = CREATOR_ALL_ACL if address.credentials else OPEN_ACL_UNSAFE
        # As in Mesos, finding the leader needs no credentials.
        self.public_acl = CREATOR_ALL_ACL + READ_ACL_UNSAFE if address.credentials else OPEN_ACL_UNSAFE
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        auth_data = [("digest", address.credentials)] if address.credentials else None
        handler = _Handler(address.tls)
        self.client = KazooClient(
            address.servers, timeout, handler=handler, auth_data=auth_data, connection_retry=REDIAL, logger=_SILENT
        )
        self.client.add_listener(self.wake)

    async def __aenter__(self) -> Self:
        self.client.start_async()
        try:
            await self.connected()
        except BaseException:
            await self._close()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._close()
        if isinstance(error, exceptions.KazooException):
            with self.translating():
                raise error

    def wake(self, cause: object = None) -> None:
        """End a `wait_for_change`. Any thread may call this, so it serves as a ZooKeeper watch."""
        self._set(self._woken)

    async def wait_for_change(self, longest: float | None = None) -> None:
        """Wait until a watch has fired or the connection has changed, since the last such wait."""
        await _wait(self._woken, longest)
        self._woken.clear()

    async def connected(self) -> None:
        deadline = self._loop.time() + self.timeout
        while not self.client.connected:
            if self._loop.time() >= deadline:
                raise self.unreachable()
            await self.wait_for_change(deadline - self._loop.time())

    async def result(self, request: Any) -> Any:
        """Await one of kazoo's `*_async` calls."""
        done = asyncio.Event()
        request.rawlink(lambda _: self._set(done))
        await _wait(done, self.timeout)
        if not request.ready():
            raise self.unreachable()
        return request.get()

    async def prepare(self, *names: str) -> None:
        """Make the cluster's path, and these nodes of our own below it."""
        await self.result(self.client.ensure_path_async(self._replicas_path, self.public_acl))
        for name in names:
            await self.result(self.client.ensure_path_async(f"{self.own_path}/{name}", self.private_acl))
        if self.address.credentials:
            await self._protect()

    def unreachable(self) -> SessionError:
        cause = ""
        if failure := self.client.handler.tls_failure:
            cause = f" TLS failed with {failure}. Check that this is its secureClientPort, and ca_file in the URL."
        elif self.address.tls:
            cause = " If it runs, check that it trusts the URL's cert_file."
        return SessionError(f"Cannot reach ZooKeeper at {self.address.servers}.{cause}")

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.NoAuthError, exceptions.AuthFailedError):
            raise ForbiddenError(
                f"ZooKeeper denies access to {self.address}. "
                "Give the credentials that it was made with, as in zk://user:password@host:2181/mesos."
            ) from None
        except exceptions.KazooException as error:
            raise SessionError(f"A request to {self.address} failed: {type(error).__name__}.") from None

    async def _protect(self) -> None:
        """Restrict the nodes that were made before the URL had credentials."""
        if await self._is_open(self.own_path):
            await self._protect_tree(self.own_path)
        for path in (self._replicas_path, self.address.path):
            if await self._is_open(path):
                await self.result(self.client.set_acls_async(path, self.public_acl))

    async def _is_open(self, path: str) -> bool:
        entries, _ = await self.result(self.client.get_acls_async(path))
        return any(entry.id.scheme == "world" and entry.perms & ~Permissions.READ for entry in entries)

    async def _protect_tree(self, path: str) -> None:
        for child in await self.result(self.client.get_children_async(path)):
            await self._protect_tree(f"{path}/{child}")
        await self.result(self.client.set_acls_async(path, self.private_acl))

    async def _close(self) -> None:
        """kazoo cannot be interrupted while it dials, so it is left to finish alone if it takes long."""
        closed = asyncio.Event()

        def close() -> None:
            self.client.stop()
            self.client.close()
            self._set(closed)

        was_connected = self.client.connected
        threading.Thread(target=close, daemon=True).start()
        await _wait(closed, CLOSE_SECONDS if was_connected else 0)

    def _set(self, event: asyncio.Event) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(event.set)


async def _wait(event: asyncio.Event, longest: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(longest):
            await event.wait()


def failure_of(results: list[object]) -> Exception | None:
    """Return why a transaction failed, if it did. Its other operations have errors that only say so."""
    bystanders = (exceptions.RolledBackError, exceptions.RuntimeInconsistency)
    return next((it for it in results if isinstance(it, Exception) and not isinstance(it, bystanders)), None)
