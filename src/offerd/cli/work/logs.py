"""`offerd logs`."""

import argparse
import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from offerd.cli.operating import operate
from offerd.cli.options import Parser
from offerd.cli.terminal.formats import word
from offerd.cli.terminal.streams import show
from offerd.client.connection.agents import AgentHttp
from offerd.client.containers import read_logs
from offerd.client.operator.lookup import locate_task
from offerd.client.operator.operator import Operator
from offerd.model.errors import NotFoundError

STAGING_POLL_SECONDS = 0.5


def main(arguments: Sequence[str]) -> None:
    parser = Parser("logs")
    parser.add_task()
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the task ends")
    operate(parser.parse_args(arguments), _show_logs)


async def _show_logs(operator: Operator, options: argparse.Namespace) -> None:
    task = await locate_task(operator, options.task, options.framework)
    while options.follow and task.state == "TASK_STAGING":
        await asyncio.sleep(STAGING_POLL_SECONDS)
        task = await operator.task(task.framework_id, task.id)

    async def has_ended() -> bool:
        return (await operator.task(task.framework_id, task.id)).ended

    try:
        async with (
            AgentHttp(operator.login) as http,
            aclosing(read_logs(http, task, until=has_ended if options.follow else None)) as output,
        ):
            await show(output)
    except NotFoundError as error:
        raise NotFoundError(
            f"Task {task.id!r} ({word(task.state)}) has no logs: it has not started, or its sandbox has been "
            f"cleaned up. {error}"
        ) from None
