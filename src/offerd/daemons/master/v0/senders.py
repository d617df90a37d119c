"""Decides whose libprocess messages the master accepts.

A sender is admitted by its credential or by its Unix user. After that it is recognized by its connection or, if it is
Apache's scheduler driver, by its token. The core checks that a sender speaks only of its own agent or framework.
"""

import asyncio
import re

import structlog
from google.protobuf.message import Message

from offerd.daemons.access import Access
from offerd.daemons.master.v0.schedulers import CALL, Schedulers, is_subscription
from offerd.daemons.master.v0.translation import OLD_MESSAGES
from offerd.model.access.users import Login, UserKind
from offerd.model.errors import ForbiddenError, UnavailableError
from offerd.model.services import address_of
from offerd.net.auth.cram_md5 import Authenticator, Proof
from offerd.net.auth.driver_tokens import has_token
from offerd.net.callers import Caller, Realm
from offerd.net.http import HttpError, Request, is_libprocess_itself
from offerd.net.libprocess.sender_bindings import SenderBindings, require_unopposed
from offerd.net.libprocess.transport import Authorizer, MessageTransport, by_full_name
from offerd.wire.proto import internal_pb2 as internal

MAX_AUTHENTICATION_BYTES = 2048  # A first message is kept until its sender has been called back.
MAX_UNPROVEN_BYTES = 64 << 10  # The subscription of a driver that has hung up is kept until it is checked.

_APACHE = re.compile(r"scheduler-[0-9a-f-]{36}@")
_REMEDIES = {
    Realm.AGENT: "Agent at {} is not authenticated: start it with --credential",
    Realm.DRIVER: "Framework at {} is not authenticated",
}

log = structlog.get_logger()


class Senders:
    def __init__(
        self, access: Access, transport: MessageTransport, authenticator: Authenticator, schedulers: Schedulers
    ) -> None:
        self._transport = transport
        self._access, self._authenticator, self._schedulers = access, authenticator, schedulers
        self._agents, self._drivers = SenderBindings(), SenderBindings()
        self._probes: dict[str, asyncio.Task[None]] = {}  # By the address where a driver is being looked for.
        self._confirmed: Request | None = None

    def authorizers(self) -> dict[str, Authorizer]:
        agent_messages = (
            internal.UnregisterSlaveMessage,
            internal.PongSlaveMessage,
            internal.UpdateSlaveMessage,
            internal.UpdateOperationStatusMessage,
            internal.StatusUpdateMessage,
            internal.ExecutorToFrameworkMessage,
            internal.ExitedExecutorMessage,
            internal.ReadUploadMessage,
        )
        driver_messages: tuple[type[Message], ...] = (internal.DeactivateFrameworkMessage, *OLD_MESSAGES)
        subscriptions = (internal.RegisterFrameworkMessage, internal.ReregisterFrameworkMessage)
        steps = (internal.AuthenticateMessage, internal.AuthenticationStartMessage, internal.AuthenticationStepMessage)
        return {CALL: self._call_from_driver} | by_full_name(
            dict.fromkeys(agent_messages, self.from_agent)
            | dict.fromkeys((internal.RegisterSlaveMessage, internal.ReregisterSlaveMessage), self._from_new_agent)
            | dict.fromkeys(driver_messages, self._from_driver)
            | dict.fromkeys(subscriptions, self._from_new_driver)
            | dict.fromkeys(steps, self._from_unauthenticated)
        )

    def from_agent(self, request: Request, sender: str) -> None:
        if (holder := self._agents.holders.get(sender)) is request.peer:
            return
        if not holder and request.peer.has_hung_up and address_of(sender) in self._transport.links:
            # Mesos's agent has lost its link, and hangs up after each message. This makes it link and register again.
            self._transport.tell(sender, internal.PingSlaveMessage(connected=False))
        self._admit(Realm.AGENT, self._agents, request, sender)

    def _from_new_agent(self, request: Request, sender: str) -> None:
        """Admit a registering agent, which may take over from a connection that it has given up but that looks open."""
        holder, peer = self._agents.holders.get(sender), request.caller.peer
        if holder is not peer:
            self._admit(Realm.AGENT, self._agents, request, sender, takes_over=bool(holder and holder.is_like(peer)))

    def _call_from_driver(self, request: Request, sender: str) -> None:
        if self._drivers.holders.get(sender) is request.peer:
            return
        body = request.body
        if not self._has_token(request, sender):
            may_be_unproven = _APACHE.match(sender) and len(body) <= MAX_UNPROVEN_BYTES and self._is_unknown(request)
            if may_be_unproven and is_subscription(body):
                self._check_unproven_subscription(request, sender)
            else:
                self._from_new_driver(request, sender)
        elif is_subscription(body):  # The token identifies the driver, but it must also still be admitted.
            if self._is_unknown(request):
                self._check_owner_of_port(request, sender)
            else:
                self._admit(Realm.DRIVER, self._drivers, request, sender)

    def _from_driver(self, request: Request, sender: str) -> None:
        if self._drivers.holders.get(sender) is not request.peer and not self._has_token(request, sender):
            self._from_new_driver(request, sender)

    def _from_new_driver(self, request: Request, sender: str) -> None:
        """Admit a driver that shows no token, by its connection alone."""
        if self._drivers.holders.get(sender) is request.peer:
            return
        stream = self._schedulers.stream_of(sender)
        if self._is_unknown(request) or (request.peer.uid is None and stream and stream.returns_token):
            raise ForbiddenError(f"Not admitted: {request.peer} lacks the token that the master gives to {sender}")
        self._admit(Realm.DRIVER, self._drivers, request, sender)

    def _is_unknown(self, request: Request) -> bool:
        """Whether the sender hung up before its user could be looked up, on a master that does not admit every user."""
        return Realm.DRIVER not in request.caller.realms and request.peer.has_hung_up

    def _has_token(self, request: Request, sender: str) -> bool:
        if not has_token(request.body, self._schedulers.tokens.digest_for(sender)):
            return False
        if (stream := self._schedulers.stream_of(sender)) and not stream.returns_token:
            stream.returns_token = True
            self._drivers.release(sender)  # Another user of its machine may have taken the name meanwhile.
        return True

    def _check_unproven_subscription(self, request: Request, sender: str) -> None:
        """Admit a subscription from a driver that hung up and has no token yet.

        It counts as sent by the user who owns the driver's port, if a driver is listening there. Nothing proves that
        the driver wrote it, so it must harm nobody. If it is refused, the driver repeats it.
        """
        self._check_owner_of_port(request, sender)
        if not self._schedulers.is_harmless(sender, request.body):
            raise ForbiddenError(
                f"{request.peer} hung up, so it may neither replace a scheduler nor change a framework"
            )
        if self._confirmed is not request:
            if (address := address_of(sender)) in self._probes:
                raise UnavailableError(f"Another subscription from {address} is being checked; try again")
            request.authorize_only = True
            self._probes[address] = asyncio.create_task(self._confirm(request, sender))

    def _check_owner_of_port(self, request: Request, sender: str) -> None:
        owner = request.peer.as_listener_at(address_of(sender))
        self._check(Realm.DRIVER, self._drivers, request, sender, self._access.authenticator.identify(owner, b"", b""))

    async def _confirm(self, request: Request, sender: str) -> None:
        try:
            if await self._transport.is_running(sender, request.peer.account):
                self._confirmed = request
                self._transport.receive_again(request)
            else:
                log.warning("refused a message", message=CALL, sender=sender, reason="No such driver is running")
        except Exception as error:
            context = {"message": "a subscription failed in the middle of a change", "exception": error}
            asyncio.get_running_loop().call_exception_handler(context)
        finally:
            self._confirmed = None
            del self._probes[address_of(sender)]

    def _from_unauthenticated(self, request: Request, sender: str) -> None:
        if not self._access.credentials:
            self._access.authenticator.require(request.caller, Realm.DRIVER)
        self._access.check_address(sender, request.caller)
        if len(request.body) > MAX_AUTHENTICATION_BYTES:
            raise HttpError(413, f"A message of authentication may have at most {MAX_AUTHENTICATION_BYTES} bytes")

    def _admit(
        self, realm: Realm, bindings: SenderBindings, request: Request, sender: str, takes_over: bool = False
    ) -> None:
        self._check(realm, None if takes_over else bindings, request, sender, request.caller)
        request.peer.log_in()
        if is_libprocess_itself(request.headers):
            bindings.bind(sender, request.peer)

    def _check(
        self, realm: Realm, bindings: SenderBindings | None, request: Request, sender: str, caller: Caller
    ) -> None:
        if proof := self._authenticator.proof_of(sender):
            if not proof.peer.is_like(caller.peer):
                raise ForbiddenError(
                    f"{sender} has authenticated from elsewhere, and {caller.peer} may not speak for it"
                )
            require_unopposed(proof.peer if proof.keeps_one_connection else None, sender, request)
        else:
            self._check_without_proof(realm, sender, caller)
        if bindings:
            require_unopposed(bindings.holders.get(sender), sender, request)
        if realm is Realm.AGENT:
            self._access.evaluator.permits(proof.principal if proof else None).require("register_agents")

    def _check_without_proof(self, realm: Realm, sender: str, caller: Caller) -> None:
        if not self._access.credentials:
            self._access.authenticator.require(caller, realm)
        self._access.check_address(sender, caller)
        if realm not in caller.realms:
            error = ForbiddenError(_REMEDIES[realm].format(sender))
            # A driver discards the response. But an error aborts it, so an impostor must not cause one.
            may_abort = realm is Realm.DRIVER and not self._schedulers.stream_of(sender)
            raise self._schedulers.abort(sender, error) if may_abort else error

    def check_claim(self, pid: str, claim: Proof, request: Request) -> None:
        """Refuse to authenticate a pid that another peer is using, even with a valid secret."""
        earlier = self._authenticator.proof_of(pid)
        if earlier:
            is_same = earlier.peer is claim.peer or earlier.principal == claim.principal
            holders = [earlier.peer]
        else:
            is_same = not self._schedulers.stream_of(pid) or Realm.DRIVER in request.caller.realms
            holders = list(filter(None, (bindings.holders.get(pid) for bindings in (self._agents, self._drivers))))
        if not is_same or any(holder.is_open and not holder.is_like(claim.peer) for holder in holders):
            raise ForbiddenError(f"{pid} is in use by another")

    def identity_of(self, pid: str) -> str | None:
        proof = self._authenticator.proof_of(pid)
        login = self._access.evaluator.logins.get(proof.principal) if proof else None
        return login.user.name if login and login.user.kind is UserKind.AGENT else None

    def on_login_changed(self, login: Login) -> None:
        """A user's secret may be new, so her drivers must authenticate again, unless the core has kept them on."""
        if login.revoked_at is not None or login.user.kind is not UserKind.AGENT:
            for pid in self._authenticator.pids_of(login.user.name):
                if not self._schedulers.stream_of(pid):
                    self._authenticator.forget(pid)

    def release(self, pid: str) -> None:
        self._agents.release(pid)
        self._drivers.release(pid)
