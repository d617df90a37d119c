"""Where in the machine's cgroups a supervisor keeps its tasks.

Its root is a directory of its own in each hierarchy, as near its own cgroup as may be, so that whatever limits
the agent limits the tasks too. It holds a lock on the root. One that is not locked was left by a supervisor that
was killed, and any other removes it once it is empty.
"""

import contextlib
import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from offerd.runtime.supervisor import procfs

CONTROLLERS = ("memory", "cpu", "pids", "cpuacct")
UNIFIED = ""  # The name of the v2 hierarchy, as in /proc/self/cgroup.
ROOT_PREFIX = "offerd-"
CLEARING_SECONDS = 10.0


class Layout(NamedTuple):
    name: str  # Of the root.
    roots: dict[str, str]  # By controller. Empty without cgroups. On v2 all are the same, and `UNIFIED` is one.
    others: list[str]  # Where runc puts its cgroups in the remaining v1 hierarchies.
    mount: str = ""  # Of the v2 hierarchy, if that is the one in use.

    @property
    def directories(self) -> list[str]:
        return list(dict.fromkeys(self.roots.values()))

    def join_files(self, group: str) -> list[str]:
        """A process with one thread joins by writing 0 to each. `tasks` spares it the kernel's global lock."""
        return [f"{root}/{group}/{'cgroup.procs' if self.mount else 'tasks'}" for root in self.directories]

    def engine_group(self, key: str) -> str:
        """The cgroup that runc makes: in a container's own, or on v1 in the supervisor's where that has none."""
        return f"{self.name}/{key}"


def claim(hierarchy: str, memo: Path) -> Layout:
    """Make the root, after clearing out that of an earlier supervisor of the same agent."""
    with contextlib.suppress(OSError, ValueError):
        earlier = Layout(*json.loads(memo.read_bytes()))
        with _if_abandoned(earlier.directories):
            release(earlier)
    layout = _choose(hierarchy, ROOT_PREFIX + os.urandom(6).hex())
    with contextlib.suppress(OSError):  # The disk may be full.
        memo.write_text(json.dumps(layout))
    try:
        if layout.roots:
            _remove_abandoned(layout)
            _make(layout)
    except OSError as error:
        print(f"Cannot make cgroups: {error}", file=sys.stderr)
        release(layout)
        return Layout(layout.name, {}, [])
    return layout


def release(layout: Layout) -> None:
    deadline = time.monotonic() + CLEARING_SECONDS
    while not clear([*layout.directories, *layout.others]) and time.monotonic() < deadline:
        time.sleep(0.005)


def clear(directories: list[str]) -> bool:
    """Remove these cgroups, or else kill all that is in them. Says whether they are gone."""
    busy = [directory for directory in directories if not _remove_tree(directory)]
    for directory in busy:
        # With forks barred first, no process can outrun the kills below.
        for name, value in (("cgroup.kill", 1), ("pids.max", 0)):
            with contextlib.suppress(OSError):
                procfs.write(f"{directory}/{name}", value)
    for pid in {pid for directory in busy for pid in members(directory)}:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return not busy


def members(directory: str) -> Iterator[int]:
    for group, _, _ in os.walk(directory):
        pids = map(int, procfs.read(f"{group}/cgroup.procs").split())
        yield from filter(None, pids)  # 0 is in another PID namespace.


def delegate(directory: str) -> None:
    """Let the children of a v2 cgroup have limits, if they can."""
    for controller in CONTROLLERS[:3] if _can_delegate(directory) else ():
        with contextlib.suppress(OSError):
            procfs.write(f"{directory}/cgroup.subtree_control", f"+{controller}")


def _can_delegate(directory: str) -> bool:
    """Below the top, one with processes would take cpu and pids, and its children could then hold no process."""
    return not (os.path.exists(f"{directory}/cgroup.type") and procfs.read(f"{directory}/cgroup.procs"))


def _remove_tree(directory: str) -> bool:
    if _remove(directory):
        return True
    for group, _, _ in os.walk(directory, topdown=False):
        _remove(group)
    return _remove(directory)


def _remove(directory: str) -> bool:
    try:
        os.rmdir(directory)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def _choose(hierarchy: str, name: str) -> Layout:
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
        return Layout(name, roots, [root for root in everywhere if root not in roots.values()])
    if UNIFIED in usable and (parent := _unified_parent(*usable[UNIFIED])):
        delegate(parent)
        controllers = [UNIFIED, *_wanted(f"{parent}/cgroup.subtree_control")]
        return Layout(name, dict.fromkeys(controllers, f"{parent}/{name}"), [], usable[UNIFIED][0])
    return Layout(name, {}, [])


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
    """The nearest of those that can hand down the most controllers."""
    line = [str(it) for it in (Path(own), *Path(own).parents) if it.is_relative_to(mount)]
    writable = [directory for directory in line if os.access(f"{directory}/cgroup.procs", os.W_OK)]

    def merit(directory: str) -> int:
        return len(_wanted(f"{directory}/cgroup.controllers")) * _can_delegate(directory)

    return max(writable, key=merit, default=None)


def _wanted(listing: str) -> list[str]:
    return [name for name in procfs.read(listing).decode().split() if name in CONTROLLERS]


def _make(layout: Layout) -> None:
    first, *rest = layout.directories
    while not os.access(first, os.F_OK):  # Until it is locked, another supervisor may take it for abandoned.
        os.mkdir(first)
        with contextlib.suppress(FileNotFoundError):
            fcntl.flock(os.open(first, os.O_RDONLY), fcntl.LOCK_EX)
    for directory in rest:
        os.mkdir(directory)
    if layout.mount:
        delegate(first)
    elif "memory" in layout.roots:
        with contextlib.suppress(OSError):  # It is off by default before Linux 5.11.
            procfs.write(f"{layout.roots['memory']}/memory.use_hierarchy", 1)


def _remove_abandoned(layout: Layout) -> None:
    parents = [Path(root).parent for root in (*layout.directories, *layout.others)]
    for root in parents[0].glob(ROOT_PREFIX + "[0-9a-f]" * 12):
        with contextlib.suppress(OSError), _if_abandoned([str(root)]):
            for parent in reversed(parents):  # The first goes last, since it is how the rest are found.
                _remove_tree(f"{parent}/{root.name}")


@contextlib.contextmanager
def _if_abandoned(directories: list[str]) -> Iterator[None]:
    """Raises `OSError` if the root is gone, or is a running supervisor's."""
    descriptor = os.open(next(iter(directories), ""), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
