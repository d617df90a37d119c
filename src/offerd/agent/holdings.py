"""What a container holds of the machine: volumes and an allotment, its own and those of its live tasks."""

import contextlib
from collections.abc import Iterable

from offerd.agent.allotments import Allotment, allotment_of, combined
from offerd.agent.ports import HostError, Volume
from offerd.agent.records import Executor
from offerd.agent.state import Agent
from offerd.model.kinds import Kind, Source
from offerd.model.resource_decoding import entry_of
from offerd.model.resources import Resources
from offerd.wire.proto import mesos_pb2 as pb


def disk_root(kind: Kind) -> str:
    source = kind.message().disk.source
    return source.mount.root or source.path.root


def volume_of(kind: Kind) -> Volume:
    return Volume(kind.role, kind.volume_id or "", disk_root(kind), kind.message().disk.source.type == Source.MOUNT)


def volumes_in(resources: Resources) -> set[Volume]:
    return {volume_of(kind) for kind in resources.scalars if kind.volume_id is not None}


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


def _allotment(executor: Executor) -> Allotment:
    parts = [task.allotment for holder in (executor, *executor.children.values()) for task in holder.tasks.values()]
    if not executor.is_command:
        parts.append(allotment_of(pb.ExecutorInfo.FromString(executor.info).resources))
    allotment = parts[0] if len(parts) == 1 else combined(parts)
    return allotment._replace(cpus=0, mem=0, disk=0) if executor.shares_limits else allotment


def _merge(parts: Iterable[dict[str, Volume]]) -> dict[str, Volume]:
    merged: dict[str, Volume] = {}
    for part in parts:
        for place, volume in part.items():
            if merged.setdefault(place, volume) != volume:
                raise HostError(f"the volumes '{merged[place].id}' and '{volume.id}' are both wanted at '{place}'")
    return merged
