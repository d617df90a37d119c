"""The store of images and their layers.

    v2/layers/KEY/      one layer, unpacked; see `layers`
    v2/images/ID/       links 0, 1... to its layers, `digest`, and `config.json`, which comes last
    v2/names/KEY        a name, and the ID that it stood for at the file's modification time
    v2/pins/KEY         the same, for the tasks of one job
    v1/                 the store of offerd 0.1.0: names, and images that each have `rootfs` in place of layers

A launch links to its image from its scratch directory before it pulls. That keeps the image and its layers from being
pruned. An image's modification time says when it was last known to be in use.
"""

import contextlib
import hashlib
import json
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from offerd.runtime.provisioner import locks
from offerd.runtime.provisioner.request import IMAGE_LINK, ImageSettings

CONFIG_FILE, DIGEST_FILE = "config.json", "digest"
NAMES, PINS = "names", "pins"
_VERSIONS = ("v2", "v1")  # Only the first is added to.
_KEYS = "[0-9a-f]" * 64
_pruning = threading.Lock()  # File locks do not keep the threads of one process apart.


def key_of(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()


class ImageStore:
    """The store, as one launch uses it."""

    def __init__(self, settings: ImageSettings, scratch: Path, files: contextlib.ExitStack) -> None:
        """`files` closes the lock files, and so frees what is still locked."""
        self._root, *older = _roots(settings)
        self._link = scratch / IMAGE_LINK
        for directory in (
            self._root.parent,
            self._root,
            *(self._root / it for it in ("layers", "images", NAMES, PINS)),
        ):
            directory.mkdir(mode=0o700, exist_ok=True)  # Layers hold set-user-ID programs.
        roots = [self._root, *filter(Path.exists, older)]
        self._lock_files: dict[Path, BinaryIO] = {root: files.enter_context(locks.open_file(root)) for root in roots}

    def locked(self, key: str) -> contextlib.AbstractContextManager[None]:
        return locks.holding(self._lock_files[self._root], key)

    def layer(self, key: str) -> Path:
        return self._root / "layers" / key

    def use_recorded(self, kind: str, key: str, since: float = 0) -> bool:
        """Link to the image that a name or pin has stood for since that time, if it is stored."""
        for root, lock_file in self._lock_files.items():
            record = root / kind / key
            with locks.holding(lock_file, locks.WHOLE_CACHE):
                image = root / "images" / _read(record)[1]
                if (image / CONFIG_FILE).exists() and record.stat().st_mtime >= since:
                    self._use(image)
                    return True
        return False

    def use_new(self, identity: str, digest: str, layer_keys: Sequence[str], draft: Path) -> None:
        """Link to an image, which is added if it is missing. It is of no use to others until it has its config."""
        draft.mkdir()
        (draft / DIGEST_FILE).write_text(digest)
        for index, key in enumerate(layer_keys):
            (draft / str(index)).symlink_to(f"../../layers/{key}")
        with self.locked(locks.WHOLE_CACHE):
            if not (image := self._root / "images" / identity).exists():
                draft.rename(image)
            self._use(image)

    def record(self, kind: str, key: str, name: str, when: float) -> None:
        """Note that the name or pin stood for the linked image at that time."""
        with self.locked(locks.WHOLE_CACHE):
            (record := self._root / kind / key).write_text(json.dumps([name, self._link.readlink().name]))
            os.utime(record, (when, when))

    def _use(self, image: Path) -> None:
        os.utime(image)
        self._link.unlink(missing_ok=True)
        self._link.symlink_to(image)


def digest_in(scratch: Path) -> str:
    """The digest of a launch's image, or nothing if that is not known."""
    with contextlib.suppress(OSError):
        return (scratch / IMAGE_LINK / DIGEST_FILE).read_text()
    return ""


def prune(settings: ImageSettings, launches: Path, excluded: Collection[str], unused_for: float) -> list[Path]:
    """Take images and layers out of the store, and return the directories to remove. `excluded` are full names."""
    trash: list[Path] = []
    for root in filter(Path.exists, _roots(settings)):
        with _pruning, locks.open_file(root) as lock_file, locks.holding(lock_file, locks.WHOLE_CACHE):
            for unused in _unused(root, launches, excluded, time.time() - unused_for):
                unused.rename(root / f"trash-{os.urandom(16).hex()}")
            _forget(root, time.time() - unused_for)
        trash += root.glob("trash-*")
    return trash


def _unused(root: Path, launches: Path, excluded: Collection[str], before: float) -> Iterator[Path]:
    """Images come before their layers, so that a crash leaves no image that lacks one."""
    kept = {identity for name, identity in map(_read, (root / NAMES).glob(_KEYS)) if name in excluded}
    kept |= {link.resolve().name for link in launches.glob(f"*/{IMAGE_LINK}")}
    layers = set()
    for image in list((root / "images").glob(_KEYS)):
        if image.name in kept:
            os.utime(image)
        elif image.stat().st_mtime <= before:
            yield image
            continue
        layers |= {link.readlink().name for link in image.glob("[0-9]*")}
    yield from [layer for layer in (root / "layers").glob(_KEYS) if layer.name not in layers]


def _forget(root: Path, before: float) -> None:
    """Each job has a pin of its own, so pins also go by their age."""
    for kind in (NAMES, PINS):
        for record in list((root / kind).glob(_KEYS)):
            is_old = kind == PINS and record.stat().st_mtime <= before
            if is_old or not (root / "images" / _read(record)[1] / CONFIG_FILE).exists():
                record.unlink()


def _roots(settings: ImageSettings) -> list[Path]:
    return [Path(settings.store, version) for version in _VERSIONS]


def _read(record: Path) -> tuple[str, str]:
    """Returns an image's name and ID, both empty if it has not been pulled."""
    try:
        name, identity = json.loads(record.read_bytes())
    except (FileNotFoundError, ValueError):
        return "", ""
    return name, identity
