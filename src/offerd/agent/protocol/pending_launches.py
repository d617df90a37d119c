"""Launches that wait for what a dying process still has.

The master offers resources again before their process is gone: when it removes a framework, and when a custom executor
reports the end of a task before it exits. A process of which a restarted agent has no record may have anything.

A task that waits is in TASK_STAGING and has no executor. It can be killed, and a restart of the agent drops it. Later
launches for the same executor wait behind it.
"""

from collections.abc import Iterator

import structlog

from offerd.agent import container_resources, updates
from offerd.agent.executors import runs
from offerd.agent.protocol import volumes
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent, AgentPhase
from offerd.agent.state.footprints import Claim, is_exclusive
from offerd.agent.state.records import Cause, Executor, Framework, Launch, Unavailable
from offerd.model.resources.algebra import Resources
from offerd.model.tasks import MAX_EVICTION_SECONDS

log = structlog.get_logger()

REVIEW_SECONDS = 0.1  # A review costs as much as there is dying, so one for each exit would be quadratic.


def admits(agent: Agent, resources: Resources) -> bool:
    """Whether a launch may start now. If so, it is counted as started."""
    if not (unavailable := _unavailable(agent)):
        return True
    claim = Claim.of(resources)
    if (agent.orphans and resources.filter(is_exclusive)) or _lacks(claim, unavailable):
        return False
    if agent.volumes_to_remove and not volumes.awaited(agent).isdisjoint(claim.all_directories):
        return False
    for name in unavailable.free:
        unavailable.free[name] -= claim.amounts.get(name, 0)
    return True


def add(agent: Agent, launch: Launch) -> None:
    framework_id, task_id = launch.tasks[0].framework.id, launch.tasks[0].id
    log.info("a task waits for the resources of a process that is ending", task_id=task_id, framework_id=framework_id)
    launch.tasks[0].framework.waiting.setdefault(launch.executor_id, []).append(launch)
    for task in launch.tasks:
        task.launch = launch
        checkpoints.save_task(agent, task)
    review_soon(agent)


def kill(launch: Launch) -> None:
    _remove(launch)
    launch.refuse(runs.killed_before_delivery(launch.tasks))


def kill_all(agent: Agent, framework: Framework, executor_id: str, cause: Cause | None) -> None:
    for launch in framework.waiting.get(executor_id, [])[:]:
        for task in launch.tasks:
            updates.note_cause(agent, task, cause)
        kill(launch)


def review_soon(agent: Agent) -> None:
    if not agent.review_timer:
        agent.review_timer = agent.clock.call_later(REVIEW_SECONDS, _review, agent)


def _review(agent: Agent) -> None:
    agent.review_timer = agent.unavailable = None
    volumes.destroy_unused(agent)
    if agent.phase is AgentPhase.TERMINATING:
        return
    queues = [queue for framework in agent.frameworks.values() for queue in framework.waiting.values()]
    for queue in queues:
        while queue and admits(agent, queue[0].resources):
            _remove(launch := queue[0])
            launch.start()
    long_ago = agent.clock.monotonic() - MAX_EVICTION_SECONDS
    if overdue := [queue[0].resources for queue in queues if queue and queue[0].since <= long_ago]:
        _kill_holders(agent, Claim.of(Resources.sum(overdue)))
    if any(queues) or volumes.awaited(agent):
        review_soon(agent)


def _remove(launch: Launch) -> None:
    waiting = launch.tasks[0].framework.waiting
    waiting[launch.executor_id].remove(launch)
    if not waiting[launch.executor_id]:
        del waiting[launch.executor_id]
    for task in launch.tasks:
        task.launch = None


def _kill_holders(agent: Agent, wanted: Claim) -> None:
    """A framework chooses its own grace periods, and must not hold up others for as long as it likes."""
    free = unavailable.free if (unavailable := _unavailable(agent)) else {}
    doomed = volumes.awaited(agent) & wanted.all_directories
    for executor, resources in list(_dying(agent)):
        held = Claim.of(resources)
        by_this_one = Unavailable(held, {name: left for name, left in free.items() if name in held.amounts})
        if _lacks(wanted, by_this_one) or doomed & held.all_directories:
            runs.hasten(agent, executor, 0)


def _lacks(wanted: Claim, unavailable: Unavailable) -> bool:
    is_short = any(wanted.amounts.get(name, 0) > max(free, 0) for name, free in unavailable.free.items())
    return is_short or wanted.overlaps(unavailable.held)


def _unavailable(agent: Agent) -> Unavailable | None:
    """It is kept until the next review, and may meanwhile list what has come free. None if nothing is dying."""
    if agent.unavailable is None and ((dying := dict(_dying(agent))) or agent.orphans or agent.volumes_to_remove):
        held = Claim.of(Resources.sum(dying.values()))
        total = Claim.of(agent.total).amounts
        used = (
            Claim.of(Resources.sum(map(container_resources.held_by, agent.executors.values()))).amounts
            if held.amounts
            else {}
        )
        agent.unavailable = Unavailable(held, {name: total.get(name, 0) - used[name] for name in held.amounts})
        review_soon(agent)
    return agent.unavailable


def _dying(agent: Agent) -> Iterator[tuple[Executor, Resources]]:
    """Each process that has something which the master may have given to another."""
    for framework in agent.frameworks.values():
        if framework.terminating:
            for executor in framework.executors.values():
                yield from ((it, container_resources.held_by(it)) for it in (executor, *executor.children.values()))
    for executor in agent.releasing:
        if not executor.framework.terminating:
            yield executor, container_resources.released_by(executor)
