"""What a `ContainerInfo` asks for. Each field is either honoured or refused by name."""

import base64
import json
from collections.abc import Iterator

from offerd.agent.host import HostError
from offerd.runtime.launch import docker_parameters
from offerd.runtime.network.options import networks_of
from offerd.runtime.provisioner.request import ANY_REGISTRY, Image
from offerd.wire.proto import mesos_pb2 as pb

Source = pb.Volume.Source
_SOURCES = (Source.HOST_PATH, Source.SANDBOX_PATH, Source.DOCKER_VOLUME, Source.SECRET)
_LOCAL_DRIVERS = ("", "local")


def image_of(container: pb.ContainerInfo) -> Image | None:
    if container.type == pb.ContainerInfo.DOCKER:
        docker = container.docker
        policy = [it.value for it in docker.parameters if it.key == "pull"][-1:]
        if policy not in ([], ["missing"], ["always"]):
            raise HostError("the parameter pull must be 'missing' or 'always'")
        return Image(docker.image, docker.force_pull_image or policy == ["always"], is_docker=True)
    if not container.mesos.HasField("image"):
        return None
    image = container.mesos.image
    config = image.docker.config.value.data.decode(errors="replace")
    if not config and image.docker.HasField("credential"):
        login = f"{image.docker.credential.principal}:{image.docker.credential.secret}"
        config = json.dumps({"auths": {ANY_REGISTRY: {"auth": base64.b64encode(login.encode()).decode()}}})
    return Image(image.docker.name, not image.cached, docker_config=config, pin=image.pin)


def check_supported(container: pb.ContainerInfo, *, has_terminal: bool) -> None:
    """Raises `HostError`."""
    refused = [*_unsupported_for_image(container), *_unsupported_volumes(container)]
    # Mesos gives a DOCKER container no terminal either.
    if container.HasField("tty_info") and not has_terminal and container.type != pb.ContainerInfo.DOCKER:
        refused.append("tty_info")
    if refused:
        raise HostError(f"offerd does not support {', '.join(f'container.{it}' for it in dict.fromkeys(refused))}")
    docker_parameters.read(container.docker)
    networks_of(container)


def _unsupported_for_image(container: pb.ContainerInfo) -> Iterator[str]:
    docker, image = container.docker, container.mesos.image
    if container.type == pb.ContainerInfo.DOCKER:
        if docker.volume_driver not in _LOCAL_DRIVERS:
            yield f"docker.volume_driver ({docker.volume_driver}; only local)"
        yield from (f"docker.parameters ({key})" for key in docker_parameters.unknown_keys(docker))
    elif container.HasField("docker"):
        yield "docker (with the type MESOS)"
    if container.mesos.HasField("image"):
        if container.type == pb.ContainerInfo.DOCKER:
            yield "mesos.image (with the type DOCKER)"
        if image.type != pb.Image.DOCKER:
            yield "mesos.image.appc"


def _unsupported_volumes(container: pb.ContainerInfo) -> Iterator[str]:
    for volume in container.volumes:
        named = volume.source.docker_volume
        if volume.HasField("image"):
            yield "volumes.image"
        if volume.HasField("source") and volume.source.type not in _SOURCES:
            yield f"volumes.source.{Source.Type.Name(volume.source.type).lower()}"
        if named.driver not in _LOCAL_DRIVERS:
            yield f"volumes.source.docker_volume.driver ({named.driver}; only local)"
        elif named.driver_options.parameter:
            yield "volumes.source.docker_volume.driver_options"
        if volume.source.host_path.mount_propagation.mode == pb.MountPropagation.BIDIRECTIONAL:
            yield "volumes.source.host_path.mount_propagation (BIDIRECTIONAL)"
