"""`offerd logs`."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from offerd.cli.exits import UsageError
from offerd.cli.options import Parser, checked
from offerd.cli.terminal.formats import word
from offerd.cli.terminal.streams import show, show_piece
from offerd.cli.work.jobs.common import title, with_client
from offerd.cli.work.naming import check_index, find_named_work, split_index
from offerd.client.connection.agents import AgentHttp
from offerd.client.containers import read_logs
from offerd.client.operator.lookup import locate_task
from offerd.client.operator.operator import Operator
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import NotFoundError
from offerd.model.listings.jobs import JobRecord, ServiceRecord
from offerd.model.parsers import integer

STAGING_POLL_SECONDS = 0.5


def main(arguments: Sequence[str]) -> None:
    parser = Parser("logs", epilog="Without an INDEX, all the tasks of a job or instances of a service are shown.")
    words = "a job's ID or name, or a service; or a task's ID or name, or the start of either"
    parser.add_name("name", "job,service,task", metavar="JOB[:INDEX]|SERVICE[:INDEX]|TASK", help=words)
    parser.add_name("--framework", help="the task's framework, if several tasks have the same ID")
    add = parser.add_argument
    add("-f", "--follow", action="store_true", help="go on until the task or job ends, or the service is removed")
    add("--attempt", type=checked(integer(1)), metavar="N", help="this attempt, from 1 (default: the latest)")
    add("--failed", action="store_true", help="of each task, the latest attempt that failed")
    add("--prefix", action="store_true", help="start each line with the index of its task, in brackets")
    parser.add_master()
    with_client(parser.parse_args(arguments), _show_logs)


async def _show_logs(client: JobsClient, options: argparse.Namespace) -> None:
    name, index = split_index(options.name)
    if work := await find_named_work(client, options.name, name, options.framework):
        await _show_attempts(client, options, work, index)
        return
    if options.attempt or options.failed or options.prefix:
        raise UsageError(
            f"--attempt, --failed and --prefix are for a job or a service, and {options.name!r} names a task."
        )
    await _show_task(client, options)


async def _show_attempts(
    client: JobsClient, options: argparse.Namespace, work: JobRecord | ServiceRecord, index: int | None
) -> None:
    check_index(work, index)
    if isinstance(work, JobRecord) and work.ended and not work.started:
        raise NotFoundError(f"{title(work)} has no logs, since it never started. {work.reason}")
    output = client.logs(work, index=index, attempt=options.attempt, failed=options.failed, follow=options.follow)
    async with aclosing(output):
        async for attempt, is_stderr, data in output:
            if options.prefix:
                data = _prefixed(attempt.index, data)
            await show_piece(data, is_stderr=is_stderr)


def _prefixed(index: int, data: bytes) -> bytes:
    """Carriage returns are kept, so that a progress bar redraws its line."""
    lines = (data if data.endswith((b"\n", b"\r")) else data + b"\n").splitlines(keepends=True)
    return b"".join(b"[%d] %s" % (index, line) for line in lines)


async def _show_task(operator: Operator, options: argparse.Namespace) -> None:
    task = await locate_task(operator, options.name, options.framework)
    while options.follow and task.state == "TASK_STAGING":
        await asyncio.sleep(STAGING_POLL_SECONDS)
        task = await operator.task(task.framework_id, task.id)

    async def has_ended() -> bool:
        return (await operator.task(task.framework_id, task.id)).ended

    try:
        async with (
            AgentHttp(operator) as http,
            aclosing(read_logs(http, task, until=has_ended if options.follow else None)) as output,
        ):
            await show(output)
    except NotFoundError as error:
        raise NotFoundError(
            f"Task {task.id!r} ({word(task.state)}) has no logs: it has not started, or its sandbox has been "
            f"cleaned up. {error}"
        ) from None
