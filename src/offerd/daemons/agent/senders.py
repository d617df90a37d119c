"""Whose messages the agent takes: its master's, each executor's own, and a v0 scheduler's to its executors."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from offerd.agent.protocol.messages import require_master
from offerd.agent.state.agent import Agent
from offerd.agent.state.records import Framework
from offerd.daemons.agent.access import AgentAccess
from offerd.daemons.agent.authorizer import admit_executor
from offerd.daemons.agent.executor_v0 import EXECUTOR_MESSAGES
from offerd.model.errors import ForbiddenError
from offerd.model.services import address_of, host_of
from offerd.net.auth.driver_tokens import has_token
from offerd.net.callers import Realm, is_own_address, owner_of_port
from offerd.net.http import Request, is_libprocess_itself
from offerd.net.libprocess.sender_bindings import SenderBindings, require_unopposed
from offerd.net.libprocess.transport import Authorizer, MessageTransport, by_full_name
from offerd.net.tls import is_same_holder
from offerd.wire import codec
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

_AUTHENTICATION_MESSAGES = (
    internal.AuthenticationMechanismsMessage,
    internal.AuthenticationStepMessage,
    internal.AuthenticationCompletedMessage,
    internal.AuthenticationFailedMessage,
    internal.AuthenticationErrorMessage,
)


class Senders:
    def __init__(self, access: AgentAccess, agent: Agent, transport: MessageTransport | None = None) -> None:
        """`transport` is given if TLS proves who peers are. Orders then need the master's certificate."""
        self._access, self._agent, self._transport = access, agent, transport
        self._masters, self._executors = SenderBindings(), SenderBindings()

    def authorizers(self, orders: Iterable[str]) -> dict[str, Authorizer]:
        """`orders` are the names of the messages that the core takes from the master."""
        special: dict[type[Message], Authorizer] = {
            internal.FrameworkToExecutorMessage: self._from_framework,
            **{kind: partial(self._from_executor, kind) for kind in EXECUTOR_MESSAGES},
            **dict.fromkeys(_AUTHENTICATION_MESSAGES, self.from_masters_machine),
        }
        return dict.fromkeys(orders, self._from_master) | by_full_name(special)

    def from_masters_machine(self, request: Request, sender: str) -> None:
        require_master(self._agent, sender)
        master, caller = self._agent.config.master, request.caller
        ip, peer = host_of(master), caller.peer
        if peer.is_local and not self._transport:  # A master that has a certificate may run as any user.
            self._access.authenticator.require(caller, Realm.MASTER)
        # On this machine, Mesos calls from whichever address the kernel picks.
        is_same_machine = peer.uid is not None and peer.ip == "127.0.0.1" and is_own_address(ip)
        if peer.ip != ip and not is_same_machine and self._access.flags.require_peer_address_ip_match:
            raise ForbiddenError(f"This agent follows {master}, and takes no orders from {peer.ip}")
        if self._transport:  # An address can be forged, unlike the certificate that the link to the master verified.
            link = self._transport.links.get(address_of(master))
            if not (link and is_same_holder(link.certificate, peer.transport.get_extra_info("peercert"))):
                raise ForbiddenError(f"This agent takes orders only with the certificate of {master}")

    def _from_master(self, request: Request, sender: str) -> None:
        """A registered agent takes orders only over the connection on which the master registered it."""
        master, peer = self._agent.config.master, request.caller.peer
        if (holder := self._masters.holders.get(master)) is not peer:
            self.from_masters_machine(request, sender)
            require_unopposed(holder if self._agent.registered else None, sender, request)
            self._masters.bind(master, peer)

    def _from_executor(self, kind: type[Message], request: Request, sender: str) -> None:
        caller = request.caller
        if Realm.ANY_EXECUTOR not in caller.realms:
            if caller.peer.uid is None:
                raise self._access.authenticator.refusal(caller, Realm.ANY_EXECUTOR)
            message: Any = codec.parse(kind, request.body)
            named = message.update if kind is internal.StatusUpdateMessage else message
            admit_executor(self._agent, caller, named.framework_id.value, named.executor_id.value)
        if (holder := self._executors.holders.get(sender)) is not caller.peer:
            self._access.check_address(sender, caller)
            require_unopposed(holder, sender, request)
            if is_libprocess_itself(request.headers):
                self._executors.bind(sender, caller.peer)

    def _from_framework(self, request: Request, sender: str) -> None:
        if address_of(sender) == address_of(self._agent.config.master):
            self._from_master(request, sender)
            return
        caller, message = request.caller, codec.parse(internal.FrameworkToExecutorMessage, request.body)
        framework = self._agent.frameworks.get(message.framework_id.value)
        if framework is None or framework.pid != sender or not _is_scheduler(request, framework):
            raise ForbiddenError(f"Only its own scheduler may write to executors of '{message.framework_id.value}'")
        self._access.check_address(sender, caller)


def _is_scheduler(request: Request, framework: Framework) -> bool:
    if Realm.MASTER in request.caller.realms:
        return True
    if request.peer.uid is not None and request.peer.uid == owner_of_port(address_of(framework.pid)):
        return True
    if digest := pb.FrameworkInfo.FromString(framework.info).driver_token_digest:
        return has_token(request.body, digest)
    return request.peer.uid is None  # Mesos's master gives no token, which leaves only the address to go by.
