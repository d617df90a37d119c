"""Which of a service's instances to start and which to stop, from what is there now. Nothing here changes anything.

Each index of a service is to have one instance. A replacement starts beside the instance that it replaces, which is
stopped once the replacement is *proven*: healthy for `min_healthy`. So the number of healthy instances never falls.
A version is *on trial* until it has been proven at every index. Meanwhile it is started only at a few indexes at a
time, and any other index that loses its instance gets the last good version again.
"""

from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field

from offerd.jobs.state.stored import Attempt


@dataclass(frozen=True)
class Goal:
    indexes: Collection[int]
    version: int
    fallback: int  # The last good version while `version` is on trial, and otherwise `version`.
    batch: int
    stop_first: bool
    proven_before: float  # An instance that has been healthy since this time is proven.
    leaving: Container[str]  # The IDs of the agents that instances must move away from.

    def is_proven(self, instance: Attempt) -> bool:
        return instance.healthy_since is not None and instance.healthy_since <= self.proven_before


@dataclass
class Plan:
    start: list[tuple[int, int]] = field(default_factory=list)  # The version and the index of each new instance.
    retire: list[Attempt] = field(default_factory=list)
    done: int = 0  # How many indexes have a proven instance of the goal's version.


def plan(goal: Goal, instances: Iterable[Attempt]) -> Plan:
    result, at = Plan(), {index: list[Attempt]() for index in goal.indexes}
    stopping = set()
    for instance in instances:
        if instance.retired is not None:
            stopping.add(instance.index)
        else:
            at.get(instance.index, result.retire).append(instance)

    def staying(index: int, version: int | None = None) -> list[Attempt]:
        return [it for it in at[index] if it.agent.id not in goal.leaving and version in (None, it.version)]

    def urgency(index: int) -> tuple[bool, bool, int]:
        """Replacements that are under way go on, and then come the indexes that serve nothing anyway."""
        return not staying(index, goal.version), any(it.healthy_since for it in at[index]), index

    behind = {index for index in at if not any(map(goal.is_proven, staying(index, goal.version)))}
    batch = set(sorted(behind, key=urgency)[: goal.batch])
    result.done = len(at) - len(behind)
    for index, present in at.items():
        is_turn = index in batch or index not in behind
        if not is_turn and staying(index):
            kept = min(staying(index), key=lambda it: it.healthy_since or float("inf"))
            result.retire += [it for it in present if it.agent.id in goal.leaving and goal.is_proven(kept)]
            continue
        version = goal.version if is_turn else goal.fallback
        new = min(staying(index, version), key=lambda it: it.healthy_since or float("inf"), default=None)
        old = [it for it in present if it is not new]
        # An instance that moves makes no room for its replacement, which goes to another agent.
        in_the_way = [it for it in old if goal.stop_first and it.agent.id not in goal.leaving]
        is_replaced = new is not None and goal.is_proven(new)
        result.retire += [it for it in old if is_replaced or it in in_the_way or it.healthy_since is None]
        if new is None and not (in_the_way or (goal.stop_first and index in stopping)):
            result.start.append((version, index))
    return result
