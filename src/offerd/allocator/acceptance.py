"""The carrying out of one ACCEPT."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from offerd.allocator.desk import joined
from offerd.allocator.records import Holding, Offer
from offerd.model.errors import ConflictError
from offerd.model.operations import Conversion
from offerd.model.resources import Resources

if TYPE_CHECKING:
    from offerd.allocator.parts import Parts


class Acceptance:
    """Call `take` and `convert` in the order of the operations, and then `finish`, all without yielding."""

    __slots__ = ("_agent", "_changed", "_client", "_launched", "_parts", "_requested", "remaining")

    def __init__(self, parts: "Parts", offers: Sequence[Offer]) -> None:
        first = offers[0]
        self._parts, self._client, self._agent = parts, first.client, first.agent
        self._launched: list[Holding] = []
        self._changed = self._requested = False
        self.remaining = first.resources
        for offer in offers:
            parts.desk.close(offer)
            parts.contest.answered(offer)
            self._requested |= offer.request is not None
            if offer is not first:
                self.remaining = joined(self.remaining, offer.resources)

    def take(self, resources: Resources, owner: object) -> Holding:
        """For a task or an executor. Raises `ShortfallError`, and changes nothing, unless they remain."""
        if self._agent.plain:
            self.remaining -= resources
        else:
            shared = resources.filter(lambda kind: kind.shared)
            once = Resources({kind: kind.unit for kind in shared.scalars})
            self.remaining = self.remaining - (resources - shared + once) + once
        self._launched.append(holding := self._parts.ledger.hold(self._client, self._agent, resources, owner))
        return holding

    def convert(self, conversion: Conversion) -> None:
        """Raises `ConflictError`, and changes nothing, if what it consumes does not remain, or is in use or lent."""
        remaining = conversion.apply(self.remaining)
        if conversion.consumed not in self._agent.total:
            raise ConflictError(f"{conversion.consumed} is only lent, and cannot be changed")
        self._parts.fleet.convert_offered(self._agent, conversion)
        self.remaining, self._changed = remaining, True

    def finish(self, refuse_seconds: float) -> None:
        parts, client, agent, rest = self._parts, self._client, self._agent, self.remaining
        if self._launched:
            parts.ledger.count_use(client, self._launched, 1)
        taken, size, firm, lent = parts.ledger.weigh(agent, rest)
        parts.ledger.give_back(agent, taken, size, firm + lent)
        used = self._launched or self._changed
        if rest and (refuse_seconds or not used):
            parts.filters.add(client, agent, rest, refuse_seconds)
        if used:
            agent.turn = agent.next_turn
            parts.conduct.launched(client)
        else:
            parts.conduct.declined(client, self._requested)
        parts.agenda.returned(agent)
