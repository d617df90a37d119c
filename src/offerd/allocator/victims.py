"""Which loans to call in: offers first, then as few tasks as will do, youngest first."""

from collections.abc import Mapping
from typing import TypeVar

from offerd.allocator.state.records import Allocation, Grant, Offer
from offerd.allocator.state.vectors import Lanes, Packed

G = TypeVar("G", bound=Grant)


def choose_victims(
    lanes: Lanes, lacking: Packed, gains: Mapping[Grant, Packed]
) -> tuple[list[Offer], list[Allocation]]:
    """`gains` has what each loan would free, youngest first."""
    offers, lacking = _enough(lanes, lacking, gains, Offer)
    allocations, uncovered = _enough(lanes, lacking, gains, Allocation)
    total, kept = sum(gains[allocation] for allocation in allocations), []
    for allocation in reversed(allocations):  # Spare those that a larger one, chosen after them, has made needless.
        if lanes.fits(lacking - uncovered, total - gains[allocation]):
            total -= gains[allocation]
        else:
            kept.append(allocation)
    return offers, kept[::-1]


def _enough(lanes: Lanes, lacking: Packed, gains: Mapping[Grant, Packed], sort: type[G]) -> tuple[list[G], Packed]:
    """The first loans of this sort that cover what is lacking, and what they leave uncovered."""
    chosen = []
    for loan, gain in gains.items():
        if not lacking:
            break
        if isinstance(loan, sort) and (rest := lanes.beyond(lacking, gain)) != lacking:
            chosen.append(loan)
            lacking = rest
    return chosen, lacking
