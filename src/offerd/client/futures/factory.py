"""The framework whose tasks are workers."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Self

from offerd.client.futures.program import SHELL, VERSION, Program
from offerd.client.futures.worker import Worker
from offerd.client.jobs.command import Command
from offerd.client.jobs.request import Constraint, Request, megabytes_of
from offerd.client.sandbox import Sandboxes
from offerd.client.scheduler.scheduler import Scheduler
from offerd.client.scheduler.waiting import causes_of_waits
from offerd.client.uploads.upload import UploadSource
from offerd.model.parsers import MEGABYTE

FAILOVER_SECONDS = 10  # If the client dies, the master then kills the workers that had yet to connect to it.


class WorkerFactory:
    """Makes workers of one kind inside `async with`. The arguments are those of `ClusterExecutor`."""

    def __init__(
        self,
        master: str | None = None,
        *,
        name: str = "functions",
        cpus: float = 1,
        mem: float | str = 512,
        disk: float | str = 0,
        gpus: int = 0,
        constraints: Sequence[Constraint] = (),
        role: str | None = None,
        python: str | None = None,
        image: str = "",
        uris: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        upload: "UploadSource | None" = None,
        requirements: "UploadSource | None" = None,
    ) -> None:
        self.request = Request(cpus=cpus, mem=mem, disk=disk, gpus=gpus, ports=1, constraints=constraints)
        self.memory = int(megabytes_of(mem) * MEGABYTE)  # Of a worker, in bytes. Zero is no limit.
        command = Command(
            [SHELL],
            environment or {},
            image=image,
            uris=uris,
            upload=upload,
            requirements=requirements,
            python=python or VERSION,
        )
        self._program = Program(python, command)
        capabilities = ["GPU_RESOURCES"] * bool(gpus)
        self.scheduler = Scheduler(
            master, name, role=role, capabilities=capabilities, failover_timeout=FAILOVER_SECONDS
        )

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(self.scheduler)
            self._sandboxes = await stack.enter_async_context(Sandboxes(self.scheduler.login))
            self._exit = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit.aclose()

    def new_worker(self) -> Worker:
        return Worker(self.scheduler, self._sandboxes, self.request, self._program)

    def causes_of_waits(self, count: Callable[[], tuple[int, int]]) -> AsyncIterator[str]:
        return causes_of_waits(self.scheduler, self.request, count)
