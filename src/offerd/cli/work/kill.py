"""`offerd kill`."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import suppress

from offerd.cli.confirm import confirm
from offerd.cli.operating import waiting
from offerd.cli.options import TASK_HELP, Parser
from offerd.cli.terminal import formats
from offerd.cli.terminal.progress import ProgressBar
from offerd.cli.terminal.tables import note, say
from offerd.cli.work.jobs.common import with_client
from offerd.cli.work.naming import task_meant
from offerd.client.operator.lookup import find_framework, find_task
from offerd.client.operator.operator import Operator
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import NotFoundError
from offerd.model.listings.jobs import FRAMEWORK_PREFIX
from offerd.model.listings.records import TaskRecord

POLL_SECONDS = 0.1

_KEPT_TASKS = (
    "A job's task that is killed has failed, and runs again if it has retries left. A service's instance is replaced. "
    "To end the work itself, use 'offerd cancel JOB' or 'offerd remove SERVICE'."
)


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "kill", epilog="The task's framework is told, and may start another. Mesos's master cannot do this."
    )
    parser.add_name("task", nargs="+", help=TASK_HELP)
    parser.add_name("--framework", help="the framework that has the tasks")
    parser.add_argument("-a", "--all", action="store_true", help="kill every live task that a name matches")
    parser.add_waiting(grace="the time from SIGTERM to SIGKILL, such as 30s (default: the task's own)")
    parser.add_yes()
    parser.add_master()
    with_client(parser.parse_intermixed_args(arguments), _kill)


async def _kill(operator: JobsClient, options: argparse.Namespace) -> None:
    await operator.require_kill()
    found = await _find(operator, options)
    for task in found:
        if task.ended:
            say(f"Task {task.id} has ended already: {formats.word(task.state)}.")
    if not (tasks := [task for task in found if not task.ended]):
        return
    if any(it.framework_id.startswith(FRAMEWORK_PREFIX) for it in tasks):
        note(_KEPT_TASKS)
    confirm(options, f"kill {_describe(tasks)}")
    with ProgressBar("Asking", len(tasks)) as bar:
        for done, task in enumerate(tasks):
            bar.update(done)
            with suppress(NotFoundError):  # The task has ended meanwhile.
                await operator.kill(task.framework_id, task.id, grace=options.grace)
    if options.detach:
        say(f"Killing {_describe(tasks)}.")
        return
    async with waiting(options, "The kill goes on."):
        with ProgressBar("Killing", len(tasks)) as bar:
            for done, task in enumerate(tasks):
                bar.update(done)
                while await _is_live(operator, task):
                    await asyncio.sleep(POLL_SECONDS)
                    bar.update(done)
    say(f"Killed {_describe(tasks)}.")


async def _find(operator: JobsClient, options: argparse.Namespace) -> list[TaskRecord]:
    """Find all the tasks before any is killed, so that one wrong name kills nothing."""
    framework_id = (await find_framework(operator, options.framework)).id if options.framework else ""
    found: list[TaskRecord] = []
    for given in options.task:
        text, owner = await task_meant(operator, given, framework_id)
        matches = await operator.tasks(match=text, framework=owner or "") if options.all else ()
        found += [task for task in matches if not task.ended] or [await find_task(operator, text, owner or "")]
    return list({(task.framework_id, task.id): task for task in found}.values())


async def _is_live(operator: Operator, task: TaskRecord) -> bool:
    """Whether this very task still runs. Its framework may have started another under the same ID."""
    try:
        now = await operator.task(task.framework_id, task.id)
    except NotFoundError:
        return False
    return not now.ended and now.agent_id == task.agent_id and task.started in (None, now.started)


def _describe(tasks: Sequence[TaskRecord]) -> str:
    if len(tasks) == 1:
        return f"task {tasks[0].id} of {tasks[0].framework_name!r} on {tasks[0].hostname or tasks[0].agent_id}"
    return f"{len(tasks):,} tasks: {formats.first_few([task.id for task in tasks])}"
