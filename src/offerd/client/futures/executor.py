"""The user's side of the pool, which any thread may call."""

import asyncio
import atexit
import contextlib
import logging
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from itertools import chain, islice
from typing import Any, ParamSpec, TypeVar

import uvloop

from offerd.client.futures.calls import FunctionCall, main_anchor, write_call
from offerd.client.futures.factory import WorkerFactory
from offerd.client.futures.handles import Shared, write_value
from offerd.client.futures.pool import Pool, PoolSettings
from offerd.client.futures.sharing import SharedValues
from offerd.client.jobs.request import Constraint
from offerd.client.racing import race
from offerd.client.uploads.upload import UploadSource

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

_FOREIGN_HANDLE = "A handle works only with the executor whose `share` made it. Share the value with this one too."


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
        upload: "UploadSource | None" = None,
        requirements: "UploadSource | None" = None,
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
        first_call, handles = write_call(self._anchor, initialize, (), {})
        if handles:
            raise ValueError(_FOREIGN_HANDLE)
        factory = WorkerFactory(
            master,
            name=name,
            cpus=cpus,
            mem=mem,
            disk=disk,
            gpus=gpus,
            constraints=constraints,
            role=role,
            python=python,
            image=image,
            uris=uris,
            environment=environment,
            upload=upload,
            requirements=requirements,
        )
        self._thread = _PoolThread(factory, PoolSettings(max_workers, retries, idle_timeout, first_call))
        self._max_workers = max_workers  # Dask reads this, as it does of the standard library's executors.
        self._lock, self._is_shut_down = threading.Lock(), False
        weakref.finalize(self, self._thread.close).atexit = False

    @property
    def is_open(self) -> bool:
        """Whether it takes calls: it has not been shut down, and is not broken."""
        return not (self._is_shut_down or self._thread.pool.failure)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """The function and its arguments are pickled now, so later changes to them do not count."""
        thread, error = self._thread, None
        try:
            payload, handles = write_call(self._anchor, fn, args, kwargs)
        except pickle.PicklingError as cause:
            payload, handles, error = b"", [], cause
        if handles:
            self._check_own(handles)
        call = FunctionCall(payload, handles, thread.withdraw)
        with self._lock:
            self._check_open("cannot schedule new futures after shutdown")
            if not error:
                thread.add(call)
        if error:
            call.set_exception(error)
        return call

    def share(self, value: object, *, cache: bool = False) -> Shared:
        """Return a handle that calls may have anywhere in their arguments, and that the function sees as the value.

        The value is pickled now, and sent once to each machine. Its arrays are read-only, and all workers on a machine
        read the same memory. Each call unpickles the rest afresh; with `cache`, a worker does so once, and its calls
        get the same object. The value is freed when the handle has been dropped and its calls are done.
        """
        handle, file = write_value(value, self._thread, cache)
        with self._lock, contextlib.ExitStack() as on_refusal:
            if file is not None:
                on_refusal.callback(os.close, file)
            self._check_own(handle.nested)
            self._check_open("cannot share a value after shutdown")
            if file is not None and self._thread.keep(handle, file):
                on_refusal.pop_all()
        return handle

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

    def kill_workers(self) -> None:
        """Shut down at once: cancel the calls that wait, and stop those that run, which raise `BrokenExecutor`."""
        self._thread.abandon()
        self.shutdown(wait=False)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is KeyboardInterrupt:  # The workers of a local pool would have had the signal too.
            self._thread.abandon()
        self.shutdown()

    def _check_open(self, refusal: str) -> None:
        if failure := self._thread.pool.failure:
            raise BrokenExecutor(*failure.args) from failure.__cause__
        if self._is_shut_down:
            raise RuntimeError(refusal)

    def _check_own(self, handles: Iterable[Shared]) -> None:
        if any(it.owner is not self._thread for it in handles):
            raise ValueError(_FOREIGN_HANDLE)


class _PoolThread:
    """The thread that runs the pool. It has no reference to the executor, so that a dropped executor is collected."""

    pool: Pool
    _values: SharedValues
    _loop: asyncio.AbstractEventLoop

    def __init__(self, factory: WorkerFactory, settings: PoolSettings) -> None:
        self._factory, self._settings = factory, settings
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

    def keep(self, handle: Shared, file: int) -> bool:
        """Take over a value's file for as long as its handle lives. Returns False if the pool has ended."""
        weakref.finalize(handle, self._call_in_loop, self._values.drop, handle.key).atexit = False
        return self._call_in_loop(self._values.add, handle.key, file)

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
        self._loop, factory = asyncio.get_running_loop(), self._factory
        async with factory:
            with contextlib.closing(SharedValues(factory.memory)) as self._values:
                self.pool = Pool(self._settings, factory.new_worker, self._values)
                self._started.set_result(None)
                await race(self.pool.run(), self._explain_waits())

    async def _explain_waits(self) -> None:
        async for cause in self._factory.causes_of_waits(self.pool.count_stalled):
            log.warning("Calls are waiting, since no worker has found room. %s", cause)
