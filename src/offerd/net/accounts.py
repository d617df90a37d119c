"""How callers share a daemon fairly: the time of its event loop, and the things that can run out."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

H = TypeVar("H")

SLICE_SECONDS = 0.05  # All connections of one caller share this time, and then the other callers have a turn.
STEP_SECONDS = 0.003  # What the next step of a read is expected to take.
MAX_READS = 128  # The reads that one caller may have in progress. Each may hold a snapshot of the cluster.
RECOUNT_SECONDS = 0.1

Callback: TypeAlias = Callable[[], object]


class CallerAccount:
    """The share of one caller, which is a remote address or a user of this machine."""

    __slots__ = ("__weakref__", "_next_reads", "_queue", "_reads", "_subscribing", "is_trusted", "spent")

    def __init__(self, is_trusted: bool = False) -> None:
        self.is_trusted = is_trusted
        self.spent = 0.0  # Seconds used of this slice. Past `SLICE_SECONDS`, work goes through `defer`.
        self._subscribing: asyncio.Lock | None = None
        self._queue: deque[Callback] | None = None
        self._reads = 0
        self._next_reads: list[asyncio.Future[None]] = []

    @property
    def subscribing(self) -> asyncio.Lock:
        """A caller opens one event stream at a time, since the first event is a copy of the whole state."""
        self._subscribing = self._subscribing or asyncio.Lock()
        return self._subscribing

    @property
    def has_reads_waiting(self) -> bool:
        return bool(self._next_reads)

    def defer(self, callback: Callback) -> None:
        """Run the callback in a later turn, after this caller's earlier ones. The callback adds its time to `spent`."""
        if self._queue is None:
            self._queue = deque()
            asyncio.get_running_loop().call_soon(self._begin_slice, self._queue)
        self._queue.append(callback)

    async def read(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work` within the caller's slices. Of the reads that must wait, the newest starts first."""
        try:
            while self._reads >= MAX_READS:
                self._next_reads.append(asyncio.get_running_loop().create_future())
                await self._next_reads[-1]
            self._reads += 1
            try:
                await _Metered(self, work)
            finally:
                self._reads -= 1
        finally:
            work.close()  # In case it has not begun.
            while self._next_reads and self._reads < MAX_READS:
                if not (waiter := self._next_reads.pop()).done():
                    waiter.set_result(None)
                    break

    def _begin_slice(self, queue: deque[Callback]) -> None:
        self.spent = 0.0
        for _ in range(len(queue)):
            if self.spent > SLICE_SECONDS:
                break
            queue.popleft()()
        if queue:
            asyncio.get_running_loop().call_soon(self._begin_slice, queue)
        else:
            self._queue = None


class _Metered(Generator[Any, None, None]):
    """Awaits a coroutine, charges each of its steps to an account, and defers a step if the slice is spent."""

    def __init__(self, account: CallerAccount, work: Coroutine[Any, Any, None]) -> None:
        self._account, self._work, self._has_waited = account, work, False

    def __await__(self) -> Generator[Any, None, None]:
        return self

    def send(self, value: None) -> Any:
        account = self._account
        if account.spent > SLICE_SECONDS and not self._has_waited:
            turn = asyncio.get_running_loop().create_future()
            account.defer(partial(self._wake, turn))
            return next(turn.__await__())
        self._has_waited, started = False, time.monotonic()
        try:
            return self._work.send(value)
        finally:
            account.spent += time.monotonic() - started

    def throw(self, *error: Any) -> Any:
        try:
            return self._work.throw(*error)
        finally:
            del error  # The error's traceback holds this frame, which would be a cycle.

    def _wake(self, turn: asyncio.Future[None]) -> None:
        if not turn.done():
            self._has_waited = True
            self._account.spent += STEP_SECONDS
            turn.set_result(None)


class SharedPool(Generic[H]):
    """Something that can run out. A caller may take all that is free. After that, the largest holder is evicted.

    No fixed share would do, since one address may stand for a single script or for a whole fleet of agents.
    """

    def __init__(self, capacity: int, evict: Callable[[H], object], assured: int = 0) -> None:
        """`evict` is called with each holder that loses its part. Each caller may hold `assured`, whatever is free."""
        self.capacity, self.used, self._evict, self._assured = capacity, 0, evict, assured
        self._totals: dict[CallerAccount, int] = {}
        self._holders: dict[CallerAccount, dict[H, int]] = {}  # What each holds, the oldest first.
        self._largest_holder: CallerAccount | None = None
        self._recount_at = 0.0

    def take(self, account: CallerAccount, holder: H, size: int = 1) -> bool:
        """Make `holder` hold `size` in all, and return whether there was room."""
        if account in self._holders:
            self.release(account, holder)
        if has_room := self.used + size <= self.capacity or self.make_room(account, size):
            self.hold(account, holder, size)
        return has_room

    def make_room(self, account: CallerAccount, size: int = 1) -> bool:
        """Evict from callers who hold more than this one would, and return whether there is room."""
        wanted = self._totals.get(account, 0) + size
        while self.used + size > self.capacity:
            if not (other := self.largest_holder()) or self._totals[other] <= max(wanted, self._assured):
                return wanted <= self._assured
            self._drop(other, next(reversed(self._holders[other])))
        return True

    def hold(self, account: CallerAccount, holder: H, size: int = 1) -> None:
        """Record a new holder, whether or not there is room."""
        self.used += size
        if account in self._holders:
            self._holders[account][holder] = size
            self._totals[account] += size
        else:
            self._holders[account], self._totals[account] = {holder: size}, size

    def release(self, account: CallerAccount, holder: Any) -> None:
        if not (holders := self._holders.get(account)) or holder not in holders:
            return
        size = holders.pop(holder)
        self.used -= size
        if holders:
            self._totals[account] -= size
        else:
            del self._holders[account], self._totals[account]
            if self._largest_holder is account:
                self._largest_holder = None

    def drop_oldest(self, account: CallerAccount | None) -> None:
        if account in self._holders:
            self._drop(account, next(iter(self._holders[account])))

    def _drop(self, account: CallerAccount, holder: H) -> None:
        self.release(account, holder)
        self._evict(holder)

    def holders(self) -> list[H]:
        return [holder for holders in self._holders.values() for holder in holders]

    def held_by(self, account: CallerAccount) -> int:
        return self._totals.get(account, 0)

    def largest_holder(self) -> CallerAccount | None:
        """The answer is cached, since finding it looks at every caller, and a flood would ask with each attempt."""
        if self._largest_holder is None or time.monotonic() > self._recount_at:
            self._largest_holder = max(self._totals, key=self._totals.__getitem__, default=None)
            self._recount_at = time.monotonic() + RECOUNT_SECONDS * min(1, len(self._totals) / 10_000)
        return self._largest_holder
