"""Who goes first: unmet guarantees, then fair order, then roles at their limit, then those who sat on offers."""

from offerd.allocator.stages.drf import FairOrder
from offerd.allocator.state.clients import Demand, without
from offerd.allocator.state.quotas import Quotas
from offerd.allocator.state.records import Client

FEW_ASKERS = 16  # With more, to rate anew all whose slots fit one agent and not the next would cost milliseconds.


class Precedence:
    def __init__(self, demand: Demand, quotas: Quotas, order: FairOrder) -> None:
        self._demand, self._owed, self._capped, self._order = demand, quotas.owed, quotas.capped, order

    def first(self, field: int, no_claim: int = 0, later: int = 0, others: int = 0) -> tuple[Client, bool]:
        """The first of `field`, and whether that is by right of a guarantee.

        The guarantees of `no_claim` do not count, and those of `later` come after the rest. `others` have demand too.
        """
        if self._demand.last:
            field = without(field, self._demand.last) or field
        uncapped = without(field, self._capped.mask) if self._capped.mask else field
        if self._demand.asking.bit_count() > FEW_ASKERS:
            others |= without(self._order.listed & self._demand.asking, self._capped.mask)
        if self._owed.mask and (owed := without(field & self._owed.mask, no_claim)):
            return self._order.first(uncapped | owed | others, without(owed, later) or owed), True
        field = uncapped or field
        return self._order.first(field | others, field), False

    def win_ties(self, client: Client) -> None:
        """Until it, or another client in its roles, is next served."""
        for node in (client, client.role.own, *client.role.path):
            node.served = 0
        self._order.changed[client] = None

    def is_ahead(self, one: Client, other: Client) -> bool:
        """Whoever had demand at the last allocation still counts, so that nobody else has to be rated again."""
        return one is not other and self.first(one.mask | other.mask, others=self._order.listed)[0] is one
