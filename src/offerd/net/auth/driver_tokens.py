"""How a message proves that it comes from Apache's scheduler driver, whichever connection brings it.

A driver without a link opens a connection for each message and closes it at once, and the kernel then no longer knows
whose it was. But the driver copies its `FrameworkID` into every message, with any field that it does not know. So the
master adds such a field, with a secret token, to the ID in its answer to a subscription. That answer goes only to the
scheduler's own port. Agents learn the token's digest from the `FrameworkInfo`.
"""

import hashlib
import hmac
import re
import secrets

from offerd.wire.framing import field_head

TOKEN_BYTES = 16
SEARCHED_BYTES = 64 << 10  # The ID is among the first fields of a message. It gains one token from each new master.

_HEAD = field_head(1000, TOKEN_BYTES)
_TOKEN_FIELD = re.compile(re.escape(_HEAD) + b".{%d}" % TOKEN_BYTES, re.DOTALL)


class DriverTokens:
    """A pid keeps its token, since a driver ignores every answer to its subscription but the first."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes()

    def field_for(self, pid: str) -> bytes:
        """Return the encoded field that holds the pid's token, to be merged into the `FrameworkID`."""
        return _HEAD + hmac.digest(self._key, pid.encode(), "sha256")[:TOKEN_BYTES]

    def digest_for(self, pid: str) -> bytes:
        return _digest(self.field_for(pid))


def has_token(message: bytes, digest: bytes) -> bool:
    """Search the message for the token. It is not parsed, since it may be a stranger's, and of any size."""
    return digest in map(_digest, _TOKEN_FIELD.findall(message, 0, SEARCHED_BYTES))


def _digest(token_field: bytes) -> bytes:
    return hashlib.sha256(token_field).digest()
