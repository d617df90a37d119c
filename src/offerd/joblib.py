"""Importing this module gives joblib the backend "offerd", which runs its calls on a `ClusterExecutor`."""

import asyncio
import io
import math
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import cloudpickle

try:
    from joblib import register_parallel_backend
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"offerd.joblib needs {error.name}. Install it with: pip install 'offerd[joblib]'", name=error.name
    ) from None

from offerd.client import ClusterExecutor, Operator, Request, Shared
from offerd.client.connection.config import default_master
from offerd.client.futures.handles import is_array
from offerd.client.futures.program import thread_limits
from offerd.client.jobs.placement import place

__all__ = ["OfferdBackend"]

MAX_WORKERS = 512  # For n_jobs=-1. Each is a connection, and a process may commonly have 1,024 open files.
MAX_SHARED_ARRAYS = 128  # Each is an open file too. Further arrays travel with their batch.
IDLE_SECONDS = 10
_SIZES = ("cpus", "mem", "disk", "gpus", "constraints")


class OfferdBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """`options` are those of `ClusterExecutor`. With `n_jobs=-1` there are as many workers as the cluster can hold."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self, nesting_level: int | None = None, inner_max_num_threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._max_workers = options.pop("max_workers", None)
        self._options = {"name": "joblib", "cpus": 1, "mem": 512, "idle_timeout": IDLE_SECONDS, **options}
        self._options["master"] = options.get("master") or default_master()
        self._token = object()
        self._depth = 0  # How many calls of `Parallel` are under way.
        self._calls: set[Future[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if (n_jobs := n_jobs or self.default_n_jobs) > 0:
            return n_jobs
        return max(2, int(self._max_workers or self._room) + 1 + n_jobs)  # With one, joblib would run the calls here.

    def configure(self, n_jobs: int = 1, parallel: Any = None, **settings: Any) -> int:
        self.parallel, n_jobs = parallel, self.effective_n_jobs(n_jobs)
        if n_jobs == 1:  # joblib runs the calls itself.
            return 1
        threads = thread_limits(self.inner_max_num_threads or max(1, math.floor(self._options["cpus"])))
        self._wanted: dict[str, Any] = self._options | {
            "max_workers": min(n_jobs, self._max_workers or n_jobs),
            "environment": threads | dict(self._options.get("environment") or {}),
        }
        self._most_bytes = settings.get("max_nbytes") if settings.get("mmap_mode") == "r" else None
        return n_jobs

    def start_call(self) -> None:
        # Files may have changed since another backend sent them.
        has_files = self._wanted.get("upload") or self._wanted.get("requirements")
        self._executor = _last_executor.get(self._wanted, self._token if has_files else None)
        self._arrays = _SharedArrays(self._executor.share, self._most_bytes)
        self._depth += 1

    def submit(self, func: Callable[[], object], callback: Callable[..., object] | None = None) -> Future[Any]:
        try:
            future = self._executor.submit(_Batch(func, self._arrays))
        except Exception as error:  # joblib submits from callbacks, where an exception would be lost.
            future = Future()
            future.set_exception(error)
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        if callback:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name in joblib 1.4.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def stop_call(self) -> None:
        self._depth -= 1
        if not self._depth:
            del self._executor, self._arrays
            _last_executor.drop_after(self._wanted["idle_timeout"])

    def terminate(self) -> None:
        self.reset_batch_stats()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if [it for it in list(self._calls) if not (it.cancel() or it.done())]:
            self._executor.kill_workers()

    @cached_property
    def _room(self) -> int:
        """How many workers the cluster would hold if it were idle."""
        request = Request(ports=1, **{name: self._options[name] for name in _SIZES if name in self._options})

        async def count() -> int:
            async with Operator(self._options["master"]) as master:
                return len(place(request, MAX_WORKERS, await master.agent_totals()))

        with ThreadPoolExecutor(1) as thread:  # In a notebook, this thread has an event loop already.
            return thread.submit(asyncio.run, count()).result()


class _SharedArrays:
    """The large arrays of one call of `Parallel`. Each is shared while the last or an unfinished batch has it."""

    def __init__(self, share: Callable[[object], Shared], most_bytes: int | None) -> None:
        self._share, self._most_bytes = share, most_bytes
        self._by_id: weakref.WeakValueDictionary[int, Shared] = weakref.WeakValueDictionary()
        self._arrays: weakref.WeakKeyDictionary[Shared, object] = weakref.WeakKeyDictionary()  # So no `id` is reused.
        self._of_last_batch: list[Shared] = []

    def write(self, batch: object) -> bytes:
        pickler = _BatchPickler(file := io.BytesIO(), self._handle_of)
        pickler.dump(batch)
        self._of_last_batch = pickler.handles
        return file.getvalue()

    def _handle_of(self, array: Any) -> Shared | None:
        if self._most_bytes is None or array.nbytes <= self._most_bytes:
            return None
        if not (handle := self._by_id.get(id(array))) and len(self._by_id) < MAX_SHARED_ARRAYS:
            handle = self._by_id[id(array)] = self._share(array)
            self._arrays[handle] = array
        return handle


class _Batch:
    """Is unpickled as joblib's batch of calls, with shared values in place of its large arrays."""

    def __init__(self, batch: Callable[[], object], arrays: _SharedArrays) -> None:
        self._batch, self._arrays = batch, arrays

    def __call__(self) -> object:
        return self._batch()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._arrays.write(self._batch),)


class _BatchPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, handle_of: Callable[[Any], Shared | None]) -> None:
        super().__init__(file)
        self._handle_of = handle_of
        self.handles: list[Shared] = []

    def reducer_override(self, value: Any) -> Any:
        if is_array(value) and (handle := self._handle_of(value)):
            self.handles.append(handle)
            return handle.__reduce__()
        return super().reducer_override(value)


class _LastExecutor:
    """Workers are kept from one `Parallel` to the next. An executor that is dropped shuts down once it is unused."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: tuple[object, ClusterExecutor] | None = None
        self._timer = threading.Timer(0, self._drop)

    def get(self, options: dict[str, Any], owner: object) -> ClusterExecutor:
        with self._lock:
            self._timer.cancel()
            key = os.getpid(), owner, options
            if not (self._kept and self._kept[0] == key and self._kept[1].is_open):
                self._kept = key, ClusterExecutor(**options)
            return self._kept[1]

    def drop_after(self, seconds: float) -> None:
        with self._lock:
            self._timer.cancel()
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), self._drop)
            self._timer.daemon = True
            self._timer.start()

    def _drop(self) -> None:
        with self._lock:
            self._kept = None


_last_executor = _LastExecutor()
register_parallel_backend("offerd", OfferdBackend)
