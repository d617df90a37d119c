"""Principals and their secrets, as JSON or as lines of `principal secret`. No error quotes what it read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from offerd.model.errors import InvalidError

_EXAMPLE = '{"principal": "NAME", "secret": "SECRET"}'


@dataclass(frozen=True)
class Credential:
    principal: str
    secret: str = field(repr=False)


def parse_credentials(text: str) -> dict[str, Credential]:
    """Return the credentials by principal."""
    credentials: dict[str, Credential] = {}
    for place, credential in _entries(text) if text.lstrip().startswith(("{", "[")) else _lines(text):
        if credentials.setdefault(credential.principal, credential) != credential:
            raise InvalidError(f"{place}: this principal already has another secret; keep one")
    if not credentials:
        raise InvalidError("it holds no credential; write a line of 'principal secret'")
    return credentials


def parse_credential(text: str) -> Credential:
    credential, *others = parse_credentials(text).values()
    if others:
        raise InvalidError(f"it holds {len(others) + 1} credentials; keep the one to use")
    return credential


def _lines(text: str) -> Iterator[tuple[str, Credential]]:
    for number, line in enumerate(text.split("\n"), start=1):
        if not (words := line.split()) or line.lstrip().startswith("#"):
            continue
        if len(words) != 2:
            raise InvalidError(f"line {number}: expected two words, a principal and its secret; for more, use JSON")
        yield f"line {number}", Credential(*words)


def _entries(text: str) -> Iterator[tuple[str, Credential]]:
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidError(f"line {error.lineno}, column {error.colno}: this is not JSON: {error.msg}") from None
    except RecursionError:
        raise InvalidError("the JSON is nested too deeply") from None
    listed = document.get("credentials", document) if isinstance(document, dict) else document
    for number, entry in enumerate(listed if isinstance(listed, list) else [listed], start=1):
        match entry:
            case {"principal": str(principal), "secret": str(secret)} if principal and secret:
                yield f"entry {number}", Credential(principal, secret)
            case _:
                raise InvalidError(f"entry {number}: expected {_EXAMPLE}, with both in quotes and neither empty")
