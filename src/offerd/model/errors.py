"""Errors. The text of each names the thing, the cause and, where there is one, the remedy."""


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


class UnsupportedError(OfferdError):
    """Mesos has this feature, and offerd does not."""


class UnavailableError(OfferdError):
    """This cannot be done now, and may work later."""


class InvariantError(Exception):
    """A bug of ours."""


def require(condition: object, message: str, **details: object) -> None:
    """Unlike `assert`, this survives `python -O`."""
    if not condition:
        raise InvariantError(f"{message}: {details}" if details else message)
