"""The store of unpacked images.

v1/images/ID/       rootfs/ and config.json; its modification time says when it was last known to be in use
v1/names/HASH       the name that was pulled, and the ID that it stood for
"""

import json
import os
import re
import threading
import time
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from offerd.runtime.provisioner import locks
from offerd.runtime.provisioner.request import IMAGE_LINK, ImageSettings, ProvisionError

_NAME = re.compile(
    r"(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)/)?"
    r"(?P<path>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
MAX_NAME_LENGTH = 512
_HEX = "[0-9a-f]"
_pruning = threading.Lock()  # File locks do not keep the threads of one process apart.


class Reference(NamedTuple):
    host: str
    path: str
    version: str  # `:TAG` or `@DIGEST`.

    def __str__(self) -> str:
        return f"{self.host}/{self.path}{self.version}".lstrip("/")


def parse_name(name: str) -> Reference:
    if len(name) > MAX_NAME_LENGTH or not (match := _NAME.fullmatch(name.strip())):
        raise ProvisionError(f"{name[:MAX_NAME_LENGTH]!r} is not the name of an image, such as HOST:PORT/PATH:TAG")
    version = f"@{match['digest']}" if match["digest"] else f":{match['tag'] or 'latest'}"
    return Reference(match["host"] or "", match["path"], version)


def root_of(settings: ImageSettings) -> Path:
    return Path(settings.store, "v1")


def read_name(record: Path) -> tuple[str, str]:
    """Returns an image's name and ID, both empty if it has not been pulled."""
    try:
        name, digest = json.loads(record.read_bytes())
    except (FileNotFoundError, ValueError):
        return "", ""
    return name, digest


def prune(settings: ImageSettings, launches: Path, excluded: Collection[str], unused_for: float) -> list[Path]:
    """Take images out of the store, and return the directories to remove. `excluded` are names in their full form."""
    root = root_of(settings)
    if not root.exists():
        return []
    with _pruning, locks.open_file(root) as lock_file, locks.holding(lock_file, locks.WHOLE_CACHE):
        names = {record: read_name(record) for record in (root / "names").glob(_HEX * 64)}
        kept = {digest for name, digest in names.values() if name in excluded}
        kept |= {link.resolve().name for link in launches.glob(f"*/{IMAGE_LINK}")}
        for image in list((root / "images").glob(_HEX * 64)):
            if image.name in kept:
                os.utime(image)
            elif image.stat().st_mtime <= time.time() - unused_for:
                image.rename(root / f"trash-{uuid.uuid4().hex}")
        for record, (_, digest) in names.items():
            if not digest or not (root / "images" / digest).exists():
                record.unlink()
    return list(root.glob(f"trash-{_HEX * 32}"))
