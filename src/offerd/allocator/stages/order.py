"""Stage 2: which client gets the next offer.

Clients fall into four classes, and an earlier class always goes first:

1. those in a role with an unmet guarantee;
2. all others;
3. those in a role at its limit of cpus or mem;
4. those whose framework left an offer unanswered until it was rescinded for a rival, and has answered none since.

A client that fits class 4 is in it, whatever its role. Within a class, `drf.py` picks the client with the lowest share.
Within a role, a request of higher priority goes first.
"""

from collections.abc import Mapping

from offerd.allocator.stages.drf import DRFSorter
from offerd.allocator.state import State
from offerd.allocator.state.clients import without
from offerd.allocator.state.records import Client


class OrderStage:
    def __init__(self, state: State, sorter: DRFSorter) -> None:
        self._clients, self._sorter, self._priorities = state.clients, sorter, state.requests.priorities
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
        if clients.requesting or others:
            # A flat client's demand changes no share, so leaving it in the sorter's queues only saves time.
            others = without(others, at_limit) | clients.requesting & self._sorter.flat
        if self._below_guarantee.mask and (guaranteed := without(among & self._below_guarantee.mask, no_guarantee)):
            with_demand = below_limit | guaranteed | others
            return self._sorter.first(without(guaranteed, had_part) or guaranteed, with_demand), True
        among = below_limit or among
        return self._sorter.first(among, among | others), False

    def by_priority(
        self, first: Client, among: int, passed: Mapping[int, int], takers: int = 0
    ) -> tuple[Client, int] | None:
        """Return who has the turn that the role of `first` has won, and with requests of which priority.

        `passed` has, by priority, the clients whose requests have been tried. `takers` take plain offers, which have
        priority 0. Return None if none of the role's clients is left.
        """
        if (levels := self._priorities.get(first.role.own)) is None:
            return first, 0
        among, takers = among & first.role.own.mask, takers & first.role.own.mask
        for level in sorted([0, *levels], reverse=True):
            mask = without(among & levels[level].mask if level else among, passed.get(level, 0))
            if mask := mask if level else mask | takers:
                return self.first(mask, others=self._sorter.listed)[0], level
        return None
