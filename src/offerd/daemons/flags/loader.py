"""Fills a daemon's flags from `--flags_dir`, `MESOS_*` variables and the command line. Each wins over the last."""

import difflib
import textwrap
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from offerd.daemons.flags.common import DaemonFlags, Flag
from offerd.daemons.flags.tls_sources import Settings, from_security_dir, from_ssl_variables
from offerd.model.errors import OfferdError
from offerd.model.parsers import boolean, names
from offerd.store.flag_files import path, read_text
from offerd.store.zookeeper.address import without_credentials

F = TypeVar("F", bound=DaemonFlags)

_VARIABLE_PREFIX = "MESOS_"
_IGNORED_BY_BOTH = frozenset(
    {"external_log_file", "initialize_driver_logging", "log_dir", "logbufsecs", "memory_profiling"}
)
_OLD_NAMES = {
    "allowed_capabilities": "effective_capabilities",
    "authenticate": "authenticate_frameworks",
    "authenticate_http": "authenticate_http_readwrite",
    "executor_secret_key": "jwt_secret_key",
    "user_sorter": "role_sorter",
}


class FlagError(OfferdError):
    """A flag is unknown, missing, malformed or asks for what is not supported."""


def load_flags(kind: type[F], arguments: Sequence[str], environment: Mapping[str, str]) -> F:
    declared = kind.declared()
    known = declared.keys() | kind.IGNORED | kind.REFUSED.keys() | _IGNORED_BY_BOTH
    variables = {
        name: (variable, text)
        for variable, text in environment.items()
        if variable.startswith(_VARIABLE_PREFIX)
        and (name := _current_name(variable.removeprefix(_VARIABLE_PREFIX))) in known
    }
    settings = variables | {name: (f"--{name}", text) for name, text in _split(arguments, declared, known).items()}
    if "flags_dir" in settings:
        settings = _from_folders(names(settings["flags_dir"][1]), declared, known) | settings
    try:
        settings = from_ssl_variables(environment) | settings
        if "security_dir" in settings:
            settings = from_security_dir(settings["security_dir"][1], declared) | settings
    except OfferdError as error:
        raise FlagError(str(error)) from None

    values: dict[str, Any] = {}
    given: dict[str, str] = {}
    ignored = []
    for name, (source, text) in settings.items():
        if name in declared:
            if declared[name].parse is path and not text:  # An empty path is none, as in Mesos.
                continue
            given[name], values[name] = _parse(source, text.strip(), declared[name])
        elif name in kind.REFUSED and text.lower() not in ("", "false", "0"):
            raise FlagError(f"{source} is not supported: {kind.REFUSED[name]}. Remove it to run without.")
        else:
            ignored.append(name)
    for name, spec in declared.items():
        if spec.required and name not in values:
            raise FlagError(f"--{name} is required. {spec.help}")
    return kind(**values, given=given, ignored=tuple(sorted(ignored)))


def describe_flags(kind: type[DaemonFlags]) -> str:
    """Return the list of flags for `--help`."""
    lines = []
    for name, spec in sorted(kind.declared().items(), key=lambda item: (not item[1].required, item[0])):
        usage = f"--[no-]{name}" if spec.parse is boolean else f"--{name}=VALUE"
        note = "  (required)" if spec.required else f"  (default: {spec.default})" if spec.default else ""
        lines += [f"  {usage}{note}", *textwrap.wrap(spec.help, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)]
    return "\n".join(lines)


def _current_name(name: str) -> str:
    name = name.lower().replace("-", "_").replace("slave", "agent")
    return _OLD_NAMES.get(name, name)


def _split(arguments: Sequence[str], declared: Mapping[str, Flag], known: Collection[str]) -> dict[str, str]:
    """Return the text of each flag on the command line, by the flag's current name."""
    texts: dict[str, str] = {}
    rest = deque(arguments)
    while rest:
        argument = rest.popleft()
        if not argument.startswith("--"):
            raise FlagError(f"Unexpected argument {without_credentials(argument)!r}: flags are written --name=value.")
        typed, has_value, text = argument[2:].partition("=")
        name = _current_name(typed.removeprefix("no-"))
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean --{nearest[0]}?" if nearest else "--help lists the flags."
            raise FlagError(f"Unknown flag --{typed}. {hint}")
        if name in texts:
            raise FlagError(f"--{name} is given twice. Keep one.")
        needs_value = name in declared and declared[name].parse is not boolean
        if typed.startswith("no-"):
            if needs_value or has_value:
                raise FlagError(f"--{typed} {'takes no' if has_value else 'gives no'} value: write --{name}=VALUE.")
            text = "false"
        elif not has_value:
            if rest and not rest[0].startswith("--"):
                text = rest.popleft()
            elif needs_value:
                raise FlagError(f"--{name} needs a value: write --{name}=VALUE.")
            else:
                text = "true"
        texts[name] = text
    return texts


def _from_folders(folders: Sequence[str], declared: Mapping[str, Flag], known: Collection[str]) -> Settings:
    """Read `--flags_dir`, as Mesos's packages lay it out.

    A file `name` holds the flag's value, and a file `?name` or `?no-name` switches it. In a folder `name`, such as
    `attributes`, each file is one `key:value` of the flag.
    """
    settings = {}
    for folder in map(path, folders):
        try:
            for entry in sorted(it for it in folder.iterdir() if not it.name.startswith(".")):
                [(name, text)] = _split([_as_argument(entry, declared)], declared, known).items()
                settings[name] = (str(entry), text)
        except OSError as error:
            raise FlagError(f"Cannot read {error.filename} of --flags_dir: {error.strerror}.") from None
        except (ValueError, FlagError) as error:
            raise FlagError(f"Bad {entry} of --flags_dir: {error}") from None
    return settings


def _as_argument(entry: Path, declared: Mapping[str, Flag]) -> str:
    if entry.name.startswith("?"):
        return f"--{entry.name[1:]}"
    if entry.is_dir():
        return f"--{entry.name}=" + ";".join(
            f"{item.name}:{read_text(item).strip()}" for item in sorted(entry.iterdir())
        )
    # The packages keep one file `zk` for both daemons.
    return f"--{'master' if entry.name == 'zk' and 'master' in declared else entry.name}={read_text(entry).strip()}"


def _parse(source: str, text: str, spec: Flag) -> tuple[str, object]:
    """Return the flag's text as it may be shown, and its value."""
    shown = without_credentials(text)
    # A file or a variable may hold a secret that was meant for another flag. The command line is no secret to anyone.
    may_quote = not spec.is_secret and (source.startswith("--") or (text.startswith("file://") and "\n" not in text))
    typed = f"{source}={textwrap.shorten(shown, 200) if len(shown) > 200 else shown!r}" if may_quote else source
    if text.encode(errors="replace").decode() != text:
        raise FlagError(f"Bad {source}: it is not UTF-8 text.")
    try:
        if text.startswith("file://") and spec.parse is not path:
            text = read_text(path(text)).strip()
        value = spec.parse(text)
    except OSError as error:
        raise FlagError(f"Cannot read {typed}: {error.strerror}.") from None
    except RecursionError:
        raise FlagError(f"Bad {source}: it is nested too deeply.") from None
    except (ValueError, OfferdError) as error:
        raise FlagError(f"Bad {typed}: {str(error).rstrip('.')}.") from None
    if spec.is_secret:
        return "(hidden)", value
    return (str(value).lower() if spec.parse is boolean else without_credentials(text)), value
