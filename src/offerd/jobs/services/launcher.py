"""Places and launches the instances of one version of a service, and gives them their persistent volumes."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import msgspec

from offerd.client.jobs.definitions import ServiceDefinition
from offerd.client.jobs.placement import MergedOffer, Place, place, take
from offerd.client.jobs.request import HOSTNAME, Constraint, Prefer, Request, megabytes_of
from offerd.client.operator.reservations import as_reserved, as_volume
from offerd.jobs.state.state import State, TaskMaker
from offerd.jobs.state.stored import Attempt, Home, Version
from offerd.model.parsers import NANOSECONDS
from offerd.model.resources.algebra import Resources, to_thousandths
from offerd.model.resources.encoding import to_messages
from offerd.wire.proto import mesos_pb2 as pb

MOVE_SECONDS = 300.0  # How long a drain waits for an instance to move, before it kills the instance.

Operation = pb.Offer.Operation


class Instances(Protocol):
    """What a launcher needs of its service."""

    name: str
    live: dict[str, Attempt]
    homes: dict[int, Home]

    def leaving(self) -> Container[str]: ...

    def launched(self, attempt: Attempt) -> None: ...

    def refuse(self, version: int, reason: str) -> None: ...


class Release:
    """One version of a service, with its settings decoded."""

    def __init__(self, state: State, service: str, number: int, stored: Version) -> None:
        self._state, self._service, self.number, self.stored = state, service, number, stored
        self.framework = state.frameworks[stored.framework]
        self.settings = msgspec.json.decode(stored.settings, type=ServiceDefinition)

    @property
    def has_homes(self) -> bool:
        return self.settings.every_agent or bool(self.settings.persistent_volume)

    @cached_property
    def maker(self) -> TaskMaker:
        """Each request spreads, which also gives it a queue of its own in the matcher."""
        request, name = self.settings.to_request(), self._service
        request = replace(request, spread=request.spread or (None if request.same else HOSTNAME))
        if self.settings.persistent_volume:  # Only plain offers have volumes, and this strategy asks for those.
            request = replace(request, prefer=Prefer.UNRESERVED)
        return TaskMaker(self._state, self.framework, name, name, request, self.settings.to_command(), self.number)


class Launcher:
    """A `Waiter` for the instances of a release that may go anywhere, or for one `index` that has or gets a home."""

    def __init__(self, service: Instances, release: Release, index: int | None) -> None:
        self._service, self.release, self._index = service, release, index
        self.id = f"{service.name}_v{release.number}" + ("" if index is None else f"_{index}")
        self.role, self.request = release.framework.role, self._request()
        self.indexes: list[int] = []
        self._home = self._current_home()

    @property
    def waiting(self) -> int:
        return len(self.indexes)

    @property
    def is_stale(self) -> bool:
        """Whether the instance's home has changed, which makes this launcher's request the wrong one."""
        return self._home != self._current_home()

    def refuse(self, reason: str) -> None:
        self.indexes = []
        self.release.framework.recount(self)
        self._service.refuse(self.release.number, reason)

    def find_places(self, offers: Sequence[MergedOffer], count: int) -> list[Place]:
        request, leaving, home = self.request, self._service.leaving(), self._home
        usable = [it for it in offers if (it.agent.id == home.agent_id if home else it.agent.id not in leaving)]
        others = [it.agent for it in self._service.live.values() if it.agent.id not in leaving or not request.same]
        occupied = {it.attributes.get(request.one_per, "") for it in others} if request.one_per else ()
        same = next((it.attributes.get(request.same) for it in others), None) if request.same else None
        if not self.release.settings.persistent_volume:
            return place(request, count, usable, occupied, same, others)
        return place(request, 1, [it for it in usable if self._disk_in(it.free)], occupied, same, others)

    def launch(self, places: Sequence[Place], framework: pb.FrameworkInfo) -> list[pb.TaskInfo]:
        release, infos = self.release, []
        variables = {"OFFERD_SERVICE": self._service.name, "OFFERD_SERVICE_VERSION": str(release.number)}
        for where in places:
            if has_volume := bool(release.settings.persistent_volume):
                where = Place(where.offer, where.resources + self._take_volume(where))
            attempt, info = release.maker.make(self.indexes.pop(0), where, variables, release.stored.image_digest)
            attempt.has_volume = has_volume
            if not release.has_homes:
                info.kill_policy.drain_notice.nanoseconds = round(MOVE_SECONDS * NANOSECONDS)
            self._service.launched(attempt)
            infos.append(info)
        return infos

    def _current_home(self) -> Home | None:
        return None if self._index is None else self._service.homes.get(self._index)

    def _request(self) -> Request:
        request, home = self.release.maker.request, self._current_home()
        return replace(request, constraints=[Constraint(HOSTNAME, home.hostname)]) if home else request

    def _disk_in(self, free: Resources) -> Resources | None:
        """The instance's volume or, if the instance has no home yet, the disk to make it of."""
        if volume := free.filter(lambda kind: kind.volume_id == volume_id(self._service.name, self._index or 0)):
            return volume
        size = to_thousandths(megabytes_of(self.release.settings.persistent_size or 0))
        own = self.request.quantities.get("disk", 0)
        if self._home or not take(free, {"disk": size + own}, Prefer.UNRESERVED_ONLY):
            return None
        return take(free, {"disk": size}, Prefer.UNRESERVED_ONLY)

    def _take_volume(self, where: Place) -> Resources:
        offer, settings = where.offer, self.release.settings
        disk = self._disk_in(offer.free) or Resources.of([])
        offer.free -= disk
        if all(kind.volume_id for kind in disk.scalars):
            return disk
        principal, name = self.release.framework.owner.principal or "", volume_id(self._service.name, self._index or 0)
        reserved = as_reserved(disk, self.role, principal, {"offerd.service": self._service.name})
        [(kind, size)] = reserved.scalars.items()
        volume = as_volume(kind, size, name, settings.persistent_volume or "", principal)
        offer.preparations += [
            Operation(type=Operation.RESERVE, reserve=Operation.Reserve(resources=to_messages(reserved, self.role))),
            Operation(type=Operation.CREATE, create=Operation.Create(volumes=to_messages(volume, self.role))),
        ]
        return volume


def volume_id(service: str, index: int) -> str:
    return f"{service}.{index}"
