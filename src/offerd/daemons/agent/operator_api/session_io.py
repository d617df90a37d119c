"""One command that an operator runs inside a container, and the pipes or the terminal that connect the two."""

import asyncio
import contextlib
import fcntl
import os
import struct
import termios
from collections.abc import Callable

from offerd.agent.host import ProcessReport
from offerd.daemons.agent.operator_api.process_io import Deliver, Stream
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.agent_pb2 import ProcessIO

READ_BYTES = 64 << 10
MAX_BYTES_AFTER_END = 2 << 20  # More than any pipe holds. A daemon that the command left could write for ever.
END_OF_TEXT = b"\x04"
_LARGEST_WINDOW = 0xFFFF


class ContainerSession:
    def __init__(self, terminal: pb.TTYInfo | None, framework_id: str) -> None:
        self.key, self.framework_id = "", framework_id
        self.report: ProcessReport | None = None
        self.started, self.ended = asyncio.Event(), asyncio.Event()
        self.is_attached = False
        self._is_terminal = terminal is not None
        self._wakers: set[asyncio.Event] = set()
        self._input: int | None
        self.outputs: dict[Stream, int]
        with contextlib.ExitStack() as undo:
            if terminal is None:
                (stdin, self._input), (out, stdout), (err, stderr) = (_pair(os.pipe, undo) for _ in range(3))
                self._theirs = [stdin, stdout, stderr]
                self.outputs = {ProcessIO.Data.STDOUT: out, ProcessIO.Data.STDERR: err}
            else:
                out, theirs = _pair(os.openpty, undo)
                self._input, self._theirs, self.outputs = os.dup(out), [theirs], {ProcessIO.Data.STDOUT: out}
                self.resize(terminal)
            undo.pop_all()
        for descriptor in (self._input, *self.outputs.values()):
            os.set_blocking(descriptor, False)

    def stdio(self) -> tuple[str, str, str]:
        """Paths by which the supervisor opens the command's ends."""
        stdin, stdout, stderr = (f"/proc/{os.getpid()}/fd/{it}" for it in (self._theirs * 3)[:3])
        return stdin, stdout, stderr

    def on_report(self, report: ProcessReport) -> None:
        self.report = report
        if report.running and not report.pid:
            return
        while self._theirs:
            os.close(self._theirs.pop())
        self.started.set()
        if not report.running:
            self.ended.set()
            for waker in self._wakers:
                waker.set()
            if not self.is_attached:
                self.close_input()

    async def copy_outputs(self, deliver: Deliver) -> None:
        """Return once the command has ended and all that it wrote has been delivered."""
        async with asyncio.TaskGroup() as copies:
            for stream in self.outputs:
                copies.create_task(self._copy_output(stream, deliver))
        await self.ended.wait()

    async def _copy_output(self, stream: Stream, deliver: Deliver) -> None:
        descriptor, loop, left = self.outputs[stream], asyncio.get_running_loop(), MAX_BYTES_AFTER_END
        while left > 0:
            try:
                data = os.read(descriptor, READ_BYTES)
            except BlockingIOError:
                if self.ended.is_set():
                    return
                await self._until_ready(descriptor, loop.add_reader, loop.remove_reader)
                continue
            except OSError:  # How a terminal says that its other side has closed.
                return
            if not data:
                return
            left -= len(data) * self.ended.is_set()
            await deliver(stream, data)

    async def write(self, data: bytes) -> None:
        """Empty data ends the input. What a command no longer reads is dropped."""
        if not data and not self._is_terminal:
            self.close_input()
            return
        left, loop = memoryview(data or END_OF_TEXT), asyncio.get_running_loop()
        while left and self._input is not None and not self.ended.is_set():
            try:
                left = left[os.write(self._input, left) :]
            except BlockingIOError:
                await self._until_ready(self._input, loop.add_writer, loop.remove_writer)
            except OSError:
                return

    def resize(self, terminal: pb.TTYInfo) -> None:
        if self._is_terminal and self._input is not None and terminal.HasField("window_size"):
            size = (min(it, _LARGEST_WINDOW) for it in (terminal.window_size.rows, terminal.window_size.columns))
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HHHH", *size, 0, 0))

    def detach(self) -> None:
        self.is_attached = False
        if self.ended.is_set():
            self.close_input()

    def close_input(self) -> None:
        if self._input is not None:
            os.close(self._input)
            self._input = None

    def close_outputs(self) -> None:
        while self.outputs:
            os.close(self.outputs.popitem()[1])

    async def _until_ready(
        self, descriptor: int, watch: Callable[..., object], unwatch: Callable[[int], object]
    ) -> None:
        """Wait until the descriptor is ready, or the command ends."""
        self._wakers.add(ready := asyncio.Event())
        watch(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            unwatch(descriptor)
            self._wakers.remove(ready)


def _pair(make: Callable[[], tuple[int, int]], undo: contextlib.ExitStack) -> tuple[int, int]:
    pair = make()
    for descriptor in pair:
        undo.callback(os.close, descriptor)
    return pair
