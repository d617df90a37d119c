"""The process whose namespaces a nested container shares.

A default executor has no process, so an idle one, its keeper, keeps its IPC namespace and its /dev/shm. The keeper is
in a cgroup below the executor's, and so ends with the executor's last task.
"""

import fcntl
import os
import subprocess
from pathlib import Path

from offerd.runtime.provisioner.request import Parent
from offerd.runtime.supervisor.cgroups.layout import pids_of
from offerd.runtime.supervisor.system import linux, procfs


def pid_of(parent: Parent, shm_megabytes: int) -> int:
    if parent.pid:
        return parent.pid
    cgroups = [Path(file).parent for file in parent.keeper_join_files]
    for cgroup in cgroups:
        cgroup.mkdir(exist_ok=True)
    with linux.closing(os.open(cgroups[0], os.O_RDONLY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The tasks of a group start together.
        return next(pids_of(str(cgroups[0])), 0) or _start_keeper(parent.keeper_join_files, shm_megabytes)


def _start_keeper(join_files: list[str], shm_megabytes: int) -> int:
    def prepare() -> None:
        linux.leave_ipc_namespace()
        linux.leave_mount_namespace()
        options = "mode=1777" + f",size={shm_megabytes}m" * bool(shm_megabytes)
        linux.mount("shm", "/dev/shm", "tmpfs", os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC, options)
        for file in join_files:
            procfs.write(file, 0)
        os.setsid()

    null = subprocess.DEVNULL
    command = ["sleep", str(2**31 - 1)]
    return subprocess.Popen(command, stdin=null, stdout=null, stderr=null, cwd="/", env={}, preexec_fn=prepare).pid
