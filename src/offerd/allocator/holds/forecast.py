"""When a request's slots will be free, judging by the tasks that are in the way."""

from collections import Counter
from collections.abc import Iterable, Sequence
from heapq import merge
from math import inf
from operator import attrgetter, itemgetter

import msgspec

from offerd.allocator.stages import Stages
from offerd.allocator.state import State
from offerd.allocator.state.records import Agent, Allocation, Grant, HeldAgent, Hold, Lack, Request, Role
from offerd.allocator.state.run_times import Remaining
from offerd.allocator.state.structures.vectors import Vector
from offerd.model.resources.algebra import Resources

FREE_NOW = -1.0  # A number of seconds within which not even a loan comes back.
_AT_ONCE = Remaining(0.0, 0.0, False)
_ending = attrgetter("grant", "remaining")


class _End(msgspec.Struct):
    wait: float  # Until this grant and all before it have ended.
    remaining: Remaining
    grant: Grant


class Forecaster:
    def __init__(self, state: State, stages: Stages) -> None:
        self._state, self._vectors, self._time, self._cut = state, state.vectors, state.time, stages.cut
        self._run_times = state.run_times

    def slots_within(self, request: Request, agent: Agent, seconds: float) -> int:
        """Return how many slots are expected to be free in that time, beside the holds that come first."""
        ends = [it for it in self._ends(request, agent) if it.wait <= seconds] if seconds >= 0 else []
        if not self._vectors.fits(request.need, size := agent.free_size + sum([it.grant.size for it in ends])):
            return 0
        return self._count(request, agent, size, ends)

    def capacity(self, request: Request, agent: Agent) -> int:
        """Return how many slots the agent would have if it were empty, beside the holds that come first."""
        return self._count(request, agent, agent.size, None)

    def gatherable(self, need: Vector, agent: Agent) -> Vector:
        """Return what is free, with all that `_ends` may let a hold for one such slot wait for."""
        fits, offered = self._vectors.fits, sum([it.size for it in agent.offers])
        return (
            agent.free_size + offered + sum([it.size for it in agent.allocations if it.lent or not fits(need, it.size)])
        )

    def forecast(self, request: Request, agent: Agent, held: HeldAgent) -> bool:
        """Fill in what `held` waits for. Return False if it is in vain, as a single slot's wait for a service is."""
        now, need, fits = self._time.now, request.need * held.slots, self._vectors.fits
        size = agent.free_size
        ends: list[_End] = []
        if not (fits(need, size) and self._count(request, agent, size, ends) >= held.slots):
            for end in self._ends(request, agent):
                ends.append(end)
                size += end.grant.size
                if fits(need, size) and self._count(request, agent, size, ends) >= held.slots:
                    break
            else:
                return False
        if ends and ends[-1].wait == inf and not request.is_gang:
            return False
        held.forecast_at, held.changes = now, agent.changes
        held.blockers = [end.grant for end in ends]
        held.lacking = self._vectors.beyond(need, agent.free_size)
        held.spare = self._vectors.least(self._vectors.beyond(size, need), agent.free_size)
        held.lack = Lack.NOTHING if not ends else Lack.TASKS if ends[-1].remaining is not _AT_ONCE else Lack.LOANS
        held.ready_at, held.doubt = (now + ends[-1].wait, ends[-1].remaining.doubt) if ends else (now, 0.0)
        last = self._last(map(_ending, ends), held.since)
        held.open_until, held.is_overdue = now + last.likely, last.is_overdue
        return True

    def forecast_quota(self, hold: Hold, scope: Role, lacking: Vector) -> None:
        """Fill in when a hold without agents will have quota."""
        ending = [(it, self._run_times.remaining(it)) for it in self._youngest(hold, scope, lacking) or ()]
        now, last = self._time.now, self._last(ending, hold.since)
        hold.ready_at = now + max([remaining.seconds for _, remaining in ending], default=0.0)
        hold.open_until, hold.is_overdue = now + last.likely, last.is_overdue

    def will_return(self, hold: Hold, scope: Role, lacking: Vector) -> bool:
        """Whether that much of the role's quota is in tasks that the hold may wait for with its agents.

        Under a limit, those are the backfilled ones. Otherwise the hold itself has displaced guaranteed work, which
        will take the place of any ordinary task that ends.
        """
        tasks = self._youngest(hold, scope, lacking)
        return tasks is not None and all(
            self._is_backfilled(it, hold.since)
            or (scope.parent is None and not self._run_times.remaining(it).is_overdue)
            for it in tasks
        )

    def _youngest(self, hold: Hold, scope: Role, lacking: Vector) -> list[Allocation] | None:
        """Return tasks that would give back what is lacking. Young ones are the least likely to be services."""
        spared = self._within_guarantee(hold, scope, lacking)
        clients = [it for role in scope.subtree() for it in role.own.clients if it.allocations and not it.mask & spared]
        by_client = [reversed(it.allocations) for it in sorted(clients, key=attrgetter("index"), reverse=True)]
        tasks = []
        for allocation in merge(*by_client, key=attrgetter("started"), reverse=True):
            if not lacking:
                break
            if (rest := self._vectors.beyond(lacking, allocation.plain)) != lacking:
                tasks.append(allocation)
                lacking = rest
        return None if lacking else tasks

    def _within_guarantee(self, hold: Hold, scope: Role, lacking: Vector) -> int:
        """Return the clients of other roles that will have no more than their guarantee, and so give nothing back."""
        state, mask, lanes = self._state, 0, self._vectors.lanes_of(lacking)
        claimed = Counter[Role]()
        for account, amount in state.holds.claims.items():
            for role in account.quota_path:
                claimed[role] += amount
        for role in state.quotas.with_quota.roles:
            is_other = role.guarantee and role.parent is scope and role not in hold.request.client.role.path
            if is_other and not self._vectors.beyond(role.consumed + claimed[role], role.guarantee) & lanes:
                mask |= role.mask
        return mask

    def _last(self, ending: Iterable[tuple[Grant, Remaining]], since: float) -> Remaining:
        """Return what is left of the task that backfill may count on to keep the holder waiting.

        A task that was backfilled does not count, or each wrong guess would let in the next. That bounds the holder's
        delay to one run of the backfilled tasks.
        """
        last = _AT_ONCE
        for grant, remaining in ending:
            is_later = remaining.likely > last.likely
            if is_later and isinstance(grant, Allocation) and not self._is_backfilled(grant, since):
                last = remaining
        return last

    def _is_backfilled(self, task: Allocation, since: float) -> bool:
        """Whether the task started during the hold, and has not turned out to be a service."""
        waited, most = task.started - since, self._state.settings.set_aside_timeout
        return waited > 0 and not self._run_times.has_outrun_all(task, min(waited, most))

    def _ends(self, request: Request, agent: Agent) -> list[_End]:
        """Return the agent's grants in the order in which they are expected to end."""
        takes_loans, fits = not request.preemptible, self._vectors.fits
        unanswered = Remaining(self._state.settings.allocation_interval, 0.0, False)
        grants: list[tuple[Remaining, Grant]] = [
            (_AT_ONCE if it.lent and takes_loans else unanswered, it) for it in agent.offers
        ]
        for it in reversed(agent.allocations):
            if it.lent and takes_loans:
                grants.append((_AT_ONCE, it))
            elif request.is_gang or not fits(request.need, it.size):
                # A task as large as the slot frees it whole, and fair order then decides without a hold.
                grants.append((self._run_times.remaining(it), it))
        grants.sort(key=itemgetter(0))
        ends, wait, doubtful, extra = [], 0.0, 0, -1.0
        for remaining, grant in grants:
            if remaining.doubt:  # The last of n uncertain tasks ends later than any one: by 1/2 + ... + 1/n deviations.
                doubtful += 1
                extra += 1 / doubtful
            if (seconds := remaining.seconds + remaining.doubt * extra) > wait:
                wait = seconds
            ends.append(_End(wait, remaining, grant))
        return ends

    def _count(self, request: Request, agent: Agent, size: Vector, ends: Sequence[_End] | None) -> int:
        """Return the slots in what is free after these ends, or after all with None. `size` is the vector of that."""
        binding = self._state.holds.binding(agent, request.client, request) if agent.holds else ()
        if agent.is_uniform and request.is_uniform:
            for hold in binding:
                size = self._vectors.beyond(size, hold.need * hold.agents[agent].slots)
            slots = self._vectors.times(request.need, size)
        else:
            pool = agent.total if ends is None else Resources.sum([agent.free, *(it.grant.taken for it in ends)])
            for hold in binding:
                pool -= self._cut.part_for(hold, agent, pool)
            slots = request.slot.count(self._cut.usable(request.client, agent, pool))
        return min(slots, request.most_per_agent)
