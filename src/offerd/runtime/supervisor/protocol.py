"""What the agent tells the supervisor about a process to start."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypedDict

# A path that no task can replace, then the names that lead on from it. A link among those is not followed.
Way: TypeAlias = Sequence[str]
User: TypeAlias = tuple[int, int, list[int]]  # UID, GID and groups.
Mount: TypeAlias = tuple[Way, str, int]  # Source, target, and `os.ST_RDONLY` or `os.ST_NODEV`.

# Files in a plan's scratch directory, which its prelude may write.
ERROR_FILE = "error"  # The last line says why it failed.
PID_FILE = "pid"  # It has started the process itself, and the supervisor adopts that.


class Limits(TypedDict, total=False):
    """What is left out is not limited."""

    cpus: float  # A weight. With 0 a container gets what others leave, and a member competes within its container.
    cpus_cap: float
    mem: int  # Bytes that it should keep when memory is short.
    mem_cap: int
    mem_ceiling: int  # The agent's whole memory, for a container that has no lower cap. Members are under theirs.
    oom_score: int
    caps_swap: bool
    pids: int


class Plan(NamedTuple):
    key: str
    program: str  # Empty if the prelude starts the process.
    argv: Sequence[str]
    environment: dict[str, str]
    sandbox: Way
    survives: float  # For how many seconds it may run without an agent.
    user: User | None = None
    limits: Limits | None = None
    parent: str = ""  # The key of the container that it is a member of, which needs no process.
    parent_limits: Limits | None = None
    rlimits: Sequence[tuple[int, int, int]] = ()  # Resource, soft and hard.
    mounts: Sequence[Mount] = ()
    stdio: Sequence[str] | None = None  # Three paths, in place of logs in the sandbox.
    rotation: tuple[int, int] | None = None  # The most bytes in a log, and how many older ones are kept.
    prelude: list[str] | None = None  # A command that runs first, as the agent's user and outside the limits.
    prelude_environment: dict[str, str] | None = None
    scratch: str = ""
    is_queued: bool = False  # The prelude is a large process, so only so many run at once.
    tenant: tuple[str, str] = ("", "")  # The role and the framework, by which queued preludes take turns.
    notes: object = None  # Kept for the next agent.
    no_new_privileges: bool = False  # Set-user-ID programs do not work.
    refusal: str = ""  # Why it cannot start, if the agent knows that already.
