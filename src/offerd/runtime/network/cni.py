"""Runs one CNI plug-in, and reads its result in any version of the specification. Failures raise `HostError`."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from offerd.agent.host import HostError
from offerd.runtime.network.etc_files import Dns

Json = dict[str, Any]

TIMEOUT_SECONDS = 60.0
RUNS_AT_ONCE = 4  # So many containers join one network at once, and as many leave it.
MAX_ERROR_LENGTH = 500
# On their first run these make chains that all containers share, and two runs at once would both make them.
_SHARED_CHAINS = {"portmap": threading.Lock(), "firewall": threading.Lock()}


class _Address(msgspec.Struct):
    address: str = ""
    ip: str = ""  # The name of `address` before version 0.3.0.
    interface: int | None = None


class _Interface(msgspec.Struct):
    sandbox: str = ""  # Empty for an interface of the machine.


class Result(msgspec.Struct):
    ips: list[_Address] | None = None
    ip4: _Address | None = None
    ip6: _Address | None = None
    interfaces: list[_Interface] | None = None
    dns: Dns | None = None

    def addresses(self) -> Iterator[str]:
        """The container's addresses, each with the length of its prefix."""
        outside = [index for index, it in enumerate(self.interfaces or ()) if not it.sandbox]
        for found in (*(self.ips or ()), self.ip4, self.ip6):
            if found and found.interface not in outside:
                yield found.address or found.ip


def result_of(output: Json | None) -> Result:
    try:
        return msgspec.convert(output or {}, Result)
    except msgspec.ValidationError as error:
        raise HostError(f"a CNI plug-in gave a result that cannot be read: {error}") from None


def find(plugin: str, plugins_dirs: str) -> str:
    if "/" in plugin or not (program := shutil.which(plugin, path=plugins_dirs)):
        raise HostError(
            f"the CNI plug-in '{plugin}' is not in {plugins_dirs}. Install containernetworking-plugins and iptables on "
            "the agent, or add the plug-in's directory to --network_cni_plugins_dir"
        )
    return program


def search_path() -> str:
    """The plug-ins run iptables, which is not on every user's PATH."""
    return f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"


class Invocation(NamedTuple):
    """One interface of one container."""

    plugins_dirs: str
    container_id: str
    namespace: str  # Empty if it is gone.
    interface: str
    lock: int  # The plug-in inherits this, so the lock lasts while a plug-in of a crashed agent still runs.

    def add(self, config: Json, previous: Json | None) -> Json | None:
        with _SHARED_CHAINS.get(config["type"], contextlib.nullcontext()):
            output = self._run("ADD", config, previous)
        try:
            return msgspec.json.decode(output, type=Json) if output.strip() else previous
        except msgspec.DecodeError as error:
            raise HostError(f"the CNI plug-in '{config['type']}' did not answer in JSON: {error}") from None

    def delete(self, config: Json, previous: Json | None) -> None:
        self._run("DEL", config, previous)

    def _run(self, command: str, config: Json, previous: Json | None) -> bytes:
        variables = {
            "PATH": search_path(),
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": self.container_id,
            "CNI_NETNS": self.namespace,
            "CNI_IFNAME": self.interface,
            "CNI_PATH": self.plugins_dirs,
        }
        program, pipe = find(config["type"], self.plugins_dirs), subprocess.PIPE
        request = msgspec.json.encode(config | {"prevResult": previous} if previous else config)
        with subprocess.Popen(
            [program], stdin=pipe, stdout=pipe, stderr=pipe, env=variables, pass_fds=[self.lock], start_new_session=True
        ) as plugin:
            try:
                output, errors = plugin.communicate(request, TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(plugin.pid, signal.SIGKILL)
                raise HostError(f"the CNI plug-in '{config['type']}' took over {TIMEOUT_SECONDS:.0f} seconds") from None
        if plugin.returncode:
            cause = " ".join(_cause(output or errors).split())[:MAX_ERROR_LENGTH] or f"status {plugin.returncode}"
            raise HostError(f"the CNI plug-in '{config['type']}' failed: {cause}")
        return output


def _cause(output: bytes) -> str:
    with contextlib.suppress(msgspec.DecodeError, KeyError):
        error = msgspec.json.decode(output, type=Json)
        return f"{error['msg']} {error.get('details', '')}"
    return output.decode(errors="replace")
