"""WORK_DIR/launches: a directory for each launch that needs files of its own, until its process has ended."""

import contextlib
import uuid
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

from offerd.runtime.filesystem.background import Trash
from offerd.runtime.filesystem.paths import CONTAINER_KEY, file_name, host_errors


class ScratchDirectories:
    def __init__(self, work_dir: Path, trash: Trash) -> None:
        self.root = work_dir / "launches"
        self.keys: set[str] = set()  # The launches that have a directory.
        self._trash = trash

    def recover(self, running: Container[str]) -> None:
        """Keep what an earlier agent made for the processes that still run, and remove its other directories."""
        with contextlib.suppress(OSError):  # The root is made now, so that `trash` works on a full disk.
            self.root.mkdir(mode=0o700, exist_ok=True)
        self.keys = {path.name for path in self.root.glob("*") if CONTAINER_KEY.fullmatch(path.name)}
        for key in [key for key in self.keys if key not in running]:
            self.drop(key)

    def make(self, key: str, files: Mapping[str, bytes]) -> Path:
        """Raises `HostError`."""
        with host_errors("prepare the launch"):
            self.root.mkdir(mode=0o700, exist_ok=True)
            (directory := self.root / file_name(key)).mkdir(mode=0o700)
            self.keys.add(key)
            for name, content in files.items():
                (directory / name).write_bytes(content)
        return directory

    def drop(self, key: str) -> None:
        if key in self.keys:
            self.keys.remove(key)
            self._trash.add(self.root / key)

    @contextlib.contextmanager
    def trash(self) -> Iterator[Path]:
        """What is renamed to this path is removed in the background, or else by the next agent."""
        self.root.mkdir(mode=0o700, exist_ok=True)
        yield (path := self.root / uuid.uuid4().hex)
        self._trash.add(path)
