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
from math import inf
from pathlib import Path
from typing import Any

from offerd.model.errors import InvalidError
from offerd.model.parsers import choice
from offerd.model.roles import validate_role
from offerd.model.units import parse_priority, parse_time
from offerd.simulator.whatif.model import TraceRow
from offerd.simulator.whatif.scenario import exports, values
from offerd.simulator.whatif.scenario.section import Section
from offerd.simulator.whatif.scenario.workloads import RESOURCES

KEYS = ("columns", "decimal", "date_format")
HEADER_LINES = 30  # How far to look for the header, since titles and comments may come before it.
DELIMITERS = ",;\t| "

_REQUIRED = {"submit": "start", "duration": "end"}  # Each with the column that can stand in for it.
_ALIASES = {
    **dict.fromkeys(("submit_time", "submitted", "arrival", "arrival_time"), "submit"),
    **dict.fromkeys(("runtime", "run_time", "elapsed"), "duration"),
    "cpu": "cpus",
    "gpu": "gpus",
    "memory": "mem",
    "count": "tasks",
}
_UNIT = re.compile(
    r"(.+)_(ms|s|secs?|seconds|mins?|minutes|h|hrs?|hours|days|[kmgt]i?b|[kmgt]i|bytes|m|milli|millicores)"
)
_SPELLINGS = {"bytes": "b", "milli": "m", "millicores": "m"}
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
    "start": _submit_time,
    "end": _submit_time,
    "duration": parse_time,
    "time_limit": lambda text: values.time_limit(text) if text.strip("0:") else inf,
    "priority": parse_priority,
    "tasks": lambda text: values.task_count(re.sub(r"\.0+$", "", text)),
}
_TEXTS: dict[str, Callable[[str], Any]] = {
    "role": lambda text: validate_role(values.name(text)),
    "framework": values.name,
    "gang": values.yes_or_no,
    "constraints": values.constraints,
    "one_per": values.name,
    "same": values.name,
    "spread": values.name,
    "preemptible": values.yes_or_no,
    "tres": exports.tres,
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
    known = [name for name in (*_NUMBERS, *_TEXTS, *resources) if name != "tres"]
    renamed = section.section("columns").allow(*known)
    names = {_normalized(name): name for name in known if name not in ("start", "end")} | _ALIASES
    names = {heading: name for heading, name in names.items() if name not in renamed}
    names |= {_normalized(renamed.parse(name, heading, str)): name for name, heading in renamed.table.items()}
    text = exports.with_tabs(text)
    delimiter, header_line, header = _find_header(file, text, names)
    ignored = {_normalized(heading) for heading in section.each("ignore", str)}
    if is_sacct := exports.is_sacct([_normalized(heading) for heading in header]):
        names = {it: name for it, name in names.items() if it not in exports.NOT_OURS_IN_SACCT or name in renamed}
    columns = _columns(file, header, names, ignored, notes, is_sacct)
    is_export = is_sacct or any(_normalized(column.heading) in exports.HEADINGS for column in columns)
    completer = exports.Completer({column.name for column in columns}, is_export)
    of_steps = [column for column in columns if column.name in exports.ONLY_IN_SACCT]
    columns = [column for column in columns if column not in of_steps]

    def records() -> Iterator[tuple[int, list[str]]]:
        return (it for it in _records(file, text, delimiter) if it[0] > header_line and it[1] != header)

    counted = [column.index for column in columns if column.name not in _TEXTS]
    number_format = _NumberFormat(
        section.get("decimal", choice(".", ",")),
        "." if delimiter == "," else None,
        lambda: (cells[index] for _, cells in records() for index in counted if index < len(cells)),
    )
    parsers = {column.name: partial(_read_cell, column, number_format, is_sacct) for column in columns}
    if date_format := section.get("date_format", str):
        parsers |= dict.fromkeys(("submit", "start", "end"), partial(_submit_time, date_format=date_format))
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
        cells += [""] * (len(header) - len(cells))
        if of_steps and completer.is_step({column.name: cells[column.index] for column in of_steps}):
            continue
        fields: dict[str, Any] = {}
        for column, read in readers:
            cell = cells[column.index]
            try:
                if cell and not (is_export and cell.lower() in exports.UNKNOWN):
                    fields[column.name] = read(cell)
                elif column.name in _REQUIRED and not is_export:
                    raise InvalidError("it is empty. Fill it in, or remove the line")
            except (ValueError, InvalidError) as error:
                problem = f"{error}, not {cell[:60]!r}" if isinstance(error, ValueError) else str(error).rstrip(".")
                raise InvalidError(f"{file}, line {line}, column {column.heading!r}: {problem}.") from None
        if completer.complete(fields):
            sizes = {"cpus": 1} | {name: fields.pop(name) for name in resources if name in fields}
            terms = {name: fields.pop(name) for name in values.TERMS if name in fields}
            yield TraceRow(line, sizes=sizes, terms=terms, **fields)
    notes += [f"{file.name}: {note}" for note in completer.notes()]


def _read_cell(column: _Column, number_format: "_NumberFormat", is_sacct: bool, cell: str) -> Any:
    if column.name in _TEXTS:
        return _TEXTS[column.name](cell)
    text = number_format.plain(cell)
    if column.unit and _BARE_NUMBER.fullmatch(text):
        text = f"{Decimal(text):f}{column.unit}"
    elif column.name in ("duration", "time_limit") and (is_sacct or _normalized(column.heading) == "elapsed"):
        text = exports.with_hours(text)
    return (_NUMBERS.get(column.name) or exports.PARSERS.get(column.name) or values.size_of(column.name))(text)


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
    with_unit = _UNIT.fullmatch(plain := _normalized(heading))
    unit = _SPELLINGS.get(with_unit[2], with_unit[2]) if with_unit else ""
    if plain in names:
        return names[plain], "" if plain == _normalized(names[plain]) else exports.UNITS.get(plain, unit)
    # A pod's `gpu_milli` is not its GPUs in thousandths, but the part that it takes of each.
    is_known = with_unit and with_unit[1] in names and plain not in exports.HEADINGS
    return (names[with_unit[1]], unit) if with_unit and is_known else ("", "")


def _find_header(file: Path, text: str, names: dict[str, str]) -> tuple[str, int, list[str]]:
    names = exports.HEADINGS | names

    def score(candidate: tuple[str, int, list[str]]) -> tuple[int, int]:
        return sum(bool(_read_heading(cell, names)[0]) for cell in candidate[2]), -candidate[1]

    top = text[: 2**16]
    candidates = [(it, *record) for it in DELIMITERS for record in islice(_records(file, top, it), HEADER_LINES)]
    if not candidates:
        raise InvalidError(f"{file}: it is empty. A trace begins with a header such as submit,duration,role,cpus,mem.")
    _, line, header = best = max(candidates, key=score)
    for name, stand_in in _REQUIRED.items():
        if {name, stand_in}.isdisjoint(_read_heading(cell, names)[0] for cell in header):
            likely = difflib.get_close_matches(name, header, n=1)
            remedy = f'Rename one, or say which it is in [[traces]]: columns = {{ {name} = "..." }}.'
            found = f"Is it {likely[0]!r}?" if likely else f"The header is {', '.join(header)[:200]!r}."
            raise InvalidError(f"{file}, line {line}: there is no column {name!r}. {found} {remedy}")
    return best


def _columns(
    file: Path, header: list[str], names: dict[str, str], ignored: Collection[str], notes: list[str], is_sacct: bool
) -> list[_Column]:
    columns: dict[str, _Column] = {}
    unknown: dict[str, int] = {}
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
            unknown[heading] = index
    exported = _exported_columns(unknown, columns, ignored, is_sacct)
    for column in exported:
        columns[column.name] = column
        del unknown[column.heading]
    # A column `name` is common, and is no misspelling of `same`. Nobody has typed the headings of an export.
    absent = [heading for heading, name in names.items() if name not in columns and name != "same"]
    for heading in () if exported or is_sacct else unknown:
        if likely := difflib.get_close_matches(_normalized(heading), absent, n=1, cutoff=0.75):
            remedy = f"Rename it, or add ignore = [{heading!r}] to [[traces]]."
            raise InvalidError(f"{file}: unknown column {heading!r}. Did you mean {names[likely[0]]!r}? {remedy}")
    if unknown:
        notes.append(f"{file.name}: these columns are not read: {', '.join(map(repr, unknown))}.")
    return list(columns.values())


def _exported_columns(
    unknown: dict[str, int], own: Collection[str], ignored: Collection[str], is_sacct: bool
) -> list[_Column]:
    """For each field that has no column of its own, find the best among the headings of other schedulers."""
    unwanted = {*own, *ignored, *(() if is_sacct else exports.ONLY_IN_SACCT)}
    if "duration" in own and not is_sacct:  # In sacct, a job's start says whether it ran at all.
        unwanted |= {"end", "start"} if "submit" in own else {"end"}
    found: dict[str, _Column] = {}
    for known, name in exports.HEADINGS.items():
        for heading, index in unknown.items() if name not in unwanted and name not in found else ():
            if (read := _read_heading(heading, {known: name}))[0]:
                found[name] = _Column(index, heading, *read)
    return list(found.values())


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
