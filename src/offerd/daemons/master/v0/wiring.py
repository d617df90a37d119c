"""Adds v0 schedulers and authentication to a master, and has it screen every message."""

from functools import partial

from offerd.daemons.access import Access
from offerd.daemons.master.v0.schedulers import Schedulers
from offerd.daemons.master.v0.senders import Senders
from offerd.master.state.master import Master
from offerd.model.throttles import Throttles
from offerd.net.cram_md5 import Authenticator
from offerd.net.libprocess import Post
from offerd.net.link import MessageHandler
from offerd.wire.proto import internal_pb2 as internal


def add_v0(master: Master, post: Post, access: Access, timeout: float, throttles: Throttles | None) -> None:
    """Call this once `post` has the handlers for agents' messages, since it wraps two of them."""
    authenticator = Authenticator(post, master.clock, access.credentials, timeout)
    schedulers = Schedulers(master, post, authenticator, throttles)
    post.handle(schedulers.handlers())
    name = internal.AuthenticateMessage.DESCRIPTOR.full_name
    post.handle({name: partial(_count_authentication, master, post.handlers[name])})
    for kind in (internal.RegisterSlaveMessage, internal.ReregisterSlaveMessage):
        post.handle({kind.DESCRIPTOR.full_name: post.once_linked(post.handlers[kind.DESCRIPTOR.full_name])})
    senders = Senders(access, post, authenticator, schedulers)
    post.screen(senders.screens(), unhandled=senders.from_agent)


def _count_authentication(master: Master, authenticate: MessageHandler, sender: str, body: bytes) -> None:
    master.counts["messages_authenticate"] += 1
    authenticate(sender, body)
