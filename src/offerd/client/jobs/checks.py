"""Probes of a task, which its agent makes."""

from collections.abc import Sequence
from dataclasses import dataclass

from offerd.model.errors import InvalidError
from offerd.wire.proto import mesos_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class _Probe:
    http: str | None = None  # A path to GET.
    tcp: bool = False
    command: Sequence[str] = ()
    port: int | None = None  # By default the task's first.
    delay: float = 0  # Seconds before the first probe.
    interval: float = 10
    timeout: float = 20

    def __post_init__(self) -> None:
        if (self.http is not None) + self.tcp + bool(self.command) != 1 or isinstance(self.command, str):
            raise InvalidError("A check has one of http='/path', tcp=True and command=['program', 'argument'].")
        if self.http is not None and not self.http.startswith("/"):
            raise InvalidError(f"A check's `http` is a path such as '/health', not {self.http!r}.")

    def _fill(self, info: pb.HealthCheck | pb.CheckInfo, ports: Sequence[int]) -> None:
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
    """Sets `Task.healthy`, and kills the task after so many `failures` in a row."""

    failures: int = 3
    start_period: float = 10  # Failures do not count for so long, unless there has been a success.

    def fill(self, task: pb.TaskInfo, ports: Sequence[int]) -> None:
        self._fill(task.health_check, ports)
        task.health_check.consecutive_failures = self.failures
        task.health_check.grace_period_seconds = self.start_period


@dataclass(frozen=True, kw_only=True)
class Check(_Probe):
    """Sets `Task.check`, and never kills."""

    def fill(self, task: pb.TaskInfo, ports: Sequence[int]) -> None:
        self._fill(task.check, ports)
