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
from offerd.allocator.state.records import Client, Round

SKIPS_PER_COST = 16  # As round.py counts it. A pick among a few of 10,000 clients may pass over all the rest.


class OrderStage:
    def __init__(self, state: State, sorter: DRFSorter) -> None:
        self._clients, self._sorter, self._priorities = state.clients, sorter, state.requests.priorities
        self._below_guarantee, self._at_limit = state.quotas.below_guarantee, state.quotas.at_limit

    def first(self, among: int, others: int = 0) -> Client:
        """Return the first client of `among`. `others` cannot be chosen, but count as demand in a role tree."""
        among, with_demand, _ = self._earliest_class(among, others, 0, 0)
        return self._sorter.first(among, with_demand)

    def first_in(self, round: Round, among: int) -> tuple[Client, bool]:
        """Return who is first of `among` in that round, and whether that is because of an unmet guarantee."""
        among, with_demand, by_guarantee = self._earliest_class(among, round.demand, round.no_guarantee, round.had_part)
        skipped = self._sorter.skipped
        client = self._sorter.first(among, with_demand)
        if self._sorter.is_large:
            round.cost += (self._sorter.skipped - skipped) // SKIPS_PER_COST
        return client, by_guarantee

    def is_ready(self, among: int, others: int, no_guarantee: int = 0) -> bool:
        """Whether such a pick from a large sorter is quick. If not, the slice must end for it to catch up."""
        if (among | others).bit_count() == 1:
            return True
        return self._sorter.is_ready(self._earliest_class(among, others, no_guarantee, 0)[1])

    def _earliest_class(self, among: int, others: int, no_guarantee: int, had_part: int) -> tuple[int, int, bool]:
        """Return those of `among` in the earliest class, all who have demand, and whether it is the first class.

        `no_guarantee`: clients whose guarantee does not count here.
        `had_part`: clients that had their part of a parent's guarantee, and so let their siblings have theirs first.
        """
        clients, at_limit = self._clients, self._at_limit.mask
        if clients.goes_last:
            among = without(among, clients.goes_last) or among
            # Whoever has left an offer unanswered shows demand only by a request.
            others = without(others, without(clients.goes_last, clients.requesting))
        below_limit = without(among, at_limit) if at_limit else among
        if clients.requesting or others:
            # A flat client's demand changes no share, so leaving it in the sorter's queues only saves time.
            others = without(others, at_limit) | clients.requesting & self._sorter.flat
        if self._below_guarantee.mask and (guaranteed := without(among & self._below_guarantee.mask, no_guarantee)):
            return without(guaranteed, had_part) or guaranteed, below_limit | guaranteed | others, True
        among = below_limit or among
        return among, among | others, False

    def by_priority(
        self, first: Client, among: int, passed: Mapping[int, int], takers: int = 0
    ) -> tuple[Client, int] | None:
        """Return who has the turn that the role of `first` has won, and with requests of which priority.

        `passed` has, by priority, the clients whose requests have been tried. `takers` take ordinary offers, which
        have priority 0. Return None if none of the role's clients is left.
        """
        if (levels := self._priorities.get(first.role.own)) is None:
            return first, 0
        among, takers = among & first.role.own.mask, takers & first.role.own.mask
        for level in sorted([0, *levels], reverse=True):
            mask = without(among & levels[level].mask if level else among, passed.get(level, 0))
            if mask := mask if level else mask | takers:
                return self.first(mask, self._sorter.listed), level
        return None
