"""Reads `--flags_dir` by the rules of `mesos-init-wrapper`, the script that starts the daemons of Mesos's packages.

    /etc/mesos/zk                    ZooKeeper's address, for both daemons. No other file there is a flag.
    /etc/default/mesos               Shell scripts that set variables: `MESOS_*`, and a few short ones such as `IP`.
    /etc/default/mesos-slave
    /etc/mesos-slave/port            One flag. `?quiet` and `?no-quiet` are switches.
    /etc/mesos-slave/attributes/rack One item of `--attributes`, and likewise for `--resources`.

The folders are known by their names, and may be anywhere. A folder of any other name is read as `mesos-slave` is.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from offerd.daemons.flags.common import FlagError, Given, Package
from offerd.store.flag_files import read_text

SCRIPT_SECONDS = 60
SHARED_FOLDER = "mesos"
_LEFT_BY_UPGRADES = (".dpkg-dist", ".rpmnew")
_ITEM_FOLDERS = ("attributes", "resources")
_SET_BY_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")
_SOURCE = 'set -aeu; . "$0" >&2; exec /usr/bin/env -0'


class Packaged(NamedTuple):
    arguments: list[Given]  # Each text is an argument such as `--port=5051`. A later one wins.
    exported: dict[str, Given]  # The variables that the scripts set.
    unread: dict[str, str]  # The paths of what the wrapper passes over, by name.


def read_folders(folders: Sequence[Path], package: Package, environment: Mapping[str, str]) -> Packaged:
    found = Packaged([], {}, {})
    try:
        for folder in (it for it in folders if it.name == SHARED_FOLDER):
            found.unread.update((it.name, str(it)) for it in _entries(folder) if it.name != "zk")
            if (file := folder / "zk").exists() and (address := _read(file).strip()):
                found.arguments.append(Given(str(file), f"--{package.zk_flag}={address}"))
        if named := next((it for it in folders if it.name in (SHARED_FOLDER, *package.names)), None):
            _read_defaults(named, package, environment, found)
        for folder in (it for it in folders if it.name != SHARED_FOLDER):
            found.arguments.extend(_arguments(folder, package))
    except OSError as error:
        raise FlagError(f"Cannot read {error.filename} of --flags_dir: {error.strerror}.") from None
    return found


def _entries(folder: Path) -> list[Path]:
    return sorted(it for it in folder.iterdir() if not it.name.startswith(".") and it.suffix not in _LEFT_BY_UPGRADES)


def _read(file: Path) -> str:
    try:
        return read_text(file)
    except ValueError as error:
        raise FlagError(f"Bad {file} of --flags_dir: {error}.") from None


def _arguments(folder: Path, package: Package) -> Iterator[Given]:
    for entry in _entries(folder):
        if not entry.is_dir():
            if not entry.name.startswith("?"):
                yield Given(
                    str(entry), f"--{package.zk_flag if entry.name == 'zk' else entry.name}={_read(entry).strip()}"
                )
            elif entry.name != "?no-logger":  # That one only keeps the wrapper from sending the log to syslog.
                yield Given(str(entry), f"--{entry.name[1:]}")
        elif entry.name in _ITEM_FOLDERS:
            items = [f"{it.name}:{text}" for it in _entries(entry) if it.is_file() and (text := _read(it).strip())]
            if items:
                yield Given(str(entry), f"--{entry.name}={';'.join(items)}")


def _read_defaults(folder: Path, package: Package, environment: Mapping[str, str], found: Packaged) -> None:
    variables = dict(environment)
    for name in (SHARED_FOLDER, *package.names):
        if (script := folder.parent / "default" / name).is_file():
            if script.stat().st_uid not in (0, os.geteuid(), folder.stat().st_uid):
                raise FlagError(f"{script} would be run as a script, but belongs to another user than {folder} does.")
            for variable, text in _source(script, variables).items():
                if variable not in _SET_BY_THE_SHELL and variables.get(variable) != text:
                    found.exported[variable] = Given(f"{variable} in {script}", text)
                    variables[variable] = text
    for variable, flag in package.variables.items():
        if variable in found.exported:  # Even `ZK=`, for a master alone, overrides the file `zk`.
            found.arguments[:] = [it for it in found.arguments if not it.text.startswith(f"--{flag}=")]
        if text := variables.get(variable, ""):
            source = found.exported[variable].source if variable in found.exported else variable
            found.arguments.append(Given(source, f"--{flag}={text}"))


def _source(script: Path, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the environment after the script. It takes a shell: the packages' own say ZK=`cat /etc/mesos/zk`."""
    # The text goes through a pipe, so that the shell sees no byte-order mark and no carriage returns.
    command = [shutil.which("bash") or "/bin/sh", "-c", _SOURCE, "/dev/stdin"]
    text = _read(script).encode()
    try:
        done = subprocess.run(command, input=text, env=variables, capture_output=True, timeout=SCRIPT_SECONDS)
    except subprocess.TimeoutExpired:
        raise FlagError(f"{script} did not end within {SCRIPT_SECONDS} s.") from None
    if done.returncode:  # The shell's own message may quote a secret.
        where = f" at line {line[1].decode()}" if (line := re.search(rb"line (\d+):", done.stderr)) else ""
        raise FlagError(f"{script} failed{where}, with status {done.returncode}. To see why, run: bash -eu {script}")
    return dict(os.fsdecode(item).partition("=")[::2] for item in done.stdout.split(b"\0") if item)
