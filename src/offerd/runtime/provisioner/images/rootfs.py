"""Gives a container its root file system: finds its image in the store or has it pulled, and mounts the layers.

Every start of an image waits for this module's imports, so what only a pull needs is imported then.
"""

import contextlib
import json
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from offerd.runtime.provisioner.bounds import acting_as, long_work
from offerd.runtime.provisioner.images import layers
from offerd.runtime.provisioner.images.image_store import CONFIG_FILE, NAMES, PINS, ImageStore, key_of
from offerd.runtime.provisioner.images.logins import Login
from offerd.runtime.provisioner.images.references import origin_of
from offerd.runtime.provisioner.images.tools import Tools
from offerd.runtime.provisioner.request import (
    IMAGE_LINK,
    UPPER_LAYER,
    Image,
    ImageSettings,
    ProvisionError,
    ProvisionRequest,
)
from offerd.runtime.supervisor.system import linux

MAX_CONFIG_BYTES = 1 << 20
PATIENCE_SECONDS = 10  # How long a registry may take to answer, if a stored image can be used without its answer.


def provide(request: ProvisionRequest, settings: ImageSettings, image: Image, scratch: Path) -> dict[str, Any]:
    """Link to the image from the scratch directory, and return its `config`, as the OCI specification describes it."""
    with contextlib.ExitStack() as files:
        lookup = _Lookup(request, settings, image, ImageStore(settings, scratch, files))
        if not lookup.use_stored():
            with long_work(request):
                lookup.pull(scratch)
    config: dict[str, Any] = json.loads((scratch / IMAGE_LINK / CONFIG_FILE).read_bytes())
    return config


def mount(request: ProvisionRequest, settings: ImageSettings) -> None:
    """Make `rootfs`. The scratch directory must be the working directory, and the mount namespace a new one."""
    image, upper, target = Path(IMAGE_LINK), Path(UPPER_LAYER), Path("rootfs")
    upper.mkdir()
    target.mkdir()
    if (image / "rootfs").exists():  # offerd 0.1.0 has stored it.
        lower = [image / "rootfs"]
    else:
        lower = layers.stack(image, sum(path.name.isdigit() for path in image.iterdir())) or [target]
    if not layers.mount(lower, upper, Path("work"), target):
        tools = Tools(Path("copy").absolute(), settings.pull_timeout, request.mem)
        with long_work(request):
            tools.run("cp", "--archive", "--no-target-directory", f"../{lower[0]}", f"../{target}")


class _Lookup:
    """Decides which image a name stands for."""

    def __init__(self, request: ProvisionRequest, settings: ImageSettings, image: Image, store: ImageStore) -> None:
        self._request, self._settings, self._image, self._store = request, settings, image, store
        self._origin = origin = origin_of(image, settings.registry)
        self._login = Login(origin, _own_logins(request, image), settings.docker_config)
        self._key = self._key_for(origin.remote.digest)
        self._pin = key_of(self._key, image.pin) if image.pin and not origin.remote.digest else ""
        self._began = time.time()

    def use_stored(self) -> bool:
        """An answer that the registry gave after this launch began is as good as a new one."""
        if self._pin:
            return self._store.use_recorded(PINS, self._pin)
        return self._store.use_recorded(NAMES, self._key, since=self._began if self._image.always_pull else 0)

    def pull(self, scratch: Path) -> None:
        with self._store.locked(self._key):
            if self.use_stored():
                return
            try:
                self._pull(Tools(scratch / "pull", self._settings.pull_timeout, self._request.mem))
            except ProvisionError as error:
                raise ProvisionError(f"cannot pull '{self._origin.name}': {error}{self._login.explanation()}") from None
            if self._pin:
                self._store.record(PINS, self._pin, str(self._origin.name), time.time())

    def _pull(self, tools: Tools) -> None:
        from offerd.runtime.provisioner.images.puller import Puller

        store, name, asked_at = self._store, self._origin.name, time.time()
        has_fallback = bool(self._pin) and not self._image.always_pull and store.use_recorded(NAMES, self._key)
        with contextlib.closing(Puller(self._origin, self._login, store, tools)) as puller:
            try:
                digest, manifest = puller.inspect(timeout=PATIENCE_SECONDS if has_fallback else None)
            except ProvisionError:
                if has_fallback:
                    return
                raise
            puller.pull(digest, manifest)
        store.record(NAMES, self._key, str(name), asked_at)
        store.record(NAMES, self._key_for(digest), str(name._replace(digest=digest)), asked_at)

    def _key_for(self, digest: str) -> str:
        """The login is part of the key, so that a task without it is not given a private image."""
        return key_of(*filter(None, [self._origin.archives]), self._origin.remote._replace(digest=digest), self._login)


def _own_logins(request: ProvisionRequest, image: Image) -> Iterator[tuple[str, str]]:
    """Frameworks for Docker bring a login as a URI, which is or unpacks to one of Docker's files."""
    yield "the image's config", image.docker_config
    for name in (".docker/config.json", ".dockercfg") if request.uris else ():
        path, text = [*request.working_directory, *name.split("/")], ""
        with contextlib.suppress(OSError), linux.opened(path) as found:
            if stat.S_ISREG(os.fstat(found).st_mode):
                with acting_as(request.user), open(linux.reopen(found), errors="replace") as file:  # noqa: PTH123
                    text = file.read(MAX_CONFIG_BYTES)
        yield f"the fetched {name}", text
