"""`Upload`: a folder or a requirements file as it was at one moment. What packs one is imported only when needed."""

import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self, TypeAlias

from offerd.model.errors import InvalidError
from offerd.model.uploads import DIGEST_PREFIX, is_digest

UploadSource: TypeAlias = "str | os.PathLike[str] | Upload"


@dataclass(frozen=True)
class Upload:
    """Files that are packed, and named by their content. One that is made from a digest must be on the master."""

    digest: str
    folder: Path = field(default=Path(), compare=False)  # The folder that was packed, or that holds the file.
    size: int = field(default=0, compare=False)
    _archive: IO[bytes] | None = field(default=None, compare=False, repr=False)  # A file without a name.

    @classmethod
    def of_folder(cls, source: UploadSource) -> "Upload":
        """Pack a folder, without what git would ignore. An `Upload`, or a digest, stands for itself."""
        if isinstance(source, Upload) or is_digest(source):
            return source if isinstance(source, Upload) else cls(str(source))
        from offerd.client.uploads.packing import members_of, pack

        if not (folder := _path(source, "upload").resolve()).is_dir():
            cause = "it is not a folder. Name the folder that holds it" if folder.exists() else "it does not exist"
            raise InvalidError(f"Cannot upload {source}: {cause}.")
        return cls._stored(pack(members_of(folder, 1), folder), folder)

    @classmethod
    def of_requirements(cls, source: UploadSource) -> "Upload":
        """Pack a requirements file, with the files that it names by relative paths."""
        if isinstance(source, Upload) or is_digest(source):
            return cls.of_folder(source)
        from offerd.client.uploads.packing import pack
        from offerd.client.uploads.requirements import requirements_members

        file = _path(source, "requirements").absolute()
        return cls._stored(pack(requirements_members(file), file.parent), file.parent)

    @classmethod
    def _stored(cls, pieces: Iterable[bytes], folder: Path) -> Self:
        import hashlib
        import tempfile

        digest = hashlib.sha256()
        try:
            with ExitStack() as unless_kept:
                archive = unless_kept.enter_context(tempfile.TemporaryFile())
                for piece in pieces:
                    digest.update(piece)
                    archive.write(piece)
                archive.flush()
                upload = cls(DIGEST_PREFIX + digest.hexdigest(), folder, archive.tell(), archive)
                weakref.finalize(upload, unless_kept.pop_all().close)
        except OSError as error:
            subject = f"read {os.fsdecode(error.filename)}" if error.filename else f"pack {folder}"
            raise InvalidError(f"Cannot {subject}: {error.strerror}.") from None
        return upload

    def read(self, offset: int, length: int) -> bytes:
        """Some of the archive, or nothing if only its digest is known."""
        return os.pread(self._archive.fileno(), length, offset) if self._archive else b""

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _path(source: object, setting: str) -> Path:
    if not isinstance(source, str | os.PathLike) or "\0" in os.fspath(source):
        raise InvalidError(f"`{setting}` is a path, so it cannot be {source!r}.")
    return Path(source).expanduser()
