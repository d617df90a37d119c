"""Calls that may take many turns of the event loop. Those of one caller take effect in the order in which they came."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Hashable
from inspect import isawaitable
from typing import Any, TypeVar, cast

from offerd.master.backlog import Backlog
from offerd.model.errors import OfferdError, UnavailableError
from offerd.net.limits import SMALL_BYTES
from offerd.wire.errors import WireError
from offerd.wire.steps import Job, Steps

T = TypeVar("T")

MAX_WAITING_BYTES = 128 << 20  # The bound for one caller. All callers together may have four times as much.
CALL_OVERHEAD_BYTES = 1024


class LongCalls:
    """Queues calls by caller, and bounds the memory that waiting calls take."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.busy = backlog.queues  # These callers must submit even their shortest calls, to keep them in order.
        self.waiting_bytes: Counter[Hashable] = Counter()
        self._all_waiting_bytes = 0

    def submit(self, caller: Hashable, steps: Steps[T], size: int = 0) -> T | asyncio.Future[T]:
        """Queue a call, and return its result if it ends at once, or else a future. Cancelling that does not stop it.

        `size` is the size of the call's body, which stays in memory until the call ends.
        """
        self.check_room(caller, size)
        call = _Call(steps)
        self._backlog.in_order(caller, self._run(caller, call))
        if call.has_ended:
            return cast(T, call.result())
        call.size, call.future = size + CALL_OVERHEAD_BYTES, asyncio.get_running_loop().create_future()
        self._count(caller, call.size)
        return call.future

    def check_room(self, caller: Hashable, size: int) -> None:
        is_crowded = size > SMALL_BYTES and self._all_waiting_bytes > 4 * MAX_WAITING_BYTES
        if is_crowded or self.waiting_bytes.get(caller, 0) > MAX_WAITING_BYTES:
            raise UnavailableError(f"Over {MAX_WAITING_BYTES} bytes of calls wait for the master; try again later")

    def _run(self, caller: Hashable, call: "_Call") -> Job:
        try:
            call.value = yield from call.steps
        except (OfferdError, WireError) as error:
            call.error = error.with_traceback(None)  # The traceback would keep the parsed call alive.
        call.has_ended = True
        if call.future:
            self._count(caller, -call.size)
            call.answer(call.future)

    def _count(self, caller: Hashable, size: int) -> None:
        self._all_waiting_bytes += size
        self.waiting_bytes[caller] += size
        if not self.waiting_bytes[caller]:
            del self.waiting_bytes[caller]


class _Call:
    value: Any = None
    error: Exception | None = None
    future: asyncio.Future[Any] | None = None
    has_ended = False
    size = 0

    def __init__(self, steps: Steps[Any]) -> None:
        self.steps = steps

    def result(self) -> Any:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # The traceback refers to this object, which would make a cycle.

    def answer(self, future: asyncio.Future[Any]) -> None:
        if future.cancelled():
            return
        if self.error is None:
            future.set_result(self.value)
        else:
            fail(future, self.error)


def fail(future: asyncio.Future[Any], error: Exception) -> None:
    """Fail a future whose caller may have hung up, without the event loop reporting the unread error as a bug."""
    future.set_exception(error)
    future.exception()


async def outcome(submitted: T | Awaitable[T]) -> T:
    return await submitted if isawaitable(submitted) else submitted
