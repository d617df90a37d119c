"""Turns a seccomp profile, in the format that Docker, Podman and Mesos share, into the filter of the OCI's spec."""

import os
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct

from offerd.runtime.provisioner.request import ProvisionError

# By `uname -m`: libseccomp's name for the architecture, and Go's, which conditions use.
_ARCHITECTURES = {
    "x86_64": ("X86_64", "amd64"),
    "i686": ("X86", "x86"),
    "aarch64": ("AARCH64", "arm64"),
    "armv7l": ("ARM", "arm"),
}


class _Condition(Struct, rename="camel"):
    arches: list[str] | None = None
    caps: list[str] | None = None
    min_kernel: str = ""

    def tests(self, architecture: str, capabilities: Collection[str]) -> list[bool]:
        results = [name in capabilities for name in self.caps or ()]
        if self.arches:
            results.append(architecture in self.arches)
        if self.min_kernel:
            results.append(_version(os.uname().release) >= _version(self.min_kernel))
        return results


class _Rule(Struct, rename="camel"):
    action: str
    names: list[str] | None = None
    name: str = ""
    args: list[dict[str, int | str]] | None = None
    errno_ret: int | None = None
    includes: _Condition = msgspec.field(default_factory=_Condition)
    excludes: _Condition = msgspec.field(default_factory=_Condition)


class _Family(Struct, rename="camel"):
    architecture: str
    sub_architectures: list[str] | None = None


class _Profile(Struct, rename="camel"):
    default_action: str
    default_errno_ret: int | None = None
    architectures: list[str] | None = None
    arch_map: list[_Family] | None = None
    syscalls: list[_Rule] | None = None


def filter_of(path: str, capabilities: Collection[str]) -> dict[str, object]:
    """Some of a profile's rules depend on the container's `capabilities`, which are named with `CAP_`."""
    try:
        profile = msgspec.json.decode(Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf"), type=_Profile)
    except msgspec.DecodeError as error:
        raise ProvisionError(f"{path} is not a seccomp profile: {error}") from None
    machine = os.uname().machine
    native, architecture = _ARCHITECTURES.get(machine, (machine.upper(), machine))
    families = [it for it in profile.arch_map or () if it.architecture == f"SCMP_ARCH_{native}"]
    related = [name for it in families for name in (it.architecture, *(it.sub_architectures or ()))]
    return {
        "defaultAction": profile.default_action,
        "defaultErrnoRet": profile.default_errno_ret,
        "architectures": profile.architectures or related,
        "syscalls": [
            {"names": it.names or [it.name], "action": it.action, "args": it.args, "errnoRet": it.errno_ret}
            for it in profile.syscalls or ()
            if all(it.includes.tests(architecture, capabilities))
            and not any(it.excludes.tests(architecture, capabilities))
        ],
    }


def _version(release: str) -> list[int]:
    return [int(it) for it in release.partition("-")[0].split(".")[:2] if it.isdigit()]
