"""Launches that wait for resources that a dying process still holds.

The master offers resources again before their process is gone: when it removes a framework, and when a custom executor
reports the end of a task before it exits. A process of which a restarted agent has no record may hold anything.

A task that waits is in TASK_STAGING and has no executor. It can be killed, and a restart of the agent drops it. Later
launches for the same executor wait behind it.
"""

from collections.abc import Iterator

import structlog

from offerd.agent import container_resources, updates
from offerd.agent.executors import runs, terminations
from offerd.agent.protocol import volumes
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.footprints import Footprint, is_exclusive
from offerd.agent.state.lifecycles import AgentPhase
from offerd.agent.state.records import DyingResources, Executor, Framework, KillCause, PendingLaunch
from offerd.model.resources.algebra import Resources
from offerd.model.tasks import MAX_EVICTION_SECONDS

log = structlog.get_logger()

REVIEW_SECONDS = 0.1  # A review looks at every dying process, so one for each exit would be quadratic.


def admits(agent: Agent, resources: Resources) -> bool:
    """Whether a launch may start now. If so, it is counted as started."""
    if not (dying := _dying_resources(agent)):
        return True
    footprint = Footprint.of(resources)
    if (agent.orphans and resources.filter(is_exclusive)) or _lacks(footprint, dying):
        return False
    if agent.volumes_to_remove and not volumes.pending_removal(agent).isdisjoint(footprint.all_directories):
        return False
    for name in dying.free:
        dying.free[name] -= footprint.amounts.get(name, 0)
    return True


def add(agent: Agent, launch: PendingLaunch) -> None:
    framework_id, task_id = launch.tasks[0].framework.id, launch.tasks[0].id
    log.info("a task waits for the resources of a process that is ending", task_id=task_id, framework_id=framework_id)
    launch.tasks[0].framework.pending_launches.setdefault(launch.executor_id, []).append(launch)
    for task in launch.tasks:
        task.launch = launch
        checkpoints.save_task(agent, task)
    review_soon(agent)


def kill(launch: PendingLaunch) -> None:
    _remove(launch)
    launch.refuse(terminations.killed_before_delivery(launch.tasks))


def kill_all(agent: Agent, framework: Framework, executor_id: str, cause: KillCause | None) -> None:
    for launch in framework.pending_launches.get(executor_id, [])[:]:
        for task in launch.tasks:
            updates.set_kill_cause(agent, task, cause)
        kill(launch)


def review_soon(agent: Agent) -> None:
    if not agent.review_timer:
        agent.review_timer = agent.clock.call_later(REVIEW_SECONDS, _review, agent)


def _review(agent: Agent) -> None:
    agent.review_timer = agent.dying_resources = None
    volumes.destroy_unused(agent)
    if agent.phase is AgentPhase.TERMINATING:
        return
    queues = [queue for framework in agent.frameworks.values() for queue in framework.pending_launches.values()]
    for queue in queues:
        while queue and admits(agent, queue[0].resources):
            _remove(launch := queue[0])
            launch.start()
    long_ago = agent.clock.monotonic() - MAX_EVICTION_SECONDS
    if overdue := [queue[0].resources for queue in queues if queue and queue[0].since <= long_ago]:
        _kill_holders(agent, Footprint.of(Resources.sum(overdue)))
    if any(queues) or volumes.pending_removal(agent):
        review_soon(agent)


def _remove(launch: PendingLaunch) -> None:
    queues = launch.tasks[0].framework.pending_launches
    queues[launch.executor_id].remove(launch)
    if not queues[launch.executor_id]:
        del queues[launch.executor_id]
    for task in launch.tasks:
        task.launch = None


def _kill_holders(agent: Agent, wanted: Footprint) -> None:
    """Kill the dying processes that hold these resources: a framework's own grace period must not hold up others."""
    free = dying.free if (dying := _dying_resources(agent)) else {}
    to_remove = volumes.pending_removal(agent) & wanted.all_directories
    for executor, resources in list(_holders(agent)):
        held = Footprint.of(resources)
        by_this_one = DyingResources(held, {name: left for name, left in free.items() if name in held.amounts})
        if _lacks(wanted, by_this_one) or to_remove & held.all_directories:
            runs.shorten_grace(agent, executor, 0)


def _lacks(wanted: Footprint, dying: DyingResources) -> bool:
    is_short = any(wanted.amounts.get(name, 0) > max(free, 0) for name, free in dying.free.items())
    return is_short or wanted.overlaps(dying.held)


def _dying_resources(agent: Agent) -> DyingResources | None:
    """What dying processes hold, or None. It is cached until the next review, so it may list what has come free."""
    if agent.dying_resources is not None:
        return agent.dying_resources
    if (holders := dict(_holders(agent))) or agent.orphans or agent.volumes_to_remove:
        held, total = Footprint.of(Resources.sum(holders.values())), Footprint.of(agent.total).amounts
        in_use = map(container_resources.held_by, agent.executors.values()) if held.amounts else ()
        used = Footprint.of(Resources.sum(in_use)).amounts
        agent.dying_resources = DyingResources(held, {name: total.get(name, 0) - used[name] for name in held.amounts})
        review_soon(agent)
    return agent.dying_resources


def _holders(agent: Agent) -> Iterator[tuple[Executor, Resources]]:
    """Each process that holds resources which the master may have offered again, with those resources."""
    for framework in agent.frameworks.values():
        if framework.terminating:
            for executor in framework.executors.values():
                yield from ((it, container_resources.held_by(it)) for it in executor.with_children())
    for executor in agent.releasing:
        if not executor.framework.terminating:
            yield executor, container_resources.released_by(executor)
