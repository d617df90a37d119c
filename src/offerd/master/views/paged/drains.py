"""The frameworks for which an agent's drain waits."""

from collections import Counter, defaultdict

from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.master.views.paged.frameworks import state_of
from offerd.model.listings.records import DrainBlocker
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb


def drain_blockers(master: Master, record: Agent) -> list[DrainBlocker]:
    """The frameworks that hold up the agent's drain. Hidden and unknown ones share one entry, without an ID."""
    if record.drain is None or record.drain.state != pb.DRAINING:
        return []
    if record.id in master.registry.drain_notices and (moving := _with_notice(master, record)):
        return moving
    work = Counter((task.framework.id, task.allocation is None) for task in record.tasks.values())
    work.update((it.message.framework_id.SerializePartialToString(), True) for it in record.operations.values())
    counts: defaultdict[bytes | None, Counter[bool]] = defaultdict(Counter)
    for (framework_id, has_ended), count in work.items():
        if not (has_ended and record.drain.config.force):
            counts[framework_id if master.framework(framework_id) else None][has_ended] += count
    return [_blocker(None if key is None else master.framework(key), it[False], it[True]) for key, it in counts.items()]


def _with_notice(master: Master, record: Agent) -> list[DrainBlocker]:
    ends: defaultdict[Framework | None, list[float]] = defaultdict(list)
    for task, end in record.notices.items():
        if task.allocation and end > master.clock.time():
            ends[master.framework(task.framework.id)].append(end)
    return [_blocker(framework, len(it), 0, max(it)) for framework, it in ends.items()]


def _blocker(
    framework: Framework | None, running: int, unacknowledged: int, notice_ends: float | None = None
) -> DrainBlocker:
    return DrainBlocker(
        framework_id=ids.text(framework.id) if framework else None,
        framework_name=framework.info.name if framework else None,
        state=state_of(framework) if framework else None,
        running=running,
        unacknowledged=unacknowledged,
        expires=framework.expires_at if framework else None,
        notice_ends=notice_ends,
    )
