"""Starts a container with runc, and leaves its first process to the supervisor.

The mounts are made in a namespace of this process's own, so the machine never sees them and none can be left behind.
"""

import contextlib
import json
import os
import stat
import subprocess
from collections.abc import Sequence
from pathlib import Path, PurePath

from offerd.runtime.provisioner.bounds import acting_as, first_to_be_killed
from offerd.runtime.provisioner.images.oci_spec import spec_of, user_of
from offerd.runtime.provisioner.images.puller import Puller, last_log_message
from offerd.runtime.provisioner.request import (
    IMAGE_LINK,
    RUNC_STATE,
    UPPER_LAYER,
    ProvisionError,
    ProvisionRequest,
    RuncRequest,
)
from offerd.runtime.supervisor.protocol import PID_FILE, Mount, User
from offerd.runtime.supervisor.system import linux, procfs

MAX_CONFIG_BYTES = 1 << 20
_VIEW = "view"  # A mount of the image, on which the container's mounts are tried out.


def start(request: ProvisionRequest, runc: RuncRequest, scratch: Path) -> None:
    if runc.image.is_docker:
        runc.image.docker_config = _fetched_docker_config(request)
    puller = Puller(runc.settings, runc.image, scratch, request.mem)
    with first_to_be_killed():
        puller.provide()
    config = json.loads((scratch / IMAGE_LINK / "config.json").read_bytes())
    os.chdir(scratch)  # Overlay's options cannot hold every path.
    linux.leave_mount_namespace()
    _mount_image(puller)
    mounts = [(request.sandbox, runc.settings.sandbox_directory, 0), *runc.mounts]
    binds = [_pin(mount, scratch / f"mount{index}", request.user) for index, mount in enumerate(mounts)]
    sandbox = binds[0][0]
    binds.sort(key=lambda it: len(it[1]))
    spec = spec_of(request, runc, config, binds)
    if request.user:
        _make_mount_points("rootfs", binds, spec["process"]["cwd"], request.user)
    Path("config.json").write_text(json.dumps(spec))
    user = user_of(request, runc, config)
    if user["uid"] and not request.user:
        for path in (sandbox, *request.volumes, "/proc/self/fd/1", "/proc/self/fd/2"):
            with contextlib.suppress(OSError):  # A volume may be read-only.
                os.chown(path, user["uid"], user["gid"])
    _run(request.key, runc, scratch)


def _fetched_docker_config(request: ProvisionRequest) -> str:
    """Frameworks for Docker bring their credentials as a URI, which unpacks to .docker/config.json."""
    path = [*request.sandbox, ".docker", "config.json"]
    with contextlib.suppress(OSError), linux.opened(path) as found:
        if stat.S_ISREG(os.fstat(found).st_mode):
            with acting_as(request.user), Path(*path).open(errors="replace") as file:
                return file.read(MAX_CONFIG_BYTES)
    return ""


def _mount_image(puller: Puller) -> None:
    for name in (UPPER_LAYER, "work", "rootfs"):
        Path(name).mkdir()
    layers = f"lowerdir={IMAGE_LINK}/rootfs,upperdir={UPPER_LAYER},workdir=work"
    try:
        linux.mount("overlay", "rootfs", "overlay", 0, layers)
    except OSError:  # The work directory is on a file system that cannot be an upper layer, such as another overlay.
        puller.copy(Path("rootfs").absolute())


def _pin(mount: Mount, mount_point: Path, user: User | None) -> tuple[str, str, int]:
    """runc follows links in a mount's source, so it is given a bind mount that no task can swap."""
    source, target, flags = mount
    mount_point.mkdir() if Path(*source).is_dir() else mount_point.touch()
    linux.bind(source, str(mount_point), flags, user)
    return str(mount_point), target, flags


def _run(key: str, runc: RuncRequest, scratch: Path) -> None:
    def join() -> None:
        for file in runc.join_files:
            procfs.write(file, 0)

    command = ["runc", f"--root={scratch / RUNC_STATE}", "--log=runc.log", "run", "--detach", f"--pid-file={PID_FILE}"]
    environment = {"PATH": os.environ.get("PATH", os.defpath)}  # With the agent's, runc would notify systemd for it.
    if subprocess.run([*command, key], preexec_fn=join, env=environment, check=False).returncode:
        raise ProvisionError(last_log_message(procfs.read("runc.log")) or "runc failed")


def _make_mount_points(rootfs: str, binds: Sequence[tuple[str, str, int]], working_directory: str, user: User) -> None:
    """Make what is missing inside a volume, as the task's user. `binds` are in the order of mounting.

    runc would make it as root, and so create files on the host that the user may not.
    """
    Path(_VIEW).mkdir()
    linux.bind([rootfs], _VIEW, 0)
    volumes: list[PurePath] = []
    for source, target, _ in binds:
        point = _resolved(target)
        if not point.name:
            raise ProvisionError(f"a volume cannot take the place of the image, as that at '{target}' would")
        _make_mount_point(point, volumes, user, is_directory=Path(source).is_dir())
        with linux.opened([_VIEW, *point.parts[1:]]) as descriptor:
            linux.bind([source], f"/proc/self/fd/{descriptor}", 0)
        volumes.append(point)
    _make_mount_point(_resolved(working_directory), volumes, user, is_directory=True)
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


def _make_mount_point(point: PurePath, volumes: Sequence[PurePath], user: User, *, is_directory: bool) -> None:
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
