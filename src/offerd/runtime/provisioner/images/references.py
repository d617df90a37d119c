"""An image's name, and the registry or archive that it stands for."""

import re
from pathlib import Path
from typing import NamedTuple

from offerd.runtime.provisioner.request import Image, ProvisionError

DOCKER_HUB = "docker.io"
MAX_NAME_LENGTH = 512
_NAME = re.compile(
    r"(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)/)?"
    r"(?P<path>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_WITHOUT_TLS = r"(localhost|127\.\d+\.\d+\.\d+)(:\d+)?|.*:80"  # Loopback as with Docker, and port 80 as with Mesos.


class Reference(NamedTuple):
    host: str  # Empty for Docker Hub. That of --docker_registry may end in a path.
    path: str
    tag: str
    digest: str  # If there is one, it decides, and the tag only finds an archive.

    def __str__(self) -> str:
        return f"{self.repository}@{self.digest}" if self.digest else f"{self.repository}:{self.tag}"

    @property
    def repository(self) -> str:
        return f"{self.host}/{self.path}".lstrip("/")


class Origin(NamedTuple):
    """Where an image is pulled from."""

    name: Reference  # As the task gives it.
    remote: Reference
    archives: str = ""  # A directory that takes the place of a registry.
    is_http: bool = False

    @property
    def registry(self) -> str:
        return self.archives or self.remote.host.partition("/")[0] or DOCKER_HUB

    @property
    def needs_tls(self) -> bool:
        return not (self.is_http or re.fullmatch(_WITHOUT_TLS, self.registry))

    def archive(self) -> Path:
        name = self.name
        stems = [str(name), f"{name.path}:{name.tag}", *[name.path] * (name.tag == "latest")]
        candidates = [Path(self.archives, f"{stem}.tar") for stem in stems]
        if not (found := [path for path in candidates if path.is_file()]):
            raise ProvisionError(f"there is no {candidates[0]}")
        return found[0]


def parse_name(name: str) -> Reference:
    if len(name) > MAX_NAME_LENGTH or not (match := _NAME.fullmatch(name.strip())):
        raise ProvisionError(f"{name[:MAX_NAME_LENGTH]!r} is not the name of an image, such as HOST:PORT/PATH:TAG")
    return Reference(match["host"] or "", match["path"], match["tag"] or "latest", match["digest"] or "")


def origin_of(image: Image, default_registry: str) -> Origin:
    """As in Mesos, the default registry is only for images of the type MESOS."""
    name = remote = parse_name(image.name)
    default = "" if name.host or image.is_docker else default_registry
    if default.startswith("/"):
        return Origin(name, name, archives=default)
    if default:
        remote = name._replace(host=default.rpartition("://")[2].rstrip("/"))
    if DOCKER_HUB in remote.host and "/" not in remote.host + remote.path:
        remote = remote._replace(path=f"library/{remote.path}")  # Docker Hub keeps its official images there.
    return Origin(name, remote, is_http=default.startswith("http://"))
