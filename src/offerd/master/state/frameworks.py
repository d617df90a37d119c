"""The frameworks that have lost their scheduler and have nothing on any agent, with a bound on their memory.

They cost their tenant no resources, and may wait for years. A failover forgets all of them, and each may then subscribe
again with its ID, so forgetting one here does it no more harm than that.
"""

from collections import Counter

from offerd.master.state.records import Framework, tenant_of

MAX_BYTES = 160 << 20
RECORD_BYTES = 16 << 10  # What a framework counts for beside its details and its ended tasks.


class IdleFrameworks:
    def __init__(self) -> None:
        self._sizes: dict[str, dict[Framework, int]] = {}  # By tenant, the oldest first.
        self._tenant_bytes, self._bytes = Counter[str](), 0

    def add(self, framework: Framework) -> None:
        details = 3 * len(framework.encoded_info) + len(framework.offer_constraints)  # It has its info in three forms.
        size, tenant = RECORD_BYTES + details + framework.completed_tasks.size, tenant_of(framework.info)
        self._sizes.setdefault(tenant, {})[framework] = size
        self._tenant_bytes[tenant] += size
        self._bytes += size

    def discard(self, framework: Framework) -> None:
        if size := self._sizes.get(tenant := tenant_of(framework.info), {}).pop(framework, 0):
            self._tenant_bytes[tenant] -= size
            self._bytes -= size
            if not self._sizes[tenant]:
                del self._sizes[tenant], self._tenant_bytes[tenant]

    def pop_excess(self) -> Framework | None:
        """The oldest of the tenant that takes the most, if all together take too much."""
        if self._bytes <= MAX_BYTES:
            return None
        [(tenant, _)] = self._tenant_bytes.most_common(1)
        self.discard(oldest := next(iter(self._sizes[tenant])))
        return oldest
