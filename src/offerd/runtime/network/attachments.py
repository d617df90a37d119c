"""Attaches a container's namespace to its networks, and detaches it. Both block, and raise `HostError` or `OSError`.

WORK_DIR/networks/KEY has the namespace's files for /etc, and a record of it. The record is on disk before a plug-in
runs, and has the plug-ins' whole configuration. So any later process can detach the container, also after a reboot,
and whatever has become of the operator's files.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from offerd.agent.host import HostError
from offerd.model.errors import ConflictError
from offerd.runtime.filesystem.paths import CONTAINER_KEY
from offerd.runtime.filesystem.trees import remove_tree
from offerd.runtime.network import cni, configs, etc_files, namespace
from offerd.runtime.network.cni import Json
from offerd.runtime.network.namespace import Keeper
from offerd.runtime.network.options import WantedNetwork, addresses_in
from offerd.runtime.network.settings import NetworkSettings
from offerd.runtime.supervisor.system import linux
from offerd.wire.proto import mesos_pb2 as pb

VERSION = 1
RECORD_FILE = "record.json"
LOCK_POLL_SECONDS = 0.02


class Attachment(msgspec.Struct):
    interface: str
    info: bytes  # The `NetworkInfo` for status updates.
    plugins: list[Json]  # Those that may have something to undo.
    result: Json | None = None  # That of the last plug-in that has run.
    is_complete: bool = False


class Record(msgspec.Struct):
    version: int
    keeper: Keeper
    hostname: str
    host_ports: list[int]
    plugins_dirs: str
    attachments: list[Attachment]
    is_complete: bool = False


class _Versioned(msgspec.Struct):
    version: int


def directories(root: Path) -> list[Path]:
    """Whatever else is in the root is somebody else's."""
    return [path for path in root.glob("*") if CONTAINER_KEY.fullmatch(path.name)]


def read(directory: Path) -> Record | None:
    """Without a record, no plug-in has run. Raises `ConflictError` for the record of a newer release."""
    try:
        content = (directory / RECORD_FILE).read_bytes()
        if msgspec.json.decode(content, type=_Versioned).version > VERSION:
            raise ConflictError(f"{directory} was written by a newer offerd. Upgrade, or use an empty --work_dir.")
        return msgspec.json.decode(content, type=Record)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def attach(directory: Path, wanted: Sequence[WantedNetwork], hostname: str, settings: NetworkSettings) -> Record:
    """After a failure, too, the caller must call `detach`."""
    attachments = []
    for index, network in enumerate(wanted):
        with _joining(network):
            plugins = configs.plugins_for(network, settings)
        attachments.append(Attachment(f"eth{index}", _reported(network, []), plugins))
    host_ports = [port.host_port for network in wanted for port in network.ports]
    directory.mkdir(mode=0o700)
    with _locked(directory) as lock:
        with namespace.created(directory.name) as keeper:
            record = Record(VERSION, keeper, hostname, host_ports, settings.plugins_dirs, attachments)
            _save(directory, record)
        addresses, dns = [], []
        for network, attachment in zip(wanted, attachments, strict=True):
            with _joining(network):
                result = _add(directory, record, attachment, lock)
                addresses += (given := _given_addresses(network, result))
            attachment.info = _reported(network, given)
            default_dns = settings.dns.of(network.dns_mode, network.info.name)
            dns.append(result.dns if result.dns and result.dns.nameservers else default_dns)
        etc_files.write_for_namespace(directory, hostname, addresses, dns)
        record.is_complete = True
        _save(directory, record)
    return record


def detach(directory: Path) -> None:
    """The namespace goes in any case. If a plug-in fails, the record stays for another try."""
    if not directory.exists():
        return
    with _locked(directory) as lock:
        if record := read(directory):
            failures = []
            for attachment in reversed(record.attachments):
                try:
                    _delete(directory, record, attachment, lock)
                except (HostError, OSError) as error:
                    failures.append(error)
            record.keeper.end()
            if failures:
                record.is_complete = False
                _save(directory, record)
                raise failures[0]
        with contextlib.suppress(OSError):  # The next clean-up finds what is left.
            remove_tree(directory)


def _add(directory: Path, record: Record, attachment: Attachment, lock: int) -> cni.Result:
    call = cni.Invocation(record.plugins_dirs, directory.name, record.keeper.path, attachment.interface, lock)
    for plugin in attachment.plugins:
        earlier, attachment.result = attachment.result, call.add(plugin, attachment.result)
        attachment.is_complete = plugin is attachment.plugins[-1]
        if attachment.result != earlier:  # A later plug-in needs the result to undo its own work.
            _save(directory, record)
    return cni.result_of(attachment.result)


def _delete(directory: Path, record: Record, attachment: Attachment, lock: int) -> None:
    """A plug-in that has succeeded is not run again, since the address in its result may be another's by then."""
    call = cni.Invocation(record.plugins_dirs, directory.name, record.keeper.path, attachment.interface, lock)
    while attachment.plugins:
        plugin = attachment.plugins[-1]
        try:
            with _namespace_for(call, plugin, attachment.result) as path:
                call._replace(namespace=path).delete(plugin, attachment.result)
        except (HostError, OSError):
            if attachment.is_complete:  # Otherwise the fault that failed the launch would fail every try.
                raise
        attachment.plugins.pop()


@contextlib.contextmanager
def _namespace_for(call: cni.Invocation, plugin: Json, result: Json | None) -> Iterator[str]:
    """`bridge` and `ptp` remove their masquerading rules only if they find the container's interface and addresses.

    So if the namespace is gone, they are shown a new one that has those.
    """
    has_rules = plugin["type"] in ("bridge", "ptp") and plugin.get("ipMasq") and result
    if call.namespace or not has_rules or not (ip := shutil.which("ip", path=cni.search_path())):
        yield call.namespace
        return
    commands = [f"link add {call.interface} type veth peer name peer"]
    commands += [f"address add {address} dev {call.interface}" for address in cni.result_of(result).addresses()]
    with namespace.created(call.container_id) as keeper:
        with namespace.entered(keeper.path):
            subprocess.run([ip, "-batch", "-"], input="\n".join(commands).encode(), capture_output=True, check=False)
        yield keeper.path
    keeper.end()


def _given_addresses(network: WantedNetwork, result: cni.Result) -> list[str]:
    given = [address.partition("/")[0] for address in result.addresses()]
    if missing := [address for address in addresses_in(network.info) if address not in given]:
        raise HostError(f"its plug-ins did not give the address {missing[0]}, which the container asks for")
    return given


def _reported(network: WantedNetwork, addresses: Sequence[str]) -> bytes:
    info = pb.NetworkInfo()
    info.CopyFrom(network.info)
    del info.ip_addresses[:], info.port_mappings[:]
    for address in addresses:
        info.ip_addresses.add(ip_address=address, protocol=info.IPv6 if ":" in address else info.IPv4)
    for port in network.ports:
        info.port_mappings.add(host_port=port.host_port, container_port=port.container_port, protocol=port.protocol)
    return info.SerializePartialToString()


@contextlib.contextmanager
def _joining(network: WantedNetwork) -> Iterator[None]:
    try:
        yield
    except (HostError, OSError) as error:
        raise HostError(f"cannot join the network {network.info.name[:80]!r}: {error}") from None


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[int]:
    """Wait for the plug-in that a crashed agent has left running, but no longer than that agent would have."""
    deadline = time.monotonic() + cni.TIMEOUT_SECONDS
    with linux.closing(os.open(directory, os.O_DIRECTORY)) as lock:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(LOCK_POLL_SECONDS)
        yield lock


def _save(directory: Path, record: Record) -> None:
    """The record is synced, since leases of addresses may outlast a power cut."""
    with (draft := directory / "draft").open("wb") as file:
        file.write(msgspec.json.encode(record))
        file.flush()
        os.fsync(file)
    draft.replace(directory / RECORD_FILE)
