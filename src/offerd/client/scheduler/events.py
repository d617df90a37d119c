"""The events that `Scheduler.events` yields, and the queue that they wait in."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from datetime import UTC, datetime, timedelta
from typing import TypeAlias

from msgspec import Struct

from offerd.client.jobs.task import Task
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call

MAX_UNREAD = 1000  # How many events are kept while nobody reads them.


class Message(Struct, frozen=True):
    """A message from an executor. `Scheduler.send` takes it as the address for a reply."""

    agent_id: str
    executor_id: str
    data: bytes


class Failure(Struct, frozen=True):
    """An executor has ended or, without an `executor_id`, an agent is lost. Their tasks have updates of their own."""

    agent_id: str
    executor_id: str | None


class OperationResult(Struct, frozen=True):
    """The outcome of reserving, unreserving, or making or destroying a volume."""

    operation: str  # RESERVE, UNRESERVE, CREATE or DESTROY.
    state: str  # Such as OPERATION_FINISHED.
    message: str

    @property
    def succeeded(self) -> bool:
        return self.state == "OPERATION_FINISHED"


class Downtime(Struct, frozen=True):
    start: datetime
    duration: timedelta | None  # None if the agent is not expected back.

    @classmethod
    def of(cls, window: pb.Unavailability) -> "Downtime":
        duration = timedelta(microseconds=window.duration.nanoseconds // 1000) if window.HasField("duration") else None
        return cls(datetime.fromtimestamp(window.start.nanoseconds / 1e9, UTC), duration)


class InverseOffer(Struct, frozen=True):
    """The master asks the framework to leave an agent before its maintenance. The answer only informs operators."""

    agent_id: str
    downtime: Downtime
    _id: str
    _send: Callable[[Call], None]

    def __repr__(self) -> str:
        return f"InverseOffer(agent_id={self.agent_id!r}, downtime={self.downtime!r})"

    def accept(self, quiet_seconds: float = 3600) -> None:
        call = Call(type=Call.ACCEPT_INVERSE_OFFERS)
        self._answer(call, call.accept_inverse_offers, quiet_seconds)

    def decline(self, quiet_seconds: float = 60) -> None:
        """Decline to leave. The master asks again after `quiet_seconds`."""
        call = Call(type=Call.DECLINE_INVERSE_OFFERS)
        self._answer(call, call.decline_inverse_offers, quiet_seconds)

    def _answer(self, call: Call, answer: Call.AcceptInverseOffers | Call.DeclineInverseOffers, seconds: float) -> None:
        answer.inverse_offer_ids.add(value=self._id)
        answer.filters.refuse_seconds = seconds
        self._send(call)


SchedulerEvent: TypeAlias = Task | Message | Failure | OperationResult | InverseOffer


class EventQueue:
    """The unread events. Each goes to one reader."""

    def __init__(self) -> None:
        self._unread: deque[SchedulerEvent] = deque()
        self._readers = 0
        self._changed = asyncio.Event()
        self._is_closed = False

    def put(self, event: SchedulerEvent) -> None:
        self._unread.append(event)
        if self._readers:
            self._changed.set()
        elif len(self._unread) > MAX_UNREAD:
            self._unread.popleft()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()

    async def read(self) -> AsyncGenerator[SchedulerEvent, None]:
        self._readers += 1
        try:
            while self._unread or not self._is_closed:
                if self._unread:
                    yield self._unread.popleft()
                else:
                    self._changed.clear()
                    await self._changed.wait()
        finally:
            self._readers -= 1
