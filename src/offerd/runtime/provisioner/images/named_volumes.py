"""The first contents of a named volume."""

import fcntl
import os
import stat
import subprocess
from pathlib import Path

from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.provisioner.images import files
from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.protocol import User
from offerd.runtime.supervisor.system import linux


def fill(volume: Path, target: str, user: User, *, keeps_owners: bool) -> None:
    """As in Docker, a named volume that is empty starts with what the image has at its place."""
    original = Path("rootfs", *files.resolved("rootfs", target).parts[1:])
    with linux.opened([str(volume.parent), volume.name], os.O_RDONLY | os.O_DIRECTORY) as directory:
        fcntl.flock(directory, fcntl.LOCK_EX)
        if any(volume.iterdir()):
            return
        if not original.is_dir():
            os.chown(directory, *user[:2])
            return
        # The copy is made beside the volume, where no running container can swap its names for links.
        draft = volume.with_name(f".{volume.name}"[:255])
        remove_tree(draft)
        commands = [["cp", "-aT", str(original), str(draft)]]
        commands += [["chown", "-hR", f"{user[0]}:{user[1]}", str(draft)]] * (not keeps_owners)
        for command in commands:
            if (result := subprocess.run(command, capture_output=True, check=False)).returncode:
                raise ProvisionError(f"cannot fill the volume at '{target}': {result.stderr.decode(errors='replace')}")
        status = draft.stat()
        for path in draft.iterdir():
            os.rename(path, path.name, dst_dir_fd=directory)
        os.chown(directory, status.st_uid, status.st_gid)
        os.fchmod(directory, stat.S_IMODE(status.st_mode))
        draft.rmdir()
