"""The flags of `offerd agent`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from offerd.daemons.agent.runtime_flags import RuntimeFlags, parse_message
from offerd.daemons.flags.common import JsonFlag, Package, flag, optional, required
from offerd.daemons.flags.unsupported import OF_AGENT
from offerd.model.parsers import boolean, choice, duration, integer, port_number, positive_duration, with_megabytes
from offerd.model.roles import validate_role
from offerd.store.flag_files import path
from offerd.store.zookeeper.address import ZkAddress, is_zk, parse_zk

if TYPE_CHECKING:
    from offerd.wire.proto.mesos_pb2 import ContainerInfo


def _master_address(text: str) -> tuple[str, int] | ZkAddress:
    if is_zk(text):
        return parse_zk(text)
    address = text.removeprefix("http://").removeprefix("https://").removeprefix("master@").rstrip("/")
    host, _, port = address.partition(":")
    if not host:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:5050")
    return host, integer(1, 65535)(port or "5050")


@JsonFlag
def _variables(text: str) -> Mapping[str, str]:
    variables = json.loads(text)
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise ValueError('expected a JSON object of strings, such as {"PATH": "/bin:/usr/bin"}')
    return variables


def _resources(text: str) -> str:
    from offerd.model.resources.text_forms import parse_resources  # Imported late, so that `--help` is quick.

    parse_resources(text := with_megabytes(text))
    return text


def _attributes(text: str) -> str:
    from offerd.model.resources.text_forms import parse_attributes

    parse_attributes(text)
    return text


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AgentFlags(RuntimeFlags):
    UNSUPPORTED: ClassVar = OF_AGENT
    PACKAGE: ClassVar = Package(
        ("mesos-slave", "mesos-agent"),
        "master",
        {"MASTER": "master", "IP": "ip", "LOGS": "log_dir", "ISOLATION": "isolation"},
    )

    port: int = flag(port_number, "5051", "The port to listen on; 0 takes a free one.")
    master: tuple[str, int] | ZkAddress = required(_master_address, "The master's HOST:PORT, or the masters' --zk.")
    zk_session_timeout: float = flag(positive_duration, "10secs", "How long ZooKeeper may be silent.")
    resources: str | None = optional(
        _resources,
        "What to offer, as cpus:4;mem(web):2G;ports:[31000-32000] or JSON. The rest is detected.",
    )
    attributes: str | None = optional(_attributes, "Facts about this machine for frameworks, as rack:r1;level:3.")
    credential: Path | None = optional(path, "A file with the principal and secret that the master wants of agents.")
    http_credentials: Path | None = optional(path, "A file of principals and secrets. Callers must then prove one.")
    jwt_secret_key: Path | None = optional(path, "A file with the key that signs a token for each executor.")
    authenticate_http_executors: bool | None = optional(
        boolean, "Ask all v1 executors for their tokens, or none. Unset, a task's own user needs none."
    )
    default_container_info: "ContainerInfo | None" = optional(
        JsonFlag(partial(parse_message, "ContainerInfo")),
        "For tasks and executors that have no container of their own, as the JSON of a ContainerInfo.",
        is_secret=True,
    )
    http_heartbeat_interval: float = flag(positive_duration, "30secs", "How often an executor is sent a heartbeat.")
    default_role: str = flag(
        validate_role, "*", "The role for which detected resources, and those without one, are reserved."
    )
    switch_user: bool = flag(boolean, "true", "Run each task as its user, and not as the agent's.")
    registration_backoff_factor: float = flag(duration, "1secs", "Scales the random waits between registrations.")
    executor_environment_variables: Mapping[str, str] | None = optional(
        _variables, "Variables for every task and executor, as a JSON object.", is_secret=True
    )
    executor_registration_timeout: float = flag(duration, "1mins", "How long a new executor has to subscribe.")
    executor_reregistration_timeout: float = flag(
        duration, "2secs", "How long an executor has to subscribe again after the agent restarts."
    )
    executor_shutdown_grace_period: float = flag(duration, "5secs", "How long an executor has to shut down.")
    docker_stop_timeout: float = flag(duration, "0secs", "The grace period of a DOCKER task that sets none.")
    recover: str = flag(choice("reconnect", "cleanup"), "reconnect", "With cleanup, end what still runs and exit.")
    recovery_timeout: float = flag(duration, "15mins", "How long checkpointed tasks run on without an agent.")
    reconfiguration_policy: str = flag(
        choice("additive", "equal"), "additive", "Whether a restart may add resources, attributes and a domain."
    )
    max_completed_executors_per_framework: int = flag(integer(), "150", "How many finished executors /state lists.")
