"""When a waiting request should start, judging by the running tasks' time limits and by how long their like have run.

Holds plan with a guess at every task's end. A user is told a time only if more than a task's age speaks for it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from math import ceil, inf
from operator import itemgetter

from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Allocation, Request, Role
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.constraints import HOSTNAME
from offerd.model.resources.algebra import Resources


class Outlook:
    """The outlook of one request. It looks at about `most` tasks for each question."""

    def __init__(self, state: State, stages: Stages, request: Request, most: int, *, guesses: bool = False) -> None:
        """With `guesses`, a task's age is enough to tell its end, so that only services have none."""
        self._state, self._stages, self._request, self._most = state, stages, request, most
        self._guesses = guesses
        self.endless: list[Allocation] = []  # Tasks in its way whose end cannot be told.

    def seconds_until_room(self, agents: Sequence[Agent], stride: int) -> float:
        """Return the wait for enough free slots, or infinity. `agents` has every `stride`-th that could have one."""
        request = self._request
        held = list({agent: None for hold in request.holds for agent in hold.agents})
        if sum(len(it.allocations) for it in held) <= self._most and (seconds := self._seconds_on(held, 1)) < inf:
            return seconds
        step = ceil(sum(len(agent.allocations) for agent in agents) / self._most) or 1
        has_sites = request.same is not None or request.distinct not in (None, HOSTNAME)
        if stride * step > 1 and request.is_gang and has_sites:
            return inf  # A sample says nothing of the values of an attribute.
        return self._seconds_on(agents[::step], stride * step)

    def seconds_until_quota(self, scope: Role, lacking: Vector) -> float:
        """Return the wait until the tasks below that role have given back the quota that is lacking, or infinity."""
        state, seconds = self._state, 0.0
        tasks = (task for client in state.clients.members(scope.mask) for task in client.allocations)
        ends = self._ends(islice(tasks, self._most))
        while lacking and seconds < inf:
            seconds, task = next(ends, (inf, None))
            lacking = state.vectors.beyond(lacking, task.plain + task.lent if task else 0)
        return seconds

    def _seconds_on(self, agents: Iterable[Agent], stride: int) -> float:
        placement = self._request.new_placement()
        changes = [(seconds, agent, slots) for agent in agents for seconds, slots in self._slots_over_time(agent)]
        for seconds, agent, slots in sorted(changes, key=itemgetter(0)):
            if placement.record(agent, slots).slots * stride >= self._request.at_once:
                return seconds
        return inf

    def _slots_over_time(self, agent: Agent) -> Iterator[tuple[float, int]]:
        request, fits = self._request, self._state.vectors.fits
        pool, size, slots = [agent.free], agent.free_size, 0
        for seconds, grant in [(0.0, None), *((0.0, it) for it in agent.offers), *self._ends(agent.allocations)]:
            if grant is not None:
                pool.append(grant.taken)
                size += grant.size
            if fits(request.need * (slots + 1), size):
                pool = [Resources.sum(pool)]
                slots = request.slot.count(self._stages.cut.usable(request.client, agent, pool[0]))
                yield seconds, slots
                if slots >= min(request.at_once, request.most_per_agent):
                    return

    def _ends(self, tasks: Iterable[Allocation]) -> Iterator[tuple[float, Allocation]]:
        """Yield the tasks whose end can be told, with the seconds until then, in that order."""
        ends, state = [], self._state
        for task in tasks:
            remaining = state.run_times.remaining(task)
            is_told = self._guesses or not remaining.is_overdue
            seconds = remaining.seconds if is_told else max(task.ends_by - state.time.now, 0.0)
            if task in state.ledger.preempted:
                ends.append((0.0, task))
            elif seconds < inf:
                ends.append((seconds, task))
            else:
                self.endless.append(task)
        return iter(sorted(ends, key=itemgetter(0)))
