"""`offerd run`: one job, from its submission to its exit code."""

import argparse
import asyncio
import contextlib
import errno
import logging
import os
import re
import shlex
import signal
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from offerd.cli.exits import Exit
from offerd.cli.terminal.interrupts import Interrupts
from offerd.cli.work.run.output import Console, ConsoleHandler, OutputFollower
from offerd.cli.work.task_options import advice_on_files, template_of
from offerd.client import Job, Sandboxes, Scheduler, Task, Template
from offerd.client.connection.config import default_master
from offerd.client.jobs.placement import explain_obstacle
from offerd.client.racing import race
from offerd.client.scheduler.waiting import causes_of_waits
from offerd.model.errors import InvalidError, OfferdError
from offerd.store.zookeeper.address import without_credentials

if TYPE_CHECKING:
    from offerd.local.cluster import LocalCluster

# The tasks end if the master has not heard from this command for this long, as when it is killed or cut off.
FAILOVER_SECONDS = 10
KILL_SECONDS = 15
FINAL_OUTPUT_SECONDS = 3
TEARDOWN_SECONDS = 5
MAX_FAILURES_SHOWN = 20
MAX_PUBLISHERS_SHOWN = 20
PROGRESS_SECONDS = 0.25
_PLAIN_EXIT = re.compile(r"Command exited with status \d+")  # Mesos's words. They add nothing to the exit code.


async def run(options: argparse.Namespace, cluster: "LocalCluster | None") -> int:
    return await Run(options, cluster).until_done_or_interrupted()


class _Running(NamedTuple):
    scheduler: Scheduler
    job: Job
    output: OutputFollower


class Run:
    def __init__(self, options: argparse.Namespace, cluster: "LocalCluster | None") -> None:
        self._options = options
        self._cluster = cluster
        self._template = template = template_of(options, is_local=bool(cluster))
        self._request = template.to_request()
        environment = {"OFFERD_KEEP_LOGS": "1"}  # An agent that rotates logs would drop output that is yet to be read.
        if cluster and not options.image:  # Here, a program's name should mean what it does in the user's shell.
            environment["PATH"] = os.environ.get("PATH", os.defpath)
        self._command = replace(template.to_command(), environment=environment | template.env)
        self._name = options.name or PurePath([*self._command.argv, self._command.image][0]).name or "run"
        self._interrupts = Interrupts()
        self._console = Console(self._on_closed)
        logging.basicConfig(format="%(message)s", handlers=[ConsoleHandler(self._console)])
        self._running: _Running | None = None
        self._stopped: asyncio.Future[int] = asyncio.get_running_loop().create_future()  # Holds the exit code.
        self._ended = self._failures = self._retried = self._killed_with_gang = 0

    async def until_done_or_interrupted(self) -> int:
        work = asyncio.create_task(self._run())
        await race(asyncio.wait([work]), self._handle_interrupts())
        if work.cancel():  # Cancelling leaves the scheduler's block, which ends the framework.
            seconds = TEARDOWN_SECONDS if not self._running or self._running.scheduler.connected else 0
            await race(asyncio.wait([work], timeout=seconds), self._interrupts.next())
            while work.cancel():  # Each `async with` that the work leaves may wait again.
                await asyncio.wait([work], timeout=0.1)
            if self._running and self._running.output.undrained and not self._console.closed:
                self._console.note_soon("Stopped before all the tasks' output was shown.")
        if self._stopped.done() and not work.cancelled() and (error := work.exception()):
            self._console.note_soon(str(error))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1 if self._stopped.done() else None):
                await race(self._console.flush(), self._interrupts.next())
        return self._stopped.result() if self._stopped.done() else work.result()

    def _on_closed(self, error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            self._stop(128 + signal.SIGPIPE)
        else:
            self._console.note_soon(f"Cannot write the tasks' output: {error.strerror}.")
            self._stop(Exit.OWN_FAILURE)

    def _stop(self, exit_code: int) -> None:
        """Set the exit code. Only the first cause counts: after SIGHUP, for one, writes to the terminal fail too."""
        if not self._stopped.done():
            self._stopped.set_result(exit_code)

    async def _handle_interrupts(self) -> None:
        """On a signal or a failed write, kill the tasks and wait for their output. A further signal ends the wait."""
        self._stop(await race(asyncio.shield(self._stopped), self._next_signal()))
        if not self._running:
            return
        scheduler, job, _ = self._running
        scheduler.kill(job)
        if job.live and not scheduler.connected:
            self._console.note_soon(f"The master is away. Waiting up to {KILL_SECONDS} seconds to kill the tasks.")
        await race(self._interrupts.next(), self._await_final_output(job))

    async def _next_signal(self) -> int:
        return 128 + await self._interrupts.next()

    async def _await_final_output(self, job: Job) -> None:
        """Wait for the killed tasks to end, and at most as long again while a pipe or a file takes their output."""
        with contextlib.suppress(TimeoutError, OfferdError):
            async with asyncio.timeout(KILL_SECONDS):
                await job.wait()
        for _ in range(KILL_SECONDS // FINAL_OUTPUT_SECONDS if job.done else 0):
            written = self._console.written
            await asyncio.sleep(FINAL_OUTPUT_SECONDS)
            if written == self._console.written:
                break

    async def _run(self) -> int:
        if not self._cluster:
            return await self._run_on(self._options.master)
        await self._cluster.ready()
        return await race(self._run_on(self._cluster.master), self._cluster.failure())

    async def _run_on(self, master: str) -> int:
        async with self._scheduler(master) as scheduler, Sandboxes(scheduler.operator) as sandboxes:
            # No agent will ever join a local cluster, so there is nothing to wait for.
            if self._cluster and (
                why := explain_obstacle(self._request, scheduler.role, await scheduler.operator.agent_totals())
            ):
                raise InvalidError(f"{why} --resources and --agents change what --local starts.")
            job = scheduler.submit(self._request, self._command, retries=self._options.retries)
            output = OutputFollower(
                sandboxes,
                scheduler.operator,
                self._console,
                self._request.count > 1,
                self._report_start,
                self._report_end,
            )
            self._running = _Running(scheduler, job, output)
            await race(output.follow(job), self._explain_waits(scheduler, job), self._show_progress(job))
        if not (first := output.first_failure):
            return Exit.OWN_FAILURE if output.is_incomplete else 0
        if self._failures and self._request.count > 1:
            await self._console.note(self._summary(first, scheduler.framework_id))
        return first.exit_code or Exit.FAILURE

    def _summary(self, first: Task, framework_id: str) -> str:
        summary = f"{self._failures} of {self._request.count} tasks failed"
        if self._killed_with_gang:
            summary += f", which ended the gang and killed {self._killed_with_gang} more"
        if self._cluster:  # A local cluster's logs are removed with it, so there is no command to suggest.
            return f"{summary}. The first was task {first.index}."
        address = without_credentials(self._options.master)
        master = f" --master {shlex.quote(address)}" * (self._options.master != default_master())
        summary += f". The first was task {first.index}: offerd logs {first.id}{master}"
        if self._failures > 1:
            summary += f"\nTo list them: offerd ps --all --framework {framework_id}{master}"
        return summary

    async def _explain_waits(self, scheduler: Scheduler, job: Job) -> None:
        async for cause in causes_of_waits(scheduler, job.request, lambda: (job.waiting, job.launched)):
            await self._console.note(f"Waiting for {job.waiting} of {job.request.count} tasks. {cause}")

    async def _show_progress(self, job: Job) -> NoReturn:
        with self._console.progress(self._name, self._request.count) as bar:
            while True:
                await asyncio.sleep(PROGRESS_SECONDS)
                if self._request.count > 1 and self._console.has_room_for_bar:
                    running = sum(task.state != "TASK_STAGING" for task in job.live.values())
                    counts = {
                        "running": running,
                        "waiting": job.waiting + len(job.live) - running,
                        "failed": self._failures,
                    }
                    detail = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
                    bar.update(self._ended, detail)

    def _scheduler(self, master: str) -> Scheduler:
        return Scheduler(
            master,
            self._name,
            role=self._template.role,
            capabilities=self._template.capabilities + ["GPU_RESOURCES"] * bool(self._cluster),
            checkpoint=not self._cluster,
            failover_timeout=FAILOVER_SECONDS,
        )

    async def _report_end(self, task: Task) -> None:
        self._ended = 0 if task.is_retried and self._request.gang else self._ended + (not task.is_retried)
        if task.succeeded or self._stopped.done() or not self._running:
            return
        if task.is_retried:
            await self._report_retry(task)
            return
        is_first = task is self._running.output.first_failure
        if self._request.gang and task.state == "TASK_KILLED" and not is_first:
            self._killed_with_gang += 1
            return
        self._failures += 1
        is_plain_exit = self._request.count == 1 and task.state == "TASK_FAILED" and _PLAIN_EXIT.fullmatch(task.message)
        if (is_first or self._failures <= MAX_FAILURES_SHOWN) and not is_plain_exit:
            await self._console.note(_describe(task) + _remedy(task, self._template))
        if is_first and task.state == "TASK_FAILED" and (advice := advice_on_files(self._template)):
            await self._console.note(advice)

    async def _report_retry(self, task: Task) -> None:
        sequel = "Trying again."
        if self._request.gang:
            if task.state == "TASK_KILLED" and not task.reason:  # It was killed because another task had ended.
                return
            sequel = "The whole gang starts again when there is room."
        elif task.was_preempted:
            sequel = "It starts again when there is room."
        self._retried += 1
        if self._retried <= MAX_FAILURES_SHOWN:
            await self._console.note(f"{_describe(task).rstrip('.')}. {sequel}")

    async def _report_start(self, task: Task) -> None:
        if self._command.publish and task.index < MAX_PUBLISHERS_SHOWN:
            host, mappings = task.agent.hostname, self._command.port_mappings(task.ports)
            places = (f"{it.container_port}/{it.protocol} at {host}:{it.host_port}" for it in mappings)
            await self._console.note(f"Task {task.index} publishes {', '.join(places)}")


def _remedy(task: Task, template: Template) -> str:
    """Advice to add if the task ran out of time, or if the agent did not find its program."""
    if task.reason == "REASON_MAX_COMPLETION_TIME_REACHED":
        if template.time_limit:
            return ". Give it a longer --time-limit."
        return ". That is its role's maximum run time: see 'offerd quota'."
    argv = template.command
    if not argv or not task.message.endswith(f"{os.strerror(errno.ENOENT)}: '{argv[0]}'"):
        return ""
    if len(argv) == 1 and " " in argv[0]:
        return ". There is no shell: give each word apart, or use sh -c."
    if "/" in argv[0] and not (argv[0].startswith("/") or template.upload or advice_on_files(template)):
        return ". A task starts in a directory of its own: use --upload or --fetch, or give an absolute path."
    return ""


def _describe(task: Task) -> str:
    state = task.state.removeprefix("TASK_").lower().replace("_", " ")
    cause = task.message or task.reason or "no cause was given"
    return f"Task {task.index} on {task.slot.agent.hostname}: {state}: {cause}"
