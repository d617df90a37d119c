"""A master on ZooKeeper: it stands by, leads for a term, and stands again."""

import asyncio
import uuid
import weakref
from collections.abc import Callable
from typing import NoReturn

import structlog

from offerd.daemons.garbage import collect_everything
from offerd.daemons.master.places import WorkDir
from offerd.daemons.master.standby import Standby
from offerd.daemons.shell import Shell
from offerd.master.state import Master
from offerd.model.errors import ConflictError
from offerd.net.link import CONNECT_SECONDS
from offerd.store.grouping import GroupedStore
from offerd.store.zookeeper.address import ZkAddress
from offerd.store.zookeeper.detector import RETRY_SECONDS
from offerd.store.zookeeper.election import Lease, win
from offerd.store.zookeeper.journal import REGISTRY, Journal
from offerd.store.zookeeper.session import Session, SessionError
from offerd.wire.proto import mesos_pb2 as pb

# A client that finds the port closed before ZooKeeper has named the successor backs off for seconds.
HANDOVER_SECONDS = 0.3

log = structlog.get_logger()


class Candidate:
    def __init__(self, shell: Shell, info: pb.MasterInfo, start_core: Callable[[pb.MasterInfo], Master]) -> None:
        self._shell, self._info, self._start_core = shell, info, start_core
        self._standby = Standby(shell)
        self._standby.take_the_port()
        self._core: weakref.finalize[..., Master] | None = None

    async def serve(self, address: ZkAddress, timeout: float) -> None:
        """Until the shell stops."""
        campaign = asyncio.create_task(self._campaign(address, timeout))
        campaign.add_done_callback(lambda _: self._shell.stop())
        try:
            await self._shell.serve()
        finally:
            campaign.cancel()
            await asyncio.wait([campaign])
        if not campaign.cancelled():
            campaign.result()
        if self._core:
            await asyncio.sleep(HANDOVER_SECONDS)

    async def _campaign(self, address: ZkAddress, timeout: float) -> NoReturn:
        while True:
            self._info.id = str(uuid.uuid4())  # The IDs of agents, frameworks and offers begin with it.
            try:
                async with Session(address, timeout) as session:
                    await session.prepare(REGISTRY)
                    lease = await win(session, self._info, self._follow)
                    try:
                        raise await self._lead(session, lease)
                    finally:
                        lease.resign()
            except SessionError as error:
                log.warning("standing for election again", reason=str(error))
            self._follow(None)
            self._shell.loop.call_later(RETRY_SECONDS, self._free_memory, self._core)
            self._core = None
            await asyncio.sleep(RETRY_SECONDS)

    def _follow(self, leader: pb.MasterInfo | None) -> None:
        if leader and leader != self._standby.leader:
            log.info("standing by", leader=leader.pid)
        self._standby.leader = leader

    async def _lead(self, session: Session, lease: Lease) -> SessionError:
        """Return why the term has ended."""
        journal = Journal(session, lease.node, lease.holds)
        # This blocks on purpose: those who have heard of the election wait in their sockets, and are not refused.
        journal.take_over()
        if not journal.tables:
            self._check_that_nothing_is_left_behind(session.address)
        store = GroupedStore(journal, lease.give_up)
        try:
            self._shell.begin_term(store, lease.holds)
            info = pb.MasterInfo.FromString(self._info.SerializeToString())
            self._core = weakref.finalize(self._start_core(info), log.info, "freed a term's memory", master_id=info.id)
            self._core.atexit = False
            log.info("elected", master_id=info.id)
            cause = await lease.lapse()
        finally:
            self._shell.end_term()
            log.info("stepped down")
        self._shell.cut_off_peers()
        self._standby.take_the_port()
        return cause

    def _check_that_nothing_is_left_behind(self, address: ZkAddress) -> None:
        work_dir = self._shell.flags.work_dir
        if WorkDir(work_dir).has_registry():
            raise ConflictError(
                f"{work_dir} holds a registry, and {address} has none. Move it with "
                f"'offerd registry --from {work_dir} --to {address}', or use an empty --work_dir."
            )

    def _free_memory(self, core: "weakref.finalize[..., Master] | None") -> None:
        collect_everything()
        if core and core.alive:  # A link that is still being dialled holds on to it.
            self._shell.loop.call_later(CONNECT_SECONDS, collect_everything)
