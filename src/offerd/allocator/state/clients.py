"""All clients, and masks that say which of them want offers and what they can use."""

from collections.abc import Iterator
from heapq import heappop, heappush

from offerd.allocator.state.records import Client


class Clients:
    def __init__(self) -> None:
        self.by_index: dict[int, Client] = {}
        self._spare_indexes: list[int] = []  # A heap: the lowest is reused first, so that masks stay short.
        self.to_rate: dict[Client, None] = {}  # Their place in fair order may have changed. The sorter empties it.

        # changes/frameworks.py
        self.offerable = 0  # Active, subscribed to the role, and not suppressed.
        self.gpu_capable = 0
        self.region_aware = 0
        self.borrowers = 0  # With REVOCABLE_RESOURCES.
        self.own_minimum = 0  # With a minimum offer size of their own.

        # changes/activity.py
        self.idle = 0  # Their framework has declined many offers in a row.
        self.goes_last = 0  # Their framework lost a contested offer, and has answered none since.
        self.wanting = 0  # They have not declined since they last subscribed, revived, requested or launched.

        # holds/granting.py. These are worked out again after `reconsider_holds`.
        self.refused = 0  # None of their requests can have another hold.
        self.capped = 0  # The same, because of their limit.
        self.quota_checked = 0
        self.short_of_quota = 0  # An offer of any agent may overtake them, even one that their slots do not fit.

        self.requesting = 0  # state/indexes.py: with an open request.
        self.has_many_offers = 0  # state/ledger.py: with at least `MANY_OFFERS` unanswered.

    def new_index(self) -> int:
        return heappop(self._spare_indexes) if self._spare_indexes else len(self.by_index)

    def update(self, client: Client) -> None:
        """Set the client's bits from its framework's subscription, suppressed roles and connection."""
        framework, role, bit = client.framework, client.role.name, client.mask
        subscription = framework.subscription
        offerable = framework.active and role in subscription.roles and role not in framework.suppressed_roles
        self.offerable = switched(self.offerable, bit, offerable)
        self.gpu_capable = switched(self.gpu_capable, bit, subscription.gpus)
        self.region_aware = switched(self.region_aware, bit, subscription.regions)
        self.borrowers = switched(self.borrowers, bit, subscription.revocable)
        self.own_minimum = switched(self.own_minimum, bit, role in subscription.minimums)

    def remove(self, client: Client) -> None:
        """Free the bit of a client that is not offerable or requesting. `update` resets the masks not cleared here."""
        others = ~client.mask
        self.idle &= others
        self.goes_last &= others
        self.wanting &= others
        self.refused &= others
        self.capped &= others
        self.quota_checked &= others
        del self.by_index[client.index]
        heappush(self._spare_indexes, client.index)

    def reconsider_holds(self) -> None:
        self.refused = self.capped = self.quota_checked = self.short_of_quota = 0

    def all_idle(self) -> bool:
        return not self.requesting and self.offerable & self.idle == self.offerable

    def with_demand(self) -> int:
        return without(self.offerable, self.idle) | self.requesting

    def members(self, mask: int) -> Iterator[Client]:
        while mask:
            client = self.by_index[mask.bit_length() - 1]
            mask ^= client.mask
            yield client


def switched(mask: int, bits: int, on: bool) -> int:
    return mask | bits if on else without(mask, bits)


def without(mask: int, bits: int) -> int:
    """Return `mask & ~bits`, without making a negative number as long as the longer of the two."""
    return mask ^ mask & bits if bits else mask
