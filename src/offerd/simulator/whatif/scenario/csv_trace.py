"""Traces in CSV, with the many headers, delimiters and date formats that programs and spreadsheets write."""

import csv
import difflib
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from offerd.model.errors import InvalidError
from offerd.model.parsers import choice
from offerd.model.roles import validate_role
from offerd.model.units import parse_time
from offerd.simulator.whatif.model import TraceRow
from offerd.simulator.whatif.scenario import values
from offerd.simulator.whatif.scenario.section import Section
from offerd.simulator.whatif.scenario.workloads import RESOURCES

KEYS = ("columns", "decimal", "date_format")
HEADER_LINES = 30  # How far to look for the header, since titles and comments may come before it.
DELIMITERS = ",;\t|"

_REQUIRED = ("submit", "duration")
_ALIASES = {
    **dict.fromkeys(("submit_time", "submitted", "arrival", "arrival_time"), "submit"),
    **dict.fromkeys(("runtime", "run_time", "elapsed"), "duration"),
    "cpu": "cpus",
    "gpu": "gpus",
    "memory": "mem",
    "count": "tasks",
}
_UNIT = re.compile(r"(.+)_(ms|s|secs?|seconds|mins?|minutes|h|hrs?|hours|days|[kmgt]i?b|bytes)")
_BARE_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")
_DATE = re.compile(r"\d{4}([-/])\d\d\1\d\d")
_LOCAL_DATE = re.compile(r"\d{1,2}[-/.]\d{1,2}[-/.]\d{2,4}\b")
_NUMERAL = re.compile(r"\+?(\d[\d.,'\u2019\s]*\d)([eE][-+]?\d+|\s*[a-zA-Z]*)")
_SPACES = re.compile(r"['\u2019\s](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # The mark could be for thousands or for decimals.
_FORMS = {
    mark: re.compile(rf"(\d+|[1-9]\d{{0,2}}(?:[{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


def _submit_time(text: str, date_format: str = "") -> float:
    if not (date_format or _DATE.match(text) or _LOCAL_DATE.match(text)):
        return parse_time(text)
    try:
        if date_format:
            moment = datetime.strptime(text, date_format)
        else:
            moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
    except (ValueError, re.error):
        usual = 'such as 2026-03-31 14:05:00 (for others, put date_format = "%d/%m/%Y %H:%M" in [[traces]])'
        raise ValueError(f"expected a date {f'of the form {date_format}' if date_format else usual}") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


_NUMBERS: dict[str, Callable[[str], Any]] = {
    "submit": _submit_time,
    "duration": parse_time,
    "tasks": lambda text: values.task_count(re.sub(r"\.0+$", "", text)),
}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "role": lambda text: validate_role(values.name(text)),
    "framework": values.name,
    "gang": values.yes_or_no,
    "constraints": values.constraints,
    "one_per": values.name,
    "same": values.name,
}


@dataclass(frozen=True)
class _Column:
    index: int
    heading: str
    name: str
    unit: str  # From the heading, for the numbers that have no unit of their own.


def read_rows(
    section: Section, file: Path, text: str, resources: Collection[str], notes: list[str]
) -> Iterator[TraceRow]:
    resources = dict.fromkeys([*RESOURCES, *resources])
    known = [*_NUMBERS, *_TEXTS, *resources]
    renamed = section.section("columns").allow(*known)
    names = {_normalized(name): name for name in known} | _ALIASES
    names = {heading: name for heading, name in names.items() if name not in renamed}
    names |= {_normalized(renamed.parse(name, heading, str)): name for name, heading in renamed.table.items()}
    delimiter, header_line, header = _find_header(file, text, names)
    ignored = {_normalized(heading) for heading in section.each("ignore", str)}
    columns = _columns(file, header, names, ignored, notes)

    def records() -> Iterator[tuple[int, list[str]]]:
        return (it for it in _records(file, text, delimiter) if it[0] > header_line and it[1] != header)

    counted = [column.index for column in columns if column.name not in _TEXTS]
    number_format = _NumberFormat(
        section.get("decimal", choice(".", ",")),
        "." if delimiter == "," else None,
        lambda: (cells[index] for _, cells in records() for index in counted if index < len(cells)),
    )
    parsers = {column.name: partial(_read_cell, column, number_format) for column in columns}
    if date_format := section.get("date_format", str):
        parsers["submit"] = partial(_submit_time, date_format=date_format)
    readers = [(column, lru_cache(4096)(parsers[column.name])) for column in columns]
    odd_quotes = text.count('"') % 2
    for line, cells in records():
        if odd_quotes and "\n" in cells[-1]:
            raise InvalidError(f"{file}, line {line}: a quote is not closed. Close it, or remove it.")
        if len(cells) > len(header):
            remedy = f"Put quotes around a cell that holds {delimiter!r}."
            raise InvalidError(
                f"{file}, line {line}: it has {len(cells)} cells, and the header {len(header)}. {remedy}"
            )
        fields: dict[str, Any] = {}
        for column, read in readers:
            cell = cells[column.index] if column.index < len(cells) else ""
            try:
                if cell:
                    fields[column.name] = read(cell)
                elif column.name in _REQUIRED:
                    raise InvalidError("it is empty. Fill it in, or remove the line")
            except (ValueError, InvalidError) as error:
                problem = f"{error}, not {cell[:60]!r}" if isinstance(error, ValueError) else str(error).rstrip(".")
                raise InvalidError(f"{file}, line {line}, column {column.heading!r}: {problem}.") from None
        sizes = {"cpus": 1} | {name: fields.pop(name) for name in resources if name in fields}
        yield TraceRow(line, sizes=sizes, **fields)


def _read_cell(column: _Column, number_format: "_NumberFormat", cell: str) -> Any:
    if column.name in _TEXTS:
        return _TEXTS[column.name](cell)
    text = number_format.plain(cell)
    if column.unit and _BARE_NUMBER.fullmatch(text):
        text = f"{Decimal(text):f}{column.unit}"
    return (_NUMBERS.get(column.name) or values.size_of(column.name))(text)


def _records(file: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its line number, but no comments, empty rows, or empty cells at the end of a row."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            while cells and not cells[-1].strip("\x1a"):
                cells.pop()
            if cells and not cells[0].startswith("#"):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidError(f"{file}, line {line}: {error}. Look for a quote that is not closed.") from None


def _normalized(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def _read_heading(heading: str, names: dict[str, str]) -> tuple[str, str]:
    """Return the name and the unit of a column such as `Memory (GB)`."""
    if (plain := _normalized(heading)) in names:
        with_unit = _UNIT.fullmatch(plain) if plain != _normalized(names[plain]) else None
        return names[plain], with_unit[2].replace("bytes", "b") if with_unit else ""
    if (with_unit := _UNIT.fullmatch(plain)) and with_unit[1] in names:
        return names[with_unit[1]], with_unit[2].replace("bytes", "b")
    return "", ""


def _find_header(file: Path, text: str, names: dict[str, str]) -> tuple[str, int, list[str]]:
    def score(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        return sum(bool(_read_heading(cell, names)[0]) for cell in candidate[2]), -candidate[1]

    top = text[: 2**16]
    candidates = [(it, *record) for it in DELIMITERS for record in islice(_records(file, top, it), HEADER_LINES)]
    if not candidates:
        raise InvalidError(f"{file}: it is empty. A trace begins with a header such as submit,duration,role,cpus,mem.")
    _, line, header = best = max(candidates, key=score)
    for name in _REQUIRED:
        if name not in (_read_heading(cell, names)[0] for cell in header):
            likely = difflib.get_close_matches(name, header, n=1)
            remedy = f'Rename one, or say which it is in [[traces]]: columns = {{ {name} = "..." }}.'
            found = f"Is it {likely[0]!r}?" if likely else f"The header is {', '.join(header)[:200]!r}."
            raise InvalidError(f"{file}, line {line}: there is no column {name!r}. {found} {remedy}")
    return best


def _columns(
    file: Path, header: list[str], names: dict[str, str], ignored: Collection[str], notes: list[str]
) -> list[_Column]:
    columns: dict[str, _Column] = {}
    unknown = []
    for index, heading in enumerate(header):
        name, unit = _read_heading(heading, names)
        if not heading or (name not in _REQUIRED and (_normalized(heading) in ignored or name in ignored)):
            continue
        if name in columns:
            raise InvalidError(
                f"{file}: columns {columns[name].heading!r} and {heading!r} are both {name}. Rename one."
            )
        if name:
            columns[name] = _Column(index, heading, name, unit)
        else:
            unknown.append(heading)
    # A column `name` is common, and is no misspelling of `same`.
    absent = [heading for heading, name in names.items() if name not in columns and name != "same"]
    for heading in unknown:
        if likely := difflib.get_close_matches(_normalized(heading), absent, n=1, cutoff=0.75):
            remedy = f"Rename it, or add ignore = [{heading!r}] to [[traces]]."
            raise InvalidError(f"{file}: unknown column {heading!r}. Did you mean {names[likely[0]]!r}? {remedy}")
    if unknown:
        notes.append(f"{file.name}: these columns are not read: {', '.join(map(repr, unknown))}.")
    return list(columns.values())


class _NumberFormat:
    """Reads numbers as spreadsheets write them: `1,5`, `1.024,5`, `1,024.5` and `1 024`.

    Where one such as `1,024` is ambiguous, the scenario decides, or else the file's other numbers do.
    """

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
