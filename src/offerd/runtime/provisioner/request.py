"""What the agent asks of the provisioner, as JSON in the launch's scratch directory.

An upgraded provisioner may be given a request of offerd 0.1.0, so fields keep their names, and new ones have defaults.
"""

from collections.abc import Sequence

from msgspec import Struct

from offerd.model.errors import OfferdError
from offerd.runtime.supervisor.protocol import AnchoredPath, Mount, User

# Names in the scratch directory.
REQUEST_FILE = "order.json"
IMAGE_LINK = "image"  # While this link exists, the image is not pruned.
UPPER_LAYER = "upper"
RUNC_STATE = "runc"

FETCH_FAILURE = "cannot fetch"  # The message of a failed fetch begins with this.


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


class RuncRequest(Struct):
    settings: ImageSettings
    image: Image
    shell: bool
    value: str
    arguments: list[str]
    names_user: bool  # The command sets a user, who then wins over the image's.
    defaults: dict[str, str]  # The image's variables win over these.
    environment: dict[str, str]  # These win over the image's.
    mounts: Sequence[Mount]
    rlimits: dict[str, tuple[int, int]]
    devices: list[str]
    hostname: str
    shm_megabytes: int
    labels: dict[str, str]
    cgroup: str
    join_files: list[str]  # The task's cgroups, which runc joins before it starts.
    oom_score: int = 0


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
