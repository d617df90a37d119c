"""WORK_DIR/launches: a directory for each launch that needs files of its own, until its process has ended."""

import contextlib
import uuid
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

from offerd.runtime.confined import file_name, host_errors
from offerd.runtime.removal import remove_later


class Scratch:
    def __init__(self, work_dir: Path) -> None:
        self.root = work_dir / "launches"
        self.keys: set[str] = set()  # Those that have a directory.

    def take_up(self, running: Container[str]) -> None:
        """Keep what an earlier agent made for the processes that still run, and remove the rest."""
        self.keys = {path.name for path in self.root.glob("*")}
        for key in [key for key in self.keys if key not in running]:
            self.drop(key)

    def make(self, key: str, files: Mapping[str, bytes]) -> Path:
        """Raises `HostError`."""
        with host_errors("prepare the launch"):
            directory = self._add(file_name(key))
            for name, content in files.items():
                (directory / name).write_bytes(content)
        return directory

    def drop(self, key: str) -> None:
        if key in self.keys:
            self.keys.remove(key)
            remove_later(self.root / key)

    @contextlib.contextmanager
    def trash(self) -> Iterator[Path]:
        """What is moved into this directory is removed in the background, or else by the next agent."""
        directory = self._add(uuid.uuid4().hex)
        try:
            yield directory
        finally:
            self.drop(directory.name)

    def _add(self, key: str) -> Path:
        self.root.mkdir(mode=0o700, exist_ok=True)
        (directory := self.root / key).mkdir()
        self.keys.add(key)
        return directory
