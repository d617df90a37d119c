"""Standing for election, and the lease under which the winner speaks.

The order of the candidates' nodes says who leads, as in Mesos. That alone does not silence a leader that was paused,
since it learns late that its session has expired. So a leader may speak only for a stated time after it *sent* its
last successful renewal, and its successor waits for that time after it *saw* that renewal. Neither needs the other's
clock, nor the timeout that ZooKeeper really granted. A leader that resigns says so, and nobody waits.

The time is shorter than a session, which ZooKeeper also ends up to a tick late. So when it is over, a standby deletes
the leader's node. A renewal needs that node, and the deletion needs the last renewal to be the one that the standby
saw, so only one of the two can succeed.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from kazoo.exceptions import ConnectionLoss, NoNodeError

from offerd.store.group_commit import StoreError
from offerd.store.zookeeper.detector import LABEL, candidates, first_leader
from offerd.store.zookeeper.session import SessionError, ZkSession, failure_of
from offerd.wire.codec import JSON
from offerd.wire.proto import mesos_pb2 as pb

LEASE = "lease"
LEASE_PART = 0.8  # A lease lasts this part of the session timeout.
RENEWALS_PER_LEASE = 8
CLOCK_DRIFT = 1.02

_OFFERD_MARK = b',"offerd":true'  # Mesos and its clients skip a key that they do not know.
_PLACE_LOST = "This master's place in the election has expired, or was deleted."


class _LeaseRecord(msgspec.Struct):
    seconds: float
    node: str = ""  # The holder's. Version 0.1.0 does not write it.


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # This clock also runs while the machine is suspended.


class Lease:
    """The leader's right to speak. A thread renews it, so a busy master stays the leader. A lapsed lease is over."""

    def __init__(self, session: ZkSession, node: str) -> None:
        self.node, self._session = node, session
        self._seconds = session.timeout * LEASE_PART
        self._until = 0.0
        self._over = threading.Event()
        self._cause = f"ZooKeeper has not confirmed this master's lead for {self._seconds:g} seconds."

    async def begin(self) -> None:
        sent = _now()
        if failure := failure_of(await self._session.result(self._announce(self._seconds))):
            raise failure
        self._until = sent + self._seconds
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def holds(self) -> bool:
        if _now() >= self._until:
            self._over.set()
        return not self._over.is_set()

    def give_up(self, cause: object) -> None:
        if not self._over.is_set():
            self._cause = str(cause)
            self._over.set()
        self._session.wake()

    async def lapse(self) -> SessionError:
        """Wait until the lease is over, and return the reason."""
        while self.holds():
            await self._session.wait_for_change(self._until - _now())
        return SessionError(self._cause)

    def resign(self) -> None:
        """Tell the successor that it need not wait. The caller then closes the session, which waits for this write."""
        self._over.set()
        self._announce(0)

    def _announce(self, seconds: float) -> Any:
        transaction = self._session.client.transaction()
        transaction.check(self.node, 0)
        record = _LeaseRecord(seconds, self.node)
        transaction.set_data(f"{self._session.own_path}/{LEASE}", msgspec.json.encode(record))
        return transaction.commit_async()

    def _keep_renewing(self) -> None:
        while not self._over.wait(self._seconds / RENEWALS_PER_LEASE):
            sent, renewal = _now(), self._announce(self._seconds)
            if not renewal.wait(self._seconds) or isinstance(renewal.exception, ConnectionLoss):
                continue
            if not renewal.successful() or failure_of(renewal.value):
                self.give_up(_PLACE_LOST)
            else:
                self._until = sent + self._seconds


async def win(session: ZkSession, info: pb.MasterInfo, on_leader: Callable[[pb.MasterInfo | None], object]) -> Lease:
    """Stand for election, and return once this master leads and no other may still speak.

    Until then, `on_leader` is told which master leads.
    """
    await session.prepare(LEASE)
    path, data = f"{session.address.path}/{LABEL}", JSON.encode(info).removesuffix(b"}") + _OFFERD_MARK + b"}"
    node = await session.result(
        session.client.create_async(path, data, session.public_acl, ephemeral=True, sequence=True)
    )
    predecessor = _Predecessor(session)
    while True:
        if not session.client.connected:
            on_leader(None)
            await session.connected()
        with contextlib.suppress(ConnectionLoss):
            nodes = await candidates(session)
            if node not in nodes:
                raise SessionError(_PLACE_LOST)
            leader = await first_leader(session, nodes[: nodes.index(node)])
            on_leader(leader.info if leader else None)
            wait = await predecessor.seconds_left()  # Read last: a leader whose node has gone cannot renew.
            if not leader and wait <= 0:
                lease = Lease(session, node)
                await lease.begin()
                return lease
            if leader and leader.node != predecessor.node:  # It has yet to begin its lease, or is a master of Mesos.
                await session.wait_for_change()
            elif wait > 0:
                await session.wait_for_change(wait)
            else:
                await predecessor.depose()


async def has_offerd_masters(session: ZkSession) -> bool:
    for node in await candidates(session):
        with contextlib.suppress(NoNodeError):
            data, _ = await session.result(session.client.get_async(node))
            if data and _OFFERD_MARK in data:
                return True
    return False


class _Predecessor:
    def __init__(self, session: ZkSession) -> None:
        self._session, self._path = session, f"{session.own_path}/{LEASE}"
        self._renewal, self._version, self._silent_at = 0, 0, 0.0
        self.node = ""

    async def seconds_left(self) -> float:
        """Return for how long an earlier leader may still speak."""
        session, path = self._session, self._path
        data, stat = await session.result(session.client.get_async(path, session.wake))
        if data and stat.mzxid != self._renewal:
            try:
                record = msgspec.json.decode(data, type=_LeaseRecord)
            except msgspec.DecodeError as error:
                raise StoreError(f"Cannot read the ZooKeeper node {path}: {error}. Delete it.") from None
            self._renewal, self._version, self.node = stat.mzxid, stat.version, record.node
            self._silent_at = _now() + record.seconds * CLOCK_DRIFT
        return self._silent_at - _now()

    async def depose(self) -> None:
        """Delete the node of a leader whose lease has run out, unless it has renewed since `seconds_left`."""
        transaction = self._session.client.transaction()
        transaction.check(self._path, self._version)
        transaction.delete(self.node)
        if failure_of(await self._session.result(transaction.commit_async())):
            await self._session.wait_for_change()  # For the renewal, or for the node's end.
