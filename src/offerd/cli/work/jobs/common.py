"""What the commands for jobs, services and schedules share: connecting, showing details, and saying why work waits."""

import argparse
import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from offerd.cli.exits import UsageError
from offerd.cli.operating import operate_as
from offerd.cli.terminal import formats
from offerd.cli.terminal.progress import ProgressBar
from offerd.cli.terminal.tables import note, print_table
from offerd.client.racing import map_concurrently
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import NotFoundError, OfferdError
from offerd.model.listings.jobs import AttemptRecord, JobRecord, ServiceRecord
from offerd.model.phrases import without_numbers
from offerd.model.units import format_time

if TYPE_CHECKING:
    from offerd.client.jobs.template import Template

T = TypeVar("T")

OBSTACLE_SECONDS = 2  # The work is stored already, so a slow master must not hold the command up.
PROGRESS_SECONDS = 1.0
LOOKS_UNTIL_STALLED = 2


def with_client(options: argparse.Namespace, work: Callable[[JobsClient, argparse.Namespace], Awaitable[T]]) -> T:
    if "wait" in options and options.timeout is not None and not options.wait:
        raise UsageError("--timeout limits only --wait. To limit how long a task runs, submit it with --time-limit.")
    logging.basicConfig(format="%(message)s")
    return operate_as(JobsClient, options, work)


async def find_work(client: JobsClient, name: str, *, explain: bool = False) -> JobRecord | ServiceRecord:
    """The service of this name, or else the job of this ID or name."""
    with suppress(NotFoundError):
        if not name.isdigit():
            return await client.service(name, explain=explain)
    return await client.job(name, explain=explain)


async def followers_first(call: Callable[[str], Awaitable[T]], after: Mapping[str, Iterable[str]]) -> list[T]:
    """Make a call for each key, side by side, but only once those for the keys that come `after` it are done."""
    from graphlib import TopologicalSorter

    order, results = TopologicalSorter[str](dict.fromkeys(after, ())), []
    for name, parents in after.items():
        for parent in filter(after.__contains__, parents):
            order.add(parent, name)
    order.prepare()
    while ready := order.get_ready():
        results += await map_concurrently(call, ready)
        order.done(*ready)
    return results


def title(work: JobRecord | ServiceRecord) -> str:
    return f"Job {work.id} ({work.name})" if isinstance(work, JobRecord) else f"Service {work.name!r}"


async def warn_of_obstacle(client: JobsClient, subject: str, settings: "Template", role: str) -> None:
    with suppress(OfferdError, TimeoutError):
        async with asyncio.timeout(OBSTACLE_SECONDS):
            obstacle = await client.obstacle(settings, role)
        if obstacle:
            note(f"{subject} cannot start on this cluster. {obstacle} It waits for agents that suit it.")


def wait_text(work: JobRecord | ServiceRecord) -> str:
    if not (wait := work.wait):
        return ""
    parts = [wait.reason, wait.outlook, wait.remedy]
    if isinstance(work, ServiceRecord) and wait.framework_id and _old_instances_take_room(work):
        parts.append("Old instances keep their places until new ones are healthy, unless stop_first = true.")
    return " ".join(filter(None, parts))


def _old_instances_take_room(service: ServiceRecord) -> bool:
    stops_first = any((service.settings or {}).get(it) for it in ("stop_first", "every_agent"))
    return not stops_first and any(it.healthy and it.version != service.version for it in service.instances or ())


@asynccontextmanager
async def showing_progress(look: Callable[[], Awaitable[JobRecord | ServiceRecord]]) -> AsyncIterator[None]:
    """While the block waits, show how far the work is, and why it stalls."""
    watcher = asyncio.create_task(_show_progress(look))
    try:
        yield
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])


async def _show_progress(look: Callable[[], Awaitable[JobRecord | ServiceRecord]]) -> None:
    await asyncio.sleep(PROGRESS_SECONDS)
    said: set[str] = set()
    last, looks = None, 0
    with suppress(OfferdError):  # The wait itself reports what is wrong.
        work = await look()
        with ProgressBar(title(work), work.count, delay=0) as bar:
            while True:
                counts = (
                    (work.succeeded + work.failed, work.running) if isinstance(work, JobRecord) else (work.updated,)
                )
                last, looks = counts, looks + 1 if counts == last else 1
                cause = without_numbers(work.wait.reason) if work.wait else None
                if cause and cause not in said and looks >= LOOKS_UNTIL_STALLED:
                    said.add(cause)
                    bar.hide()
                    note(f"{title(work)} waits. {wait_text(work)}")
                bar.update(counts[0])
                await asyncio.sleep(PROGRESS_SECONDS)
                work = await look()


async def first_attempts(
    client: JobsClient, work: JobRecord | ServiceRecord, most: int | None, state: str | None = None
) -> list[AttemptRecord]:
    found: dict[str, AttemptRecord] = {}
    async with aclosing(client.attempts(work, state=state)) as attempts:
        async for attempt in attempts:
            found.setdefault(attempt.task_id, attempt)  # One that was lost is recorded again if its agent returns.
            if len(found) == most:
                break
    return list(found.values())


def print_attempts(attempts: Iterable[AttemptRecord]) -> None:
    rows = [
        (
            str(it.index),
            str(it.number),
            it.state,
            it.hostname,
            formats.moment(it.started),
            lasted(it.started, it.ended),
            None if it.exit_code is None else str(it.exit_code),
            None if it.peak_memory is None else formats.amount("mem", it.peak_memory),
            it.cause,
        )
        for it in attempts
    ]
    if rows:
        print()
        headings = ("INDEX", "ATTEMPT", "STATE", "AGENT", "STARTED", "TIME", "EXIT", "PEAK MEM", "CAUSE")
        print_table(headings, rows, spare=("STARTED", "PEAK MEM"))


def lasted(started: float | None, ended: float | None) -> str:
    return "" if started is None else format_time(max(0, round(ended - started, 1))) if ended else formats.age(started)


def as_text(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def settings_fields(settings: Mapping[str, Any] | None, *left_out: str) -> dict[str, str]:
    """A command and the other settings, for `print_fields`."""
    import shlex

    rest = {name: value for name, value in (settings or {}).items() if name not in ("role", "count", *left_out)}
    command = shlex.join(rest.pop("command", ()))
    return {"Command": command, "Settings": ", ".join(f"{name} = {as_text(value)}" for name, value in rest.items())}
