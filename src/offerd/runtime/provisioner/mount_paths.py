"""Makes the sources and the mount points that volumes need in sandboxes. What a fetch has put there is kept."""

import os
from collections.abc import Iterable
from pathlib import Path

from offerd.runtime.provisioner.request import MountPath, ProvisionError
from offerd.runtime.supervisor.protocol import User
from offerd.runtime.supervisor.system import linux


def make(paths: Iterable[MountPath], user: User | None) -> None:
    for it in paths:
        is_file = bool(it.source) and not Path(*it.source).is_dir()
        maker = None if it.owner else user
        try:
            with linux.opened(it.path[:-1] if is_file else it.path, user=maker, create=True, owner=it.owner) as parent:
                if is_file:
                    os.close(os.open(it.path[-1], os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=parent))
        except OSError as error:
            raise ProvisionError(f"cannot make '{Path(*it.path)}' for a volume: {error.strerror}") from None
