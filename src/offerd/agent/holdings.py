"""What a container holds of the machine: volumes and an allotment, its own and those of its live tasks."""

import contextlib
from collections.abc import Iterable

from offerd.agent import checkpoints
from offerd.agent.allotments import Allotment, allotment_of, combined
from offerd.agent.claims import Claim, volume_of
from offerd.agent.claims import disk_root as disk_root
from offerd.agent.ports import HostError, Volume
from offerd.agent.records import Executor, Kind, Phase, Task
from offerd.agent.state import Agent
from offerd.model.resource_decoding import entry_of, from_encoded, from_messages
from offerd.model.resource_encoding import encode_resources
from offerd.model.resources import Resources
from offerd.wire.proto import mesos_pb2 as pb


def wanted_by(resources: Iterable[pb.Resource]) -> dict[str, Volume]:
    """By path in the sandbox."""
    persistent = (resource for resource in resources if resource.disk.HasField("persistence"))
    return _merge({it.disk.volume.container_path: volume_of(entry_of(it).kind)} for it in persistent)


def apply(agent: Agent, executor: Executor) -> None:
    """Raises `HostError`."""
    wanted = _merge([executor.volumes, *(task.volumes for task in executor.tasks.values())])
    agent.host.attach_volumes(executor.run, wanted)
    agent.host.allot(executor.run, _allotment(executor))


def release_unused(agent: Agent, executor: Executor) -> None:
    with contextlib.suppress(HostError):  # What cannot be had was reported when its task was launched.
        apply(agent, executor)


def held_by(executor: Executor) -> Resources:
    """All that this one process may be using."""
    own = from_messages(pb.ExecutorInfo.FromString(executor.info).resources)
    return Resources.sum([own, from_encoded(executor.released), *(it.resources for it in executor.tasks.values())])


def on_task_ended(agent: Agent, executor: Executor, task: Task) -> None:
    """Many executors report a task's end and then exit, so its volumes, ports and GPUs are not free at once."""
    if executor.kind is Kind.CUSTOM and task.id not in executor.queue and Claim.of(task.resources).is_exclusive:
        exclusive = task.resources.filter(
            lambda kind: kind.type != pb.Value.SCALAR or kind.volume_id or kind.name == "gpus"
        )
        executor.released = [*executor.released, *encode_resources(exclusive)]
        checkpoints.save_executor(agent, executor)
        await_exit(agent, executor)
    release_unused(agent, executor)


def await_exit(agent: Agent, executor: Executor) -> None:
    """What it has released is free when it exits or, unless it is being shut down, once it has run on for a while."""
    stop_awaiting_exit(agent, executor)
    agent.releasing[executor] = agent.unavailable = None
    wait = agent.config.executor_shutdown_grace_period
    executor.release_timer = agent.clock.call_later(wait, free_released, agent, executor)


def stop_awaiting_exit(agent: Agent, executor: Executor) -> None:
    if executor.release_timer:
        executor.release_timer.cancel()
        executor.release_timer = None
        del agent.releasing[executor]


def free_released(agent: Agent, executor: Executor) -> None:
    if executor.released and executor.phase is not Phase.TERMINATING:
        stop_awaiting_exit(agent, executor)
        executor.released, agent.unavailable = [], None
        checkpoints.save_executor(agent, executor)
        release_unused(agent, executor)


def _allotment(executor: Executor) -> Allotment:
    parts = [task.allotment for holder in (executor, *executor.children.values()) for task in holder.tasks.values()]
    if not executor.is_command:
        parts.append(allotment_of(pb.ExecutorInfo.FromString(executor.info).resources))
    if executor.released:
        parts.append(Allotment(gpus=allotment_of(map(pb.Resource.FromString, executor.released)).gpus))
    allotment = parts[0] if len(parts) == 1 else combined(parts)
    return allotment._replace(cpus=0, mem=0, disk=0) if executor.shares_limits else allotment


def _merge(parts: Iterable[dict[str, Volume]]) -> dict[str, Volume]:
    merged: dict[str, Volume] = {}
    for part in parts:
        for place, volume in part.items():
            if merged.setdefault(place, volume) != volume:
                raise HostError(f"the volumes '{merged[place].id}' and '{volume.id}' are both wanted at '{place}'")
    return merged
