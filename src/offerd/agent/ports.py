"""What the core asks of the machine that it manages."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from offerd.model.errors import OfferdError


class HostError(OfferdError):
    """The machine could not do what was asked. The text is fit for a status update."""


class Run(NamedTuple):
    """One run of an executor. It has a sandbox and a process, which is known by the container ID."""

    agent_id: str
    framework_id: str
    executor_id: str
    container_id: str


class Volume(NamedTuple):
    role: str
    id: str
    disk_root: str  # Empty for the disk of the work directory.
    fills_disk: bool  # A MOUNT disk is one volume.


@dataclass(frozen=True, slots=True)
class Command:
    program: str
    argv: Sequence[str]
    environment: Mapping[str, str]
    survives: float  # For how many seconds it may run on without an agent.


@dataclass(frozen=True, slots=True)
class ProcessReport:
    key: str  # The container ID.
    pid: int  # 0 if it never started.
    running: bool
    status: int | None = None  # A wait status.
    error: str = ""  # Why it did not start, has no status, or was stopped.


class Host(Protocol):
    """Processes are reported to `Agent.on_process`, and never from within one of these calls."""

    def sandbox_path(self, run: Run) -> str: ...

    def open_sandbox(self, run: Run, user: str | None) -> None:
        """Make the sandbox, or take it up again after a restart. Raises `HostError`."""

    def attach_volumes(self, run: Run, volumes: Mapping[str, Volume]) -> None:
        """Make exactly these volumes appear, each at its path in the sandbox. Raises `HostError`."""

    def close_sandbox(self, run: Run) -> None:
        """Its files stay readable until they are collected."""

    def stderr_tail(self, run: Run) -> str: ...

    def launch(self, run: Run, command: Command) -> None: ...

    def signal(self, key: str, number: int) -> None: ...

    def forget(self, key: str) -> None:
        """How the process ended is safe with us, and need not be reported again."""

    def change_volumes(self, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
        """Raises `HostError`."""


class Entropy(Protocol):
    """The part of `random.Random` that the core uses."""

    def randbytes(self, n: int) -> bytes: ...

    def uniform(self, a: float, b: float) -> float: ...
