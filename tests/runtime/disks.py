"""Small file systems, and acting as an ordinary user."""

import contextlib
import itertools
import os
import pickle
import subprocess
from pathlib import Path

import pytest

NOBODY = 65534


def mount(*arguments):
    if subprocess.run(["mount", *arguments], capture_output=True).returncode:
        pytest.skip("needs the right to mount")


def mounts_under(directory):
    return [it for line in Path("/proc/self/mountinfo").read_text().splitlines() if f"{directory}/" in (it := line)]


@contextlib.contextmanager
def tmpfs(path, options="size=32m,nr_inodes=4000"):
    path.mkdir()
    mount("-t", "tmpfs", "-o", f"{options},mode=755", "tmpfs", path)
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk, *, inodes=False):
    """Only ever a file system that a test has mounted."""
    assert disk.is_mount()
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    with contextlib.suppress(OSError):
        for number in itertools.count() if inodes else ():
            (disk / f"filler{number}").touch()


def as_ordinary_user(function):
    """Its result, or the exception that it raised."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            if os.geteuid() == 0:
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
            os.write(writer, pickle.dumps(function()))
        except Exception as error:
            os.write(writer, pickle.dumps(error))
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as results:
        result = pickle.load(results)
    os.waitpid(pid, 0)
    return result


def make_deep(top, depth):
    """Returns a descriptor of the deepest directory."""
    directory = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("deeper", dir_fd=directory)
        parent, directory = directory, os.open("deeper", os.O_RDONLY, dir_fd=directory)
        os.close(parent)
    return directory
