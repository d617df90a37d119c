"""One submitter's framework: its subscription to the master, and the attempts that it has launched.

Every call to the master waits until all that was stored before it is durable. So an attempt is stored before it is
launched, and its end before the update is acknowledged. After any crash, reconciliation then finds out what became of
each stored attempt, and none is launched twice.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple, Protocol

import structlog

from offerd.client.scheduler.matcher import OfferMatcher
from offerd.client.scheduler.queues import RequestQueue, WaitingJob
from offerd.jobs.state.attempts import ENDED, End, end_of, fields_of, is_summary_of_end
from offerd.jobs.state.history import PastAttempt
from offerd.jobs.state.stored import Attempt, StoredFramework, Table
from offerd.jobs.state.world import Link, World
from offerd.model.errors import OfferdError
from offerd.model.listings.jobs import FRAMEWORK_PREFIX, AttemptState, Wait
from offerd.model.parsers import NANOSECONDS
from offerd.model.phrases import FRAMEWORK_REMOVED
from offerd.model.services import Timer
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.scheduler_pb2 import Call, Event

RECONCILE_SECONDS = 5.0
TASKS_PER_RECONCILE = 1000
RESUBSCRIBE_SECONDS = 5.0  # After the master has rejected the framework.
IDLE_SECONDS = 600.0  # A framework that has had no work for so long is torn down.
LOST_SECONDS = 14 * 86400.0  # How long an attempt's agent is expected back. A master forgets the agent after as long.
FAILOVER_SECONDS = 10 * 365 * 86400.0  # Services must outlast any outage of this framework.
LABEL = "offerd.jobs"  # Marks the frameworks that are the jobs framework's.

_CAPABILITIES = ("MULTI_ROLE", "PARTITION_AWARE", "RESERVATION_REFINEMENT")
_Capability = pb.FrameworkInfo.Capability

log = structlog.get_logger()


class Works(Protocol):
    """The jobs and the services, which are told what happens to their attempts."""

    def changed(self, attempt: Attempt, status: pb.TaskStatus) -> None: ...

    def ended(self, attempt: Attempt, end: End, record: PastAttempt) -> None:
        """An attempt that `is_lost` has ended once before, and this is how it really ended."""

    def downtimes_changed(self) -> None:
        """An agent's drain or maintenance has been announced or called off, or a new subscription has begun."""


class Waiter(WaitingJob, Protocol):
    def refuse(self, reason: str) -> None:
        """The master does not take the request for these tasks."""


@contextmanager
def refusing_on_error(waiter: Waiter) -> Iterator[None]:
    """Wrap the making of tasks in this, so that one job that cannot be launched does not stop all the others."""
    try:
        yield
    except Exception as error:
        waiter.refuse(f"Its tasks cannot be launched. {error}")
        raise  # The matcher catches this, and goes on with the next job.


class Downtime(NamedTuple):
    """When an agent that a framework is asked to leave is unavailable."""

    agent_id: str
    start: float
    end: float

    @classmethod
    def of(cls, offer: pb.InverseOffer) -> "Downtime":
        window, start = offer.unavailability, offer.unavailability.start.nanoseconds / NANOSECONDS
        seconds = window.duration.nanoseconds / NANOSECONDS if window.HasField("duration") else inf
        return cls(offer.agent_id.value, start, start + seconds)


class Framework:
    def __init__(self, world: World, works: Works, number: int, stored: StoredFramework) -> None:
        self._world, self._works, self.number, self._stored = world, works, number, stored
        self.submitter, self.owner, self.role = stored.submitter, stored.submitter.owner, stored.submitter.role
        self._frameworks = Table(world.store, "frameworks", StoredFramework)
        self._attempts = Table(world.store, "attempts", Attempt)
        self.info = _info_of(stored)
        self.attempts: dict[str, Attempt] = {}  # By task ID.
        self._unconfirmed: dict[str, None] = {}  # The attempts that the master is asked about, until it answers.
        self._downtimes: dict[str, Downtime] = {}  # By the ID of the inverse offer.
        self._matcher = OfferMatcher(self, self, world.clock, self._uniform, master_takes_requests=True)
        self._waiters: set[Waiter] = set()
        self._link: Link | None = None
        self._subscription: object | None = None  # Differs from one subscription to the next.
        self.subscribed_at = inf  # By the monotonic clock. Infinite without a subscription.
        self._rejection = ""
        self._timer: Timer | None = None
        self._busy_at = world.clock.monotonic()

    @property
    def is_dormant(self) -> bool:
        """Whether the master has no such framework, and no task waits or may yet turn up."""
        return not (self._timer or self._stored.id or self.attempts)

    def close(self) -> None:
        del self._matcher  # It refers back to this object.

    def resume(self) -> None:
        """Subscribe if the master may know this framework. Call this once the stored attempts are in `attempts`."""
        if self._stored.id:
            self._open()

    def recount(self, waiter: Waiter) -> None:
        """Call this whenever the number of tasks that wait may have changed."""
        self._matcher.recount(waiter)
        if waiter.waiting:
            self._waiters.add(waiter)
            self._open()
        else:
            self._waiters.discard(waiter)

    def wait_of(self, waiter: Waiter, avoids_downtimes: bool = False) -> Wait:
        if self._rejection:
            return Wait(f"The master refuses the framework of {self.owner.name}: {self._rejection}")
        if not self._subscription:
            return Wait("The jobs framework is connecting to the master.")
        where = " on an agent that is not about to be drained or maintained" if avoids_downtimes else ""
        return Wait(f"Waiting for resources{where}.", self._stored.id, self._matcher.request_name(waiter))

    def requests(self) -> Iterable[RequestQueue]:
        return self._matcher.requests()

    def downtimes(self) -> Iterable[Downtime]:
        return self._downtimes.values()

    def has_heard_of(self, attempt: Attempt) -> bool:
        """Whether the attempt was launched, or reported as live, on the present subscription."""
        return self._subscription is not None and attempt.task_id not in self._unconfirmed

    def save(self, attempt: Attempt) -> None:
        """Store a new or a changed attempt."""
        self.attempts[attempt.task_id] = attempt
        self._attempts.put(attempt.task_id, attempt)

    def kill(self, attempt: Attempt) -> None:
        if not attempt.is_killed:
            attempt.is_killed = True
            self.save(attempt)
            self._send_kill(attempt.task_id, attempt.agent.id)

    def send(self, call: Call) -> None:
        link, subscription = self._link, self._subscription
        if link and subscription:
            self._world.store.when_durable(lambda: link.send(call) if self._subscription is subscription else None)

    # What the matcher reports.

    def add(self, job: Waiter, task_ids: Iterable[str]) -> None:
        if not job.waiting:
            self._waiters.discard(job)

    def kill_job(self, job_id: str) -> None:
        """A waiter whose launch has raised has been refused already, by `refusing_on_error`."""

    def refuse(self, job: Waiter, error: Exception) -> None:
        job.refuse(str(error))

    # What the link reports.

    def receive(self, event: Event) -> None:
        match event.type:
            case Event.UPDATE:
                self._matcher.updated(event.update.status)
                self._update(event.update.status)
            case Event.OFFERS:
                self._matcher.offered(event.offers.offers)
            case Event.RESCIND:
                self._matcher.rescinded(event.rescind.offer_id.value)
            case Event.SUBSCRIBED:
                self._subscribed()
            case Event.INVERSE_OFFERS:
                # These stay unanswered, since the master then says when one no longer holds.
                self._downtimes |= {it.id.value: Downtime.of(it) for it in event.inverse_offers.inverse_offers}
                self._works.downtimes_changed()
            case Event.RESCIND_INVERSE_OFFER:
                self._downtimes.pop(event.rescind_inverse_offer.inverse_offer_id.value, None)
                self._works.downtimes_changed()

    def lost(self) -> None:
        self._subscription, self.subscribed_at = None, inf
        self._downtimes.clear()
        self._matcher.reset()

    def refused(self, error: OfferdError) -> bool:
        return self._matcher.refused(error)

    def rejected(self, reason: str) -> None:
        log.warning("the master rejected a framework", framework_id=self._stored.id, reason=reason)
        self.lost()
        self._link, self._rejection = None, reason
        is_removed = FRAMEWORK_REMOVED in reason
        ending = [it for it in self.attempts.values() if is_removed or it.is_killed]
        if ending and not is_removed:  # Each rejection repeats this, since a new master may not have known the tasks.
            self._world.kill(self._stored.id, [it.task_id for it in ending])
        for attempt in ending:  # Without a subscription, nothing tells how they end.
            if not attempt.is_lost:
                self._end(attempt, End(AttemptState.LOST, self._world.clock.time(), reason), may_return=True)
            if is_removed:
                self._forget(attempt)
        if is_removed or not (self.attempts or self._waiters):  # Or a revoked user would be tried for ever.
            self._set_id("")
        self._tick_in(0 if is_removed else RESUBSCRIBE_SECONDS)

    def _open(self) -> None:
        if not self._timer:
            self._tick_in(0)

    def _tick_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._world.clock.call_later(seconds, self._tick)

    def _tick(self) -> None:
        """Subscribe, repeat reconciliation, and leave once there has long been nothing to do."""
        now = self._world.clock.monotonic()
        self._tick_in(RECONCILE_SECONDS)
        if self._waiters or any(not it.is_lost for it in self.attempts.values()):
            self._busy_at = now
        if self._subscription and now - self._busy_at > IDLE_SECONDS:
            self.send(Call(type=Call.TEARDOWN))  # The ID is kept until the master rejects it, since this may be lost.
        elif self._subscription:
            self._reconcile()
            self._matcher.rotate_queues()
        elif not (self._link or self._stored.id or self._waiters):
            self._stop_ticking()
        elif not self._link:
            # The ID is chosen and stored here, so that no crash can leave the master a framework that nobody knows.
            self._set_id(self._stored.id or f"{FRAMEWORK_PREFIX}{self._world.new_token(12)}")
            self._world.store.when_durable(self._subscribe)

    def _subscribe(self) -> None:
        if self._stored.id and not self._link:
            self._link = self._world.subscribe(self.info, self)

    def _stop_ticking(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rejection = None, ""

    def _set_id(self, framework_id: str) -> None:
        if framework_id != self._stored.id:
            self._stored.id = self.info.id.value = framework_id
            self._frameworks.put(self.number, self._stored)

    def _subscribed(self) -> None:
        self._subscription, self.subscribed_at, self._rejection = object(), self._world.clock.monotonic(), ""
        self._matcher.reset()
        self._unconfirmed = dict.fromkeys(self.attempts)
        for attempt in list(self.attempts.values()):
            if attempt.is_lost and self._world.clock.time() - attempt.launched > LOST_SECONDS:
                self._forget(attempt)
            elif attempt.is_killed or attempt.is_lost:
                self._send_kill(attempt.task_id, attempt.agent.id)
        self._reconcile()
        self.send(Call(type=Call.RECONCILE, reconcile=Call.Reconcile()))  # Finds tasks that no attempt accounts for.
        self._works.downtimes_changed()

    def _reconcile(self) -> None:
        """A new master says nothing of a task until its agent has returned, so this is repeated."""
        task_ids = list(self._unconfirmed)
        for first in range(0, len(task_ids), TASKS_PER_RECONCILE):
            call = Call(type=Call.RECONCILE)
            for task_id in task_ids[first : first + TASKS_PER_RECONCILE]:
                agent_id = self.attempts[task_id].agent.id
                call.reconcile.tasks.add(task_id=pb.TaskID(value=task_id), agent_id=pb.AgentID(value=agent_id))
            self.send(call)

    def _update(self, status: pb.TaskStatus) -> None:
        if attempt := self.attempts.get(status.task_id.value):
            self._apply(attempt, status)
        elif status.state not in ENDED:
            self._send_kill(status.task_id.value, status.agent_id.value)
        if status.uuid:
            acknowledge = Call.Acknowledge(agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid)
            self.send(Call(type=Call.ACKNOWLEDGE, acknowledge=acknowledge))

    def _apply(self, attempt: Attempt, status: pb.TaskStatus) -> None:
        if is_summary_of_end(status):
            # The agent repeats its own update, which has the time, the cause and the exit code. An agent that is shut
            # down drops that update, so the master is asked again until it has come.
            self._unconfirmed[attempt.task_id] = None
            if status.state == pb.TASK_FINISHED and not attempt.is_finished:
                attempt.is_finished = True
                self.save(attempt)
            return
        was_unconfirmed = self._unconfirmed.pop(attempt.task_id, True) is None
        is_away = status.state == pb.TASK_UNREACHABLE
        if is_away and attempt.has_volume and not attempt.is_killed:  # It cannot be replaced elsewhere.
            self._unconfirmed[attempt.task_id] = None
        elif status.state in ENDED:
            if not attempt.is_lost or status.uuid or attempt.is_finished:
                self._end(attempt, end_of(attempt, status, self._world.clock.time()), may_return=is_away)
            elif not is_away:
                self._forget(attempt)
            return
        if attempt.is_lost or (attempt.is_killed and was_unconfirmed):
            self._send_kill(attempt.task_id, attempt.agent.id)
        if not attempt.is_lost:
            self._note_progress(attempt, status)

    def _note_progress(self, attempt: Attempt, status: pb.TaskStatus) -> None:
        if attempt.started is not None and status.state in (pb.TASK_STAGING, pb.TASK_STARTING):
            return  # The agent's first updates can arrive after the master has said that the task runs.
        now, before = self._world.clock.time(), (attempt.started, attempt.healthy_since)
        is_running = status.state == pb.TASK_RUNNING
        if is_running and attempt.started is None:
            attempt.started = status.timestamp if status.uuid and status.timestamp else now
        is_healthy = status.healthy if status.HasField("healthy") else bool(attempt.healthy_since)
        is_healthy = is_running and (is_healthy or not attempt.has_health_check)
        attempt.healthy_since = (attempt.healthy_since or now) if is_healthy else None
        if (attempt.started, attempt.healthy_since) != before:
            self.save(attempt)
        self._works.changed(attempt, status)

    def _end(self, attempt: Attempt, end: End, may_return: bool) -> None:
        self._works.ended(attempt, end, PastAttempt(**fields_of(attempt, self._stored.id, end)))
        if may_return and end.state is AttemptState.LOST:
            attempt.give_up()
            self.save(attempt)
            self._send_kill(attempt.task_id, attempt.agent.id)  # The master keeps this until the agent returns.
        else:
            self._forget(attempt)

    def _forget(self, attempt: Attempt) -> None:
        self.attempts.pop(attempt.task_id, None)
        self._unconfirmed.pop(attempt.task_id, None)
        self._attempts.delete(attempt.task_id)

    def _send_kill(self, task_id: str, agent_id: str) -> None:
        kill = Call.Kill(task_id=pb.TaskID(value=task_id), agent_id=pb.AgentID(value=agent_id) if agent_id else None)
        self.send(Call(type=Call.KILL, kill=kill))

    def _uniform(self, least: float, most: float) -> float:
        return least + self._world.random() * (most - least)


def _info_of(stored: StoredFramework) -> pb.FrameworkInfo:
    submitter = stored.submitter
    return pb.FrameworkInfo(
        id=pb.FrameworkID(value=stored.id),
        name=f"jobs of {submitter.owner.name}",
        user=submitter.owner.account,
        principal=submitter.owner.principal,
        roles=[submitter.role],
        checkpoint=True,
        failover_timeout=FAILOVER_SECONDS,
        labels=pb.Labels(labels=[pb.Label(key=LABEL)]),
        capabilities=[_Capability(type=_Capability.Type.Value(it)) for it in (*_CAPABILITIES, *submitter.capabilities)],
    )
