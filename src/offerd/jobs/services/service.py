"""One service: its instances, and the carrying out of each plan of `rollout`. Its timers use the monotonic clock."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from math import inf
from typing import NamedTuple

from offerd.client.jobs.definitions import ServiceDefinition
from offerd.jobs.services.homes import Homes
from offerd.jobs.services.launcher import Launcher
from offerd.jobs.services.rollout import Goal, plan
from offerd.jobs.services.versions import Release, Versions
from offerd.jobs.state.attempts import End
from offerd.jobs.state.framework import Downtime, Framework
from offerd.jobs.state.history import PastAttempt
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import Attempt, Home, StoredService, Submitter
from offerd.jobs.state.world import ListedAgent
from offerd.model.listings.jobs import AttemptState, ServiceState, Wait
from offerd.model.services import Timer
from offerd.model.tasks import next_backoff
from offerd.model.units import format_time
from offerd.wire.proto import mesos_pb2 as pb

ATTEMPTS_KEPT = 1000
MOVE_AHEAD_SECONDS = 900.0  # Instances leave an agent so long before its maintenance.
CATCH_UP_SECONDS = 1.0  # After subscribing, for the updates that had queued up on the agents to arrive.
CHECK_TIME_SECONDS = 60.0  # A wait for a time of day is cut into pieces of this length, since the clock may be set.
PAUSE_SECONDS_PER_INSTANCE = 0.0001  # Each plan looks at all instances, so a large service gathers its changes.


class _Backoff(NamedTuple):
    seconds: float
    until: float


class _Progress(NamedTuple):
    """How many indexes an update has done, and when that number last grew."""

    version: int
    done: int
    at: float


class Service:
    def __init__(self, state: State, name: str, stored: StoredService, on_gone: Callable[[str], object]) -> None:
        self._state, self._clock, self.name, self.stored, self._on_gone = state, state.clock, name, stored, on_gone
        self._versions, self.homes = Versions(state, name, stored), Homes(state, name)
        self.live: dict[str, Attempt] = {}  # By task ID.
        self._launchers: dict[tuple[int, int | None], Launcher] = {}
        self._backoffs: dict[tuple[int, int], _Backoff] = {}  # By version and index.
        self._numbers: dict[int, int] = {}  # By index, the number of its latest attempt.
        self._kill_times: dict[str, float] = {}  # Of the instances that have left the endpoints, by task ID.
        self._proven: dict[str, float | None] = {}  # By task ID, the `healthy_since` of the last plan's proven ones.
        self._progress = _Progress(0, 0, 0)
        self._is_settled = False
        self._timer: Timer | None = None
        self._timer_at = inf

    @property
    def release(self) -> Release:
        return self._versions.target

    @property
    def indexes(self) -> Collection[int]:
        if self.stored.is_removed:
            return ()
        return self.homes.by_index if self.release.settings.every_agent else range(self.stored.count)

    @property
    def condition(self) -> ServiceState:
        if self.stored.is_removed:
            return ServiceState.REMOVING
        if self._is_settled:
            return ServiceState.RUNNING
        if self._versions.is_failing or self.release.problem:
            return ServiceState.FAILING
        leaving, target = self.leaving(), self.stored.target
        is_old = (it.version != target or it.is_retired or it.agent.id in leaving for it in self.live.values())
        return ServiceState.UPDATING if any(is_old) else ServiceState.STARTING

    def is_healthy(self, instance: Attempt) -> bool:
        """Without a health check, an instance must first have run for `min_healthy`."""
        if instance.healthy_since is None or instance.is_retired:
            return False
        return instance.has_health_check or self._is_proven(instance, self._clock.time())

    def endpoint_of(self, instance: Attempt) -> str | None:
        return instance.endpoint if self.is_healthy(instance) else None

    def wait(self) -> Wait | None:
        if launcher := next((it for it in self._launchers.values() if it.waiting), None):
            home = self.homes.by_index.get(launcher.indexes[0])
            if home and launcher.release.settings.persistent_volume:
                place = f"{home.hostname}, where its volume is"
                return Wait(f"Instance {launcher.indexes[0]} waits until {place}, is active and has room.")
            return launcher.release.framework.wait_of(launcher, avoids_downtimes=bool(self.leaving()))
        now = self._clock.monotonic()
        if left := min((it.until - now for it in self._backoffs.values() if it.until > now), default=0):
            return Wait(f"Backing off: the next restart is in {format_time(left)}.")
        return None

    def leaving(self) -> set[str]:
        """The IDs of the agents that are being drained, or whose maintenance is near."""
        return self._leaving_at(self._clock.time())

    # What users ask for.

    def define(self, settings: ServiceDefinition, submitter: Submitter) -> None:
        self._versions.define(settings, submitter)
        self._unsettle()

    def scale(self, count: int, *, is_removed: bool = False) -> None:
        self._versions.scale(count, is_removed)
        self._unsettle()

    def roll_back(self) -> None:
        self._versions.roll_back()
        self._unsettle()

    # What happens to instances and agents.

    def adopt(self, instance: Attempt) -> None:
        self.live[instance.task_id] = instance
        self._numbers[instance.index] = max(instance.number, self._numbers.get(instance.index, 0))

    def launched(self, instance: Attempt) -> None:
        instance.number = self._numbers.get(instance.index, 0) + 1
        self.adopt(instance)
        self._framework_of(instance).save(instance)
        if instance.has_volume:
            self.homes.set(instance.index, Home(instance.agent.id, instance.agent.hostname))

    def changed(self, instance: Attempt, status: pb.TaskStatus) -> None:
        self._versions.note_digest(instance.version, status.container_status.image_digest)
        self.converge_soon()

    def ended(self, instance: Attempt, end: End, record: PastAttempt) -> None:
        del self.live[instance.task_id]
        self._kill_times.pop(instance.task_id, None)
        if instance.has_volume:
            self.homes.note_use(instance.index)
        if not end.never_ran:
            self._state.history.add(self.name, record, ATTEMPTS_KEPT)
        if not instance.is_retired and end.state not in (AttemptState.PREEMPTED, AttemptState.DRAINED):
            self._back_off(instance.version, instance.index, end.time - (instance.started or end.time))
            if end.state is not AttemptState.LOST:
                where = f"instance {instance.index} on {instance.agent.hostname}"
                self._versions.note_failure(instance.version, f"{where}: {end.cause or 'it exited with status 0'}")
        self._unsettle()

    def refuse(self, version: int, indexes: Collection[int], reason: str) -> None:
        for index in indexes:
            self._back_off(version, index, 0)
        self._versions.note_failure(version, reason)
        self._unsettle()

    def see_agents(self, agents: Mapping[str, ListedAgent], asked_at: float) -> None:
        if self.homes.follow(agents, asked_at, self.release, frozenset(it.index for it in self.live.values())):
            self._unsettle()

    def converge_soon(self) -> None:
        self._converge_in(PAUSE_SECONDS_PER_INSTANCE * len(self.live))

    def _framework_of(self, instance: Attempt) -> Framework:
        return self._state.frameworks[instance.framework]

    def _until_proven(self, instance: Attempt, time: float) -> float:
        if instance.healthy_since is None:
            return inf
        if self._proven.get(instance.task_id) == instance.healthy_since:
            return 0  # Even if the time of day has been set back since.
        healthy_for = time - instance.healthy_since  # Negative if the time of day has been set back.
        return self._versions.releases[instance.version].min_healthy - healthy_for if healthy_for >= 0 else 0

    def _is_proven(self, instance: Attempt, time: float) -> bool:
        return self._until_proven(instance, time) <= 0

    def _is_confirmed(self, instance: Attempt, now: float) -> bool:
        framework = self._framework_of(instance)
        return framework.has_heard_of(instance) and now >= framework.subscribed_at + CATCH_UP_SECONDS

    def _leaving_at(self, time: float) -> set[str]:
        return {it.agent_id for it in self._downtimes() if it.start - MOVE_AHEAD_SECONDS <= time < it.end}

    def _downtimes(self) -> list[Downtime]:
        """An instance that has a home cannot move, and so heeds none."""
        frameworks = () if self.release.has_homes else {it.framework for it in self._versions.releases.values()}
        return [downtime for framework in frameworks for downtime in framework.downtimes()]

    def _back_off(self, version: int, index: int, ran_for: float) -> None:
        last = self._backoffs.get((version, index))
        seconds = next_backoff(last.seconds if last else 0.0, ran_for)
        self._backoffs[version, index] = _Backoff(seconds, self._clock.monotonic() + seconds)

    def _unsettle(self) -> None:
        self._is_settled = False
        self.converge_soon()

    def _converge_in(self, seconds: float) -> None:
        if (time := self._clock.monotonic() + seconds) < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._clock.call_later(seconds, self._converge), time

    def _converge(self) -> None:
        self._timer, self._timer_at = None, inf
        if self.release.problem and not self.stored.is_removed:
            return  # Its instances run on, untouched, until it is applied again, rolled back or removed.
        # The plan and the next timer share these readings. What fell due between two readings would get neither.
        now, time = self._clock.monotonic(), self._clock.time()
        self._proven = {it.task_id: it.healthy_since for it in self.live.values() if self._is_proven(it, time)}
        decided = plan(self._goal(now, time), self.live.values())
        for instance in decided.retire:
            self._retire(instance, now)
        self._kill_retired(now)
        self._ask_for([it for it in decided.start if it not in self._backoffs or self._backoffs[it].until <= now])
        if self.stored.is_removed and not self.live:
            self._vanish()
            return
        self._note_progress(decided.done, now)
        self._versions.drop_all_but({it.version for it in self.live.values()} | {it for it, _ in self._launchers})
        self._backoffs = {key: it for key, it in self._backoffs.items() if key[0] in self._versions.releases}
        # The extra millisecond mostly spares the second plan that follows a timer which fires early.
        self._converge_in(min((it for it in self._seconds_to_changes(now, time) if it > 0), default=inf) + 0.001)

    def _goal(self, now: float, time: float) -> Goal:
        settings, indexes = self.release.settings, self.indexes
        return Goal(
            indexes,
            self.stored.target,
            self._versions.fallback,
            settings.update_batch or max(1, len(indexes) // 4),
            settings.stop_first or self.release.has_homes,
            self._leaving_at(time),
            lambda it: it.task_id in self._proven,
            partial(self._is_confirmed, now=now),
        )

    def _retire(self, instance: Attempt, now: float) -> None:
        if not self.endpoint_of(instance):
            self._kill_times[instance.task_id] = now
        instance.is_retired = True
        self._framework_of(instance).save(instance)

    def _kill_retired(self, now: float) -> None:
        """Proxies learn of the endpoints only now and then, so an instance that was among them is killed later.

        The delay begins again after a restart, since no proxy could ask meanwhile.
        """
        for instance in [it for it in self.live.values() if it.is_retired]:
            delay = self._versions.releases[instance.version].stop_delay
            if self._kill_times.setdefault(instance.task_id, now + delay) <= now:
                self._framework_of(instance).kill(instance)

    def _ask_for(self, starts: list[tuple[int, int]]) -> None:
        releases = self._versions.releases
        wanted: defaultdict[tuple[int, int | None], list[int]] = defaultdict(list)
        for version, index in starts:
            if not releases[version].has_homes:
                wanted[version, None].append(index)
            elif self.homes.are_known:
                wanted[version, index].append(index)
        for key, launcher in list(self._launchers.items()):
            if key not in wanted or launcher.is_stale:
                self._launchers.pop(key).ask_for([])
        for key, indexes in wanted.items():
            if key not in self._launchers:
                self._launchers[key] = Launcher(self, releases[key[0]], key[1])
            self._launchers[key].ask_for(indexes)

    def _note_progress(self, done: int, now: float) -> None:
        wanted, target, last = len(self.indexes), self.stored.target, self._progress
        is_complete = done == wanted and (self.homes.are_known or not self.release.has_homes)
        self._is_settled = is_complete and len(self.live) == wanted
        if is_complete:
            self._progress = _Progress(0, 0, 0)
            if wanted and all(self._is_confirmed(it, now) for it in self.live.values()):
                self._versions.note_success()
        elif target != last.version or done > last.done:
            self._progress = _Progress(target, done, now)
        elif now >= self._deadline():
            wait, lasted = self.wait(), format_time(self.release.update_deadline)
            remedy = " With stop_first = true, an update needs no spare room." if wait and wait.framework_id else ""
            self._versions.give_up(f"No further instance of version {target} got healthy in {lasted}.{remedy}")
            self._unsettle()

    def _deadline(self) -> float:
        """An update is not to blame for the time without a master."""
        if not (self._progress.version and self._versions.can_go_back):
            return inf
        return max(self._progress.at, self.release.framework.subscribed_at) + self.release.update_deadline

    def _seconds_to_changes(self, now: float, time: float) -> Iterator[float]:
        """In how long the plan may change although nothing else has."""
        times = (self._deadline(), *self._kill_times.values(), *(it.until for it in self._backoffs.values()))
        yield from (it - now for it in times)
        yield from (it.framework.subscribed_at + CATCH_UP_SECONDS - now for it in self._versions.releases.values())
        yield from (self._until_proven(it, time) for it in self.live.values())
        for downtime in self._downtimes():
            edges = (downtime.start - MOVE_AHEAD_SECONDS, downtime.end)
            yield from (min(it - time, CHECK_TIME_SECONDS) for it in edges if it < inf)

    def _vanish(self) -> None:
        """The service's volumes stay on their agents, where a new service of the same name finds them."""
        for index in list(self.homes.by_index):
            self.homes.set(index, None)
        self._versions.delete()
        self._state.history.forget(self.name)
        self._on_gone(self.name)
