"""What the core of the jobs framework may ask of the world, besides the clock and the store that all cores have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from offerd.client.jobs.placement import Agent
from offerd.model.errors import OfferdError
from offerd.model.services import Clock, Store
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event


class Link(Protocol):
    """One framework's subscription, with every role suppressed. It subscribes again by itself after a break."""

    def send(self, call: Call) -> None:
        """Send the call at most once, in order. Without a subscription it is dropped."""


class Listener(Protocol):
    def receive(self, event: Event) -> None: ...

    def lost(self) -> None:
        """The subscription has broken, and calls may have been lost."""

    def refused(self, error: OfferdError) -> bool:
        """The master has refused a call. Returns whether that is dealt with, so that the subscription can go on."""

    def rejected(self, reason: str) -> None:
        """The master has sent an ERROR, or does not take the principal's login. The link has closed."""


class ListedAgent(NamedTuple):
    agent: Agent
    is_active: bool
    volumes: frozenset[tuple[str, str]]  # The role and the ID of each persistent volume.


@dataclass(frozen=True)
class World:
    clock: Clock
    store: Store
    random: Callable[[], float]
    subscribe: Callable[[pb.FrameworkInfo, Listener], Link]  # With the rights of the framework's principal.
    # Calls back once, later, with the agents that are registered or with None if the master did not answer.
    list_agents: Callable[[Callable[[list[ListedAgent] | None], None]], None]
    kill: Callable[[str, list[str]], None]  # Takes the IDs of a framework and its tasks, and needs no subscription.

    def new_token(self, digits: int) -> str:
        return f"{int(self.random() * 16**digits):0{digits}x}"
