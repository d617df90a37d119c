"""Gets offers for waiting tasks, and answers every offer.

offerd is sent requests, and answers with offers cut to size. Where requests cannot do the work, because the master is
Mesos or has answered with something unusable, the role is revived and tasks are fitted into plain offers.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from offerd.client.job import Job
from offerd.client.placement import Lot, Place, merge_offers
from offerd.client.subscription import Subscription
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call

REFUSE_SECONDS = 1.0
# A gang gathers plain offers for about this long. The spread keeps two gangs from each holding half for ever.
GATHER_SECONDS = (5.0, 15.0)


class Matcher:
    def __init__(self, subscription: Subscription, jobs: dict[str, Job], master_takes_requests: bool) -> None:
        self._subscription = subscription
        self._jobs = jobs
        self._master_takes_requests = master_takes_requests
        self._revived = self._requested = False
        self._held: dict[str, pb.Offer] = {}  # Plain offers, by ID.
        self._release: asyncio.TimerHandle | None = None

    def reset(self) -> None:
        """Offers, requests and revivals all end with the connection."""
        self._revived = self._requested = False
        self._held.clear()
        self._time_gathering()

    def ask(self) -> None:
        """Tell the master what is wanted now. Answers to earlier requests may cross this, and are then surplus."""
        requests = [job.request.message(job.id, job.waiting) for job in self._waiting(by_request=True)]
        if requests or self._requested:
            self._subscription.send(Call(type=Call.REQUEST, request=Call.Request(requests=requests)))
        self._requested = bool(requests)
        if self._waiting(by_request=False):
            self._revived = True
            self._subscription.send(Call(type=Call.REVIVE))
        self._match_held()

    def offered(self, offers: Iterable[pb.Offer]) -> None:
        answers = defaultdict(list)
        for offer in offers:
            if offer.request_name:
                answers[offer.request_name].append(offer)
            else:
                self._held[offer.id.value] = offer
        for name, answer in answers.items():
            self._take_answer(self._jobs.get(name), merge_offers(answer))
        self._match_held()

    def rescinded(self, offer_id: str) -> None:
        self._held.pop(offer_id, None)

    def _waiting(self, by_request: bool) -> list[Job]:
        return [
            job
            for job in self._jobs.values()
            if job.waiting and (job.uses_requests and self._master_takes_requests) == by_request
        ]

    def _take_answer(self, job: Job | None, lots: list[Lot]) -> None:
        launches: dict[Lot, list[pb.TaskInfo]] = {}
        if job and _can_start(job, places := job.find_places(lots)):
            self._launch(job, places, launches)
        self._answer(lots, launches)
        if job and job.waiting and job.uses_requests and len(launches) < len(lots):
            # Asking again would bring the same agent: Mesos's constraints let any value of a numeric attribute pass.
            job.uses_requests = False
            self.ask()

    def _match_held(self) -> None:
        if not (self._held or self._revived):
            return
        lots, launches, gathered = merge_offers(self._held.values()), dict[Lot, list[pb.TaskInfo]](), set[Lot]()
        for job in self._waiting(by_request=False):
            places = job.find_places(lots)
            if _can_start(job, places):
                self._launch(job, places, launches)
            else:
                gathered.update(place.lot for place in places)
        if self._revived and not self._waiting(by_request=False):
            self._revived = False
            self._subscription.send(Call(type=Call.SUPPRESS))
        self._answer([lot for lot in lots if lot in launches or lot not in gathered], launches)
        self._time_gathering()

    def _launch(self, job: Job, places: Sequence[Place], launches: dict[Lot, list[pb.TaskInfo]]) -> None:
        for place, task in zip(places, job.launch(places, self._subscription.info), strict=True):
            place.lot.free -= place.resources
            launches.setdefault(place.lot, []).append(task)

    def _answer(self, lots: Collection[Lot], launches: dict[Lot, list[pb.TaskInfo]]) -> None:
        for lot, tasks in launches.items():
            launch = pb.Offer.Operation(
                type=pb.Offer.Operation.LAUNCH, launch=pb.Offer.Operation.Launch(task_infos=tasks)
            )
            accept = Call.Accept(
                offer_ids=self._spend([lot]), operations=[launch], filters=pb.Filters(refuse_seconds=0)
            )
            self._subscription.send(Call(type=Call.ACCEPT, accept=accept))
        if offer_ids := self._spend(lot for lot in lots if lot not in launches):
            decline = Call.Decline(offer_ids=offer_ids, filters=pb.Filters(refuse_seconds=REFUSE_SECONDS))
            self._subscription.send(Call(type=Call.DECLINE, decline=decline))

    def _spend(self, lots: Iterable[Lot]) -> list[pb.OfferID]:
        offer_ids = [offer_id for lot in lots for offer_id in lot.offer_ids]
        for offer_id in offer_ids:
            self._held.pop(offer_id, None)
        return [pb.OfferID(value=offer_id) for offer_id in offer_ids]

    def _time_gathering(self) -> None:
        if self._held and not self._release:
            self._release = asyncio.get_running_loop().call_later(random.uniform(*GATHER_SECONDS), self._give_back)
        elif self._release and not self._held:
            self._release.cancel()
            self._release = None

    def _give_back(self) -> None:
        self._answer(merge_offers(self._held.values()), {})
        self._time_gathering()


def _can_start(job: Job, places: Sequence[Place]) -> bool:
    return not job.request.gang or len(places) == job.waiting
