"""What a worker's task runs, and what it is told first."""

import ipaddress
import json
import os
import pickle
import site
import stat
import sys
import sysconfig
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

from offerd.client.futures.channel import ClientIdentity
from offerd.client.jobs.command import Command
from offerd.client.jobs.placement import Agent
from offerd.client.jobs.task import Slot
from offerd.client.uploads.upload import Upload

SHELL = "/bin/sh"
VERSION = "{}.{}".format(*sys.version_info)
# Any Python can run this, even 2. A function travels as bytecode, which changes with each minor version.
_FIRST_LINES = f"""import os, sys
if "%d.%d" % sys.version_info[:2] != "{VERSION}" or sys.implementation.name != "{sys.implementation.name}":
    sys.exit("%s is Python %s, but the client has {VERSION}. Name another with python=." % (
        sys.executable, sys.version.split()[0]))
exec(compile(os.environ.pop("OFFERD_WORKER"), "<offerd worker>", "exec"))"""
_RUN_FIRST_FOUND = """lines=$1; shift
for python; do command -v "$python" >/dev/null && exec "$python" -uc "$lines"; done
echo "The agent has none of these: $*. Install Python there, or name it with python= or image=." >&2; exit 127"""


@dataclass(frozen=True)
class Program:
    python: str | None
    base: Command  # The user's image, files and variables.
    identity: ClientIdentity = field(default_factory=ClientIdentity)

    def command(self, slot: Slot) -> Command:
        settings = [host_of(slot.agent) if _is_here(slot) else "", slot.ports[0], self.identity.certificate]
        own = {"OFFERD_WORKER": _source(), "OFFERD_WORKER_SETTINGS": json.dumps(settings)}
        argv = [SHELL, "-c", _RUN_FIRST_FOUND, "offerd-worker", _FIRST_LINES, *self._pythons(slot)]
        return replace(self.base, argv=argv, environment={**self.base.environment, **own})

    def greeting(self, slot: Slot) -> bytes:
        """The first message to a worker: cloudpickle's source, and the user's own folders of `sys.path`.

        A folder that is in the upload is named by its path in there, which is relative to the worker's directory.
        """
        installed = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages()]
        path = [Path(entry).absolute() for entry in sys.path]
        own = [it for it in path if os.access(it, os.R_OK) and not any(map(it.is_relative_to, installed))]
        upload = self.base.upload if isinstance(self.base.upload, Upload) else None
        uploaded = {
            it: str(real.relative_to(upload.folder))
            for it in own
            if upload and (real := it.resolve()).is_relative_to(upload.folder)
        }
        others = self._usable([str(it) for it in own if it not in uploaded], slot)
        return pickle.dumps((_cloudpickle_files(), [*uploaded.values(), *others]))

    def _pythons(self, slot: Slot) -> list[str]:
        if self.base.requirements:  # The agent puts the environment that it has built first on the PATH.
            return ["python3"]
        return [self.python] if self.python else [*self._usable([sys.executable], slot), f"python{VERSION}", "python3"]

    def _usable(self, paths: list[str], slot: Slot) -> list[str]:
        """The paths that a worker may trust. On another machine, any user could have made one that is below /tmp."""
        return [] if self.base.image else [it for it in paths if _is_here(slot) or not _is_below_a_common_folder(it)]


def thread_limits(threads: int) -> dict[str, str]:
    """Variables that keep numerical libraries from starting a thread for each of the agent's cores."""
    return {f"{it}_NUM_THREADS": str(threads) for it in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMBA", "NUMEXPR")}


def host_of(agent: Agent) -> str:
    return urlsplit(agent.url).hostname or agent.hostname


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _is_here(slot: Slot) -> bool:
    return is_loopback(host_of(slot.agent))


def _is_below_a_common_folder(text: str) -> bool:
    return any(it.exists() and it.stat().st_mode & stat.S_IWOTH for it in (Path(text), *Path(text).parents))


@cache
def _source() -> str:
    return files(__package__).joinpath("remote.py").read_text()


@cache
def _cloudpickle_files() -> dict[str, bytes]:
    return {it.name: it.read_bytes() for it in files("cloudpickle").iterdir() if it.name.endswith(".py")}
