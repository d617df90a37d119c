"""What a `ContainerInfo` asks of the network, in Mesos's fields or in Docker's. Bad input raises `HostError`."""

import ipaddress
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from offerd.agent.host import HostError
from offerd.agent.probing import LAST_PORT
from offerd.runtime.network.etc_files import Dns, NetworkView
from offerd.wire.proto import mesos_pb2 as pb

HOST, BRIDGE, NONE = "host", "bridge", "none"
NETWORK_PARAMETERS = {"net", "network", "publish", "p", "ip", "ip6"}  # Those of `docker run` that are read here.
NETWORK_PARAMETERS |= {"hostname", "h", "add-host", "dns", "dns-search", "dns-opt", "dns-option"}
MAX_NETWORKS = 16
MAX_PORT_MAPPINGS = 256  # Each takes the plug-in several runs of iptables.
_PROTOCOLS = ("tcp", "udp", "sctp")
_HOSTNAME = re.compile(r"[!-~]{1,64}")
_WORD = re.compile(r"[!-~]+")
_RANGE = r"([0-9]{1,5})(?:-([0-9]{1,5}))?"
_PUBLISH = re.compile(rf"(?:\[?([0-9a-fA-F:.]+?)\]?:)?{_RANGE}:{_RANGE}(?:/(\w+))?")


class PortMapping(NamedTuple):
    host_port: int
    container_port: int
    protocol: str
    host_ip: str = ""  # Empty for all addresses of the machine.


class WantedNetwork(NamedTuple):
    info: pb.NetworkInfo  # Has the network's name.
    ports: list[PortMapping]
    dns_mode: str  # Its `network_mode` in --default_container_dns.


def networks_of(container: pb.ContainerInfo) -> list[WantedNetwork] | None:
    """Returns None if the container needs no namespace of its own, and an empty list for one with only loopback."""
    is_docker = container.type == pb.ContainerInfo.DOCKER
    wanted = [_docker_network(container)] if is_docker else list(map(_mesos_network, container.network_infos))
    for network in wanted:
        if network.info.name in ("", HOST, NONE) and (network.ports or addresses_in(network.info)):
            raise HostError(
                f"port mappings and addresses need a network such as '{BRIDGE}', and not '{network.info.name or HOST}'"
            )
    wanted = [network for network in wanted if network.info.name]
    names = [network.info.name for network in wanted]
    if names in ([], [HOST]):
        return None
    if names == [NONE]:
        return []
    if len(names) > MAX_NETWORKS or len({*names} - {HOST, NONE}) < len(names):
        raise HostError(
            f"a container may join up to {MAX_NETWORKS} networks, each once, and '{HOST}' or '{NONE}' alone"
        )
    return wanted


def check_ports(wanted: Iterable[WantedNetwork], resources: Iterable[pb.Resource]) -> None:
    """A mapping takes the port from whatever else listens on it, so the port must be the container's own."""
    ports = [port for network in wanted for port in network.ports]
    if len(ports) > MAX_PORT_MAPPINGS:
        raise HostError(f"a container may have up to {MAX_PORT_MAPPINGS} port mappings, and this has {len(ports)}")
    allocated = [
        (it.begin, it.end) for resource in resources if resource.name == "ports" for it in resource.ranges.range
    ]
    uses = Counter(port._replace(container_port=0) for port in ports)
    for port, count in uses.items():
        if not any(first <= port.host_port <= last for first, last in allocated):
            raise HostError(f"Port [{port.host_port}] not included in resources; a mapped host port must be in `ports`")
        if count > 1:
            raise HostError(f"the host port {port.host_port}/{port.protocol} is mapped twice")


def addresses_in(info: pb.NetworkInfo) -> list[str]:
    return [_address(it.ip_address) for it in info.ip_addresses if it.ip_address]


def hostname_of(container: pb.ContainerInfo) -> str:
    *_, hostname = container.hostname, *_parameters(container, "hostname", "h")
    if hostname and not _HOSTNAME.fullmatch(hostname):
        raise HostError(f"the hostname {hostname[:80]!r} must have up to 64 ASCII characters, and no space")
    return hostname


def view_of(container: pb.ContainerInfo, namespace: NetworkView) -> NetworkView:
    """Lay the options of a container with an image over what its namespace has."""
    dns = Dns(
        nameservers=tuple(map(_address, _parameters(container, "dns"))),
        search=tuple(map(_word, _parameters(container, "dns-search"))),
        options=tuple(map(_word, _parameters(container, "dns-opt", "dns-option"))),
    )
    hosts = tuple(map(_hosts_line, _parameters(container, "add-host")))
    return NetworkView(
        namespace.namespace, namespace.directory, hostname_of(container) or namespace.hostname, hosts, dns
    )


def _mesos_network(info: pb.NetworkInfo) -> WantedNetwork:
    return WantedNetwork(info, list(_mappings(info.port_mappings)), "CNI")


def _docker_network(container: pb.ContainerInfo) -> WantedNetwork:
    docker, infos = container.docker, container.network_infos
    info = pb.NetworkInfo()
    if docker.network == docker.USER and not (len(infos) == 1 and infos[0].name):
        raise HostError("the Docker network USER needs exactly one entry in network_infos, with the network's name")
    if infos and docker.network in (docker.BRIDGE, docker.USER):
        info.CopyFrom(infos[0])
    mode = info.name if docker.network == docker.USER else docker.Network.Name(docker.network).lower()
    *_, name = mode, *_parameters(container, "net", "network")
    info.name = BRIDGE if name == "default" else name
    for address in _parameters(container, "ip", "ip6"):
        info.ip_addresses.add(ip_address=address)
    published = (port for text in _parameters(container, "publish", "p") for port in _published(text))
    # A framework may list a mapping in both places.
    ports = dict.fromkeys([*_mappings(docker.port_mappings), *_mappings(info.port_mappings), *published])
    return WantedNetwork(info, list(ports), "BRIDGE" if info.name == BRIDGE else "USER")


def _mappings(
    mappings: Iterable[pb.NetworkInfo.PortMapping | pb.ContainerInfo.DockerInfo.PortMapping],
) -> Iterator[PortMapping]:
    for it in mappings:
        yield from (_mapping(it.host_port, it.container_port, protocol) for protocol in it.protocol.split(","))


def _published(text: str) -> Iterator[PortMapping]:
    if not (found := _PUBLISH.fullmatch(text)):
        raise HostError(f"the parameter publish={text[:80]!r} must be [ADDRESS:]HOST_PORT:PORT[/PROTOCOL]")
    address, host_first, host_last, first, last, protocol = found.groups("")
    outer, inner = range(int(host_first), int(host_last or host_first) + 1), range(int(first), int(last or first) + 1)
    if not 0 < len(outer) == len(inner) <= MAX_PORT_MAPPINGS:
        raise HostError(f"the ranges in publish={text!r} must be of one length, up to {MAX_PORT_MAPPINGS}")
    host_ip = "" if address in ("", "0.0.0.0") else _address(address)
    yield from (_mapping(*pair, protocol)._replace(host_ip=host_ip) for pair in zip(outer, inner, strict=True))


def _mapping(host_port: int, container_port: int, protocol: str) -> PortMapping:
    mapping = PortMapping(host_port, container_port, protocol.strip().lower() or "tcp")
    if not (0 < host_port <= LAST_PORT and 0 < container_port <= LAST_PORT and mapping.protocol in _PROTOCOLS):
        raise HostError(
            f"the port mapping {host_port}:{container_port}/{mapping.protocol[:20]} needs ports from 1 to {LAST_PORT}, "
            f"and one of the protocols {', '.join(_PROTOCOLS)}"
        )
    return mapping


def _hosts_line(text: str) -> str:
    name, separator, address = text.partition("=" if "=" in text else ":")
    if not separator:
        raise HostError(f"the parameter add-host={text[:80]!r} must be NAME:ADDRESS")
    return f"{_address(address.strip('[]'))} {' '.join(map(_word, name.split(' ')))}"


def _parameters(container: pb.ContainerInfo, *keys: str) -> list[str]:
    return [it.value for it in container.docker.parameters if it.key in keys]


def _address(text: str) -> str:
    try:
        return _word(str(ipaddress.ip_address(text)))
    except ValueError:
        raise HostError(f"{text[:80]!r} in the container's network options is not an IP address") from None


def _word(text: str) -> str:
    if not _WORD.fullmatch(text):
        raise HostError(f"{text[:80]!r} in the container's network options must be one word in ASCII")
    return text
