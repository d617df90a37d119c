"""The sessions of browsers that have signed in to the dashboard.

A request needs two things. The *secret* is in a cookie that no script can read. A browser sends that cookie to every
port of the host, so there is also a *key*, which the page keeps where only its own origin can read it.

Neither is stored. A session holds a *seal*: an HMAC, under the secret, of the digest of the principal's own secret.
So a session ends when that changes or is revoked, and a copy of the registry gives neither a session nor a password.

A cookie does not follow the page to a master on another machine, so the page takes a *ticket* along.
"""

import hmac
import re
import time
from collections.abc import Mapping

import msgspec

from offerd.model.access.evaluator import Evaluator
from offerd.model.access.users import digest_of

KEY_HEADER = b"offerd-page-key"  # The page always sends it. It is empty until the viewer signs in.

_KEY_IN_QUERY = re.compile(rb"[?&]page_key=(\w*)$")  # A download is a link, which has no headers.


class Session(msgspec.Struct, frozen=True):
    principal: str
    seal: bytes
    ticket_seal: bytes
    master: str  # The PID of the master that has set the cookie.
    expires_at: float


class Sessions:
    """The sessions that hold now, by the digest of their key. Only a leading master has any."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self.by_id: dict[bytes, Session] = {}

    def new(self, principal: str, secret: bytes, master: str, expires_at: float) -> Session:
        return Session(
            principal, self._seal(principal, secret), self._seal(principal, ticket_of(secret)), master, expires_at
        )

    def find(self, key: bytes, proof: bytes, is_ticket: bool = False) -> Session | None:
        """The session of this key, if it holds and `proof` is its secret, or its ticket."""
        session = self.by_id.get(digest_of(key))
        if not session or session.expires_at < time.time():
            return None
        seal = session.ticket_seal if is_ticket else session.seal
        return session if hmac.compare_digest(seal, self._seal(session.principal, proof)) else None

    def _seal(self, principal: str, proof: bytes) -> bytes:
        return hmac.digest(proof, self._evaluator.secret_digest(principal), "sha256")


def ticket_of(secret: bytes) -> bytes:
    return hmac.new(secret, b"ticket", "sha256").hexdigest().encode()


def page_key(headers: Mapping[bytes, bytes], target: bytes) -> bytes | None:
    """The key that a request carries, or None if it is not the dashboard's."""
    if KEY_HEADER in headers:
        return headers[KEY_HEADER].strip()
    return match[1] if b"page_key=" in target and (match := _KEY_IN_QUERY.search(target)) else None


def cookie_name(headers: Mapping[bytes, bytes]) -> str:
    """The name has the port, so that masters on one host do not replace each other's cookie."""
    port = headers.get(b"host", b"").rpartition(b":")[2]
    return f"offerd-session-{port.decode()}" if port.isdigit() else "offerd-session"


def cookie_secret(headers: Mapping[bytes, bytes]) -> bytes:
    """`http.cookies` would drop this cookie because of a malformed one that another program on the host has set."""
    pairs = (it.strip().partition(b"=") for it in headers.get(b"cookie", b"").split(b";"))
    wanted = cookie_name(headers).encode()
    return next((value for name, _, value in pairs if name == wanted), b"")
