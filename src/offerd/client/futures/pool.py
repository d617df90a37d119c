"""How many workers there are, and which takes a call. All of this runs on one event loop.

A worker has one call at a time. So a call that waits can always be cancelled, never waits behind a long one while a
worker is idle, and is not affected when a worker dies.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

from offerd.client.futures.calls import FunctionCall
from offerd.client.futures.sharing import SharedValues
from offerd.client.futures.worker import Worker, WorkerLostError
from offerd.model.parsers import MEGABYTE

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3  # The pool gives up after this many in a row.


@dataclass(frozen=True)
class PoolSettings:
    max_workers: int
    retries: int
    idle_timeout: float
    first_call: bytes  # Runs the user's initializer.


class Pool:
    def __init__(self, settings: PoolSettings, new_worker: Callable[[], Worker], values: SharedValues) -> None:
        self._settings, self._new_worker, self._values = settings, new_worker, values
        self._loop = asyncio.get_running_loop()
        self._waiting: OrderedDict[FunctionCall, None] = OrderedDict()
        self._starting: dict[Worker, None] = {}
        self._busy: set[Worker] = set()
        self._idle: dict[Worker, asyncio.TimerHandle] = {}  # The last to finish is used first, so the rest can go.
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = 0
        self._failed_starts = 0
        self._start_failure: BrokenExecutor | None = None
        self._is_closing = False
        self._is_over = asyncio.Event()
        self.failure: BrokenExecutor | None = None

    async def run(self) -> None:
        """Run until the pool is closed and has no calls, or has failed."""
        await self._is_over.wait()
        for worker in [*self._starting, *self._busy, *self._idle]:
            worker.begin_stop()
        if self._tasks:
            await asyncio.wait(self._tasks)

    def count_stalled(self) -> tuple[int, int]:
        """How many calls wait while no worker has found room, and how many workers have started so far."""
        has_room = self._busy or any(it.is_placed for it in self._starting)
        return 0 if has_room else len(self._waiting), self._started

    def add(self, call: FunctionCall) -> None:
        self._waiting[call] = None
        if self.failure:
            self.fail(self.failure)
        else:
            self._balance()

    def withdraw(self, call: FunctionCall) -> None:
        """Remove a call that has been cancelled."""
        if call in self._waiting:
            del self._waiting[call]
            call.set_running_or_notify_cancel()
            self._balance()

    def close(self, cancel: bool) -> None:
        self._is_closing = True
        if cancel:
            for call in list(self._waiting):
                if call.cancel():
                    del self._waiting[call]
                    call.set_running_or_notify_cancel()
        self._balance()

    def fail(self, error: BrokenExecutor) -> None:
        """Fail every call, now and later."""
        self.failure = self.failure or error
        self._is_over.set()
        calls = list(iter(self._take, None))
        for worker in self._busy:
            worker.channel.close()
            calls += filter(None, [worker.call])
            worker.call = None
        for call in calls:
            own = BrokenExecutor(*self.failure.args)  # Each reader adds to the traceback of what it is given.
            own.__cause__ = self.failure.__cause__
            call.set_exception(own)

    def _balance(self) -> None:
        if self._is_over.is_set():
            return
        while self._idle and (call := self._take()):
            worker, timer = self._idle.popitem()
            timer.cancel()
            self._assign(worker, call)
        if self._is_closing and not (self._waiting or self._busy):
            self._is_over.set()
            return
        wanted = min(len(self._waiting), self._settings.max_workers - len(self._busy) - len(self._idle))
        if self._start_failure:
            wanted = 0
        try:
            while len(self._starting) < wanted:
                self._start_worker()
        except Exception as error:  # The framework ended while it had no workers.
            self._lose_cluster(error)
            return
        if (surplus := len(self._starting) - wanted) > 0:
            for worker in list(islice((it for it in reversed(self._starting) if not it.is_placed), surplus)):
                del self._starting[worker]
                worker.begin_stop()
        if self._start_failure and not (self._starting or self._busy or self._idle):
            self.fail(self._start_failure)

    def _take(self) -> FunctionCall | None:
        while self._waiting:
            call, _ = self._waiting.popitem(last=False)
            if call.tries or call.set_running_or_notify_cancel():
                return call
        return None

    def _assign(self, worker: Worker, call: FunctionCall) -> None:
        self._busy.add(worker)
        worker.call = call
        call.tries += 1
        if call.handles and not self._values.are_with(worker, call.handles):
            self._run_beside(self._supply_and_send(worker, call))
        else:
            worker.channel.send(call.payload, partial(self._answered, worker, call))

    async def _supply_and_send(self, worker: Worker, call: FunctionCall) -> None:
        try:
            if await self._values.supply(worker, [*call.handles]) and worker.call is call:
                worker.channel.send(call.payload, partial(self._answered, worker, call))
        except (MemoryError, OSError) as error:
            if worker.call is call and not worker.channel.closed.is_set():
                self._assign_next(worker)
                call.set_exception(error.with_traceback(None))

    def _answered(self, worker: Worker, call: FunctionCall, kind: int, answer: bytearray) -> None:
        self._assign_next(worker)  # First, so that the worker is busy while its answer is unpickled.
        call.settle(kind, answer, worker.host)

    def _assign_next(self, worker: Worker) -> None:
        if call := self._take():
            self._assign(worker, call)
        else:
            worker.call = None
            self._busy.discard(worker)
            self._idle[worker] = self._loop.call_later(self._settings.idle_timeout, self._stop_idle, worker)
        self._balance()

    def _stop_idle(self, worker: Worker) -> None:
        del self._idle[worker]
        worker.begin_stop()
        if not (self._busy or self._idle):  # Some agents could run workers, so later calls deserve new tries.
            self._failed_starts, self._start_failure = 0, None

    def _start_worker(self) -> None:
        worker = self._new_worker()
        self._starting[worker] = None
        self._run_beside(self._supervise(worker))

    def _run_beside(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _supervise(self, worker: Worker) -> None:
        try:
            await worker.supervise(self._work(worker))
        except ExceptionGroup as errors:  # The framework has ended.
            self._lose_cluster(errors.exceptions[0])

    def _lose_cluster(self, cause: Exception) -> None:
        failure = BrokenExecutor(f"The executor has lost the cluster: {cause}")
        failure.__cause__ = cause
        self.fail(failure)

    async def _work(self, worker: Worker) -> None:
        try:
            has_started = await worker.start(self._settings.first_call)
        except BrokenExecutor as error:
            has_started = False
            self._failed_starts += 1
            log.info("%s", error)
            if self._failed_starts >= MAX_FAILED_STARTS:
                self._start_failure = error
        self._starting.pop(worker, None)
        if has_started and not self._is_over.is_set():
            self._failed_starts, self._start_failure = 0, None
            self._started += 1
            self._assign_next(worker)
            await worker.await_loss()
            await self._lose(worker)
        self._balance()

    async def _lose(self, worker: Worker) -> None:
        if worker in self._idle:
            self._idle.pop(worker).cancel()
        held = self._values.forget(worker)
        ending = await worker.describe_end() if worker.call and worker.call.tries > self._settings.retries else ""
        self._busy.discard(worker)
        call, worker.call = worker.call, None
        if call and ending:
            tries = f" for the last of {call.tries} tries" * (call.tries > 1)
            holding = f"Shared values took {held / MEGABYTE:,.0f} MB of its `mem`. " * (held >= MEGABYTE)
            call.set_exception(
                WorkerLostError(f"The worker on {worker.host} was lost during this call{tries}. {holding}{ending}")
            )
        elif call:
            self._waiting[call] = None
            self._waiting.move_to_end(call, last=False)
