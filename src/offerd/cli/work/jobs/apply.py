"""`offerd apply` and `offerd remove`."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from offerd.cli.confirm import confirm
from offerd.cli.exits import Exit
from offerd.cli.operating import waiting
from offerd.cli.options import Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.tables import note, print_json, say
from offerd.cli.work.jobs import common
from offerd.cli.work.jobs.batch import wait_for_jobs
from offerd.cli.work.jobs.services import describe_health, wait_for_service
from offerd.client.connection.http import UnreachableError
from offerd.client.racing import map_concurrently
from offerd.client.workloads.client import JobsClient, UpdateFailedError
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.listings.jobs import Change, ScheduleRecord, ServiceRecord
from offerd.model.roles import DEFAULT_ROLE

if TYPE_CHECKING:
    from offerd.client.workloads.files.job_file import JobFile

MAX_CHECKED = 20  # So many new definitions are held against the agents' sizes.
MAX_VALUE_LENGTH = 200

_ACTIONS = {"create": ("created", "would be created"), "update": ("updated", "would be updated")}


def apply(arguments: Sequence[str]) -> int:
    parser = Parser("apply", epilog="A file with a mistake changes nothing. What the file does not name is left alone.")
    parser.add_argument("file", metavar="FILE", help="TOML, or JSON of Marathon or Chronos; - for stdin")
    parser.add_argument(
        "--dry-run", action="store_true", help="only show what would change; for JSON, print the same as TOML"
    )
    parser.add_wait("until the services are healthy and the jobs that start have ended; fail if an update goes back")
    parser.add_json()
    parser.add_master()
    options = parser.parse_args(arguments)
    from offerd.client.workloads.files.job_file import JobFile

    file = JobFile.read("/dev/stdin" if options.file == "-" else options.file)
    for field in file.ignored:
        note(f"Not honoured: {field}")
    if not (file.is_translated and options.dry_run) or options.json:
        return common.with_client(options, partial(_apply, file, say))
    print(file.to_toml(), end="")
    try:
        common.with_client(options, partial(_apply, file, note))
    except (UnreachableError, InvalidError) as error:  # The translation is of use even so.
        note(f"The cluster would not take this now. {error}")
    return 0


async def _apply(file: "JobFile", tell: Callable[[str], None], client: JobsClient, options: argparse.Namespace) -> int:
    changes = await client.apply(file, dry_run=options.dry_run)
    if options.json:
        print_json(changes)
        tell = note
    else:
        for line in (line for change in changes for line in _describe(change, options.dry_run)):
            tell(line)
    for change in [it for it in changes if it.settings][:MAX_CHECKED]:
        settings = (file.manifest.service if change.kind == "service" else file.manifest.job)[change.name]
        if role := settings.role or change.settings.get("role", (None, DEFAULT_ROLE))[1]:
            await common.warn_of_obstacle(client, f"{change.kind.capitalize()} {change.name!r}", settings, role)
    return await _wait(client, options, changes, tell) if options.wait and not options.dry_run else 0


def _describe(change: Change, is_dry_run: bool) -> list[str]:
    def shown(value: object) -> str:
        text = "(default)" if value is None else common.as_text(value)
        return text[:MAX_VALUE_LENGTH] + "…" * (len(text) > MAX_VALUE_LENGTH)

    action = _ACTIONS[change.action][is_dry_run] if change.action in _ACTIONS else change.action
    result = f", version {change.version}" if change.version else f", runs as job {change.job}" if change.job else ""
    lines = [f"{change.kind} {change.name}: {action}{result}"]
    for name, (old, new) in change.settings.items() if change.action == "update" else ():
        if isinstance(old or {}, dict) and isinstance(new or {}, dict) and {type(old), type(new)} & {dict}:
            before, after = old or {}, new or {}
            keys = (key for key in after | before if before.get(key) != after.get(key))
            lines += (f"  {name}.{key}: {shown(before.get(key))} -> {shown(after.get(key))}" for key in keys)
        else:
            lines.append(f"  {name}: {shown(old)} -> {shown(new)}")
    return lines


async def _wait(
    client: JobsClient, options: argparse.Namespace, changes: Sequence[Change], tell: Callable[[str], None]
) -> int:
    status, runs = 0, {it.name: it.job for it in changes if it.kind == "job"}
    # An earlier application of the same file may have started a run that is still going on.
    for known in await client.schedules() if None in runs.values() else ():
        if runs.get(known.name, "") is None and known.runs and not (known.runs[0].ended or known.runs[0].due):
            runs[known.name] = known.runs[0].id
    async with waiting(options, "The changes go on."):
        for change in (it for it in changes if it.kind == "service"):
            try:
                tell(describe_health(await wait_for_service(client, change.name, change.version)))
            except UpdateFailedError as error:
                note(f"{str(error).rstrip('.')}. 'offerd services {change.name}' lists the instances that failed.")
                status = Exit.FAILURE
        return await wait_for_jobs(client, [it for it in runs.values() if it]) or status


def remove(arguments: Sequence[str]) -> None:
    parser = Parser("remove", epilog="Persistent volumes stay: see 'offerd volumes'. A job's runs go on to their end.")
    parser.add_name("name", "service,schedule", nargs="+", metavar="NAME", help="a service, or a job of a file")
    parser.add_detach()
    parser.add_yes()
    parser.add_master()
    common.with_client(parser.parse_intermixed_args(arguments), _remove)


async def _remove(client: JobsClient, options: argparse.Namespace) -> None:
    found = await map_concurrently(partial(_find, client), dict.fromkeys(options.name))  # A wrong name removes nothing.
    services = [it for it in found if isinstance(it, ServiceRecord)]
    jobs = {it.name: it.after for it in found if isinstance(it, ScheduleRecord)}
    named = formats.first_few([f"{'job' if it.name in jobs else 'service'} {it.name!r}" for it in found])
    stopped = formats.count(sum(len(it.instances or ()) for it in services), "instance")
    confirm(options, f"remove {named}" + f", and stop {stopped}" * bool(services))
    await common.followers_first(client.remove, jobs | {it.name: [] for it in services})
    async with waiting(options, "The instances are still being stopped."):
        await map_concurrently(client.wait_for_removal, () if options.detach else (it.name for it in services))
    say(f"Removed {named}.")


async def _find(client: JobsClient, name: str) -> ServiceRecord | ScheduleRecord:
    with suppress(NotFoundError):
        return await client.service(name, explain=False)
    with suppress(NotFoundError):
        return await client.schedule(name)
    raise NotFoundError(f"No file has defined a service or a job {name!r}. To end a job, use 'offerd cancel'.")
