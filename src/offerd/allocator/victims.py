"""Which loans to call in: offers first, then as few tasks as will do, youngest first."""

from collections.abc import Mapping
from typing import TypeVar

from offerd.allocator.lanes import Lanes, Packed
from offerd.allocator.records import Grant, Holding, Offer

G = TypeVar("G", bound=Grant)


def choose_victims(lanes: Lanes, lacking: Packed, gains: Mapping[Grant, Packed]) -> tuple[list[Offer], list[Holding]]:
    """`gains` has what each loan would free, youngest first."""
    offers, lacking = _enough(lanes, lacking, gains, Offer)
    holdings, uncovered = _enough(lanes, lacking, gains, Holding)
    total, kept = sum(gains[holding] for holding in holdings), []
    for holding in reversed(holdings):  # Spare those that a larger one, chosen after them, has made needless.
        if lanes.fits(lacking - uncovered, total - gains[holding]):
            total -= gains[holding]
        else:
            kept.append(holding)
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
