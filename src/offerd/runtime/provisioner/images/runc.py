"""Starts a container with runc, and leaves its first process to the supervisor.

The mounts are made in a namespace of this process's own, so the machine never sees them and none can be left behind.
"""

import contextlib
import json
import os
import stat
import subprocess
from pathlib import Path

from offerd.runtime.provisioner.bounds import first_to_be_killed
from offerd.runtime.provisioner.identity import acting_as
from offerd.runtime.provisioner.images import mount_points
from offerd.runtime.provisioner.images.oci_spec import spec_of, user_of
from offerd.runtime.provisioner.images.puller import Puller, last_complaint
from offerd.runtime.provisioner.request import ENGINE_STATE, IMAGE_LINK, WRITTEN_LAYER, Engine, Order, ProvisionError
from offerd.runtime.supervisor.protocol import PID_FILE, Mount, User
from offerd.runtime.supervisor.system import linux, procfs

MAX_CONFIG_BYTES = 1 << 20


def start(order: Order, engine: Engine, scratch: Path) -> None:
    if engine.image.is_docker:
        engine.image.docker_config = _fetched_docker_config(order)
    puller = Puller(engine.settings, engine.image, scratch, order.mem)
    with first_to_be_killed():
        puller.provide()
    config = json.loads((scratch / IMAGE_LINK / "config.json").read_bytes())
    os.chdir(scratch)  # Overlay's options cannot hold every path.
    linux.leave_mount_namespace()
    _mount_image(puller)
    mounts = [(order.sandbox, engine.settings.sandbox_directory, 0), *engine.mounts]
    binds = [_pin(mount, scratch / f"mount{index}", order.user) for index, mount in enumerate(mounts)]
    sandbox = binds[0][0]
    binds.sort(key=lambda it: len(it[1]))
    spec = spec_of(order, engine, config, binds)
    if order.user:
        mount_points.make("rootfs", binds, spec["process"]["cwd"], order.user)
    Path("config.json").write_text(json.dumps(spec))
    user = user_of(order, engine, config)
    if user["uid"] and not order.user:
        for path in (sandbox, *order.volumes, "/proc/self/fd/1", "/proc/self/fd/2"):
            with contextlib.suppress(OSError):  # A volume may be read-only.
                os.chown(path, user["uid"], user["gid"])
    _run(order.key, engine, scratch)


def _fetched_docker_config(order: Order) -> str:
    """Frameworks for Docker bring their credentials as a URI, which unpacks to .docker/config.json."""
    way = [*order.sandbox, ".docker", "config.json"]
    with contextlib.suppress(OSError), linux.opened(way) as found:
        if stat.S_ISREG(os.fstat(found).st_mode):
            with acting_as(order.user), Path(*way).open(errors="replace") as file:
                return file.read(MAX_CONFIG_BYTES)
    return ""


def _mount_image(puller: Puller) -> None:
    for name in (WRITTEN_LAYER, "work", "rootfs"):
        Path(name).mkdir()
    try:
        linux.mount(
            "overlay", "rootfs", "overlay", 0, f"lowerdir={IMAGE_LINK}/rootfs,upperdir={WRITTEN_LAYER},workdir=work"
        )
    except OSError:  # The work directory is on a file system that cannot be an upper layer, such as another overlay.
        puller.copy(Path("rootfs").absolute())


def _pin(mount: Mount, place: Path, user: User | None) -> tuple[str, str, int]:
    """runc follows links in a source, so it is given one that no task can swap."""
    source, target, flags = mount
    place.mkdir() if Path(*source).is_dir() else place.touch()
    linux.bind(source, str(place), flags, user)
    return str(place), target, flags


def _run(key: str, engine: Engine, scratch: Path) -> None:
    def join() -> None:
        for file in engine.join_files:
            procfs.write(file, 0)

    command = [
        "runc",
        f"--root={scratch / ENGINE_STATE}",
        "--log=runc.log",
        "run",
        "--detach",
        f"--pid-file={PID_FILE}",
        key,
    ]
    # With the agent's own variables, runc would answer to systemd in its place.
    if subprocess.run(
        command, preexec_fn=join, env={"PATH": os.environ.get("PATH", os.defpath)}, check=False
    ).returncode:
        raise ProvisionError(last_complaint(procfs.read("runc.log")) or "runc failed")
