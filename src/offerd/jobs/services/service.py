"""One service: its versions, its instances, and the carrying out of each plan of `rollout`."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from itertools import count
from math import inf
from typing import NamedTuple

import msgspec
from yarl import URL

from offerd.client.jobs.definitions import ServiceDefinition
from offerd.client.jobs.request import seconds_of
from offerd.jobs.services.launcher import Launcher, Release, volume_id
from offerd.jobs.services.rollout import Goal, plan
from offerd.jobs.state.attempts import End
from offerd.jobs.state.history import PastAttempt
from offerd.jobs.state.state import State
from offerd.jobs.state.stored import Attempt, Home, StoredService, Submitter, Table, Version
from offerd.jobs.state.world import ListedAgent
from offerd.model.errors import ConflictError
from offerd.model.listings.jobs import AttemptState, ServiceState, Wait
from offerd.model.services import Timer
from offerd.model.units import format_time
from offerd.wire.proto import mesos_pb2 as pb

ATTEMPTS_KEPT = 1000
GOOD_VERSIONS_KEPT = 10
MAX_FAILURES = 2  # A version on trial is given up when so many of its instances have failed.
# The wait before an instance restarts doubles each time. A run that outlasts the longest wait resets it.
FIRST_BACKOFF_SECONDS, LONGEST_BACKOFF_SECONDS = 0.25, 60.0
MOVE_AHEAD_SECONDS = 900.0  # Instances leave an agent so long before its maintenance.
PAUSE_SECONDS_PER_INSTANCE = 0.0001  # Each plan looks at all instances, so a large service gathers its changes.


class _Backoff(NamedTuple):
    seconds: float
    until: float


class Service:
    def __init__(self, state: State, name: str, stored: StoredService, on_gone: Callable[[str], object]) -> None:
        self._state, self.name, self.stored, self._on_gone = state, name, stored, on_gone
        self._table, self._homes = Table(state.store, "services", StoredService), Table(state.store, "homes", Home)
        self.releases = {number: Release(state, name, number, it) for number, it in stored.versions.items()}
        self.live: dict[str, Attempt] = {}  # By task ID.
        self.homes: dict[int, Home] = {}
        self._launchers: dict[tuple[int, int | None], Launcher] = {}
        self._backoffs: dict[tuple[int, int], _Backoff] = {}  # By version and index.
        self._numbers: dict[int, int] = {}  # By index, the number of its latest attempt.
        self._ended_at: dict[int, float] = {}  # By index, when an instance with a volume last ended.
        self._created_at, self._knows_agents = state.clock.monotonic(), False
        self._done, self._progress_at = 0, state.clock.time()
        self._is_settled = False
        self._timer: Timer | None = None
        self._timer_at = inf

    @property
    def release(self) -> Release:
        return self.releases[self.stored.target]

    @property
    def indexes(self) -> Collection[int]:
        if self.stored.is_removed:
            return ()
        return self.homes if self.release.settings.every_agent else range(self.stored.count)

    @property
    def condition(self) -> ServiceState:
        stored = self.stored
        if stored.is_removed:
            return ServiceState.REMOVING
        if self._is_settled:
            return ServiceState.RUNNING
        if stored.failures >= MAX_FAILURES:
            return ServiceState.FAILING
        leaving = self.leaving()
        is_old = (it.version != stored.target or it.retired or it.agent.id in leaving for it in self.live.values())
        return ServiceState.UPDATING if any(is_old) else ServiceState.STARTING

    def is_healthy(self, instance: Attempt) -> bool:
        """Without a health check, an instance must first have run for `min_healthy`."""
        if instance.healthy_since is None or instance.retired is not None:
            return False
        settings = self.releases[instance.version].settings
        seconds = 0 if instance.has_health_check else seconds_of("min_healthy", settings.min_healthy)
        return instance.healthy_since + seconds <= self._state.clock.time()

    def endpoint_of(self, instance: Attempt) -> str | None:
        if not (instance.ports and self.is_healthy(instance)):
            return None
        published = self.releases[instance.version].maker.command.port_mappings(instance.ports)
        return (
            f"{URL(instance.agent.url).host_subcomponent}:{published[0].host_port if published else instance.ports[0]}"
        )

    def wait(self) -> Wait | None:
        if launcher := next((it for it in self._launchers.values() if it.waiting), None):
            home = self.homes.get(launcher.indexes[0])
            if home and launcher.release.settings.persistent_volume:
                return Wait(f"Instance {launcher.indexes[0]} waits for room on {home.hostname}, where its volume is.")
            return launcher.release.framework.wait_of(launcher)
        now = self._state.clock.time()
        if left := min((it.until - now for it in self._backoffs.values() if it.until > now), default=0):
            return Wait(f"Backing off: the next restart is in {format_time(left)}.")
        return None

    def define(self, settings: ServiceDefinition, submitter: Submitter) -> None:
        """Make these settings the next version. Their count is no part of a version."""
        stored, raw = self.stored, msgspec.json.encode(msgspec.structs.replace(settings, count=1))
        version = Version(self._state.framework_of(submitter).number, msgspec.Raw(raw))
        stored.newest += 1
        stored.versions[stored.newest] = version
        self.releases[stored.newest] = Release(self._state, self.name, stored.newest, version)
        self._aim_at(stored.newest, "")

    def scale(self, instances: int) -> None:
        self.stored.count, self.stored.is_removed = instances, False
        self._changed()

    def roll_back(self) -> None:
        """Go back to the last good version or, if that is the present one, to the good version before it."""
        good, target = self.stored.good, self.stored.target
        if not (earlier := good[: good.index(target)] if target in good else good):
            raise ConflictError(f"Service {self.name!r} has no earlier version that was healthy. Apply a new one.")
        self._aim_at(earlier[-1], "")

    def remove(self) -> None:
        self.stored.is_removed = True
        self._changed()

    def adopt(self, instance: Attempt) -> None:
        self.live[instance.task_id] = instance
        self._numbers[instance.index] = max(instance.number, self._numbers.get(instance.index, 0))

    def launched(self, attempt: Attempt) -> None:
        attempt.number = self._numbers.get(attempt.index, 0) + 1
        self.adopt(attempt)
        self._state.frameworks[attempt.framework].save(attempt)
        if attempt.has_volume:
            self._set_home(attempt.index, Home(attempt.agent.id, attempt.agent.hostname))

    def changed(self, instance: Attempt, status: pb.TaskStatus) -> None:
        version = self.stored.versions[instance.version]
        if not version.image_digest and (digest := status.container_status.image_digest):
            version.image_digest = digest
            self._save()
        self.converge_soon()

    def ended(self, instance: Attempt, end: End, record: PastAttempt) -> None:
        del self.live[instance.task_id]
        self._ended_at[instance.index] = self._state.clock.monotonic()
        if not end.never_ran:
            self._state.history.add(self.name, record, ATTEMPTS_KEPT)
        if instance.retired is None and end.state not in (AttemptState.PREEMPTED, AttemptState.DRAINED):
            self._back_off(instance.version, instance.index, end.time - (instance.started or end.time))
            if end.state is not AttemptState.LOST:
                cause = end.cause or "it exited with status 0"
                self._fail(instance.version, f"instance {instance.index} on {instance.agent.hostname}: {cause}")
        self._is_settled = False
        self.converge_soon()

    def refuse(self, version: int, reason: str) -> None:
        for index in self.indexes:
            self._back_off(version, index, 0)
        self._fail(version, reason)
        self.converge_soon()

    def leaving(self) -> set[str]:
        """The IDs of the agents that are being drained, or whose maintenance is near."""
        soon = self._state.clock.time() + MOVE_AHEAD_SECONDS
        return {agent_id for agent_id, start in self._downtimes() if start <= soon}

    def see_agents(self, agents: Mapping[str, ListedAgent], asked_at: float) -> None:
        """Give homes and take them away, by a list of agents that was asked for at this monotonic time."""
        if asked_at < self._created_at:
            return
        before, busy = dict(self.homes), {it.index for it in self.live.values()}
        if self.release.settings.every_agent:
            self._follow_agents(agents, busy)
        else:
            self._follow_volumes(agents, busy | {it for it, at in self._ended_at.items() if at >= asked_at})
        if self.homes != before or not self._knows_agents:
            self._knows_agents, self._is_settled = True, False
            self.converge_soon()

    def converge_soon(self) -> None:
        self._converge_at(self._state.clock.time() + PAUSE_SECONDS_PER_INSTANCE * len(self.live))

    def _follow_agents(self, agents: Mapping[str, ListedAgent], busy: set[int]) -> None:
        """A new master lists no agent until it has returned, so an absent one keeps its index while that is busy."""
        request = self.release.maker.request
        for index, home in list(self.homes.items()):
            listed = agents.get(home.agent_id)
            if not listed.agent.suits(request) if listed and listed.is_active else index not in busy:
                self._set_home(index, None)
        housed, free = {it.agent_id for it in self.homes.values()}, (it for it in count() if it not in self.homes)
        for agent_id, listed in agents.items():
            if listed.is_active and agent_id not in housed and listed.agent.suits(request):
                self._set_home(next(it for it in free if it not in busy), Home(agent_id, listed.agent.hostname))

    def _follow_volumes(self, agents: Mapping[str, ListedAgent], busy: set[int]) -> None:
        """A volume may be left from an earlier service of this name, be destroyed, or never have been made."""
        found = {volume: it.agent for it in agents.values() for volume in it.volumes}
        for index in (it for it in self.indexes if it not in busy):
            agent, home = found.get((self.release.framework.role, volume_id(self.name, index))), self.homes.get(index)
            if agent and not home:
                self._set_home(index, Home(agent.id, agent.hostname))
            elif home and not agent and home.agent_id in agents and agents[home.agent_id].is_active:
                self._set_home(index, None)

    def _set_home(self, index: int, home: Home | None) -> None:
        if home:
            self.homes[index] = home
            self._homes.put(f"{self.name}/{index}", home)
        else:
            del self.homes[index]
            self._homes.delete(f"{self.name}/{index}")

    def _downtimes(self) -> list[tuple[str, float]]:
        frameworks = {it.framework for it in self.releases.values()}
        return [downtime for framework in frameworks for downtime in framework.downtimes()]

    def _aim_at(self, version: int, reason: str) -> None:
        self.stored.target, self.stored.failures, self.stored.reason = version, 0, reason
        self._done = 0
        self._changed()

    def _changed(self) -> None:
        self.stored.changed = self._progress_at = self._state.clock.time()
        self._is_settled = False
        self._save()
        self.converge_soon()

    def _save(self) -> None:
        self._table.put(self.name, self.stored)

    def _back_off(self, version: int, index: int, ran_for: float) -> None:
        last = self._backoffs.get((version, index))
        is_first = last is None or ran_for > LONGEST_BACKOFF_SECONDS
        seconds = FIRST_BACKOFF_SECONDS if is_first or not last else min(2 * last.seconds, LONGEST_BACKOFF_SECONDS)
        self._backoffs[version, index] = _Backoff(seconds, self._state.clock.time() + seconds)

    def _fail(self, version: int, cause: str) -> None:
        stored = self.stored
        if version != stored.target:
            return
        stored.failures += 1
        if stored.failures >= MAX_FAILURES:
            self._give_up(f"Version {version} failed: {cause}")
        self._save()

    def _give_up(self, reason: str) -> None:
        stored = self.stored
        if stored.good and stored.good[-1] != stored.target:
            self._aim_at(stored.good[-1], f"{reason.rstrip('.')}. The service went back to version {stored.good[-1]}.")
        else:
            stored.reason = reason

    def _converge_at(self, time: float) -> None:
        if time < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = time
            self._timer = self._state.clock.call_later(max(0.0, time - self._state.clock.time()), self._converge)

    def _converge(self) -> None:
        self._timer, self._timer_at, now = None, inf, self._state.clock.time()
        goal = self._goal(now)
        decided = plan(goal, self.live.values())
        for instance in decided.retire:
            self._retire(instance, now)
        for instance in self.live.values():
            if instance.retired is not None and instance.retired <= now:
                self._state.frameworks[instance.framework].kill(instance)
        self._ask_for([it for it in decided.start if it not in self._backoffs or self._backoffs[it].until <= now])
        if self.stored.is_removed and not self.live:
            self._vanish()
            return
        self._note_progress(goal, decided.done, now)
        self._converge_at(min((it for it in self._coming_times(now - goal.proven_before) if it > now), default=inf))

    def _goal(self, now: float) -> Goal:
        stored, settings, indexes = self.stored, self.release.settings, self.indexes
        return Goal(
            indexes,
            stored.target,
            stored.good[-1] if stored.good and stored.target not in stored.good else stored.target,
            (settings.update_batch or max(1, len(indexes) // 4)) if stored.good else len(indexes),
            settings.stop_first or self.release.has_homes,
            now - seconds_of("min_healthy", settings.min_healthy),
            set() if self.release.has_homes else self.leaving(),
        )

    def _retire(self, instance: Attempt, now: float) -> None:
        """Proxies learn of the endpoints only now and then, so an instance that was among them is stopped later."""
        delay = seconds_of("stop_delay", self.releases[instance.version].settings.stop_delay)
        instance.retired = now + (delay if self.endpoint_of(instance) else 0)
        self._state.frameworks[instance.framework].save(instance)

    def _ask_for(self, starts: list[tuple[int, int]]) -> None:
        wanted: defaultdict[tuple[int, int | None], list[int]] = defaultdict(list)
        for version, index in starts:
            if not self.releases[version].has_homes:
                wanted[version, None].append(index)
            elif self._knows_agents:
                wanted[version, index].append(index)
        for key, launcher in list(self._launchers.items()):
            if key not in wanted or launcher.is_stale:
                launcher.indexes = []
                launcher.release.framework.recount(self._launchers.pop(key))
        for key, indexes in wanted.items():
            launcher = self._launchers.get(key) or Launcher(self, self.releases[key[0]], key[1])
            if launcher.indexes != indexes:
                self._launchers[key], launcher.indexes = launcher, indexes
                launcher.release.framework.recount(launcher)

    def _note_progress(self, goal: Goal, done: int, now: float) -> None:
        stored, wanted = self.stored, len(goal.indexes)
        if done > self._done:
            self._done, self._progress_at = done, now
        is_complete = done == wanted and (self._knows_agents or not self.release.has_homes)
        self._is_settled = is_complete and len(self.live) == wanted
        if is_complete and wanted and (stored.failures or stored.good[-1:] != [stored.target]):
            earlier = stored.good[: stored.good.index(stored.target)] if stored.target in stored.good else stored.good
            stored.reason = "" if stored.failures >= MAX_FAILURES else stored.reason
            stored.good, stored.failures = [*earlier, stored.target][-GOOD_VERSIONS_KEPT:], 0
            self._save()
        elif not is_complete and now >= self._deadline():
            wait = self.wait()
            remedy = " With stop_first = true, an update needs no spare room." if wait and wait.framework_id else ""
            lasted = format_time(now - self._progress_at)
            self._give_up(f"No further instance of version {stored.target} got healthy in {lasted}.{remedy}")
        self._drop_unused_versions()

    def _deadline(self) -> float:
        if self.stored.good[-1:] in ([], [self.stored.target]):
            return inf
        return self._progress_at + seconds_of("update_deadline", self.release.settings.update_deadline)

    def _coming_times(self, min_healthy: float) -> list[float]:
        """The times at which the plan may change although nothing else has."""
        return [
            self._deadline(),
            *(it.until for it in self._backoffs.values()),
            *(it.retired or 0 for it in self.live.values()),
            *(it.healthy_since + min_healthy + 0.001 for it in self.live.values() if it.healthy_since),
            *(start - MOVE_AHEAD_SECONDS for _, start in self._downtimes()),
        ]

    def _drop_unused_versions(self) -> None:
        stored = self.stored
        if unused := stored.versions.keys() - {stored.target, *stored.good, *(it.version for it in self.live.values())}:
            for version in unused - {key[0] for key in self._launchers}:
                del stored.versions[version], self.releases[version]
            self._backoffs = {key: it for key, it in self._backoffs.items() if key[0] in self.releases}
            self._save()

    def _vanish(self) -> None:
        """The service's volumes stay on their agents, where a new service of the same name finds them."""
        for index in list(self.homes):
            self._set_home(index, None)
        self._table.delete(self.name)
        self._state.history.forget(self.name)
        self._on_gone(self.name)
