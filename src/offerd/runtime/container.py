"""The host's record of a container. Only `LinuxHost` changes one."""

from dataclasses import dataclass, field

import msgspec

from offerd.agent.allotments import Allotment
from offerd.agent.host import Run
from offerd.runtime.sandboxes.directories import Sandbox
from offerd.runtime.supervisor.protocol import Mount


class LaunchNotes(msgspec.Struct, omit_defaults=True):
    """How a container was started. The supervisor keeps this for the next agent."""

    gpus: list[str] = []
    mounts: list[Mount] = []
    has_image: bool = False
    has_volumes: bool = False  # The framework has chosen some of the mounts.
    has_secret_variables: bool = False
    is_docker: bool = False
    confines_host: bool = False  # runc has started it, although it has no image.
    namespaces: list[str] = []  # Those of "pid" and "ipc" that are not the host's.
    memory_and_swap: int = 0  # In bytes. This and the next are Docker's parameters, and 0 where not given.
    max_pids: int = 0
    has_upload: bool = False
    environment: str = ""  # The directory of its Python environment, which is not pruned while the container runs.

    @property
    def uses_runc(self) -> bool:
        return self.has_image or self.confines_host


@dataclass(slots=True)
class HostContainer:
    run: Run
    sandbox: Sandbox
    parent: "HostContainer | None"
    cgroup: str  # Its path below the supervisor's root. A spare has the name of an earlier container.
    allotment: Allotment = field(default_factory=Allotment)
    notes: LaunchNotes | None = None  # None until the container has a process.
    has_nested: bool = False  # Containers have been nested in this one, so it may have a cgroup without a process.
