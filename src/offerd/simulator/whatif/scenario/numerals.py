"""Numbers as spreadsheets write them: `1,5`, `1.024,5`, `1,024.5` and `1 024`."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property

_NUMERAL = re.compile(r"\+?(\d[\d.,'\u2019\s]*\d)([eE][-+]?\d+|\s*[a-zA-Z]*)")
_SPACES = re.compile(r"['\u2019\s](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # The mark could be for thousands or for decimals.
_FORMS = {
    mark: re.compile(rf"(\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


class NumberFormat:
    """Reads the numbers of one file. Where `1,024` is ambiguous, the scenario decides, or else the other numbers do."""

    def __init__(self, mark: str | None, usual_mark: str | None, cells: Callable[[], Iterable[str]]) -> None:
        self._given, self._usual, self._cells = mark, usual_mark, cells

    def plain(self, cell: str) -> str:
        """Rewrite a number with a decimal point and no marks between thousands. Other text is returned as it is."""
        if cell.isdigit() or not (match := _NUMERAL.fullmatch(cell)):
            return cell
        digits = _SPACES.sub("", match[1])
        if _AMBIGUOUS.fullmatch(digits):
            mark = self._given or self._mark_in_file or (self._usual if self._usual and self._usual in digits else None)
            if mark is None:
                raise ValueError('the mark could be for decimals or thousands: set decimal = "," or "." in [[traces]]')
        elif (mark := _mark_of(digits)) is None:
            return cell
        return digits.replace("," if mark == "." else ".", "").replace(",", ".") + match[2]

    @cached_property
    def _mark_in_file(self) -> str | None:
        numerals = (_SPACES.sub("", match[1]) for cell in self._cells() if (match := _NUMERAL.fullmatch(cell)))
        marks = {_mark_of(it) for it in numerals if not (it.isdigit() or _AMBIGUOUS.fullmatch(it))} - {None}
        return marks.pop() if len(marks) == 1 else None


def _mark_of(digits: str) -> str | None:
    return next((mark for mark, form in _FORMS.items() if form.fullmatch(digits)), None)
