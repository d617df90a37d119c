"""What a task runs."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from numbers import Real

from offerd.client.jobs.checks import Check, HealthCheck
from offerd.model.errors import InvalidError
from offerd.net.limits import MAX_TASK_CALL_BYTES
from offerd.wire.proto import mesos_pb2 as pb

NANOSECONDS = 10**9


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
    name: str = ""  # The task's. By default its job's, or else its framework's.
    labels: Mapping[str, str] = field(default_factory=dict)
    health_check: HealthCheck | None = None
    check: Check | None = None
    grace_period: float | None = None  # Seconds between SIGTERM and SIGKILL.
    time_limit: float | None = None  # Seconds after which the task fails.
    executor: str | bool = False
    data: bytes = b""  # For the executor.
    extra: pb.TaskInfo | None = None  # Merged over the rest. One that has an `executor` replaces the command.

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
        # It is read only when its task finds a place, and the caller may go on to change what it gave.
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
        """`task` has its ID already."""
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
            self.health_check.fill(task, ports)
        if self.check:
            self.check.fill(task, ports)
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
