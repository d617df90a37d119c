"""Which PID and IPC namespaces a container has: its own, its parent's or the host's."""

from typing import NamedTuple

from offerd.agent.host import HostError, ProcessSpec
from offerd.runtime.container import HostContainer
from offerd.runtime.launch.docker_parameters import DockerParameters
from offerd.runtime.launch.privileges import Privileges
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.protocol import MEGABYTE
from offerd.wire.proto import mesos_pb2 as pb

NAMESPACE_ISOLATORS = ("namespaces/ipc", "namespaces/pid")
_PRIVATE, _SHARE_PARENT = pb.LinuxInfo.PRIVATE, pb.LinuxInfo.SHARE_PARENT
_DOCKER_IPC_MODES = {"host": _SHARE_PARENT, "private": _PRIVATE, "shareable": _PRIVATE}


class Namespaces(NamedTuple):
    """The kinds have their names in /proc/PID/ns. A kind that is in neither list is the host's."""

    own: list[str]
    of_parent: list[str]
    shm_megabytes: int  # The size of the /dev/shm that goes with the IPC namespace. 0 for the default.


def namespaces_of(
    settings: RuntimeSettings,
    container: HostContainer,
    spec: ProcessSpec,
    info: pb.ContainerInfo,
    parameters: DockerParameters,
    privileges: Privileges,
) -> Namespaces:
    """Raises `HostError`."""
    linux, isolators = info.linux_info, settings.isolators
    has_image = info.type == pb.ContainerInfo.DOCKER or info.mesos.HasField("image")
    pod = spec.parent_container.linux_info if spec.parent_container else pb.LinuxInfo()
    parents = _own_of_parent(settings, container, pod)
    own, of_parent = [], []

    def choose(kind: str, shares: bool | None, *, shares_by_default: bool = False) -> None:
        if kind in parents and (shares or (shares is None and shares_by_default)):
            of_parent.append(kind)
        elif shares:
            privileges.require_host_namespace(kind)
        elif shares is False or has_image or f"namespaces/{kind}" in isolators:
            own.append(kind)

    shares_pids = linux.share_pid_namespace or parameters.pid_namespace == "host"
    if shares_pids and container.parent and "pid" not in parents and "namespaces/pid" in isolators:
        raise HostError("offerd does not support container.linux_info.share_pid_namespace in a task group")
    choose("pid", shares_pids or None)  # As in Mesos, `false` asks for nothing unless --isolation has namespaces/pid.
    shm_bytes = parameters.shm_bytes or linux.shm_size * MEGABYTE
    mode = _DOCKER_IPC_MODES.get(parameters.ipc_namespace) or linux.ipc_mode or (shm_bytes and _PRIVATE)
    if linux.shm_size and mode == _SHARE_PARENT:
        raise HostError("linux_info.shm_size needs the ipc_mode PRIVATE")
    choose("ipc", mode == _SHARE_PARENT if mode else None, shares_by_default=True)
    if "ipc" in of_parent:
        shm_bytes = pod.shm_size * MEGABYTE
    return Namespaces(own, of_parent, -(-(shm_bytes or settings.default_shm_bytes) // MEGABYTE))


def _own_of_parent(settings: RuntimeSettings, container: HostContainer, pod: pb.LinuxInfo) -> list[str]:
    """A default executor has no process, so the first of its tasks that wants its IPC namespace makes that."""
    if container.parent is None:
        return []
    if container.parent.notes:
        return container.parent.notes.namespaces
    is_private = pod.ipc_mode == _PRIVATE if pod.ipc_mode else "namespaces/ipc" in settings.isolators
    return ["ipc"] * is_private
