"""The order in which launches are prepared. Roles take turns, and so do the frameworks within a role.

A download may never finish, and is never interrupted. So besides the places that anyone may fill there are more, which
only those get who have less than their share.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Generic, TypeAlias, TypeVar

COMMON_PLACES = 64
SHARED_PLACES = 128  # Up to here, a framework may have its share of the common places.
PLACES_OF_A_ROLE = 256  # Up to here, each framework of a role may have one, whatever other roles have.

Tenant: TypeAlias = tuple[str, str]  # A role and a framework.
Launch = TypeVar("Launch", bound=Hashable)


class Turns(Generic[Launch]):
    def __init__(self) -> None:
        self._waiting: dict[Tenant, dict[Launch, None]] = {}
        self._tenants: dict[Launch, Tenant] = {}
        self._frameworks: dict[str, Counter[str]] = {}  # Launches of each role's frameworks, waiting or not.
        self._by_role: Counter[str] = Counter()  # Places in use.
        self._by_tenant: Counter[Tenant] = Counter()
        self._in_use = 0
        self._has_changed = False  # Since `admit` last found nobody.

    def join(self, launch: Launch, tenant: Tenant, *, has_place: bool = False) -> None:
        self._tenants[launch], self._has_changed = tenant, True
        self._frameworks.setdefault(tenant[0], Counter())[tenant[1]] += 1
        if has_place:
            self._count(tenant, 1)
        else:
            self._waiting.setdefault(tenant, {})[launch] = None

    def leave(self, launch: Launch) -> None:
        if (tenant := self._tenants.pop(launch, None)) is None:
            return
        if launch in self._waiting.get(tenant, ()):
            self._stop_waiting(launch, tenant)
        else:
            self._count(tenant, -1)
        self._has_changed = True
        role, framework = tenant
        _add(self._frameworks[role], framework, -1)
        if not self._frameworks[role]:
            del self._frameworks[role]

    def admit(self) -> Iterator[Launch]:
        """Those that may begin now."""
        while self._has_changed:
            tenant = min(filter(self._has_room, self._waiting), key=self._load, default=None)
            if tenant is None:
                self._has_changed = False
                return
            launch = next(iter(self._waiting[tenant]))
            self._stop_waiting(launch, tenant)
            if tenant in self._waiting:  # Among equals, it now comes last.
                self._waiting[tenant] = self._waiting.pop(tenant)
            self._count(tenant, 1)
            yield launch

    def _load(self, tenant: Tenant) -> tuple[int, int]:
        return self._by_role[tenant[0]], self._by_tenant[tenant]

    def _has_room(self, tenant: Tenant) -> bool:
        of_role, own = self._load(tenant)
        share = COMMON_PLACES // len(self._frameworks) // len(self._frameworks[tenant[0]])
        if own:
            return self._in_use < (SHARED_PLACES if own < share else COMMON_PLACES)
        return of_role < PLACES_OF_A_ROLE

    def _stop_waiting(self, launch: Launch, tenant: Tenant) -> None:
        del self._waiting[tenant][launch]
        if not self._waiting[tenant]:
            del self._waiting[tenant]

    def _count(self, tenant: Tenant, change: int) -> None:
        self._in_use += change
        _add(self._by_role, tenant[0], change)
        _add(self._by_tenant, tenant, change)


def _add(counter: Counter[Launch], key: Launch, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
