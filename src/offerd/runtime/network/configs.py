"""From a network's name to the configuration of each plug-in that is run for it. Failures raise `HostError`.

As in Mesos, the operator's files are read at each launch, so a network can be added without a restart.
"""

import contextlib
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Network
from pathlib import Path
from typing import Any

import msgspec

from offerd.agent.host import HostError
from offerd.runtime.network import cni
from offerd.runtime.network.cni import Json
from offerd.runtime.network.options import BRIDGE, WantedNetwork, addresses_in
from offerd.runtime.network.settings import NetworkSettings
from offerd.wire.json.rendering import fragment

BUILT_IN_NAMES = (BRIDGE, "mesos-bridge")  # Marathon asks for the second.
# All agents of a machine share the bridge and its leases, which the plug-in locks. A reboot empties /run.
BRIDGE_DEVICE = "offerd0"
LEASES_DIR = "/run/offerd/cni"
BRIDGE_SUBNETS = ("10.213.0.0/22", "172.29.252.0/22", "192.168.212.0/22", "100.127.252.0/22")
MESOS_PORT_MAPPER = "mesos-cni-port-mapper"
_WIDEST_SUBNET = 8  # A route with a shorter prefix stands for the default route, as those of a VPN do.


class _Config(msgspec.Struct, rename="camel"):
    """The members of a configuration that are read here. The plug-ins get all of it."""

    name: str = ""
    cni_version: str = ""
    type: str = ""
    plugins: list[Json] = []
    capabilities: dict[str, bool] = {}
    args: dict[str, Any] = {}
    runtime_config: Json = {}
    delegate: Json = {}
    exclude_devices: list[str] = []


def plugins_for(wanted: WantedNetwork, settings: NetworkSettings) -> list[Json]:
    """In the order in which they are run."""
    network = _find(wanted.info.name, settings)
    try:
        head = msgspec.convert(network, _Config)
        plugins = [plugin for listed in head.plugins or [network] for plugin in _with_standard_mapper(listed)]
        if wanted.ports and not any(map(_maps_ports, plugins)):
            plugins.append(_port_mapper())
        version = head.cni_version or plugins[0].get("cniVersion")  # Each plug-in must read the last one's result.
        shared = {"name": head.name} | ({"cniVersion": version} if version else {})
        plugins = [
            _with_arguments(it | shared, wanted) for it in plugins if wanted.ports or it.get("type") != "portmap"
        ]
    except msgspec.ValidationError as error:
        raise HostError(f"its CNI configuration is wrong: {error}") from None
    for plugin in plugins:
        cni.find(plugin["type"], settings.plugins_dirs)
    return plugins


def is_built_in(name: str, settings: NetworkSettings) -> bool:
    """Whether a name stands for the built-in bridge, which a network of the operator's may replace."""
    return name in BUILT_IN_NAMES and _find(name, settings)["name"] == BRIDGE_DEVICE


def _find(name: str, settings: NetworkSettings) -> Json:
    known, faults = [*BUILT_IN_NAMES], []
    for path in sorted(Path(settings.config_dir).glob("[!.]*")) if settings.config_dir else ():
        try:
            network = msgspec.json.decode(path.read_text("utf-8-sig"), type=Json) if path.is_file() else {}
        except (OSError, ValueError, msgspec.DecodeError) as error:
            faults.append(f"{path} cannot be read: {error}")
            continue
        if network.get("name") == name:
            return network
        known.append(str(network.get("name", "")))
    if name in BUILT_IN_NAMES:
        return _built_in_bridge(settings)
    listed = ", ".join(filter(None, dict.fromkeys(known)))
    remedy = f"Unknown CNI network. This agent has {listed}; define others in --network_cni_config_dir"
    raise HostError(". ".join([remedy, *faults]))


def _built_in_bridge(settings: NetworkSettings) -> Json:
    ipam = {"type": "host-local", "subnet": _bridge_subnet(), "routes": [{"dst": "0.0.0.0/0"}], "dataDir": LEASES_DIR}
    bridge = {"type": "bridge", "bridge": BRIDGE_DEVICE, "isGateway": True, "ipMasq": True, "hairpinMode": True}
    plugins: list[Json] = [bridge | {"ipam": ipam}]
    with contextlib.suppress(HostError):  # Only a machine that drops forwarded packets needs this plug-in.
        cni.find("firewall", settings.plugins_dirs)
        plugins.append({"type": "firewall"})
    return {"cniVersion": "0.4.0", "name": BRIDGE_DEVICE, "plugins": plugins}


def _bridge_subnet() -> str:
    """The subnet that the bridge has already, or else the first to which the machine has no route."""
    routes = list(_routes())
    own = (str(subnet) for device, subnet in routes if device == BRIDGE_DEVICE and str(subnet) in BRIDGE_SUBNETS)
    free = (it for it in BRIDGE_SUBNETS if not any(IPv4Network(it).overlaps(subnet) for _, subnet in routes))
    if subnet := next(own, "") or next(free, ""):
        return subnet
    raise HostError(
        f"the machine has routes to all of {', '.join(BRIDGE_SUBNETS)}. "
        "Define a network of this name, with a free subnet, in --network_cni_config_dir"
    )


def _routes() -> Iterator[tuple[str, IPv4Network]]:
    for line in Path("/proc/thread-self/net/route").read_text(errors="replace").splitlines()[1:]:
        device, destination, *_, mask, _, _, _ = line.split()
        if (prefix := int(mask, 16).bit_count()) >= _WIDEST_SUBNET:
            yield device, IPv4Network((socket.inet_ntoa(struct.pack("=I", int(destination, 16))), prefix))


def _with_standard_mapper(plugin: Json) -> list[Json]:
    """Mesos's port mapper wraps another plug-in. The standard `portmap` does its work, so Mesos need not be there."""
    config = msgspec.convert(plugin, _Config)
    if config.type != MESOS_PORT_MAPPER:
        return [plugin]
    # Mesos's mapper needs its own bridge excluded. `portmap` lets containers on it reach the mapped ports.
    excluded = [device for device in config.exclude_devices if device != config.delegate.get("bridge")]
    if len(excluded) > 1:
        raise HostError(
            "`excludeDevices` in its CNI configuration may name only one device beside the network's bridge"
        )
    conditions = {f"conditionsV{version}": ["!", "-i", device] for device in excluded for version in (4, 6)}
    return [config.delegate, _port_mapper() | conditions]


def _port_mapper() -> Json:
    return {"type": "portmap", "capabilities": {"portMappings": True}}


def _maps_ports(plugin: Json) -> bool:
    return msgspec.convert(plugin, _Config).capabilities.get("portMappings", False)


def _with_arguments(plugin: Json, wanted: WantedNetwork) -> Json:
    """Add what the container asks for, both where plug-ins for Mesos look for it and where CNI's conventions put it."""
    config, addresses = msgspec.convert(plugin, _Config), addresses_in(wanted.info)
    if not config.type:
        raise HostError("a plug-in in its CNI configuration has no `type`")
    arguments = config.args | {"org.apache.mesos": {"network_info": msgspec.json.decode(fragment(wanted.info))}}
    if addresses:
        arguments["cni"] = {"ips": addresses}
    keys = "hostPort", "containerPort", "protocol", "hostIP"
    ports = [{key: value for key, value in zip(keys, port, strict=True) if value} for port in wanted.ports]
    runtime = config.runtime_config | ({"portMappings": ports} if ports and _maps_ports(plugin) else {})
    return plugin | {"args": arguments} | ({"runtimeConfig": runtime} if runtime else {})
