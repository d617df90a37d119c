"""Where each container's disk is, and which processes may hold files there."""

import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial

from offerd.runtime.disk.usage import Quota
from offerd.runtime.launch.planner import Container
from offerd.runtime.launch.scratch import Scratch
from offerd.runtime.provisioner.request import WRITTEN_LAYER
from offerd.runtime.supervisor.cgroups import layout
from offerd.runtime.supervisor.processes.process import MARKER
from offerd.runtime.supervisor.system import procfs


def quotas_of(
    family: Sequence[Container], places: layout.Layout, leaders: Mapping[str, int], scratch: Scratch, in_image: str
) -> Iterator[Quota]:
    """Of a container and those nested in it, which share its sandbox. An image sees its sandbox at `in_image`."""
    keys = [it.run.container_id for it in family]
    if places.roots:
        pids = partial(layout.members, f"{places.directories[0]}/{family[0].run.parent or keys[0]}")
    else:
        pids = partial(_traced, [*filter(None, map(leaders.get, keys)), *(it.sandbox.path for it in family)])
    mounts = [mount for it in family if it.notes for mount in it.notes.mounts]
    has_image = any(it.notes and it.notes.has_image for it in family)

    def mounted_at(path: str) -> list[str]:
        return [target for source, target, _ in mounts if source[0] in (path, os.path.realpath(path))]

    for key, container in zip(keys, family, strict=True):
        sandbox, allotment = container.sandbox, container.allotment
        if not container.run.parent:
            layers = [f"{scratch.root}/{it}/{WRITTEN_LAYER}" for it in keys if it in scratch.keys]
            elsewhere = mounted_at(sandbox.path) + [in_image] * has_image
            yield Quota(key, "", [sandbox.path, *layers], allotment.disk, pids, elsewhere, has_image)
        for share in allotment.volumes:
            if share.place in sandbox.links and not share.read_only:
                path = str(sandbox.links[share.place])
                yield Quota(key, share.place, [path], share.size, pids, mounted_at(path))


def _traced(marks: Sequence[int | str]) -> Iterator[int]:
    """Without cgroups, a container's processes are those in its sessions or with its sandbox in their environment."""
    marked = _processes_by_mark(int(time.monotonic()))
    yield from {pid for mark in marks for pid in marked.get(mark, ())}


@lru_cache(maxsize=1)
def _processes_by_mark(second: int) -> dict[int | str | None, list[int]]:
    """One reading of /proc serves every container, for the rest of the second."""
    marked: dict[int | str | None, list[int]] = defaultdict(list)
    for pid in procfs.pids():
        with contextlib.suppress(OSError):
            marked[os.getsid(pid)].append(pid)
            marked[procfs.variable(pid, MARKER.encode())].append(pid)
    return marked
