"""Works out who is making an HTTP request, and so which realms are open to it.

Each connection has a `ConnectionLogin`, which identifies the caller once, and again only when a header that matters
changes. A route then only has to look its realm up in a set.
"""

import binascii
import hmac
import ipaddress
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property

from msgspec.structs import replace

from offerd.model.access.evaluator import Evaluator
from offerd.model.access.users import digest_of
from offerd.model.errors import ForbiddenError, OfferdError
from offerd.net.auth.executor_tokens import read_token
from offerd.net.auth.login_tokens import TokenReader, is_login_token
from offerd.net.auth.sessions import Sessions, cookie_secret, page_key
from offerd.net.callers import Caller, Peer, Realm
from offerd.net.http import Answer, Handler, HttpError, Request

_PRINCIPAL_REALMS = frozenset({Realm.READ, Realm.SANDBOX, Realm.CALLS, Realm.CHANGE, Realm.SCHEDULER})
_READING_REALMS = frozenset({Realm.PUBLIC, Realm.READ, Realm.SANDBOX, Realm.CALLS})
_TOKEN_REALMS = frozenset({Realm.CALLS, Realm.EXECUTOR})
_PROXY_HEADERS = frozenset(
    [b"forwarded", b"via", b"x-real-ip", *(b"x-forwarded-" + it for it in (b"for", b"host", b"proto", b"server"))]
)
_HOST = re.compile(r"\[([0-9a-f:.]+)\](?::[0-9]*)?|([^:]*?)\.?(?::[0-9]*)?")


class Requirement(IntEnum):
    """What a realm asks of a caller who has no credentials."""

    NOTHING = 0
    LOCAL_USER = 1
    TRUSTED_USER = 2
    CREDENTIALS = 3


@dataclass(frozen=True, eq=False)
class HttpAuthenticator:
    """Identifies callers by the user that the kernel names, by HTTP basic authentication, a token or a session."""

    requirements: Mapping[Realm, Requirement]
    trusted_users: Collection[int]
    evaluator: Evaluator = field(default_factory=Evaluator)
    token_key: bytes = field(default=b"", repr=False)
    logins: TokenReader | None = None  # Only an agent has this.
    sessions: Sessions | None = None
    hostname: str = ""  # With `is_on_loopback`, this decides what a 'Host' header may say.
    is_on_loopback: bool = True

    @cached_property
    def _open_realms(self) -> dict[Requirement, frozenset[Realm]]:
        """The realms that are open to a caller who meets each requirement."""
        asked = self.requirements
        return {met: frozenset(realm for realm in asked if asked[realm] <= met) for met in Requirement}

    def identify(self, peer: Peer, host: bytes, authorization: bytes, is_proxied: bool = False) -> Caller:
        uid = None if is_proxied else peer.uid  # A proxy's user says nothing of who has sent the request.
        is_trusted = uid in self.trusted_users
        untrusted = Requirement.NOTHING if uid is None else Requirement.LOCAL_USER
        caller = Caller(peer, self._open_realms[Requirement.TRUSTED_USER if is_trusted else untrusted], is_trusted)
        # A web page can point its own name at us, and then acts as its browser's user. libprocess names no host.
        if host and self._is_foreign(host):
            if not self.is_on_loopback:
                caller = Caller(peer, self._open_realms[Requirement.NOTHING])
            elif self.evaluator.credentials:
                caller = Caller(peer, frozenset({Realm.PUBLIC}))
            else:
                raise ForbiddenError("This 'Host' is not the daemon's: use its address, localhost or its --hostname")
        caller = replace(caller, is_proxied=True) if is_proxied else caller
        return self._with_credentials(caller, authorization) if authorization else caller

    def identify_page(self, peer: Peer, headers: Mapping[bytes, bytes], key: bytes | None, is_proxied: bool) -> Caller:
        """Identify a web page. `key` is None unless it is the dashboard."""
        host = headers.get(b"host", b"")
        if key and self.sessions and (session := self.sessions.find(key, cookie_secret(headers))):
            caller = self.identify(peer, host, b"", is_proxied)
            realms = caller.realms | _PRINCIPAL_REALMS
            return replace(caller, realms=realms, principal=session.principal, is_page=True, session=digest_of(key))
        caller = self.identify(peer, host, headers.get(b"authorization", b""), is_proxied)
        if self._is_foreign(host) and not caller.principal:  # Even a daemon that trusts its network trusts no site.
            caller = replace(caller, realms=caller.realms & _READING_REALMS, is_foreign_page=True)
        return replace(caller, is_page=key is not None)

    def is_proxied(self, peer: Peer, headers: Mapping[bytes, bytes]) -> bool:
        """A tunnel adds no header, but its callers name its port. That counts only where they can log in instead."""
        if not _PROXY_HEADERS.isdisjoint(headers):
            return True
        if not (self.evaluator.credentials and peer.uid in self.trusted_users):
            return False
        port = headers.get(b"host", b"").rpartition(b":")[2]
        _, own_port = peer.transport.get_extra_info("sockname") or ("", 0)
        return port.isdigit() and port != b"%d" % own_port

    def require(self, caller: Caller, realm: Realm) -> None:
        if realm not in caller.realms:
            raise self.refusal(caller, realm)

    def refusal(self, caller: Caller, realm: Realm) -> OfferdError:
        if realm is Realm.EXECUTOR and self.token_key:
            remedy = "send MESOS_EXECUTOR_AUTHENTICATION_TOKEN as a Bearer token"
            return HttpError(401, f"To {realm}, {remedy}", WWW_Authenticate='Bearer realm="mesos-agent-executor"')
        if (
            realm in _PRINCIPAL_REALMS
            and (self.evaluator.credentials or caller.wrong_credentials)
            and not caller.executor
        ):
            if caller.is_page:
                return sign_in_needed(f"Sign in to {realm}.")
            cause = caller.wrong_credentials or "Credentials are needed"
            remedy = f"to {realm}, send a principal and its secret by HTTP basic authentication"
            return HttpError(401, f"{cause}: {remedy}", WWW_Authenticate='Basic realm="mesos", charset="UTF-8"')
        if caller.is_foreign_page:
            return ForbiddenError(f"Not admitted: to {realm}, open the page at the daemon's address or its --hostname.")
        if caller.is_proxied:
            return ForbiddenError(f"Not admitted: to {realm} through a proxy, start the daemon with credentials.")
        remedy = "Be root or the daemon's user on its machine, or start it with credentials or --trusted_users."
        return ForbiddenError(f"Not admitted: {caller.peer} may not {realm}. {remedy}")

    def _with_credentials(self, caller: Caller, authorization: bytes) -> Caller:
        """As in Mesos, credentials are ignored by a daemon that has none of their kind."""
        scheme, _, proof = authorization.strip().partition(b" ")
        is_bearer, proof, for_all = scheme.lower() == b"bearer", proof.strip(), self._open_realms[Requirement.NOTHING]
        claimed = None
        if scheme.lower() == b"basic" and self.evaluator.credentials:
            name, secret = _decode_basic(proof)
            if self.evaluator.authenticate(name, secret):
                return replace(caller, realms=caller.realms | _PRINCIPAL_REALMS, principal=name)
            claimed = self.evaluator.known_name(name)
            cause = "Wrong principal or secret, or the user has been revoked"
        elif is_bearer and self.logins and is_login_token(proof):
            login = self.logins.read(proof)
            if login and login.proof and not self.evaluator.credentials:
                return caller
            if login and self.logins.is_proved(login, self.evaluator.secret_digest(login.permits["principal"])):
                permits = self.evaluator.vouched(login.permits)
                realms = caller.realms | _PRINCIPAL_REALMS
                return replace(caller, realms=realms, principal=permits.principal, login=login, permits=permits)
            cause = "The token is for another agent, its user has changed, or it has expired (are the clocks right?)"
        elif is_bearer and self.token_key:
            if claims := read_token(self.token_key, proof):
                return replace(caller, realms=caller.realms | _TOKEN_REALMS, executor=claims)
            cause = "Wrong token"
        else:
            return caller
        realms = caller.realms & for_all
        return Caller(caller.peer, realms, wrong_credentials=cause, claimed=claimed, is_proxied=caller.is_proxied)

    def _is_foreign(self, host: bytes) -> bool:
        if not (match := _HOST.fullmatch(host.decode(errors="replace").strip().lower())):
            return True
        if (name := match[1] or match[2]) in ("", "localhost", "127.0.0.1", self.hostname.lower().removesuffix(".")):
            return False
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return True
        return False


def sign_in_needed(message: str) -> HttpError:
    """A browser does not know this scheme, and so leaves the asking to the page."""
    return HttpError(401, message, WWW_Authenticate='Session realm="mesos"')


def _decode_basic(encoded: bytes) -> tuple[str, bytes]:
    try:
        name, _, secret = binascii.a2b_base64(encoded).partition(b":")
    except binascii.Error:
        return "", b""
    return name.decode(errors="replace"), secret


class ConnectionLogin:
    """The caller of one connection. `enter` is the connection's handler, and sets `request.caller`."""

    __slots__ = ("_authenticator", "_authorization", "_caller", "_handler", "_headers", "_host")

    def __init__(self, authenticator: HttpAuthenticator, handler: Handler) -> None:
        self._authenticator, self._handler = authenticator, handler
        self._headers: Mapping[bytes, bytes] | None = None  # The last headers that passed.
        self._host: bytes | None = None
        self._authorization = b""

    def enter(self, request: Request) -> Answer:
        if request.headers is not self._headers:
            self._examine(request)
        request.caller = self._caller
        return self._handler(request)

    def _is_same(self, host: bytes, authorization: bytes, is_proxied: bool) -> bool:
        """Whether the last request's caller still holds. Refused credentials may have become right since."""
        if host != self._host or not hmac.compare_digest(authorization, self._authorization):
            return False
        caller = self._caller
        has_expired = caller.login and caller.login.expires_at < time.time()
        return caller.is_proxied == is_proxied and not (has_expired or caller.wrong_credentials)

    def _examine(self, request: Request) -> None:
        peer, headers = request.peer, request.headers
        host, authorization = headers.get(b"host", b""), headers.get(b"authorization", b"")
        if b"origin" in headers and headers[b"origin"].lower() not in (b"http://" + host, b"https://" + host):
            raise ForbiddenError("A page from another 'Origin' may not call this daemon")
        # A bare `proxy_pass` of nginx adds no header, and speaks HTTP/1.0.
        is_proxied = not request.chunks_allowed or self._authenticator.is_proxied(peer, headers)
        if (key := page_key(headers, request.target)) is not None or b"origin" in headers:
            self._host = self._headers = None  # A page is identified for each request, since its session may end.
            self._become(self._authenticator.identify_page(peer, headers, key, is_proxied))
            return
        if not self._is_same(host, authorization, is_proxied):
            self._become(self._authenticator.identify(peer, host, authorization, is_proxied))
            self._host, self._authorization = host, authorization
        # A token is looked at for each request, since it expires.
        self._headers = None if self._caller.login or self._caller.wrong_credentials else headers

    def _become(self, caller: Caller) -> None:
        self._caller = caller.peer.caller = caller
        if caller.is_trusted or caller.executor or not caller.realms.isdisjoint((Realm.CHANGE, Realm.SCHEDULER)):
            caller.peer.log_in()
