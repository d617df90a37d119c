"""SASL CRAM-MD5 (RFC 2195) over libprocess: how v0 schedulers and agents prove a principal to the master.

client                                   master
Authenticate(the pid to vouch for)  ->
                                    <-   Mechanisms, from the actor that takes the rest
Start                               ->
                                    <-   Step(challenge)
Step("principal digest")            ->
                                    <-   Completed, Failed (a wrong secret) or Error
"""

import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple, Protocol, cast

import structlog
from google.protobuf.message import Message

from offerd.model.access.credentials import Credential
from offerd.model.access.evaluator import Evaluator
from offerd.model.errors import ForbiddenError, OfferdError, UnavailableError
from offerd.model.services import Clock, Timer, address_of
from offerd.net.accounts import CallerAccount, SharedPool
from offerd.net.callers import Peer
from offerd.net.http import Request, is_libprocess_itself
from offerd.net.libprocess.link import MessageHandler
from offerd.net.libprocess.transport import MessageTransport, by_full_name, validate_pid
from offerd.wire import codec
from offerd.wire.proto import internal_pb2 as internal

MECHANISM = "CRAM-MD5"
MAX_SESSIONS = 100_000  # After a restart every agent authenticates at once.
MAX_PROOFS = 500_000
_TOO_MANY = "Too many peers are authenticating, and this caller has the most; try again later"
_TOO_SLOW = "no answer within --authentication_v0_timeout"

_attempts = count(1)

log = structlog.get_logger()


@dataclass(slots=True)
class _Session:
    client: str  # The pid that is vouched for. With mesos-go it has another port than the one that speaks.
    account: CallerAccount
    timer: Timer
    challenge: bytes = b""


class Proof(NamedTuple):
    principal: str
    peer: Peer  # The connection that brought the right answer.
    keeps_one_connection: bool


class Identities(Protocol):
    """The principals whose secrets are stored nowhere, and which are good only in one place."""

    def key_of(self, principal: str) -> bytes | None: ...

    def admit(self, principal: str, pid: str, challenged: str) -> None: ...


class Authenticator:
    """The master's side. What a peer has proved holds until the link to it is lost.

    `check_claim` raises `ForbiddenError` if the pid is not the claimant's to take. `on_change` is given each pid whose
    proof has come or gone.
    """

    def __init__(
        self,
        transport: MessageTransport,
        clock: Clock,
        evaluator: Evaluator,
        timeout: float,
        check_claim: Callable[[str, Proof, Request], None] = lambda pid, claim, request: None,
        on_change: Callable[[str], None] = lambda pid: None,
        identities: Identities | None = None,
    ) -> None:
        self._transport, self._clock, self._evaluator, self._timeout = transport, clock, evaluator, timeout
        self._sessions: dict[str, _Session] = {}  # By the pid that speaks for the client.
        self._proofs: dict[str, dict[str, Proof]] = {}  # By address, then pid.
        self._session_pool: SharedPool[str] = SharedPool(MAX_SESSIONS, partial(self._give_up, reason=_TOO_MANY))
        self._proof_pool = SharedPool(MAX_PROOFS, self.forget)
        self._check_claim, self._on_change, self._identities = check_claim, on_change, identities
        transport.handle(by_full_name({internal.AuthenticateMessage: transport.once_linked(self._on_request)}))
        steps = {internal.AuthenticationStartMessage: self._on_start, internal.AuthenticationStepMessage: self._on_step}
        self._actor = transport.spawn("crammd5-authenticator-session(1)", by_full_name(steps))

    def proof_of(self, pid: str) -> Proof | None:
        return self._proofs.get(address_of(pid), {}).get(pid) if self._proofs else None

    def forget(self, pid: str) -> None:
        if proof := self._proofs.get(address_of(pid), {}).pop(pid, None):
            self._proof_pool.release(proof.peer.account, pid)
            self._on_change(pid)

    def pids_of(self, principal: str) -> list[str]:
        return [pid for proofs in self._proofs.values() for pid in proofs if proofs[pid].principal == principal]

    def _on_request(self, sender: str, body: bytes) -> None:
        client = validate_pid(codec.parse(internal.AuthenticateMessage, body).pid)
        self._end(sender)
        account = cast(Request, self._transport.receiving).peer.account
        if not self._evaluator.credentials:
            self._fail(sender, "No authenticator loaded: the master was started without --credentials")
        elif not self._session_pool.take(account, sender):
            self._fail(sender, _TOO_MANY)
        else:
            timer = self._clock.call_later(self._timeout, self._give_up, sender, _TOO_SLOW)
            self._sessions[sender] = _Session(client, account, timer)
            self._actor.tell(sender, internal.AuthenticationMechanismsMessage(mechanisms=[MECHANISM]))

    def _on_start(self, sender: str, body: bytes) -> None:
        mechanism = codec.parse(internal.AuthenticationStartMessage, body).mechanism
        session = self._sessions.get(sender)
        if session is None or session.challenge:
            self._fail(sender, "Unexpected authentication 'start' received")
        elif mechanism.upper() != MECHANISM:
            self._fail(sender, f"The only mechanism is {MECHANISM}")
        else:
            session.challenge = f"<{secrets.randbits(128)}.{int(self._clock.time())}@offerd>".encode()
            self._actor.tell(sender, internal.AuthenticationStepMessage(data=session.challenge))

    def _on_step(self, sender: str, body: bytes) -> None:
        answer = codec.parse(internal.AuthenticationStepMessage, body).data
        session = self._end(sender)
        if session is None or not session.challenge:
            self._fail(sender, "Unexpected authentication 'step' received")
            return
        principal = answer.rpartition(b" ")[0].decode(errors="replace")
        key = self._evaluator.cram_key(principal) or (self._identities and self._identities.key_of(principal))
        if key and hmac.compare_digest(answer, _answer(principal, key, session.challenge)):
            self._complete(sender, session.client, principal)
        else:
            self._actor.tell(sender, internal.AuthenticationFailedMessage())
            # An unknown principal is not quoted: it may be a secret typed in the wrong place.
            reason = f"wrong secret for {principal}" if key else "unknown or revoked principal, or a user without --v0"
            log.warning("authentication failed", pid=session.client, reason=reason)

    def _complete(self, sender: str, client: str, principal: str) -> None:
        request = cast(Request, self._transport.receiving)
        # The challenge went to the sender's port, so the right answer came from whoever listens there.
        peer = request.peer.as_listener_at(address_of(sender)) if request.peer.has_hung_up else request.peer
        proof = Proof(principal, peer, is_libprocess_itself(request.headers))
        try:
            self._check_claim(client, proof, request)
            if self._identities:
                self._identities.admit(principal, client, sender)
        except ForbiddenError as error:
            self._fail(sender, str(error))
            return
        self.forget(client)
        if not self._proof_pool.take(proof.peer.account, client):
            self._fail(sender, _TOO_MANY)
            return
        self._proofs.setdefault(address_of(client), {})[client] = proof
        request.peer.log_in()
        self._on_change(client)
        self._transport.watch(client, self._on_exit)
        self._actor.tell(sender, internal.AuthenticationCompletedMessage())
        log.info("authenticated", pid=client, principal=principal)

    def _fail(self, sender: str, reason: str) -> None:
        self._give_up(sender, reason)
        self._actor.tell(sender, internal.AuthenticationErrorMessage(error=reason))

    def _give_up(self, sender: str, reason: str) -> None:
        self._end(sender)
        log.warning("authentication failed", pid=sender, reason=reason)

    def _end(self, sender: str) -> _Session | None:
        if session := self._sessions.pop(sender, None):
            session.timer.cancel()
            self._session_pool.release(session.account, sender)
        return session

    def _on_exit(self, address: str) -> None:
        for pid in list(self._proofs[address]):
            self.forget(pid)
        del self._proofs[address]


class Authenticatee:
    """One attempt to authenticate `transport.pid`. Its owner times it out, and cancels it before the next.

    `on_done` gets None on success, a `ForbiddenError` if the credential is refused, and else an `UnavailableError`.
    """

    def __init__(
        self,
        transport: MessageTransport,
        master: str,
        credential: Credential,
        on_done: Callable[[OfferdError | None], object],
    ) -> None:
        self._transport, self._master, self._credential, self._on_done = transport, master, credential, on_done
        steps: dict[type[Message], MessageHandler] = {
            internal.AuthenticationMechanismsMessage: self._on_mechanisms,
            internal.AuthenticationStepMessage: self._on_step,
            internal.AuthenticationCompletedMessage: lambda sender, body: self._finish(None),
            internal.AuthenticationFailedMessage: self._on_failed,
            internal.AuthenticationErrorMessage: self._on_error,
        }
        guarded = {kind: partial(self._from_master, handler) for kind, handler in steps.items()}
        # A new name for each attempt, so that a late answer to an earlier one finds nobody.
        self._actor = transport.spawn(f"crammd5-authenticatee({next(_attempts)})", by_full_name(guarded))
        self._actor.tell(master, internal.AuthenticateMessage(pid=transport.pid))

    def cancel(self) -> None:
        self._transport.terminate(self._actor)

    def _from_master(self, handler: MessageHandler, sender: str, body: bytes) -> None:
        if address_of(sender) != address_of(self._master):
            raise ForbiddenError(f"The master is {self._master}")
        handler(sender, body)

    def _on_mechanisms(self, sender: str, body: bytes) -> None:
        if MECHANISM in codec.parse(internal.AuthenticationMechanismsMessage, body).mechanisms:
            self._actor.tell(sender, internal.AuthenticationStartMessage(mechanism=MECHANISM, data=b""))
        else:
            self._finish(UnavailableError(f"The master does not offer {MECHANISM}"))

    def _on_step(self, sender: str, body: bytes) -> None:
        challenge = codec.parse(internal.AuthenticationStepMessage, body).data
        answer = _answer(self._credential.principal, self._credential.secret.encode(), challenge)
        self._actor.tell(sender, internal.AuthenticationStepMessage(data=answer))

    def _on_failed(self, sender: str, body: bytes) -> None:
        refusal = f"Master {self._master} refused authentication as '{self._credential.principal}'"
        self._finish(ForbiddenError(f"{refusal}. Its secret is wrong, or has been revoked. Check --credential."))

    def _on_error(self, sender: str, body: bytes) -> None:
        error = codec.parse(internal.AuthenticationErrorMessage, body).error
        self._finish(UnavailableError(f"Authentication error: {error}"))

    def _finish(self, error: OfferdError | None) -> None:
        self.cancel()
        self._on_done(error)


def _answer(principal: str, key: bytes, challenge: bytes) -> bytes:
    return f"{principal} {hmac.digest(key, challenge, 'md5').hex()}".encode()
