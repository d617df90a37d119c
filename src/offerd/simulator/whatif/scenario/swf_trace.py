"""The Standard Workload Format of the Parallel Workloads Archive, version 2.2.

A job is a line of 18 numbers, where -1 stands for one that is not known. Comments begin with a semicolon.
"""

from collections import Counter
from collections.abc import Iterator
from math import ceil, isfinite
from pathlib import Path

from offerd.model.errors import InvalidError
from offerd.model.parsers import choice
from offerd.model.roles import DEFAULT_ROLE
from offerd.model.units import LONGEST_SECONDS
from offerd.simulator.whatif.model import MAX_TASKS, TraceRow
from offerd.simulator.whatif.scenario.section import Section

KEYS = ("role_from",)
FIELDS = 18

_SUBMIT, _RUN_TIME, _PROCESSORS, _USED_KB, _STATUS = 1, 3, 4, 6, 10
_WANTED_PROCESSORS, _WANTED_TIME, _WANTED_KB = 7, 8, 9
_OWNERS = {"user": 11, "group": 12, "queue": 14, "partition": 15}
_PARTIAL = (2, 3, 4)  # The status of one burst of a job that was swapped out. Another line sums up the whole job.


def read_rows(section: Section, file: Path, text: str, notes: list[str]) -> Iterator[TraceRow]:
    owner, parent = section.get("role_from", choice(*_OWNERS)), section.get("role", str, DEFAULT_ROLE)
    ignored = section.each("ignore", choice("mem", "time_limit"))
    with_memory, with_limits = "mem" not in ignored, "time_limit" not in ignored
    skipped = Counter[str]()
    for line, written in enumerate(text.split("\n"), 1):
        if not (words := written.partition(";")[0].split()):
            continue
        fields = _numbers(words, f"{file}, line {line}")
        processors = ceil(fields[_PROCESSORS] if fields[_PROCESSORS] > 0 else fields[_WANTED_PROCESSORS])
        if fields[_STATUS] in _PARTIAL:
            skipped["that are parts of other jobs"] += 1
        elif min(fields[_SUBMIT], fields[_RUN_TIME]) < 0 or processors <= 0:
            skipped["without a submit time, a run time or processors"] += 1
        elif processors > MAX_TASKS:
            raise InvalidError(f"{file}, line {line}: a job has at most {MAX_TASKS:,} processors, not {processors:,}.")
        else:
            kilobytes = fields[_WANTED_KB] if fields[_WANTED_KB] > 0 else max(fields[_USED_KB], 0)  # Per processor.
            role = ""
            if owner:
                role = f"{owner}{number:.0f}" if (number := fields[_OWNERS[owner]]) >= 0 else f"no-{owner}"
                role = role if parent == DEFAULT_ROLE else f"{parent}/{role}"
            sizes = {"cpus": 1, "mem": ceil(kilobytes / 1024) * with_memory}
            # Many a job ran a little over its requested time, and the load should stay what was recorded.
            limit = min(max(fields[_WANTED_TIME], fields[_RUN_TIME], 1), LONGEST_SECONDS)
            terms = {"time_limit": limit} if with_limits and fields[_WANTED_TIME] > 0 else {}
            yield TraceRow(line, fields[_SUBMIT], fields[_RUN_TIME], sizes, processors, role, terms=terms)
    notes += [f"{file.name}: lines {why} are left out: {count:,}." for why, count in skipped.items()]


def _numbers(words: list[str], place: str) -> list[float]:
    if len(words) != FIELDS:
        remedy = "Put ';' before a comment, and -1 for a field that is not known."
        raise InvalidError(f"{place}: a job has {FIELDS} fields with spaces between, not {len(words)}. {remedy}")
    fields = []
    for position, word in enumerate(words, 1):
        try:
            if not isfinite(number := float(word)):
                raise ValueError
        except ValueError:
            remedy = "Write it as 12.5, or as -1 if it is not known."
            raise InvalidError(f"{place}: field {position} is not a number: {word[:40]!r}. {remedy}") from None
        fields.append(number)
    return fields
