"""Which loans to call in: offers first, then as few tasks as will do, youngest first."""

from collections.abc import Iterable
from typing import TypeVar

from offerd.allocator.lanes import Lanes, Packed
from offerd.allocator.records import Grant, Holding, Offer

G = TypeVar("G", bound=Grant)


def choose_victims(lanes: Lanes, lacking: Packed, youngest_first: list[Grant]) -> tuple[list[Offer], list[Holding]]:
    offers, lacking = _enough(lanes, lacking, (loan for loan in youngest_first if isinstance(loan, Offer)))
    holdings, uncovered = _enough(lanes, lacking, (loan for loan in youngest_first if isinstance(loan, Holding)))
    total, kept = sum(holding.lent for holding in holdings), []
    for holding in reversed(holdings):  # Spare those that a larger one, chosen after them, has made needless.
        if lanes.fits(lacking - uncovered, total - holding.lent):
            total -= holding.lent
        else:
            kept.append(holding)
    return offers, kept[::-1]


def _enough(lanes: Lanes, lacking: Packed, loans: Iterable[G]) -> tuple[list[G], Packed]:
    """The first loans that cover what is lacking, and what they leave uncovered."""
    chosen = []
    for loan in loans:
        if not lacking:
            break
        if (rest := lanes.beyond(lacking, loan.lent)) != lacking:
            chosen.append(loan)
            lacking = rest
    return chosen, lacking
