"""Gets offers for waiting tasks, and answers every offer. It is synchronous, so it also runs on virtual time.

offerd's master is sent requests, and answers each with offers of just the right size. Where requests cannot do the
work, because the master is Mesos or its answer was unusable, the role is revived instead. Tasks are then fitted into
plain offers, which are those that answer no request.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

from offerd.client.jobs.placement import MergedOffer, Place, merge_offers
from offerd.client.scheduler.pace import Pace
from offerd.client.scheduler.queues import RequestQueue, WaitingJob, WaitingJobs, are_related
from offerd.model.errors import InvalidError, OfferdError
from offerd.model.phrases import INVALID_REQUEST
from offerd.model.services import Clock, Timer
from offerd.model.slots.queues import MAX_COUNT
from offerd.model.slots.series import can_pass_on
from offerd.model.tasks import PARTITION_AWARE_STATES, TERMINAL_TASK_STATES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call

REFUSE_SECONDS = 1.0
# A gang holds plain offers for a random time in this range, so that two gangs do not each hold half for ever.
GATHER_SECONDS = (5.0, 15.0)
# Each call repeats all open requests, so the more there are, the longer changes are gathered for the next one.
PAUSE_SECONDS_PER_REQUEST = 0.0005
# How the master refuses a REQUEST call for one of the requests that `queues` names.
_REFUSED_REQUEST = re.compile(rf"{INVALID_REQUEST} '([\w-]+-\d+)': (.+)")
_ENDED = TERMINAL_TASK_STATES | PARTITION_AWARE_STATES

Operation = pb.Offer.Operation
Launches: TypeAlias = dict[MergedOffer, list[pb.TaskInfo]]


class Sender(Protocol):
    info: pb.FrameworkInfo

    def send(self, call: Call) -> None: ...


class JobTracker(Protocol):
    """Is told what becomes of each `WaitingJob`."""

    def add(self, job: Any, task_ids: Iterable[str]) -> None: ...

    def kill_job(self, job_id: str) -> None: ...

    def refuse(self, job: Any, error: Exception) -> None: ...


class OfferMatcher:
    def __init__(
        self,
        subscription: Sender,
        tracker: JobTracker,
        clock: Clock,
        uniform: Callable[[float, float], float],
        master_takes_requests: bool,
    ) -> None:
        self._subscription, self._tracker, self._clock, self._uniform = subscription, tracker, clock, uniform
        self._waiting = WaitingJobs(master_takes_requests)
        self._held: dict[str, pb.Offer] = {}  # Plain offers that are kept until a gang has enough, by ID.
        self._release_timer: Timer | None = None
        self._declines: defaultdict[float, list[pb.OfferID]] = defaultdict(list)  # By `refuse_seconds`.
        self._ask_timer: Timer | None = None
        self._next_ask = 0.0
        self._requested = self._has_launched = False
        self._launches_until_ask = math.inf  # Finite while more tasks wait than one call can ask for.
        self._revived: set[str] = set()
        self._paced: dict[str, tuple[Pace, bool]] = {}  # By task ID, with whether the task is the last of its series.

    def reset(self) -> None:
        """Forget offers, requests and revivals, which all end with the connection."""
        self._requested = False
        self._revived.clear()
        self._held.clear()
        self._update_release_timer()
        self._ask_soon()

    def close(self) -> None:
        self._waiting.clear()
        self.reset()

    def recount(self, job: WaitingJob) -> None:
        self._waiting.recount(job)
        self._ask_soon()

    def rotate_queues(self) -> None:
        """Call this now and then, so that queues that cannot be served do not keep later ones from being requested."""
        if self._launches_until_ask < math.inf:
            if not self._has_launched:
                self._waiting.rotate()
            self._ask_soon()
        self._has_launched = False

    def offered(self, offers: Iterable[pb.Offer]) -> None:
        answers = defaultdict(list)
        for offer in offers:
            if offer.request_name:
                answers[offer.request_name].append(offer)
            else:
                self._held[offer.id.value] = offer
        for name, answer in answers.items():
            self._take_answer(self._waiting.named(name), merge_offers(answer))
        self._match_held()

    def refused(self, error: OfferdError) -> bool:
        """If the master refused a call for the request of some jobs, fail only those. Returns whether it did."""
        if not (match := _REFUSED_REQUEST.search(str(error))):
            return False
        for job in list(queue.jobs) if (queue := self._waiting.named(match[1])) else ():
            self._tracker.refuse(job, InvalidError(f"The master refuses the job: {match[2].rstrip('.')}."))
        self._requested = True  # The requests of the call before are still open.
        self._ask_soon()
        return True

    def updated(self, status: pb.TaskStatus) -> None:
        """Call this with each status update, from which the matcher learns how brief a job's tasks are."""
        if status.state in _ENDED and (paced := self._paced.pop(status.task_id.value, None)):
            pace, is_last = paced
            pace.running -= is_last
            if status.state == pb.TASK_DROPPED:
                pace.on_cut_short(self._clock.monotonic())
            elif status.slot_seconds > 0:
                pace.on_task_ran(status.slot_seconds)

    def rescinded(self, offer_id: str) -> None:
        self._held.pop(offer_id, None)

    def request_name(self, job: WaitingJob) -> str | None:
        """The name of the request that asks for the job's waiting tasks."""
        queue = self._waiting.queue_of(job)
        return queue.name if queue and queue.uses_requests else None

    def requests(self) -> Iterable[RequestQueue]:
        """The queues that the master is asked for."""
        return self._waiting.front()

    def _ask_soon(self) -> None:
        self._ask_timer = self._ask_timer or self._clock.call_later(
            max(0, self._next_ask - self._clock.monotonic()), self._ask
        )

    def _ask(self) -> None:
        """Tell the master what is wanted now."""
        self._send_declines()  # First, so that REVIVE clears their filters.
        self._ask_timer, queues = None, list(self._waiting.front())
        self._next_ask = self._clock.monotonic() + PAUSE_SECONDS_PER_REQUEST * len(queues)
        asked = sum(min(queue.tasks, MAX_COUNT) for queue in queues)
        is_all = len(queues) == len(self._waiting) and asked == sum(queue.tasks for queue in queues)
        self._launches_until_ask = math.inf if is_all else asked / 2
        requests = [queue.message() for queue in queues if queue.uses_requests]
        if requests or self._requested:
            self._subscription.send(Call(type=Call.REQUEST, request=Call.Request(requests=requests)))
        self._requested = bool(requests)
        if roles := self._roles_to_revive(queues):
            self._revived |= roles
            self._subscription.send(Call(type=Call.REVIVE, revive=Call.Revive(roles=sorted(roles))))
        self._match_held()

    def _roles_to_revive(self, queues: Iterable[RequestQueue]) -> set[str]:
        return {queue.role for queue in queues if not queue.uses_requests}

    def _wanting_offers(self) -> set[str]:
        return {queue.role for queue in self._waiting.front() if not queue.uses_requests}

    def _suppress_idle_roles(self) -> None:
        if self._revived and (idle := self._revived - self._wanting_offers()):
            self._revived -= idle
            self._subscription.send(Call(type=Call.SUPPRESS, suppress=Call.Suppress(roles=sorted(idle))))

    def _take_answer(self, queue: RequestQueue | None, merged_offers: list[MergedOffer]) -> None:
        launches: Launches = {}
        if queue:
            self._serve(queue, merged_offers, launches)
            if queue.tasks and queue.uses_requests and len(launches) < len(merged_offers):
                # Asking again would bring the same agent, such as one that has a task of a job with `one_per` already.
                queue.uses_requests = False
                self._ask_soon()
        for merged in merged_offers:
            self._launch_or_decline(merged, launches)

    def _match_held(self) -> None:
        by_role: defaultdict[str, list[MergedOffer]] = defaultdict(list)
        for merged in merge_offers(self._held.values()):
            by_role[merged.role].append(merged)
        launches, gathered = Launches(), set[MergedOffer]()
        for queue in [queue for queue in self._waiting.front() if not queue.uses_requests] if by_role else ():
            gathered.update(place.offer for place in self._serve(queue, by_role[queue.role], launches))
        self._suppress_idle_roles()
        for merged_offers in by_role.values():
            for merged in merged_offers:
                if merged in launches or merged not in gathered:
                    self._pass_on(merged, launches)
        self._update_release_timer()

    def _serve(self, queue: RequestQueue, merged_offers: Sequence[MergedOffer], launches: Launches) -> list[Place]:
        """Launch what fits. Returns the places of a gang that needs more."""
        places = queue.first.find_places(merged_offers, queue.tasks)
        if queue.first.request.gang and len(places) < queue.tasks:
            return places
        start = 0
        while start < len(places) and queue.tasks:
            job, pace = queue.first, queue.pace
            own = places[start : start + job.waiting]
            is_paced = job.waiting > len(own) and all(map(_takes_series, own)) and not are_related(job.request)
            length = pace.length(job.waiting, len(own), self._clock.monotonic()) if is_paced else 1
            try:
                infos = job.launch([place for place in own for _ in range(length)], self._subscription.info)
            except Exception:  # The job raises it to its readers.
                self._tracker.kill_job(job.id)
                continue
            self._tracker.add(job, (info.task_id.value for info in infos))
            self._waiting.recount(job)
            for number, place in enumerate(own):
                place.offer.free -= place.resources
                series = infos[number * length : (number + 1) * length]
                if is_paced:
                    self._begin_series(series, pace)
                launches.setdefault(place.offer, []).extend(series)
            if length > 1:  # The master takes each slot for one task, and would offer too many.
                self._ask_soon()
            start += len(own)
        if places:
            self._has_launched = True
            self._launches_until_ask -= len(places)
            if self._launches_until_ask <= 0:
                self._ask_soon()
        return []

    def _begin_series(self, tasks: Sequence[pb.TaskInfo], pace: Pace) -> None:
        for earlier, task in pairwise(tasks):
            task.runs_after.value = earlier.task_id.value
            self._paced[earlier.task_id.value] = pace, False
        self._paced[tasks[-1].task_id.value] = pace, True
        pace.running += 1

    def _pass_on(self, merged: MergedOffer, launches: Launches) -> None:
        """Deal with a plain offer that no gang keeps."""
        self._launch_or_decline(merged, launches)

    def _launch_or_decline(self, merged: MergedOffer, launches: Launches) -> None:
        if tasks := launches.get(merged):
            launch = Operation(type=Operation.LAUNCH, launch=Operation.Launch(task_infos=tasks))
            self._answer(merged, [*merged.preparations, launch], 0)
        else:
            self._answer(merged, [], REFUSE_SECONDS)

    def _answer(self, merged: MergedOffer, operations: list[Operation], refuse_seconds: float) -> None:
        offer_ids = [offer.id for offer in merged.offers]
        for offer_id in offer_ids:
            self.rescinded(offer_id.value)
        if operations:
            filters = pb.Filters(refuse_seconds=refuse_seconds)
            accept = Call.Accept(offer_ids=offer_ids, operations=operations, filters=filters)
            self._subscription.send(Call(type=Call.ACCEPT, accept=accept))
        else:
            if not self._declines:
                self._clock.call_soon(self._send_declines)
            self._declines[refuse_seconds] += offer_ids

    def _send_declines(self) -> None:
        while self._declines:
            seconds, offer_ids = self._declines.popitem()
            decline = Call.Decline(offer_ids=offer_ids, filters=pb.Filters(refuse_seconds=seconds))
            self._subscription.send(Call(type=Call.DECLINE, decline=decline))

    def _update_release_timer(self) -> None:
        if self._held and not self._release_timer:
            self._release_timer = self._clock.call_later(self._uniform(*GATHER_SECONDS), self._release_held)
        elif self._release_timer and not self._held:
            self._release_timer.cancel()
            self._release_timer = None

    def _release_held(self) -> None:
        for merged in merge_offers(self._held.values()):
            self._pass_on(merged, {})
        self._update_release_timer()


def _takes_series(place: Place) -> bool:
    return place.offer.offers[0].takes_series and not place.offer.preparations and can_pass_on(place.resources)
