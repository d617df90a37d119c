"""The directories and files on which a container's volumes are mounted.

runc makes what is missing as root. Inside a volume that would create files on the host which the task's user may not.
So the mounts are first tried out on a view of the image, and what is missing inside a volume is made as that user.
"""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.protocol import User
from offerd.runtime.supervisor.system import linux

_VIEW = "view"


def make(rootfs: str, binds: Sequence[tuple[str, str, int]], working_directory: str, user: User) -> None:
    """`binds` are in the order of mounting."""
    Path(_VIEW).mkdir()
    linux.bind([rootfs], _VIEW, 0)
    volumes: list[PurePath] = []
    for source, target, _ in binds:
        point = _resolved(target)
        if not point.name:
            raise ProvisionError(f"a volume cannot take the place of the image, as that at '{target}' would")
        _make(point, volumes, user, is_directory=Path(source).is_dir())
        with linux.opened([_VIEW, *point.parts[1:]]) as descriptor:
            linux.bind([source], f"/proc/self/fd/{descriptor}", 0)
        volumes.append(point)
    _make(_resolved(working_directory), volumes, user, is_directory=True)
    if "/dev" not in (target for _, target, _ in binds) and any(map(_resolved("/dev").is_relative_to, volumes)):
        raise ProvisionError("a link in the image puts /dev inside a volume")  # runc would make devices there.


def _resolved(path: str) -> PurePath:
    """Resolve the links in a path, as the container would."""
    with linux.opened(["/"]) as root, linux.opened(["."]) as directory:
        os.chroot(_VIEW)
        try:
            return PurePath(os.path.realpath(path))
        finally:
            os.fchdir(root)
            os.chroot(".")
            os.fchdir(directory)


def _make(point: PurePath, volumes: Sequence[PurePath], user: User, *, is_directory: bool) -> None:
    volume = next(filter(point.is_relative_to, reversed(volumes)), None)
    top, maker = (volume, user) if volume else (PurePath("/"), None)
    if not (names := point.relative_to(top).parts):
        return
    try:
        with linux.opened([_VIEW, *top.parts[1:]]) as start:
            path = [f"/proc/self/fd/{start}/.", *(names if is_directory else names[:-1])]
            with linux.opened(path, user=maker, create=True) as directory, linux.rights_of(maker):
                if not is_directory and not os.access(names[-1], os.F_OK, dir_fd=directory):
                    os.mknod(names[-1], 0o644, dir_fd=directory)
    except OSError as error:
        raise ProvisionError(f"cannot make '{point}' in the container: {error.strerror}") from None
