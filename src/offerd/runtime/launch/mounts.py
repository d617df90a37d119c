"""A container's volumes, as mounts. What they need in a sandbox is only listed here, since a fetch may bring it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from offerd.agent.host import HostError
from offerd.runtime.container import HostContainer
from offerd.runtime.filesystem.paths import file_names, host_errors
from offerd.runtime.launch import secrets
from offerd.runtime.launch.docker_parameters import DockerParameters
from offerd.runtime.provisioner.request import MountPath
from offerd.runtime.sandboxes.directories import container_path_names
from offerd.runtime.settings import RuntimeSettings
from offerd.runtime.supervisor.protocol import AnchoredPath, Mount
from offerd.runtime.supervisor.system import linux
from offerd.wire.proto import mesos_pb2 as pb

_VOLUME_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]{0,254}")  # Docker's rule.


class MountPlan:
    """Raises `HostError`."""

    def __init__(
        self,
        settings: RuntimeSettings,
        container: HostContainer,
        info: pb.ContainerInfo,
        parameters: DockerParameters,
        scratch: Path,
        *,
        has_image: bool,
    ) -> None:
        self.mounts: list[Mount] = []
        self.paths: list[MountPath] = []  # To be made after the fetch, if they are missing.
        self.named: list[str] = []  # The targets of named volumes.
        self.has_host_paths = False
        self._settings, self._container, self._sandbox = settings, container, container.sandbox
        self._is_docker, self._has_volume_driver = info.type == pb.ContainerInfo.DOCKER, parameters.has_volume_driver
        self._shown_at = settings.images.sandbox_directory if has_image else container.sandbox.path
        # An agent that cannot mount links to the files of secrets.
        volumes = [it for it in (*info.volumes, *parameters.volumes) if not (secrets.is_secret(it) and os.geteuid())]
        self.has_volumes = bool(volumes)
        persistent = dict(self._persistent_volumes())
        self._protected = [os.path.realpath(path) for path, is_read_only in persistent.items() if is_read_only]
        if (self._protected or volumes) and os.geteuid():
            raise HostError("read-only volumes and container.volumes need an agent that runs as root")
        # A persistent volume is a link in the sandbox, so in an image it appears at the path that it has outside.
        for path, is_read_only in persistent.items():
            if is_read_only or has_image:
                self._mount([os.path.realpath(path)], str(path), is_read_only=is_read_only)
        for index, volume in enumerate(volumes):
            with host_errors(f"mount a volume at '{volume.container_path}'"):
                self._add(volume, [secrets.file_for(scratch, index)] if secrets.is_secret(volume) else None)

    def _persistent_volumes(self) -> Iterator[tuple[Path, bool]]:
        owners = [*filter(None, (self._container.parent, self._container))]
        links = {place: path for owner in owners for place, path in owner.sandbox.links.items()}
        read_only = {links.get(it.place) for owner in owners for it in owner.allotment.volumes if it.read_only}
        return ((path, path in read_only) for path in links.values())

    def _add(self, volume: pb.Volume, secret: AnchoredPath | None) -> None:
        target, name = volume.container_path, self._name_of(volume)
        source = secret or (self._source(volume) if name is None else self._named_source(name))
        if not target.startswith("/"):
            point = [*self._sandbox.anchored_path, *container_path_names(target)]
            self.paths.append(MountPath(point, self._sandbox.owner, source))
            target = f"{self._shown_at}/{target}"
        if name:  # The image that fills it may have devices, so none of those works.
            self.named.append(target)
        self._mount(source, target, is_read_only=volume.mode == pb.Volume.RO, flags=os.ST_NODEV * bool(name))

    def _mount(self, source: AnchoredPath, target: str, *, is_read_only: bool, flags: int = 0) -> None:
        is_protected = any(map(Path(*source).is_relative_to, self._protected))
        self.mounts.append((source, target, flags | os.ST_RDONLY * (is_read_only or is_protected)))

    def _name_of(self, volume: pb.Volume) -> str | None:
        if volume.source.type == pb.Volume.Source.DOCKER_VOLUME:
            return volume.source.docker_volume.name
        if self._has_volume_driver and volume.host_path and not volume.host_path.startswith("/"):
            return volume.host_path
        return None

    def _named_source(self, name: str) -> AnchoredPath:
        """Each user has names of their own, in a directory that only root may enter."""
        if not _VOLUME_NAME.fullmatch(name):
            raise HostError(f"{name[:255]!r} is not the name of a volume: use letters, digits, '_', '.' and '-'")
        owner = self._sandbox.owner
        (root := self._settings.work_dir.resolve() / "named-volumes").mkdir(mode=0o700, exist_ok=True)
        with linux.opened([str(root), str(owner[0]), name], create=True, owner=owner):
            return [f"{root}/{owner[0]}", name]

    def _source(self, volume: pb.Volume) -> AnchoredPath:
        """The mount opens this path once more, with the rights of the task's user."""
        inside, sandbox, user = volume.source.sandbox_path, self._sandbox, self._sandbox.account
        path = inside.path or volume.source.host_path.path or volume.host_path
        if not path or "\0" in path:
            raise HostError(f"the volume at '{volume.container_path}' needs a host_path or a source")
        if path.startswith("/") and not inside.path:
            self.has_host_paths = True
            with linux.rights_of(user):
                source = ["/", *file_names(os.path.realpath(path, strict=not self._is_docker))]
            with linux.opened(source, user=user, create=self._is_docker):  # Docker makes a missing directory.
                return source
        if inside.type == inside.PARENT:
            if self._container.parent is None:
                raise HostError(f"the volume at '{volume.container_path}' is in a PARENT sandbox, and there is none")
            sandbox = self._container.parent.sandbox
        names = file_names(path)
        for place, directory in sandbox.links.items():
            if names[: len(prefix := container_path_names(place))] == prefix:
                self.paths.append(MountPath([os.path.realpath(directory), *names[len(prefix) :]], None))
                break
        else:
            self.paths.append(MountPath([*sandbox.anchored_path, *names], sandbox.owner))
        return self.paths[-1].path
