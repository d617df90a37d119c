"""What a container can get beyond the rights of its account. A user gets none of it without a grant."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping

from google.protobuf.message import Message

from offerd.model.access.evaluator import Permits
from offerd.model.access.users import READ_ONLY, SUBTREE, User, UserKind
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
_Source = pb.Volume.Source

Part = pb.ContainerInfo | pb.Secret.Reference


def needs_grants(permits: Permits) -> bool:
    """Mesos's ACLs have no say over containers, so only ordinary users are checked."""
    return permits.user is not None and permits.user.kind is not UserKind.ADMIN


def parts_to_grant(message: Message) -> Iterator[Part]:
    """The containers and the references to secrets that are in the message, or are the message."""
    if isinstance(message, Part):
        yield message
    for field, value in message.ListFields():
        if field.message_type and field.name != "resources":  # Resources hold neither, and are many.
            parts = [value] if isinstance(value, Message) else value.values() if isinstance(value, Mapping) else value
            for part in parts:
                if isinstance(part, Message):
                    yield from parts_to_grant(part)


def require_granted(permits: Permits, message: Message) -> None:
    require_parts_granted(permits, parts_to_grant(message))


def require_parts_granted(permits: Permits, parts: Iterable[Part]) -> None:
    if (user := permits.user) is None or not needs_grants(permits):
        return
    for part in parts:
        lacks = _container(user, part) if isinstance(part, pb.ContainerInfo) else _secret(user, part.name)
        for what, grant in lacks:
            remedy = f"an administrator can grant it with 'offerd user set {user.name} {grant}'"
            raise ForbiddenError(f"Not authorized: the user '{user.name}' may not use {what}; {remedy}")


def _container(user: User, container: pb.ContainerInfo) -> Iterator[tuple[str, str]]:
    """Yield each thing that the user was not granted, with the option that would grant it."""
    privileges = list(_privileges(container))
    for volume in container.volumes:
        is_read_only = volume.mode == pb.Volume.RO
        if volume.source.type == _Source.HOST_PATH:
            yield from _host_path(user, volume.source.host_path.path, is_read_only)
            if volume.source.host_path.mount_propagation.mode == pb.MountPropagation.BIDIRECTIONAL:
                privileges.append("bidirectional mount propagation")
        elif volume.host_path.startswith("/") or ".." in volume.host_path.split("/"):
            yield from _host_path(user, volume.host_path, is_read_only)
        elif volume.source.type in (_Source.DOCKER_VOLUME, _Source.CSI_VOLUME):
            privileges.append("a volume that outlives the task and counts against no quota")
    for parameter in container.docker.parameters:
        source, *rest = parameter.value.split(":")
        if parameter.key in ("volume", "v") and source.startswith("/"):
            yield from _host_path(user, source, rest[1:] == ["ro"])
            privileges += ["options of a volume other than ro and rw"] * (rest[1:] not in ([], ["ro"], ["rw"]))
        elif parameter.key == "device":
            if source not in user.devices:
                yield f"the device {source!r}", f"--devices {source}"
        elif parameter.key not in HARMLESS_PARAMETERS:
            privileges.append(f"the Docker parameter {parameter.key!r}")
    if privileges and not user.privileged:
        yield privileges[0], "--privileged"


def _privileges(container: pb.ContainerInfo) -> Iterator[str]:
    linux = container.linux_info
    asked = {
        "a privileged container": container.docker.privileged,
        "a volume driver": container.docker.volume_driver,
        "capabilities": any(getattr(linux, name).capabilities for name in _CAPABILITIES),
        "another seccomp profile": linux.seccomp.unconfined or linux.seccomp.profile_name,
        "the agent's PID namespace": linux.share_pid_namespace,
        "the agent's IPC namespace": linux.ipc_mode == linux.SHARE_PARENT,
        "resource limits of its own choice (rlimit_info)": container.rlimit_info.rlimits,
    }
    return (what for what, is_asked in asked.items() if is_asked)


def _host_path(user: User, path: str, is_read_only: bool) -> Iterator[tuple[str, str]]:
    """A grant is for exactly one path: below it, the user could put a link to any other."""
    plain = path if ".." in path.split("/") else posixpath.normpath(path)
    if plain not in user.host_paths and not (is_read_only and plain + READ_ONLY in user.host_paths):
        yield f"the host path {path!r}" + " for writing" * (not is_read_only), f"--host-paths {plain}"


def _secret(user: User, name: str) -> Iterator[tuple[str, str]]:
    """A secret in the folder `ml/eu` is not for those who have only the role `ml`, since `ml/eu` is a role too."""
    folder = posixpath.dirname(name)
    trees = (*user.secrets, *(role.removesuffix(SUBTREE) for role in user.roles if role.endswith(SUBTREE)))
    is_hers = folder in (f"users/{user.name}", *user.roles) or name.startswith(tuple(f"{it}/" for it in trees))
    if not is_hers or ".." in name.split("/"):
        yield f"the secret {name!r}", f"--secrets {folder or 'FOLDER'}"
