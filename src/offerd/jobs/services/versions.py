"""The versions of one service: which one is wanted, which have been healthy, and when to go back to one of those."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import msgspec

from offerd.client.jobs.definitions import ServiceDefinition
from offerd.client.jobs.request import HOSTNAME, Prefer, seconds_of
from offerd.jobs.state.state import State, TaskMaker
from offerd.jobs.state.stored import StoredService, Submitter, Table, Version, read_settings
from offerd.model.errors import ConflictError

GOOD_VERSIONS_KEPT = 10
# A version is given up when so many of its instances have failed, or this share of them if that is more.
MAX_FAILURES, MAX_FAILED_SHARE = 2, 0.05


class Release:
    """One version of a service, with its settings decoded. One that has a `problem` launches nothing."""

    def __init__(self, state: State, service: str, number: int, stored: Version) -> None:
        self._state, self._service, self.number, self.stored = state, service, number, stored
        self.framework = state.frameworks[stored.framework]
        self.settings, self.problem = read_settings(ServiceDefinition, stored.settings)
        self.has_homes = self.settings.every_agent or bool(self.settings.persistent_volume)
        self.min_healthy, self.stop_delay, self.update_deadline = (
            0.0 if self.problem else seconds_of(name, getattr(self.settings, name))
            for name in ("min_healthy", "stop_delay", "update_deadline")
        )

    @cached_property
    def maker(self) -> TaskMaker:
        """Each request spreads, which also gives it a queue of its own in the matcher."""
        request, name = self.settings.to_request(), self._service
        request = replace(request, spread=request.spread or (None if request.same else HOSTNAME))
        if self.settings.persistent_volume:  # Only plain offers have volumes, and this strategy asks for those.
            request = replace(request, prefer=Prefer.UNRESERVED)
        return TaskMaker(self._state, self.framework, name, name, request, self.settings.to_command(), self.number)


class Versions:
    """The one writer of a service's stored record."""

    def __init__(self, state: State, name: str, stored: StoredService) -> None:
        self._state, self._name, self.stored = state, name, stored
        self._table = Table(state.store, "services", StoredService)
        self.releases = {number: Release(state, name, number, it) for number, it in stored.versions.items()}
        stored.good = [it for it in stored.good if not self.releases[it].problem]

    @property
    def target(self) -> Release:
        return self.releases[self.stored.target]

    @property
    def fallback(self) -> int:
        """The last good version while the target is on trial, and otherwise the target."""
        good, target = self.stored.good, self.stored.target
        return good[-1] if good and target not in good else target

    @property
    def can_go_back(self) -> bool:
        return self.stored.good[-1:] not in ([], [self.stored.target])

    @property
    def is_failing(self) -> bool:
        return self.stored.failures >= max(MAX_FAILURES, self.stored.count * MAX_FAILED_SHARE)

    def define(self, settings: ServiceDefinition, submitter: Submitter) -> None:
        """Make these settings the next version. Their count is no part of a version."""
        stored, raw = self.stored, msgspec.json.encode(msgspec.structs.replace(settings, count=1))
        stored.newest += 1
        version = stored.versions[stored.newest] = Version(self._state.framework_of(submitter).number, msgspec.Raw(raw))
        self.releases[stored.newest] = Release(self._state, self._name, stored.newest, version)
        self._aim_at(stored.newest)

    def scale(self, count: int, is_removed: bool) -> None:
        self.stored.count, self.stored.is_removed, self.stored.changed = count, is_removed, self._state.clock.time()
        self._save()

    def roll_back(self) -> None:
        """Go back to the last good version or, if the target is a good one, to the good version before it."""
        if not (earlier := self._good_before_target()):
            raise ConflictError(f"Service {self._name!r} has no earlier version that was healthy. Apply a new one.")
        self._aim_at(earlier[-1])

    def note_success(self) -> None:
        """The target is healthy at every index."""
        stored = self.stored
        if stored.failures or stored.good[-1:] != [stored.target]:
            stored.reason = "" if self.is_failing else stored.reason
            stored.good, stored.failures = [*self._good_before_target(), stored.target][-GOOD_VERSIONS_KEPT:], 0
            self._save()

    def note_failure(self, version: int, cause: str) -> None:
        if version == self.stored.target:
            self.stored.failures += 1
            if self.is_failing:
                self.give_up(f"Version {version} failed: {cause}")
            self._save()

    def give_up(self, reason: str) -> None:
        if self.can_go_back:
            last = self.stored.good[-1]
            self._aim_at(last, f"{reason.rstrip('.')}. The service went back to version {last}.")
        else:
            self.stored.reason = reason

    def note_digest(self, version: int, digest: str) -> None:
        if digest and not (stored := self.stored.versions[version]).image_digest:
            stored.image_digest = digest
            self._save()

    def drop_all_but(self, in_use: Iterable[int]) -> None:
        stored = self.stored
        if unused := stored.versions.keys() - {stored.target, *stored.good, *in_use}:
            for version in unused:
                del stored.versions[version], self.releases[version]
            self._save()

    def delete(self) -> None:
        self._table.delete(self._name)

    def _good_before_target(self) -> list[int]:
        good, target = self.stored.good, self.stored.target
        return good[: good.index(target)] if target in good else good

    def _aim_at(self, version: int, reason: str = "") -> None:
        stored = self.stored
        stored.target, stored.failures, stored.reason, stored.changed = version, 0, reason, self._state.clock.time()
        self._save()

    def _save(self) -> None:
        self._table.put(self._name, self.stored)
