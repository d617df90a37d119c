"""A requirements file, with the files that it names by relative paths, as the members of an upload.

So the digest changes whenever a wheel or an included file does, and not when the project's other files do.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from offerd.client.uploads.packing import Member, members_of
from offerd.model.errors import InvalidError

MAX_FILE_BYTES = 8 << 20

_OPTION = re.compile(
    r"(?:(?P<file>-[rc]|--requirement|--constraint)|(?P<links>-f|--find-links)|(?P<editable>-e|--editable))[\s=]*"
)
_NAME = r"[\w.-]+(?:\[.*?\])?\s*@\s*(?!\s)"
# A line that may name a path: `./lib`, `wheels/a.whl` or `name @ ./lib`, then extras, a marker or options.
# A possessive `?+` after the name would be shorter, but Python before 3.11.5 gets that wrong.
_PATH = re.compile(
    rf"(?:(?P<name>{_NAME})|(?!{_NAME}))(?:file:)?(?P<path>[^/$~][^:;\[]*?)(?P<rest>|\s*[;\[].*|\s+--.*)"
)
_QUOTED = re.compile(r"^([\"'])(.*)\1$")
_LOOKS_LOCAL = re.compile(r"\..*|.*/.*|.*\.(whl|zip|tar\.gz)")


def requirements_members(file: Path) -> Iterator[Member]:
    """What the file names is beside it, under numbers that begin with a dot. So only its own name has none."""
    if file.suffix == ".toml":  # uv knows pyproject.toml and pylock.toml by their names.
        return iter([Member(1, file.name, _read(file).encode())])
    return _Bundle().rewritten(file, "requirements.txt", ())


class _Bundle:
    def __init__(self) -> None:
        self._numbers = count()

    def rewritten(self, file: Path, name: str, including: tuple[Path, ...]) -> Iterator[Member]:
        """The members for the file, whose paths are changed to those in the upload."""
        if file.resolve() in including:
            raise InvalidError(f"The requirements file {file} includes itself. Take that line out.")
        lines: list[str] = []
        parts: list[Member] = []
        for line in re.sub(r"\\\n", " ", _read(file)).split("\n"):
            line, members = self._rewrite(re.sub(r"(^|\s)#.*", "", line).strip(), file, including)
            lines += filter(None, [line])
            parts += members
        content = "".join(f"{line}\n" for line in lines).encode()
        yield from parts
        yield Member(1, name, content, len(content))

    def _rewrite(self, line: str, file: Path, including: tuple[Path, ...]) -> tuple[str, list[Member]]:
        option = _OPTION.match(line)
        kind, value = (option.lastgroup, line[option.end() :]) if option else (None, line)
        found = None if value.startswith("-") else _PATH.fullmatch(_QUOTED.sub(r"\2", value))
        if not found or not (kind or found["name"] or _LOOKS_LOCAL.fullmatch(found["path"])):
            return line, []
        # pip takes a package's path as from where it is run, and an option's as from the file.
        if not (path := next((it for at in (file.parent, Path()) if (it := at / found["path"]).exists()), None)):
            raise InvalidError(f"{file} names {found['path']!r}, which does not exist.")
        number = next(self._numbers)
        if kind == "file":
            assert option
            included = self.rewritten(path, name := f".{number}.txt", (*including, file.resolve()))
            return f"{option['file']} {name}", list(included)
        folder, members = f".{number}", [Member(1, f".{number}")]
        if kind == "links" and path.is_dir():  # git usually ignores a folder of wheels.
            members += map(_file, sorted(it for it in path.iterdir() if it.is_file() and it.name[0] != "."))
        elif path.is_dir():
            members += members_of(path.resolve(), 2)
        else:
            members.append(_file(path))
            folder += f"/{path.name}"
        return f"{'--find-links ' * (kind == 'links')}{found['name'] or ''}./{folder}{found['rest']}", members


def _file(path: Path) -> Member:
    return Member(2, path.name, path.resolve(), path.stat().st_size)


def _read(file: Path) -> str:
    with file.open("rb") as opened:
        data = opened.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) <= MAX_FILE_BYTES:
            return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError:
        pass
    raise InvalidError(f"{file} is not a requirements file, which is text of up to {MAX_FILE_BYTES >> 20} MB.")
