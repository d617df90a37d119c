"""What the operator has chosen for networks."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from offerd.model.errors import InvalidError
from offerd.runtime.network.etc_files import Dns

USUAL_PLUGINS_DIRS = "/opt/cni/bin:/usr/lib/cni:/usr/libexec/cni"


class _DnsRule(Struct, frozen=True):
    network_mode: Literal["CNI", "BRIDGE", "USER"]
    dns: Dns
    network_name: str = ""  # Empty for every network of the mode.


class DefaultDns(Struct, frozen=True, forbid_unknown_fields=True):
    """Mesos's `ContainerDNSInfo`."""

    mesos: tuple[_DnsRule, ...] = ()
    docker: tuple[_DnsRule, ...] = ()

    def of(self, mode: str, network: str) -> Dns:
        rules = {it.network_name: it.dns for it in (*self.mesos, *self.docker) if it.network_mode == mode}
        return rules.get(network) or rules.get("") or Dns()


class NetworkSettings(Struct, frozen=True):
    config_dir: str = ""
    plugins_dirs: str = USUAL_PLUGINS_DIRS  # A search path.
    dns: DefaultDns = DefaultDns()


def settings_from(config_dir: Path | None, plugins_dirs: str | None, dns: str | None) -> NetworkSettings:
    """Takes the values of the agent's flags. Raises `InvalidError`."""
    if config_dir and not config_dir.is_dir():
        raise InvalidError(f"Bad --network_cni_config_dir: {config_dir} is not a folder.")
    try:
        default_dns = msgspec.json.decode(dns or "{}", type=DefaultDns)
    except msgspec.DecodeError as error:
        raise InvalidError(f"Bad --default_container_dns: expected a ContainerDNSInfo. {error}") from None
    folders = [str(Path(folder).absolute()) for folder in (plugins_dirs or USUAL_PLUGINS_DIRS).split(":") if folder]
    return NetworkSettings(str(config_dir or ""), ":".join(folders), default_dns)
