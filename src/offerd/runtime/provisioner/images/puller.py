"""Pulls the layers of an image that the store lacks, with skopeo."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Annotated, Any, TypeVar

import msgspec

from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.provisioner.images.image_store import CONFIG_FILE, ImageStore, key_of
from offerd.runtime.provisioner.images.layers import MAX_LAYERS
from offerd.runtime.provisioner.images.logins import Login
from offerd.runtime.provisioner.images.references import Origin
from offerd.runtime.provisioner.images.tools import Tools
from offerd.runtime.provisioner.request import IMAGE_LINK, ProvisionError

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "i686": "386"}  # Others have Go's names.
_BLOBS = "oci/blobs/sha256"
T = TypeVar("T")


class _Descriptor(msgspec.Struct):
    digest: Annotated[str, msgspec.Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
    urls: list[str] | None = None
    platform: dict[str, Any] = {}

    @property
    def file(self) -> str:
        return f"{_BLOBS}/{self.digest.partition(':')[2]}"


class _Manifest(msgspec.Struct):
    """An image's manifest, or a list of those for several platforms. One of Docker's schema 1 has none of this."""

    manifests: list[_Descriptor] | None = None
    layers: list[_Descriptor] | None = None
    config: _Descriptor | None = None


class _Config(msgspec.Struct):
    config: dict[str, Any] | None = None


class Puller:
    """skopeo is given relative paths, since it would take a colon in an absolute one for that of a tag."""

    def __init__(self, origin: Origin, login: Login, store: ImageStore, tools: Tools) -> None:
        self._origin, self._store, self._tools, self._work = origin, store, tools, tools.directory
        (self._work / "auth.json").write_text(login.auth_file())

    def inspect(self, digest: str = "", timeout: float | None = None) -> tuple[str, bytes]:
        """Ask for the manifest of the image's name, or of that digest. Returns its digest too."""
        manifest = self._skopeo("inspect", "--", "--raw", self._source(digest), timeout=timeout)
        found, wanted = f"sha256:{hashlib.sha256(manifest).hexdigest()}", digest or self._origin.remote.digest
        if self._origin.archives and wanted not in ("", found):  # skopeo checks this for a registry.
            raise ProvisionError(f"{self._origin.archive()} has another digest")
        return found, manifest

    def pull(self, digest: str, encoded: bytes) -> None:
        """Bring the image of that manifest into the store, and link to it from the scratch directory."""
        manifest, own_digest = _decode(encoded, _Manifest), digest
        if manifest.manifests is not None:
            own_digest, encoded = self.inspect(_for_this_machine(manifest.manifests))
            manifest = _decode(encoded, _Manifest)
        is_schema_1 = manifest.config is None  # Its layers are known only once skopeo has converted it.
        layers = self._download("") if is_schema_1 else manifest.layers or []
        keys = self._keys_of(layers)
        identity = key_of(self._origin.registry, self._origin.remote.repository, digest)
        # A registry leaves the signature out of the digest of schema 1, so it would not know this one.
        self._store.use_new(identity, "" if is_schema_1 else digest, keys, self._work / "draft")
        config = self._work.parent / IMAGE_LINK / CONFIG_FILE
        with contextlib.ExitStack() as locked:
            stored = self._lock_missing(keys, locked)
            if not config.exists():
                if not is_schema_1:
                    self._download_missing(own_digest, layers, stored)
                self._unpack(layers, keys, stored)
                (self._work / CONFIG_FILE).rename(config)

    def close(self) -> None:
        remove_tree(self._work)

    def _keys_of(self, layers: Sequence[_Descriptor]) -> list[str]:
        """What a layer unpacks to depends on those below, so its key does too.

        It also depends on the registry. Anybody's own registry can name the digest of another's private layer, but a
        registry takes a manifest only from someone who may read its layers.
        """
        if len(layers) > MAX_LAYERS:
            raise ProvisionError(f"it has {len(layers)} layers, and at most {MAX_LAYERS} can be mounted")
        if any(layer.urls for layer in layers):
            raise ProvisionError("it has foreign layers, which are not in the registry")
        return [*accumulate((layer.digest for layer in layers), key_of, initial=self._origin.registry)][1:]

    def _lock_missing(self, keys: Sequence[str], locked: contextlib.ExitStack) -> int:
        """Wait for the layers that others are pulling, and lock the rest. Returns how many are stored.

        Layers are locked from the lowest up, so two pulls cannot wait for each other.
        """
        stored = 0
        for index, key in enumerate(keys):
            with contextlib.ExitStack() as lock:
                lock.enter_context(self._store.locked(key))
                if stored == index and self._store.layer(key).exists():
                    stored += 1
                else:
                    locked.push(lock.pop_all())
        return stored

    def _download_missing(self, digest: str, layers: Sequence[_Descriptor], stored: int) -> None:
        files = [layer.file for layer in layers]
        # A manifest can also pass for one of schema 1, and then the registry has vouched for other layers than these.
        if [layer.file for layer in self._download(digest, {*files[:stored]} - {*files[stored:]})] != files:
            raise ProvisionError("its manifest is ambiguous: skopeo finds other layers in it")

    def _download(self, digest: str, skipped: Iterable[str] = ()) -> list[_Descriptor]:
        """Returns the image's layers. skopeo does not download a blob whose file exists."""
        (self._work / _BLOBS).mkdir(parents=True)
        for file in skipped:
            (self._work / file).touch()
        options = "--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers"
        self._skopeo("copy", "--src-", *options, self._source(digest), "oci:oci:it")
        [entry] = _decode((self._work / "oci/index.json").read_bytes(), _Manifest).manifests or []
        copied = _decode((self._work / entry.file).read_bytes(), _Manifest)
        config = copied.config and _decode((self._work / copied.config.file).read_bytes(), _Config).config
        (self._work / CONFIG_FILE).write_bytes(msgspec.json.encode(config or {}))
        return copied.layers or []

    def _unpack(self, layers: Sequence[_Descriptor], keys: Sequence[str], stored: int) -> None:
        for index, key in enumerate(keys[:stored]):
            (self._work / str(index)).symlink_to(self._store.layer(key))
        if missing := [layer.file for layer in layers[stored:]]:
            self._tools.run(sys.executable, "-P", "-Xutf8", "-m", f"{__package__}.unpacking", str(stored), *missing)
        remove_tree(self._work / "oci")
        self._tools.run("sync", "--file-system", ".")  # A power cut must not leave half a layer in the store.
        for index, key in enumerate(keys[stored:], stored):
            if not self._store.layer(key).exists():  # A crash while pruning can leave a layer without those below.
                (self._work / str(index)).rename(self._store.layer(key))

    def _source(self, digest: str) -> str:
        if not self._origin.archives:
            return f"docker://{self._origin.remote._replace(digest=digest or self._origin.remote.digest)}"
        if not (link := self._work / "archive.tar").is_symlink():
            link.symlink_to(self._origin.archive())
        return "docker-archive:archive.tar"

    def _skopeo(self, verb: str, prefix: str, *arguments: str, timeout: float | None = None) -> bytes:
        options = f"{prefix}authfile=auth.json", f"{prefix}tls-verify={str(self._origin.needs_tls).lower()}"
        return self._tools.run("skopeo", "--tmpdir=.", verb, *options, *arguments, timeout=timeout)


def _decode(encoded: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(encoded, type=kind)
    except msgspec.DecodeError as error:
        raise ProvisionError(f"its manifest or configuration is malformed: {error}") from None


def _for_this_machine(manifests: Sequence[_Descriptor]) -> str:
    architecture = _ARCHITECTURES.get(machine := os.uname().machine, machine)
    for it in manifests:
        if (it.platform.get("os", "linux"), it.platform.get("architecture", architecture)) == ("linux", architecture):
            return it.digest
    raise ProvisionError(f"it is not built for linux/{architecture}")
