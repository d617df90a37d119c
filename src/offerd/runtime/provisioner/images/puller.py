"""Pulls an image with skopeo and unpacks it with umoci, unless the store has it."""

import hashlib
import json
import os
import re
import select
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.provisioner import locks
from offerd.runtime.provisioner.bounds import DiskAllowance, TooLargeError, limit_program, too_much_memory
from offerd.runtime.provisioner.images.image_store import Reference, parse_name, read_name, root_of
from offerd.runtime.provisioner.request import IMAGE_LINK, Image, ImageSettings, ProvisionError
from offerd.runtime.supervisor.protocol import MEGABYTE
from offerd.runtime.supervisor.system import procfs
from offerd.runtime.supervisor.system.linux import closing

MIN_MEMORY = 512 * MEGABYTE  # This is address space. umoci takes about 90 MB for an image of 40,000 files.
MAX_OUTPUT_BYTES = 8 * MEGABYTE  # The tools refuse a manifest or a configuration of half that.
WATCH_SECONDS = 0.02
_OWN_LOGINS = ("DOCKER_CONFIG", "REGISTRY_AUTH_FILE", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR")
_LOOPBACK = re.compile(r"(localhost|127\.\d+\.\d+\.\d+)(:\d+)?")


class Puller:
    def __init__(self, settings: ImageSettings, image: Image, scratch: Path, mem: int) -> None:
        self._settings, self._image, self._scratch = settings, image, scratch
        self._memory = max(mem, MIN_MEMORY)
        self._allowance = DiskAllowance(scratch)
        self._root = root_of(settings)
        self._work = scratch / "pull"
        self._name = self._remote = parse_name(image.name)
        self._archive: Path | None = None
        self._is_plain_http = False
        if not self._name.host and settings.registry.startswith("/"):
            self._archive = _archive_in(Path(settings.registry), self._name)
        elif not self._name.host and settings.registry:
            self._is_plain_http = settings.registry.startswith("http://")
            self._remote = self._name._replace(host=settings.registry.rpartition("://")[2].rstrip("/"))
        self._host = self._remote.host.partition("/")[0]

    def provide(self) -> None:
        """Pull the image if the store lacks it, and link to it from the scratch directory."""
        logins = json.dumps({"auths": self._logins()})
        # The credentials are part of the key, so that a task without them is not given a private image.
        key = hashlib.sha256(f"{self._archive or self._remote} {logins}".encode()).hexdigest()
        for directory in (self._root.parent, self._root, self._root / "names", self._root / "images"):
            directory.mkdir(mode=0o700, exist_ok=True)  # Images hold set-user-ID programs.
        record = self._root / "names" / key
        with locks.open_file(self._root) as lock_file, locks.holding(lock_file, key):
            if not self._image.always_pull and self._link(lock_file, read_name(record)[1]):
                return
            self._work.mkdir()
            (self._work / "auth.json").write_text(logins)
            digest = hashlib.sha256(self._skopeo("inspect", "--", "--raw", self._source(self._remote))).hexdigest()
            # Any registry can serve a copy of a manifest, so that alone is no right to the layers of another's.
            identity = hashlib.sha256(f"{self._archive or self._remote._replace(version='')} {digest}".encode())
            if not self._link(lock_file, identity.hexdigest()):
                self._link(lock_file, identity.hexdigest(), fresh=self._pull(digest))
            with locks.holding(lock_file, locks.WHOLE_CACHE):
                record.write_text(json.dumps([str(self._name), identity.hexdigest()]))
        remove_tree(self._work)

    def copy(self, target: Path) -> None:
        """Copy the image's files to `target`. `provide` must have been called."""
        self._work.mkdir()
        self._allowance = DiskAllowance(self._scratch)
        self._run("cp", "-aT", f"{self._scratch / IMAGE_LINK}/rootfs", str(target))

    def _link(self, lock_file: BinaryIO, identity: str, fresh: Path | None = None) -> bool:
        stored = self._root / "images" / identity
        with locks.holding(lock_file, locks.WHOLE_CACHE):
            if fresh and not stored.exists():
                fresh.rename(stored)
            if found := bool(identity) and stored.exists():
                os.utime(stored)
                (self._scratch / IMAGE_LINK).symlink_to(stored)
        return found

    def _pull(self, digest: str) -> Path:
        """The tools work by relative paths, since they would take a colon in an absolute one for that of a tag."""
        source = self._source(self._remote._replace(version=f"@sha256:{digest}"))
        self._skopeo("copy", "--src-", "--quiet", source, "oci:oci:it")
        (fresh := self._work / "image").mkdir()
        self._run("umoci", "raw", "unpack", "--image", "oci:it", "image/rootfs")
        self._run("umoci", "raw", "runtime-config", "--image", "oci:it", "--rootfs", "image/rootfs", "runtime.json")
        config = json.loads(self._run("skopeo", "inspect", "--config", "oci:oci:it")).get("config") or {}
        config["ResolvedUser"] = json.loads((self._work / "runtime.json").read_bytes())["process"]["user"]
        (fresh / "config.json").write_text(json.dumps(config))
        self._run("sync", "--file-system", "image")  # A power cut must not leave half an image in the store.
        return fresh

    def _source(self, reference: Reference) -> str:
        if self._archive is None:
            return f"docker://{reference}"
        if not (link := self._work / "archive.tar").is_symlink():
            link.symlink_to(self._archive)
        return "docker-archive:archive.tar"

    def _skopeo(self, verb: str, prefix: str, *arguments: str) -> bytes:
        # As with Docker, a registry on this machine needs no TLS.
        verifies = not (self._is_plain_http or _LOOPBACK.fullmatch(self._host))
        options = f"{prefix}authfile=auth.json", f"{prefix}tls-verify={str(verifies).lower()}"
        return self._run("skopeo", "--tmpdir=.", verb, *options, *arguments)

    def _run(self, *command: str) -> bytes:
        # skopeo would fall back on the logins of root's own account, for any framework.
        environment = {name: value for name, value in os.environ.items() if name not in _OWN_LOGINS}
        environment |= {"HOME": str(self._work), "GOMAXPROCS": "4"}
        with (self._work / "out").open("w+b") as output, (self._work / "err").open("w+b") as errors:
            bound = partial(limit_program, self._memory)
            with subprocess.Popen(
                command, cwd=self._work, env=environment, stdout=output, stderr=errors, preexec_fn=bound
            ) as process:
                try:
                    self._watch(process)
                finally:
                    process.kill()
            if process.returncode:
                raise ProvisionError(f"cannot pull '{self._name}': {self._error_message(_end_of(errors))}")
            return _end_of(output)

    def _watch(self, process: "subprocess.Popen[bytes]") -> None:
        timeout, began, written = self._settings.pull_timeout, time.monotonic(), 0
        with closing(os.pidfd_open(process.pid)) as exited:
            is_over = False
            while not is_over:
                is_over = bool(select.select([exited], [], [], WATCH_SECONDS)[0])
                before, written = written, procfs.counter(f"/proc/{process.pid}/io", b"wchar:")
                try:
                    self._allowance.spend(written - before)
                except TooLargeError as error:
                    raise ProvisionError(f"cannot pull '{self._name}': {error}") from None
                if time.monotonic() - began > timeout:
                    raise ProvisionError(f"cannot pull '{self._name}' within {timeout:g} s (--image_pull_timeout)")

    def _error_message(self, log: bytes) -> str:
        if re.search(rb"fatal error: .*(out of|cannot allocate) memory", log):
            return too_much_memory(self._memory)
        return last_log_message(log)

    def _logins(self) -> dict[str, Any]:
        """Only `auths` is passed on: a credential helper would run as root."""
        logins: dict[str, Any] = {}
        for text in filter(None, (self._settings.docker_config, self._image.docker_config)):
            try:
                config = json.loads(text.removeprefix("\ufeff"))
                for name, login in config.get("auths", config).items():
                    if isinstance(login, dict):
                        logins[name if name != "*" else self._host or "docker.io"] = login
            except (ValueError, AttributeError):
                raise ProvisionError("the registry credentials are not in the form of Docker's config.json") from None
        return logins


def last_log_message(log: bytes) -> str:
    """The message in the last line that one of the tools has logged."""
    line = log.decode(errors="replace").strip().rpartition("\n")[2]
    return match[1].replace('\\"', '"') if (match := re.search(r'msg="(.*)"', line)) else line.strip()


def _end_of(file: BinaryIO) -> bytes:
    file.seek(max(0, os.fstat(file.fileno()).st_size - MAX_OUTPUT_BYTES))
    return file.read()


def _archive_in(directory: Path, name: Reference) -> Path:
    candidates = [directory / f"{name}.tar", *[directory / f"{name.path}.tar"] * (name.version == ":latest")]
    if not (found := [path for path in candidates if path.is_file()]):
        raise ProvisionError(f"cannot pull '{name}': there is no {candidates[0]}")
    return found[0]
