"""Judges a daemon's flags, as it reports them or as `--flags_dir` holds them."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from offerd.allocator.plugin import BUILT_IN_NAMES
from offerd.cli.setup.import_check.findings import Finding, Verdict
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import DaemonFlags, FlagError, Given, JsonFlag
from offerd.daemons.flags.loader import F, review
from offerd.daemons.flags.packages import SHARED_FOLDER
from offerd.daemons.flags.sources import Gathered, current_name, gather
from offerd.daemons.master.flags import MasterFlags

_POSIX = "posix/cpu,posix/mem"
_KINDS: tuple[type[DaemonFlags], ...] = (MasterFlags, AgentFlags)


def of_daemon(kind: type[F], reported: Mapping[str, str], place: str) -> tuple[F, list[Finding]]:
    """Judge the answer of `/flags`. That has the defaults too, so flags without effect are not listed."""
    settings = {current_name(name): Given(f"--{name}", text) for name, text in {"work_dir": "/", **reported}.items()}
    found = []
    # What another machine says must not make this one read a file or import a module.
    settings = {name: it for name, it in settings.items() if not _names_file(kind, name, it.text)}
    if (allocator := settings.pop("allocator", None)) and allocator.text not in BUILT_IN_NAMES:
        reason = f"{allocator.text} must be a class in Python; C++ modules cannot be loaded"
        found.append(Finding(Verdict.REFUSED, "setting", "--allocator", place, reason))
    flags, refusals = review(kind, Gathered(settings))
    for name, message in refusals:
        if name in settings and not _is_json(kind, name):  # Mesos shows those in protobuf's text format.
            found.append(Finding(Verdict.REFUSED, "setting", f"--{name}", place, message))
    return flags, [*found, *_differences(flags, place)]


def of_folders(folders: Sequence[Path]) -> Iterator[Finding]:
    """Judge the flags of each daemon that the folders are for, with the variables of this process."""
    for kind in _KINDS:
        own = [it for it in folders if it.name != SHARED_FOLDER and _kind_of(it) is kind]
        if own or all(it.name == SHARED_FOLDER for it in folders):
            yield from _of_flags_dir(kind, [*(it for it in folders if it.name == SHARED_FOLDER), *own])


def packaged_folders() -> list[Path]:
    """The folders of Mesos's packages that this machine has."""
    names = (SHARED_FOLDER, *(name for kind in _KINDS for name in kind.PACKAGE.names))
    return [folder for name in names if (folder := Path("/etc", name)).is_dir()]


def _of_flags_dir(kind: type[DaemonFlags], folders: Sequence[Path]) -> Iterator[Finding]:
    place = str(folders[-1])
    try:
        gathered = gather(kind, [f"--flags_dir={','.join(map(str, folders))}"], os.environ)
    except FlagError as error:
        yield Finding(Verdict.REFUSED, "setting", "--flags_dir", place, str(error))
        return
    flags, refusals = review(kind, gathered)
    for name, message in refusals:
        if name in gathered.settings:  # A required flag may be left to the command line.
            yield Finding(Verdict.REFUSED, "setting", f"--{name}", place, message)
    yield from _differences(flags, place)
    for name in flags.ignored:
        shown = f"--{name}" if kind.knows(name) else name
        yield Finding(Verdict.IGNORED, "setting", shown, place, "it has no effect")


def _kind_of(folder: Path) -> type[DaemonFlags]:
    """By the folder's name, or else by which daemon knows more of its files."""
    files = [current_name(it.name.removeprefix("?").removeprefix("no-")) for it in folder.glob("*")]
    return max(_KINDS, key=lambda kind: (folder.name in kind.PACKAGE.names, sum(map(kind.knows, files))))


def _is_json(kind: type[DaemonFlags], name: str) -> bool:
    return name in kind.declared() and isinstance(kind.declared()[name].parse, JsonFlag)


def _names_file(kind: type[DaemonFlags], name: str, text: str) -> bool:
    """Whether parsing the flag would read a file."""
    flag = kind.declared().get(name)
    return flag is not None and flag.reads_file(text.strip())


def _differences(flags: DaemonFlags, place: str) -> Iterator[Finding]:
    for name, reason in {**flags.differences(), **dict(_other_defaults(flags))}.items():
        yield Finding(Verdict.DIFFERS, "setting", f"--{name}", place, reason)


def _other_defaults(flags: DaemonFlags) -> Iterator[tuple[str, str]]:
    """The flags that Mesos may have left unset, and whose default in offerd is another."""
    if not flags.given.keys() & {"ip", "ip_discovery_command"}:
        yield "ip", "without it, or LIBPROCESS_IP, offerd listens on loopback only"
    credentials = "credentials" if isinstance(flags, MasterFlags) else "http_credentials"
    if credentials not in flags.given:
        yield credentials, "without it, offerd needs --allow_unauthenticated to listen beyond loopback"
    else:
        for name in flags.declared():
            if name.startswith("authenticate_") and not getattr(flags, name):
                yield name, f"with credentials it is on unless you give --no-{name} and --allow_unauthenticated"
    is_reported_default = flags.sources.get("isolation") == "--isolation" and flags.given.get("isolation") == _POSIX
    if isinstance(flags, AgentFlags) and (is_reported_default or "isolation" not in flags.sources):
        yield "isolation", f"offerd enforces tasks' limits, unless you give Mesos's default, {_POSIX}"
