"""Which of a service's instances to start and which to stop, from what is there now. Nothing here changes anything.

Each index of a service is to have one instance. A replacement starts beside the instance that it replaces, which is
stopped once the replacement is *proven*: healthy for `min_healthy`. So the number of healthy instances never falls.
A version is *on trial* until it has been proven at every index. Meanwhile it is started only at a few indexes at a
time, and any other index that loses its instance gets the last good version again.
"""

from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from heapq import nsmallest
from math import inf

from offerd.jobs.state.stored import Attempt


@dataclass(frozen=True)
class Goal:
    indexes: Collection[int]
    version: int
    fallback: int  # The last good version while `version` is on trial, and otherwise `version`.
    batch: int
    stop_first: bool
    leaving: Container[str]  # The IDs of the agents that instances must move away from.
    is_proven: Callable[[Attempt], bool]
    is_confirmed: Callable[[Attempt], bool]  # False while the instance may have ended unnoticed.


@dataclass
class Plan:
    start: list[tuple[int, int]] = field(default_factory=list)  # The version and the index of each new instance.
    retire: list[Attempt] = field(default_factory=list)
    done: int = 0  # How many indexes have a proven instance of the goal's version.


def plan(goal: Goal, instances: Iterable[Attempt]) -> Plan:
    result, stopping = Plan(), set()
    at: dict[int, list[Attempt]] = {index: [] for index in goal.indexes}
    newest: dict[int, Attempt] = {}  # By index, the latest instance of the goal's version that may stay.
    done = set()
    for instance in instances:
        index = instance.index
        if instance.is_retired:
            stopping.add(index)
            continue
        at.get(index, result.retire).append(instance)
        if index in at and instance.version == goal.version and instance.agent.id not in goal.leaving:
            if index not in newest or instance.number > newest[index].number:
                newest[index] = instance
            if goal.is_proven(instance):
                done.add(index)
    result.done = len(done)

    # Replacements that are under way count against the batch. Indexes that serve nothing anyway are the next.
    serves = {index: any(it.healthy_since for it in at[index]) for index in at if index not in newest}
    batch = set(nsmallest(goal.batch - (len(newest) - len(done)), serves, lambda index: (serves[index], index)))
    if goal.fallback == goal.version:  # There is no better version to give those indexes.
        batch.update(index for index in serves if not serves[index])
    for index, present in at.items():
        kept = newest.get(index)
        if kept and len(present) == 1:
            continue
        staying = [it for it in present if it.agent.id not in goal.leaving]
        if not kept and index not in batch:
            kept = min(staying, key=lambda it: it.healthy_since or inf, default=None)
        # An instance that moves makes no room for its replacement, which goes to another agent.
        in_the_way = staying if goal.stop_first and not kept else []
        is_replaced = kept and goal.is_proven(kept) and goal.is_confirmed(kept)
        result.retire += [
            it for it in present if it is not kept and (is_replaced or it in in_the_way or not it.healthy_since)
        ]
        if not (kept or in_the_way or (goal.stop_first and index in stopping)):
            result.start.append((goal.version if index in batch else goal.fallback, index))
    return result
