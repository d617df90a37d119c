"""The order in which provisioners run. Roles take turns, and so do the frameworks within a role.

A download may never finish, and is never interrupted. So a tenant that has less than its share may start a provisioner
even when `COMMON_LIMIT` of them are running.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Generic, TypeAlias, TypeVar

COMMON_LIMIT = 64  # While fewer provisioners run, any launch may start one.
SHARED_LIMIT = 128  # While fewer run, a framework may have its share of `COMMON_LIMIT`.
ROLE_LIMIT = 256  # While fewer run for a role, each of its frameworks may have one, whatever other roles have.

Tenant: TypeAlias = tuple[str, str]  # A role and a framework.
Launch = TypeVar("Launch", bound=Hashable)


class ProvisioningQueue(Generic[Launch]):
    def __init__(self) -> None:
        self._waiting: dict[Tenant, dict[Launch, None]] = {}
        self._tenants: dict[Launch, Tenant] = {}
        self._frameworks: dict[str, Counter[str]] = {}  # Launches of each role's frameworks, waiting or not.
        self._by_role: Counter[str] = Counter()  # Running provisioners.
        self._by_tenant: Counter[Tenant] = Counter()
        self._in_use = 0
        self._has_changed = False  # Since `admit` last found nobody.

    def join(self, launch: Launch, tenant: Tenant, *, is_running: bool = False) -> None:
        self._tenants[launch], self._has_changed = tenant, True
        self._frameworks.setdefault(tenant[0], Counter())[tenant[1]] += 1
        if is_running:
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
        """Yield the launches that may start their provisioners now."""
        while self._has_changed:
            tenant = min(filter(self._has_room, self._waiting), key=self._load, default=None)
            if tenant is None:
                self._has_changed = False
                return
            launch = next(iter(self._waiting[tenant]))
            self._stop_waiting(launch, tenant)
            if tenant in self._waiting:  # The tenant now comes last among those with an equal load.
                self._waiting[tenant] = self._waiting.pop(tenant)
            self._count(tenant, 1)
            yield launch

    def _load(self, tenant: Tenant) -> tuple[int, int]:
        return self._by_role[tenant[0]], self._by_tenant[tenant]

    def _has_room(self, tenant: Tenant) -> bool:
        of_role, own = self._load(tenant)
        share = COMMON_LIMIT // len(self._frameworks) // len(self._frameworks[tenant[0]])
        if own:
            return self._in_use < (SHARED_LIMIT if own < share else COMMON_LIMIT)
        return of_role < ROLE_LIMIT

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
