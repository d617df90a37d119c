"""A Dask cluster whose scheduler is in this process, and whose workers are tasks of an offerd cluster.

Each Dask worker runs as the one call of a worker like `ClusterExecutor`'s. So it gets its key over an authenticated
connection, and ends when this process does.
"""

import asyncio
import contextlib
import inspect
import logging
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor
from typing import Any

try:
    import dask
    import distributed
    from distributed.core import Status
    from distributed.deploy import Cluster, ProcessInterface, SpecCluster
    from distributed.utils import format_dashboard_link, get_ip
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"offerd.dask needs {error.name}. Install it with: pip install 'offerd[dask]'", name=error.name
    ) from None

from offerd.client.futures.calls import read_answer, write_call
from offerd.client.futures.channel import new_key
from offerd.client.futures.factory import WorkerFactory
from offerd.client.futures.pool import MAX_FAILED_STARTS
from offerd.client.futures.program import host_of, is_loopback, thread_limits
from offerd.client.futures.worker import Worker
from offerd.client.racing import race

__all__ = ["OfferdCluster"]

log = logging.getLogger(__name__)

JOIN_SECONDS = 30  # How long a worker tries to reach the scheduler.
LEAVE_SECONDS = 2  # How long a worker may take to close.
# The pause before a worker is replaced doubles with each start that fails.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 60.0
_LOCAL_HTTP = "127.0.0.1:0"  # Dask's web pages ask for no login.


class OfferdCluster(SpecCluster):  # type: ignore[misc]
    """Each worker is a task with `cpus` and `mem`, and has a thread for each CPU. A worker that is lost is replaced.

    `security` is True for TLS with a key that is made for this cluster, a `distributed.Security`, or False for none.
    `scheduler_options` and `worker_options` go to Dask's `Scheduler` and `Worker`. `task_options` are the arguments of
    `ClusterExecutor` that describe a worker, such as `gpus`, `role`, `image`, `upload` and `requirements`.
    """

    def __init__(
        self,
        master: str | None = None,
        *,
        n_workers: int = 0,
        cpus: float = 1,
        mem: float | str = "1G",
        name: str = "dask",
        environment: Mapping[str, str] | None = None,
        security: distributed.Security | bool = True,
        scheduler_options: Mapping[str, Any] | None = None,
        worker_options: Mapping[str, Any] | None = None,
        asynchronous: bool = False,
        loop: Any = None,
        silence_logs: int = logging.WARNING,
        **task_options: Any,
    ) -> None:
        self.status = Status.closed  # Dask's `__del__` and `atexit` then leave alone a cluster that was refused.
        if not isinstance(master, str | None):
            raise TypeError(f"The first argument is the master's address. Did you mean n_workers={master!r}?")
        if not isinstance(n_workers, int) or n_workers < 0:
            raise ValueError(f"n_workers is a count, so it cannot be {n_workers!r}.")
        if unknown := task_options.keys() - inspect.signature(WorkerFactory).parameters:
            raise TypeError(
                f"OfferdCluster has no argument {min(unknown)!r}. A worker's size is `cpus` and `mem`, "
                "and Dask's own settings go in `worker_options` and `scheduler_options`."
            )
        variables = _nannys_variables() | dict(environment or {})
        self._factory = WorkerFactory(master, name=name, cpus=cpus, mem=mem, environment=variables, **task_options)
        self._first_workers, self._resources = n_workers, contextlib.AsyncExitStack()
        self._joined = 0  # How many workers have, so far.
        self._failures, self._starting = _Failures(), asyncio.Lock()
        security = _security_of(security)
        common = {"security": security, "protocol": "tls" if security.require_encryption else "tcp"}
        common["dashboard_address"] = _LOCAL_HTTP
        sizes = {"nthreads": max(1, math.floor(cpus)), "memory_limit": self._factory.memory}
        worker = {**common, **sizes, "death_timeout": JOIN_SECONDS, **(worker_options or {})}
        try:
            super().__init__(
                scheduler={"cls": distributed.Scheduler, "options": {**common, "port": 0, **(scheduler_options or {})}},
                worker={"cls": self._new_process, "options": worker},
                security=security,
                asynchronous=asynchronous,
                loop=loop,
                silence_logs=silence_logs,
            )
        except Exception:
            self._loop_runner.stop()
            raise

    @property
    def dashboard_link(self) -> str:
        if not self.scheduler or (server := self.scheduler.http_server).address in ("0.0.0.0", "::"):
            return str(super().dashboard_link)
        return str(format_dashboard_link(server.address, server.port))

    async def _start(self) -> None:
        async with self._starting:  # A client awaits its cluster too.
            if self.status == Status.created:
                await self._start_once()

    async def _start_once(self) -> None:
        try:
            await self._resources.enter_async_context(self._factory)
            if not (options := self.scheduler_spec["options"]).keys() & {"host", "interface"}:
                options["host"] = await self._own_address()
        except BaseException:
            self.status = Status.failed
            await self._close()
            raise
        self._resources.callback(asyncio.create_task(self._explain_waits()).cancel)
        await super()._start()
        self.scale(max(self._first_workers, len(self.worker_spec)))

    async def _close(self) -> None:
        def is_error(record: logging.LogRecord) -> bool:
            return record.levelno >= logging.ERROR

        # The scheduler would warn of the results and the last heartbeats of the workers that it is closing.
        (scheduler_log := logging.getLogger("distributed.scheduler")).addFilter(is_error)
        self._resources.callback(scheduler_log.removeFilter, is_error)
        try:
            await (super()._close() if self.scheduler else Cluster._close(self))
        finally:
            await self._resources.aclose()

    async def _correct_state_internal(self) -> None:
        """Move results off the workers that are to go. `SpecCluster` gives their names where addresses are expected."""
        if self.status == Status.running and (names := list(self.workers.keys() - self.worker_spec.keys())):
            await self.scheduler.retire_workers(names=names, remove=False)
        await super()._correct_state_internal()

    async def _own_address(self) -> str:
        """This machine's address on the way to the agents, or to the master if there is no agent elsewhere."""
        operator = self._factory.scheduler.operator
        hosts = [*(host_of(it.agent) for it in await operator.agent_totals()), (await operator.leader.url()).host]
        return next((str(get_ip(it)) for it in hosts if it and not is_loopback(it)), "127.0.0.1")

    async def _explain_waits(self) -> None:
        def count() -> tuple[int, int]:
            return sum(job.waiting for job in self._factory.scheduler.jobs.values()), self._joined

        async for cause in self._factory.causes_of_waits(count):
            log.warning("Waiting for %d of %d Dask workers. %s", count()[0], len(self.worker_spec), cause)

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | None = None) -> None:
        await race(super()._wait_for_workers(n_workers, timeout), self._failures.raise_when_many())

    def _new_process(self, address: str, **options: Any) -> "_Process":
        return _Process(self._factory, self.scheduler, self._failures, address, options)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Replaces `SpecCluster`'s, which gives a worker up if its replacement takes more than some seconds."""
        if op == "add":
            self._joined += len(msg["workers"])
        for process in self.workers.values():
            process.notice(op, msg)
        if op == "add" or msg in self.scheduler_info["workers"]:
            Cluster._update_worker_status(self, op, msg)


class _Failures:
    """The starts of workers that have failed since one last succeeded."""

    def __init__(self) -> None:
        self._count, self._cause, self._are_many = 0, "", asyncio.Event()

    def add(self, cause: str, is_final: bool = False) -> None:
        self._count, self._cause = self._count + 1, cause
        if self._count in (1, MAX_FAILED_STARTS) or is_final:
            log.error("%s", cause)
        if self._count >= MAX_FAILED_STARTS or is_final:
            self._are_many.set()

    def clear(self) -> None:
        self._count = 0
        self._are_many.clear()

    async def raise_when_many(self) -> None:
        await asyncio.sleep(FIRST_PAUSE_SECONDS)  # There may be enough workers all the same.
        await self._are_many.wait()
        raise RuntimeError(self._cause)


class _Process(ProcessInterface):  # type: ignore[misc]
    """Keeps one Dask worker of a given name running, in one task after another."""

    address: str | None  # Set once the worker of the present task has joined the scheduler.

    def __init__(
        self,
        factory: WorkerFactory,
        scheduler: distributed.Scheduler,
        failures: _Failures,
        scheduler_address: str,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self._factory, self._scheduler, self._failures = factory, scheduler, failures
        self._scheduler_address, self._options = scheduler_address, options
        self._is_closing, self._is_removed = asyncio.Event(), asyncio.Event()
        self._pause = FIRST_PAUSE_SECONDS

    async def start(self) -> None:
        self._running = asyncio.create_task(self._keep_running())
        await super().start()

    async def close(self) -> None:
        self._is_closing.set()
        await self._running
        await super().close()

    def notice(self, op: str, message: Any) -> None:
        """Learn from the scheduler that a worker has joined or left."""
        if op == "remove" and message == self.address:
            self._is_removed.set()
        for address, worker in message["workers"].items() if op == "add" else ():
            if worker["name"] == self._options["name"]:
                self.address, self._pause = address, FIRST_PAUSE_SECONDS
                self._failures.clear()

    async def _keep_running(self) -> None:
        try:
            while not self._is_closing.is_set() and self._scheduler.status == Status.running:
                worker = self._factory.new_worker()
                await worker.supervise(self._run_in(worker))
                await race(self._is_closing.wait(), asyncio.sleep(self._pause))
                self._pause = min(2 * self._pause, LONGEST_PAUSE_SECONDS)
        except* Exception as errors:
            self._failures.add(f"Dask has lost the offerd cluster: {errors.exceptions[0]}", is_final=True)

    async def _run_in(self, worker: Worker) -> None:
        self.address = None
        self._is_removed.clear()
        try:
            if not await race(worker.start(write_call(None, int, (), {})[0]), self._is_closing.wait()):
                return
            if not self._is_closing.is_set():
                await self._serve(worker)
        except BrokenExecutor as error:
            self._failures.add(str(error))
        finally:
            await self._remove()

    async def _serve(self, worker: Worker) -> None:
        place = {"port": worker.port} | ({} if "interface" in self._options else {"host": host_of(worker.task.agent)})
        arguments = self._scheduler_address, place | self._options, dask.config.config
        call, _ = write_call(None, _program(), arguments, {})
        if not (answer := await race(worker.channel.ask(call), worker.await_loss(), self._await_removal())):
            worker.begin_stop()
            await self._remove()  # At once, so that Dask computes its results again.
            if not self._is_closing.is_set():
                self._report(worker, await worker.describe_end())
            return
        try:
            read_answer(*answer, worker.host)
        except (Exception, SystemExit) as error:
            self._report(worker, str(error))

    def _report(self, worker: Worker, cause: str) -> None:
        if self.address:
            log.warning("The Dask worker on %s was lost, and will be replaced. %s", worker.host, cause)
        else:
            self._failures.add(f"A Dask worker on {worker.host} did not join {self._scheduler_address}. {cause}")

    async def _await_removal(self) -> None:
        """Return when the worker is unwanted or the scheduler has removed it, and it has had time to close."""
        await race(self._is_removed.wait(), self._is_closing.wait())
        if self.address:
            self._scheduler.close_worker(self.address)
            await asyncio.sleep(LEAVE_SECONDS)

    async def _remove(self) -> None:
        if self.address in self._scheduler.workers:
            await self._scheduler.remove_worker(self.address, stimulus_id="offerd-task-ended")


def _program() -> Callable[..., None]:
    """A nested function is sent whole, where one of this module would need offerd on the agent."""

    def run_dask_worker(scheduler: str, options: dict[str, Any], config: dict[str, Any]) -> None:
        async def run() -> None:
            async with distributed.Worker(scheduler, **options) as worker:
                await worker.finished()

        options.setdefault("local_directory", os.environ["MESOS_SANDBOX"])
        dask.config.update(dask.config.config, config)
        asyncio.run(run())

    return run_dask_worker


def _nannys_variables() -> dict[str, str]:
    """What Dask's nanny would set. All workers must hash alike, and each of a worker's threads has one CPU."""
    given = dask.config.get("distributed.nanny.pre-spawn-environ") | dask.config.get("distributed.nanny.environ")
    return {"PYTHONHASHSEED": "6640", **thread_limits(1)} | {k: str(v) for k, v in given.items() if v is not None}


def _security_of(security: distributed.Security | bool) -> distributed.Security:
    """Dask's own temporary certificate would be refused by an agent whose clock is behind."""
    if isinstance(security, distributed.Security):
        return security
    if security is False:
        return distributed.Security(require_encryption=False)
    key, certificate = new_key()
    roles = ("client", "scheduler", "worker")
    files = {f"tls_{role}_key": key for role in roles} | {f"tls_{role}_cert": certificate for role in roles}
    return distributed.Security(require_encryption=True, tls_ca_file=certificate, **files)
