"""What a container may do: its user, its capabilities, its devices, its system calls and its namespaces.

A task of root could do anything without a container, so it gets whatever it asks for. A task of another user gets more
than that user has only with the operator's permission.
"""

import os
import pwd
import resource
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from offerd.agent.host import HostError
from offerd.runtime.filesystem.paths import file_name
from offerd.runtime.launch import docker_parameters
from offerd.runtime.launch.docker_parameters import DockerParameters
from offerd.runtime.launch.rlimits import RLIMIT_NAMES, rlimits_of
from offerd.runtime.provisioner.request import DEFAULT_CAPABILITIES, Confinement, Device
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.protocol import User
from offerd.runtime.supervisor.system import procfs
from offerd.wire.proto import mesos_pb2 as pb

SECCOMP_PROFILES = ("/etc/containers/seccomp.json", "/usr/share/containers/seccomp.json")
_ANY_USER: User = (65534, 65534, [])
_FIRST_IN_MESOS = 1000  # Mesos adds this to the kernel's number of a capability.
_NUMBERS = {name: number - _FIRST_IN_MESOS for name, number in pb.CapabilityInfo.Capability.items() if number}
_NUMBERS |= {"PERFMON": 38, "BPF": 39, "CHECKPOINT_RESTORE": 40}


class Privileges:
    """Its methods raise `HostError`."""

    def __init__(
        self, settings: RuntimeSettings, info: pb.ContainerInfo, parameters: DockerParameters, account: User | None
    ) -> None:
        self._settings, self._parameters, self._account = settings, parameters, account
        self._rlimits = [*rlimits_of(info), *parameters.rlimits]
        self._linux, self._is_docker = info.linux_info, info.type == pb.ContainerInfo.DOCKER
        self._is_trusted = account is None or settings.allows_privileged
        self._is_unconfined = self._linux.seccomp.unconfined or "seccomp=unconfined" in parameters.security_options

    def image_user(self, may_run_as_root: bool, *, has_host_paths: bool) -> tuple[str | None, str]:
        """`Confinement.user`, and a notice for the task if that is not what Docker would choose."""
        wanted = self._parameters.user
        if not self._is_docker:
            return None, ""
        if self._is_trusted or (may_run_as_root and not has_host_paths):
            return wanted, ""
        assert self._account
        uid, gid, _ = self._account
        name = pwd.getpwuid(uid).pw_name
        cause = "it mounts a path of the host" if may_run_as_root else "its framework may not run as root"
        if wanted not in ("", name, str(uid), f"{uid}:{gid}") or self._parameters.groups:
            raise HostError(f"the container cannot have another user or group than those of '{name}', since {cause}")
        return None, f"This container runs as '{name}' and not as its image's user, since {cause}."

    def confinement(self, user: str | None, *, has_image: bool, has_network: bool) -> Confinement:
        parameters = self._parameters
        if parameters.is_privileged:
            self._require_permission("a privileged container")
        if self._is_unconfined and (has_image or self._settings.seccomp_profile):
            self._require_permission("a container without a seccomp filter")
        if parameters.sysctls and user is None:  # runc takes only those of the container's own namespaces.
            self._require_permission("the parameter sysctl")
        bounding, effective = self._capabilities(has_image=has_image, has_network=has_network)
        # A user could become root by bringing an image with a set-user-ID program, or by taking from one of the host's
        # the capability that it needs to give up root.
        is_other_user = user is None and self._account is not None and not parameters.is_privileged
        bars_set_user_id = is_other_user and (has_image or _chooses_capabilities(self._linux))
        return Confinement(
            user=user,
            groups=parameters.groups,
            is_privileged=parameters.is_privileged,
            no_new_privileges=bars_set_user_id or "no-new-privileges" in parameters.security_options,
            bounding=sorted(bounding),
            effective=None if effective is None else sorted(effective),
            limits_devices=not parameters.is_privileged
            and (has_image or "cgroups/devices" in self._settings.isolators),
            devices=[*map(self._device, parameters.devices), *self._allowed_devices()],
            sysctls=parameters.sysctls,
        )

    def seccomp_profile(self, *, has_image: bool) -> str:
        """The path of the profile, or empty for no filter."""
        settings, asked = self._settings, self._linux.seccomp
        if asked.unconfined and asked.profile_name:
            raise HostError("linux_info.seccomp cannot both be unconfined and name a profile")
        if self._is_unconfined or self._parameters.is_privileged:
            return ""
        if name := asked.profile_name or settings.seccomp_profile:
            if not settings.seccomp_dir or not (path := Path(settings.seccomp_dir, file_name(name))).is_file():
                raise HostError(f"the agent's --seccomp_config_dir has no profile '{name}'")
            return str(path)
        if not has_image:
            return ""
        if not (found := next(filter(os.path.exists, SECCOMP_PROFILES), "")):
            package = "golang-github-containers-common (containers-common on Fedora)"
            raise HostError(f"images need the seccomp profile {SECCOMP_PROFILES[-1]}; install {package}")
        return found

    def rlimits(self) -> list[tuple[int, int, int]]:
        """Those that the task asks for. Of two of one kind, the later wins."""
        self.check_priority()
        for kind, _, hard in self._rlimits:
            if _exceeds_agents(kind, hard) and (os.geteuid() or "SYS_RESOURCE" not in _of_agent()):
                raise HostError(
                    f"the limit {RLIMIT_NAMES[kind].lower()} cannot be above the agent's own hard limit, "
                    f"{resource.getrlimit(kind)[1]}, unless the agent is root and has CAP_SYS_RESOURCE"
                )
        return self._rlimits

    def check_priority(self) -> None:
        """A task may raise its other rlimits, since its cgroup still bounds it. A priority takes CPU from all."""
        for kind, _, hard in self._rlimits:
            if kind in (resource.RLIMIT_RTPRIO, resource.RLIMIT_NICE) and _exceeds_agents(kind, hard):
                self._require_permission(f"a higher limit {RLIMIT_NAMES[kind].lower()}")

    def require_host_namespace(self, kind: str) -> None:
        settings = self._settings
        if settings.forbids_host_pids if kind == "pid" else settings.forbids_host_ipc:
            raise HostError(f"this agent runs with --disallow_sharing_agent_{kind}_namespace")
        if self._is_docker:  # Any other container runs as the task's user, who has the host's namespaces anyway.
            self._require_permission(f"the host's {kind.upper()} namespace")

    def _require_permission(self, subject: str, flag: str = "") -> None:
        if not self._is_trusted:
            flags = " or ".join(filter(None, [flag, "--allow_privileged"]))
            raise HostError(f"{subject} is only for tasks of root, unless the agent allows it with {flags}")

    def _capabilities(self, *, has_image: bool, has_network: bool) -> tuple[frozenset[str], frozenset[str] | None]:
        """The bounding set and, if one is chosen, the effective set."""
        # Raw sockets on the host's network would show the traffic of all tasks.
        usual = frozenset([*DEFAULT_CAPABILITIES, *["NET_RAW"] * has_network]) if has_image else _of_agent()
        effective, bounding = self._asked("effective_capabilities"), self._asked("bounding_capabilities")
        if self._linux.HasField("capability_info"):
            if effective is not None:
                raise HostError("only one of linux_info.capability_info and effective_capabilities may be given")
            effective = self._asked("capability_info")
        allowed = self._settings.bounding_capabilities
        if self._is_docker and effective is None and bounding is None:
            return self._of_docker(usual), None
        if allowed is not None and (beyond := frozenset().union(effective or (), bounding or ()) - allowed):
            raise HostError(f"the agent's --bounding_capabilities lack {_listed(beyond)}")
        if allowed is None and (added := effective or (bounding or usual) - usual):
            self._require_permission(f"the capability {_listed(added)}", "--bounding_capabilities")
        effective = self._settings.effective_capabilities if effective is None else effective
        bounding = next(it for it in (bounding, allowed, effective, usual) if it is not None)
        if effective and not effective <= bounding:
            raise HostError(f"the bounding capabilities lack the effective {_listed(effective - bounding)}")
        return bounding & _of_agent(), effective and _available(effective)

    def _of_docker(self, usual: frozenset[str]) -> frozenset[str]:
        added, dropped = frozenset(self._parameters.added_capabilities), set(self._parameters.dropped_capabilities)
        if unknown := (added | dropped) - {*_NUMBERS, "ALL"}:
            raise HostError(f"there is no capability {_listed(unknown)}")
        if self._parameters.is_privileged:
            return _of_agent()
        added = _of_agent() - dropped if "ALL" in added else _available(added)
        if beyond := added - usual - (self._settings.bounding_capabilities or set()):
            self._require_permission(f"the capability {_listed(beyond)}", "--bounding_capabilities")
        return added if "ALL" in dropped else added | (usual & _of_agent()) - dropped

    def _asked(self, field: str) -> frozenset[str] | None:
        if not self._linux.HasField(field):  # type: ignore[arg-type]
            return None
        return frozenset(map(pb.CapabilityInfo.Capability.Name, getattr(self._linux, field).capabilities))

    def _allowed_devices(self) -> list[Device]:
        return [Device(path, path, access) for path, access in self._settings.allowed_devices]

    def _device(self, device: Device) -> Device:
        """The path is resolved here, so that no link can be swapped between the check and the use."""
        path, needed = os.path.realpath(device.source), set(device.access) - {"m"}
        if not any(os.path.realpath(it.source) == path and needed <= set(it.access) for it in self._allowed_devices()):
            self._require_permission(f"the device {device.source}", "--allowed_devices")
        return Device(path, device.target, device.access)


def check_permission(settings: RuntimeSettings, info: pb.ContainerInfo) -> None:
    """Raise the `HostError` that a task of another user than root would fail with, for the privileges it asks for."""
    parameters = docker_parameters.read(info.docker)
    privileges = Privileges(settings, info, parameters, _ANY_USER)
    has_image = info.type == pb.ContainerInfo.DOCKER or info.mesos.HasField("image")
    has_network = info.docker.network != info.docker.HOST or any(it.name for it in info.network_infos)
    privileges.confinement("", has_image=has_image, has_network=has_network)
    privileges.check_priority()
    for kind, mode in (("pid", parameters.pid_namespace), ("ipc", parameters.ipc_namespace)):
        if mode == "host":
            privileges.require_host_namespace(kind)


def confines_host(settings: RuntimeSettings, info: pb.ContainerInfo) -> bool:
    """Whether a container without an image has a `Confinement` that only runc can apply."""
    if settings.seccomp_profile or "cgroups/devices" in settings.isolators or info.linux_info.seccomp.profile_name:
        return True
    if settings.effective_capabilities is not None or settings.bounding_capabilities is not None:
        return True
    return _chooses_capabilities(info.linux_info)


def _chooses_capabilities(linux: pb.LinuxInfo) -> bool:
    return any(field.message_type is pb.CapabilityInfo.DESCRIPTOR for field, _ in linux.ListFields())


def _exceeds_agents(kind: int, hard: int) -> bool:
    return hard % 2**64 > resource.getrlimit(kind)[1] % 2**64  # No limit is -1.


@cache
def _of_agent() -> frozenset[str]:
    mask = int(procfs.status(os.getpid())[b"CapBnd"], 16)
    return frozenset(name for name, number in _NUMBERS.items() if mask >> number & 1)


def _available(names: frozenset[str]) -> frozenset[str]:
    if lacking := names - _of_agent():
        raise HostError(f"the agent itself lacks the capability {_listed(lacking)}")
    return names


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names))
