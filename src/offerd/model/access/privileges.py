"""What a container can get beyond the rights of its account. A user gets none of it without a grant."""

import posixpath
from collections.abc import Iterator, Sequence

from offerd.model.access.evaluator import Permits
from offerd.model.access.users import READ_ONLY, User, UserKind
from offerd.model.errors import ForbiddenError
from offerd.wire.proto import mesos_pb2 as pb

# The options of `docker run` that only restrict or describe a container. Any other needs a grant.
HARMLESS_PARAMETERS = {
    *("add-host", "cap-drop", "dns", "dns-option", "dns-search", "e", "entrypoint", "env", "h", "hostname", "init"),
    *("l", "label", "log-driver", "log-opt", "pids-limit", "read-only", "shm-size", "stop-signal", "stop-timeout"),
    *("tmpfs", "w", "workdir", "dns-opt", "expose", "i", "interactive", "memory-swap", "name", "no-healthcheck"),
    *("oom-kill-disable", "pull", "restart", "rm", "t", "tty"),
}
_CAPABILITIES = ("capability_info", "effective_capabilities", "bounding_capabilities")
_PLAIN_VOLUME_OPTIONS = {"ro", "rw", "z", "Z", "nocopy", "rslave", "slave", "rprivate", "private"}


def needs_grants(permits: Permits) -> bool:
    """Mesos's ACLs have no say over containers, so only users who are not administrators are checked."""
    return permits.user is not None and permits.user.kind is not UserKind.ADMIN


def require_granted(permits: Permits, container: pb.ContainerInfo) -> None:
    if (user := permits.user) and needs_grants(permits) and (lack := next(_lacks(user, container), None)):
        what, grant = lack
        remedy = f"an administrator can grant it with 'offerd user set {user.name} {grant}'"
        raise ForbiddenError(f"Not authorized: the user '{user.name}' may not use {what}; {remedy}")


def require_within(container: pb.ContainerInfo, allowed: Sequence[pb.ContainerInfo]) -> None:
    """An agent knows no grants. So an executor may give a nested container only what the master has let it have."""
    paths = (_plain(path) + READ_ONLY * is_read_only for it in allowed for path, is_read_only in _host_paths(it))
    granted = User(
        "",
        host_paths=tuple(paths),
        devices=tuple(device for it in allowed for device in _devices(it)),
        privileged=any(any(_privileges(it)) for it in allowed),
    )
    if lack := next(_lacks(granted, container), None):
        remedy = "ask for it in the container of the executor, or of one of its tasks"
        raise ForbiddenError(f"Not authorized: this executor may not give a container {lack[0]}; {remedy}")


def _lacks(user: User, container: pb.ContainerInfo) -> Iterator[tuple[str, str]]:
    """Yield each thing that the user was not granted, with the option that would grant it."""
    for path, is_read_only in _host_paths(container):
        # A grant is for exactly one path: below it, the user could put a link to any other.
        plain = _plain(path)
        if plain not in user.host_paths and not (is_read_only and plain + READ_ONLY in user.host_paths):
            yield f"the host path {path!r}", f"--host-paths {plain}{READ_ONLY * is_read_only}"
    for device in _devices(container):
        if device not in user.devices:
            yield f"the device {device!r}", f"--devices {device}"
    if not user.privileged:
        yield from ((what, "--privileged") for what in _privileges(container))


def _plain(path: str) -> str:
    return path if ".." in path.split("/") else posixpath.normpath(path)


def _devices(container: pb.ContainerInfo) -> Iterator[str]:
    return (it.value.partition(":")[0] for it in container.docker.parameters if it.key == "device")


def _host_paths(container: pb.ContainerInfo) -> Iterator[tuple[str, bool]]:
    """Each path outside the sandbox, and whether it is only read. A volume's fields count whatever its type says."""
    for volume in container.volumes:
        for path in (volume.host_path, volume.source.host_path.path):
            if path.startswith("/") or ".." in path.split("/"):
                yield path, volume.mode == pb.Volume.RO
    for source, options in _docker_volumes(container):
        if source.startswith("/"):
            yield source, "ro" in options and "rw" not in options


def _docker_volumes(container: pb.ContainerInfo) -> Iterator[tuple[str, set[str]]]:
    """The source and the options of each `--volume SOURCE:PATH[:OPTIONS]`."""
    for parameter in container.docker.parameters:
        if parameter.key in ("volume", "v") and ":" in parameter.value:
            source, _, *options = parameter.value.split(":")
            yield source, {word for text in options for word in text.split(",")}


def _privileges(container: pb.ContainerInfo) -> Iterator[str]:
    linux, sources = container.linux_info, [it.source for it in container.volumes]
    drivers = {container.docker.volume_driver, *(it.docker_volume.driver for it in sources)} - {"", "local"}
    is_shared = any(it.host_path.mount_propagation.mode == pb.MountPropagation.BIDIRECTIONAL for it in sources)
    asked = {
        "a privileged container": container.docker.privileged,
        "capabilities": any(getattr(linux, name).capabilities for name in _CAPABILITIES),
        "another seccomp profile": linux.seccomp.unconfined or linux.seccomp.profile_name,
        "the agent's PID namespace": linux.share_pid_namespace,
        "the agent's IPC namespace": linux.ipc_mode == linux.SHARE_PARENT,
        "rlimit_info": container.rlimit_info.rlimits,
        # Only Mesos's agents have these three.
        "a volume driver": drivers or any(it.docker_volume.HasField("driver_options") for it in sources),
        "a CSI volume": any(it.HasField("csi_volume") for it in sources),
        "a mount that is shared with the agent": is_shared
        or any(options - _PLAIN_VOLUME_OPTIONS for _, options in _docker_volumes(container)),
    }
    yield from (what for what, is_asked in asked.items() if is_asked)
    for parameter in container.docker.parameters:
        if parameter.key not in HARMLESS_PARAMETERS and parameter.key not in ("device", "volume", "v"):
            yield f"the Docker parameter {parameter.key!r}"
