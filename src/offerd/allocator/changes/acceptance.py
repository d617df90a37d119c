"""The carrying out of one ACCEPT."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from offerd.allocator.stages.commit import joined
from offerd.allocator.state.records import Allocation, Offer
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import Draft, Resources
from offerd.model.resources.operations import Conversion

if TYPE_CHECKING:
    from offerd.allocator.loop import Parts


class Acceptance:
    """Call `take` and `convert` in the order of the operations, and then `finish` or `keep_rest`.

    The books only add up after those, or between `pause` and `resume`. While it is paused, what remains is neither
    offered nor rescinded, but it is cancelled if its agent is withdrawn or its framework leaves the role.
    """

    __slots__ = (
        *("_firm", "_is_used", "_launched", "_lent", "_parts", "_requested", "_size", "_total"),
        *("agent", "client", "rest"),
    )

    def __init__(self, parts: "Parts", offers: Sequence[Offer]) -> None:
        first = offers[0]
        self._parts, self.client, self.agent = parts, first.client, first.agent
        self._launched: list[Allocation] = []  # Not yet counted.
        self._total: Draft | None = None  # The agent's, once an operation has changed it.
        self._is_used = self._requested = False
        self._size, self._firm, self._lent = first.size, first.firm, first.lent  # Of the rest and `_launched`.
        self.rest = Draft(first.resources)
        for offer in offers:
            parts.desk.close(offer)
            parts.contest.answered(offer)
            self._requested |= offer.request is not None
            if offer is not first:
                self.rest = Draft(joined(self.remaining, offer.resources))
                self._size += offer.size
                self._firm += offer.firm
                self._lent += offer.lent

    @property
    def remaining(self) -> Resources:
        return self.rest.resources()

    @property
    def total(self) -> Draft:
        """The agent's, with the operations so far."""
        if self._total is None:
            self._total = Draft(self.agent.total)
        return self._total

    def take(self, resources: Resources, owner: object) -> Allocation:
        """For a task or an executor. Raises `ShortfallError`, and changes nothing, unless they remain."""
        if self.agent.all_plain:
            self.rest.change(resources)
        else:
            shared = resources.filter(lambda kind: kind.shared)
            once = self.agent.volumes.as_created(Resources({kind: kind.unit for kind in shared.scalars}))
            self.rest.change(resources - shared + once, once)
        self._launched.append(allocation := self._parts.ledger.hold(self.client, self.agent, resources, owner))
        return allocation

    def convert(self, conversion: Conversion) -> None:
        """Raises `ConflictError`, and changes nothing, if what it consumes does not remain, or is in use or lent."""
        self.rest.require(conversion.consumed)
        if conversion.consumed not in self.total:
            raise ConflictError(f"{conversion.consumed} is only lent, and cannot be changed")
        self._parts.fleet.convert(self.agent, conversion, self.total)
        self.rest.change(*conversion)
        (size, firm), (new_size, new_firm) = map(self._parts.lanes.measure, conversion)
        self._size += new_size - size
        self._firm += new_firm - firm
        self._is_used = True

    def pause(self) -> None:
        for allocation in self._launched:
            self._size -= allocation.size
            self._firm -= allocation.firm
            self._lent -= allocation.lent
        self._count_changes()
        self._parts.ledger.count_accepted(self.client, self._size, self._firm, self._lent, 1)
        self._parts.ledger.paused[self] = None

    def resume(self) -> bool:
        """False if it was cancelled, and what remained has been given back."""
        if self not in self._parts.ledger.paused:
            return False
        del self._parts.ledger.paused[self]
        self._parts.ledger.count_accepted(self.client, self._size, self._firm, self._lent, -1)
        return True

    def cancel(self) -> None:
        if self.resume():
            self._give_back()

    def finish(self, refuse_seconds: float) -> None:
        parts, client, agent = self._parts, self.client, self.agent
        rest = self._give_back()
        if rest and (refuse_seconds or not self._is_used) and client.framework.active:
            parts.filters.add(client, agent, rest, refuse_seconds)
        if self._is_used:
            agent.turn = agent.next_turn
            parts.conduct.launched(client)
        else:
            parts.conduct.declined(client, self._requested)

    def keep_rest(self) -> Offer | None:
        """`finish`, but what remains stays on offer to the framework, which is not told of that."""
        if not (self.remaining and self.client.framework.active):
            self.finish(0)
            return None
        self._is_used = True
        self.finish(0)
        return self._parts.desk.make_unannounced(self.client, self.agent, self.remaining)

    def _count_changes(self) -> None:
        if self._total is not None:
            self._parts.fleet.end_conversions(self.agent, self._total)
            self._total = None
        if self._launched:
            self._parts.ledger.count_use(self.client, self._launched, 1)
            self._launched, self._is_used = [], True

    def _give_back(self) -> Resources:
        parts, agent, rest = self._parts, self.agent, self.rest.resources()
        self._count_changes()
        taken, size, firm, lent = parts.ledger.weigh(agent, rest)
        parts.ledger.give_back(agent, taken, size, firm + lent)
        parts.agenda.returned(agent)
        return rest
