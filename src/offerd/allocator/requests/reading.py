"""One request of a framework: its reading from the wire, and which agents can still serve it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from offerd.allocator.placement import Placement
from offerd.allocator.state.records import Agent, Client, Framework, Offer
from offerd.allocator.state.subscription import SMALL_EFFORT, effort_of
from offerd.allocator.state.vectors import Packed
from offerd.model.constraints import (
    HOSTNAME,
    Constraint,
    RegexLimits,
    Selector,
    check_count,
    read_constraint,
    read_selector,
)
from offerd.model.errors import InvalidError
from offerd.model.resources.decoding import from_messages, require_few_resources
from offerd.model.slots.fitting import SlotSpec
from offerd.model.slots.queues import MAX_COUNT, MAX_REQUESTS
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import Steps, map_in_steps

Anchor: TypeAlias = tuple[Selector | None, str | bytes]  # A fact that agents are indexed by; None selects the ID.


@dataclass(slots=True, eq=False, repr=False, kw_only=True)
class Request:
    client: Client
    position: int  # In its call.
    name: str | None
    slot: SlotSpec
    count: int
    agent_id: bytes | None
    constraints: Sequence[Constraint]
    effort: int  # Of its constraints, and of those of its client.
    is_gang: bool
    distinct: Selector | None
    same: Selector | None

    missing: int  # The slots that have not been offered.
    offers: dict[Offer, None] = field(default_factory=dict)
    taken_values: set[str] = field(default_factory=set)  # Of `distinct`.
    same_value: str | None = None
    replaced: bool = False

    need: Packed = 0  # Of one slot. It is a quick first test, and may leave names out.
    anchor: Anchor | None = None
    search: Iterator[Agent | None] | None = None
    found: Placement | None = None  # Where the slots of a gang were seen to be free.
    # These hold until agents change, which `Survey.generation` counts.
    generation: int = 0
    hopeless: bool = False  # Not even an empty cluster could answer it.
    room: dict[str, int] = field(default_factory=dict)  # How many of its slots the agents of a value of `same` hold.
    most_room: int | None = None

    @property
    def at_once(self) -> int:
        """How many slots must be free for an answer."""
        return self.missing if self.is_gang else 1

    @property
    def most_per_agent(self) -> int:
        return self.missing if self.distinct is None else 1

    def most_agents(self, usual: int) -> int:
        """How many can be looked at in the time that so many usually take."""
        return max(usual * SMALL_EFFORT // max(self.effort, SMALL_EFFORT), 1)

    def anchors(self) -> list[Anchor]:
        """Facts that every agent that matches has, the most telling first."""
        equalities = sorted(self.constraints, key=lambda constraint: constraint.selector != HOSTNAME)
        anchors: list[Anchor] = [] if self.agent_id is None else [(None, self.agent_id)]
        return anchors + [(it.selector, it.equals) for it in equalities if it.equals is not None]

    def matches(self, agent: Agent) -> bool:
        facts = agent.facts
        for constraint in self.constraints:
            if not constraint.holds(facts):
                return False
        return (
            (self.agent_id is None or self.agent_id == agent.id)
            and (self.distinct is None or self.distinct in facts.values)
            and (self.same is None or self.same in facts.values)
        )

    def admits(self, agent: Agent) -> bool:
        """Whether it matches, and goes with the slots that were offered before."""
        values = agent.facts.values
        return (
            self.matches(agent)
            and (self.distinct is None or values[self.distinct] not in self.taken_values)
            and (self.same is None or self.same_value in (None, values[self.same]))
        )

    def waits_like(self, other: "Request") -> bool:
        """Whether what is set aside for the other would answer this."""

        def essence(it: Request) -> object:
            wishes = [constraint.text for constraint in it.constraints] if it.constraints else None
            return it.client, it.slot.resources, it.is_gang, it.at_once, it.agent_id, wishes, it.distinct, it.same

        return (self.same is None or self.is_gang) and essence(self) == essence(other)

    def placement(self) -> Placement:
        return Placement(self.distinct, self.same)

    def fill(self, offer: Offer, slots: int) -> None:
        offer.request, offer.slots = self, slots
        self.offers[offer] = None
        self.missing -= slots
        if self.distinct is not None:
            self.taken_values.add(offer.agent.facts.values[self.distinct])
        if self.same is not None:
            self.same_value = offer.agent.facts.values[self.same]

    def reopen(self, offer: Offer) -> None:
        self.missing += offer.slots
        if self.distinct is not None:
            self.taken_values.discard(offer.agent.facts.values[self.distinct])
        if self.missing == self.count:
            self.same_value = None


def read_requests(
    framework: Framework, messages: Sequence[pb.Request], limits: RegexLimits, client_of: Callable[[str], Client]
) -> Steps[list[Request]]:
    if len(messages) > MAX_REQUESTS:
        raise InvalidError(f"The call has {len(messages)} requests, and the most is {MAX_REQUESTS}: use 'count'")
    check_count(len(message.constraints) for message in messages)
    requests = []
    for position, message in enumerate(messages):
        try:
            read = partial(read_constraint, limits=limits)
            constraints = yield from map_in_steps(read, message.constraints)
            requests.append(_read(_client(framework, message, client_of), position, message, constraints))
        except InvalidError as error:
            raise InvalidError(
                f"Invalid request {repr(message.name) if message.name else position + 1}: {error}"
            ) from None
        yield None
    return requests


def _read(client: Client, position: int, message: pb.Request, constraints: list[Constraint]) -> Request:
    if not 1 <= message.count <= MAX_COUNT:
        raise InvalidError(f"'count' must be from 1 to {MAX_COUNT}, not {message.count}")
    require_few_resources(message.resources)
    slot = SlotSpec(from_messages(message.resources))
    for kind in slot.resources.kinds():
        if not kind.allocatable_to(client.role.name):
            raise InvalidError(f"{kind} is reserved for a role other than '{client.role.name}'")
        if not client.framework.subscription.understands(kind):
            raise InvalidError(f"the framework lacks the capability to be offered {kind}")
    return Request(
        client=client,
        position=position,
        name=message.name if message.HasField("name") else None,
        slot=slot,
        count=message.count,
        missing=message.count,
        agent_id=message.agent_id.SerializeToString() if message.HasField("agent_id") else None,
        constraints=constraints,
        effort=effort_of(message.constraints) + client.framework.subscription.efforts.get(client.role.name, 0),
        is_gang=message.together,
        distinct=read_selector(message.distinct) if message.HasField("distinct") else None,
        same=read_selector(message.same) if message.HasField("same") else None,
    )


def _client(framework: Framework, message: pb.Request, client_of: Callable[[str], Client]) -> Client:
    roles = framework.subscription.roles
    role = message.role if message.HasField("role") or len(roles) != 1 else next(iter(roles))
    if role in roles:
        return client_of(role)
    raise InvalidError(
        f"'role' must be one of the framework's roles ({', '.join(sorted(roles)[:10]) or 'it has none'})"
    )
