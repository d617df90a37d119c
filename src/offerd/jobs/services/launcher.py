"""Places and launches the instances of one version of a service, and gives them their persistent volumes."""

from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from typing import Protocol

from yarl import URL

from offerd.client.jobs.placement import MergedOffer, Place, place, ports_of, take
from offerd.client.jobs.request import HOSTNAME, Constraint, Prefer, megabytes_of
from offerd.jobs.services.homes import Homes
from offerd.jobs.services.versions import Release
from offerd.jobs.state.framework import refusing_on_error
from offerd.jobs.state.stored import Attempt, Home
from offerd.model.parsers import NANOSECONDS
from offerd.model.resources.algebra import Resources, to_thousandths
from offerd.model.resources.encoding import to_messages
from offerd.model.resources.operations import as_reserved, as_volume
from offerd.wire.proto import mesos_pb2 as pb

MOVE_SECONDS = 300.0  # How long a drain waits for an instance to move, before it kills the instance.

Operation = pb.Offer.Operation


class Instances(Protocol):
    """What a launcher needs of its service."""

    name: str
    live: dict[str, Attempt]
    homes: Homes

    def leaving(self) -> Container[str]: ...

    def launched(self, instance: Attempt) -> None: ...

    def refuse(self, version: int, indexes: Collection[int], reason: str) -> None: ...


class Launcher:
    """A `Waiter` for the instances of a release that may go anywhere, or for one `index` that has or gets a home."""

    def __init__(self, service: Instances, release: Release, index: int | None) -> None:
        self._service, self.release, self._index = service, release, index
        self.id = f"{service.name}_v{release.number}" + ("" if index is None else f"_{index}")
        self.role, self.request, self._home = release.framework.role, release.maker.request, self._current_home()
        if self._home:
            self.request = replace(self.request, constraints=[Constraint(HOSTNAME, self._home.hostname)])
        self._volume_id = service.homes.volume_id(index or 0)
        self.indexes: list[int] = []

    @property
    def waiting(self) -> int:
        return len(self.indexes)

    @property
    def is_stale(self) -> bool:
        """Whether the instance's home has changed, which makes this launcher's request the wrong one."""
        return self._home != self._current_home()

    def ask_for(self, indexes: list[int]) -> None:
        if indexes != self.indexes:
            self.indexes = indexes
            self.release.framework.recount(self)

    def refuse(self, reason: str) -> None:
        self._service.refuse(self.release.number, self.indexes, reason)
        self.ask_for([])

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
        with refusing_on_error(self):
            launches = [self._make(index, where) for index, where in zip(self.indexes, places, strict=False)]
        self.indexes = self.indexes[len(places) :]
        for instance, _ in launches:
            self._service.launched(instance)
        return [info for _, info in launches]

    def _make(self, index: int, where: Place) -> tuple[Attempt, pb.TaskInfo]:
        release = self.release
        variables = {"OFFERD_SERVICE": self._service.name, "OFFERD_SERVICE_VERSION": str(release.number)}
        if has_volume := bool(release.settings.persistent_volume):
            where = Place(where.offer, where.resources + self._take_volume(where))
        instance, info = release.maker.make(index, where, variables, release.stored.image_digest)
        instance.has_volume = has_volume
        if ports := ports_of(where.resources):
            published = release.maker.command.port_mappings(ports)
            host = URL(where.offer.agent.url).host_subcomponent
            instance.endpoint = f"{host}:{published[0].host_port if published else ports[0]}"
        if not release.has_homes:
            info.kill_policy.drain_notice.nanoseconds = round(MOVE_SECONDS * NANOSECONDS)
        return instance, info

    def _current_home(self) -> Home | None:
        return None if self._index is None else self._service.homes.by_index.get(self._index)

    def _disk_in(self, free: Resources) -> Resources | None:
        """The instance's volume or, if the instance has no home yet, the disk to make it of."""
        if volume := free.filter(lambda kind: kind.volume_id == self._volume_id):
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
        principal = self.release.framework.owner.principal or ""
        reserved = as_reserved(disk, self.role, principal, {"offerd.service": self._service.name})
        [(kind, size)] = reserved.scalars.items()
        volume = as_volume(kind, size, self._volume_id, settings.persistent_volume or "", principal)
        offer.preparations += [
            Operation(type=Operation.RESERVE, reserve=Operation.Reserve(resources=to_messages(reserved, self.role))),
            Operation(type=Operation.CREATE, create=Operation.Create(volumes=to_messages(volume, self.role))),
        ]
        return volume
