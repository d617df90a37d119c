"""`offerd schedules` and `offerd trigger`."""

import argparse
from collections.abc import Sequence
from datetime import datetime
from zoneinfo import ZoneInfo

from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import print_fields, print_json, print_table, say
from offerd.cli.work.jobs import common
from offerd.cli.work.jobs.batch import after_submission, print_jobs
from offerd.client.workloads.client import JobsClient
from offerd.model.listings.jobs import ScheduleRecord


def schedules(arguments: Sequence[str]) -> None:
    parser = Parser("schedules", epilog="The next run is shown in its schedule's time zone.")
    parser.add_name("schedule", nargs="?", metavar="NAME", help="show this one in full, with its latest runs")
    parser.add_json()
    parser.add_master()
    common.with_client(parser.parse_args(arguments), _show)


async def _show(client: JobsClient, options: argparse.Namespace) -> None:
    found = await (client.schedule(options.schedule) if options.schedule else client.schedules())
    if options.json:
        print_json(found)
    elif isinstance(found, list):
        _print_schedules(found)
    else:
        _print_schedule(found)


def _print_schedules(found: Sequence[ScheduleRecord]) -> None:
    rows = (
        (
            it.name,
            _when(it),
            _next_runs(it),
            *((it.runs[0].id, it.runs[0].state, formats.age(it.runs[0].submitted)) if it.runs else (None,) * 3),
            it.user,
        )
        for it in found
    )
    print_table(("NAME", "RUNS", "NEXT", "LAST JOB", "STATE", "AGE", "USER"), rows, spare=("USER", "AGE"))


def _print_schedule(schedule: ScheduleRecord) -> None:
    print_fields(
        {
            "Name": schedule.name,
            "Runs": _when(schedule),
            "Time zone": schedule.schedule and schedule.timezone,
            "Next": _next_runs(schedule),
            "User": schedule.user,
            "Role": schedule.role,
            **common.settings_fields(schedule.settings, "schedule", "timezone", "after", "paused"),
        }
    )
    if schedule.runs:
        print()
        print_jobs(schedule.runs)


def _when(schedule: ScheduleRecord) -> str:
    return schedule.schedule or (f"after {', '.join(schedule.after)}" if schedule.after else "once")


def _next_runs(schedule: ScheduleRecord) -> str:
    if schedule.paused:
        return "paused"
    zone = ZoneInfo(schedule.timezone)
    return ", ".join(f"{datetime.fromtimestamp(it, zone):%Y-%m-%d %H:%M:%S %Z}" for it in schedule.next_runs)


def trigger(arguments: Sequence[str]) -> int:
    parser = Parser("trigger", epilog="The run's job ID is printed. The jobs that come after it follow, as always.")
    parser.add_name("schedule", metavar="NAME", help="the name of a job that a file has defined")
    parser.add_wait("for the run to end, and exit as 'offerd wait' does")
    parser.add_master()
    return common.with_client(parser.parse_args(arguments), _trigger)


async def _trigger(client: JobsClient, options: argparse.Namespace) -> int:
    say((job := await client.trigger(options.schedule)).id)
    return await after_submission(client, options, job)


def pause(arguments: Sequence[str]) -> None:
    parser = _parser("pause", "A run that has begun goes on, and 'offerd trigger' still starts one.")
    common.with_client(parser.parse_intermixed_args(arguments), _pause)


async def _pause(client: JobsClient, options: argparse.Namespace) -> None:
    for name in await _known_names(client, options):
        await client.pause(name)
        say(f"Paused job {name!r}.")


def resume(arguments: Sequence[str]) -> None:
    parser = _parser("resume", "What was due during the pause is not run.")
    common.with_client(parser.parse_intermixed_args(arguments), _resume)


async def _resume(client: JobsClient, options: argparse.Namespace) -> None:
    for name in await _known_names(client, options):
        due = _next_runs(await client.resume(name))
        say(f"Resumed job {name!r}." + f" Its next run is at {due}." * bool(due))


def _parser(command: str, epilog: str) -> Parser:
    parser = Parser(command, epilog=epilog)
    parser.add_name("schedule", nargs="+", metavar="NAME", help="the name of a job that a file has defined")
    parser.add_master()
    return parser


async def _known_names(client: JobsClient, options: argparse.Namespace) -> list[str]:
    """All are looked up first, so that a wrong name changes nothing."""
    return [(await client.schedule(name)).name for name in dict.fromkeys(options.schedule)]
