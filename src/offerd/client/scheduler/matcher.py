"""Gets offers for waiting tasks and for the framework's own loops, and answers every offer.

offerd is sent requests, and answers with offers cut to size. Where requests cannot do the work, because the master is
Mesos or has answered with something unusable, the role is revived and tasks are fitted into plain offers.
"""

import asyncio
import math
import random
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import TypeAlias

from offerd.client.jobs.placement import Lot, Place, merge_offers
from offerd.client.jobs.request import MAX_COUNT
from offerd.client.jobs.requested_job import RequestedJob
from offerd.client.scheduler.inbox import Tray
from offerd.client.scheduler.offers import Offer, Operation
from offerd.client.scheduler.operations import Operations
from offerd.client.scheduler.queues import Backlog, Line
from offerd.client.scheduler.subscription import Subscription
from offerd.client.scheduler.tracker import Tracker
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call

REFUSE_SECONDS = 1.0
# A gang gathers plain offers for about this long. The spread keeps two gangs from each holding half for ever.
GATHER_SECONDS = (5.0, 15.0)
# Each call repeats all open requests, so the more there are, the longer changes are gathered for the next one.
PAUSE_SECONDS_PER_LINE = 0.0005

Launches: TypeAlias = dict[Lot, list[pb.TaskInfo]]


class Matcher:
    def __init__(
        self, subscription: Subscription, tracker: Tracker, operations: Operations, master_takes_requests: bool
    ) -> None:
        self._subscription, self._tracker, self._operations = subscription, tracker, operations
        self._loop = asyncio.get_running_loop()
        self._backlog = Backlog(master_takes_requests)
        self._tray = Tray()
        self._in_hand: set[Offer] = set()
        self._held: dict[str, pb.Offer] = {}  # Plain offers that gangs gather, by ID.
        self._release: asyncio.TimerHandle | None = None
        self._declines: defaultdict[float, list[pb.OfferID]] = defaultdict(list)  # By how long they are refused.
        self._asking: asyncio.TimerHandle | None = None
        self._next_ask = 0.0
        self._requested = self._has_launched = False
        self._launches_until_ask = math.inf  # Finite while more waits than one call could ask for.
        self._revived: set[str] = set()
        self._newly_read: set[str] = set()  # A new loop must see what earlier ones have refused.

    def reset(self) -> None:
        """Offers, requests and revivals all end with the connection."""
        self._requested = False
        self._revived.clear()
        self._held.clear()
        self._tray.clear()
        self._time_gathering()
        self._ask_soon()

    def close(self) -> None:
        self._backlog.clear()
        self._tray.close()
        for offer in self._in_hand:
            offer.answer()
        self.reset()

    def recount(self, job: RequestedJob) -> None:
        self._backlog.recount(job)
        self._ask_soon()

    def take_turns(self) -> None:
        """Call this now and then, so that lines that cannot be served do not keep those behind from being asked for."""
        if self._launches_until_ask < math.inf:
            if not self._has_launched:
                self._backlog.rotate()
            self._ask_soon()
        self._has_launched = False

    def flush(self) -> None:
        """Send the launches that the framework's code has made in this turn."""
        for offer in [offer for offer in self._in_hand if offer._operations]:
            offer.answer()

    def offered(self, offers: Iterable[pb.Offer]) -> None:
        answers = defaultdict(list)
        for offer in offers:
            if offer.request_name:
                answers[offer.request_name].append(offer)
            else:
                self._held[offer.id.value] = offer
        for name, answer in answers.items():
            self._take_answer(self._backlog.named(name), merge_offers(answer))
        self._match_held()

    def rescinded(self, offer_id: str) -> None:
        self._held.pop(offer_id, None)
        self._tray.remove(offer_id)

    async def read(self, roles: Sequence[str], refuse_seconds: float) -> AsyncGenerator[Offer, None]:
        self._tray.readers.update(roles)
        self._newly_read.update(roles)
        self._ask_soon()
        try:
            while lot := await self._tray.next(roles):
                offer = Offer(lot, self._subscription.info, self._tracker, self._answer, refuse_seconds)
                self._in_hand.add(offer)
                try:
                    yield offer
                finally:
                    self._in_hand.discard(offer)
                    offer.answer()
        finally:
            self._tray.readers.subtract(roles)
            self._suppress_idle_roles()
            for role in roles:
                while not self._tray.readers[role] and (lot := self._tray.pop(role)):
                    self._answer(lot, [], REFUSE_SECONDS)

    def _ask_soon(self) -> None:
        self._asking = self._asking or self._loop.call_at(self._next_ask, self._ask)

    def _ask(self) -> None:
        """Tell the master what is wanted now. Answers to earlier requests may cross this, and are then surplus."""
        self._send_declines()  # Their filters must not outlast the revival.
        self._asking, lines = None, list(self._backlog.front())
        self._next_ask = self._loop.time() + PAUSE_SECONDS_PER_LINE * len(lines)
        asked = sum(min(line.waiting, MAX_COUNT) for line in lines)
        is_all = len(lines) == len(self._backlog) and asked == sum(line.waiting for line in lines)
        self._launches_until_ask = math.inf if is_all else asked / 2
        requests = [line.message() for line in lines if line.uses_requests]
        if requests or self._requested:
            self._subscription.send(Call(type=Call.REQUEST, request=Call.Request(requests=requests)))
        self._requested = bool(requests)
        roles = {line.role for line in lines if not line.uses_requests}
        roles |= {role for role in +self._tray.readers if role in self._newly_read or role not in self._revived}
        self._newly_read.clear()
        if roles:
            self._revived |= roles
            self._subscription.send(Call(type=Call.REVIVE, revive=Call.Revive(roles=sorted(roles))))
        self._match_held()

    def _wanting_offers(self) -> set[str]:
        return {*+self._tray.readers, *(line.role for line in self._backlog.front() if not line.uses_requests)}

    def _suppress_idle_roles(self) -> None:
        if self._revived and (idle := self._revived - self._wanting_offers()):
            self._revived -= idle
            self._subscription.send(Call(type=Call.SUPPRESS, suppress=Call.Suppress(roles=sorted(idle))))

    def _take_answer(self, line: Line | None, lots: list[Lot]) -> None:
        launches: Launches = {}
        if line:
            self._serve(line, lots, launches)
            if line.waiting and line.uses_requests and len(launches) < len(lots):
                # Asking again would bring the same agent, such as one that has a task of a job with `one_per` already.
                line.uses_requests = False
                self._ask_soon()
        for lot in lots:
            self._settle(lot, launches)

    def _match_held(self) -> None:
        by_role: defaultdict[str, list[Lot]] = defaultdict(list)
        for lot in merge_offers(self._held.values()):
            by_role[lot.role].append(lot)
        launches, gathered = Launches(), set[Lot]()
        for line in [line for line in self._backlog.front() if not line.uses_requests] if by_role else ():
            gathered.update(place.lot for place in self._serve(line, by_role[line.role], launches))
        self._suppress_idle_roles()
        for lots in by_role.values():
            for lot in lots:
                if lot in launches or lot not in gathered:
                    self._pass_on(lot, launches)
        self._time_gathering()

    def _serve(self, line: Line, lots: Sequence[Lot], launches: Launches) -> list[Place]:
        """Launch what fits. Returns the places of a gang that needs more."""
        places = line.first.find_places(lots, line.waiting)
        if line.first.request.gang and len(places) < line.waiting:
            return places
        start = 0
        while start < len(places) and line.waiting:
            job = line.first
            own = places[start : start + job.waiting]
            try:
                infos = job.launch(own, self._subscription.info)
            except Exception:  # The job's readers get it.
                self._tracker.kill_job(job.id)
                continue
            self._tracker.add(job, (info.task_id.value for info in infos))
            self._backlog.recount(job)
            for place, info in zip(own, infos, strict=True):
                place.lot.free -= place.resources
                launches.setdefault(place.lot, []).append(info)
            start += len(own)
        if places:
            self._has_launched = True
            self._launches_until_ask -= len(places)
            if self._launches_until_ask <= 0:
                self._ask_soon()
        return []

    def _pass_on(self, lot: Lot, launches: Launches) -> None:
        if lot in launches or not self._tray.readers[lot.role]:
            self._settle(lot, launches)
        else:
            for offer in lot.offers:
                self._tray.put(self._held.pop(offer.id.value))

    def _settle(self, lot: Lot, launches: Launches) -> None:
        if tasks := launches.get(lot):
            self._answer(lot, [Operation(type=Operation.LAUNCH, launch=Operation.Launch(task_infos=tasks))], 0)
        else:
            self._answer(lot, [], REFUSE_SECONDS)

    def _answer(self, lot: Lot, operations: list[Operation], refuse_seconds: float) -> None:
        offer_ids = [offer.id for offer in lot.offers]
        for offer_id in offer_ids:
            self.rescinded(offer_id.value)
        if operations:
            self._operations.add(operations, lot.agent.id)
            filters = pb.Filters(refuse_seconds=refuse_seconds)
            accept = Call.Accept(offer_ids=offer_ids, operations=operations, filters=filters)
            self._subscription.send(Call(type=Call.ACCEPT, accept=accept))
        else:
            if not self._declines:
                self._loop.call_soon(self._send_declines)
            self._declines[refuse_seconds] += offer_ids

    def _send_declines(self) -> None:
        while self._declines:
            seconds, offer_ids = self._declines.popitem()
            decline = Call.Decline(offer_ids=offer_ids, filters=pb.Filters(refuse_seconds=seconds))
            self._subscription.send(Call(type=Call.DECLINE, decline=decline))

    def _time_gathering(self) -> None:
        if self._held and not self._release:
            self._release = self._loop.call_later(random.uniform(*GATHER_SECONDS), self._give_back)
        elif self._release and not self._held:
            self._release.cancel()
            self._release = None

    def _give_back(self) -> None:
        for lot in merge_offers(self._held.values()):
            self._pass_on(lot, {})
        self._time_gathering()
