"""Calls that may take many turns of the event loop. Those of one caller take effect in the order in which they came."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Hashable
from inspect import isawaitable
from typing import Any, TypeVar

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
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        counted_bytes = 0

        def run(future: asyncio.Future[T]) -> Job:
            try:
                result = yield from steps
            except (OfferdError, WireError) as error:
                fail(future, error.with_traceback(None))  # The traceback would keep the parsed call alive.
            else:
                if not future.cancelled():
                    future.set_result(result)
            if counted_bytes:
                self._count(caller, -counted_bytes)

        self._backlog.in_order(caller, run(future))
        if not future.done():
            counted_bytes = size + CALL_OVERHEAD_BYTES
            self._count(caller, counted_bytes)
            return future
        try:
            return future.result()
        finally:
            del future  # An error's traceback refers to this frame, which would make a cycle.

    def check_room(self, caller: Hashable, size: int) -> None:
        is_crowded = size > SMALL_BYTES and self._all_waiting_bytes > 4 * MAX_WAITING_BYTES
        if is_crowded or self.waiting_bytes.get(caller, 0) > MAX_WAITING_BYTES:
            raise UnavailableError(f"Over {MAX_WAITING_BYTES} bytes of calls wait for the master; try again later")

    def _count(self, caller: Hashable, size: int) -> None:
        self._all_waiting_bytes += size
        self.waiting_bytes[caller] += size
        if not self.waiting_bytes[caller]:
            del self.waiting_bytes[caller]


def fail(future: asyncio.Future[Any], error: Exception) -> None:
    """Fail a future whose caller may have hung up, without the event loop reporting the unread error as a bug."""
    if not future.cancelled():
        future.set_exception(error)
        future.exception()


async def outcome(submitted: T | Awaitable[T]) -> T:
    return await submitted if isawaitable(submitted) else submitted
