"""Which files of a folder are left out of its upload: those that git would ignore, and those in `.offerdignore`."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pathspec.pattern import RegexPattern
from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

FILES = (".gitignore", ".offerdignore")  # The later one wins.
# pathspec also applies a pattern to all that is below a match, which git does not do for one with `!`. So patterns and
# paths both get one more component, which no file has, and which also tells a folder from a file.
_FILE, _FOLDER, _EITHER = "/\0f", "/\0d", "/\0?"


class IgnoreRules:
    """The rules that hold in one folder: its own, and those of the folders above it."""

    def __init__(self, rules: tuple[tuple[int, RegexPattern], ...] = ()) -> None:
        self._rules = rules  # Each with the length of the path of its folder. The first that matches decides.

    @classmethod
    def above(cls, folder: Path) -> Self:
        """The rules that a folder inherits from its git repository. One that is itself ignored inherits none."""
        way = [folder, *folder.parents]
        if (top := next((it for it in way if (it / ".git").exists()), None)) is None:
            return cls()
        rules = cls()._with(top, top / ".git/info/exclude")
        for inner in reversed(way[: way.index(top)]):
            if (rules := rules.entering(inner.parent)).ignores(inner, is_folder=True):
                return cls()
        return rules

    def entering(self, folder: Path) -> Self:
        return self._with(folder, *(folder / name for name in FILES))

    def ignores(self, path: Path, is_folder: bool) -> bool:
        marked = f"{path}{_FOLDER if is_folder else _FILE}".replace("\n", "\1")  # To pathspec, `*` is no line break.
        matching = (rule.include for start, rule in self._rules if rule.match_file(marked[start:]))
        return path.name == ".git" or bool(next(matching, False))

    def _with(self, folder: Path, *files: Path) -> Self:
        own = [(len(str(folder).rstrip("/")) + 1, rule) for file in files if file.is_file() for rule in _read(file)]
        return type(self)((*reversed(own), *self._rules))


def _read(file: Path) -> Iterator[RegexPattern]:
    for line in map(os.fsdecode, file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()):  # As names are decoded.
        sign, pattern = "!" * line.startswith("!"), re.sub(r"(?<!\\) +$", "", line.removeprefix("!"))
        if (body := pattern.removesuffix("/")) and not line.startswith("#"):
            body = body + "/*" * body.endswith("/**") if "/" in body else f"**/{'*' if body == '**' else body}"
            with contextlib.suppress(ValueError, re.error):  # As in git, a malformed pattern matches nothing.
                rule = GitIgnoreBasicPattern(sign + body + (_FOLDER if pattern.endswith("/") else _EITHER))
                if rule.include is not None:
                    yield rule
