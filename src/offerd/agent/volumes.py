"""Which persistent volumes an executor's sandbox shows: its own, and those of its tasks that have not ended."""

import contextlib
from collections.abc import Iterable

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


def attach(agent: Agent, executor: Executor) -> None:
    """Raises `HostError`."""
    wanted = _merge([executor.volumes, *(task.volumes for task in executor.tasks.values())])
    agent.host.attach_volumes(executor.run, wanted)


def detach_unused(agent: Agent, executor: Executor) -> None:
    with contextlib.suppress(HostError):  # What is in the way of a volume was reported when its task was launched.
        attach(agent, executor)


def _merge(parts: Iterable[dict[str, Volume]]) -> dict[str, Volume]:
    merged: dict[str, Volume] = {}
    for part in parts:
        for place, volume in part.items():
            if merged.setdefault(place, volume) != volume:
                raise HostError(f"the volumes '{merged[place].id}' and '{volume.id}' are both wanted at '{place}'")
    return merged
