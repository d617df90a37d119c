"""A task's volumes, published ports and secrets, from the forms of text that Docker's users know."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from offerd.model.errors import InvalidError
from offerd.wire.proto import mesos_pb2 as pb

HOST_NETWORK, BRIDGE_NETWORK, NO_NETWORK = "host", "bridge", "none"
MAX_PORT = 65535

_VOLUME = re.compile(
    r"(?:(?P<path>/[^:\0]*|\./[^:\0/][^:\0]*)|(?P<name>\w[\w.-]*)):(?P<target>[^:\0]+)(?::(?P<mode>ro|rw))?", re.ASCII
)
_PUBLISHED = re.compile(r"(?:(\d{1,5}):)?(\d{1,5})(?:/(tcp|udp))?", re.ASCII)


class PublishedPort(NamedTuple):
    on_host: int | None  # None stands for whichever port the task is given.
    in_task: int
    protocol: str

    @classmethod
    def parse(cls, text: str | int) -> "PublishedPort":
        match = _PUBLISHED.fullmatch(str(text))
        if not match or not all(0 < int(port) <= MAX_PORT for port in match.group(1, 2) if port):
            raise InvalidError(
                f"{text!r} is not a port to publish. Write the task's port, as in 80 or 53/udp, "
                "or the agent's port before it, as in 31080:80."
            )
        return cls(int(match[1]) if match[1] else None, int(match[2]), match[3] or "tcp")


def parse_volume(text: str) -> pb.Volume:
    if not (isinstance(text, str) and (match := _VOLUME.fullmatch(text))):
        raise InvalidError(
            f"{text!r} is not a volume. Write /ON/THE/AGENT:/IN/THE/TASK with an absolute path, NAME:/IN/THE/TASK "
            "for a named volume or ./IN/THE/SANDBOX:/IN/THE/TASK, and add :ro to make it read-only."
        )
    volume = pb.Volume(container_path=match["target"], mode=pb.Volume.RO if match["mode"] == "ro" else pb.Volume.RW)
    if match["path"]:
        volume.host_path = match["path"].removeprefix("./")
    else:
        volume.source.type = pb.Volume.Source.DOCKER_VOLUME
        volume.source.docker_volume.driver, volume.source.docker_volume.name = "local", match["name"]
    return volume


def as_docker(container: pb.ContainerInfo, options: Sequence[str]) -> pb.ContainerInfo:
    """The same container with the type `DOCKER`, and with options of `docker run` such as `user=1000`."""
    image, docker = container.mesos.image, container.docker
    docker.image, docker.force_pull_image = image.docker.name, not image.cached
    docker.network = docker.USER if container.network_infos else docker.HOST
    if container.network_infos and (name := container.network_infos[0].name) in (BRIDGE_NETWORK, NO_NETWORK):
        docker.network = docker.BRIDGE if name == BRIDGE_NETWORK else docker.NONE
        container.ClearField("network_infos")
    for option in options:
        key, has_value, value = option.removeprefix("--").partition("=")
        if not re.fullmatch(r"[a-z][a-z-]*", key):
            raise InvalidError(f"{option!r} is not an option of `docker`. Write NAME=VALUE, as in 'user=1000'.")
        docker.parameters.add(key=key, value=value if has_value else "true")
    container.ClearField("mesos")
    container.type = container.DOCKER
    return container


def parse_secret(text: str) -> pb.Secret:
    name, has_key, key = text.partition("#")
    if not name or (has_key and not key):
        raise InvalidError(f"{text!r} does not name a secret. Write NAME, or NAME#KEY for one of its keys.")
    return pb.Secret(type=pb.Secret.REFERENCE, reference=pb.Secret.Reference(name=name, key=key or None))


def secret_volume(path: str, secret: str) -> pb.Volume:
    source = pb.Volume.Source(type=pb.Volume.Source.SECRET, secret=parse_secret(secret))
    return pb.Volume(container_path=path, mode=pb.Volume.RO, source=source)
