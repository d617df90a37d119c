"""Rows of usage as a table, which `offerd usage` prints and the dashboard offers as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from offerd.model.listings.records import UsageRecord
from offerd.model.units import IN_MEGABYTES, in_order

_HEADINGS = {"cpus": "cpu", "gpus": "gpu", "mem": "mem_gb", "disk": "disk_gb"}  # These columns are always there.
# In many locales, a spreadsheet also starts a cell after a semicolon.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')


class UsageTable:
    def __init__(self, rows: Sequence[UsageRecord], by: Sequence[str]) -> None:
        self._rows, self._by = rows, by
        self._resources = in_order(_HEADINGS | {name: None for row in rows for name in row.hours})
        self.headings = [*by, *(f"{_HEADINGS.get(name, name)}_hours" for name in self._resources)]

    def names(self, row: UsageRecord) -> list[str]:
        return [getattr(row, name) for name in self._by]

    def amounts(self, hours: Mapping[str, float]) -> list[float]:
        return [hours.get(name, 0.0) / (1024 if name in IN_MEGABYTES else 1) for name in self._resources]

    def csv_lines(self) -> Iterator[str]:
        yield _line(map(_as_text, self.headings))
        for row in self._rows:
            amounts = (f"{it:.9f}".rstrip("0").rstrip(".") for it in self.amounts(row.hours))
            yield _line([*map(_as_text, self.names(row)), *amounts])


def _line(cells: Iterable[str]) -> str:
    csv.writer(line := io.StringIO(), lineterminator="\n").writerow(cells)
    return line.getvalue()


def _as_text(text: str) -> str:
    """A spreadsheet takes a cell for a formula by its first letter, unless an apostrophe comes first."""
    return _FORMULA.sub(r"\1'", text if text.isprintable() else repr(text)[1:-1])
