"""`offerd exec`. Its options and its exit codes are those of `docker exec`."""

import argparse
import asyncio
import contextlib
import errno
import os
import signal
from collections.abc import Sequence

from offerd.cli.exits import fail
from offerd.cli.options import Parser
from offerd.cli.terminal import stdin
from offerd.cli.terminal.interrupts import Interrupts
from offerd.cli.terminal.streams import STDIN, show
from offerd.cli.work.jobs.common import with_client
from offerd.cli.work.naming import task_meant
from offerd.client.connection.agents import AgentHttp
from offerd.client.containers import ContainerSession
from offerd.client.operator.lookup import locate_task
from offerd.client.racing import race
from offerd.client.workloads.client import JobsClient
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.phrases import LAUNCH_FAILED

EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 126, 127

_USAGE = "offerd exec [OPTIONS] TASK [--] COMMAND [ARGUMENT...]"
_EPILOG = (
    "The command runs as given, with no shell, and with the task's sandbox, user, environment, image and limits. "
    "The exit code is the command's; 127 if it is not found, 126 if it cannot run, and 125 for any other failure."
)
_NOT_FOUND = (os.strerror(errno.ENOENT).lower(), "not found")  # As the supervisor and runc say it.


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    try:
        return with_client(options, _run)
    except OfferdError as error:
        if not (cause := str(error).partition(LAUNCH_FAILED)[2].lower()):
            raise
        fail("exec", error)
        return EXIT_NOT_FOUND if any(words in cause for words in _NOT_FOUND) else EXIT_CANNOT_RUN


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("exec", _USAGE, _EPILOG)
    parser.add_task()
    parser.add_argument("-i", "--interactive", action="store_true", help="pass on standard input")
    parser.add_argument("-t", "--tty", action="store_true", help="give the command a terminal")
    parser.add_variables()
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if not options.command or not options.command[0]:
        parser.error("there is no command; give one after the task, as in: offerd exec -it TASK -- sh")
    if options.command[0].startswith("-"):
        parser.error(f"options go before the task, and {options.command[0]} is after it")
    return options


async def _run(operator: JobsClient, options: argparse.Namespace) -> int:
    if options.tty and options.interactive and not os.isatty(STDIN):
        raise InvalidError("Standard input is not a terminal. Leave out -t.")
    task = await locate_task(operator, *await task_meant(operator, options.task, options.framework))
    own = {"TERM": os.environ["TERM"]} if options.tty and "TERM" in os.environ else {}
    window = stdin.window() if options.tty else None
    async with AgentHttp(operator) as http:
        session = ContainerSession(http, task)
        async with session.run(options.command, own | dict(options.env), window) as output:
            interrupts = Interrupts()  # Before any output is shown, which a signal may answer at once.
            with stdin.inputs(reads=options.interactive, has_window=options.tty) as inputs:
                given_up = await race(show(output), _feed(session, inputs), _pass_on_signals(session, interrupts))
        if given_up:
            return 128 + given_up
        code = os.waitstatus_to_exitcode(await session.wait())
    return 128 - code if code < 0 else code


async def _feed(session: ContainerSession, inputs: stdin.Inputs) -> None:
    await session.feed(inputs)
    await asyncio.Event().wait()  # An agent may stop taking input before it has sent the last output.


async def _pass_on_signals(session: ContainerSession, interrupts: Interrupts) -> signal.Signals:
    """Send the first signal to the command. The second ends the session, which kills the command."""

    async def pass_on(number: int) -> signal.Signals:
        with contextlib.suppress(OfferdError):  # The command may just have ended.
            await session.signal(number)
        return await asyncio.Future()

    return await race(pass_on(await interrupts.next()), interrupts.next())
