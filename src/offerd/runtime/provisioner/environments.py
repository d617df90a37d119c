"""Builds a task's Python environment with uv, unless an earlier task has. uv runs as the task's user.

A package may run any code while it is built. In an image, uv runs with the image as its root, so that it finds the
image's Python and compilers.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from uv import find_uv_bin

from offerd.archive import unpacking_steps
from offerd.model.errors import OfferdError
from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.provisioner import locks
from offerd.runtime.provisioner.bounds import long_work, time_limit
from offerd.runtime.provisioner.request import (
    BUILD_FAILURE,
    VENV_IN_IMAGE,
    EnvironmentRequest,
    ProvisionError,
    ProvisionRequest,
    Venv,
)
from offerd.runtime.supervisor.system import linux

SHOWN_BYTES = 800  # A status update has so much of the start and of the end of uv's words, and stderr has them all.
CACHE_IN_IMAGE = f"{VENV_IN_IMAGE.directory}/cache"
_SOURCE = "source"
# A task of the agent's own user could read these anyway, and on a laptop they say how to reach the index.
_INHERITED = ("UV_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


class ImageRoot(NamedTuple):
    path: str  # Where the image is mounted, in a mount namespace of this process's own.
    mount: Callable[[Sequence[tuple[str, str, int]]], None]


def provide(
    request: ProvisionRequest,
    wanted: EnvironmentRequest,
    variant: str,
    variables: Mapping[str, str],
    image: ImageRoot | None = None,
) -> Venv:
    venv, directory = Venv(wanted.directory, variant), Path(wanted.directory)
    directory.parent.mkdir(mode=0o711, exist_ok=True)
    directory.mkdir(mode=0o700 if image else 0o711, exist_ok=True)
    with locks.open_file(directory) as lock_file, locks.holding(lock_file, locks.WHOLE_CACHE):
        if not venv.is_built():
            too_slow = f"it took over {request.fetch.timeout:g} s (--fetcher_timeout)"
            try:
                with long_work(request), time_limit(request.fetch.timeout, too_slow):
                    _build(request, wanted, venv, variables, image)
            except (OfferdError, OSError) as error:
                remove_tree(venv.home)
                raise ProvisionError(f"{BUILD_FAILURE}: {error}") from None
    return venv


def _build(
    request: ProvisionRequest,
    wanted: EnvironmentRequest,
    venv: Venv,
    variables: Mapping[str, str],
    image: ImageRoot | None,
) -> None:
    file = _lay_out(wanted, venv, request.user[:2] if request.user else None)
    seen, cache = (VENV_IN_IMAGE, CACHE_IN_IMAGE) if image else (venv, wanted.cache)
    if image:
        image.mount([(venv.home, seen.home, 0), (wanted.cache, cache, 0)])
    inherited = {
        name: it for name, it in os.environ.items() if name.upper().startswith(_INHERITED) and not request.user
    }
    own = {"UV_CACHE_DIR": cache, "UV_PYTHON_INSTALL_DIR": f"{seen.home}/python", "NO_COLOR": "1"}
    environment = {**inherited, **variables, **own}
    for name in ("PYTHONPATH", "VIRTUAL_ENV"):  # The environment serves other uploads too, so it must depend on none.
        environment.pop(name, None)
    if not image:  # The agent's own Python is the last choice. Often no other has the version of the user's.
        environment["PATH"] = f"{environment.get('PATH', os.defpath)}:{sys.base_prefix}/bin"
        environment.setdefault("UV_SYSTEM_CERTS", "1")  # As pip does, trust the CAs that the machine does.
    uv = _Uv(request, environment, image.path if image else "", f"{seen.home}/{_SOURCE}")
    # An image's own packages stay importable. Its tasks cannot write to the environment, so bytecode is made now.
    with_image, compiled = (["--system-site-packages"], ["--compile-bytecode"]) if image else ([], [])
    uv.run("venv", "--no-project", f"--python={wanted.python or 'python3'}", *with_image, seen.path)
    uv.run("pip", "install", f"--python={seen.path}", *compiled, f"--requirements={file}")
    remove_tree(f"{venv.home}/{_SOURCE}", within=venv.home)
    venv.marker.touch()


def _lay_out(wanted: EnvironmentRequest, venv: Venv, owner: tuple[int, int] | None) -> str:
    """Make the user's directories, with her requirements in them. Returns the name of the file for uv."""
    home, cache = Path(venv.home), Path(wanted.cache)
    venv.marker.unlink(missing_ok=True)
    remove_tree(home)  # A build that was killed leaves this.
    home.mkdir(mode=0o755 if wanted.is_for_images else 0o700)  # An image's user may be anybody.
    cache.mkdir(mode=0o700, exist_ok=True)
    with linux.opened([venv.home]) as directory:
        for _ in unpacking_steps(wanted.archive, directory, _SOURCE, owner):
            pass
    with linux.opened([venv.home, _SOURCE], os.O_DIRECTORY) as source:
        file = next((name for name in os.listdir(source) if name[0] != "."), "requirements.txt")  # noqa: PTH208
    for path in (home, cache):
        os.chown(path, *owner or (-1, -1))
        os.utime(path)
    return file


class _Uv:
    def __init__(self, request: ProvisionRequest, environment: Mapping[str, str], root: str, directory: str) -> None:
        self._user, self._environment, self._root, self._directory = request.user, environment, root, directory

    def run(self, *arguments: str) -> None:
        """uv is run by a descriptor, since neither the task's user nor an image may have a path to it."""
        with Path(find_uv_bin()).open("rb") as program, tempfile.TemporaryFile() as words:
            try:
                failed = subprocess.run(
                    ["uv", "--quiet", *arguments],
                    executable=f"/proc/self/fd/{program.fileno()}",
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=words,
                    stderr=words,
                    pass_fds=[program.fileno()],
                    preexec_fn=self._enter,
                    check=False,
                ).returncode
            except (FileNotFoundError, subprocess.SubprocessError) as error:
                cause = "the image lacks glibc" if self._root and isinstance(error, OSError) else error
                raise ProvisionError(f"uv cannot run: {cause}") from None
            words.seek(0)
            text = words.read(1 << 20)
        if failed:
            os.write(2, text)
            said = text[:SHOWN_BYTES] + b" ... " + text[-SHOWN_BYTES:] if len(text) > 2 * SHOWN_BYTES else text
            raise ProvisionError(f"uv says: {said.decode(errors='replace')}" if text else f"uv ended with {failed}")

    def _enter(self) -> None:
        if self._root:
            os.chroot(self._root)
            linux.forbid_new_privileges()  # The image may have set-user-ID programs.
        if self._user:
            uid, gid, groups = self._user
            os.setgroups(groups)
            os.setgid(gid)
            os.setuid(uid)
        os.chdir(self._directory)
