"""Checking the names that frameworks and clients choose, before they become paths on the agent."""

import contextlib
import os
import re
from collections.abc import Iterator

from offerd.agent.host import HostError

NAME_MAX = 255
CONTAINER_KEY = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}")


def file_name(text: str) -> str:
    """Check that an ID can be one component of a path."""
    if text in ("", ".", "..") or "/" in text or "\0" in text or len(os.fsencode(text)) > NAME_MAX:
        raise HostError(f"{text[:NAME_MAX]!r} cannot be the name of a directory")
    return text


def file_names(path: str) -> list[str]:
    """Split a path into its components, and check that none leads upwards."""
    return [file_name(name) for name in path.split("/") if name not in ("", ".")]


@contextlib.contextmanager
def host_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(f"cannot {action}: {error}") from error
