"""Listings."""

from collections.abc import Mapping, Sequence


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in (headings, *rows):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def format_quantities(quantities: Mapping[str, float]) -> str:
    return ";".join(f"{name}:{amount:.15g}" for name, amount in sorted(quantities.items())) or "-"
