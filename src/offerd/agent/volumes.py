"""The directories of persistent volumes. One is never removed or emptied while a process may be using it.

The master lets a volume be destroyed as soon as it counts no task on it, which may be before the last process has gone.
Such a volume leaves the agent's resources at once, and is stored as doomed until its directory can follow. A new volume
that has the same directory is made after that.
"""

from collections.abc import Collection, Iterable

import structlog

from offerd.agent import checkpoints, holdings
from offerd.agent.claims import directory_of, volumes_in
from offerd.agent.ports import HostError, Volume
from offerd.agent.state import Agent
from offerd.model.resources import Resources

log = structlog.get_logger()


def change(agent: Agent, created: Collection[Volume], destroyed: Collection[Volume]) -> None:
    """Raises `HostError`."""
    in_use = _in_use(agent, destroyed)
    later = {directory_of(it) for it in (*agent.doomed_volumes, *in_use)}
    agent.host.change_volumes(
        created=[it for it in created if directory_of(it) not in later],
        destroyed=[it for it in destroyed if directory_of(it) not in later],
    )
    if in_use:
        log.info("a process may still use a destroyed volume, so its files stay until that has ended")
        agent.doomed_volumes |= dict.fromkeys(in_use, "")
        checkpoints.save_doomed_volumes(agent)


def awaited(agent: Agent) -> set[Volume]:
    """The directories that are removed once their processes have ended."""
    return {directory_of(volume) for volume, error in agent.doomed_volumes.items() if not error}


def destroy_unused(agent: Agent) -> None:
    doomed = [volume for volume, error in agent.doomed_volumes.items() if not error]
    in_use = _in_use(agent, doomed)
    for volume in doomed:
        if volume not in in_use:
            _destroy(agent, volume)


def require_fresh(agent: Agent, wanted: Iterable[Volume]) -> None:
    """No task is given the files of a volume that could not be destroyed. Raises `HostError`."""
    directories = set(map(directory_of, wanted))
    for volume in [it for it in agent.doomed_volumes if directory_of(it) in directories]:
        _destroy(agent, volume)
        if error := agent.doomed_volumes.get(volume):
            raise HostError(error)


def _destroy(agent: Agent, volume: Volume) -> None:
    successors = [it for it in volumes_in(agent.total) if directory_of(it) == directory_of(volume)]
    try:
        agent.host.change_volumes(created=successors, destroyed=[volume])
    except HostError as error:
        log.error("cannot destroy a volume; trying again at its next use or the agent's next start", reason=str(error))
        agent.doomed_volumes[volume] = str(error)
    else:
        del agent.doomed_volumes[volume]
        checkpoints.save_doomed_volumes(agent)


def _in_use(agent: Agent, volumes: Collection[Volume]) -> list[Volume]:
    if agent.strays or not volumes:
        return list(volumes)
    used = set(map(directory_of, volumes_in(Resources.sum(map(holdings.held_by, agent.runs.values())))))
    return [volume for volume in volumes if directory_of(volume) in used]
