"""The standard streams of processes: pipes that the reaper copies into logs, unless the plan names other paths.

The pipes have names, so that a new supervisor can open them again. A task has them open for writing alone, since
programs such as `tail -f` and asyncio take a stdout that can be read for one that has been closed. See also `holder`.
"""

import contextlib
import os
import select
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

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


class CapturedOutput(NamedTuple):
    pipes: list[int]  # One for each of `STREAMS`.
    logs: LogSpec


def logs_of(plan: LaunchPlan) -> LogSpec | None:
    return None if plan.stdio else LogSpec(plan.sandbox, plan.user and plan.user[:2], plan.rotation)


class OutputPipes:
    def __init__(
        self, directory: Path, channel: ReaperChannel, captures: dict[str, CapturedOutput], holder: int
    ) -> None:
        self.channel, self._holder = channel, holder
        self._directory, self._captures = directory, captures
        self._opened: dict[str, list[int]] = {}  # The streams that plans name, until the process has its own copies.

    def take_over(self, wanted: Mapping[str, LogSpec]) -> set[str]:
        """Keep the wanted pipes of an earlier supervisor. Returns the keys of those that no reaper had kept open."""
        for key in self._captures.keys() - wanted.keys():
            self.close(key)
        for path in self._directory.glob("*"):
            if path.stem not in wanted:
                _remove(path)
        for key in (unheld := wanted.keys() - self._captures.keys()):
            try:
                self._capture(key, wanted[key], is_new=False)
            except OSError as error:
                log_line(f"Cannot take over the output of {key}: {error}")
        return unheld

    def open(self, plan: LaunchPlan) -> None:
        with linux.opened(plan.sandbox, os.O_DIRECTORY) as sandbox:
            if logs := logs_of(plan):
                for name in STREAMS:
                    logfiles.create_empty(sandbox, logs, name)
                self._capture(plan.key, logs, is_new=True)
            _give_to_user(sandbox, plan)

    def streams(self, plan: LaunchPlan) -> Sequence[int | str]:
        """The stdin, stdout and stderr of a process: each a descriptor, or a path for the forked child to open."""
        if not plan.stdio:
            if plan.key not in self._captures:
                raise ValueError("the pipes for its output were lost with a supervisor")
            return [STDIN, *self._paths(plan.key)]
        opened = self._opened.setdefault(plan.key, [])
        for number, path in enumerate([] if opened else plan.stdio):
            opened.append(_open_stream(path, os.O_WRONLY if number else os.O_RDONLY))
            if path != os.devnull:  # Otherwise the task's user could not open /dev/stderr.
                _give_to_user(opened[-1], plan)
        return opened

    def close_named_streams(self, key: str) -> None:
        for descriptor in self._opened.pop(key, ()):
            os.close(descriptor)

    def unwritten(self, key: str) -> set[str]:
        """The streams that have bytes which are not in the log yet."""
        pipes = self._captures[key].pipes if key in self._captures else []
        poller = select.poll()  # Unlike other calls, this does not wait for the pipe's lock.
        for pipe in pipes:
            poller.register(pipe, select.POLLIN)
        return {STREAMS[pipes.index(pipe)] for pipe, _ in poller.poll(0)}

    def close(self, key: str) -> None:
        self.close_named_streams(key)
        if capture := self._captures.pop(key, None):
            self.channel.send("drop", key)
            self._discard(key, capture.pipes)

    def _capture(self, key: str, logs: LogSpec, *, is_new: bool) -> None:
        pipes: list[int] = []
        try:
            for path in self._paths(key):
                if is_new:
                    self._make(path)
                pipes.append(linux.keep_open(os.open(path, os.O_RDWR)))
                os.fchmod(pipes[-1], PIPE_MODE)
            self.channel.send("copy", key, logs, descriptors=pipes)
        except OSError:
            self._discard(key, pipes)
            raise
        self._captures[key] = CapturedOutput(pipes, logs)
        with contextlib.suppress(OSError):  # Tasks need no holder while the supervisor or the reaper lives.
            os.write(self._holder, b"".join(os.fsencode(path) + b"\0" for path in self._paths(key)))

    def _make(self, path: str) -> None:
        try:
            os.mkfifo(path)
        except FileNotFoundError:
            self._directory.mkdir(mode=0o700)
            os.mkfifo(path)

    def _discard(self, key: str, pipes: list[int]) -> None:
        for path in self._paths(key):
            _remove(path)
        for pipe in pipes:
            os.close(pipe)

    def _paths(self, key: str) -> list[str]:
        return [f"{self._directory}/{key}.{name}" for name in STREAMS]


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
