"""What clients have refused. As in Mesos, a filter stops offers of that agent that hold no more than was refused."""

from dataclasses import dataclass
from itertools import islice

from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.agent_queue import Agenda
from offerd.allocator.state.clients import Demand
from offerd.allocator.state.records import Agent, Client
from offerd.allocator.state.timetable import Timetable
from offerd.model.resources.algebra import Resources

DEFAULT_SECONDS = 5.0
MAX_FILTER_SECONDS = 365 * 86400.0
MAX_PER_CLIENT_AND_AGENT = 16  # Past this, the one that would end first is dropped.


@dataclass(slots=True, eq=False, repr=False)
class Refusal:
    """All clients that refused the same resources of an agent share one, so that one comparison serves for all."""

    agent: Agent
    resources: Resources
    mask: int = 0


class Filters:
    def __init__(self, settings: AllocatorSettings, demand: Demand, agenda: Agenda) -> None:
        self._interval, self._demand, self._agenda = settings.allocation_interval, demand, agenda
        self.ends: Timetable[tuple[Client, Refusal]] = Timetable(self._interval)

    def add(self, client: Client, agent: Agent, resources: Resources, seconds: float) -> None:
        if not self._interval <= seconds <= MAX_FILTER_SECONDS:
            seconds = max(min(seconds, MAX_FILTER_SECONDS) if seconds >= 0 else DEFAULT_SECONDS, self._interval)
        until = self._agenda.now + seconds
        for refusal in agent.refusals:
            if refusal.resources is resources or refusal.resources == resources:
                if len(agent.refusals) > MAX_PER_CLIENT_AND_AGENT and refusal not in client.refusals:
                    self._make_room(client, agent, resources, until)
                break
        else:
            self._make_room(client, agent, resources, until)
            agent.refusals.append(refusal := Refusal(agent, resources))
        if (earlier := client.refusals.get(refusal)) is not None:
            self.ends.discard((client, refusal), earlier)
            until = max(until, earlier)
        refusal.mask |= client.mask
        client.refusals[refusal] = self.ends.add((client, refusal), until)

    def expire(self, most: int) -> None:
        for client, refusal in self.ends.take_due(self._agenda.now, most):
            del client.refusals[refusal]
            self._lift(client, refusal)

    def clear_client(self, client: Client, most: int | None = None) -> None:
        for refusal in list(islice(reversed(client.refusals), most))[::-1]:
            self._drop(client, refusal)

    def clear_agent(self, agent: Agent, among: int = -1) -> None:
        for refusal in agent.refusals[:]:
            for client in self._demand.members(refusal.mask & among):
                self._drop(client, refusal)

    def _make_room(self, client: Client, agent: Agent, resources: Resources, until: float) -> None:
        ends = client.refusals
        own = [refusal for refusal in agent.refusals if refusal in ends]
        for refusal in own:
            if ends[refusal] <= until and refusal.resources in resources:
                self._drop(client, refusal)
        if len(own) >= MAX_PER_CLIENT_AND_AGENT and all(refusal in ends for refusal in own):
            self._drop(client, min(own, key=ends.__getitem__))

    def _drop(self, client: Client, refusal: Refusal) -> None:
        self.ends.discard((client, refusal), client.refusals.pop(refusal))
        self._lift(client, refusal)

    def _lift(self, client: Client, refusal: Refusal) -> None:
        agent = refusal.agent
        refusal.mask ^= client.mask
        if not refusal.mask:
            agent.refusals.remove(refusal)
        if client.mask & self._demand.offerable and agent.free:
            if agent.rationed_until > self._agenda.now and client.mask & self._demand.idle:
                self._agenda.wake(agent, agent.rationed_until)
            else:
                self._agenda.due[agent] = None


def refusers(agent: Agent, resources: Resources, among: int) -> int:
    """Those of `among` with a filter that stops this offer."""
    mask = 0
    for refusal in agent.refusals:
        if (bits := refusal.mask & among) and (refusal.resources is resources or resources in refusal.resources):
            mask |= bits
    return mask
