"""What a task runs, and the checks that its agent makes of it."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from numbers import Real

from offerd.model.errors import InvalidError
from offerd.net.limits import MAX_TASK_CALL_BYTES
from offerd.wire.proto import mesos_pb2 as pb

NANOSECONDS = 10**9


@dataclass(frozen=True, kw_only=True)
class _Probe:
    http: str | None = None  # A path to GET.
    tcp: bool = False
    command: Sequence[str] = ()
    port: int | None = None  # By default the task's first port.
    delay: float = 0  # Seconds before the first probe.
    interval: float = 10
    timeout: float = 20

    def __post_init__(self) -> None:
        if (self.http is not None) + self.tcp + bool(self.command) != 1 or isinstance(self.command, str):
            raise InvalidError("A check has one of http='/path', tcp=True and command=['program', 'argument'].")
        if self.http is not None and not self.http.startswith("/"):
            raise InvalidError(f"A check's `http` is a path such as '/health', not {self.http!r}.")

    def fill(self, info: pb.HealthCheck | pb.CheckInfo, ports: Sequence[int]) -> None:
        info.delay_seconds, info.interval_seconds, info.timeout_seconds = self.delay, self.interval, self.timeout
        if self.command:
            command = info.command if isinstance(info, pb.HealthCheck) else info.command.command
            command.MergeFrom(pb.CommandInfo(shell=False, value=self.command[0], arguments=self.command))
            info.type = info.COMMAND
        elif not (port := self.port or next(iter(ports), None)):
            raise InvalidError("A check by HTTP or TCP needs a port. Give the task one with ports=1, or name it.")
        elif self.http is not None:
            info.type, info.http.port, info.http.path = info.HTTP, port, self.http
        else:
            info.type, info.tcp.port = info.TCP, port


@dataclass(frozen=True, kw_only=True)
class HealthCheck(_Probe):
    """A probe that sets `Task.healthy`. The task is killed after `failures` failures in a row."""

    failures: int = 3
    start_period: float = 10  # Seconds in which failures are ignored, until the first success.


@dataclass(frozen=True, kw_only=True)
class Check(_Probe):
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
    image: str = ""  # A Docker or OCI image to run in. With an empty `argv`, its own command runs.
    # Fetched into the sandbox first. The program, if it is `./NAME`, is made executable.
    uris: Sequence[str | os.PathLike[str]] = ()
    name: str = ""  # The task's name. By default its job's, or else its framework's.
    labels: Mapping[str, str] = field(default_factory=dict)
    health_check: HealthCheck | None = None
    check: Check | None = None
    grace_period: float | None = None  # Seconds between SIGTERM and SIGKILL.
    time_limit: float | None = None  # Seconds after which the task fails.
    executor: str | bool = False
    data: bytes = b""  # Passed to the executor with the task.
    extra: pb.TaskInfo | None = None  # Merged in last. If it has an `executor`, the command is dropped.

    def __post_init__(self) -> None:
        if isinstance(self.argv, str) or not (self.argv[0] if self.argv else self.image):
            raise InvalidError("A command is a list that starts with a program, such as ['echo', 'hello'].")
        if isinstance(self.uris, str | os.PathLike):
            raise InvalidError(f"`uris` is a list. Write [{self.uris!r}].")
        for name, seconds in (("time_limit", self.time_limit), ("grace_period", self.grace_period)):
            if not isinstance(seconds, Real | None):
                raise InvalidError(f"`{name}` is a number of seconds, so it cannot be {seconds!r}.")
        for word in self.argv:
            if not isinstance(word, str | os.PathLike):
                raise InvalidError(f"A command's arguments are text, and {word!r} is not. Pass it through str().")
        for key, value in [*self.environment.items(), *self.labels.items()]:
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
            "environment": dict(self.environment),
            "uris": tuple(self.uris),
            "labels": dict(self.labels),
            "extra": copy.deepcopy(self.extra),
        }
        for name, copied in own.items():
            object.__setattr__(self, name, copied)

    def fill(self, task: pb.TaskInfo, ports: Sequence[int], variables: Mapping[str, str]) -> None:
        """Write the command into `task`, which must have its ID already."""
        if self.executor:
            task.executor.executor_id.value = task.task_id.value if self.executor is True else self.executor
            self._fill_program(task.executor, variables if self.executor is True else {})
        else:
            self._fill_program(task, variables)
        if self.name:
            task.name = self.name
        if self.data:
            task.data = self.data
        for key, value in self.labels.items():
            task.labels.labels.add(key=key, value=value)
        if self.health_check:
            self.health_check.fill(task.health_check, ports)
            task.health_check.consecutive_failures = self.health_check.failures
            task.health_check.grace_period_seconds = self.health_check.start_period
        if self.check:
            self.check.fill(task.check, ports)
        if self.grace_period is not None:
            task.kill_policy.grace_period.nanoseconds = round(self.grace_period * NANOSECONDS)
        if self.time_limit is not None:
            task.max_completion_time.nanoseconds = round(self.time_limit * NANOSECONDS)
        if self.extra is not None:
            task.MergeFrom(self.extra)
            if task.HasField("executor"):
                task.ClearField("command")

    def _fill_program(self, owner: pb.TaskInfo | pb.ExecutorInfo, variables: Mapping[str, str]) -> None:
        command = owner.command
        command.shell = False
        if self.argv:
            command.arguments.extend(os.fspath(word) for word in self.argv)
            command.value = command.arguments[0]
        if self.image:
            owner.container.type, owner.container.mesos.image.type = pb.ContainerInfo.MESOS, pb.Image.DOCKER
            owner.container.mesos.image.docker.name = self.image
        for uri in [os.fspath(it) for it in self.uris]:
            name = uri.partition("?")[0].rpartition("/")[2]
            command.uris.add(value=uri, executable=command.value == f"./{name}")
        for name, value in {**variables, **self.environment}.items():
            command.environment.variables.add(name=name, value=value)
