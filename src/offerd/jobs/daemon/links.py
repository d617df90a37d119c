"""What the core hears of the cluster: a subscription for each submitter, and the list of agents.

The framework speaks only to the master that started it. That master ends it before it sends anyone to another leader.
"""

import asyncio
import os
import ssl
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial

import structlog

from offerd.client.connection.config import ClientConfig
from offerd.client.connection.http import Http
from offerd.client.connection.leader import Leader
from offerd.client.connection.login import Login
from offerd.client.jobs.placement import Agent
from offerd.client.scheduler.subscription import Subscription
from offerd.daemons.master.jobs.channel import Agents, Channel, Config, ListAgents
from offerd.jobs.daemon.bugs import call_core
from offerd.jobs.state.world import ListedAgent, Listener
from offerd.model.errors import OfferdError, UnavailableError
from offerd.model.phrases import FAILED_OVER
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Response
from offerd.wire.proto.scheduler_pb2 import Call

PATIENCE_SECONDS = 5.0  # After so long without a subscription, the certificate is read again.
RETRY_SECONDS = 0.5
AGENTS_PER_TURN = 200

log = structlog.get_logger()

_running: set[asyncio.Task[None]] = set()  # The event loop does not keep its tasks alive.


class _OwnMasterLogin(Login):
    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        """The master's certificate is not checked, since this process lives only while its parent holds the port."""
        if not self.config.cert_file:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        try:
            context.load_cert_chain(self.config.cert_file, self.config.key_file)
        except OSError as error:
            raise UnavailableError(f"Cannot use {self.config.cert_file} for TLS: {error}.") from None
        return context


class MasterLink:
    """A `Link`, logged in as the framework's principal."""

    def __init__(self, config: Config, info: pb.FrameworkInfo, listener: Listener) -> None:
        self._config, self._listener = config, listener
        self._info = pb.FrameworkInfo.FromString(info.SerializeToString())
        self._subscription: Subscription | None = None
        _running.add(task := asyncio.create_task(self._stay_subscribed()))
        task.add_done_callback(_on_done)

    def send(self, call: Call) -> None:
        if self._subscription:
            self._subscription.send(call)

    async def _stay_subscribed(self) -> None:
        while True:
            try:
                await self._subscribe()
            except OfferdError as error:
                error.__traceback__ = None  # It would be in a cycle, as in `Subscription.run`.
                if FAILED_OVER in str(error):  # A subscription of a framework that has died came late.
                    call_core(self._listener.lost)
                elif not isinstance(error, UnavailableError):
                    self._subscription = None  # It refers back to this object.
                    call_core(self._listener.rejected, str(error))
                    return
                log.warning("the jobs framework cannot subscribe", framework_id=self._info.id.value, reason=str(error))
            await asyncio.sleep(RETRY_SECONDS)

    async def _subscribe(self) -> None:
        cert_file, key_file = map(os.fsdecode, self._config.certificate or (b"", b""))
        secret = self._config.delegate_secret
        login = _OwnMasterLogin(ClientConfig((), self._info.principal, secret, cert_file=cert_file, key_file=key_file))
        async with Http("master", login) as http:
            self._subscription = Subscription(
                http,
                Leader(self._config.master_url, login),
                self._info,
                on_event=partial(call_core, self._listener.receive),
                on_lost=lambda error: call_core(self._listener.lost),
                master_has_limits=True,
                on_refused=lambda error, call: call_core(self._listener.refused, error),
            )
            await self._subscription.run(PATIENCE_SECONDS)


def _on_done(task: asyncio.Task[None]) -> None:
    _running.discard(task)
    if not task.cancelled():
        task.result()


class AgentLister:
    def __init__(self, config: Config, channel: Channel) -> None:
        self._channel, self._scheme = channel, config.master_url.partition(":")[0]
        self._askers: deque[Callable[[list[ListedAgent] | None], None]] = deque()

    def ask(self, on_listed: Callable[[list[ListedAgent] | None], None]) -> None:
        self._askers.append(on_listed)
        self._channel.send(ListAgents())

    async def receive(self, agents: Agents) -> None:
        listed = []
        for number, it in enumerate(map(Response.GetAgents.Agent.FromString, agents.listed), 1):
            volumes = (each for each in it.total_resources if each.disk.HasField("persistence"))
            kept = frozenset((each.reservations[-1].role, each.disk.persistence.id) for each in volumes)
            listed.append(ListedAgent(Agent.listed(it, self._scheme), it.active, kept))
            if number % AGENTS_PER_TURN == 0:
                await asyncio.sleep(0)
        call_core(self._askers.popleft(), listed)
