"""What clients have declined. As in Mesos, a filter stops offers of an agent that are no larger than was declined."""

from itertools import islice

from offerd.allocator.constants import DEFAULT_FILTER_SECONDS, MAX_FILTER_SECONDS, MAX_FILTERS_PER_AGENT
from offerd.allocator.settings import AllocatorSettings
from offerd.allocator.state.agent_queue import AgentQueue
from offerd.allocator.state.clients import Clients
from offerd.allocator.state.records import Agent, Client, Filter
from offerd.allocator.state.structures.timetable import CachedClock, Timetable
from offerd.model.resources.algebra import Resources


class Filters:
    def __init__(self, settings: AllocatorSettings, time: CachedClock, clients: Clients, queue: AgentQueue) -> None:
        self._interval, self._time, self._clients, self._queue = settings.allocation_interval, time, clients, queue
        self.ends: Timetable[tuple[Client, Filter]] = Timetable(time, self._interval)

    def add(self, client: Client, agent: Agent, resources: Resources, seconds: float) -> None:
        if not self._interval <= seconds <= MAX_FILTER_SECONDS:
            seconds = max(min(seconds, MAX_FILTER_SECONDS) if seconds >= 0 else DEFAULT_FILTER_SECONDS, self._interval)
        until = self._time.now + seconds
        for declined in agent.filters:
            if declined.resources is resources or declined.resources == resources:
                if len(agent.filters) > MAX_FILTERS_PER_AGENT and declined not in client.filters:
                    self._make_room(client, agent, resources, until)
                break
        else:
            self._make_room(client, agent, resources, until)
            agent.filters.append(declined := Filter(agent, resources))
        if (earlier := client.filters.get(declined)) is not None:
            self.ends.discard((client, declined), earlier)
            until = max(until, earlier)
        declined.mask |= client.mask
        client.filters[declined] = self.ends.add((client, declined), until)

    def expire(self, most: int) -> None:
        for client, declined in self.ends.take_due(self._time.now, most):
            del client.filters[declined]
            self._lift(client, declined)

    def clear_client(self, client: Client, most: int | None = None) -> None:
        for declined in list(islice(reversed(client.filters), most))[::-1]:
            self._drop(client, declined)

    def clear_agent(self, agent: Agent, among: int = -1) -> None:
        for declined in agent.filters[:]:
            for client in self._clients.members(declined.mask & among):
                self._drop(client, declined)

    def _make_room(self, client: Client, agent: Agent, resources: Resources, until: float) -> None:
        """Drop the client's filters that a new one covers, or else the first to end if it has too many."""
        ends = client.filters
        own = [declined for declined in agent.filters if declined in ends]
        for declined in own:
            if ends[declined] <= until and declined.resources in resources:
                self._drop(client, declined)
        if len(own) >= MAX_FILTERS_PER_AGENT and all(declined in ends for declined in own):
            self._drop(client, min(own, key=ends.__getitem__))

    def _drop(self, client: Client, declined: Filter) -> None:
        self.ends.discard((client, declined), client.filters.pop(declined))
        self._lift(client, declined)

    def _lift(self, client: Client, declined: Filter) -> None:
        agent = declined.agent
        declined.mask ^= client.mask
        if not declined.mask:
            agent.filters.remove(declined)
        if client.mask & self._clients.offerable and agent.free:
            if agent.rationed_until > self._time.now and client.mask & self._clients.idle:
                self._queue.wake(agent, agent.rationed_until)
            else:
                self._queue.mark_dirty(agent)


def filtered(agent: Agent, resources: Resources, among: int) -> int:
    """Return the clients of `among` that have a filter against this offer."""
    mask = 0
    for declined in agent.filters:
        if (bits := declined.mask & among) and (declined.resources is resources or resources in declined.resources):
            mask |= bits
    return mask
