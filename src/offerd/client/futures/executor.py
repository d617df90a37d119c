"""The user's side of the pool, which any thread may call."""

import asyncio
import atexit
import contextlib
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from itertools import chain, islice
from typing import Any, ParamSpec, TypeVar

import uvloop

from offerd.client.futures.calls import FunctionCall, main_anchor, write_call
from offerd.client.futures.pool import Pool, PoolSettings
from offerd.client.futures.program import SHELL, Program
from offerd.client.futures.worker import Worker
from offerd.client.jobs.command import Command
from offerd.client.jobs.request import Constraint, Request
from offerd.client.sandbox import Sandboxes
from offerd.client.scheduler.scheduler import Scheduler

P = ParamSpec("P")
T = TypeVar("T")

FAILOVER_SECONDS = 10  # If the client dies, the master then kills the workers that had yet to connect to it.


class ClusterExecutor(Executor):
    """Runs functions on up to `max_workers` workers, each a task with `cpus`, `mem`, `disk` and `gpus`.

    Workers start when calls wait, and go after `idle_timeout` seconds without one. A call whose worker dies raises
    `WorkerLostError`, after `retries` more tries. Agents need only the client's minor version of Python, which `python`
    or `image` may name. Making an executor registers a framework called `name`, and raises if that fails.
    """

    def __init__(
        self,
        master: str | None = None,
        *,
        max_workers: int = 32,
        cpus: float = 1,
        mem: float | str = 512,
        disk: float | str = 0,
        gpus: int = 0,
        constraints: Sequence[Constraint] = (),
        role: str | None = None,
        name: str = "functions",
        initializer: Callable[..., object] | None = None,
        initargs: Sequence[object] = (),
        retries: int = 0,
        idle_timeout: float = 30,
        python: str | None = None,
        image: str = "",
        uris: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(master, str | None):
            raise TypeError(f"The first argument is the master's address. Did you mean max_workers={master!r}?")
        if max_workers < 1 or retries < 0 or not idle_timeout >= 0:
            raise ValueError("max_workers must be at least 1, and retries and idle_timeout at least 0.")
        if not (initializer is None or callable(initializer)):
            raise TypeError("initializer must be a callable")

        def initialize() -> None:
            if initializer:
                initializer(*initargs)

        self._anchor = main_anchor() if initializer else None
        capabilities = ["GPU_RESOURCES"] * bool(gpus)
        self._thread = _PoolThread(
            partial(Scheduler, master, name, role=role, capabilities=capabilities, failover_timeout=FAILOVER_SECONDS),
            Request(cpus=cpus, mem=mem, disk=disk, gpus=gpus, ports=1, constraints=constraints),
            Program(python, Command([SHELL], environment or {}, image=image, uris=uris)),
            PoolSettings(name, max_workers, retries, idle_timeout, write_call(self._anchor, initialize, (), {})),
        )
        self._lock, self._is_shut_down = threading.Lock(), False
        weakref.finalize(self, self._thread.close).atexit = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """The function and its arguments are pickled now, so later changes to them do not count."""
        thread, error = self._thread, None
        try:
            payload = write_call(self._anchor, fn, args, kwargs)
        except pickle.PicklingError as cause:
            payload, error = b"", cause
        call = FunctionCall(payload, thread.withdraw)
        with self._lock:
            if failure := thread.pool.failure:
                raise BrokenExecutor(*failure.args) from failure.__cause__
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if not error:
                thread.add(call)
        if error:
            call.set_exception(error)
        return call

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """With `chunksize`, that many items are sent together. That is much faster for calls of under a millisecond."""
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout)
        rows = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(rows, chunksize)), [])
        # A lambda is sent whole, where a function of this module would need offerd on the agent.
        return chain.from_iterable(super().map(lambda chunk: [fn(*row) for row in chunk], chunks, timeout=timeout))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down = True
            self._thread.close(cancel_futures)
        if wait:
            self._thread.finish()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # The workers of a local pool would have had the signal too.
            self._thread.abandon()
        self.shutdown()


class _PoolThread:
    """The thread that runs the pool. It has no reference to the executor, so that a dropped executor is collected."""

    pool: Pool
    _loop: asyncio.AbstractEventLoop

    def __init__(
        self, connect: Callable[[], Scheduler], request: Request, program: Program, settings: PoolSettings
    ) -> None:
        self._connect, self._request, self._program, self._settings = connect, request, program, settings
        self._started: Future[None] = Future()
        self._ended = threading.Event()
        # A daemon, since Python waits for other threads before it runs what `atexit` has.
        self._thread = threading.Thread(target=self._run, name="offerd-executor", daemon=True)
        self._thread.start()
        self._started.result()
        atexit.register(self.finish)

    def add(self, call: FunctionCall) -> None:
        if not self._call_in_loop(self.pool.add, call):
            call.set_exception(self.pool.failure)

    def withdraw(self, call: FunctionCall) -> None:
        self._call_in_loop(self.pool.withdraw, call)

    def close(self, cancel: bool = False) -> None:
        self._call_in_loop(self.pool.close, cancel)

    def abandon(self) -> None:
        self.close(cancel=True)
        self._call_in_loop(self.pool.fail, BrokenExecutor("The executor was interrupted."))

    def finish(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError("A future's callback cannot wait for its executor. Use shutdown(wait=False).")
        self.close()
        try:
            if self._thread.is_alive():  # A forked child has no such thread.
                self._ended.wait()  # An interrupted `join` would take the thread for ended.
        except KeyboardInterrupt:
            self.abandon()
            self._ended.wait()
            raise

    def _call_in_loop(self, callback: Callable[..., object], *args: object) -> bool:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *args)
            return True
        return False

    def _run(self) -> None:
        try:
            uvloop.run(self._serve())
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            atexit.unregister(self.finish)
            self._ended.set()

    async def _serve(self) -> None:
        async with self._connect() as scheduler, Sandboxes(scheduler.login) as sandboxes:
            self._loop = asyncio.get_running_loop()
            self.pool = Pool(self._settings, partial(Worker, scheduler, sandboxes, self._request, self._program))
            self._started.set_result(None)
            await self.pool.run()
