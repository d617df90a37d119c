"""What a task runs, and the checks that its agent makes of it."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import chain
from math import ceil
from pathlib import PurePosixPath

from msgspec import Struct

from offerd.client.jobs.container import (
    BRIDGE_NETWORK,
    HOST_NETWORK,
    MAX_PORT,
    NO_NETWORK,
    PublishedPort,
    as_docker,
    parse_secret,
    parse_volume,
    secret_volume,
)
from offerd.client.jobs.request import Request, Time, megabytes_of, seconds_of
from offerd.client.uploads.upload import Upload
from offerd.model import uploads
from offerd.model.errors import InvalidError
from offerd.model.parsers import NANOSECONDS
from offerd.model.tasks import WORKDIR_VARIABLE
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.sizes import MAX_TASK_CALL_BYTES

MAX_SHM_MEGABYTES = 2**32 - 1

_FACT = re.compile(r"host|index|task_id|ports|port[0-9]{1,5}")  # What `env_from` can name.


class _Probe(Struct, frozen=True, kw_only=True):
    http: str | None = None  # A path to GET.
    tcp: bool = False
    command: Sequence[str] = ()
    port: int | None = None  # By default one of the task's own ports,
    port_index: int = 0  # which is this one.
    delay: Time = 0  # Before the first probe.
    interval: Time = 10
    timeout: Time = 20

    def __post_init__(self) -> None:
        is_list = isinstance(self.command, Sequence) and not isinstance(self.command, str)
        if (self.http is not None) + bool(self.tcp) + bool(self.command) != 1 or not is_list:
            raise InvalidError("A check has one of http='/path', tcp=True and command=['program', 'argument'].")
        if not all(isinstance(it, str) for it in self.command):
            raise InvalidError(f"A check's `command` is a list of text, so it cannot be {self.command!r}.")
        if self.port is not None and not (type(self.port) is int and 0 <= self.port <= MAX_PORT):
            raise InvalidError(f"A check's `port` is a number up to {MAX_PORT}, so it cannot be {self.port!r}.")
        if self.tcp not in (True, False, None):
            raise InvalidError(
                f"A check's `tcp` is true or false, so it cannot be {self.tcp!r}. Name a port with `port`."
            )
        if type(self.port_index) is not int or self.port_index < 0:
            raise InvalidError(f"A check's `port_index` counts from 0, so it cannot be {self.port_index!r}.")
        if self.http is not None and not (isinstance(self.http, str) and self.http.startswith("/")):
            raise InvalidError(f"A check's `http` is a path such as '/health', not {self.http!r}.")
        self._times()

    def _times(self) -> list[float]:
        return [seconds_of(name, getattr(self, name)) for name in ("delay", "interval", "timeout")]

    def fill(self, info: pb.HealthCheck | pb.CheckInfo, ports: Sequence[int]) -> None:
        info.delay_seconds, info.interval_seconds, info.timeout_seconds = self._times()
        if self.command:
            command = info.command if isinstance(info, pb.HealthCheck) else info.command.command
            command.MergeFrom(pb.CommandInfo(shell=False, value=self.command[0], arguments=self.command))
            info.type = info.COMMAND
        elif not (port := self.port or next(iter(ports[self.port_index :]), None)):
            needed = self.port_index + 1
            raise InvalidError(f"A check by HTTP or TCP needs a port. Give the task ports={needed}, or name one.")
        elif self.http is not None:
            info.type, info.http.port, info.http.path = info.HTTP, port, self.http
        else:
            info.type, info.tcp.port = info.TCP, port


class HealthCheck(_Probe, frozen=True, kw_only=True):
    """A probe that sets `Task.healthy`. The task is killed after `failures` failures in a row."""

    failures: int = 3
    start_period: Time = 10  # For so long failures are ignored, until the first success.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (type(self.failures) is int and 0 <= self.failures < 2**32):
            raise InvalidError(f"A health check's `failures` is a count, so it cannot be {self.failures!r}.")
        seconds_of("start_period", self.start_period)


class Check(_Probe, frozen=True, kw_only=True):
    """A probe that sets `Task.check`, and never kills the task."""


@dataclass(frozen=True)
class Command:
    """A program and its arguments, run with no shell in the task's sandbox.

    With `executor`, the program is a custom executor, and the task is handed to it. `True` gives the task an executor
    of its own. Tasks on one agent that give the same ID share one, and must agree on its program and environment.
    """

    argv: Sequence[str | os.PathLike[str]]
    environment: Mapping[str, str] = field(default_factory=dict)
    _: KW_ONLY
    # For each variable, what it is set to at the launch: "host", "index", "task_id", "ports", "port0", "port1"...
    env_from: Mapping[str, str] = field(default_factory=dict)
    # A folder, of which each task gets a copy to work in. This and the next are packed at once, and become an `Upload`.
    upload: str | os.PathLike[str] | Upload | None = None
    requirements: str | os.PathLike[str] | Upload | None = None  # A file, from which uv builds the task's Python.
    python: str = ""  # For `requirements`: a version such as "3.12", or a path. By default the task's `python3`.
    image: str = ""  # A Docker or OCI image to run in. With an empty `argv`, its own command runs.
    pull: bool = False  # Ask the registry for the image even if the agent has one of that name.
    # Run the image as Docker does, with these options, such as "user=1000": `argv` then goes to its ENTRYPOINT.
    docker: Sequence[str] | None = None
    workdir: str = ""  # By default the upload, or the sandbox, or the image's own.
    volumes: Sequence[str] = ()  # Such as "/srv/data:/data:ro", or "cache:/cache" for a named volume.
    network: str = ""  # "host", "bridge", "none" or a CNI network. By default "host", or with `publish` "bridge".
    publish: Sequence[str | int] = ()  # Such as 80, "53/udp" or "31080:80". Each takes one of the task's ports.
    shm_size: float | str | None = None  # Of /dev/shm: megabytes, or text such as "1G".
    secrets: Mapping[str, str] = field(default_factory=dict)  # For each variable, the name of the agent's secret.
    secret_files: Mapping[str, str] = field(default_factory=dict)  # The same, for each file.
    # Fetched into the sandbox first. The program, if it is `./NAME`, is made executable.
    uris: Sequence[str | os.PathLike[str]] = ()
    name: str = ""  # The task's name. By default its job's, or else its framework's.
    labels: Mapping[str, str] = field(default_factory=dict)
    health_check: HealthCheck | None = None
    check: Check | None = None
    grace_period: Time | None = None  # Between SIGTERM and SIGKILL.
    time_limit: Time | None = None  # The task fails after so long.
    executor: str | bool = False
    data: bytes = b""  # Passed to the executor with the task.
    extra: pb.TaskInfo | None = None  # Merged in last. If it has an `executor`, the command is dropped.

    def __post_init__(self) -> None:
        if isinstance(self.argv, str) or not (self.argv[0] if self.argv else self.image):
            raise InvalidError("A command is a list that starts with a program, such as ['echo', 'hello'].")
        for name in ("uris", "volumes", "publish", "docker"):
            if isinstance(value := getattr(self, name), str | int | os.PathLike):
                raise InvalidError(f"`{name}` is a list. Write [{value!r}].")
        for name in ("time_limit", "grace_period"):
            seconds_of(name, getattr(self, name) or 0)
        for word in self.argv:
            if not isinstance(word, str | os.PathLike):
                raise InvalidError(f"A command's arguments are text, and {word!r} is not. Pass it through str().")
        mappings = ("environment", "env_from", "labels", "secrets", "secret_files")
        for key, value in (item for name in mappings for item in getattr(self, name).items()):
            if not isinstance(value, str):
                raise InvalidError(f"The value of {key!r} must be text, not {value!r}. Pass it through str().")
        texts = chain(map(str, self.argv), self.environment.values(), self.labels.values())
        if (size := sum(map(len, texts)) + len(self.data)) > MAX_TASK_CALL_BYTES:
            raise InvalidError(
                f"The command has {size:,} bytes, over the limit of {MAX_TASK_CALL_BYTES:,}. "
                "Put large data in a file to fetch."
            )
        # Copy these, since the caller may change them before the task is launched.
        own = {
            "argv": list(self.argv),
            "extra": copy.deepcopy(self.extra),
            **{name: tuple(getattr(self, name)) for name in ("uris", "volumes", "publish")},
            **{name: dict(getattr(self, name)) for name in mappings},
        }
        for name, copied in own.items():
            object.__setattr__(self, name, copied)
        for secret in self.secrets.values():
            parse_secret(secret)
        if unknown := [it for it in self.env_from.values() if not _FACT.fullmatch(it)]:
            raise InvalidError(f"`env_from` takes host, index, task_id, ports, port0, port1..., not {unknown[0]!r}.")
        self._container  # noqa: B018  Making it checks the settings that go into it.
        object.__setattr__(self, "upload", Upload.of_folder(self.upload) if self.upload else None)
        if self.requirements:
            object.__setattr__(self, "requirements", Upload.of_requirements(self.requirements))

    @cached_property
    def uploads(self) -> dict[str, Upload]:
        """What the master must have for the task to start, by the variable that names it to the agent."""
        named = {uploads.UPLOAD_VARIABLE: self.upload, uploads.REQUIREMENTS_VARIABLE: self.requirements}
        return {name: it for name, it in named.items() if isinstance(it, Upload)}

    def _in_upload(self, path: str) -> str:
        """The agent takes a relative path as from the sandbox, and the user as from the task's working directory."""
        return str(PurePosixPath(uploads.FOLDER, path)) if self.upload else path

    @cached_property
    def published(self) -> list[PublishedPort]:
        published = [PublishedPort.parse(it) for it in self.publish]
        if len({it.on_host is None for it in published}) > 1:
            raise InvalidError("Give the agent's port for all the ports that are published, or for none.")
        if len({(it.on_host, it.protocol) for it in published if it.on_host}) < sum(
            bool(it.on_host) for it in published
        ):
            raise InvalidError("Two ports are published on the same port of the agent. Give each its own.")
        if published and self.network in (HOST_NETWORK, NO_NETWORK):
            raise InvalidError(f"No port can be published from the network {self.network!r}. Leave the network out.")
        return published

    @cached_property
    def _container(self) -> pb.ContainerInfo | None:
        """The task's container without its port mappings, or None if it needs no container."""
        container = pb.ContainerInfo(volumes=map(parse_volume, self.volumes))
        container.volumes.extend(secret_volume(*it) for it in self.secret_files.items())
        for volume in container.volumes:
            volume.container_path = self._in_upload(volume.container_path)
            if volume.host_path:
                volume.host_path = self._in_upload(volume.host_path)
        if self.image:
            container.mesos.image.type, container.mesos.image.docker.name = pb.Image.DOCKER, self.image
        if self.pull:
            if not self.image:
                raise InvalidError("There is no image to pull. Name one, or leave `pull` out.")
            container.mesos.image.cached = False
        if self.published or self.network not in ("", HOST_NETWORK):
            container.network_infos.add(name=self.network or BRIDGE_NETWORK)
        if self.shm_size is not None:
            if not (isinstance(size := megabytes_of(self.shm_size), int | float) and 0 < size <= MAX_SHM_MEGABYTES):
                raise InvalidError(f"`shm_size` is a size above zero, such as '1G', so it cannot be {self.shm_size!r}.")
            container.linux_info.ipc_mode, container.linux_info.shm_size = pb.LinuxInfo.PRIVATE, ceil(size)
        if self.docker is not None:
            if not self.image:
                raise InvalidError("`docker` says how to run an image. Name one, or leave `docker` out.")
            return as_docker(container, self.docker)
        if not container.ListFields():
            return None
        container.type = pb.ContainerInfo.MESOS
        return container

    def completed(self, request: Request) -> Request:
        """The request, with the ports that this command publishes, and with its time limit if that is shorter."""
        if request.torch and (self.published or self.network not in ("", HOST_NETWORK)):
            raise InvalidError("With `torch`, tasks meet on the agents' network. Leave out `network` and `publish`.")
        limit = seconds_of("time_limit", self.time_limit or 0)
        if limit >= 0.001 and not (request.nanoseconds and request.nanoseconds <= limit * NANOSECONDS):
            request = replace(request, time_limit=limit)
        if listed := [it.on_host for it in self.published if it.on_host]:
            if request.ports and not isinstance(request.ports, tuple):
                raise InvalidError("A task asks for some number of ports, or for ports by their numbers, but not both.")
            return replace(request, ports=sorted({*listed, *(request.ports or ())}))
        if self.published and isinstance(request.ports, int):
            return replace(request, ports=max(request.ports, len(self.published)))
        return request

    def port_mappings(self, ports: Sequence[int]) -> list[pb.NetworkInfo.PortMapping]:
        """Say which of the task's ports on the agent leads to each port that is published."""
        on_host = [it.on_host for it in self.published if it.on_host] or ports[: len(self.published)]
        if len(on_host) < len(self.published) or not set(ports).issuperset(on_host):
            raise InvalidError(f"The task publishes {self.publish}, and lacks the ports for that. Ask for them too.")
        return [
            pb.NetworkInfo.PortMapping(host_port=port, container_port=it.in_task, protocol=it.protocol)
            for it, port in zip(self.published, on_host, strict=True)
        ]

    def fill(self, task: pb.TaskInfo, ports: Sequence[int], variables: Mapping[str, str]) -> None:
        """Write the command into `task`, which must have its ID already."""
        if self.env_from:
            variables = {**variables, **self._facts(task.task_id.value, ports, variables)}
        if self.executor:
            task.executor.executor_id.value = task.task_id.value if self.executor is True else self.executor
            self._fill_program(task.executor, ports, variables if self.executor is True else {})
        else:
            self._fill_program(task, ports, variables)
        if self.name:
            task.name = self.name
        if self.data:
            task.data = self.data
        for key, value in self.labels.items():
            task.labels.labels.add(key=key, value=value)
        if self.publish:  # Checks run in the task's own network.
            ports = [it.in_task for it in self.published]
        if self.health_check:
            self.health_check.fill(task.health_check, ports)
            task.health_check.consecutive_failures = self.health_check.failures
            task.health_check.grace_period_seconds = seconds_of("start_period", self.health_check.start_period)
        if self.check:
            self.check.fill(task.check, ports)
        if self.grace_period is not None:
            task.kill_policy.grace_period.nanoseconds = round(
                seconds_of("grace_period", self.grace_period) * NANOSECONDS
            )
        if self.time_limit is not None:
            task.max_completion_time.nanoseconds = round(seconds_of("time_limit", self.time_limit) * NANOSECONDS)
        if self.extra is not None:
            task.MergeFrom(self.extra)
            if task.HasField("executor"):
                task.ClearField("command")

    def _facts(self, task_id: str, ports: Sequence[int], variables: Mapping[str, str]) -> dict[str, str]:
        """The variables of `env_from`. One that names a port that the task lacks is not set."""
        facts = {f"port{at}": str(port) for at, port in enumerate(ports)} | {
            "ports": ",".join(map(str, ports)),
            "task_id": task_id,
            "host": variables.get("OFFERD_HOST", ""),
            "index": variables.get("OFFERD_TASK_INDEX", ""),
        }
        return {name: facts[fact] for name, fact in self.env_from.items() if fact in facts}

    def _fill_program(
        self, owner: pb.TaskInfo | pb.ExecutorInfo, ports: Sequence[int], variables: Mapping[str, str]
    ) -> None:
        command = owner.command
        command.shell = False
        command.arguments.extend(os.fspath(word) for word in self.argv)
        if self.argv and self.docker is None:
            command.value = command.arguments[0]
        if self._container:
            owner.container.CopyFrom(self._container)
        if self.publish and self.docker is None:
            owner.container.network_infos[0].port_mappings.extend(self.port_mappings(ports))
        elif self.publish:
            for it in self.port_mappings(ports):
                mappings = owner.container.docker.port_mappings
                mappings.add(host_port=it.host_port, container_port=it.container_port, protocol=it.protocol)
        variables = {**variables, "OFFERD_SET_USER": "1"}  # Asks the agent for HOME and USER.
        if workdir := self._in_upload(self.workdir):
            variables[WORKDIR_VARIABLE] = workdir
        if self.uploads:
            variables |= {name: it.digest for name, it in self.uploads.items()}
            if self.python and self.requirements:
                variables[uploads.PYTHON_VARIABLE] = self.python
        for uri in [os.fspath(it) for it in self.uris]:
            name = uri.partition("?")[0].rpartition("/")[2]
            command.uris.add(value=uri, executable=command.value == f"./{name}")
        for name, value in {**variables, **self.environment}.items():
            command.environment.variables.add(name=name, value=value)
        for name, secret in self.secrets.items():
            command.environment.variables.add(
                name=name, type=pb.Environment.Variable.SECRET, secret=parse_secret(secret)
            )
