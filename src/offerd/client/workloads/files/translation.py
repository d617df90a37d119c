"""What the translations of Marathon's and Chronos's JSON share: reading fields, and naming those that are left over."""

import re
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar

import msgspec

from offerd.client.jobs.request import HOSTNAME, REGION, ZONE
from offerd.client.workloads.files.lines import KeyPath
from offerd.client.workloads.files.tables import MistakeError, nearest

T = TypeVar("T")
Table: TypeAlias = dict[str, Any]

RUNS_AS_SUBMITTER = "Tasks run under the account of whoever applies the file."

_EMPTY: tuple[object, ...] = (None, "", [], {}, False)
_ARCHIVE = re.compile(r".*\.(tgz|tar|gz|tbz2|bz2|txz|xz|zip)")
_ATTRIBUTES = {"@hostname": HOSTNAME, "@region": REGION, "@zone": ZONE}
_LITERAL = re.compile(r"(?:[\w./:-]|\\\.)+")  # A regular expression that is meant to match one text.


class Fields:
    """A JSON object. `finish` names each field that has a value and was never read, here and in the parts."""

    def __init__(self, value: object, path: KeyPath, ignored: list[str]) -> None:
        if not isinstance(value, dict):
            raise MistakeError(path, "A definition, or this part of one, must be an object in braces.")
        self._value, self.path, self._ignored = value, path, ignored
        self._asked: set[str] = set()
        self._parts: list[Fields] = []

    def __contains__(self, name: str) -> bool:
        return self._value.get(name) is not None

    def get(self, name: str, default: T, kind: type[T] | None = None) -> T:
        """The field as `kind`, which by default is the type of `default`. A number may be in quotes."""
        self._asked.add(name)
        if name not in self:
            return default
        try:
            return msgspec.convert(self._value[name], kind or type(default), strict=False)
        except msgspec.ValidationError as error:
            raise self.mistake(name, f"{error}.") from None

    def choice(self, name: str, *choices: str) -> str:
        """One of the `choices`, in any letter case. The first is the default."""
        given = self.get(name, choices[0])
        if not (found := [it for it in choices if it.lower() == given.lower()]):
            raise self.mistake(name, f"It must be one of {', '.join(choices)}, and not {given!r}.")
        return found[0]

    def part(self, name: str) -> "Fields":
        return self._adopt(self.get(name, {}, object), name)

    def parts(self, name: str) -> "list[Fields]":
        return [self._adopt(it, f"{name}[{at}]") for at, it in enumerate(self.get(name, [], list[object]))]

    def mistake(self, name: str, message: str) -> MistakeError:
        return MistakeError((*self.path, name), message)

    def skip(self, *names: str) -> None:
        """These fields report on the past, or ask for what offerd does anyway."""
        self._asked.update(names)

    def ignore(self, name: str, why: str, *usual: object) -> None:
        """Name the field as one that is not honoured, unless it is empty or has one of the `usual` values."""
        if self.get(name, None, object) not in (*_EMPTY, *usual):
            self.note(name, why)

    def note(self, name: str, why: str) -> None:
        self._ignored.append(f"{'.'.join(filter(None, (*self.path, name)))}: {why}")

    def give_up(self, why: str) -> None:
        """Name this whole object as not honoured."""
        self.note("", why)
        self._parts.clear()
        self.skip(*self._value)

    def finish(self) -> None:
        known = set(self._asked)
        for name in self._value:
            if name not in known:
                self.ignore(
                    name, f"A job file has no such setting. {nearest(name, known - self._value.keys()) or ''}".strip()
                )
        while self._parts:
            self._parts.pop(0).finish()

    def _adopt(self, value: object, name: str) -> "Fields":
        self._parts.append(part := Fields(value, (*self.path, name), self._ignored))
        return part


def name_for(text: str) -> str:
    """Such as `shop-web` for `/shop/web`."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", text).strip("-_")
    return f"n{name}" if name.isdigit() else name


def add_table(document: Table, kind: str, name: str, table: Table) -> None:
    tables = document.setdefault(kind, {})
    if name in tables:
        raise MistakeError((), f"Two definitions would both be called {name!r}. Rename one.")
    # Zero instances, zero CPUs and an empty list of Docker's options all mean something.
    tables[name] = {
        key: int(value) if isinstance(value, float) and value.is_integer() else value
        for key, value in table.items()
        if value not in _EMPTY or (key in ("count", "cpus", "docker") and value is not None)
    }


def in_shell(line: str, table: Table) -> list[str]:
    """The command for a line of shell. As under Mesos, this replaces the ENTRYPOINT of a Docker container."""
    if table.get("docker") is not None:
        table["docker"].append("entrypoint=")
    return ["/bin/sh", "-c", line]


def docker_options(docker: Fields) -> list[str]:
    options = [f"{it.get('key', '')}={it.get('value', '')}" for it in docker.parts("parameters")]
    return options + ["privileged"] * docker.get("privileged", False)


def volume(fields: Fields) -> Iterator[str]:
    """A mount of a path on the agent, or in the sandbox."""
    source, target = fields.get("hostPath", ""), fields.get("containerPath", "")
    mode = ":ro" * (fields.choice("mode", "RW", "RO") == "RO")
    if "external" in fields:
        fields.give_up("There are no drivers for external volumes. Mount it on the agents, and give its path.")
    elif not source:
        fields.give_up("A volume needs a hostPath.")
    else:
        yield f"{'./' * (not source.startswith(('/', './')))}{source}:{target}{mode}"


def uris(fields: Fields) -> list[str]:
    found = fields.get("uris", [], list[str])
    for it in fields.parts("fetch"):
        found.append(uri := it.get("uri", ""))
        if not it.get("extract", True) and _ARCHIVE.fullmatch(uri):
            it.note("extract", "Archives are always unpacked.")
        it.ignore("executable", "Start the command with 'chmod +x' for this file.")
        it.ignore("cache", "The file is fetched for each task.")
        for name in ("destPath", "outputFile", "output_file"):
            it.ignore(name, "The file keeps its name, in the sandbox.")
    return found


def placement(fields: Fields) -> Table:
    """The settings for `constraints`."""
    table: Table = {"constraints": []}
    for at, constraint in enumerate(fields.get("constraints", [], list[list[str | int]])):
        if len(constraint) not in (2, 3):
            raise fields.mistake("constraints", f"{constraint!r} is not [attribute, operator] with an optional value.")
        name, operator, value, *_ = (*map(str, constraint), "")
        name, operator, choices = _ATTRIBUTES.get(name, name), operator.upper(), value.split("|")
        rules = {"UNIQUE": "one_per", "GROUP_BY": "spread", "CLUSTER": "" if value else "same"}
        rule = "one_per" if (operator, value) == ("MAX_PER", "1") else rules.get(operator)
        is_literal = all(map(_LITERAL.fullmatch, choices))
        if rule and table.setdefault(rule, name) == name:
            continue
        if value and operator in ("CLUSTER", "IS", "EQUALS"):
            table["constraints"].append(f"{name}={value}")
        elif is_literal and (operator == "UNLIKE" or (operator == "LIKE" and len(choices) == 1)):
            sign = "!=" if operator == "UNLIKE" else "="
            table["constraints"] += (name + sign + it.replace("\\", "") for it in choices)
        else:
            why = (
                "offerd has one rule each of `one_per`, `same` and `spread`, and compares attributes only for equality."
            )
            fields.note(f"constraints[{at}]", f"{' '.join(map(str, constraint))} is left out. {why}")
    return table
