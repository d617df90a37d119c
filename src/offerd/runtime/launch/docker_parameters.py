"""`docker.parameters`: the options of `docker run`, by their long names. `_READERS` has each one that is honoured."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from offerd.agent.host import HostError
from offerd.runtime.launch.rlimits import RLIMITS
from offerd.runtime.network.options import NETWORK_PARAMETERS
from offerd.runtime.provisioner.request import Device, ProvisionError, signal_number
from offerd.runtime.supervisor.protocol import UNLIMITED
from offerd.wire.proto import mesos_pb2 as pb

_ALIASES = {"e": "env", "u": "user", "w": "workdir", "l": "label", "v": "volume", "i": "interactive", "t": "tty"}
# As under Mesos, output goes to the sandbox, and the framework checks and restarts its tasks.
_WITHOUT_EFFECT = {"log-driver", "log-opt", "expose", "interactive", "restart", "rm", "stop-timeout", "no-healthcheck"}
_WITHOUT_EFFECT |= {f"health-{it}" for it in ("cmd", "interval", "retries", "start-period", "timeout")}
_READ_ELSEWHERE = {"pull"}
_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")
_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?) ?([kmgtp]?)i?b?", re.IGNORECASE | re.ASCII)
_WORD = re.compile(r"[\w.:-]+", re.ASCII)


@dataclass(slots=True)
class DockerParameters:
    variables: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    user: str = ""
    groups: list[str] = field(default_factory=list)
    working_directory: str = ""
    entry_point: str | None = None
    has_init: bool = False
    stop_signal: int = 0
    rlimits: list[tuple[int, int, int]] = field(default_factory=list)
    added_capabilities: list[str] = field(default_factory=list)
    dropped_capabilities: list[str] = field(default_factory=list)
    is_privileged: bool = False
    security_options: list[str] = field(default_factory=list)
    devices: list[Device] = field(default_factory=list)
    sysctls: dict[str, str] = field(default_factory=dict)
    pid_namespace: str = ""
    ipc_namespace: str = ""
    volumes: list[pb.Volume] = field(default_factory=list)
    has_volume_driver: bool = False
    tmpfs: dict[str, str] = field(default_factory=dict)  # The mount's options, by its path.
    is_read_only: bool = False
    shm_bytes: int = 0
    memory_and_swap: int = 0
    max_pids: int = 0


def unknown_keys(docker: pb.ContainerInfo.DockerInfo) -> Iterator[str]:
    known = (_READERS, _ALIASES, _WITHOUT_EFFECT, _READ_ELSEWHERE, NETWORK_PARAMETERS)
    return (it.key for it in docker.parameters if not any(it.key in keys for keys in known))


def read(docker: pb.ContainerInfo.DockerInfo) -> DockerParameters:
    """As in Docker, the last of a repeated option wins unless it takes a list. Raises `HostError`."""
    found = DockerParameters(is_privileged=docker.privileged, has_volume_driver=bool(docker.volume_driver))
    for parameter in docker.parameters:
        if not (reader := _READERS.get(_ALIASES.get(parameter.key, parameter.key))):
            continue
        name, parse = reader
        try:
            value = parse(parameter.value)
        except (ValueError, ProvisionError) as error:  # The value is left out, since it may be a secret.
            raise HostError(f"bad value in container.docker.parameters ({parameter.key}): {error}") from None
        present = getattr(found, name, None)
        if isinstance(present, list):
            present.append(value)
        elif isinstance(present, dict):
            present.update(value)
        elif name:
            setattr(found, name, value)
    return found


def _boolean(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE, ""):
        raise ValueError("expected true or false")
    return text.lower() not in _FALSE


def _only_false(text: str) -> None:
    if _boolean(text):
        raise ValueError("offerd supports only false")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"offerd supports only {', '.join(filter(None, choices))}")
        return text

    return parse


def _size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text)):
        raise ValueError("expected a size, such as 512m")
    return min(int(float(match[1]) * 1024 ** " kmgtp".index(match[2].lower() or " ")), UNLIMITED)


def _count(text: str) -> int:
    if not re.fullmatch(r"-1|[0-9]{1,20}", text):
        raise ValueError("expected a whole number, or -1 for no limit")
    return int(text) if int(text) < 1 << 63 else -1


def _word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise ValueError("expected one word")
    return text


def _absolute(text: str) -> str:
    if not text.startswith("/") or "\0" in text:
        raise ValueError("expected an absolute path")
    return text


def _pair(text: str) -> dict[str, str]:
    name, _, value = text.partition("=")
    if not name or "\0" in text:
        raise ValueError("expected NAME=VALUE")
    return {name: value}


def _variable(text: str) -> dict[str, str]:
    """For a bare name, Docker takes the value from its client's environment, which has none under Mesos."""
    return _pair(text) if "=" in text else {}


def _ulimit(text: str) -> tuple[int, int, int]:
    name, _, values = text.partition("=")
    if name.upper() not in RLIMITS:
        raise ValueError("expected NAME=SOFT[:HARD], with a name such as nofile or memlock")
    soft, _, hard = values.partition(":")
    limits = _count(soft), _count(hard or soft)
    if limits[0] % 2**64 > limits[1] % 2**64:
        raise ValueError("the soft limit is above the hard one")
    return RLIMITS[name.upper()], *limits


def _capability(text: str) -> str:
    return text.upper().removeprefix("CAP_")


def _security_option(text: str) -> str:
    """offerd sets no AppArmor profile and no SELinux label, so a container is always as those two options ask."""
    option = text.replace(":", "=", 1).removesuffix("=true")
    choices = "no-new-privileges", "no-new-privileges=false", "seccomp=unconfined", "apparmor=unconfined"
    return _one_of(*choices, "label=disable")(option)


def _device(text: str) -> Device:
    host, *rest = text.split(":")
    access = rest.pop() if rest and re.fullmatch("[rwm]{1,3}", rest[-1]) else "rwm"
    if len(rest) > 1:
        raise ValueError("expected PATH[:PATH][:rwm]")
    return Device(_absolute(host), _absolute(rest[0] if rest else host), access)


def _tmpfs(text: str) -> dict[str, str]:
    path, _, options = text.partition(":")
    known = r"r[ow]|(no)?(exec|suid|atime)|nodev|(size|mode|uid|gid|nr_inodes|nr_blocks)=\w+%?"
    if not all(re.fullmatch(known, option) for option in options.split(",") if options):
        raise ValueError("expected PATH[:OPTIONS], with options such as size=64m,mode=1777,exec")
    return {_absolute(path): options}


def _volume(text: str) -> pb.Volume:
    """A path alone makes a volume that ends with the container, which here is a directory of the sandbox."""
    if ":" not in text:
        return pb.Volume(container_path=_absolute(text), host_path=f"volumes{text}", mode=pb.Volume.RW)
    source, target, *rest = text.split(":")
    options = set(",".join(rest).split(",")) if rest else set()
    if not options <= {"ro", "rw", "z", "Z", "nocopy", "rslave", "slave", "rprivate", "private"}:
        raise ValueError("expected SOURCE:PATH[:ro]; a mount cannot be shared with the host")
    volume = pb.Volume(container_path=_absolute(target), mode=pb.Volume.RO if "ro" in options else pb.Volume.RW)
    if source.startswith("/"):
        volume.host_path = source
    else:
        volume.source.type, volume.source.docker_volume.name = pb.Volume.Source.DOCKER_VOLUME, source
    return volume


_Reader: TypeAlias = tuple[str, Callable[[str], Any]]  # The attribute that is set, if any, and the value's parser.
_READERS: dict[str, _Reader] = {
    "cap-add": ("added_capabilities", _capability),
    "cap-drop": ("dropped_capabilities", _capability),
    "device": ("devices", _device),
    "entrypoint": ("entry_point", str),
    "env": ("variables", _variable),
    "group-add": ("groups", _word),
    "init": ("has_init", _boolean),
    "ipc": ("ipc_namespace", _one_of("", "host", "private", "shareable")),
    "label": ("labels", _pair),
    "memory-swap": ("memory_and_swap", lambda text: UNLIMITED if text == "-1" else _size(text)),
    "oom-kill-disable": ("", _only_false),
    "pid": ("pid_namespace", _one_of("", "host")),
    "pids-limit": ("max_pids", lambda text: max(_count(text), 0)),
    "privileged": ("is_privileged", _boolean),
    "read-only": ("is_read_only", _boolean),
    "security-opt": ("security_options", _security_option),
    "shm-size": ("shm_bytes", _size),
    "stop-signal": ("stop_signal", signal_number),
    "sysctl": ("sysctls", _pair),
    "tmpfs": ("tmpfs", _tmpfs),
    "tty": ("", _only_false),
    "ulimit": ("rlimits", _ulimit),
    "user": ("user", str),
    "volume": ("volumes", _volume),
    "volume-driver": ("has_volume_driver", lambda text: bool(_one_of("local")(text))),
    "workdir": ("working_directory", _absolute),
}
