"""What the agent writes for a prelude, in the scratch directory of the launch."""

from collections.abc import Sequence

from msgspec import Struct

from offerd.model.errors import OfferdError
from offerd.runtime.supervisor.protocol import Mount, User, Way

# Names in the scratch directory.
ORDER_FILE = "order.json"
IMAGE_LINK = "image"  # While it exists, the image is not pruned.
WRITTEN_LAYER = "upper"
ENGINE_STATE = "runc"

FETCH_FAILURE = "cannot fetch"  # How the cause of one begins.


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
    registry: str  # For names without one: a URL, a directory of archives, or empty for skopeo's default.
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


class Engine(Struct):
    settings: ImageSettings
    image: Image
    shell: bool
    value: str
    arguments: list[str]
    names_user: bool
    defaults: dict[str, str]  # The image's variables win over these.
    environment: dict[str, str]  # These win over the image's.
    mounts: Sequence[Mount]
    rlimits: dict[str, tuple[int, int]]
    devices: list[str]
    hostname: str
    shm_megabytes: int
    labels: dict[str, str]
    cgroup: str
    join_files: list[str]
    oom_score: int = 0


class Order(Struct):
    key: str
    sandbox: Way
    volumes: list[str]  # Those that the task may write.
    user: User | None
    fetch: FetchSettings
    uris: list[Uri]
    engine: Engine | None
    # An order may be one of release 0.1.0, which lacks the rest.
    join_files: list[str] = []  # Of the cgroup of preludes.
    mem: int = 0  # The task's, in bytes.
    disk: int = 0  # What it may have in its sandbox and its volumes, if that is limited.
