"""Starts a container with runc, and leaves its first process to the supervisor.

The mounts are made in a namespace of this process's own, so the machine never sees them and none can be left behind.
"""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from offerd.model.uploads import FOLDER
from offerd.runtime.network import etc_files
from offerd.runtime.provisioner.bounds import long_work
from offerd.runtime.provisioner.images import files, named_volumes, rootfs
from offerd.runtime.provisioner.images.accounts import Accounts
from offerd.runtime.provisioner.images.oci_spec import Bind, Json, add_binds, hostname_of, spec_of
from offerd.runtime.provisioner.images.tools import last_log_message
from offerd.runtime.provisioner.request import (
    IMAGE_LINK,
    RUNC_STATE,
    VENV_IN_IMAGE,
    ProvisionError,
    ProvisionRequest,
    RuncRequest,
    signal_number,
)
from offerd.runtime.supervisor.protocol import PID_FILE, STOP_SIGNAL_FILE, Mount, User
from offerd.runtime.supervisor.system import linux, procfs

FIRST_LINE_BYTES = 256
_VIEW = "view"  # A mount of the image, on which the container's mounts are tried out.


def start(request: ProvisionRequest, runc: RuncRequest, scratch: Path) -> None:
    spec = _prepare_image(request, runc, scratch) if runc.image else _prepare_host(request, runc, scratch)
    Path("config.json").write_text(json.dumps(spec))
    _run(request.key, runc, scratch)


def _enter(runc: RuncRequest, scratch: Path) -> list[Bind]:
    """Go to the scratch directory, in a new mount namespace. Returns the mounts that come from the parent container."""
    os.chdir(scratch)  # Overlay's options cannot hold every path.
    if not runc.parent:
        linux.leave_mount_namespace()
        return []
    from offerd.runtime.provisioner.images import parent_namespaces

    pid = parent_namespaces.pid_of(runc.parent, runc.shm_megabytes)
    runc.namespaces |= {kind: f"/proc/{pid}/ns/{kind}" for kind in runc.parent.kinds}
    linux.leave_mount_namespace()
    if "ipc" not in runc.parent.kinds:
        return []
    (shm := scratch / "shm").mkdir()
    linux.bind_from(pid, "/dev/shm", str(shm))
    return [(str(shm), "/dev/shm", 0)]


def _prepare_host(request: ProvisionRequest, runc: RuncRequest, scratch: Path) -> Json:
    binds = _enter(runc, scratch)
    for mount in runc.mounts:
        linux.bind(*mount, request.user)
    Path("rootfs").mkdir()
    linux.bind(["/"], "rootfs", 0)
    return spec_of(runc, {}, request.user or (0, 0, []), binds)


def _prepare_image(request: ProvisionRequest, runc: RuncRequest, scratch: Path) -> Json:
    assert runc.image
    config = rootfs.provide(request, runc.settings, runc.image, scratch)
    from_parent = _enter(runc, scratch)
    rootfs.mount(request, runc.settings)
    user = _user_of(request, runc, config)
    mounts = [(request.sandbox, runc.settings.sandbox_directory, 0), *runc.mounts]
    keeps_owners = runc.confinement.user is not None or not request.user
    for source, target, _ in mounts:
        if target in runc.named_volumes:
            with long_work(request):
                named_volumes.fill(Path(*source), target, user, keeps_owners=keeps_owners)
    for secret in request.secrets.files if request.secrets else ():
        os.chown(secret.path, *user[:2])
    binds = [_pin(mount, scratch / f"mount{index}", request.user) for index, mount in enumerate(mounts)]
    if user[0] not in (0, (request.user or [0])[0]):
        for path in (binds[0][0], *request.volumes, "/proc/self/fd/1", "/proc/self/fd/2"):
            with contextlib.suppress(OSError):  # A volume may be read-only.
                os.chown(path, *user[:2])
        if request.has_upload:
            _give_upload(request, user)
    binds += [_tmpfs(*it, scratch / f"tmpfs{index}") for index, it in enumerate(runc.tmpfs.items())]
    binds.sort(key=lambda it: len(it[1]))
    own_files = [*_own_files(runc, config, user)]
    spec = spec_of(runc, config, user, [*from_parent, *own_files], binds)
    volumes = _mount_view(binds, spec["process"]["cwd"], request.user)
    if request.environment:
        _add_environment(request, spec, own_files, volumes)
    if runc.image.is_docker:
        stop_signal = runc.stop_signal or signal_number(config.get("StopSignal") or str(int(signal.SIGTERM)))
        Path(STOP_SIGNAL_FILE).write_text(str(stop_signal))
    if script := _bare_script(spec["process"]):
        spec["process"]["args"][:1] = "/bin/sh", script
    return spec


def _give_upload(request: ProvisionRequest, user: User) -> None:
    with linux.opened(request.sandbox) as sandbox:
        for _, _, names, directory in os.fwalk(FOLDER, dir_fd=sandbox):
            for name in (".", *names):
                os.chown(name, *user[:2], dir_fd=directory, follow_symlinks=False)


def _add_environment(request: ProvisionRequest, spec: Json, own_files: Sequence[Bind], volumes: list[PurePath]) -> None:
    """It is built in the view, and is read-only in the container, whose user may be root."""
    from offerd.runtime.provisioner import environments

    def mount_for_build(binds: Sequence[Bind]) -> None:
        _add_to_view([("/proc", "/proc", 0), ("/dev", "/dev", 0), *own_files, *binds], volumes, request.user)

    assert request.environment
    image = environments.ImageRoot(_VIEW, mount_for_build)
    venv = environments.provide(
        request, request.environment, Path(IMAGE_LINK).resolve().name, _variables(spec["process"]), image
    )
    _add_to_view(binds := [(venv.home, VENV_IN_IMAGE.home, os.ST_RDONLY)], volumes, request.user)
    add_binds(spec, binds)


def _variables(process: Json) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in process["env"])


def _user_of(request: ProvisionRequest, runc: RuncRequest, config: Json) -> User:
    accounts, user = Accounts("rootfs"), request.user or (0, 0, [])
    if runc.confinement.user is not None:
        user = accounts.resolve(runc.confinement.user or config.get("User") or "", runc.confinement.groups)
    if runc.notice:
        os.write(2, f"offerd: {runc.notice}\n".encode())
    if runc.sets_user_name:
        runc.defaults = dict.fromkeys(("USER", "LOGNAME"), accounts.name_of(user[0]) or str(user[0])) | runc.defaults
    if runc.image and runc.image.is_docker:
        runc.defaults["HOSTNAME"] = hostname_of(runc)
    return user


def _own_files(runc: RuncRequest, config: Json, user: User) -> Iterator[Bind]:
    """The container's files in /etc and, if its image is read-only, the paths that the image declares as volumes."""
    for source, target in etc_files.copy_for_image(runc.network, hostname_of(runc), Path.cwd()):
        yield source, target, os.ST_RDONLY * runc.is_read_only
    for index, name in enumerate(sorted(config.get("Volumes") or ()) if runc.is_read_only else ()):
        point = files.resolved("rootfs", name)
        with linux.opened(path := ["rootfs", *point.parts[1:]], create=True, owner=user[:2]):
            yield _pin((path, str(point), 0), Path(f"volume{index}").absolute(), None)


def _bare_script(process: Json) -> str:
    """The program's path, if it is a script without `#!`. Mesos uses `execvp`, which gives those to the shell."""
    program = process["args"][0]
    search = _variables(process).get("PATH", "")
    for directory in [""] if "/" in program else search.split(":"):
        path = str(PurePath(process["cwd"], directory, program))
        if (start := files.read(_VIEW, path, FIRST_LINE_BYTES, is_program=True)) is not None:
            is_script = start and not start.startswith((b"#!", b"\x7fELF")) and b"\0" not in start.partition(b"\n")[0]
            return path if is_script else ""
    return ""


def _pin(mount: Mount, mount_point: Path, user: User | None) -> Bind:
    """runc follows links in a mount's source, so it is given a bind mount that no task can swap."""
    source, target, flags = mount
    mount_point.mkdir() if Path(*source).is_dir() else mount_point.touch()
    linux.bind(source, str(mount_point), flags, user)
    return str(mount_point), target, flags


def _tmpfs(target: str, options: str, mount_point: Path) -> Bind:
    """Docker's options are some of the kernel's flags for a mount, and the options of tmpfs itself."""
    words = options.split(",")
    flags = os.ST_NODEV | os.ST_NOSUID * ("suid" not in words) | os.ST_NOEXEC * ("exec" not in words)
    mount_point.mkdir()
    try:
        linux.mount("tmpfs", str(mount_point), "tmpfs", flags, ",".join(it for it in words if "=" in it))
    except OSError as error:
        raise ProvisionError(f"cannot mount a tmpfs at '{target}' with '{options}': {error.strerror}") from None
    return str(mount_point), target, os.ST_RDONLY * ("ro" in words)


def _run(key: str, runc: RuncRequest, scratch: Path) -> None:
    def join() -> None:
        for file in runc.join_files:
            procfs.write(file, 0)

    command = ["runc", f"--root={scratch / RUNC_STATE}", "--log=runc.log", "run", "--detach", f"--pid-file={PID_FILE}"]
    environment = {"PATH": os.environ.get("PATH", os.defpath)}  # With the agent's, runc would notify systemd for it.
    if subprocess.run([*command, key], preexec_fn=join, env=environment, check=False).returncode:
        raise ProvisionError(last_log_message(procfs.read("runc.log")) or "runc failed")


def _mount_view(binds: Sequence[Bind], working_directory: str, user: User | None) -> list[PurePath]:
    """Try the mounts out in their order, and make what is missing inside a volume as the task's user.

    runc would make it as root, and so create files on the host that the user may not. Returns where the mounts are.
    """
    Path(_VIEW).mkdir()
    linux.bind(["rootfs"], _VIEW, 0)
    volumes: list[PurePath] = []
    _add_to_view(binds, volumes, user)
    _make_mount_point(files.resolved(_VIEW, working_directory), volumes, user, is_directory=True)
    is_replaced = any(PurePath(target) == PurePath("/dev") for _, target, _ in binds)
    if not is_replaced and any(map(files.resolved(_VIEW, "/dev").is_relative_to, volumes)):
        raise ProvisionError("a link in the image puts /dev inside a volume")  # runc would make devices there.
    return volumes


def _add_to_view(binds: Sequence[Bind], volumes: list[PurePath], user: User | None) -> None:
    for source, target, _ in binds:
        point = files.resolved(_VIEW, target)
        if not point.name:
            raise ProvisionError(f"a volume cannot take the place of the image, as that at '{target}' would")
        _make_mount_point(point, volumes, user, is_directory=Path(source).is_dir())
        with linux.opened([_VIEW, *point.parts[1:]]) as descriptor:
            linux.bind([source], f"/proc/self/fd/{descriptor}", 0)
        volumes.append(point)


def _make_mount_point(point: PurePath, volumes: Sequence[PurePath], user: User | None, *, is_directory: bool) -> None:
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
