"""A virtual network that does what TCP can do, and no more.

A pipe keeps its messages in order and repeats none. A partition holds them back. When a pipe is cut, its messages from
some point on are lost, the rest may arrive after those of a newer pipe, and each end learns of the cut in its own time.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, TypeAlias

from offerd.model.services import address_of
from offerd.net.libprocess.ordering import LinkOrder
from offerd.simulator.clock import Process, Timeline

Handlers: TypeAlias = Mapping[str, Callable[[str, bytes], object]]
Tap: TypeAlias = Callable[[str, str, str, bytes], object]  # Takes sender, receiver, the message's name and its bytes.


@dataclass(frozen=True, kw_only=True)
class Delays:
    """A distribution of delays: most are up to `usual` seconds, and the part `long_share` is up to `long`."""

    usual: float = 0.0
    long: float = 0.0
    long_share: float = 0.0

    def draw(self, random: Random) -> float:
        return random.random() * (self.long if random.random() < self.long_share else self.usual)


class Network:
    def __init__(self, timeline: Timeline, random: Random, tap: Tap = lambda *_: None) -> None:
        self.timeline, self.random, self.tap = timeline, random, tap
        self.latency = Delays()
        self.disconnect_delay = Delays()  # Delays a cut pipe's last messages, and the news that it is cut.
        self.mailers: dict[str, VirtualMailer] = {}  # By address.
        self.pipes: dict[Pipe, None] = {}  # The open pipes, as an ordered set.
        self.on_send: list[Callable[[Pipe], object]] = []
        self.pipe_numbers = count()
        self._blocked: dict[tuple[str, str], float] = {}

    def block(self, source: str, target: str, seconds: float) -> None:
        """Hold back all messages from one host to the other for this long."""
        self._blocked[source, target] = max(self.opens_at(source, target), self.timeline.now + seconds)

    def opens_at(self, source: str, target: str) -> float:
        return self._blocked.get((source, target), 0.0)

    def cut_off(self, process: Process) -> None:
        for pipe in [pipe for pipe in self.pipes if process in (pipe.source, pipe.target)]:
            pipe.cut()


class Pipe:
    """One direction of a connection. A message is a callback, which runs in the target process when it arrives."""

    def __init__(
        self,
        network: Network,
        source: Process,
        target: Process,
        on_lost: Callable[[], object] | None = None,
        on_end: Callable[[], object] | None = None,
    ) -> None:
        """`on_lost` tells the source of a cut. `on_end` tells the target that nothing more will come."""
        self.source, self.target, self.number = source, target, next(network.pipe_numbers)
        self._network, self._on_lost, self._on_end = network, on_lost, on_end
        self._queue: deque[tuple[float, Callable[..., object], tuple[Any, ...]]] = deque()
        self._moving = False
        self._held_until = 0.0
        self.is_open = True
        network.pipes[self] = None
        if not (source.alive and target.alive):
            self.cut()

    def send(self, callback: Callable[..., object], *arguments: Any) -> None:
        if self.source.acts() and self.is_open:
            self._enqueue(callback, arguments)
            for observer in self._network.on_send:
                observer(self)

    def close(self) -> None:
        """End the pipe in good order: all that was sent still arrives."""
        self._on_lost = None
        if self.is_open:
            self.is_open = False
            del self._network.pipes[self]
            if self._on_end:
                self._enqueue(self._on_end, ())

    def cut(self) -> None:
        network = self._network
        if not self.is_open:
            return
        for _ in range(network.random.randint(0, len(self._queue))):
            self._queue.pop()
        self._held_until = network.timeline.now + network.disconnect_delay.draw(network.random)
        if self._on_lost:
            self.source.call_later(network.disconnect_delay.draw(network.random), self._on_lost)
        self.close()

    def _enqueue(self, callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        network = self._network
        delay = network.latency.draw(network.random)
        self._queue.append((network.timeline.now + delay, callback, arguments))
        if not self._moving:
            self._moving = True
            network.timeline.after(delay, self._arrive)

    def _arrive(self) -> None:
        timeline, queue = self._network.timeline, self._queue
        wait = max(self._held_until, self._network.opens_at(self.source.host, self.target.host)) - timeline.now
        if not queue:
            self._moving = False
        elif wait > 1e-9:
            timeline.after(wait, self._arrive)
        else:
            _, callback, arguments = queue.popleft()
            self._moving = bool(queue)
            if queue:  # If the next message is due too, the target handles both in one turn.
                timeline.after(queue[0][0] - timeline.now, self._arrive)
            if self.target.wake():
                callback(*arguments)


class VirtualStream:
    """The `EventStream` of a subscription."""

    backlog = 0

    def __init__(self, pipe: Pipe, on_event: Callable[[bytes], object]) -> None:
        self._pipe, self._on_event = pipe, on_event

    def send(self, event: bytes) -> None:
        self._pipe.send(self._on_event, event)

    def close(self) -> None:
        self._pipe.close()


class VirtualMailer:
    """The `Mailer` of a process, which listens at the address of its pid."""

    def __init__(self, network: Network, process: Process, pid: str) -> None:
        self.pid, self.process = pid, process
        self._handlers: Handlers = {}
        self._on_exit: Callable[[str], object] = lambda address: None
        self._network, self._order = network, LinkOrder(process.monotonic)
        self._links: dict[str, tuple[Pipe, VirtualMailer]] = {}
        network.mailers[address_of(pid)] = self

    def serve(self, handlers: Handlers, on_exit: Callable[[str], object]) -> None:
        """Begin to deliver messages, by name. `on_exit` is given the address of each link that breaks."""
        self._handlers, self._on_exit = handlers, on_exit

    def send(self, pid: str, name: str, body: bytes, may_wait: bool = False) -> None:
        pipe, peer = self._links.get(address := address_of(pid)) or self._connect(address)
        pipe.send(peer.receive, pipe, self.pid, name, body)

    def link(self, pid: str) -> None:
        if (address := address_of(pid)) not in self._links:
            self._connect(address)

    def unlink(self, pid: str) -> None:
        if link := self._links.pop(address_of(pid), None):
            link[0].close()

    def backlog(self, pid: str) -> int:
        return 0

    def receive(self, pipe: Pipe, sender: str, name: str, body: bytes) -> None:
        if self._order.admits(sender, pipe.number, name.encode()):
            self._network.tap(sender, self.pid, name, body)
            self._handlers[name](sender, body)
        else:
            pipe.cut()

    def _connect(self, address: str) -> "tuple[Pipe, VirtualMailer]":
        def on_lost() -> None:
            if self._links.get(address) is link:
                del self._links[address]
                self._on_exit(address)

        peer = self._network.mailers[address]
        link = self._links[address] = Pipe(self._network, self.process, peer.process, on_lost), peer
        return link
