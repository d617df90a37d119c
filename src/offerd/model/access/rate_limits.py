"""--rate_limits: the calls of a principal's frameworks wait in one queue, and leave it at a set rate."""

import math
from collections import deque
from collections.abc import Callable

from offerd.model.access.strict_json import parse_strictly
from offerd.model.errors import InvalidError, UnavailableError
from offerd.model.services import Clock
from offerd.wire.proto.mesos_pb2 import RateLimit, RateLimits

DEFAULT_CAPACITY = 100_000
MAX_WAITING_BYTES = 256 << 20
CALLS_PER_TURN = 250


class Throttle:
    def __init__(self, clock: Clock, limit: RateLimit) -> None:
        self._clock, self._gap = clock, 1 / limit.qps
        self._capacity = limit.capacity if limit.HasField("capacity") else DEFAULT_CAPACITY
        self._waiting: deque[tuple[Callable[[], object], int]] = deque()
        self._bytes = 0
        self._next_at = -math.inf

    def submit(self, call: Callable[[], object], size: int) -> None:
        """Run `call`, which must not raise, now if the rate allows, and otherwise when its turn comes."""
        now = self._clock.monotonic()
        if not self._waiting and now >= self._next_at:
            self._next_at = now + self._gap
            call()
            return
        if len(self._waiting) >= self._capacity or self._bytes + size > MAX_WAITING_BYTES:
            raise UnavailableError(f"Call dropped: capacity({self._capacity}) exceeded; see --rate_limits")
        if not self._waiting:
            self._clock.call_later(self._next_at - now, self._release)
        self._waiting.append((call, size))
        self._bytes += size

    def _release(self) -> None:
        """Timers are coarser than a high rate, so several calls may be due."""
        now = self._clock.monotonic()
        due: list[Callable[[], object]] = []
        while self._waiting and self._next_at <= now and len(due) < CALLS_PER_TURN:
            call, size = self._waiting.popleft()
            self._bytes -= size
            self._next_at += self._gap
            due.append(call)
        if self._waiting:
            self._clock.call_later(max(self._next_at - now, 0), self._release)
        for call in due:
            call()


class Throttles:
    def __init__(self, clock: Clock, limits: RateLimits) -> None:
        self._own = {it.principal: Throttle(clock, it) if it.HasField("qps") else None for it in limits.limits}
        capacity = limits.aggregate_default_capacity if limits.HasField("aggregate_default_capacity") else None
        shared = RateLimit(qps=limits.aggregate_default_qps, capacity=capacity)
        self._shared = Throttle(clock, shared) if shared.qps else None

    def of(self, principal: str) -> Throttle | None:
        return self._own.get(principal, self._shared)


def parse_rate_limits(text: str) -> RateLimits:
    limits = parse_strictly(RateLimits, text)
    if len({it.principal for it in limits.limits}) < len(limits.limits):
        raise InvalidError("a principal is listed twice; keep one")
    rates = [it.qps for it in limits.limits if it.HasField("qps")]
    rates += [limits.aggregate_default_qps] if limits.HasField("aggregate_default_qps") else []
    if not all(1e-6 <= rate < math.inf for rate in rates):
        raise InvalidError("a 'qps' must be above zero; leave it out for no limit")
    return limits
