"""The directories of persistent volumes. A directory is never removed or emptied while a process may be using it.

A destroyed volume leaves the agent's resources at once, and is stored in `volumes_to_remove`. Its directory is removed
when that record is durable and the last process that had the volume is gone, which the master does not wait for. A new
volume with the same directory is made afterwards.
"""

from collections.abc import Collection, Iterable

import structlog

from offerd.agent import container_resources
from offerd.agent.host import HostError, StillEmptyingError, Volume
from offerd.agent.state import checkpoints
from offerd.agent.state.agent import Agent
from offerd.agent.state.footprints import directory_of, volumes_in

log = structlog.get_logger()


def change(agent: Agent, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
    """Make the directories of new volumes, and list destroyed ones for removal. Raises `HostError`."""
    if created:
        _require_apart(created, volumes_in(agent.total).difference(destroyed).union(created))
    later = {directory_of(it) for it in (*agent.volumes_to_remove, *destroyed)}
    agent.host.change_volumes(created=[it for it in created if directory_of(it) not in later], destroyed=())
    if destroyed:
        agent.volumes_to_remove |= dict.fromkeys(destroyed, "")
        checkpoints.save_volumes_to_remove(agent)


def pending_removal(agent: Agent) -> set[Volume]:
    """The directories that are removed once their processes have ended."""
    return {directory_of(volume) for volume, error in agent.volumes_to_remove.items() if not error}


def destroy_unused(agent: Agent) -> None:
    if due := [volume for volume, error in agent.volumes_to_remove.items() if not error]:
        agent.when_durable(_destroy_unused, agent, due)


def require_fresh(agent: Agent, wanted: Iterable[Volume]) -> None:
    """Raise `HostError` if a wanted volume still has the files of a destroyed one that cannot be removed."""
    directories = set(map(directory_of, wanted))
    for volume in [it for it, error in agent.volumes_to_remove.items() if error and directory_of(it) in directories]:
        _destroy(agent, volume)
        if volume in agent.volumes_to_remove:
            raise HostError(agent.volumes_to_remove[volume] or f"the disk of the volume '{volume.id}' is being emptied")


def _require_apart(created: Collection[Volume], volumes: Collection[Volume]) -> None:
    """Refuse a volume inside a MOUNT disk's volume, whose destruction deletes all that is under the disk's root."""
    for outer in (it for it in volumes if it.fills_disk):
        for inner in volumes if outer in created else created:
            if inner != outer and _normal(inner.disk_root).startswith(_normal(outer.disk_root)):
                raise HostError(
                    f"the volume '{inner.id}' would be inside the volume '{outer.id}', which has all of the MOUNT disk "
                    f"at {outer.disk_root}; give each disk in --resources a root of its own"
                )


def _normal(path: str) -> str:
    """The path with exactly one slash after each name, so that prefixes can be compared."""
    return "/" * path.startswith("/") + "".join(f"{name}/" for name in path.split("/") if name not in ("", "."))


def _destroy(agent: Agent, volume: Volume) -> None:
    successors = [it for it in volumes_in(agent.total) if directory_of(it) == directory_of(volume)]
    try:
        agent.host.change_volumes(created=successors, destroyed=[volume])
    except StillEmptyingError:
        agent.volumes_to_remove[volume] = ""
    except HostError as error:
        log.error("cannot destroy a volume; trying again at its next use or the agent's next start", reason=str(error))
        agent.volumes_to_remove[volume] = str(error)
    else:
        del agent.volumes_to_remove[volume]
        checkpoints.save_volumes_to_remove(agent)


def _destroy_unused(agent: Agent, due: list[Volume]) -> None:
    if agent.orphans:
        return
    used = {
        directory_of(volume)
        for executor in agent.executors.values()
        for volume in container_resources.volumes_of(executor)
    }
    for volume in due:
        if agent.volumes_to_remove.get(volume) == "" and directory_of(volume) not in used:
            _destroy(agent, volume)
