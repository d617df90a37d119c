"""Gives a container the volumes and the limits that its executor and its live tasks add up to.

Many custom executors report a task's end before they stop using its volumes, ports and GPUs. Those are kept as
`Executor.released` until the executor exits or, unless it is being shut down, has run on for the shutdown grace period.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator

from offerd.agent.allotments import Allotment, allotment_of, combined
from offerd.agent.host import HostError, Volume
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.footprints import is_exclusive, volume_of, volumes_in
from offerd.agent.state.lifecycles import ExecutorPhase
from offerd.agent.state.records import Executor, ExecutorKind, ReleasedResources, Task
from offerd.model.resources.algebra import NOTHING, UNIT, Resources
from offerd.model.resources.decoding import entry_of, from_encoded, from_messages
from offerd.model.resources.encoding import encode_resources
from offerd.wire.proto import mesos_pb2 as pb


def wanted_by(resources: Iterable[pb.Resource]) -> dict[str, Volume]:
    """The persistent volumes among these resources, by their path in the sandbox."""
    persistent = (resource for resource in resources if resource.disk.HasField("persistence"))
    return _merge({it.disk.volume.container_path: volume_of(entry_of(it).kind)} for it in persistent)


def apply(agent: Agent, executor: Executor) -> None:
    """Tell the host the container's present volumes and limits. Raises `HostError`."""
    wanted = _merge([executor.volumes, *(task.volumes for task in executor.tasks.values())])
    agent.host.attach_volumes(executor.run, wanted)
    agent.host.allot(executor.run, _allotment(executor))


def release_unused(agent: Agent, executor: Executor) -> None:
    with contextlib.suppress(HostError):  # Any failure was reported when its task was launched.
        apply(agent, executor)


def held_by(executor: Executor) -> Resources:
    """All the resources that this executor's process may be using."""
    if executor.awaits_turn:
        return NOTHING
    own = NOTHING if executor.is_command else from_messages(pb.ExecutorInfo.FromString(executor.info).resources)
    return Resources.sum([own, released_by(executor), *(it.resources for it in executor.tasks.values())])


def volumes_of(executor: Executor) -> Iterator[Volume]:
    """The persistent volumes that this executor's process may be using."""
    yield from executor.volumes.values()
    for task in executor.tasks.values():
        yield from task.volumes.values()
    if executor.released:
        yield from volumes_in(released_by(executor))


def released_by(executor: Executor) -> Resources:
    return Resources.sum(from_encoded(release.resources) for release in executor.released)


def on_task_ended(agent: Agent, executor: Executor, task: Task) -> None:
    was_delivered = executor.kind is ExecutorKind.CUSTOM and task.id not in executor.queue
    if was_delivered and (exclusive := task.resources.filter(is_exclusive)):
        # Releases within one second are joined, so that a busy executor's list stays short.
        until, earlier = math.ceil(agent.clock.time() + agent.config.executor_shutdown_grace_period), executor.released
        if earlier and earlier[-1].until == until:
            exclusive, earlier = exclusive + from_encoded(earlier[-1].resources), earlier[:-1]
        _set_released(agent, executor, [*earlier, ReleasedResources(encode_resources(exclusive), until)])
    release_unused(agent, executor)


def reuse(agent: Agent, executor: Executor, resources: Resources) -> None:
    """Take a new task's resources off the released list, so that an executor does not wait for itself."""
    if executor.released and resources & released_by(executor):
        held = [(from_encoded(release.resources), release.until) for release in executor.released]
        rest = [(had - (had & resources), until) for had, until in held]
        remaining = [ReleasedResources(encode_resources(left), until) for left, until in rest if left]
        _set_released(agent, executor, remaining)


def watch_released(agent: Agent, executor: Executor) -> None:
    """Set the timer for the executor's oldest released resources, and keep `agent.releasing` up to date."""
    if executor.release_timer:
        executor.release_timer.cancel()
        executor.release_timer = None
        del agent.releasing[executor]
    if executor.released:
        longest = agent.config.executor_shutdown_grace_period + 1  # The clock may have been set back.
        wait = min(executor.released[0].until - agent.clock.time(), longest)
        executor.release_timer = agent.clock.call_later(max(wait, 0), _free_oldest, agent, executor)
        agent.releasing[executor] = None


def _free_oldest(agent: Agent, executor: Executor) -> None:
    if executor.phase is not ExecutorPhase.TERMINATING:
        _set_released(agent, executor, executor.released[1:])
        release_unused(agent, executor)


def _set_released(agent: Agent, executor: Executor, released: list[ReleasedResources]) -> None:
    executor.released = released
    agent.invalidate_dying_resources()
    checkpoints.save_executor(agent, executor)
    watch_released(agent, executor)


def _allotment(executor: Executor) -> Allotment:
    parts = [task.allotment for holder in executor.with_children() for task in holder.tasks.values()]
    is_disk_nominal = executor.kind is ExecutorKind.DEFAULT and not any(part.disk for part in parts)
    if not executor.is_command:
        parts.append(allotment_of(pb.ExecutorInfo.FromString(executor.info).resources))
    released = (from_encoded(release.resources).quantities for release in executor.released)
    parts += [Allotment(gpus=amounts["gpus"] / UNIT) for amounts in released if amounts.get("gpus")]
    allotment = parts[0] if len(parts) == 1 else combined(parts)
    if is_disk_nominal:
        return allotment._replace(is_disk_nominal=True)
    return allotment._replace(cpus=0, mem=0, disk=0) if executor.shares_limits else allotment


def _merge(parts: Iterable[dict[str, Volume]]) -> dict[str, Volume]:
    merged: dict[str, Volume] = {}
    for part in parts:
        for place, volume in part.items():
            if merged.setdefault(place, volume) != volume:
                raise HostError(f"the volumes '{merged[place].id}' and '{volume.id}' are both wanted at '{place}'")
    return merged
