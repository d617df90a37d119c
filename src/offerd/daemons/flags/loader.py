"""Parses the texts of a daemon's flags, and judges those that offerd lacks."""

import difflib
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from offerd.daemons.flags.common import DaemonFlags, Flag, FlagError, Given
from offerd.daemons.flags.sources import Gathered, gather
from offerd.daemons.flags.unsupported import Outcome
from offerd.model.errors import OfferdError
from offerd.model.parsers import boolean
from offerd.store.flag_files import is_plainly_a_path, path, read_text
from offerd.store.zookeeper.address import without_credentials

F = TypeVar("F", bound=DaemonFlags)


class Refusal(NamedTuple):
    flag: str
    message: str


def load_flags(kind: type[F], arguments: Sequence[str], environment: Mapping[str, str]) -> F:
    flags, refusals = review(kind, gather(kind, arguments, environment))
    if refusals:
        raise FlagError(refusals[0].message)
    return flags


def review(kind: type[F], gathered: Gathered) -> tuple[F, list[Refusal]]:
    """Return the flags, and every reason for which the daemon would not start. A refused flag is left unset."""
    values: dict[str, Any] = {}
    given: dict[str, str] = {}
    declared, ignored, lacking, refusals = kind.declared(), list(gathered.unused), {}, []
    for name, setting in gathered.settings.items():
        try:
            if name not in declared:
                if reason := _judge(kind, name, setting):
                    lacking[name] = reason
                else:
                    ignored.append(name)
            elif setting.text or declared[name].parse is not path:  # An empty path is none, as in Mesos.
                given[name], values[name] = _parse(setting, declared[name])
        except FlagError as error:
            refusals.append(Refusal(name, str(error)))
    for name, spec in declared.items():
        if spec.required and name not in values:
            values[name] = None
            if all(it.flag != name for it in refusals):
                refusals.append(Refusal(name, f"--{name} is required. {spec.help}"))
    values |= {"given": given, "ignored": tuple(sorted(ignored)), "lacking": lacking, "exported": gathered.exported}
    return kind(**values, sources={name: it.source for name, it in gathered.settings.items()}), refusals


def with_sources(flags: DaemonFlags, error: OfferdError) -> str:
    """Return the error's message, and say where the flags that it names were set, if not on the command line."""
    named = re.findall(r"--(\w+)", str(error))
    sources = {f"--{name}": source for name, source in flags.sources.items() if name in named}
    notes = "; ".join(f"{flag} is set by {source}" for flag, source in sources.items() if source != flag)
    return f"{error} ({notes}.)" if notes else str(error)


def describe_flags(kind: type[DaemonFlags]) -> str:
    """Return the list of flags for `--help`."""
    lines = []
    for name, spec in sorted(kind.declared().items(), key=lambda item: (not item[1].required, item[0])):
        usage = f"--[no-]{name}" if spec.parse is boolean else f"--{name}=VALUE"
        note = "  (required)" if spec.required else f"  (default: {spec.default})" if spec.default else ""
        lines += [f"  {usage}{note}", *textwrap.wrap(spec.help, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)]
    return "\n".join(lines)


def _judge(kind: type[DaemonFlags], name: str, setting: Given) -> str:
    """For a flag that offerd lacks, return how offerd differs from what it asks, if that matters."""
    if not (lack := kind.UNSUPPORTED.get(name)):
        nearest = difflib.get_close_matches(name, [*kind.declared(), *kind.UNSUPPORTED], n=1)
        hint = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
        raise FlagError(f"Unknown flag {setting.source}. {hint}")
    outcome = lack.outcome_of(setting.text)
    if outcome is Outcome.REFUSED:
        raise FlagError(f"{setting.source} is not supported: {lack.reason}. Remove it to run without.")
    return lack.reason if outcome is Outcome.DIFFERS else ""


def _parse(setting: Given, spec: Flag) -> tuple[str, object]:
    """Return the flag's text as it may be shown, and its value."""
    text, described = setting.text.strip(), _describe(setting, spec)
    if text.encode(errors="replace").decode() != text:
        raise FlagError(f"Bad {setting.source}: it is not UTF-8 text.")
    try:
        if text.startswith("file://") and spec.parse is not path:
            text = read_text(path(text)).strip()
        value = spec.parse(text or "true" if spec.parse is boolean else text)  # In Mesos, an empty switch is on.
    except OSError as error:
        raise FlagError(f"Cannot read {described}: {error.strerror}.") from None
    except RecursionError:
        raise FlagError(f"Bad {described}: it is nested too deeply.") from None
    except (ValueError, OfferdError) as error:
        raise FlagError(f"Bad {described}: {str(error).rstrip('.')}.") from None
    if spec.is_secret:
        return "(hidden)", value
    return (str(value).lower() if spec.parse is boolean else without_credentials(text)), value


def _describe(setting: Given, spec: Flag) -> str:
    """Name a flag in an error. A file or a variable may hold a secret, so of those only a path is quoted."""
    source, text = setting.source, setting.text.strip()
    is_path = spec.reads_file(text) and is_plainly_a_path(Path(text.removeprefix("file://")))
    if not (is_path or (source.startswith("--") and not spec.is_secret)):
        return source
    shown = without_credentials(text)
    return f"{source}={textwrap.shorten(shown, 200) if len(shown) > 200 else shown!r}"
