"""Starts the supervisor in a v2 cgroup that was delegated for tasks, which is `--cgroups_parent`.

A cgroup with processes cannot hand controllers down. So the supervisor and whatever was in that cgroup go to a leaf
below it, and `layout` then puts the tasks' root beside the leaf.
"""

import contextlib
import os
import subprocess

from offerd.runtime.supervisor.cgroups.layout import LEAF
from offerd.runtime.supervisor.system import procfs


def launcher(hierarchy: str, parent: str) -> list[str]:
    """Prepare the leaf, and return the words that start a command in it. There are none without a v2 hierarchy.

    Raises `OSError` if the cgroup is missing, or is not this user's.
    """
    if not (hierarchy and parent and os.path.exists(f"{hierarchy}/cgroup.controllers")):
        return []
    directory = os.path.normpath(f"{hierarchy}/{parent}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(f"{directory}/{LEAF}")
    members = f"{directory}/{LEAF}/cgroup.procs"
    if os.path.exists(f"{directory}/cgroup.type"):  # Only the machine's top cgroup lacks it, and that one is exempt.
        for pid in map(int, procfs.read(f"{directory}/cgroup.procs").split()):
            with contextlib.suppress(ProcessLookupError):
                procfs.write(members, pid)
    words = ["/bin/sh", "-c", 'echo 0 >"$0" && exec "$@"', members]
    if subprocess.run([*words, "true"], stderr=subprocess.DEVNULL).returncode:
        raise OSError(0, "the agent may not move a process there from its own cgroup")
    return words
