"""What clients, masters and agents agree on about uploads."""

import re

import msgspec

from offerd.model import units

MAX_BYTES = 256 << 20
MAX_FILES = 50_000
MAX_ARCHIVE_BYTES = MAX_BYTES + MAX_FILES * 300  # With each member's head and name.
PIECE_BYTES = 1 << 20  # An upload is sent in pieces, so that other calls and messages come between.

FOLDER = "_upload"  # Where in its sandbox a task has its copy. The sandbox itself has the names of the logs.
# The variables by which a task asks its agent for these.
UPLOAD_VARIABLE = "OFFERD_UPLOAD"
REQUIREMENTS_VARIABLE = "OFFERD_REQUIREMENTS"
PYTHON_VARIABLE = "OFFERD_REQUIREMENTS_PYTHON"

DIGEST_PREFIX = "sha256:"
_DIGEST = re.compile(DIGEST_PREFIX + "[0-9a-f]{64}")


def is_digest(text: object) -> bool:
    return isinstance(text, str) and bool(_DIGEST.fullmatch(text))


def format_bytes(size: int) -> str:
    return f"{units.size(round(size / 2**20, 1))}B" if size >= 2**20 else f"{size:,} bytes"


class UploadsOfJobs(msgspec.Struct):
    """Each upload is a principal, or nothing, and a digest."""

    needed: set[tuple[str, str]] = set()  # By a job that has not ended, a job's definition or a service's version.
    of_ended: set[tuple[str, str]] = set()  # These are needed only if the job is resubmitted.


class Keep(msgspec.Struct, forbid_unknown_fields=True):
    """The body of /offerd/uploads/keep, which tells the master that the caller still needs these uploads."""

    digests: list[str]
    is_for_jobs: bool = False  # Nobody will send them again, so the answer waits until a standby has copies.


class Kept(msgspec.Struct):
    missing: list[str]  # The digests of those that the master lacks.
    renew_seconds: float  # Call again so often, for as long as they are needed.
    lacks_copies: bool = False  # There are standbys, and none has copied the uploads.


class Received(msgspec.Struct):
    """The answer to a piece. The next piece begins at `offset`, and the upload is stored once that is its size."""

    offset: int
