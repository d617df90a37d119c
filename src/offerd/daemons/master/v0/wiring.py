"""Adds v0 schedulers, authentication and the check of every message's sender to a master."""

from functools import partial

from offerd.daemons.access import Access
from offerd.daemons.master.v0.schedulers import Schedulers
from offerd.daemons.master.v0.senders import Senders
from offerd.master.state.master import Master
from offerd.model.access.rate_limits import Throttles
from offerd.net.auth.cram_md5 import Authenticator
from offerd.net.libprocess.link import MessageHandler
from offerd.net.libprocess.transport import MessageTransport
from offerd.wire.proto import internal_pb2 as internal


def add_v0(
    master: Master, transport: MessageTransport, access: Access, timeout: float, throttles: Throttles | None
) -> None:
    """Call this after the handlers of agents' messages are registered, since it wraps two of them."""
    authenticator = Authenticator(
        transport,
        master.clock,
        access.credentials,
        timeout,
        check_claim=lambda pid, claim, request: senders.check_claim(pid, claim, request),
        on_change=lambda pid: senders.release(pid),
    )
    schedulers = Schedulers(master, transport, authenticator, throttles)
    transport.handle(schedulers.handlers())
    name = internal.AuthenticateMessage.DESCRIPTOR.full_name
    transport.handle({name: partial(_count_authentication, master, transport.handlers[name])})
    for kind in (internal.RegisterSlaveMessage, internal.ReregisterSlaveMessage):
        transport.handle(
            {kind.DESCRIPTOR.full_name: transport.once_linked(transport.handlers[kind.DESCRIPTOR.full_name])}
        )
    senders: Senders = Senders(access, transport, authenticator, schedulers)
    transport.authorize(senders.authorizers(), unhandled=senders.from_agent)


def _count_authentication(master: Master, authenticate: MessageHandler, sender: str, body: bytes) -> None:
    master.metrics.counts["messages_authenticate"] += 1
    authenticate(sender, body)
