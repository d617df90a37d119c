"""Turns the rows of a trace into workloads, one for each role and framework name."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from offerd.model.errors import InvalidError
from offerd.model.parsers import choice, number
from offerd.model.units import parse_time
from offerd.simulator.whatif.model import Job, Shape, Workload, amounts_of, check_load_size
from offerd.simulator.whatif.scenario import csv_trace, swf_trace, values
from offerd.simulator.whatif.scenario.files import read_text
from offerd.simulator.whatif.scenario.policy import ClusterPolicy
from offerd.simulator.whatif.scenario.section import Section
from offerd.simulator.whatif.scenario.workloads import (
    FRAMEWORK_KEYS,
    check_shape,
    read_framework,
    read_terms,
)

EARLIEST_DATE = 20 * 365 * 86400.0  # A later time is counted from 1970, and not from the start of the trace.
SPREADSHEET_DAYS = (36526, 55000)  # The years 2000 to 2050, as spreadsheets number their days.

_KEYS = (*FRAMEWORK_KEYS, "file", "format", "start", "speed", "gang", "ignore")


def read_trace(section: Section, file: Path, policy: ClusterPolicy, notes: list[str]) -> list[Workload]:
    is_swf = section.get("format", choice("csv", "swf"), "swf" if ".swf" in file.name.lower() else "csv") == "swf"
    template = read_framework(section.allow(*_KEYS, *(swf_trace.KEYS if is_swf else csv_trace.KEYS)))
    start, speed = section.get("start", parse_time, 0.0), section.get("speed", number(1e-6, 1e6), 1.0)
    gangs = section.get("gang", values.yes_or_no, is_swf and not template.offers)
    if is_swf:
        rows = swf_trace.read_rows(section, file, read_text(file), notes)
    else:
        rows = csv_trace.read_rows(section, file, read_text(file), policy.capacity(), notes)

    terms, shared = read_terms(section), cache(lambda *fields: check_shape(Shape(*fields), template))
    workloads: dict[tuple[str, str], Workload] = {}
    starts = 0
    for count, row in enumerate(rows, 1):
        role, gang = row.role or template.role, gangs if row.gang is None else row.gang
        try:
            check_load_size(count, starts := starts + (1 if gang else row.tasks))
            together = row.tasks if gang and (row.tasks > 1 or row.one_per or row.same) else 0
            own = terms._replace(**row.terms)
            shape = shared(amounts_of(row.sizes), row.constraints, together, row.one_per, row.same, own)
        except InvalidError as error:
            raise InvalidError(f"{file}, line {row.line}: {error}.") from None
        if (workload := workloads.get((role, row.framework))) is None:
            name = row.framework or (template.name if "name" in section else role)
            workload = workloads[role, row.framework] = replace(template, name=name, role=role, jobs=[])
        workload.jobs.append(Job(row.submit, shape, row.tasks, [row.duration]))
    if not workloads:
        raise InvalidError(f"{file}: there are no jobs in it that could be simulated. Each needs a time and a size.")

    times = [job.arrival for workload in workloads.values() for job in workload.jobs]
    origin = min(times) if max(times) > EARLIEST_DATE else 0.0
    if max(times) - origin > EARLIEST_DATE:
        raise InvalidError(f"{file}: some submit times are dates and some are not. Write them all in one way.")
    if not is_swf and SPREADSHEET_DAYS[0] < min(times) <= max(times) < SPREADSHEET_DAYS[1]:
        remedy = "If they are a spreadsheet's numbers for dates, head the column 'submit (days)'."
        notes.append(f"{file.name}: the submit times, from {min(times):g}, are read as seconds. {remedy}")
    for workload in workloads.values():
        workload.jobs = [Job(start + (job.arrival - origin) / speed, *job[1:]) for job in workload.jobs]
    return list(workloads.values())
