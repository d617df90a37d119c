"""An ACCEPT turns offers into allocations, and frees the rest."""

from collections.abc import Sequence
from math import inf

from offerd.allocator.changes import Changes
from offerd.allocator.stages import Stages
from offerd.allocator.stages.commit import merge_offered
from offerd.allocator.state import State
from offerd.allocator.state.records import Allocation, Offer, Request
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import Draft, Resources
from offerd.model.resources.operations import Conversion


class Acceptance:
    """One ACCEPT. Call `take` and `convert` in the order of its operations, and then `finish` or `keep_rest`.

    The ledger adds up only after one of those two, or between `pause` and `resume`. While paused, what remains is
    neither offered nor rescinded, but the ACCEPT is cancelled if its agent changes or its framework leaves the role.
    """

    __slots__ = (
        *("_changes", "_is_used", "_launched", "_lent", "_plain", "_size", "_stages", "_state", "_total"),
        *("_request", "agent", "client", "rest", "time_limit"),
    )

    def __init__(self, state: State, stages: Stages, changes: Changes, offers: Sequence[Offer]) -> None:
        first = offers[0]
        self._state, self._stages, self._changes = state, stages, changes
        self.client, self.agent = first.client, first.agent
        self._launched: list[Allocation] = []  # Not yet counted in the ledger.
        self._total: Draft | None = None
        self._is_used = False
        self._request: Request | None = None  # One that the offers answer.
        self.rest = Draft(first.resources)
        self._size, self._plain, self._lent = first.size, first.plain, first.lent  # `rest` and `_launched` together.
        # The longest that its tasks may run, by the role's maximum and the requests that the offers answer.
        self.time_limit = state.run_times.maximum(first.client.role.name)
        for offer in offers:
            stages.commit.close(offer)
            changes.offer_timeouts.answered(offer)
            if offer.time_limit < self.time_limit:
                self.time_limit = offer.time_limit
            self._request = offer.request or self._request
            if offer is not first:
                self.rest = Draft(merge_offered(self.remaining, offer.resources))
                self._size += offer.size
                self._plain += offer.plain
                self._lent += offer.lent

    @property
    def remaining(self) -> Resources:
        return self.rest.resources()

    @property
    def total(self) -> Draft:
        """The agent's total, with the operations so far applied."""
        if self._total is None:
            self._total = Draft(self.agent.total)
        return self._total

    def take(self, resources: Resources, owner: object, time_limit: float = inf) -> Allocation:
        """Allocate resources to a task or an executor. Raise `ShortfallError` and change nothing unless they remain."""
        if self.agent.all_plain:
            self.rest.change(resources)
        else:
            shared = resources.filter(lambda kind: kind.shared)
            once = self.agent.volumes.as_created(Resources({kind: kind.unit for kind in shared.scalars}))
            self.rest.change(resources - shared + once, once)
        self._launched.append(allocation := self._state.ledger.allocate(self.client, self.agent, resources, owner))
        self._state.run_times.started(allocation, 0.0, time_limit if time_limit < self.time_limit else self.time_limit)
        if self._request is not None and self._request.spread is not None:
            self._state.ledger.note_spread(allocation, self._request.name or "")
        return allocation

    def convert(self, conversion: Conversion) -> None:
        """Raise `ConflictError` and change nothing if what the operation consumes is gone, in use or lent."""
        self.rest.require(conversion.consumed)
        if conversion.consumed not in self.total:
            raise ConflictError(f"{conversion.consumed} is only lent, and cannot be changed")
        self._changes.agents.convert(self.agent, conversion, self.total)
        self.rest.change(*conversion)
        (size, plain), (new_size, new_plain) = map(self._state.vectors.measure, conversion)
        self._size += new_size - size
        self._plain += new_plain - plain
        self._is_used = True

    def pause(self) -> None:
        for allocation in self._launched:
            self._size -= allocation.size
            self._plain -= allocation.plain
            self._lent -= allocation.lent
        self._count_changes()
        self._state.ledger.set_paused(self, True, self._size, self._plain, self._lent)

    def resume(self) -> bool:
        """Return False if the ACCEPT was cancelled, and what remained has been freed."""
        if self not in self._state.ledger.paused:
            return False
        self._state.ledger.set_paused(self, False, self._size, self._plain, self._lent)
        return True

    def cancel(self) -> None:
        if self.resume():
            self._free_rest()

    def finish(self, refuse_seconds: float) -> None:
        client, agent = self.client, self.agent
        rest = self._free_rest()
        if rest and (refuse_seconds or not self._is_used) and client.framework.active:
            self._state.filters.add(client, agent, rest, refuse_seconds)
        if self._is_used:
            self._stages.idle_turns.launched(agent)
            self._changes.activity.launched(client)
        else:
            self._changes.activity.declined(client, self._request is not None)

    def keep_rest(self) -> Offer | None:
        """Like `finish`, but what remains stays on offer to the framework, without a new OFFERS event."""
        if not (self.remaining and self.client.framework.active):
            self.finish(0)
            return None
        self._is_used = True
        self.finish(0)
        return self._stages.commit.offer_silently(self.client, self.agent, self.remaining, self.time_limit)

    def _count_changes(self) -> None:
        if self._total is not None:
            self._changes.agents.end_conversions(self.agent, self._total)
            self._total = None
        if self._launched:
            self._state.ledger.count_use(self.client, self._launched, 1)
            self._launched, self._is_used = [], True

    def _free_rest(self) -> Resources:
        ledger, agent, rest = self._state.ledger, self.agent, self.rest.resources()
        self._count_changes()
        if self._request is not None and not rest and agent.merge_until == inf and not (agent.holds or agent.overdrawn):
            return rest  # The answer was used up, which changes nothing for anybody else on this agent.
        taken, size, plain, lent = ledger.measure_grant(agent, rest)
        ledger.add_to_free(agent, taken, size, plain + lent)
        self._state.queue.offer_returned(agent)
        return rest
