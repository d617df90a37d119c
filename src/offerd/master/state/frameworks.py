"""The frameworks that have no scheduler: absent ones, which may return, and completed ones."""

from collections import Counter

from offerd.master.state.records import Dropped, Framework, tenant_of
from offerd.model.history import History
from offerd.model.tasks import FAILED_TASK_STATES

MAX_BYTES = 160 << 20
RECORD_BYTES = 16 << 10  # The memory of a framework, without its info and its completed tasks.


class AbsentFrameworks:
    """The disconnected frameworks that have nothing on any agent, with a bound on their memory.

    They cost their tenant no resources, and may wait for years. A failover of the master forgets them all, after which
    each may subscribe again with its ID. Forgetting one here does no more harm than that.
    """

    def __init__(self) -> None:
        self._sizes: dict[str, dict[Framework, int]] = {}  # By tenant, the oldest first.
        self._tenant_bytes, self._bytes = Counter[str](), 0

    def add(self, framework: Framework) -> None:
        details = 3 * len(framework.encoded_info) + len(framework.offer_constraints)  # The info is kept in three forms.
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
        """If the frameworks take too much memory, remove and return the oldest of the tenant that takes the most."""
        if self._bytes <= MAX_BYTES:
            return None
        [(tenant, _)] = self._tenant_bytes.most_common(1)
        self.discard(oldest := next(iter(self._sizes[tenant])))
        return oldest


class CompletedFrameworks(dict[bytes, Framework]):
    """The last few removed frameworks by ID, oldest first, and counts of those that are not listed any more."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._history = History[Framework](limit)
        self.dropped, self.dropped_tasks = Dropped(), Dropped()  # The frameworks that are not listed, and their tasks.

    def add(self, framework: Framework) -> None:
        self[framework.id] = framework
        failed = framework.completed_tasks.failures or any(map(framework.task_counts.get, FAILED_TASK_STATES))
        for dropped in self._history.add(framework, bool(failed)):
            del self[dropped.id]
            self.dropped = Dropped(self._history.dropped, self._history.dropped_failures)
            self.count_dropped_tasks(dropped)

    def count_dropped_tasks(self, framework: Framework) -> None:
        ended = framework.completed_tasks
        tasks = ended.dropped + len(ended) + len(framework.tasks) + len(framework.unreachable_tasks)
        self.dropped_tasks = self.dropped_tasks.plus(tasks, ended.dropped_failures + ended.failures)
