"""What a `ContainerInfo` asks for. Each field is either honoured or refused by name."""

import base64
import json
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from offerd.agent.host import HostError
from offerd.runtime.filesystem.paths import file_names, host_errors
from offerd.runtime.provisioner.request import Image
from offerd.runtime.sandboxes.directories import Sandbox, container_path_names
from offerd.runtime.supervisor.protocol import AnchoredPath, Mount
from offerd.runtime.supervisor.system import linux
from offerd.wire.proto import mesos_pb2 as pb

Source = pb.Volume.Source
_RLIMITS = {name.removeprefix("RLIMIT_"): number for name, number in vars(resource).items() if "RLIMIT_" in name}
_RLIMITS["LOCKS"] = 10  # Python has no name for it.
RLIMIT_NAMES = {number: name for name, number in _RLIMITS.items() if name != "OFILE"}  # OFILE is BSD's name for NOFILE.


def image_of(container: pb.ContainerInfo) -> Image | None:
    if container.type == pb.ContainerInfo.DOCKER:
        return Image(container.docker.image, container.docker.force_pull_image, is_docker=True)
    if not container.mesos.HasField("image"):
        return None
    image = container.mesos.image
    config = image.docker.config.value.data.decode(errors="replace")
    if not config and image.docker.HasField("credential"):
        login = f"{image.docker.credential.principal}:{image.docker.credential.secret}"
        config = json.dumps({"auths": {"*": {"auth": base64.b64encode(login.encode()).decode()}}})
    return Image(image.docker.name, not image.cached, docker_config=config)


def check_supported(container: pb.ContainerInfo, *, has_terminal: bool) -> None:
    has_image = container.type == pb.ContainerInfo.DOCKER or container.mesos.HasField("image")
    refused = [
        *_unsupported_for_image(container),
        *_unsupported_isolation(container, has_image),
        *_unsupported_volumes(container),
    ]
    if container.HasField("tty_info") and not has_terminal:
        refused.append("tty_info")
    if refused:
        raise HostError(f"offerd does not support {', '.join(f'container.{it}' for it in dict.fromkeys(refused))}")


def _unsupported_for_image(container: pb.ContainerInfo) -> Iterator[str]:
    docker, image = container.docker, container.mesos.image
    if container.type == pb.ContainerInfo.DOCKER:
        if docker.network != docker.HOST:
            yield f"docker.network ({docker.Network.Name(docker.network)}; tasks use the host's)"
        yield from (f"docker.{it}" for it in ("port_mappings", "privileged", "volume_driver") if getattr(docker, it))
        yield from (f"docker.parameters ({it.key})" for it in docker.parameters if it.key != "label")
    elif container.HasField("docker"):
        yield "docker (with the type MESOS)"
    if container.mesos.HasField("image"):
        if container.type == pb.ContainerInfo.DOCKER:
            yield "mesos.image (with the type DOCKER)"
        if image.type != pb.Image.DOCKER:
            yield "mesos.image.appc"
        if image.docker.config.HasField("reference"):
            yield "mesos.image.docker.config.reference"


def _unsupported_isolation(container: pb.ContainerInfo, has_image: bool) -> Iterator[str]:
    if container.hostname and not has_image:
        yield "hostname (without an image)"
    for network in container.network_infos:
        yield from (f"network_infos.{it}" for it in ("name", "groups", "port_mappings") if getattr(network, it))
        if any(address.ip_address for address in network.ip_addresses):
            yield "network_infos.ip_addresses"
    # With an image, a task has namespaces of its own for processes and IPC. Without, it has the host's.
    honoured = {"share_pid_namespace": not has_image, "ipc_mode": pb.LinuxInfo.PRIVATE if has_image else None}
    for field, value in container.linux_info.ListFields():
        if field.name not in ("share_cgroups", has_image and "shm_size") and honoured.get(field.name) != value:
            yield f"linux_info.{field.name}"


def _unsupported_volumes(container: pb.ContainerInfo) -> Iterator[str]:
    for volume in container.volumes:
        if volume.HasField("image"):
            yield "volumes.image"
        if volume.HasField("source") and volume.source.type not in (Source.HOST_PATH, Source.SANDBOX_PATH):
            yield f"volumes.source.{Source.Type.Name(volume.source.type).lower()}"
        if volume.source.host_path.mount_propagation.mode == pb.MountPropagation.BIDIRECTIONAL:
            yield "volumes.source.host_path.mount_propagation (BIDIRECTIONAL)"


def rlimits_of(container: pb.ContainerInfo) -> Iterator[tuple[int, int, int]]:
    for limit in container.rlimit_info.rlimits:
        name = limit.Type.Name(limit.type)
        if not limit.type or limit.HasField("soft") != limit.HasField("hard") or limit.soft > limit.hard:
            raise HostError(f"the rlimit {name} needs a known type, and a soft value up to its hard one or neither")
        soft, hard = (it if limit.HasField("soft") and it < 1 << 63 else -1 for it in (limit.soft, limit.hard))
        yield _RLIMITS[name.removeprefix("RLMT_")], soft, hard


def mounts_of(container: pb.ContainerInfo, sandbox: Sandbox, parent: Sandbox | None, shown_at: str) -> Iterator[Mount]:
    """Yield each volume's mount, and make the directories it needs. The task sees its sandbox at `shown_at`."""
    for volume in container.volumes:
        target = volume.container_path
        with host_errors(f"mount a volume at '{target}'"):
            source = _source(volume, sandbox, parent, creates=container.type == pb.ContainerInfo.DOCKER)
            if not target.startswith("/"):
                _make_mount_point(sandbox, container_path_names(target), is_directory=Path(*source).is_dir())
                target = f"{shown_at}/{target}"
        yield source, target, os.ST_RDONLY * (volume.mode == pb.Volume.RO)


def _source(volume: pb.Volume, sandbox: Sandbox, parent: Sandbox | None, *, creates: bool) -> AnchoredPath:
    """Find a volume's source. The mount opens this path once more, with the rights of the task's user."""
    inside, user = volume.source.sandbox_path, sandbox.account
    path = inside.path or volume.source.host_path.path or volume.host_path
    if not path or "\0" in path:
        raise HostError(f"the volume at '{volume.container_path}' needs a host_path or a source")
    if path.startswith("/") and not inside.path:
        with linux.rights_of(user):
            source = ["/", *file_names(os.path.realpath(path, strict=not creates))]
        with linux.opened(source, user=user, create=creates):  # As in Docker, a missing directory is made.
            return source
    if inside.type == inside.PARENT:
        if parent is None:
            raise HostError(f"the volume at '{volume.container_path}' is in a PARENT sandbox, and there is none")
        sandbox = parent
    names = file_names(path)
    for place, directory in sandbox.links.items():
        if names[: len(prefix := container_path_names(place))] == prefix:
            source = [os.path.realpath(directory), *names[len(prefix) :]]
            with linux.opened(source, user=user, create=True):
                return source
    with sandbox.open_directory(names, create=True):
        return [*sandbox.anchored_path, *names]


def _make_mount_point(sandbox: Sandbox, names: list[str], *, is_directory: bool) -> None:
    with sandbox.open_directory(names if is_directory else names[:-1], create=True) as directory:
        if not is_directory:
            os.close(os.open(names[-1], os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=directory))
