"""Stage 2: which client gets the next offer.

Clients fall into four classes, and an earlier class always goes first:

1. those in a role with an unmet guarantee;
2. all others;
3. those in a role at its limit of cpus or mem;
4. those whose framework left an offer unanswered until it was rescinded for a rival, and has answered none since.

A client that fits class 4 is in it, whatever its role. Within a class, `drf.py` picks the client with the lowest share.
"""

from offerd.allocator.constants import MAX_EXACT_REQUESTERS
from offerd.allocator.stages.drf import DRFSorter
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Client


class OrderStage:
    def __init__(self, state: State, sorter: DRFSorter) -> None:
        self._clients, self._sorter = state.clients, sorter
        self._below_guarantee, self._at_limit = state.quotas.below_guarantee, state.quotas.at_limit

    def first(self, among: int, no_guarantee: int = 0, had_part: int = 0, others: int = 0) -> tuple[Client, bool]:
        """Return the first client of `among`, and whether it is first because of an unmet guarantee.

        `no_guarantee`: clients whose guarantee does not count here.
        `had_part`: clients that had their part of a parent's guarantee, and so let their siblings have theirs first.
        `others`: clients that cannot be chosen, but count as demand, which affects shares in a role tree.
        """
        clients, at_limit = self._clients, self._at_limit.mask
        if clients.goes_last:
            among = without(among, clients.goes_last) or among
        below_limit = without(among, at_limit) if at_limit else among
        if clients.requesting.bit_count() > MAX_EXACT_REQUESTERS:
            # With this many requesters, those in the sorter's queues count as demand even where their slots do not
            # fit. Taking them out and putting them back for each agent would cost milliseconds.
            others |= without(self._sorter.listed & clients.requesting, at_limit)
        if self._below_guarantee.mask and (guaranteed := without(among & self._below_guarantee.mask, no_guarantee)):
            with_demand = below_limit | guaranteed | others
            return self._sorter.first(without(guaranteed, had_part) or guaranteed, with_demand), True
        among = below_limit or among
        return self._sorter.first(among, among | others), False

    def is_ahead(self, one: Client, other: Client) -> bool:
        # Clients that had demand in the last round still count, so that nobody has to be rated again.
        return one is not other and self.first(one.mask | other.mask, others=self._sorter.listed)[0] is one
