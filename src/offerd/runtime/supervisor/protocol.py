"""What agent and supervisor say over their Unix socket, one JSON value per line. The agent picks each process's key.

    agent:       {"launch": LaunchPlan}
                 {"prepare": LaunchPlan}                    make its process, which waits for the `launch`
                 {"signal": {"key", "number"}}
                 {"limit": {"key", "limits"}}               see `CgroupLimits`
                 {"evict": {"key", "limitation", "error"}}  kill it and what is nested in it, and report this cause
                 {"forget": {"key"}}
                 {"stop": {}}                               kill all processes, and exit
    supervisor:  {"version", "pid", "history", "layout", "processes": [REPORT...], "notes": {KEY: NOTES}}  at first
                 REPORT                                     whenever a process starts or ends
                 NUMBER                                     so many more requests have been carried out

A REPORT is {"key", "pid", "running", "cgroup", "status", "error", "limitation", "peak_memory", "seconds",
"is_dropped", "ended_by_itself"}, where `status` is a wait status. An ended process is reported to every new agent until
one says `forget`.
An upgraded agent meets the supervisor of the older release, so a change to these messages, to the names of the fields
below or to the journal needs a new VERSION. Only a key that is added to `CgroupLimits` needs none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypedDict

VERSION = 2
SOCKET_NAME = f"socket.v{VERSION}"
JOURNAL_PREFIX = "journal.v"
JOURNAL_NAME = f"{JOURNAL_PREFIX}{VERSION}"
LAYOUT_NAME = f"cgroups.v{VERSION}"
EPILOGUE_NAME = "epilogue"  # A shell script of the agent's, which the supervisor runs before it exits.

CAP_EXCEEDED = "Memory limit exceeded: Requested: "  # Mesos's words, as the start of an `error`. The cap follows.

MEGABYTE = 1 << 20
UNLIMITED = 1 << 62  # Bytes. For no limit, cgroups v1 shows a little under 2**63, and v2 a word.

Record: TypeAlias = dict[str, Any]  # A JSON object.
# A path that no task can replace, then the names that lead on from it. A link among those names is not followed.
AnchoredPath: TypeAlias = Sequence[str]
User: TypeAlias = tuple[int, int, list[int]]  # UID, GID and groups.
Mount: TypeAlias = tuple[AnchoredPath, str, int]  # Source, target, and `os.ST_RDONLY` or `os.ST_NODEV`.

# Files in a plan's scratch directory, which the provisioner may write.
ERROR_FILE = "error"  # The last line says why the provisioner failed.
PID_FILE = "pid"  # The PID of the process that runc has started, which the supervisor then adopts.
VARIABLES_FILE = "variables"  # The secrets that are variables, as a JSON object.
STOP_SIGNAL_FILE = "stop-signal"  # As in Docker, this signal is sent in place of SIGTERM, to that process alone.
SANDBOX_VARIABLE = "MESOS_SANDBOX"  # Its value is the marker by which a process is traced to its task without cgroups.


class CgroupLimits(TypedDict, total=False):
    """What is left out is not limited. A supervisor ignores a key that it does not know, so adding one is safe."""

    cpus: float  # A weight. With 0 a container gets what others leave, and a nested one competes within its parent.
    cpus_cap: float
    mem: int  # Bytes that the container should keep when memory is short.
    mem_cap: int
    mem_ceiling: int  # The agent's whole memory, for a top-level container that has no lower cap.
    oom_score: int
    caps_swap: bool
    swap: int  # With `caps_swap`, the bytes of swap that are allowed beyond `mem_cap`.
    pids: int


class LaunchPlan(NamedTuple):
    key: str
    program: str  # Empty if runc starts the process.
    argv: Sequence[str]
    environment: dict[str, str]
    sandbox: AnchoredPath
    survives: float  # For how many seconds the process may run without an agent.
    user: User | None = None
    directory: str = ""  # Where the program starts, if not in the sandbox. It is entered with the rights of `user`.
    limits: CgroupLimits | None = None
    parent: str = ""  # The key of the container that this one is nested in, which need not have a process.
    parent_limits: CgroupLimits | None = None
    rlimits: Sequence[tuple[int, int, int]] = ()  # Resource, soft and hard.
    mounts: Sequence[Mount] = ()
    stdio: Sequence[str] | None = None  # Three paths, in place of logs in the sandbox.
    rotation: tuple[int, int] | None = None  # The most bytes in a log, and how many older ones are kept.
    # The provisioner's command, which runs first, as the agent's user and outside the task's limits.
    prelude: list[str] | None = None
    prelude_environment: dict[str, str] | None = None
    scratch: str = ""
    is_queued: bool = False  # The provisioner is a large process, so it waits in the `ProvisioningQueue`.
    tenant: tuple[str, str] = ("", "")  # The role and the framework, by which queued launches take turns.
    notes: object = None  # Kept for the next agent.
    no_new_privileges: bool = False  # Set-user-ID programs do not work.
    variables_file: str = ""  # More variables. Only the forked process reads them, so no journal has them.
    network: tuple[str, str] | None = None  # The path of a network namespace to join, and the host name to have there.
    report_delay: float = 0  # Seconds until its start is reported. If it ends sooner, only its end is.
    turn: tuple[str, float] | None = None  # The process that must end first, and how many seconds to wait for that.
    is_killed: bool = False  # The launch was signalled while it waited in the agent, so it only has to be reported.
    refusal: str = ""  # Why the process cannot start, if the agent knows that already.
