"""One task of a job: where it runs, what it runs, and how it stands."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from offerd.client.placement import Agent
from offerd.model.errors import InvalidError
from offerd.model.states import PARTITION_AWARE_STATES, TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb

# A job does not wait for an unreachable agent to return.
_ENDED = frozenset(TASK_STATE_NAMES[state] for state in TERMINAL_TASK_STATES | PARTITION_AWARE_STATES)
# Mesos has no field for how a command ended, only these words.
_EXITED = re.compile(r"exited with status (\d+)")
_SIGNALLED = re.compile(r"terminated with signal (.+?)(?: \(core dumped\))?$")
_SIGNALS = {signal.strsignal(number): int(number) for number in signal.valid_signals()}


@dataclass(frozen=True)
class Slot:
    """The place that a task has been given."""

    index: int
    agent: Agent
    ports: tuple[int, ...]


@dataclass(frozen=True)
class Command:
    """A program and its arguments, run with no shell in the task's sandbox."""

    argv: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    # Fields of `TaskInfo` to set beside these. One that has an `executor` replaces the command.
    extra: pb.TaskInfo | None = None
    image: str = ""  # A Docker or OCI image to run in. With an empty `argv`, its own command runs.
    uris: Sequence[
        str
    ] = ()  # Fetched into the sandbox first. One that is the program, as `./NAME`, is made executable.

    def __post_init__(self) -> None:
        if isinstance(self.argv, str) or not (self.argv[0] if self.argv else self.image):
            raise InvalidError("A command is a list that starts with a program, such as ['echo', 'hello'].")

    def fill(self, task: pb.TaskInfo, variables: Mapping[str, str]) -> None:
        task.command.shell = False
        if self.argv:
            task.command.value = self.argv[0]
            task.command.arguments.extend(self.argv)
        if self.image:
            task.container.type, task.container.mesos.image.type = pb.ContainerInfo.MESOS, pb.Image.DOCKER
            task.container.mesos.image.docker.name = self.image
        for uri in self.uris:
            name = uri.partition("?")[0].rpartition("/")[2]
            task.command.uris.add(value=uri, executable=task.command.value == f"./{name}")
        for name, value in {**variables, **self.environment}.items():
            task.command.environment.variables.add(name=name, value=value)
        if self.extra is not None:
            task.MergeFrom(self.extra)
            if task.HasField("executor"):
                task.ClearField("command")


@dataclass(frozen=True)
class Task:
    """A task at one moment. `state` and `reason` have Mesos's names, such as `TASK_RUNNING`."""

    id: str
    slot: Slot
    sandbox: str  # The path under which its agent serves its files.
    state: str = "TASK_STAGING"
    reason: str | None = None
    message: str = ""
    is_retried: bool = False  # It has failed, and another with the same index takes its place.

    @property
    def index(self) -> int:
        return self.slot.index

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    @property
    def succeeded(self) -> bool:
        return self.state == "TASK_FINISHED"

    @property
    def exit_code(self) -> int | None:
        """As a shell reports it, so 128 plus the number of a fatal signal. None if the command did not get to end."""
        if self.succeeded:
            return 0
        if exited := _EXITED.search(self.message):
            return int(exited[1])
        if (signalled := _SIGNALLED.search(self.message)) and signalled[1] in _SIGNALS:
            return 128 + _SIGNALS[signalled[1]]
        return None
