"""Finds the text of each flag. The command line wins over `--flags_dir`, and that over variables, as in Mesos."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from offerd.daemons.flags.common import DaemonFlags, FlagError, Given, Settings
from offerd.daemons.flags.packages import read_folders
from offerd.daemons.flags.tls_sources import from_security_dir, from_ssl_variables
from offerd.model.errors import InvalidError
from offerd.model.parsers import boolean, names
from offerd.store.flag_files import path
from offerd.store.zookeeper.address import without_credentials

NATIVE_LIBRARY_VARIABLES = ("MESOS_NATIVE_JAVA_LIBRARY", "MESOS_NATIVE_LIBRARY")  # The agent passes these to tasks.
_PREFIXES = ("MESOS_", "LIBPROCESS_", "GLOG_")
# LIBPROCESS_PORT is not here, since Mesos's daemons overwrite it with --port.
_LIBPROCESS_FLAGS = ("ip", "advertise_ip", "advertise_port", "require_peer_address_ip_match")
_OLD_NAMES = {
    "allowed_capabilities": "effective_capabilities",
    "authenticate": "authenticate_frameworks",
    "authenticate_http": "authenticate_http_readwrite",
    "executor_secret_key": "jwt_secret_key",
    "user_sorter": "role_sorter",
}


class Gathered(NamedTuple):
    settings: Settings  # A name from the command line or from a folder may be one that no flag has.
    unused: Sequence[str] = ()  # Variables and files that look like settings, and give no flag.
    exported: Mapping[str, str] = {}  # What the scripts beside `--flags_dir` add to the daemon's environment.


def gather(kind: type[DaemonFlags], arguments: Sequence[str], environment: Mapping[str, str]) -> Gathered:
    typed = _split(kind, arguments)
    variables = {name: Given(name, text) for name, text in environment.items()}
    folders = (_from_variables(kind, variables) | typed).get("flags_dir")
    packaged = read_folders([*map(path, names(folders.text))] if folders else [], kind.PACKAGE, environment)
    variables |= packaged.exported
    settings = _from_variables(kind, variables)
    used = {it.source for it in settings.values()}
    for source, argument in packaged.arguments:
        try:
            settings |= {name: Given(source, it.text) for name, it in _split(kind, [argument]).items()}
        except FlagError as error:
            raise FlagError(f"Bad {source} of --flags_dir: {error}") from None
    try:
        from_ssl, used_for_ssl = from_ssl_variables({name: it.text for name, it in variables.items()})
        settings = from_ssl | settings | typed
        if "security_dir" in settings:
            settings = from_security_dir(settings["security_dir"].text, kind.declared()) | settings
    except InvalidError as error:
        raise FlagError(str(error)) from None
    unused = [
        it.source
        for name, it in variables.items()
        if name.startswith(_PREFIXES) or (name == "ULIMIT" and name in packaged.exported)
        if it.source not in used and name not in (*used_for_ssl, *NATIVE_LIBRARY_VARIABLES)
    ]
    unused += (file for name, file in packaged.unread.items() if kind.knows(name) and name not in settings)
    return Gathered(settings, unused, {name: it.text for name, it in packaged.exported.items()})


def current_name(name: str) -> str:
    name = name.lower().replace("-", "_").replace("slave", "agent")
    return _OLD_NAMES.get(name, name)


def _from_variables(kind: type[DaemonFlags], variables: Settings) -> Settings:
    settings = {name: it for name in _LIBPROCESS_FLAGS if (it := variables.get(f"LIBPROCESS_{name.upper()}"))}
    for variable, given in variables.items():
        if variable.startswith("MESOS_") and kind.knows(name := current_name(variable.removeprefix("MESOS_"))):
            settings[name] = given
    return settings


def _split(kind: type[DaemonFlags], arguments: Sequence[str]) -> Settings:
    settings: Settings = {}
    declared, rest = kind.declared(), deque(arguments)
    while rest:
        argument = rest.popleft()
        if not argument.startswith("--"):
            raise FlagError(f"Unexpected argument {without_credentials(argument)!r}: flags are written --name=value.")
        typed, has_value, text = argument[2:].partition("=")
        name = current_name(typed.removeprefix("no-"))
        if name in settings:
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
        settings[name] = Given(f"--{name if kind.knows(name) else typed}", text)
    return settings
