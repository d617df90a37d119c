"""`offerd cp`."""

import argparse
import asyncio
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from offerd.cli.options import Parser
from offerd.cli.terminal.tables import note
from offerd.cli.work.jobs.common import title, with_client
from offerd.cli.work.naming import check_index, find_named_work
from offerd.client.connection.agents import AgentHttp
from offerd.client.copying import copy_out
from offerd.client.jobs.task import job_and_index, sandbox_path
from offerd.client.operator.lookup import find_framework, locate_task
from offerd.client.workloads.client import JobsClient
from offerd.client.workloads.logs import AgentUrls, latest_attempts
from offerd.model.errors import NotFoundError, OfferdError
from offerd.model.listings.jobs import JobRecord, ServiceRecord
from offerd.model.listings.records import TaskRecord

COPIES_AT_ONCE = 8
MAX_FAILURES_SHOWN = 20

_SOURCE = re.compile(r"(?P<name>[^:]+)(?::(?P<index>[0-9]{1,9}))?:(?P<path>.*)", re.DOTALL)
_EPILOG = (
    "PATH leads from the task's working directory, or with a / from its sandbox. With no PATH, or one that ends in "
    "'.', what is in that folder is copied. If the job has several tasks, each gets a folder TARGET/INDEX."
)


class _Sandbox(NamedTuple):
    task_id: str
    agent_url: str | None
    path: str
    number: int | None = None  # Its index, if its job has other tasks that are copied too.


def main(arguments: Sequence[str]) -> None:
    parser = Parser("cp", epilog=_EPILOG)
    words = "a job's ID or name, a service, or a task's ID or name; then a file or a folder"
    parser.add_name("source", "job,service,task", metavar="JOB[:INDEX]:PATH|TASK:PATH", help=words)
    parser.add_argument("target", nargs="?", default=".", metavar="TARGET", help="a path on this machine (default: .)")
    parser.add_name("--framework", help="the task's framework, if several tasks have the same ID")
    parser.add_master()
    options = parser.parse_intermixed_args(arguments)
    if not (options.target and (parts := _SOURCE.fullmatch(options.source))):
        parser.error("name a job or a task, a colon and a path, and then a target, as in: offerd cp 12:model.pt .")
    options.name, options.path, options.index = parts["name"], parts["path"], parts["index"] and int(parts["index"])
    with_client(options, _copy_all)


async def _copy_all(client: JobsClient, options: argparse.Namespace) -> None:
    work = await find_named_work(client, options.name, options.name, options.framework)
    sandboxes = await (_of_work(client, work, options.index) if work else _of_tasks(client, options))
    failures: list[OfferdError] = []

    async def copy_some() -> None:
        for it in left:
            try:
                if it.agent_url is None:
                    raise NotFoundError("Its agent is not in the cluster now.")
                target = _target_of(options.target, options.path, it.number)
                left_out = await copy_out(http, it.agent_url, it.path, options.path, target)
            except OfferdError as error:
                failures.append(type(error)(f"Cannot copy from task {it.task_id}. {error}"))
            else:
                for path, cause in left_out:
                    note(f"Left out {path!r} of task {it.task_id}: {cause!r}.")

    left = iter(sandboxes)
    async with AgentHttp(client) as http:
        await asyncio.gather(*(copy_some() for _ in range(COPIES_AT_ONCE)))
    if failures and sandboxes[1:]:
        for failure in sorted(map(str, failures))[:MAX_FAILURES_SHOWN]:
            note(failure)
        raise type(failures[0])(f"Copied from {len(sandboxes) - len(failures):,} of {len(sandboxes):,} tasks.")
    if failures:
        raise failures[0]


def _target_of(target: str, path: str, index: int | None) -> Path:
    """As with `cp`, a target that is a folder gets the copy inside it. Only the user's own path may have links."""
    name = "" if path.rstrip("/").rpartition("/")[2] in (".", "..") else PurePosixPath(path).name
    place = Path(target).resolve()
    if index is not None:
        return place / str(index) / name
    return place / name if target.endswith("/") or place.is_dir() else place


async def _of_work(client: JobsClient, work: JobRecord | ServiceRecord, index: int | None) -> list[_Sandbox]:
    check_index(work, index)
    started = [it async for it in client.attempts(work, index=index) if it.started or it.exit_code is not None]
    if isinstance(work, ServiceRecord) and index is None:
        started = [it for it in started if it.index < max(work.count, 1) or not it.ended]
    if not (latest := {it.index: it for it in latest_attempts(started)}):
        raise NotFoundError(f"{title(work)} has no files, since no such task has started.")
    count = work.settings.get("count", 1) if isinstance(work, JobRecord) and work.settings else work.count
    is_many, urls = index is None and max(count, len(latest)) > 1, AgentUrls(client)
    return [
        _Sandbox(
            it.task_id, await urls.of(it), sandbox_path(it.framework_id, it.task_id, None), at if is_many else None
        )
        for at, it in latest.items()
    ]


async def _of_tasks(client: JobsClient, options: argparse.Namespace) -> list[_Sandbox]:
    """The tasks of one `offerd run` all have its name, which stands for the latest run of that name."""
    framework_id = (await find_framework(client, options.framework)).id if options.framework else ""
    named = [it for it in await client.tasks(match=options.name, framework=framework_id) if it.name == options.name]
    runs: dict[tuple[str, str], dict[int, TaskRecord]] = {}  # By framework and job. The latest comes first.
    for task in named:
        if parts := job_and_index(task.id):
            runs.setdefault((task.framework_id, parts[0]), {}).setdefault(parts[1], task)
    by_index = dict(sorted(next(iter(runs.values()), {}).items()))
    if options.index is not None and options.index not in by_index:
        raise NotFoundError(f"{options.name!r} has no task {options.index}. 'offerd ps --all' lists the tasks.")
    if not by_index:
        only = await locate_task(client, options.name, options.framework)
        return [_Sandbox(only.id, only.agent_url, only.sandbox)]
    is_many = options.index is None and len(by_index) > 1
    tasks = {
        at: await client.task(it.framework_id, it.id) for at, it in by_index.items() if options.index in (None, at)
    }
    return [_Sandbox(it.id, it.agent_url, it.sandbox, at if is_many else None) for at, it in tasks.items()]
