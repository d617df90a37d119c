"""Adds v0 schedulers and authentication to a master."""

from functools import partial

import structlog

from offerd.daemons.credential_files import read_credentials
from offerd.daemons.flag_loader import FlagError
from offerd.daemons.master.v0.flags import AuthenticationFlags
from offerd.daemons.master.v0.schedulers import Schedulers
from offerd.master.state import Master
from offerd.model.credentials import Credential
from offerd.model.errors import ForbiddenError
from offerd.net.cram_md5 import Authenticator
from offerd.net.libprocess import MessageHandler, Post
from offerd.wire.proto import internal_pb2 as internal

log = structlog.get_logger()


def add_v0(master: Master, post: Post, flags: AuthenticationFlags) -> None:
    """Call this once `post` has the handlers for agents' messages, since it guards two of them."""
    authenticator = Authenticator(post, master.clock, _credentials(flags), flags.authentication_v0_timeout)
    post.handle(Schedulers(master, post, authenticator, flags.authenticate_frameworks).handlers())
    name = internal.AuthenticateMessage.DESCRIPTOR.full_name
    post.handle({name: partial(_count_authentication, master, post.handlers[name])})
    for kind in (internal.RegisterSlaveMessage, internal.ReregisterSlaveMessage):
        admit = post.handlers[kind.DESCRIPTOR.full_name]
        if flags.authenticate_agents:
            admit = partial(_if_authenticated, authenticator, admit)
        post.handle({kind.DESCRIPTOR.full_name: post.once_linked(admit)})


def _credentials(flags: AuthenticationFlags) -> dict[str, Credential]:
    if flags.credentials:
        credentials = read_credentials(flags.credentials)
        log.warning("--credentials are asked of agents and v0 schedulers only: the HTTP APIs take anyone's calls")
        return credentials
    if flags.authenticate_agents or flags.authenticate_frameworks:
        name = "--authenticate_agents" if flags.authenticate_agents else "--authenticate_frameworks"
        raise FlagError(f"{name} would admit nobody without --credentials. Give both, or neither.")
    return {}


def _count_authentication(master: Master, authenticate: MessageHandler, sender: str, body: bytes) -> None:
    master.counts["messages_authenticate"] += 1
    authenticate(sender, body)


def _if_authenticated(authenticator: Authenticator, admit: MessageHandler, sender: str, body: bytes) -> None:
    if authenticator.principal_of(sender) is None:
        raise ForbiddenError(f"Agent at {sender} is not authenticated: start it with --credential")
    admit(sender, body)
