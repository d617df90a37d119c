"""Errors. The text of each names the thing, the cause and, where there is one, the remedy."""

from collections.abc import Sequence


class OfferdError(Exception):
    """Something that a user or a peer can put right. It is shown as one line, without a traceback."""


class InvalidError(OfferdError):
    """The input is malformed, or breaks a rule."""


class ForbiddenError(OfferdError):
    """The caller may not do this."""


class NotFoundError(OfferdError):
    """What was named does not exist."""


class ConflictError(OfferdError):
    """The input is sound, but the present state does not allow it."""


class AmbiguousError(OfferdError):
    """A name fits `count` things. `candidates` describes the first few, each in some words."""

    def __init__(self, message: str, candidates: Sequence[Sequence[str]] = (), count: int = 0) -> None:
        super().__init__(message)
        self.candidates, self.count = candidates, count


class UnsupportedError(OfferdError):
    """Mesos has this feature, and offerd does not."""


class UnavailableError(OfferdError):
    """This cannot be done now, and may work later."""


class InvariantError(Exception):
    """A bug in offerd: something that must always hold does not."""


def require(condition: object, message: str, **details: object) -> None:
    """Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise InvariantError(f"{message}: {details}" if details else message)
