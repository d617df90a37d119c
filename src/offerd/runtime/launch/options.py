"""What a launch's `ContainerInfo` and the agent's settings come to."""

from pathlib import Path

from offerd.agent.host import ProcessSpec
from offerd.runtime.container import HostContainer, LaunchNotes
from offerd.runtime.launch import container_info, docker_parameters
from offerd.runtime.launch.mounts import MountPlan
from offerd.runtime.launch.namespaces import NAMESPACE_ISOLATORS, namespaces_of
from offerd.runtime.launch.privileges import Privileges, confines_host
from offerd.runtime.settings import RuntimeSettings
from offerd.wire.proto import mesos_pb2 as pb

_NO_OPTIONS = pb.ContainerInfo(type=pb.ContainerInfo.MESOS)
# Variables by which a task asks for what Mesos's messages have no field for.
UNROTATED_VARIABLE = "OFFERD_KEEP_LOGS"
SET_USER_VARIABLE = "OFFERD_SET_USER"


class ContainerOptions:
    def __init__(self, settings: RuntimeSettings, container: HostContainer, spec: ProcessSpec, scratch: Path) -> None:
        """Raises `HostError`."""
        self.info = info = spec.container or _NO_OPTIONS
        container_info.check_supported(info, has_terminal=bool(spec.stdio))
        self.image = container_info.image_of(info)
        self.parameters = parameters = docker_parameters.read(info.docker)
        self.privileges = Privileges(settings, info, parameters, container.sandbox.account)
        self.namespaces = namespaces_of(settings, container, spec, info, parameters, self.privileges)
        self.mounts = MountPlan(settings, container, info, parameters, scratch, has_image=bool(self.image))
        self._is_confined = confines_host(settings, info)

    def note(self, notes: LaunchNotes) -> None:
        """Fill in what the processes and the limits of the running container depend on."""
        notes.has_image, notes.is_docker = bool(self.image), self.info.type == pb.ContainerInfo.DOCKER
        notes.namespaces = self.namespaces.own + self.namespaces.of_parent
        notes.confines_host = not self.image and (self._is_confined or bool(notes.namespaces))
        notes.mounts = self.mounts.mounts if self.image else notes.mounts + self.mounts.mounts
        notes.has_volumes = self.mounts.has_volumes
        notes.memory_and_swap, notes.max_pids = self.parameters.memory_and_swap, self.parameters.max_pids


def isolates_all(settings: RuntimeSettings) -> bool:
    """Whether the agent's flags confine even a task that has no `ContainerInfo`, or give it namespaces."""
    return confines_host(settings, _NO_OPTIONS) or not settings.isolators.isdisjoint(NAMESPACE_ISOLATORS)
