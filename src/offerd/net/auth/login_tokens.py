"""The tokens with which the master vouches for a caller to one agent: JSON Web Tokens, signed with Ed25519.

Each term of a master has a key of its own, which is never stored. An agent is told the public key when it registers,
with the version of every login that has changed. A token for an older version of its login is void.

PyJWT and cryptography are imported on first use, so that a daemon without credentials starts sooner.
"""

import hmac
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from offerd.model.access.agent_logins import TOKEN_SECONDS
from offerd.model.errors import InvalidError
from offerd.net.callers import LoginClaims

ALGORITHM = "EdDSA"
KEY_BYTES = 32
CLOCK_SKEW_SECONDS = 60
KEPT_KEYS = 4  # The tokens of an earlier term stay good until they expire.


def is_login_token(token: bytes) -> bool:
    """Whether it claims to be a master's token, as opposed to an executor's."""
    import jwt

    try:
        return jwt.get_unverified_header(token).get("alg") == ALGORITHM
    except jwt.InvalidTokenError:
        return False


def proof_of(secret_digest: bytes, agent_id: str) -> str:
    """Shows one agent that a principal has the secret that it knows for her, and does not tell it the secret."""
    return hmac.new(secret_digest, agent_id.encode(), "sha256").hexdigest()


class TokenSigner:
    def __init__(self) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._key = Ed25519PrivateKey.generate()
        self.public_key = self._key.public_key().public_bytes_raw()

    def sign(self, agent_id: str, version: int, permits: Mapping[str, Any], proof: str = "") -> str:
        """A token with a `proof` is good only if the agent has the same secret for its principal."""
        import jwt

        claims = {"aud": agent_id, "exp": int(time.time()) + TOKEN_SECONDS, "version": version, "permits": permits}
        return jwt.encode(claims | {"proof": proof}, self._key, ALGORITHM)


class TokenReader:
    def __init__(self, agent_id: Callable[[], str]) -> None:
        self._agent_id = agent_id
        self._keys: deque[bytes] = deque(maxlen=KEPT_KEYS)  # The newest first.
        self._versions: dict[str, int] = {}

    def trust(self, key: bytes, versions: Mapping[str, int]) -> None:
        """A new key comes with all versions, and a known one with those that have changed."""
        if len(key) != KEY_BYTES:
            raise InvalidError("The master's key for tokens is not an Ed25519 key")
        if not self._keys or key != self._keys[0]:
            self._keys.appendleft(key)
            self._versions = {}
        self._versions.update(versions)

    def is_void(self, claims: LoginClaims) -> bool:
        return claims.version < self._versions.get(claims.permits["principal"], 0)

    def is_proved(self, claims: LoginClaims, secret_digest: bytes) -> bool:
        expected = proof_of(secret_digest, self._agent_id())
        return not claims.proof or (bool(secret_digest) and hmac.compare_digest(claims.proof, expected))

    def read(self, token: bytes) -> LoginClaims | None:
        import jwt
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        for key in map(Ed25519PublicKey.from_public_bytes, self._keys):
            try:
                given = jwt.decode(token, key, [ALGORITHM], audience=self._agent_id(), leeway=CLOCK_SKEW_SECONDS)
            except jwt.InvalidSignatureError:
                continue
            except jwt.InvalidTokenError:
                return None
            claims = LoginClaims(given["permits"], given["version"], given["exp"] + CLOCK_SKEW_SECONDS, given["proof"])
            return None if self.is_void(claims) else claims
        return None
