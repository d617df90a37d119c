"""/offerd/session: signs a browser in and out, and tells the page who its viewer is and how the master stands.

`net.auth.sessions` says how a session is proved.
"""

import asyncio
import pwd
import secrets
from collections.abc import Sequence
from functools import cache

import msgspec

from offerd.daemons.audit import describe
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.handling import READS, decode_body, private_json, when_durable
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.model.access.users import digest_of
from offerd.net.auth.http_authenticator import sign_in_needed
from offerd.net.auth.sessions import Session, cookie_name, cookie_secret, page_key, ticket_of
from offerd.net.callers import Realm
from offerd.net.http import Answer, Request, Response
from offerd.net.server.router import POST

TABLE = "sessions"
SESSION_SECONDS = 24 * 3600
TICKET_SECONDS = 600  # A ticket is good for so long after an election.
MAX_SESSIONS = 32  # For each principal. One more ends her oldest.


class _Credentials(msgspec.Struct, forbid_unknown_fields=True):
    principal: str
    secret: str


class _Ticket(msgspec.Struct, forbid_unknown_fields=True):
    ticket: str


class SessionApi:
    def __init__(
        self, master: Master, shell: Shell, access: MasterAccess, cluster: str | None, standbys: Sequence[str]
    ) -> None:
        """`standbys` is kept up to date with the addresses of the other masters."""
        self._master, self._shell, self._access, self._standbys = master, shell, access, standbys
        self._cluster, self._sessions = cluster or master.info.hostname, access.sessions
        stored = shell.store.load(TABLE)
        self._sessions.by_id = {key: msgspec.json.decode(value, type=Session) for key, value in stored.items()}
        shell.run_for_term(self._forget_after_term())

    def add_routes(self) -> None:
        add = self._shell.router.add
        add("/offerd/session", self._describe, READS)
        add("/offerd/session/begin", self._sign_in, POST)
        add("/offerd/session/move", self._move, POST)
        add("/offerd/session/end", self._sign_out, POST)

    async def _forget_after_term(self) -> None:
        """A standby does not learn of a sign-out, so it must honour no session."""
        try:
            await asyncio.Event().wait()
        finally:
            self._sessions.by_id = {}

    def _describe(self, request: Request) -> Response:
        caller, master = request.caller, self._master
        uid = None if caller.is_proxied or caller.principal else caller.peer.uid
        answer: dict[str, object] = {
            "principal": caller.principal,
            "account": None if uid is None else _account_of(uid),
            "has_session": bool(caller.session),
            "may_sign_in": bool(self._access.credentials),
            "may_read": Realm.READ in caller.realms,
            "time": master.clock.time(),
        }
        if Realm.READ in caller.realms:
            standbys = [] if caller.is_proxied else self._standbys  # It is then the proxy that finds the leader.
            answer |= {"cluster": self._cluster, "recovering": len(master.agents.recovered), "standbys": standbys}
            if caller.session and standbys:
                key = page_key(request.headers, request.target) or b""
                answer["ticket"] = (key + b"." + ticket_of(cookie_secret(request.headers))).decode()
        return private_json(answer)

    def _sign_in(self, request: Request) -> Answer:
        given, evaluator = decode_body(request, _Credentials), self._access.evaluator
        name = given.principal
        if not (evaluator.authenticate(name, given.secret.encode()) and evaluator.secret_digest(name)):
            describe(request.caller, claimed=evaluator.known_name(name))
            raise sign_in_needed("The name or the secret is wrong, or the user has been revoked.")
        return self._begin(request, name, self._master.clock.time() + SESSION_SECONDS)

    def _move(self, request: Request) -> Answer:
        """Replace a session that began at another master. A script can read a ticket, so it is good for little."""
        key, _, ticket = decode_body(request, _Ticket).ticket.encode().partition(b".")
        session, master = self._sessions.find(key, ticket, is_ticket=True), self._master
        is_after_election = master.clock.time() < master.started_at + TICKET_SECONDS
        if not (session and session.master != self._shell.pid and is_after_election):
            raise sign_in_needed("Another master leads now. Sign in again.")
        self._end(digest_of(key))
        return self._begin(request, session.principal, session.expires_at)

    def _sign_out(self, request: Request) -> Answer:
        if ended := request.caller.session:
            request.peer.is_writing = True
            self._end(ended)
            self._shell.end_sessions(lambda it: it.session == ended and it.peer is not request.peer)
        return self._answer(request, {}, "", 0)

    def _begin(self, request: Request, principal: str, expires_at: float) -> Answer:
        request.peer.is_writing = True
        describe(request.caller, principal=principal)
        known, now = self._sessions.by_id, self._master.clock.time()
        own = sorted((it.expires_at, key) for key, it in known.items() if it.principal == principal)
        expired = [key for key, it in known.items() if it.expires_at < now]
        for old in (*expired, *(key for _, key in own[: 1 - MAX_SESSIONS]), request.caller.session):
            self._end(old)
        key, secret = secrets.token_hex(), secrets.token_hex()
        session_id = digest_of(key.encode())
        known[session_id] = self._sessions.new(principal, secret.encode(), self._shell.pid, expires_at)
        self._shell.store.put(TABLE, session_id, msgspec.json.encode(known[session_id]))
        return self._answer(request, {"key": key}, secret, round(expires_at - now))

    def _end(self, session_id: bytes) -> None:
        if self._sessions.by_id.pop(session_id, None):
            self._shell.store.delete(TABLE, session_id)

    def _answer(self, request: Request, body: object, secret: str, seconds: int) -> Answer:
        cookie = f"{cookie_name(request.headers)}={secret}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Strict"
        # The page's origin also tells of TLS that ends at a proxy.
        if request.transport.get_extra_info("ssl_object") or request.headers.get(b"origin", b"").startswith(b"https:"):
            cookie += "; Secure"
        return when_durable(self._shell, private_json(body, {"Set-Cookie": cookie}))


@cache
def _account_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
