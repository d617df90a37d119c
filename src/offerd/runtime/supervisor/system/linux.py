"""The system calls that `os` lacks."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import resource
import signal
import stat
import struct
from collections.abc import Container, Iterator

from offerd.runtime.supervisor.protocol import AnchoredPath, User
from offerd.runtime.supervisor.system import procfs

_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_CLONE_NEWNS, _CLONE_NEWIPC = 0x20000, 0x8000000
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT = 428, 429  # The same on all architectures.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434  # These too.
P_PIDFD = 3
_AT_FDCWD, _OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH = -100, 1, 4
_CLONE_NEWUTS, _CLONE_NEWNET = 0x4000000, 0x40000000
_MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE, _MS_SLAVE = 0x20, 0x1000, 0x4000, 0x40000, 0x80000
_MNT_DETACH, _MFD_CLOEXEC = 2, 1
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # These have the same values for `mount`.
_CORE_DUMPED = 0x80
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_PIDFD_INFO = struct.Struct("=Q52xi")  # The mask of what is filled in, and the wait status.
_SIGNAL_INFO = struct.Struct("=8xiI112x")  # How a signal was sent, and by which process.
_SI_USER = 0
_FALLOC_FL_KEEP_SIZE = 1
EPOLL_ADD, NO_EPOLL_EVENTS = 1, bytes(16)
SPARE_DESCRIPTORS = 256
WANTED_DESCRIPTORS = 1 << 20  # The default of fs.nr_open.

Owner = tuple[int, int] | None  # UID and GID.

_libc = ctypes.CDLL(None, use_errno=True)


def become_subreaper() -> None:
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "prctl")


def resume_on_input(descriptor: int) -> None:
    """If this process has been stopped, the kernel resumes it when the socket receives something or is hung up."""
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)


def signal_descriptor(number: int) -> int:
    """Make a signalfd for `read_sender`. The signal must be blocked."""
    mask = (ctypes.c_ulong * 32)(1 << number - 1)
    descriptor: int = _libc.signalfd(-1, mask, os.O_NONBLOCK | os.O_CLOEXEC)
    _check(descriptor < 0, "signalfd")
    return descriptor


def read_sender(descriptor: int) -> int:
    """The PID of the process that called `kill`, or 0. With any other call, a sender can claim any PID."""
    try:
        code, pid = _SIGNAL_INFO.unpack(os.read(descriptor, _SIGNAL_INFO.size))
    except BlockingIOError:
        return 0
    return int(pid) if code == _SI_USER else 0


def memory_file(name: str) -> int:
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    _check(descriptor < 0, "memfd_create")
    return descriptor


def reserve_after_end(file: int, length: int) -> None:
    """Take the disk space for appending so many bytes to a file, whose size stays as it is."""
    span = map(ctypes.c_int64, (os.fstat(file).st_size, length))
    _check(_libc.fallocate(file, _FALLOC_FL_KEEP_SIZE, *span), "fallocate")


def new_watch() -> int:
    """An epoll that tells whether a file is still open in any process: the kernel removes it with its last copy."""
    descriptor: int = _libc.epoll_create1(os.O_CLOEXEC)
    _check(descriptor < 0, "epoll_create1")
    return descriptor


def add_to_watch(watch: int, descriptor: int) -> None:
    _check(_libc.epoll_ctl(watch, EPOLL_ADD, descriptor, NO_EPOLL_EVENTS), "epoll_ctl")


def is_watch_empty(watch: int) -> bool:
    info = procfs.read(f"/proc/self/fdinfo/{watch}", is_short=True)
    return bool(info) and b"tfd:" not in info


def next_zombie() -> tuple[int, int] | None:
    """The PID and wait status of a child that has ended. It is not reaped."""
    try:
        found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    if found and found.si_code == os.CLD_EXITED:
        return found.si_pid, found.si_status << 8
    return found and (found.si_pid, found.si_status | _CORE_DUMPED * (found.si_code == os.CLD_DUMPED))


def pidfd_open(pid: int) -> int:
    """A Python that was built for an old glibc, as those of conda-forge and uv are, has no calls for pidfds."""
    pidfd: int = _libc.syscall(_SYS_PIDFD_OPEN, pid, 0)
    _check(pidfd < 0, f"process {pid}")
    return pidfd


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _check(_libc.syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, None, 0), "pidfd_send_signal")


def status_of_reaped(pidfd: int) -> int | None:
    """The wait status of a process that another has reaped. Linux tells it from 6.15 on."""
    with contextlib.suppress(OSError):
        mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)))
        return int(status) if mask & _PIDFD_INFO_EXIT else None
    return None


def keep_open(descriptor: int) -> int:
    """Accept a descriptor that stays open while a task runs. The last few are refused: ending a task needs some."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptor >= most - min(SPARE_DESCRIPTORS, most // 4):
        os.close(descriptor)
        raise OSError(f"The agent runs as many tasks as its limit of {most} open files allows. Raise its `ulimit -Hn`")
    return descriptor


def allow_most_descriptors() -> None:
    """Root may usually pass its hard limit. Each task gets the limits that the agent started with."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in (hard, max(hard, WANTED_DESCRIPTORS)):
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def close_all_but(kept: Container[int]) -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor not in kept:
            with contextlib.suppress(OSError):  # The descriptor of the listing itself is closed already.
                os.close(descriptor)


def forbid_new_privileges() -> None:
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl")


@contextlib.contextmanager
def rights_of(user: User | None) -> Iterator[None]:
    """Give this thread, which is root's, the user's rights to files. Other threads keep root's."""
    if user is None:
        yield
        return
    uid, gid, groups = user
    own_groups = os.getgroups()
    os.setgroups(groups)
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)
    try:
        if (_libc.setfsuid(-1), _libc.setfsgid(-1)) != (ctypes.c_int(uid).value, ctypes.c_int(gid).value):
            raise PermissionError(errno.EPERM, f"cannot take the rights of user {uid}")  # Neither call reports failure.
        yield
    finally:
        _libc.setfsuid(os.geteuid())
        _libc.setfsgid(os.getegid())
        os.setgroups(own_groups)


def leave_network_namespace() -> None:
    """Move this thread into a new network namespace."""
    _check(_libc.unshare(_CLONE_NEWNET), "a network namespace")


def join_network_namespace(namespace: str | int) -> None:
    """Move this thread into the namespace of this path or descriptor."""
    with closing(os.open(namespace, os.O_RDONLY) if isinstance(namespace, str) else os.dup(namespace)) as descriptor:
        _check(_libc.setns(descriptor, _CLONE_NEWNET), "a network namespace")


def take_hostname(name: str) -> None:
    """Give this process, and not the machine, another host name."""
    _check(_libc.unshare(_CLONE_NEWUTS) or _libc.sethostname(name.encode(), len(name.encode())), "a host name")


def leave_mount_namespace() -> None:
    """From now on, what this process mounts is its own, and goes when it and its children are gone."""
    _check(_libc.unshare(_CLONE_NEWNS), "a mount namespace")
    mount("none", "/", "", _MS_REC | _MS_SLAVE)


def leave_ipc_namespace() -> None:
    _check(_libc.unshare(_CLONE_NEWIPC), "an IPC namespace")


def bind_from(pid: int, source: str, target: str) -> None:
    """Mount here what another process has at `source`, in its own mount namespace."""
    with opened(["."]) as directory, closing(os.open("/proc/self/ns/mnt", os.O_RDONLY)) as own:
        with closing(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY)) as other:
            _check(_libc.setns(other, _CLONE_NEWNS), "a mount namespace")
        tree = _libc.syscall(_SYS_OPEN_TREE, _AT_FDCWD, os.fsencode(source), _OPEN_TREE_CLONE | os.O_CLOEXEC)
        _check(tree < 0, source)
        _check(_libc.setns(own, _CLONE_NEWNS), "a mount namespace")
        os.fchdir(directory)
    with closing(tree):
        moved = _libc.syscall(_SYS_MOVE_MOUNT, tree, b"", _AT_FDCWD, os.fsencode(target), _MOVE_MOUNT_F_EMPTY_PATH)
        _check(moved, target)


@contextlib.contextmanager
def changed_root(path: str) -> Iterator[None]:
    """Meanwhile the directory is this process's root and its working directory, and no path leads out of it."""
    with opened(["/"]) as root, opened(["."]) as directory:
        os.chroot(path)
        try:
            os.chdir("/")
            yield
        finally:
            os.fchdir(root)
            os.chroot(".")
            os.fchdir(directory)


def mount(source: str, target: str, kind: str, flags: int = 0, options: str = "") -> None:
    arguments = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*arguments, ctypes.c_ulong(flags), os.fsencode(options)), target)


def unmount(descriptor: int) -> None:
    """The mount is made private first, or unmounting a copy of /dev would also unmount the machine's /dev/pts."""
    path, flags = b"/proc/self/fd/%d" % descriptor, ctypes.c_ulong(_MS_REC | _MS_PRIVATE)
    if _libc.mount(None, path, None, flags, None) or _libc.umount2(path, _MNT_DETACH):
        number = ctypes.get_errno()
        raise OSError(number, f"cannot unmount {os.fsdecode(os.readlink(path))}: {os.strerror(number)}")


def bind(source: AnchoredPath, target: str, flags: int, user: User | None = None) -> None:
    """Mount the very file that the user could reach, whatever is renamed meanwhile."""
    with opened(source, user=user) as descriptor:
        if stat.S_ISLNK(os.fstat(descriptor).st_mode):
            raise OSError(errno.ELOOP, "the source of a volume is a link", os.path.join(*source))
        mount(f"/proc/self/fd/{descriptor}", target, "", _MS_BIND | _MS_REC)
    if flags:
        mount("none", target, "", _MS_REC | _MS_PRIVATE)  # What the host mounts there later would lack the flags.
        for path in [target, *_mounts_below(target)]:  # A remount changes one mount alone.
            try:
                mount("none", path, "", _MS_REMOUNT | _MS_BIND | flags | os.statvfs(path).f_flag & _KEPT_FLAGS)
            except OSError as error:  # The list also has mounts that others hide.
                if path == target or error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):
                    raise


def _mounts_below(directory: str) -> list[str]:
    if not os.path.isdir(directory):
        return []
    with open("/proc/self/mountinfo", "rb") as lines:
        points = [re.sub(rb"\\(\d{3})", lambda it: bytes([int(it[1], 8)]), line.split(b" ")[4]) for line in lines]
    prefix = os.path.realpath(directory).rstrip("/") + "/"
    return [point for point in map(os.fsdecode, points) if point.startswith(prefix)]


@contextlib.contextmanager
def opened(
    path: AnchoredPath, flags: int = os.O_PATH, user: User | None = None, *, create: bool = False, owner: Owner = None
) -> Iterator[int]:
    """Open a path name by name, with the user's rights, following no link: a task can swap any name for one.

    With `create`, missing names are made as directories. With `owner` as well, they are given to that owner.
    """
    descriptor = os.open(path[0], flags | os.O_NOFOLLOW)
    try:
        with rights_of(user):
            for name in path[1:]:
                is_new = False
                if create:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(name, 0o755, dir_fd=descriptor)
                        is_new = True
                parent, descriptor = descriptor, os.open(name, flags | os.O_NOFOLLOW, dir_fd=descriptor)
                os.close(parent)
                if is_new and owner:
                    with closing(reopen(descriptor, os.O_DIRECTORY)) as directory:
                        os.chown(directory, *owner)
                        os.fchmod(directory, 0o755)  # Whatever the agent's umask.
        yield descriptor
    finally:
        os.close(descriptor)


def reopen(descriptor: int, flags: int = 0) -> int:
    """Open for reading the very file that an `O_PATH` descriptor stands for."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | flags)


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _check(result: int, subject: str) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), subject)
