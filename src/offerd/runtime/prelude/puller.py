"""Pulls an image with skopeo and unpacks it with umoci, unless the store has it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from offerd.runtime.prelude import locks
from offerd.runtime.prelude.image_index import Reference, parse_name, read_name, root_of
from offerd.runtime.prelude.orders import IMAGE_LINK, Image, ImageSettings, PreludeError

_LOOPBACK = re.compile(r"(localhost|127\.\d+\.\d+\.\d+)(:\d+)?")


class Puller:
    def __init__(self, settings: ImageSettings, image: Image, scratch: Path) -> None:
        self._settings, self._image, self._scratch = settings, image, scratch
        self._root = root_of(settings)
        self._work = scratch / "pull"
        self._name = self._remote = parse_name(image.name)
        self._archive: Path | None = None
        self._is_plain = False
        if not self._name.host and settings.registry.startswith("/"):
            self._archive = _archive_in(Path(settings.registry), self._name)
        elif not self._name.host and settings.registry:
            self._is_plain = settings.registry.startswith("http://")
            self._remote = self._name._replace(host=settings.registry.rpartition("://")[2].rstrip("/"))
        self._host = self._remote.host.partition("/")[0]

    def provide(self) -> None:
        """Link the image into the scratch directory."""
        logins = json.dumps({"auths": self._logins()})
        # The credentials are part of the key, so that a task without them is not given a private image.
        key = hashlib.sha256(f"{self._archive or self._remote} {logins}".encode()).hexdigest()
        Path(self._settings.store).mkdir(mode=0o700, exist_ok=True)  # Images hold set-user-ID programs.
        for name in ("names", "images"):
            (self._root / name).mkdir(parents=True, exist_ok=True)
        record = self._root / "names" / key
        with locks.opened(self._root) as self._locks, self._locks.holding(key):
            if not self._image.always_pull and self._claim(read_name(record)[1]):
                return
            self._work.mkdir()
            (self._work / "auth.json").write_text(logins)
            digest = hashlib.sha256(self._skopeo("inspect", "--", "--raw", self._source(self._remote))).hexdigest()
            if not self._claim(digest):
                self._claim(digest, fresh=self._pull(digest))
            with self._locks.holding(locks.WHOLE_CACHE):
                record.write_text(json.dumps([str(self._name), digest]))
        shutil.rmtree(self._work)

    def _claim(self, digest: str, fresh: Path | None = None) -> bool:
        stored = self._root / "images" / digest
        with self._locks.holding(locks.WHOLE_CACHE):
            if fresh and not stored.exists():
                fresh.rename(stored)
            if found := bool(digest) and stored.exists():
                os.utime(stored)
                (self._scratch / IMAGE_LINK).symlink_to(stored)
        return found

    def _pull(self, digest: str) -> Path:
        """The tools work by relative paths, since they would take a colon in an absolute one for that of a tag."""
        self._skopeo(
            "copy", "--src-", "--quiet", self._source(self._remote._replace(version=f"@sha256:{digest}")), "oci:oci:it"
        )
        (fresh := self._work / "image").mkdir()
        self._run("umoci", "raw", "unpack", "--image", "oci:it", "image/rootfs")
        self._run("umoci", "raw", "runtime-config", "--image", "oci:it", "--rootfs", "image/rootfs", "runtime.json")
        config = json.loads(self._run("skopeo", "inspect", "--config", "oci:oci:it")).get("config") or {}
        config["ResolvedUser"] = json.loads((self._work / "runtime.json").read_bytes())["process"]["user"]
        (fresh / "config.json").write_text(json.dumps(config))
        self._run("sync", "--file-system", "image")  # Or a power cut could leave half an image in the store.
        return fresh

    def _source(self, reference: Reference) -> str:
        if self._archive is None:
            return f"docker://{reference}"
        if not (link := self._work / "archive.tar").is_symlink():
            link.symlink_to(self._archive)
        return "docker-archive:archive.tar"

    def _skopeo(self, verb: str, prefix: str, *arguments: str) -> bytes:
        # As with Docker, a registry on this machine needs no TLS.
        verifies = not (self._is_plain or _LOOPBACK.fullmatch(self._host))
        options = f"{prefix}authfile=auth.json", f"{prefix}tls-verify={str(verifies).lower()}"
        return self._run("skopeo", "--tmpdir=.", verb, *options, *arguments)

    def _run(self, *command: str) -> bytes:
        timeout = self._settings.pull_timeout
        try:
            done = subprocess.run(command, cwd=self._work, capture_output=True, timeout=timeout, check=False)
        except subprocess.TimeoutExpired:
            raise PreludeError(f"cannot pull '{self._name}' within {timeout:g} s (--image_pull_timeout)") from None
        if done.returncode:
            raise PreludeError(f"cannot pull '{self._name}': {last_complaint(done.stderr)}")
        return done.stdout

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
                raise PreludeError("the registry credentials are not in the form of Docker's config.json") from None
        return logins


def last_complaint(log: bytes) -> str:
    """The message in the last line that one of the tools has logged."""
    line = log.decode(errors="replace").strip().rpartition("\n")[2]
    return match[1].replace('\\"', '"') if (match := re.search(r'msg="(.*)"', line)) else line.strip()


def _archive_in(directory: Path, name: Reference) -> Path:
    candidates = [directory / f"{name}.tar", *[directory / f"{name.path}.tar"] * (name.version == ":latest")]
    if not (found := [path for path in candidates if path.is_file()]):
        raise PreludeError(f"cannot pull '{name}': there is no {candidates[0]}")
    return found[0]
