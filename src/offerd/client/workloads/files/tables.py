"""Turning a job file's tables into a `Manifest`, and finding the key that is to blame if that fails."""

import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeVar

from offerd.client.jobs.command import HealthCheck
from offerd.client.jobs.definitions import JobDefinition, Manifest, ServiceDefinition, check_name
from offerd.client.jobs.template import Template
from offerd.client.workloads.files.lines import KeyPath
from offerd.model.errors import InvalidError

D = TypeVar("D", bound=Template)

MAX_KEYS_TRIED = 200  # Each try checks the whole table again.

_KINDS = {"service": ServiceDefinition.__struct_fields__, "job": JobDefinition.__struct_fields__}
_HEALTH = HealthCheck.__struct_fields__
# Other tools' words for these names, which a search for a similar spelling would not find.
_SYNONYMS = {
    **dict.fromkeys(("instances", "replicas"), "count"),
    **dict.fromkeys(("cmd", "args", "argv", "entrypoint"), "command"),
    **dict.fromkeys(("depends_on", "depends", "dependencies", "needs", "parents"), "after"),
    **dict.fromkeys(("health_check", "healthcheck", "check"), "health"),
    **dict.fromkeys(("app", "deployment"), "service"),
    **dict.fromkeys(("task", "batch", "cronjob"), "job"),
    **dict.fromkeys(("suspend", "suspended", "disabled"), "paused"),
    "memory": "mem",
    "environment": "env",
    "cron": "schedule",
    "tz": "timezone",
    "timeout": "time_limit",
    "uris": "fetch",
    "working_dir": "upload",
    "pip": "requirements",
    "parallelism": "max_running",
    "path": "http",
}
_ESSENTIAL = {"command": 1, "image": 2, "http": 3, "tcp": 3}
_MISMATCH = re.compile(r"Expected `(.+?)`, got `(.+?)` - at `(.+)`\.")
_TYPES = {
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
    "datetime": "a date with a time",
}


class MistakeError(InvalidError):
    def __init__(self, path: KeyPath, message: str) -> None:
        super().__init__(message)
        self.path = path


def manifest_of(document: Mapping[str, Any]) -> Manifest:
    """Raises `MistakeError`."""
    for kind, tables in document.items():
        if kind not in _KINDS:
            advice = nearest(kind, _KINDS) or "Put settings under [service.NAME] or [job.NAME]."
            advice = "Write [job.NAME], with a `schedule` in it." if kind in ("schedule", "schedules") else advice
            raise MistakeError((kind,), f"{kind!r} is not a kind of table. {advice}")
        if not isinstance(tables, dict) or not all(isinstance(it, dict) for it in tables.values()):
            raise MistakeError((kind,), f"Each {kind} needs a name, and a table of its own, as in [{kind}.NAME].")
    services = {
        name: _define(ServiceDefinition, "service", name, it) for name, it in document.get("service", {}).items()
    }
    jobs = {name: _define(JobDefinition, "job", name, it) for name, it in document.get("job", {}).items()}
    if not (services or jobs):
        raise MistakeError((), "The file defines nothing. Add a table [service.NAME] or [job.NAME].")
    try:
        manifest = Manifest(services, jobs)
        TopologicalSorter({name: it.after for name, it in jobs.items()}).prepare()
    except InvalidError as error:
        both = services.keys() & jobs.keys()
        raise MistakeError(("job", min(both)) if both else (), str(error)) from None
    except CycleError as error:
        circle = error.args[1][::-1]
        message = f"Jobs come after each other in a cycle: {' after '.join(circle[:20])}. Take one `after` out."
        raise MistakeError(("job", circle[0], "after"), message) from None
    return manifest


def check_after(manifest: Manifest, others: Collection[str]) -> None:
    """Raise `MistakeError` if a job comes after one that is neither in the manifest nor among the `others`."""
    known = {*manifest.job, *others}
    for name, job in manifest.job.items():
        for parent in (it for it in job.after if it not in known):
            advice = nearest(parent, known - {name}) or "Define it, or take it out."
            advice = "That is a service, which never ends." if parent in manifest.service else advice
            raise MistakeError(("job", name, "after"), f"No job {parent!r} is defined, here or earlier. {advice}")


def _define(definition: type[D], kind: str, name: str, table: dict[str, Any]) -> D:
    _check_keys((kind, name), table, _KINDS[kind], f"a {kind}")
    if isinstance(health := table.get("health"), dict):
        _check_keys((kind, name, "health"), health, _HEALTH, "`health`")
    try:
        check_name(name)
    except InvalidError as error:
        raise MistakeError((kind, name), str(error)) from None
    if not (table.get("command") or table.get("image")):
        raise MistakeError((kind, name), 'It needs a `command`, such as ["echo", "hello"], or an `image`.')
    try:
        defined = definition.from_settings(table)
    except InvalidError as error:
        raise MistakeError((kind, name, *_culprit(definition, table, str(error))), _reworded(str(error))) from None
    if relative := [it for it in defined.fetch if "://" not in it and not it.startswith("/")]:
        message = f"Tasks run on the agents, so this takes a URL or an absolute path there, not {relative[0]!r}."
        raise MistakeError((kind, name, "fetch"), message)
    return defined


def _check_keys(path: KeyPath, table: Mapping[str, Any], known: Collection[str], owner: str) -> None:
    for key in (it for it in table if it not in known):
        advice = nearest(key, known) or f"The settings are {', '.join(known)}."
        if len(table) == 1 and isinstance(table[key], dict) and "command" in table[key]:
            advice = "A name cannot have a dot in it."
        if len(path) == 2 and (other := next((it for it in _KINDS if key in _KINDS[it]), None)):
            advice = f"Only a {other} has it."
        raise MistakeError((*path, key), f"{key!r} is not a setting of {owner}. {advice}")


def nearest(word: str, known: Collection[str]) -> str | None:
    synonym = _SYNONYMS.get(word.lower())
    likely = [synonym] if synonym in known else get_close_matches(word.lower(), sorted(known), n=1)
    return f"Did you mean {likely[0]!r}?" if likely else None


def _culprit(definition: type[Template], table: dict[str, Any], message: str) -> KeyPath:
    """The key without which the table would not have this mistake. Those that the message names are tried first."""

    def mistake_of(settings: dict[str, Any]) -> str | None:
        try:
            definition.from_settings(settings)
        except InvalidError as error:
            return str(error)
        return None

    def is_to_blame(path: KeyPath) -> bool:
        rest = {key: value for key, value in table.items() if key != path[0]}
        if not path[1:]:
            return mistake_of(rest) != message
        inner = table[path[0]]
        if f"`{path[0]}[...]`" in message:  # This names no key, so another of the same wrong type has the same words.
            return mistake_of(rest | {path[0]: {path[1]: inner[path[1]]}}) == message
        return mistake_of(rest | {path[0]: {key: it for key, it in inner.items() if key != path[1]}}) != message

    def rank(path: KeyPath) -> tuple[bool, int, bool]:
        """To take away what a table cannot do without always changes the mistake, so that comes last."""
        is_named = f"`{path[-1]}`" in message or f"`{path[0]}[" in message
        return not is_named, _ESSENTIAL.get(path[-1], 0), len(path) == 1

    return next(filter(is_to_blame, sorted(_keys(table), key=rank)[:MAX_KEYS_TRIED]), ())


def _keys(table: Mapping[str, Any]) -> Iterator[KeyPath]:
    for key, value in table.items():
        yield (key,)
        yield from ((key, inner) for inner in (value if isinstance(value, dict) else ()))


def _reworded(message: str) -> str:
    """Say in TOML's terms what msgspec says in Python's."""
    if not (mismatch := _MISMATCH.fullmatch(message)):
        return message
    wanted, found = (
        " or ".join(_TYPES.get(it, f"a {it}") for it in types.split(" | ") if it != "null")
        for types in mismatch.group(1, 2)
    )
    subject = "Each item" if re.search(r"\[\d+]$", mismatch[3]) else "It"
    example = ' For a line of shell, write ["sh", "-c", "..."].' * (mismatch[3] == "command")
    return f"{subject} must be {wanted}, and not {found}.{example}"
