"""A master with --zk: it stands by, leads for a term, and then stands for election again."""

import asyncio
import contextlib
import re
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import NoReturn
from urllib.parse import quote

import structlog
from kazoo.exceptions import KazooException

from offerd.daemons.common_routes import add_common_routes, legacy_json, metrics_json
from offerd.daemons.garbage import collect_everything
from offerd.daemons.master.jobs.stores import lock_jobs
from offerd.daemons.master.registry_locations import WorkDir
from offerd.daemons.master.uploads.copies import Copier, serve_copies
from offerd.daemons.master.uploads.files import UPLOADS
from offerd.daemons.prometheus import scrape
from offerd.daemons.shell import Shell
from offerd.master.registry.tables import USERS, decode_logins
from offerd.master.state.master import Master
from offerd.master.views.metrics import election_metrics
from offerd.model.access.evaluator import Evaluator
from offerd.model.errors import ConflictError, NotFoundError, OfferdError, UnavailableError
from offerd.model.metrics import Samples
from offerd.model.phrases import NO_ENDPOINT
from offerd.model.services import address_of
from offerd.net.http import ACCEPTED, Request, Response
from offerd.net.libprocess.link import CONNECT_SECONDS
from offerd.store.group_commit import GroupedStore
from offerd.store.zookeeper.address import ZkAddress
from offerd.store.zookeeper.copying import COPY_SECONDS, CopiedJournal, copy_news
from offerd.store.zookeeper.detector import RETRY_SECONDS, candidates, first_leader
from offerd.store.zookeeper.election import Lease, win
from offerd.store.zookeeper.journal import ZkJournal
from offerd.store.zookeeper.local_copy import JOBS, REGISTRY, LocalCopy
from offerd.store.zookeeper.session import SessionError, ZkSession
from offerd.wire.proto import mesos_pb2 as pb

# A client that finds the port closed before ZooKeeper has named the successor backs off for seconds.
HANDOVER_SECONDS = 0.3
LISTING_SECONDS = 2  # How often the leader asks which masters stand by.

_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE")
_URL_PUNCTUATION = "!#$%&'()*+,/:;=?@[]"
_AGENT = re.compile(rb"egisterSlaveMessage|slave\([0-9]+\)@")

log = structlog.get_logger()


class Candidate:
    """Takes part in elections, and starts a new core for each term that it wins."""

    def __init__(
        self,
        shell: Shell,
        evaluator: Evaluator,
        info: pb.MasterInfo,
        start_core: Callable[[pb.MasterInfo, str, Sequence[str], Copier], Master],
    ) -> None:
        """`start_core` is also given the leader's node, the standbys' addresses as they change, and a `Copier`."""
        self._shell, self._evaluator, self._info, self._start_core = shell, evaluator, info, start_core
        self._users: dict[bytes, bytes] | None = None  # The table that the evaluator has, while standing by.
        self._standby = Standby(shell)
        self._standby.take_the_port()
        self._copy = LocalCopy(shell.flags.work_dir)
        self._core: weakref.finalize[..., Master] | None = None

    async def serve(self, address: ZkAddress, timeout: float) -> None:
        """Stand for election and serve until the daemon stops."""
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
                async with ZkSession(address, timeout) as session:
                    await session.prepare(REGISTRY)
                    lease = await self._stand_by(session)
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

    async def _stand_by(self, session: ZkSession) -> Lease:
        """Return once this master has won the election."""
        journal = ZkJournal(session, may_write=lambda: session.client.connected)
        await asyncio.to_thread(journal.read)
        self._check_that_nothing_is_lost(journal, session.address)
        if self._copy.position is None:  # Without a first copy a wipe would go unnoticed, so a failure stops the start.
            await asyncio.to_thread(self._copy.replace, journal.position, journal.tables)
        self._users = None
        self._follow_users(journal)
        uploads = self._copier(session)
        following = self._shell.run_in_background(uploads.keep_following())
        copying, is_over = asyncio.create_task(self._keep_copying(journal, uploads)), threading.Event()
        threading.Thread(target=self._keep_copying_jobs, args=(session, is_over), daemon=True).start()
        try:
            return await win(session, self._info, self._follow)
        finally:
            following.cancel()
            copying.cancel()
            is_over.set()

    async def _keep_copying(self, journal: ZkJournal, uploads: Copier) -> NoReturn:
        pause = COPY_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = await asyncio.to_thread(copy_news, journal, self._copy)
            self._follow_users(journal)
            if journal.position == self._copy.position:  # Otherwise the read has failed, or ZooKeeper was wiped.
                uploads.follow(journal.tables.get(UPLOADS, {}))

    def _keep_copying_jobs(self, session: ZkSession, is_over: threading.Event) -> None:
        """This has a thread of its own, which holds the lock on the copy until it has made its last write."""
        if is_over.wait(COPY_SECONDS):
            return
        work_dir = self._shell.flags.work_dir
        journal = ZkJournal(session, may_write=lambda: session.client.connected and not is_over.is_set(), name=JOBS)
        try:
            with lock_jobs(work_dir), contextlib.closing(LocalCopy(work_dir, JOBS)) as copy:
                while not is_over.wait(copy_news(journal, copy)):
                    pass
        except OfferdError as error:
            log.warning("this master keeps no copy of the jobs store", reason=str(error))

    def _follow_users(self, journal: ZkJournal) -> None:
        """A standby serves its own metrics and flags, so it must know the users too."""
        if (users := journal.tables.get(USERS, {})) == self._users:
            return
        self._users, before = dict(users), self._evaluator.logins
        self._evaluator.load(decode_logins(users))
        changed = {name for name, login in before.items() if self._evaluator.logins.get(name) != login}
        self._shell.end_sessions(lambda caller: caller.principal in changed)

    def _follow(self, leader: pb.MasterInfo | None) -> None:
        if leader and leader != self._standby.leader:
            log.info("standing by", leader=leader.pid)
        self._standby.leader = leader

    async def _lead(self, session: ZkSession, lease: Lease) -> SessionError:
        """Lead for one term, and return why it ended."""
        journal = ZkJournal(session, lease.node, lease.holds)
        # This blocks on purpose: peers who have heard of the election wait in their sockets, and are not refused.
        journal.take_over()
        self._check_that_nothing_is_lost(journal, session.address)
        store = GroupedStore(CopiedJournal(journal, self._copy), lease.give_up)
        try:
            self._shell.begin_term(store, lease.holds)
            info = pb.MasterInfo.FromString(self._info.SerializeToString())
            standbys: list[str] = []
            self._shell.run_for_term(self._keep_listing(session, standbys))
            self._core = weakref.finalize(
                self._start_core(info, lease.node, standbys, self._copier(session)),
                log.info,
                "freed a term's memory",
                master_id=info.id,
            )
            self._core.atexit = False
            log.info("elected", master_id=info.id)
            cause = await lease.lapse()
        finally:
            self._shell.end_term()
            log.info("stepped down")
        self._shell.cut_off_peers()
        self._standby.take_the_port()
        return cause

    async def _keep_listing(self, session: ZkSession, standbys: list[str]) -> NoReturn:
        """The dashboard learns from the leader where to look for its successor."""
        while True:
            with contextlib.suppress(OfferdError):  # The lease decides whether the term goes on.
                standbys[:] = map(_address_of, await self._other_masters(session))
            await asyncio.sleep(LISTING_SECONDS)

    async def _other_masters(self, session: ZkSession) -> list[pb.MasterInfo]:
        try:
            found = [await first_leader(session, [node]) for node in await candidates(session)]
        except KazooException:
            raise session.unreachable() from None
        return [it.info for it in found if it and it.info.pid != self._shell.pid]

    def _copier(self, session: ZkSession) -> Copier:
        async def addresses() -> list[str]:
            return [address_of(it.pid) for it in await self._other_masters(session)]

        return Copier(self._shell, addresses)

    def _check_that_nothing_is_lost(self, journal: ZkJournal, address: ZkAddress) -> None:
        self._copy.check(address, journal.position)
        work_dir = self._shell.flags.work_dir
        if self._copy.position is None and not journal.tables and WorkDir(work_dir).has_registry():
            raise ConflictError(
                f"{work_dir} holds a registry, and {address} has none. Move it with "
                f"'offerd registry --from {work_dir} --to {address}', or use an empty --work_dir."
            )

    def _free_memory(self, core: "weakref.finalize[..., Master] | None") -> None:
        collect_everything()
        if core and core.alive:  # A link that is still being dialled refers to the old core.
            self._shell.loop.call_later(CONNECT_SECONDS, collect_everything)


class Standby:
    """What a master answers while it does not lead."""

    def __init__(self, shell: Shell) -> None:
        self._shell, self._started = shell, time.monotonic()
        self.leader: pb.MasterInfo | None = None

    def take_the_port(self) -> None:
        router = self._shell.router
        router.start_over(self._ignore)
        router.add("", self._pass_on, _METHODS)
        router.add("/redirect", lambda request: self._redirect(""))
        router.add("/metrics/snapshot", lambda request: legacy_json(request, metrics_json(self._metrics())))
        router.add("/metrics", lambda request: scrape(self._metrics(), self._shell.tls))
        add_common_routes(self._shell)
        serve_copies(self._shell)

    def _ignore(self, request: Request) -> Response:
        """Drop a libprocess message, and close the connection if an agent sent it.

        An agent that is cut off tries again soon, whereas one that is ignored backs off for up to a minute. A
        scheduler's driver tries again either way, but never reopens its link.
        """
        sender = request.headers.get(b"libprocess-from") or request.headers.get(b"user-agent", b"")
        asks_for = request.body if request.target.endswith(b".AuthenticateMessage") else b""
        if _AGENT.search(request.target + sender + asks_for):
            self._shell.loop.call_soon(request.transport.close)
        else:
            reason = "This master does not lead"
            log.warning(
                "refused a message", message=request.path, sender=sender.decode(errors="replace"), reason=reason
            )
        return ACCEPTED

    def _metrics(self) -> Samples:
        return election_metrics(False, time.monotonic() - self._started)

    def _pass_on(self, request: Request) -> Response:
        if not request.target.startswith(b"/"):  # Anything else would become part of the leader's address.
            raise NotFoundError(f"{NO_ENDPOINT} {request.path!r}")
        return self._redirect(quote(request.target, _URL_PUNCTUATION))

    def _redirect(self, target: str) -> Response:
        leader = self.leader
        if not leader or leader.pid == self._shell.pid:  # The node of an earlier run or term has yet to expire.
            raise UnavailableError("No leader elected")
        return Response(307, headers={"Location": f"//{_address_of(leader)}{target}"})


def _address_of(master: pb.MasterInfo) -> str:
    return f"{quote(master.hostname or master.address.ip, '')}:{master.port}"
