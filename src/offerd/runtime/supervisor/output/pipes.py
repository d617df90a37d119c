"""The standard streams of processes: pipes that the reaper copies into logs, unless the plan names other paths.

The pipes have names, so that a new supervisor can open them again. A task has them open for writing alone, since
programs such as `tail -f` and asyncio take a stdout that can be read for one that has been closed. See also `holder`.

A pair of pipes is named by the key of the process that it was made for. A later one may take it over.
"""

import contextlib
import json
import os
import select
from collections.abc import Mapping, Sequence
from pathlib import Path

from offerd.runtime.supervisor.channel import ReaperChannel
from offerd.runtime.supervisor.output import logfiles
from offerd.runtime.supervisor.output.logfiles import LogSpec
from offerd.runtime.supervisor.protocol import LaunchPlan
from offerd.runtime.supervisor.system import linux
from offerd.runtime.supervisor.system.loop import log_line

STREAMS = ("stdout", "stderr")
STDIN = 0  # The supervisor's own is /dev/null.
# Whichever user a task changes to may open /dev/stdout. Nobody else reaches a pipe, since its directory is closed.
PIPE_MODE = 0o666
MAX_DESTINATION_BYTES = 1 << 15


class CapturedOutput:
    """A pair of pipes, and a file in memory that tells the reaper whose they are. So no message need wake it."""

    def __init__(self, descriptors: list[int]) -> None:
        self.descriptors = descriptors  # Those that are open.
        self._destination, *self.pipes = descriptors  # One pipe for each of `STREAMS`.

    def direct(self, key: str, logs: LogSpec) -> None:
        os.pwrite(self._destination, json.dumps([key, logs]).encode() + b"\n", 0)

    def destination(self) -> tuple[str, LogSpec]:
        key, logs = json.loads(os.pread(self._destination, MAX_DESTINATION_BYTES, 0).partition(b"\n")[0])
        return key, LogSpec(*logs)

    def close(self, pipe: int) -> None:
        """The file is closed with the last pipe."""
        os.close(pipe)
        self.descriptors.remove(pipe)
        if self.descriptors == [self._destination]:
            os.close(self.descriptors.pop())


def logs_of(plan: LaunchPlan) -> LogSpec | None:
    return None if plan.stdio else LogSpec(plan.sandbox, plan.user and plan.user[:2], plan.rotation)


class OutputPipes:
    def __init__(
        self, directory: Path, channel: ReaperChannel, captures: dict[str, CapturedOutput], holder: int
    ) -> None:
        self.channel, self._holder = channel, holder
        self._directory, self._captures = directory, captures
        self._opened: dict[str, list[int]] = {}  # The streams that plans name, until the process has its own copies.

    def take_over(self, wanted: Mapping[str, tuple[str, LogSpec]]) -> set[str]:
        """Keep the wanted pipes of an earlier supervisor. Returns the names of those that no reaper had kept open."""
        for name in self._captures.keys() - wanted.keys():
            self.close(name)
        for path in self._directory.glob("*"):
            if path.stem not in wanted:
                _remove(path)
        for name in (unheld := wanted.keys() - self._captures.keys()):
            try:
                self._capture(name, *wanted[name], is_new=False)
            except OSError as error:
                log_line(f"Cannot take over the output of {wanted[name][0]}: {error}")
        return unheld

    def open(self, name: str, plan: LaunchPlan) -> None:
        with linux.opened(plan.sandbox, os.O_DIRECTORY) as sandbox:
            if logs := logs_of(plan):
                for stream in STREAMS:
                    logfiles.create_empty(sandbox, logs, stream)
                if name in self._captures:
                    self._captures[name].direct(plan.key, logs)
                else:
                    self._capture(name, plan.key, logs, is_new=True)
            _give_to_user(sandbox, plan)

    def streams(self, name: str, plan: LaunchPlan) -> Sequence[int | str]:
        """The stdin, stdout and stderr of a process: each a descriptor, or a path for the forked child to open."""
        if not plan.stdio:
            if name not in self._captures:
                raise ValueError("the pipes for its output were lost with a supervisor")
            return [STDIN, *self._paths(name)]
        opened = self._opened.setdefault(name, [])
        for number, path in enumerate([] if opened else plan.stdio):
            opened.append(_open_stream(path, os.O_WRONLY if number else os.O_RDONLY))
            if path != os.devnull:  # Otherwise the task's user could not open /dev/stderr.
                _give_to_user(opened[-1], plan)
        return opened

    def close_named_streams(self, name: str) -> None:
        for descriptor in self._opened.pop(name, ()):
            os.close(descriptor)

    def unwritten(self, name: str) -> set[str]:
        """The streams that have bytes which are not in the log yet."""
        pipes = self._captures[name].pipes if name in self._captures else []
        poller = select.poll()  # Unlike other calls, this does not wait for the pipe's lock.
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        return {STREAMS[pipes.index(pipe)] for pipe, _ in poller.poll(0)}

    def close(self, name: str) -> None:
        self.close_named_streams(name)
        if capture := self._captures.pop(name, None):
            self.channel.send("drop", name)
            self._discard(name, capture.descriptors)

    def _capture(self, name: str, key: str, logs: LogSpec, *, is_new: bool) -> None:
        descriptors = [linux.keep_open(linux.memory_file("destination"))]
        try:
            for path in self._paths(name):
                if is_new:
                    self._make(path)
                descriptors.append(linux.keep_open(os.open(path, os.O_RDWR)))
                os.fchmod(descriptors[-1], PIPE_MODE)
            capture = CapturedOutput(descriptors)
            capture.direct(key, logs)
            self.channel.send("copy", name, descriptors=descriptors)
        except OSError:
            self._discard(name, descriptors)
            raise
        self._captures[name] = capture
        with contextlib.suppress(OSError):  # Tasks need no holder while the supervisor or the reaper lives.
            os.write(self._holder, b"".join(os.fsencode(path) + b"\0" for path in self._paths(name)))

    def _make(self, path: str) -> None:
        try:
            os.mkfifo(path)
        except FileNotFoundError:
            self._directory.mkdir(mode=0o700)
            os.mkfifo(path)

    def _discard(self, name: str, descriptors: list[int]) -> None:
        for path in self._paths(name):
            _remove(path)
        for descriptor in descriptors:
            os.close(descriptor)

    def _paths(self, name: str) -> list[str]:
        return [f"{self._directory}/{name}.{stream}" for stream in STREAMS]


def _remove(path: str | Path) -> None:
    with contextlib.suppress(OSError):  # The next supervisor tries again.
        os.unlink(path)


def _give_to_user(descriptor: int, plan: LaunchPlan) -> None:
    if plan.user:
        os.fchown(descriptor, plan.user[0], plan.user[1])


def _open_stream(path: str, mode: int) -> int:
    # Opening a pipe would otherwise wait for its other end.
    descriptor = os.open(path, mode | os.O_NONBLOCK | os.O_NOCTTY)
    if os.isatty(descriptor):  # Programs read and write a terminal through any of the three.
        os.close(descriptor)
        return os.open(path, os.O_RDWR | os.O_NOCTTY)
    os.set_blocking(descriptor, True)
    return descriptor
