"""What the core asks of the machine that it manages."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from offerd.agent.allotments import Allotment
from offerd.model.errors import OfferdError
from offerd.model.services import EventStream
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.statistics_pb2 import ResourceStatistics


class HostError(OfferdError):
    """The machine could not do what was asked. The text is fit for a status update."""


class StillEmptyingError(HostError):
    """A MOUNT disk is being emptied in the background. The same change is asked for again, until it succeeds."""


class Run(NamedTuple):
    """A container: one run of an executor, or one nested in it. It has a sandbox and at most one process.

    A standalone container has no agent or framework ID, and its name stands in the place of the executor's.
    """

    agent_id: str
    framework_id: str
    executor_id: str
    container_id: str
    parent: str = ""  # The ID of the container that it is nested in. That one's limits cover it too.
    name: str = ""  # The client's name for a container nested through the API. Unique only within the parent.


class Volume(NamedTuple):
    role: str
    id: str
    disk_root: str  # Empty for the disk of the work directory.
    fills_disk: bool  # A MOUNT disk is one volume.


@dataclass(frozen=True, slots=True)
class ProcessSpec:
    """A process for the host to start."""

    program: str
    argv: Sequence[str]
    environment: Mapping[str, str]
    survives: float  # The seconds for which the process may run on without an agent.
    info: pb.CommandInfo = field(default_factory=pb.CommandInfo)  # The original, for URIs and an entry point.
    container: pb.ContainerInfo | None = None  # An unsupported field fails the launch, and is named.
    stdio: tuple[str, str, str] | None = None  # Paths of pipes or a terminal, in place of the sandbox's logs.
    parent_container: pb.ContainerInfo | None = None  # That of the default executor, for a task of a group.
    may_run_as_root: bool = False  # The ACLs allow it, so a DOCKER container may run as its image's user.
    principal: str = ""  # The framework's principal, whose secrets the process may ask for.
    runs_after: str = ""  # The container whose process must end first. See `model.slots.series`.
    report_delay: float = 0  # Seconds until its start is reported. If it ends sooner, only its end is.


def is_reference(variable: pb.Environment.Variable) -> bool:
    """Whether the variable names a secret, which only the host can resolve."""
    return variable.type == pb.Environment.Variable.SECRET and not variable.secret.HasField("value")


@dataclass(frozen=True, slots=True)
class ProcessReport:
    """What the supervisor knows of one process."""

    key: str  # The container ID.
    pid: int  # 0 while its files or its image are fetched, and if it never started.
    running: bool
    status: int | None = None  # A wait status.
    error: str = ""  # Why it did not start, has no status, or was stopped.
    limitation: str = ""  # "mem", "disk" or "pids", if it was ended for using too much of that. `error` says how much.
    is_dropped: bool = False  # The order to start it never reached the supervisor, or its turn did not come.
    ended_by_itself: bool = False  # It exited before the supervisor was asked to signal it.
    image_digest: str = ""
    peak_memory: int = 0  # In bytes, once it has ended. Zero if that is not known.
    seconds: float = 0  # From its turn until its end. Zero if that is not known.
    cgroup: str = ""  # While it runs.


class Host(Protocol):
    """The machine. It reports processes to `executors.reports.on_process`, and never from within one of these calls."""

    def sandbox_path(self, run: Run) -> str: ...

    def open_sandbox(self, run: Run, user: str | None) -> None:
        """Make the sandbox, or open the existing one after a restart. Raises `HostError`."""

    def name_task(self, run: Run, task_id: str) -> None:
        """Link to a nested sandbox from `tasks/TASK_ID` in its parent's. Raises `HostError`."""

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None:
        """Make exactly these volumes appear, each at its path in the sandbox, if that is open. Raises `HostError`."""

    def join_networks(self, run: Run, container: pb.ContainerInfo, resources: Iterable[pb.Resource]) -> None:
        """Begin to attach an open container to the networks that it asks for. Launches in it wait. Raises `HostError`.

        Only the `ports` among these resources may be mapped. The container leaves its networks with `close_sandbox`.
        """

    def network_infos(self, run: Run) -> Sequence[pb.NetworkInfo]:
        """The networks of the container or else of its parent, with its addresses once it has them."""

    def close_sandbox(self, run: Run) -> None:
        """The container has ended. Its files stay readable until they are garbage collected."""

    def remove_sandbox(self, run: Run) -> None:
        """Delete the sandbox of a container that was launched through the API, if it exists. Raises `HostError`."""

    def stderr_tail(self, run: Run) -> str: ...

    def log_sizes(self, run: Run) -> tuple[int, int] | None:
        """The bytes in stdout and stderr, if they can be told."""

    def allot(self, run: Run, allotment: Allotment) -> None:
        """Set an open container's limits: before a launch, on each change and after a restart. Raises `HostError`."""

    def prepare(self, run: Run, command: ProcessSpec) -> None:
        """Get ready for a `launch` that follows unless the agent stops. Nothing may run or be reported before that."""

    def launch(self, run: Run, command: ProcessSpec) -> None:
        """Start the container's process. A signal during the fetch ends the launch, with a status and no PID."""

    def launch_inside(self, key: str, run: Run, command: ProcessSpec) -> None:
        """Start one more process in a running container, with its sandbox, user, image, limits and lifetime."""

    def signal(self, key: str, number: int) -> None: ...

    def forget(self, key: str) -> None:
        """The agent has stored how this process ended, so the supervisor need not report it again."""

    def statistics(self, run: Run) -> ResourceStatistics: ...

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        """Remove and make the directories of persistent volumes. Raises `HostError`."""


class ExecutorStream(EventStream, Protocol):
    @property
    def backlog(self) -> int:
        """The bytes that the executor has yet to read."""


class Entropy(Protocol):
    """The part of `random.Random` that the core uses."""

    def randbytes(self, n: int) -> bytes: ...

    def uniform(self, a: float, b: float) -> float: ...
