"""`offerd logs`."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from offerd.cli.console import show
from offerd.cli.options import Parser
from offerd.client import Operator
from offerd.client.containers import read_logs
from offerd.client.http import Http
from offerd.client.login import Login
from offerd.client.lookup import FoundTask, find_task
from offerd.model.errors import NotFoundError

STAGING_POLL_SECONDS = 0.5


def main(arguments: Sequence[str]) -> int:
    parser = Parser("logs")
    parser.add_task()
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    asyncio.run(_show_logs(parser.parse_args(arguments)))
    return 0


async def _show_logs(options: argparse.Namespace) -> None:
    task = await _find(options)
    login = Login.find(options.master)
    try:
        async with Http("agent", login) as http, aclosing(read_logs(http, task, follow=options.follow)) as output:
            await show(output)
    except NotFoundError as error:
        raise NotFoundError(
            f"Task {task.id!r} ({task.state}) has no logs: it has not started, its sandbox has been cleaned up, "
            f"or its agent is not offerd's. {error}"
        ) from None


async def _find(options: argparse.Namespace) -> FoundTask:
    async with Operator(options.master) as operator:
        task = await find_task(operator, options.task, options.framework)
        while options.follow and task.state == "TASK_STAGING":
            await asyncio.sleep(STAGING_POLL_SECONDS)
            task = await find_task(operator, task.id, options.framework)
    return task
