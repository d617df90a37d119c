"""The cgroups and pipes that brief processes have left, for the next ones with the same framework, user and limits.

Making and removing them would cost as much as all the rest of a brief process. A cgroup and its pipes keep their name,
which is the key of the process that they were made for. Some counters of a cgroup cannot be reset, so it is passed on
only while it is young, and has used little memory.
"""

import time
from collections.abc import Callable
from functools import partial

from offerd.runtime.supervisor.processes.process import SupervisedProcess
from offerd.runtime.supervisor.protocol import MEGABYTE, LaunchPlan
from offerd.runtime.supervisor.system import linux
from offerd.runtime.supervisor.system.loop import EventLoop, Timer

MAX_AGE_SECONDS = 1.0
MAX_PEAK_BYTES = 4 * MEGABYTE


def is_brief(plan: LaunchPlan) -> bool:
    """Whether the process may be brief, and needs nothing but a cgroup and pipes."""
    return bool(plan.report_delay) and not (plan.prelude or plan.parent or plan.stdio)


def terms_of(plan: LaunchPlan) -> str:
    """Equal for processes that may follow each other in one cgroup. Empty for one that needs its own."""
    return repr((plan.tenant, plan.user, plan.limits)) if is_brief(plan) else ""


def is_fit(ended: SupervisedProcess) -> bool:
    """Whether the process's cgroup may become a spare, if it is empty."""
    is_young = time.monotonic() < ended.cgroup_made_at + MAX_AGE_SECONDS
    return bool(ended.spare_terms) and is_young and not ended.limitation and 0 < ended.peak_memory <= MAX_PEAK_BYTES


def is_output_closed(ended: SupervisedProcess) -> bool:
    """A process may have handed its stdout to a server, as `ssh` does, which would then write to the next one's log."""
    return bool(ended.output_watch) and linux.is_watch_empty(ended.output_watch)


class Spares:
    def __init__(self, loop: EventLoop, remove: Callable[[str], None]) -> None:
        self._loop, self._remove = loop, remove
        self._by_terms: dict[str, dict[str, tuple[float, Timer]]] = {}  # Each spare's time of making, by name.

    def put(self, terms: str, name: str, made_at: float) -> None:
        timer = self._loop.call_later(made_at + MAX_AGE_SECONDS - time.monotonic(), partial(self._expire, terms, name))
        self._by_terms.setdefault(terms, {})[name] = made_at, timer

    def take(self, terms: str) -> tuple[str, float] | None:
        """The name of a spare, and when it was made."""
        if terms not in self._by_terms:
            return None
        name = next(iter(self._by_terms[terms]))
        return name, self._pop(terms, name)

    def clear(self) -> None:
        for terms, spares in list(self._by_terms.items()):
            for name in list(spares):
                self._expire(terms, name)

    def _expire(self, terms: str, name: str) -> None:
        self._pop(terms, name)
        self._remove(name)

    def _pop(self, terms: str, name: str) -> float:
        made_at, timer = self._by_terms[terms].pop(name)
        timer.cancel()
        if not self._by_terms[terms]:
            del self._by_terms[terms]
        return made_at
