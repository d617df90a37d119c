"""What the agent asks of the provisioner, as JSON in the launch's scratch directory.

An upgraded provisioner may be given a request of offerd 0.1.0, so fields keep their names, and new ones have defaults.
"""

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct, field

from offerd.model.errors import OfferdError
from offerd.model.uploads import FOLDER
from offerd.runtime.network.etc_files import NetworkView
from offerd.runtime.supervisor.protocol import AnchoredPath, Mount, User

# Names in the scratch directory.
REQUEST_FILE = "order.json"
IMAGE_LINK = "image"  # While this link exists, the image is not pruned.
UPPER_LAYER = "upper"
RUNC_STATE = "runc"

FETCH_FAILURE = "cannot fetch"  # The message of a failed fetch begins with this.
BUILD_FAILURE = "cannot build the environment of its requirements"  # The same, for a Python environment.
ANY_REGISTRY = "*"  # In place of a registry's name, in an image's `docker_config`.
# What Docker leaves to root in a container, but for raw sockets and `mknod`.
DEFAULT_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE", "SETFCAP", "SETGID"),
    *("SETPCAP", "SETUID", "SYS_CHROOT"),
)


class ProvisionError(OfferdError):
    """The text is fit for a status update."""


class FetchSettings(Struct, frozen=True):
    cache_dir: str
    cache_bytes: int
    stall_timeout: float
    frameworks_home: str
    timeout: float = 3600


class ImageSettings(Struct, frozen=True):
    store: str
    registry: str  # The default registry: a URL, a directory of archives, or empty for skopeo's own.
    docker_config: str
    pull_timeout: float
    sandbox_directory: str


class Uri(Struct):
    value: str
    executable: bool
    extract: bool
    cache: bool
    output_file: str


class Image(Struct):
    name: str
    always_pull: bool
    is_docker: bool = False  # Docker's rules for the command apply, and not those of the Mesos containerizer.
    docker_config: str = ""
    pin: str = ""  # The tasks that have the same pin get the same image for this name.


class SecretSettings(Struct, frozen=True):
    directory: str
    resolver: str  # A program that takes the directory's place, or empty.


class Secret(Struct):
    name: str
    key: str
    value: bytes | None  # Set if the framework has sent the secret itself.


class SecretFile(Struct):
    secret: Secret
    path: str  # Where it is written, in the scratch directory.
    is_writable: bool
    link: list[str] | None  # Where in the sandbox to link to it, on an agent that cannot mount.


class SecretRequest(Struct):
    settings: SecretSettings
    owners: dict[str, str]  # The task's "principal", "user" and "role". Each is empty if it has none.
    variables: dict[str, Secret]
    files: list[SecretFile]
    login: Secret | None  # For the image's registry.


class MountPath(Struct):
    """A volume's source or mount point, which is made if it is missing."""

    path: AnchoredPath
    owner: tuple[int, int] | None  # Without one, the path is made with the rights of the task's user.
    source: AnchoredPath = ()  # For a mount point, which is a file if this is one.


class Device(Struct):
    source: str
    target: str
    access: str  # Some of "rwm".


class Confinement(Struct):
    """What a container may do. Capabilities are named without `CAP_`."""

    user: str | None = None  # USER[:GROUP] in the image, empty for the image's own, or None for the task's user.
    groups: list[str] = []
    is_privileged: bool = False
    no_new_privileges: bool = True
    bounding: Sequence[str] = DEFAULT_CAPABILITIES
    effective: Sequence[str] | None = None  # By default root has the bounding set, and other users have none.
    seccomp: str = ""  # The path of a profile.
    limits_devices: bool = True
    devices: list[Device] = []
    sysctls: dict[str, str] = {}


class Parent(Struct):
    """The container whose namespaces a nested one shares."""

    kinds: list[str]  # As named in /proc/PID/ns.
    pid: int  # 0 for a default executor, which has no process.
    keeper_join_files: list[str]  # The cgroups for a process that keeps the namespaces of a default executor.


class RuncRequest(Struct):
    settings: ImageSettings
    image: Image | None  # Without one, the container has the host's files.
    shell: bool
    value: str
    arguments: list[str]  # Without an image, the whole command.
    defaults: dict[str, str]  # The image's variables win over these.
    environment: dict[str, str]  # These win over the image's.
    mounts: Sequence[Mount]
    rlimits: dict[str, tuple[int, int]]
    devices: list[str]  # Those of the container's GPUs.
    hostname: str
    shm_megabytes: int
    labels: dict[str, str]
    cgroup: str
    join_files: list[str]  # The cgroups that runc joins before it starts.
    oom_score: int = 0
    confinement: Confinement = field(default_factory=Confinement)
    # By the OCI's name for each kind that is not the host's: the path of the namespace, or empty for a new one.
    namespaces: dict[str, str] = field(default_factory=lambda: dict.fromkeys(("pid", "ipc", "uts"), ""))
    network: NetworkView = field(default_factory=NetworkView)
    parent: Parent | None = None
    entry_point: str | None = None
    working_directory: str = ""
    init: str = ""  # The path of a program that is to be process 1, and to start the command.
    stop_signal: int = 0
    is_read_only: bool = False
    tmpfs: dict[str, str] = {}  # The options of each, by its path.
    named_volumes: list[str] = []  # Their targets. One that is empty is filled from the image.
    gpus: list[list[str]] = []  # For each GPU, the names that it may have in the Container Device Interface.
    cdi_dirs: Sequence[str] = ()
    sets_user_name: bool = False  # `USER` and `LOGNAME` are taken from the image's /etc/passwd.
    prefixes: dict[str, str] = {}  # See `with_prefixes`.
    notice: str = ""  # For the task's stderr, if the image's user is not the one that the container runs as.


class Venv(Struct, frozen=True):
    """A Python environment. Its `home` is its user's, so its `marker` lies beside that."""

    directory: str
    variant: str  # `HOST_VARIANT`, or the name of an image in the store.

    @property
    def home(self) -> str:
        return f"{self.directory}/{self.variant}"

    @property
    def path(self) -> str:
        return f"{self.home}/venv"

    @property
    def marker(self) -> Path:
        return Path(f"{self.home}.built")

    def is_built(self) -> bool:
        """An upgrade of the machine may remove the Python that an environment links to."""
        return os.access(self.marker, os.F_OK) and (
            self.variant != HOST_VARIANT or os.access(f"{self.path}/bin/python", os.F_OK)
        )


HOST_VARIANT = "host"
VENV_IN_IMAGE = Venv("/.offerd", "environment")


class EnvironmentRequest(Struct):
    archive: str  # The requirements file, and the files that it names.
    directory: str  # Has a `Venv` for the host, or one for each image.
    cache: str  # uv's, for this user.
    python: str
    is_for_images: bool
    variables: dict[str, str] = {}  # The task's, if it has no image.

    def is_built_on_host(self) -> bool:
        return not self.is_for_images and Venv(self.directory, HOST_VARIANT).is_built()

    def is_built_for_an_image(self) -> bool:
        """Only a provisioner learns which image a name stands for."""
        return self.is_for_images and any(Path(self.directory).glob(Venv(self.directory, "*").marker.name))


class ProvisionRequest(Struct):
    key: str
    sandbox: AnchoredPath
    volumes: list[str]  # The volumes that the task may write to.
    user: User | None
    fetch: FetchSettings
    uris: list[Uri]
    engine: RuncRequest | None
    join_files: list[str] = []  # The cgroups of provisioners.
    mem: int = 0  # The task's memory, in bytes.
    disk: int = 0  # The bytes that the task may have in its sandbox and its volumes, or 0 for no limit.
    mount_paths: list[MountPath] = []
    secrets: SecretRequest | None = None
    has_upload: bool = False  # Then that is the task's working directory, and its URIs go there.
    environment: EnvironmentRequest | None = None

    @property
    def working_directory(self) -> AnchoredPath:
        return [*self.sandbox, FOLDER] if self.has_upload else self.sandbox


def with_prefixes(variables: Mapping[str, str], prefixes: Mapping[str, str]) -> dict[str, str]:
    """A variable that is a list of paths keeps its value after the prefix, and any other is replaced."""
    kept = {name: variables.get(name) if name.endswith("PATH") else None for name in prefixes}
    return {**variables, **{name: f"{it}:{kept[name]}" if kept[name] else it for name, it in prefixes.items()}}


def signal_number(name: str) -> int:
    """Read a signal as Docker does: `SIGQUIT`, `quit`, `3` or `RTMIN+3`. Raises `ProvisionError`."""
    base, _, offset = name.upper().removeprefix("SIG").partition("+")
    try:
        number = int(base if base.isdigit() else signal.Signals[f"SIG{base}"]) + int(offset or 0)
    except (KeyError, ValueError):
        number = 0
    if not 0 < number < signal.NSIG:
        raise ProvisionError(f"{name[:20]!r} is not a signal")
    return number
