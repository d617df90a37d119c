"""Runs the programs that pull, unpack and copy an image, within bounds of time, memory and disk."""

import os
import re
import select
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import BinaryIO

from offerd.runtime.provisioner.bounds import DiskAllowance, limit_program, too_much_memory
from offerd.runtime.provisioner.request import ProvisionError
from offerd.runtime.supervisor.protocol import MEGABYTE
from offerd.runtime.supervisor.system import procfs
from offerd.runtime.supervisor.system.linux import closing, pidfd_open

MIN_MEMORY = 512 * MEGABYTE  # This is address space, of which a Go program takes much.
MAX_OUTPUT_BYTES = 8 * MEGABYTE  # skopeo refuses a manifest or a configuration of half that.
WATCH_SECONDS = 0.02
_OWN_LOGINS = ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR")


class Tools:
    def __init__(self, directory: Path, timeout: float, mem: int) -> None:
        """The programs run in `directory`, which is made here. All of them together have one allowance of disk."""
        directory.mkdir()
        self.directory, self.timeout = directory, timeout
        self._memory, self._allowance = max(mem, MIN_MEMORY), DiskAllowance(directory)

    def run(self, *command: str, timeout: float | None = None) -> bytes:
        """Returns the program's output. Raises `ProvisionError`."""
        # skopeo would fall back on the logins of root's own account, for any framework.
        environment = {name: value for name, value in os.environ.items() if name not in _OWN_LOGINS}
        environment |= {"HOME": str(self.directory), "GOMAXPROCS": "4"}
        with (self.directory / "out").open("w+b") as output, (self.directory / "err").open("w+b") as errors:
            bound = partial(limit_program, self._memory)
            with subprocess.Popen(
                command, cwd=self.directory, env=environment, stdout=output, stderr=errors, preexec_fn=bound
            ) as process:
                try:
                    self._watch(process, timeout or self.timeout)
                finally:
                    process.kill()
            if not process.returncode:
                return _end_of(output)
            if re.search(rb"fatal error: .*(out of|cannot allocate) memory|MemoryError", log := _end_of(errors)):
                raise ProvisionError(too_much_memory(self._memory))
            raise ProvisionError(last_log_message(log) or f"{command[0]} ended with the status {process.returncode}")

    def _watch(self, process: "subprocess.Popen[bytes]", timeout: float) -> None:
        began, written = time.monotonic(), 0
        with closing(pidfd_open(process.pid)) as exited:
            is_over = False
            while not is_over:
                is_over = bool(select.select([exited], [], [], WATCH_SECONDS)[0])
                before, written = written, procfs.counter(f"/proc/{process.pid}/io", b"wchar:")
                self._allowance.spend(written - before)
                if time.monotonic() - began > timeout:
                    raise ProvisionError(f"it took over {timeout:g} s (--image_pull_timeout)")


def last_log_message(log: bytes) -> str:
    """The message in the last line that skopeo or runc has logged."""
    line = log.decode(errors="replace").strip().rpartition("\n")[2]
    message = match[1].replace('\\"', '"').replace("\\n", " ") if (match := re.search(r'msg="(.*)"', line)) else line
    return re.sub(r'^Error parsing image name "[^"]*": ', "", message).strip()  # skopeo says so of any failure.


def _end_of(file: BinaryIO) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - MAX_OUTPUT_BYTES))
    return file.read()
