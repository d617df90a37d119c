"""What is read from a container's network options and from the operator's files. No plug-in is run here."""

import json
import os
import re

import pytest

from offerd.agent.host import HostError
from offerd.model.errors import ConflictError, InvalidError
from offerd.runtime.network import attachments, configs, etc_files, options
from offerd.runtime.network.manager import Networks
from offerd.runtime.network.settings import NetworkSettings, settings_from
from offerd.wire.proto import mesos_pb2 as pb

PORTS = [pb.Resource(name="ports", type="RANGES", ranges={"range": [{"begin": 100, "end": 1000}]})]


def docker(mode="BRIDGE", infos=(), mapped=(), **parameters):
    listed = [{"key": key.replace("_", "-"), "value": value} for key, value in parameters.items()]
    info = {"image": "i", "network": mode, "parameters": listed, "port_mappings": mapped}
    return pb.ContainerInfo(type="DOCKER", docker=info, network_infos=infos)


def mesos(*infos):
    return pb.ContainerInfo(type="MESOS", network_infos=infos)


def mapping(host_port=100, container_port=80, **fields):
    return {"host_port": host_port, "container_port": container_port, **fields}


@pytest.mark.parametrize(
    ("container", "names"),
    [
        (docker("HOST", [{"name": "ignored"}]), None),
        (docker("NONE"), []),
        (docker("BRIDGE", [{"name": "mesos-bridge"}]), ["bridge"]),
        (docker("USER", [{"name": "overlay"}]), ["overlay"]),
        (docker("BRIDGE", net="weave"), ["weave"]),
        (docker("BRIDGE", network="host"), None),
        (mesos({"ip_addresses": [{}], "groups": ["a"]}), None),
        (mesos({}, {"name": "a"}, {"name": "b"}), ["a", "b"]),
    ],
)
def test_networks_are_chosen_as_in_mesos(container, names):
    wanted = options.networks_of(container)
    assert (wanted and [it.info.name for it in wanted]) == names


def test_mappings_are_gathered_from_every_place():
    both = mapping(protocol="UDP, tcp")
    [wanted] = options.networks_of(docker("USER", [{"name": "a", "port_mappings": [both]}], [both], p="[::1]:5-6:7-8"))
    assert wanted.ports == [(100, 80, "udp", ""), (100, 80, "tcp", ""), (5, 7, "tcp", "::1"), (6, 8, "tcp", "::1")]


@pytest.mark.parametrize(
    ("container", "cause"),
    [
        (docker("USER"), "exactly one entry"),
        (docker("HOST", mapped=[mapping()]), "and not 'host'"),
        (docker("NONE", ip="10.0.0.1"), "and not 'none'"),
        (docker(mapped=[mapping(99)]), "Port [99] not included"),
        (docker(publish="22:22"), "Port [22] not included"),
        (docker(mapped=[mapping(), mapping(100, 81)]), "100/tcp is mapped twice"),
        (docker(mapped=[mapping(100, 0)]), "ports from 1 to 65535"),
        (docker(mapped=[mapping(protocol="http")]), "one of the protocols"),
        (docker(mapped=[mapping(port) for port in range(100, 400)]), "up to 256 port mappings"),
        (docker(publish="80"), "HOST_PORT:PORT"),
        (docker(publish="100-102:80"), "of one length"),
        (docker(hostname="a\nb"), "no space"),
        (docker(add_host="db"), "NAME:ADDRESS"),
        (docker(add_host="a\nb:10.0.0.1"), "one word"),
        (docker(dns="dns.example"), "not an IP address"),
        (mesos({"name": "a"}, {"name": "a"}), "each once"),
        (mesos({"name": "a"}, {"name": "none"}), "alone"),
    ],
)
def test_bad_options_are_refused(container, cause):
    with pytest.raises(HostError, match=re.escape(cause)):
        options.check_ports(options.networks_of(container), PORTS)
        options.view_of(container, etc_files.NetworkView())


def test_own_network_needs_root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(HostError, match="needs an agent that runs as root"):
        Networks(tmp_path, tmp_path / "epilogue", NetworkSettings(), list).join("key", docker(), [])


def plugins(tmp_path, container, *installed):
    (folder := tmp_path / "plugins").mkdir(exist_ok=True)
    for name in installed:
        (folder / name).touch(0o755)
    return configs.plugins_for(options.networks_of(container)[0], settings_from(tmp_path, str(folder), None))


def test_missing_plugins_and_broken_files_are_named(tmp_path):
    with pytest.raises(HostError, match="Install containernetworking-plugins"):
        plugins(tmp_path, docker())
    (tmp_path / "a.conf").write_text('{"name": "a",')
    with pytest.raises(HostError, match=r"Unknown CNI network.*a\.conf cannot be read"):
        plugins(tmp_path, mesos({"name": "a"}))


def test_port_mapper_keeps_its_delegates_version_and_its_excluded_device(tmp_path):
    delegate = {"type": "bridge", "bridge": "br", "cniVersion": "0.3.1"}
    config = {"name": "bridge", "type": "mesos-cni-port-mapper", "excludeDevices": ["br", "eth1"], "delegate": delegate}
    (tmp_path / "own").write_text(json.dumps(config))
    bridge, mapper = plugins(tmp_path, docker(mapped=[mapping()]), "bridge", "portmap")
    assert (bridge["bridge"], mapper["cniVersion"], mapper["conditionsV4"]) == ("br", "0.3.1", ["!", "-i", "eth1"])


def test_name_servers_on_the_machines_loopback_are_left_out(tmp_path, monkeypatch):
    (stub := tmp_path / "stub").write_text("nameserver 127.0.0.53\nsearch stub\n")
    (behind := tmp_path / "behind").write_text("nameserver ::1\nnameserver 10.0.0.2\nsearch behind\n")
    monkeypatch.setattr(etc_files, "_MACHINE_RESOLVERS", (str(stub), str(behind)))
    etc_files.write_for_namespace(tmp_path, "box", [], [etc_files.Dns(search=("own",))])
    assert (tmp_path / "resolv.conf").read_text() == "nameserver 10.0.0.2\nsearch own\n"


def test_bad_flags_and_newer_records_are_refused(tmp_path):
    with pytest.raises(InvalidError, match="--network_cni_config_dir"):
        settings_from(tmp_path / "absent", None, None)
    with pytest.raises(InvalidError, match=r"--default_container_dns.*network_mode"):
        settings_from(None, None, '{"mesos": [{"network_mode": "HOST", "dns": {}}]}')
    (tmp_path / attachments.RECORD_FILE).write_text('{"version": 2}')
    with pytest.raises(ConflictError, match="newer offerd"):
        attachments.read(tmp_path)
