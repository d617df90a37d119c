"""An index of one agent's persistent volumes, so that an operation or a task need not look at all of them."""

from offerd.allocator.state.structures.tally import add_count
from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import Kind


class Volumes:
    __slots__ = ("_ids", "_users", "kinds")

    def __init__(self) -> None:
        self.kinds: dict[Kind, Kind] = {}  # Each volume as it was created. Equal ones may differ in mount path.
        self._ids: dict[tuple[str, str | None], int] = {}  # How many there are, by role and ID.
        self._users: dict[Kind, int] = {}

    def replace(self, old: Resources, new: Resources) -> None:
        """Follow a change in the agent's total, or in this part of it."""
        for kind in _volumes_in(old):
            del self.kinds[kind]
            add_count(self._ids, (kind.role, kind.volume_id), -1)
        for kind in _volumes_in(new):
            self.kinds[kind] = kind
            add_count(self._ids, (kind.role, kind.volume_id), 1)

    def count_user(self, resources: Resources, sign: int) -> None:
        for kind in _volumes_in(resources):
            add_count(self._users, kind, sign)

    def is_in_use(self, kind: Kind) -> bool:
        return kind in self._users

    def has_id_of(self, kind: Kind) -> bool:
        return (kind.role, kind.volume_id) in self._ids

    def as_created(self, resources: Resources) -> Resources:
        """Restore volumes to the form in which they were created: offers must not show where a task mounted one."""
        if all(self.kinds.get(kind, kind) is kind for kind in resources.scalars):
            return resources
        return resources.map_kinds(lambda kind: self.kinds.get(kind, kind))


def _volumes_in(resources: Resources) -> list[Kind]:
    return [kind for kind in resources.scalars if kind.volume_id is not None]
