"""Words in errors that their receiver acts on, since Mesos's protocols give an error no code.

The peer may be Mesos, or another release of offerd, so these are part of the protocol.
"""

import re

# Mesos's words.
FAILED_OVER = "Framework failed over"
FRAMEWORK_REMOVED = "Framework has been removed"  # Marathon matches this exact text.
FORCE_FLAG = "'force' flag"
LAUNCH_FAILED = "Failed to launch container"

# offerd's own.
INVALID_REQUEST = "Invalid request"  # The request's name follows, in quotes, and then a colon and the cause.
IS_DIRECTORY = "Cannot read a directory."  # The dashboard matches this and NO_TASK.
NO_TASK = "There is no task"
LEAVES_SANDBOX = "leads out of its sandbox."
NO_ENDPOINT = "No endpoint at"
SPEAKS_TLS = "This port speaks TLS"


def without_numbers(cause: str) -> str:
    """What stays the same in the cause of a wait while its counts, sizes and times change."""
    return re.sub(r"([\d.,]+[a-zA-Z]?)+|s\b", "", cause)
