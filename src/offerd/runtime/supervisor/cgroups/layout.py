"""Where in the machine's cgroups a supervisor keeps its tasks.

The supervisor's root is a directory `offerd-XXXX` in each hierarchy, as near its own cgroup as may be, so that whatever
limits the agent limits the tasks too. The supervisor holds a lock on the root. An unlocked root was left by a killed
supervisor, and any other supervisor removes it once it is empty.

Beside the root is `offerd-XXXX-preparing`, the one cgroup of all provisioners. It limits their cpu and their processes.
"""

import contextlib
import errno
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from offerd.runtime.supervisor.system import procfs
from offerd.runtime.supervisor.system.linux import closing

V2_CONTROLLERS = ("memory", "cpu", "pids")
CONTROLLERS = (*V2_CONTROLLERS, "cpuacct")  # Only v1 has the last.
UNIFIED = ""  # The name of the v2 hierarchy, as in /proc/self/cgroup.
LEAF = "supervisor"  # Has the processes of a cgroup that was delegated for tasks.
ROOT_PREFIX = "offerd-"
PREPARING_SUFFIX = "-preparing"
MAX_PREPARING_PIDS = 4096
CLEARING_SECONDS = 10.0


class CgroupLayout(NamedTuple):
    name: str  # The root's name.
    # The root's path, by controller. Empty without cgroups. On v2 all are one, and `UNIFIED` is among them.
    roots: dict[str, str]
    others: list[str]  # Where runc puts its cgroups in the remaining v1 hierarchies.
    mount: str = ""  # The mount point of the v2 hierarchy, or empty on v1.

    @property
    def directories(self) -> list[str]:
        return list(dict.fromkeys(self.roots.values()))

    @property
    def preparing(self) -> "CgroupLayout":
        """The cgroup of provisioners. On v1 they stay in the agent's cgroup for the other controllers."""
        controllers = self.roots.keys() & {"cpu", "pids"}
        return self._replace(roots={it: self.roots[it] + PREPARING_SUFFIX for it in controllers}, others=[])

    def join_files(self, cgroup: str) -> list[str]:
        """The files to which a process with one thread writes 0 to join. On v1, `tasks` avoids a global lock."""
        return [f"{root}/{cgroup}/{'cgroup.procs' if self.mount else 'tasks'}" for root in self.directories]

    def for_runc(self, cgroup: str) -> tuple[str, list[str]]:
        """The path that makes runc put a process in this very cgroup, and the files that runc must join first.

        A program such as the JVM looks for its limits in its own cgroup, and not in those above. On v1 the path is
        relative to runc's cgroup in each hierarchy.
        """
        if self.mount:
            return f"{self.directories[0].removeprefix(self.mount)}/{cgroup}", []
        return f"{self.name}/{cgroup}", self.join_files("..")

    def old_runc_cgroup(self, cgroup: str) -> str:
        """Where offerd 0.1.0 had runc put a container's processes, below that container's cgroup."""
        return f"{self.name}/{cgroup.rpartition('/')[2]}"


def claim(hierarchy: str, saved_at: Path, *, resume: bool = False) -> CgroupLayout:
    """Make the root. That of this agent's earlier supervisor is cleared out or, with `resume`, taken over.

    Raises `OSError` if the layout cannot be saved, since the next supervisor would not find the tasks.
    """
    with contextlib.suppress(OSError, ValueError):
        earlier = CgroupLayout(*json.loads(saved_at.read_bytes()))
        if resume:
            if earlier.roots:
                _make_root(earlier)
            return earlier
        with _if_abandoned(earlier.directories):
            release(earlier)
    layout = _choose(hierarchy, ROOT_PREFIX + os.urandom(6).hex())
    _save(layout, saved_at)
    try:
        if layout.roots:
            _remove_abandoned(layout)
            _make_root(layout)
    except OSError as error:
        print(f"Cannot make cgroups: {error}", file=sys.stderr)
        release(layout)
        _save(layout := CgroupLayout(layout.name, {}, []), saved_at)
    return layout


def _save(layout: CgroupLayout, saved_at: Path) -> None:
    try:
        (draft := saved_at.with_suffix(".new")).write_text(json.dumps(layout))
        draft.replace(saved_at)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not saved_at.exists():
            raise
        with saved_at.open("r+") as file:  # An overwrite needs no room, and the old layout holds no task.
            file.write(json.dumps(layout))
            file.truncate()


def release(layout: CgroupLayout) -> None:
    deadline = time.monotonic() + CLEARING_SECONDS
    directories = [*layout.preparing.directories, *layout.directories, *layout.others]
    while not remove_or_kill(directories) and time.monotonic() < deadline:
        time.sleep(0.005)


def remove_or_kill(directories: list[str]) -> bool:
    """Remove these cgroups, or else kill all that is in them. Returns whether they are gone."""
    busy = [directory for directory in directories if not _remove_tree(directory)]
    for directory in busy:
        # With forks barred first, no process can outrun the kills below.
        for name, value in (("cgroup.kill", 1), ("pids.max", 0)):
            with contextlib.suppress(OSError):
                procfs.write(f"{directory}/{name}", value)
    for pid in {pid for directory in busy for pid in pids_in(directory)}:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return not busy


def pids_in(directory: str) -> Iterator[int]:
    for cgroup, _, _ in os.walk(directory):
        yield from pids_of(cgroup)


def pids_of(directory: str) -> Iterator[int]:
    """Those of this cgroup alone. A process in another PID namespace is listed as 0, and left out."""
    return filter(None, map(int, procfs.read(f"{directory}/cgroup.procs").split()))


def enclosing(layout: CgroupLayout, controller: str) -> list[str]:
    """The cgroups whose limits hold for all tasks: those above the root or, if there is none, this process's."""
    own = _own_cgroups()
    names = next((names for names in own if controller in names.split(",")), UNIFIED)
    if names not in own:
        return []
    mount, directory = own[names]
    nearest = Path(layout.roots[controller]).parent if controller in layout.roots else Path(directory)
    return [str(it) for it in (nearest, *nearest.parents) if it.is_relative_to(mount)]


def delegate(directory: str) -> None:
    """Let the children of a v2 cgroup have limits, if they can."""
    for controller in V2_CONTROLLERS if _can_delegate(directory) else ():
        with contextlib.suppress(OSError):
            procfs.write(f"{directory}/cgroup.subtree_control", f"+{controller}")


def _can_delegate(directory: str) -> bool:
    """Below the top, a cgroup with processes could delegate cpu and pids, but its children could then hold none."""
    return not (os.path.exists(f"{directory}/cgroup.type") and procfs.read(f"{directory}/cgroup.procs"))


def _remove_tree(directory: str) -> bool:
    if _remove(directory):
        return True
    for cgroup, _, _ in os.walk(directory, topdown=False):
        _remove(cgroup)
    return _remove(directory)


def _remove(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _choose(hierarchy: str, name: str) -> CgroupLayout:
    own = _own_cgroups()
    usable = {names: place for names, place in own.items() if hierarchy and Path(place[0]).is_relative_to(hierarchy)}
    roots = {
        controller: f"{directory}/{name}"
        for controller in CONTROLLERS
        for names, (_, directory) in usable.items()
        if controller in names.split(",") and os.access(directory, os.W_OK)
    }
    if roots:
        everywhere = (f"{directory}/{name}" for _, directory in own.values())
        return CgroupLayout(name, roots, [root for root in everywhere if root not in roots.values()])
    if UNIFIED in usable and (parent := _unified_parent(*usable[UNIFIED])):
        delegate(parent)
        controllers = [UNIFIED, *_our_controllers(f"{parent}/cgroup.subtree_control")]
        return CgroupLayout(name, dict.fromkeys(controllers, f"{parent}/{name}"), [], usable[UNIFIED][0])
    return CgroupLayout(name, {}, [])


def _own_cgroups() -> dict[str, tuple[str, str]]:
    """The mount point of each hierarchy and this process's directory in it, by the names of its controllers."""
    paths = dict(line.split(":", 2)[1:] for line in os.fsdecode(procfs.read("/proc/self/cgroup")).splitlines())
    found = {}
    for line in os.fsdecode(procfs.read("/proc/self/mountinfo")).splitlines():
        _, _, _, shown, mount, *_, kind, _, options = line.split(" ")
        for names, path in paths.items():
            matches = kind == "cgroup" and names.split(",")[0] in options.split(",") if names else kind == "cgroup2"
            if matches and names not in found and Path(path).is_relative_to(shown) and ".." not in path.split("/"):
                found[names] = mount, str(mount / Path(path).relative_to(shown))
    return found


def _unified_parent(mount: str, own: str) -> str | None:
    """Choose the root's parent on v2: the nearest writable cgroup of those that can delegate the most controllers."""
    ancestors = [str(it) for it in (Path(own), *Path(own).parents) if it.is_relative_to(mount)]
    if Path(own).name == LEAF:  # The operator has chosen the parent.
        ancestors = ancestors[1:2]
    writable = [directory for directory in ancestors if os.access(f"{directory}/cgroup.procs", os.W_OK)]

    def usable_controllers(directory: str) -> int:
        return len(_our_controllers(f"{directory}/cgroup.controllers")) * _can_delegate(directory)

    return max(writable, key=usable_controllers, default=None)


def _our_controllers(listing: str) -> list[str]:
    return [name for name in procfs.read(listing).decode().split() if name in CONTROLLERS]


def _make_root(layout: CgroupLayout) -> None:
    first, *rest = layout.directories
    while not _lock(first):  # Until it is locked, another supervisor may take it for abandoned.
        Path(first).mkdir(exist_ok=True)
    for directory in (*rest, *layout.preparing.directories):
        Path(directory).mkdir(exist_ok=True)
    _limit_preparing(layout.preparing)
    if layout.mount:
        delegate(first)
    elif "memory" in layout.roots:
        with contextlib.suppress(OSError):  # Before Linux 5.11, a cap does not cover nested cgroups by default.
            procfs.write(f"{layout.roots['memory']}/memory.use_hierarchy", 1)


def _lock(root: str) -> bool:
    """Lock the root for as long as this process lives, and return whether it is still there."""
    with contextlib.suppress(FileNotFoundError):
        fcntl.flock(descriptor := os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
        return os.path.samestat(os.fstat(descriptor), os.stat(root))
    return False


def _limit_preparing(preparing: CgroupLayout) -> None:
    """On a busy machine, provisioners together get a quarter of what tasks together get."""
    if cpu := preparing.roots.get("cpu"):
        procfs.write(*((f"{cpu}/cpu.weight", 25) if preparing.mount else (f"{cpu}/cpu.shares", 256)))
    if pids := preparing.roots.get("pids"):
        procfs.write(f"{pids}/pids.max", MAX_PREPARING_PIDS)


def _remove_abandoned(layout: CgroupLayout) -> None:
    parents = [Path(root).parent for root in (*layout.directories, *layout.others)]
    for root in parents[0].glob(ROOT_PREFIX + "[0-9a-f]" * 12):
        with contextlib.suppress(OSError), _if_abandoned([str(root)]):
            for parent in reversed(parents):  # The first goes last, since it is how the rest are found.
                _remove_tree(f"{parent}/{root.name}{PREPARING_SUFFIX}")
                _remove_tree(f"{parent}/{root.name}")


@contextlib.contextmanager
def _if_abandoned(directories: list[str]) -> Iterator[None]:
    """Raises `OSError` if the root is gone, or is a running supervisor's."""
    with closing(os.open(next(iter(directories), ""), os.O_RDONLY)) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
