"""A job file in TOML, or definitions of Marathon or Chronos in JSON."""

import json
import os
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from offerd.client.workloads.files import chronos, marathon, tables
from offerd.client.workloads.files.lines import KeyPath, line_of
from offerd.client.workloads.files.translation import Fields, add_table
from offerd.model.errors import InvalidError, OfferdError

MAX_FILE_BYTES = 1 << 20

_JSON = re.compile(r"\s*(\{|\[\s*[]{]|/[/*])")  # No TOML document starts so.
_KEY = re.compile(r"((?:service|job)\.[\w.-]+): ")


class JobFile:
    """The services and jobs that one file defines. A mistake raises `InvalidError`, with its line and its field."""

    def __init__(self, text: str, name: str = "<text>", folder: Path = Path()) -> None:
        self.folder = folder  # The paths in `upload` and `requirements` lead from here.
        self.name, self._text = name, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self.is_translated = bool(_JSON.match(self._text))
        self.ignored: list[str] = []  # Each names a field of Marathon or Chronos that cannot be honoured, and why.
        try:
            self._document = self._translate() if self.is_translated else tomllib.loads(self._text)
        except json.JSONDecodeError as error:
            raise InvalidError(f"{name}, line {error.lineno}: This is not valid JSON: {error.msg}.") from None
        except tomllib.TOMLDecodeError as error:
            raise self._syntax_error(str(error)) from None
        except (RecursionError, ValueError):
            raise InvalidError(f"{name} has a number that is too long, or is nested too deeply.") from None
        with self._locating():
            self.manifest = tables.manifest_of(self._document)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InvalidError(f"Cannot read {path}: {error.strerror}.") from None
        if len(data) > MAX_FILE_BYTES:
            raise InvalidError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes for a job file. Split it.")
        try:
            folder = Path() if Path(path).is_relative_to("/dev") else Path(path).parent  # Such as /dev/stdin.
            return cls(data.decode(json.detect_encoding(data)), os.fspath(path), folder)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise InvalidError(f"{path}, line {line}: This is not UTF-8 text. Save the file as UTF-8.") from None

    @property
    def comes_after_others(self) -> bool:
        return any(it not in self.manifest.job for job in self.manifest.job.values() for it in job.after)

    def check_after(self, defined: Collection[str]) -> None:
        """Raise if a job comes after one that is neither in this file nor among those `defined` earlier."""
        with self._locating():
            tables.check_after(self.manifest, defined)

    @contextmanager
    def locating_refusal(self) -> Iterator[None]:
        """Add the file's name and the line to an error of the jobs framework that begins with a key."""
        try:
            yield
        except OfferdError as error:
            if key := _KEY.match(str(error)):
                line = self._line_of(tuple(key[1].split(".")))
                error.args = (f"{self.name}, {f'line {line}, ' * bool(line)}{error}",)
            raise

    def to_toml(self) -> str:
        """A job file that defines the same, with a comment for each field that is `ignored`."""
        import tomli_w

        comments = "".join(f"# Not honoured: {''.join(filter(str.isprintable, it))}\n" for it in self.ignored)
        return comments + "\n" * bool(comments) + tomli_w.dumps(self._document)

    def _translate(self) -> dict[str, Any]:
        try:
            document = _translated(json.loads(self._text), self.ignored)
        except tables.MistakeError as mistake:
            key = "".join(mistake.path[-1:]).partition("[")[0]
            keys = list(re.finditer(rf'"{re.escape(key)}"\s*:', self._text))
            line = self._text.count("\n", 0, keys[0].start()) + 1 if len(keys) == 1 else None
            raise self._refusal(mistake, line) from None
        if not document:
            raise InvalidError(" ".join([f"{self.name} defines nothing to run.", *self.ignored]))
        return document

    def _syntax_error(self, message: str) -> InvalidError:
        cause, _, place = message.rpartition(" (at ")
        lines = self._text.rstrip().split("\n")
        number = min(int(found[1]), len(lines)) if (found := re.match(r"line (\d+)", place)) else len(lines)
        advice = " Put text in straight quotes." * (cause == "Invalid value" or "after a statement" in cause)
        advice = " It is set twice." if "overwrite" in cause else advice
        shown = lines[number - 1].strip()[:100]
        return InvalidError(f"{self.name}, line {number}: {shown!r} is not valid TOML: {cause}.{advice}")

    @contextmanager
    def _locating(self) -> Iterator[None]:
        try:
            yield
        except tables.MistakeError as mistake:
            raise self._refusal(mistake, self._line_of(mistake.path)) from None

    def _line_of(self, path: KeyPath) -> int | None:
        return None if self.is_translated or not path else line_of(self._text, path)

    def _refusal(self, mistake: tables.MistakeError, line: int | None) -> InvalidError:
        place = ", ".join(filter(None, [self.name, f"line {line}" if line else "", ".".join(mistake.path)]))
        return InvalidError(f"{place}: {mistake}")


def _translated(value: object, ignored: list[str]) -> dict[str, Any]:
    """The tables for one definition of Marathon or Chronos, or for a list of them."""
    document: dict[str, Any] = {}
    for item in value if isinstance(value, list) else [value]:
        fields = Fields(item, (), ignored)
        if "name" in fields and "id" not in fields:
            found = [("job", *chronos.translate(fields))]
        elif any(name in fields for name in ("id", "app", "apps", "groups")):
            found = [("service", *it) for it in marathon.services(fields)]
        else:
            raise tables.MistakeError(
                (), "This is neither a Marathon app, which has an 'id', nor a Chronos job, with a 'name'."
            )
        for kind, name, table in found:
            add_table(document, kind, name, table)
    return document
