"""Executors' tokens: JSON Web Tokens with Mesos's claims. They are signed with HS256, whatever their header says."""

import hmac
import json
from base64 import urlsafe_b64decode, urlsafe_b64encode

from offerd.net.callers import ExecutorClaims

_CLAIMS = ("fid", "eid", "cid")


def issue_token(key: bytes, claims: ExecutorClaims) -> str:
    parts = {"alg": "HS256", "typ": "JWT"}, dict(zip(_CLAIMS, claims, strict=True))
    signed = b".".join(_encode(json.dumps(part, separators=(",", ":")).encode()) for part in parts)
    return (signed + b"." + _signature(key, signed)).decode()


def read_token(key: bytes, token: bytes) -> ExecutorClaims | None:
    signed, _, signature = token.rpartition(b".")
    if not hmac.compare_digest(signature, _signature(key, signed)):
        return None
    try:
        claims = json.loads(urlsafe_b64decode(signed.partition(b".")[2] + b"=="))
        return ExecutorClaims(*(claims[name] for name in _CLAIMS))
    except (ValueError, KeyError, TypeError):  # The key may have signed other things too.
        return None


def _signature(key: bytes, signed: bytes) -> bytes:
    return _encode(hmac.digest(key, signed, "sha256"))


def _encode(data: bytes) -> bytes:
    return urlsafe_b64encode(data).rstrip(b"=")
