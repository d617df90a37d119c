"""Where to send calls: to the master that was named, which may redirect them, or to the one that ZooKeeper names."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NoReturn, Self, TypeVar

from yarl import URL

from offerd.client.connection.config import default_master
from offerd.client.connection.http import ELECTION_SECONDS, NoLeaderError
from offerd.client.connection.login import Login, master_url
from offerd.client.racing import race
from offerd.model.errors import OfferdError
from offerd.store.zookeeper.address import SESSION_SECONDS, ZkAddress, is_zk, parse_zk

if TYPE_CHECKING:
    from offerd.wire.proto.mesos_pb2 import MasterInfo

T = TypeVar("T")


class Leader:
    """The address of the leading master. Use it inside `async with`."""

    def __init__(self, master: str | None = None, login: Login | None = None) -> None:
        """`login` defaults to the one that the command line would use for this master."""
        master = default_master() if master is None else master
        self._zk = parse_zk(master) if is_zk(master) else None
        self.login = login or Login.find(master)
        self._url = None if self._zk else master_url(master, self.login.scheme)
        listed = () if self._zk else (it for it in self.login.config.masters if not is_zk(it))
        self._others = [url for it in listed if (url := master_url(it, self.login.scheme)) != self._url]
        self._no_leader_error: OfferdError = NoLeaderError(f"Cannot reach ZooKeeper at {self._zk}.")
        self.elections = 0  # How many leaders ZooKeeper has named.
        self._changed = asyncio.Event()
        self._following: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self._zk:
            self._following = asyncio.create_task(self._follow(self._zk))
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._following:
            self._following.cancel()
            await asyncio.wait([self._following])

    async def url(self) -> URL:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ELECTION_SECONDS):
                await self._until(lambda: self._url is not None)
        if self._url is None:
            raise self._no_leader_error
        return self._url

    @property
    def spare_masters(self) -> int:
        """How many other masters of the same cluster config.toml lists."""
        return len(self._others)

    def pass_over(self, url: URL) -> None:
        """The master at `url` does not answer, so turn to the next that is listed, if there is one."""
        if self._url == url:
            self._url, *self._others = *self._others, url

    async def run_while_leading(self, work: Callable[[URL], Awaitable[T]]) -> T:
        """Run `work` until the next election. A paused leader keeps its connections open, and only ZooKeeper knows."""
        url = await self.url()
        return await race(work(url), self._raise_after_election(self.elections, url))

    async def pause(self, seconds: float) -> None:
        """Wait before another attempt, or until ZooKeeper names a new leader."""
        last = self.elections
        await race(asyncio.sleep(seconds), self._until(lambda: self.elections > last))

    async def _raise_after_election(self, last: int, url: URL) -> NoReturn:
        await self._until(lambda: self.elections > last)
        raise NoLeaderError(f"The term of the master at {url.authority} is over.")

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def _follow(self, address: ZkAddress) -> None:
        from offerd.store.zookeeper.detector import follow_leader

        try:
            await follow_leader(address, SESSION_SECONDS, self._on_leader, self._on_trouble)
        except OfferdError as error:
            self._no_leader_error = error

    def _on_trouble(self, error: OfferdError) -> None:
        self._no_leader_error = NoLeaderError(str(error))

    def _on_leader(self, info: "MasterInfo | None") -> None:
        self._no_leader_error = NoLeaderError(f"No master is running on {self._zk}.")
        self._url = master_url(info.pid, self.login.scheme) if info else None
        self.elections += info is not None
        self._changed.set()
        self._changed.clear()
