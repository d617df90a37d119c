"""A container's /etc/hosts, /etc/hostname and /etc/resolv.conf. The provisioner imports this, so it stays light."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from offerd.runtime.supervisor.protocol import Mount
from offerd.runtime.supervisor.system import procfs

_NAMES = ("hosts", "hostname", "resolv.conf")
_LOCAL_HOSTS = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n"
_MACHINE_RESOLVERS = ("/etc/resolv.conf", "/run/systemd/resolve/resolv.conf")


class Dns(Struct, frozen=True):
    """As CNI has it."""

    nameservers: tuple[str, ...] = ()
    domain: str = ""
    search: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


class NetworkView(Struct, frozen=True):
    """What one container sees of the network. The defaults are the machine's own."""

    namespace: str = ""  # The path of the network namespace.
    directory: str = "/etc"  # Has the files of that namespace.
    hostname: str = ""
    extra_hosts: tuple[str, ...] = ()  # Lines for /etc/hosts.
    dns: Dns = Dns()  # Each part that is set replaces that part of /etc/resolv.conf.


def write_for_namespace(directory: Path, hostname: str, addresses: Sequence[str], dns: Sequence[Dns]) -> None:
    """`dns` has the settings of each network. Without a name server among them, the machine's are taken."""
    joined = Dns(
        nameservers=tuple(server for it in dns for server in it.nameservers),
        domain=next((it.domain for it in dns if it.domain), ""),
        search=tuple(domain for it in dns for domain in it.search),
        options=tuple(option for it in dns for option in it.options),
    )
    hosts = _LOCAL_HOSTS + "".join(f"{address} {hostname}\n" for address in addresses or ["127.0.1.1"])
    _write(directory, hosts, hostname, _with_dns("" if joined.nameservers else _reachable_resolvers(), joined))


def mounts_for_host_root(view: NetworkView) -> list[Mount]:
    """A container without an image sees its namespace's files over the machine's, where the machine has them."""
    present = [name for name in _NAMES if Path("/etc", name).exists()] if view.namespace else []
    return [([f"{view.directory}/{name}"], f"/etc/{name}", os.ST_RDONLY) for name in present]


def copy_for_image(view: NetworkView, hostname: str, scratch: Path) -> list[tuple[str, str]]:
    """Make copies that the container may write to, and return the source and the target of each mount."""
    hosts = (_read(f"{view.directory}/hosts") or _LOCAL_HOSTS).splitlines() + list(view.extra_hosts)
    if view.hostname and not any(view.hostname in line.split() for line in hosts):
        hosts.append(f"127.0.1.1 {view.hostname}")  # Many programs do not start unless their host's name resolves.
    resolvers = _with_dns(_read(f"{view.directory}/resolv.conf"), view.dns)
    _write(scratch, "\n".join(hosts) + "\n", hostname, resolvers)
    return [(str(scratch / name), f"/etc/{name}") for name in _NAMES]


def _reachable_resolvers() -> str:
    """Another namespace cannot reach a server on the machine's loopback. systemd-resolved lists those behind it."""
    found = [list(_without_loopback(_read(path))) for path in _MACHINE_RESOLVERS]
    usable = (lines for lines in found if any(line.startswith("nameserver") for line in lines))
    return "\n".join(next(usable, found[0]))


def _without_loopback(resolvers: str) -> Iterator[str]:
    for line in resolvers.splitlines():
        match line.split():
            case "nameserver", address, *_ if address.startswith("127.") or address in ("::1", "0.0.0.0"):
                continue
        yield line


def _with_dns(resolvers: str, dns: Dns) -> str:
    parts = {
        "nameserver": dict.fromkeys(dns.nameservers),
        "domain": [dns.domain] if dns.domain else [],
        "search": [" ".join(dns.search)] if dns.search else [],
        "options": [" ".join(dns.options)] if dns.options else [],
    }
    replaced = tuple(keyword for keyword, values in parts.items() if values)
    kept = [line for line in resolvers.splitlines() if not line.startswith(replaced)]
    added = [f"{keyword} {value}" for keyword, values in parts.items() for value in values]
    return "".join(f"{line}\n" for line in kept + added)


def _read(path: str) -> str:
    return procfs.read(path).decode(errors="replace")


def _write(directory: Path, hosts: str, hostname: str, resolvers: str) -> None:
    for name, content in zip(_NAMES, (hosts, f"{hostname}\n", resolvers), strict=True):
        (directory / name).write_text(content, "utf-8")
        (directory / name).chmod(0o644)  # Whatever the agent's umask.
