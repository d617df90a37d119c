"""What the check reports."""

from enum import StrEnum
from typing import NamedTuple


class Verdict(StrEnum):
    """In the order in which they are listed."""

    REFUSED = "refused"
    DIFFERS = "differs"
    UNCHECKED = "unchecked"
    IGNORED = "ignored"


class Finding(NamedTuple):
    verdict: Verdict
    kind: str  # setting, task, executor, framework or agent.
    name: str
    place: str  # The daemon or the folder that has the setting, or the framework that has the task.
    reason: str
