"""Usage: python -m offerd.runtime.provisioner.images.unpacking INDEX ARCHIVE...

Unpacks archives as the layers INDEX, INDEX + 1... of the working directory, which has the layers below them.

As in containerd, each archive is applied to a mount of the layers below it, and overlayfs writes the differences. So a
member may lie behind a link of a lower layer, or be a hard link to one of its files. The mount is meanwhile this
process's root directory, and no name or link can lead out of it.
"""

# A `Path` for each of a million members would double the time.
# ruff: noqa: PTH101, PTH103, PTH106, PTH108, PTH112, PTH114, PTH118, PTH123, PTH208, PTH211

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Container, Iterator
from pathlib import Path

from offerd.runtime.provisioner.images import layers
from offerd.runtime.supervisor.system import linux

if sys.version_info >= (3, 14):
    import tarfile
else:
    from backports.zstd import tarfile

CHUNK_BYTES = 1 << 18
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_HOSTS_XATTRS = ("trusted.", "user.overlay.", "security.selinux")  # These would instruct overlayfs, or SELinux.
_MOUNT_POINT = Path("mount")


def main(first: int, archives: list[str]) -> None:
    linux.leave_mount_namespace()
    _MOUNT_POINT.mkdir()
    for index, name in enumerate(archives, first):
        with _new_layer(index) as root:
            if Path(name).stat().st_size:
                # Without `stream`, `tarfile` would keep all members in memory.
                with tarfile.open(name, stream=True) as archive, _rooted_at(root):  # type: ignore[call-overload]
                    _apply(archive)


@contextlib.contextmanager
def _new_layer(index: int) -> Iterator[Path]:
    """Yields a directory with all the files of the layers below. What is changed there becomes the layer."""
    (files := Path(str(index), layers.FILES)).mkdir(parents=True)
    lower = layers.stack(Path(), index)
    if lower and layers.mount(lower, files, Path(f"work{index}"), _MOUNT_POINT):
        with linux.opened([str(_MOUNT_POINT)]) as mount:
            yield _MOUNT_POINT
            linux.unmount(mount)
    else:
        files.with_name(layers.WHOLE).touch()
        if lower:  # Hard links are safe, since a file is only ever replaced.
            subprocess.run(["cp", "--archive", "--link", "--no-target-directory", lower[0], files], check=True)
        yield files


@contextlib.contextmanager
def _rooted_at(directory: Path) -> Iterator[None]:
    finders, sys.meta_path = sys.meta_path, []  # An import would run the image's code.
    try:
        with linux.changed_root(str(directory)):
            yield
    finally:
        sys.meta_path = finders


def _apply(archive: tarfile.TarFile) -> None:
    """Follow the OCI image specification. A whiteout removes only what lower layers have, wherever it comes."""
    own: set[str] = set()
    times: dict[str, float] = {}
    resolved: dict[str, str] = {}  # The real paths of directories.
    for member in _members(archive):
        given, name = os.path.split(os.path.normpath(f"/{member.name.lstrip('/')}"))
        if not (parent := resolved.get(given)):
            os.makedirs(parent := resolved.setdefault(given, os.path.realpath(given)), exist_ok=True)
            own.update([parent], map(str, Path(parent).parents))
        path = os.path.join(parent, name.removeprefix(_WHITEOUT))
        if name.startswith(_WHITEOUT):
            _remove(parent if name == _OPAQUE else path, kept=own)
            resolved.clear()
            continue
        if os.path.lexists(path) and not (member.isdir() and _is_directory(path)):
            _remove(path, kept=())
            resolved.clear()
        own.add(path)
        if _create(archive, member, path):
            _set_attributes(member, path)
        if member.isdir():
            times[path] = member.mtime
    for path in filter(_is_directory, times):
        os.utime(path, (times[path], times[path]))


def _members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    try:
        while member := archive.next():
            yield member
    except tarfile.ReadError as error:
        if "unexpected end of data" not in str(error):  # Some builders do not pad the last file, as Go allows.
            raise


def _create(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> bool:
    """Returns whether the member has attributes to set. Devices are left out, since no container may use them."""
    if member.isdir():
        os.makedirs(path, exist_ok=True)
    elif member.issym():
        os.symlink(member.linkname, path)
    elif member.isfifo():
        os.mkfifo(path)
    elif member.islnk():
        os.link(member.linkname, path, follow_symlinks=False)
        return False
    elif content := archive.extractfile(member):
        with open(path, "xb") as file:
            shutil.copyfileobj(content, file, CHUNK_BYTES)
    else:
        return False
    return True


def _set_attributes(member: tarfile.TarInfo, path: str) -> None:
    os.lchown(path, member.uid, member.gid)  # First, since it clears set-user-ID bits and capabilities.
    if not member.issym():
        os.chmod(path, member.mode & 0o7777)
    for header, value in member.pax_headers.items():
        if header.startswith(_XATTR) and not (name := header.removeprefix(_XATTR)).startswith(_HOSTS_XATTRS):
            try:
                os.setxattr(path, name, value.encode(errors="surrogateescape"), follow_symlinks=False)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EPERM):
                    raise
    os.utime(path, (member.mtime, member.mtime), follow_symlinks=False)


def _remove(path: str, kept: Container[str]) -> None:
    """`filesystem.trees` needs /proc. Here nothing is mounted, and nobody else changes the tree."""
    if is_directory := _is_directory(path):
        for name in os.listdir(path):
            _remove(os.path.join(path, name), kept)
    if path not in kept and os.path.lexists(path):
        os.rmdir(path) if is_directory else os.unlink(path)


def _is_directory(path: str) -> bool:
    return not os.path.islink(path) and os.path.isdir(path)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), sys.argv[2:])
    except Exception as error:  # Every format of compression has errors of its own.
        sys.exit(f"a layer cannot be unpacked: {' '.join(str(error).split()) or type(error).__name__}")
