"""The line of each key in a TOML document, which `tomllib` does not tell."""

import re
import tomllib
from collections.abc import Iterator
from typing import TypeAlias

KeyPath: TypeAlias = tuple[str, ...]

# Strings and comments are matched so that the brackets and line ends in them are passed over.
_TOKEN = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|"(?:\\.|[^"\\])*"|''' r"""'''.*?'{3,5}|'[^']*'|#[^\n]*|[][{}\n]""", re.DOTALL
)


def line_of(text: str, path: KeyPath) -> int:
    """The first line that sets this key or, if none does, the nearest table around it. `text` must be valid TOML."""
    lines: dict[KeyPath, int] = {(): 1}
    table: KeyPath = ()
    for line, statement in _statements(text):
        paths = list(_paths(tomllib.loads(statement)))
        is_header = statement.lstrip().startswith("[")
        for found in paths:
            lines.setdefault(found if is_header else table + found, line)
        table = paths[-1] if is_header else table
    return next(lines[path[:length]] for length in range(len(path), -1, -1) if path[:length] in lines)


def _statements(text: str) -> Iterator[tuple[int, str]]:
    line, start, depth = 1, 0, 0
    for token in _TOKEN.finditer(text := text + "\n"):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if token[0] == "\n" and not depth:
            yield line, (statement := text[start : token.end()])
            line, start = line + statement.count("\n"), token.end()


def _paths(value: object, path: KeyPath = ()) -> Iterator[KeyPath]:
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (*path, key)
        yield from _paths(inner, (*path, key))
