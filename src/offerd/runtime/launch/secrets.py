"""Lists the secrets that a launch needs, for the provisioner to resolve."""

import contextlib
import os
import pwd
import stat
from pathlib import Path

import structlog

from offerd.agent.host import HostError, ProcessSpec, is_reference
from offerd.runtime.container import HostContainer
from offerd.runtime.filesystem.paths import host_errors
from offerd.runtime.provisioner.request import Secret, SecretFile, SecretRequest, SecretSettings
from offerd.runtime.sandboxes.directories import container_path_names
from offerd.wire.proto import mesos_pb2 as pb

log = structlog.get_logger()


def warn_if_open(settings: SecretSettings) -> None:
    with contextlib.suppress(OSError):
        if not settings.resolver and Path(settings.directory).stat().st_mode & stat.S_IXOTH:
            log.warning("any user can enter the directory of secrets; run chmod 700 on it", path=settings.directory)


def is_secret(volume: pb.Volume) -> bool:
    return volume.source.type == pb.Volume.Source.SECRET


def file_for(scratch: Path, index: int) -> str:
    """Where the provisioner writes the secret of the container's volume with that index."""
    return f"{scratch}/secret{index}"


def request_for(
    settings: SecretSettings, container: HostContainer, spec: ProcessSpec, launches: Path
) -> SecretRequest | None:
    """Returns None if there is nothing to resolve. Raises `HostError`."""
    variables = {it.name: _secret(it.secret) for it in spec.info.environment.variables[:] if is_reference(it)}
    files, login = [], None
    if options := spec.container:
        scratch, config = launches / container.run.container_id, options.mesos.image.docker.config
        files = [_file(it, file_for(scratch, index)) for index, it in enumerate(options.volumes) if is_secret(it)]
        login = _secret(config) if config.HasField("reference") else None
    if not (variables or files or login):
        return None
    return SecretRequest(settings, _owners(container, spec), variables, files, login)


def _owners(container: HostContainer, spec: ProcessSpec) -> dict[str, str]:
    """Only the master vouches for a role, so one in the resources of a call to the agent's API does not count."""
    role = (container.parent or container).allotment.role if container.run.framework_id else ""
    try:
        user = pwd.getpwuid(container.sandbox.owner[0]).pw_name
    except KeyError:
        user = ""
    return {"principal": spec.principal, "user": user, "role": role}


def _file(volume: pb.Volume, path: str) -> SecretFile:
    link, target = None, volume.container_path
    if os.geteuid():
        if target.startswith("/"):
            raise HostError(f"a secret at '{target}' needs an agent that runs as root; give it a relative path")
        with host_errors(f"put a secret at '{target}'"):
            link = container_path_names(target)
    return SecretFile(_secret(volume.source.secret), path, volume.mode == pb.Volume.RW, link)


def _secret(secret: pb.Secret) -> Secret:
    return Secret(secret.reference.name, secret.reference.key, secret.value.data if secret.HasField("value") else None)
