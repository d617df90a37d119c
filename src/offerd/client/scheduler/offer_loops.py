"""Passes the offers that no job takes to the user's own `async for offer in scheduler.offers()` loops."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any

from offerd.client.jobs.placement import MergedOffer
from offerd.client.scheduler.inbox import OfferInbox
from offerd.client.scheduler.matcher import REFUSE_SECONDS, Launches, OfferMatcher, Operation
from offerd.client.scheduler.offers import Offer
from offerd.client.scheduler.operations import OperationTracker
from offerd.client.scheduler.queues import RequestQueue
from offerd.client.scheduler.subscription import Subscription
from offerd.client.scheduler.tracker import TaskTracker
from offerd.model.services import Timer


class AsyncioClock:
    """The running event loop as a `Clock`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.time, self.monotonic = time.time, self._loop.time

    def call_later(self, delay: float, callback: Callable[..., object], *args: Any) -> Timer:
        return self._loop.call_later(delay, callback, *args)

    def call_soon(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon(callback)


class MatcherWithLoops(OfferMatcher):
    def __init__(
        self,
        subscription: Subscription,
        tracker: TaskTracker,
        operations: OperationTracker,
        master_takes_requests: bool,
    ) -> None:
        super().__init__(subscription, tracker, AsyncioClock(), random.uniform, master_takes_requests)
        self._tasks, self._operations = tracker, operations
        self._inbox = OfferInbox()
        self._being_read: set[Offer] = set()
        self._newly_read: set[str] = set()  # Roles to revive, so that a new loop sees what others declined.

    def reset(self) -> None:
        self._inbox.clear()
        super().reset()

    def close(self) -> None:
        self._inbox.close()
        for offer in self._being_read:
            offer.answer()
        super().close()

    def flush(self) -> None:
        """Send the launches that the framework's code has made in this turn."""
        for offer in [offer for offer in self._being_read if offer._operations]:
            offer.answer()

    def rescinded(self, offer_id: str) -> None:
        super().rescinded(offer_id)
        self._inbox.remove(offer_id)

    async def read(self, roles: Sequence[str], refuse_seconds: float) -> AsyncGenerator[Offer, None]:
        self._inbox.readers.update(roles)
        self._newly_read.update(roles)
        self._ask_soon()
        try:
            while merged := await self._inbox.next(roles):
                offer = Offer(merged, self._subscription.info, self._tasks, self._answer, refuse_seconds)
                self._being_read.add(offer)
                try:
                    yield offer
                finally:
                    self._being_read.discard(offer)
                    offer.answer()
        finally:
            self._inbox.readers.subtract(roles)
            self._suppress_idle_roles()
            for role in roles:
                while not self._inbox.readers[role] and (merged := self._inbox.pop(role)):
                    self._answer(merged, [], REFUSE_SECONDS)

    def _roles_to_revive(self, queues: Iterable[RequestQueue]) -> set[str]:
        read = {role for role in +self._inbox.readers if role in self._newly_read or role not in self._revived}
        self._newly_read.clear()
        return super()._roles_to_revive(queues) | read

    def _wanting_offers(self) -> set[str]:
        return super()._wanting_offers() | set(+self._inbox.readers)

    def _pass_on(self, merged: MergedOffer, launches: Launches) -> None:
        if merged in launches or not self._inbox.readers[merged.role]:
            super()._pass_on(merged, launches)
        else:
            for offer in merged.offers:
                self._inbox.put(self._held.pop(offer.id.value))

    def _answer(self, merged: MergedOffer, operations: list[Operation], refuse_seconds: float) -> None:
        self._operations.add(operations, merged.agent.id)
        super()._answer(merged, operations, refuse_seconds)
