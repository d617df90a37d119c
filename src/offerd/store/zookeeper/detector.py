"""Finding the leading master: the one whose `json.info_` node has the lowest number."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from kazoo.exceptions import ConnectionLoss, NoNodeError

from offerd.model.errors import InvalidError
from offerd.store.zookeeper.address import ZkAddress
from offerd.store.zookeeper.session import SessionError, ZkSession
from offerd.wire.codec import JSON
from offerd.wire.errors import WireError
from offerd.wire.proto import mesos_pb2 as pb

LABEL = "json.info_"
RETRY_SECONDS = 0.1

_CANDIDATE = re.compile(re.escape(LABEL) + "[0-9]{10}")


class _LeaderNode(NamedTuple):
    node: str
    info: pb.MasterInfo


async def candidates(session: ZkSession) -> list[str]:
    """Return the paths of the masters' nodes, the leader's first. The session is woken when they change."""
    client, path = session.client, session.address.path
    try:
        children = await session.result(client.get_children_async(path, session.wake))
    except NoNodeError:
        if await session.result(client.exists_async(path, session.wake)):
            session.wake()
        return []
    return [f"{path}/{child}" for child in sorted(children) if _CANDIDATE.fullmatch(child)]


async def first_leader(session: ZkSession, nodes: list[str]) -> _LeaderNode | None:
    for node in nodes:
        with contextlib.suppress(NoNodeError):
            data, _ = await session.result(session.client.get_async(node))
            try:
                return _LeaderNode(node, JSON.parse(pb.MasterInfo, data or b""))
            except WireError as error:
                raise InvalidError(f"The ZooKeeper node {node} describes no master: {error}. Delete it.") from None
    return None


async def follow_leader(
    address: ZkAddress,
    timeout: float,
    on_leader: Callable[[pb.MasterInfo | None], object],
    on_trouble: Callable[[SessionError], object],
) -> NoReturn:
    """Call `on_leader` at first and at each change. While ZooKeeper is away, the last known leader stands."""
    reported: _LeaderNode | None = _LeaderNode("", pb.MasterInfo())
    while True:
        try:
            async with ZkSession(address, timeout) as session:
                while True:
                    await session.connected()
                    with contextlib.suppress(ConnectionLoss):
                        if (leader := await first_leader(session, await candidates(session))) != reported:
                            reported = leader
                            on_leader(leader.info if leader else None)
                    await session.wait_for_change()
        except SessionError as error:
            on_trouble(error)
            await asyncio.sleep(RETRY_SECONDS)
