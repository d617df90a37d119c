"""`offerd run`: one job, from its submission to its exit code."""

import argparse
import asyncio
import errno
import logging
import os
import signal
from pathlib import PurePath
from typing import NoReturn

from offerd.cli.exits import Exit, UsageError
from offerd.cli.interrupts import Interrupts
from offerd.cli.local_cluster import LocalCluster
from offerd.cli.progress import progress
from offerd.cli.run_output import Console, Output
from offerd.cli.run_waiting import explain_waits
from offerd.client import Command, Constraint, Job, Prefer, Request, Sandboxes, Scheduler, Task
from offerd.client.obstacles import find_obstacle
from offerd.client.racing import race
from offerd.model.errors import InvalidError

# If this command is killed, its tasks end after so long. It is also how long a broken connection may take to mend.
FAILOVER_SECONDS = 10
KILL_SECONDS = 15
LAST_WORDS_SECONDS = 3
MAX_FAILURES_SHOWN = 20
PROGRESS_SECONDS = 0.25


async def run(options: argparse.Namespace, cluster: LocalCluster | None) -> int:
    logging.basicConfig(format="offerd run: %(message)s")
    return await Run(options, cluster).until_done_or_interrupted()


async def _last_words(job: Job) -> None:
    """As long as killed tasks may take to end, and their output to pass a reader that has stopped reading."""
    for _ in range(10 * KILL_SECONDS):
        if not job.done:
            await asyncio.sleep(0.1)
    await asyncio.sleep(LAST_WORDS_SECONDS)


def _request_of(options: argparse.Namespace) -> Request:
    try:
        return Request(
            cpus=options.cpus,
            mem=options.mem,
            disk=options.disk,
            gpus=options.gpus,
            ports=options.ports,
            count=options.count,
            constraints=[Constraint.parse(text) for text in options.constraint],
            gang=options.gang,
            one_per=options.one_per,
            same=options.same,
            prefer=Prefer(options.prefer),
        )
    except InvalidError as error:
        raise UsageError(str(error)) from None


class Run:
    def __init__(self, options: argparse.Namespace, cluster: LocalCluster | None) -> None:
        self._options = options
        self._cluster = cluster
        self._request = _request_of(options)
        environment = {"OFFERD_KEEP_LOGS": "1"}  # An agent that rotates logs would drop output that is yet to be read.
        if cluster and not options.image:  # Here, a program's name should mean what it does in the user's shell.
            environment["PATH"] = os.environ.get("PATH", os.defpath)
        self._command = Command(
            options.command, environment | dict(options.env), image=options.image, uris=options.fetch
        )
        self._name = options.name or PurePath([*self._command.argv, self._command.image][0]).name or "run"
        self._interrupts = Interrupts()
        self._console = Console(on_closed=lambda: self._interrupts.raise_signal(signal.SIGPIPE))
        self._running: tuple[Scheduler, Job] | None = None
        self._signal: signal.Signals | None = None
        self._ended = self._failures = self._retried = 0
        self._exit_code = 0

    async def until_done_or_interrupted(self) -> int:
        await race(self._run(), self._obey_interrupts())
        if self._console.has_failed:
            return Exit.OWN_FAILURE
        if self._signal:
            return 128 + self._signal
        return self._exit_code or (Exit.OWN_FAILURE if self._console.lost_output else 0)

    async def _obey_interrupts(self) -> None:
        """The first signal kills the tasks and lets them say their last words. The second does not wait."""
        self._signal = await self._interrupts.next()
        if not self._running:
            return
        scheduler, job = self._running
        scheduler.kill(job)
        if scheduler.connected:
            await race(self._interrupts.next(), _last_words(job))
        elif job.live:
            await self._console.note(f"The master is away, so {len(job.live)} tasks may still be running.")

    async def _run(self) -> None:
        if self._cluster:
            await self._cluster.ready()
            await race(self._run_on(self._cluster.master), self._cluster.failure())
        else:
            await self._run_on(self._options.master)

    async def _run_on(self, master: str) -> None:
        async with self._scheduler(master) as scheduler, Sandboxes(scheduler.login) as sandboxes:
            # No agent will ever join a private cluster, so there is nothing to wait for.
            if self._cluster and (why := find_obstacle(self._request, scheduler.role, await scheduler.operator.lots())):
                raise InvalidError(f"{why} --resources and --agents change what --local starts.")
            job = scheduler.submit(self._request, self._command, retries=self._options.retries)
            self._running = scheduler, job
            output = Output(sandboxes, self._console, whole_lines=self._request.count > 1, on_drained=self._judge)
            await race(output.follow(job), explain_waits(scheduler, job, self._console), self._show_progress(job))
        if self._failures and self._request.count > 1:
            await self._console.note(f"{self._failures} of {self._request.count} tasks failed.")

    async def _show_progress(self, job: Job) -> NoReturn:
        with progress(self._name, self._request.count) as self._console.bar:
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                if self._request.count > 1 and self._console.has_room_for_bar:
                    counts = {"running": len(job.live), "waiting": job.waiting, "failed": self._failures}
                    detail = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
                    self._console.bar.update(self._ended, detail)

    def _scheduler(self, master: str) -> Scheduler:
        request = self._request
        attributes = [request.one_per or "", request.same or "", *(it.name for it in request.constraints)]
        capabilities = {
            "GPU_RESOURCES": request.gpus or self._cluster,
            "REGION_AWARE": any(name.startswith("domain.") for name in attributes),
        }
        return Scheduler(
            master,
            self._name,
            role=self._options.role,
            capabilities=[name for name, wanted in capabilities.items() if wanted],
            checkpoint=not self._cluster,
            failover_timeout=FAILOVER_SECONDS,
        )

    async def _judge(self, task: Task) -> None:
        self._ended += not task.is_retried
        if task.succeeded or self._signal:
            return
        if task.is_retried:
            self._retried += 1
            if self._retried <= MAX_FAILURES_SHOWN:
                await self._console.note(f"{_describe(task).rstrip('.')}. Trying again.")
            return
        self._failures += 1
        self._exit_code = self._exit_code or task.exit_code or Exit.FAILURE
        speaks_for_itself = self._request.count == 1 and task.message.startswith("Command exited")
        if self._failures <= MAX_FAILURES_SHOWN and not speaks_for_itself:
            await self._console.note(_describe(task) + _remedy(task, self._options.command))


def _remedy(task: Task, argv: list[str]) -> str:
    """For a program that the agent does not find."""
    if not argv or not task.message.endswith(f"{os.strerror(errno.ENOENT)}: '{argv[0]}'"):
        return ""
    if len(argv) == 1 and " " in argv[0]:
        return ". There is no shell: give each word apart, or use sh -c."
    if "/" in argv[0] and not argv[0].startswith("/"):
        return ". A task starts in a directory of its own: give an absolute path, or use --fetch."
    return ""


def _describe(task: Task) -> str:
    state = task.state.removeprefix("TASK_").lower().replace("_", " ")
    cause = task.message or task.reason or "no cause was given"
    return f"Task {task.index} on {task.slot.agent.hostname}: {state}: {cause}"
