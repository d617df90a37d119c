"""Each of Mesos's settings is honoured, named in a warning or, if it is a protection, refused."""

import pytest

from offerd.daemons.agent import runtime_setup
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.flags.common import FlagError, JsonFlag
from offerd.daemons.flags.loader import load_flags
from offerd.daemons.master.flags import MasterFlags

ISOLATORS_OF_MESOS = """appc/runtime cgroups cgroups/all cgroups/blkio cgroups/cpu cgroups/cpuset cgroups/devices
    cgroups/hugetlb cgroups/mem cgroups/net_cls cgroups/net_prio cgroups/perf_event cgroups/pids disk/du disk/xfs
    docker/runtime docker/volume environment_secret filesystem/linux filesystem/posix filesystem/shared gpu/nvidia
    linux/capabilities linux/devices linux/nnp linux/seccomp namespaces/ipc namespaces/pid network/cni
    network/port_mapping network/ports posix/cpu posix/disk posix/mem posix/rlimits process volume/csi volume/host_path
    volume/image volume/sandbox_path volume/secret"""
JSON_FLAGS = {
    "acls": '{"permissive": false}',
    "allowed_devices": '{"allowed_devices": [{"device": {"path": "/dev/fuse"}, "access": {"read": true}}]}',
    "bounding_capabilities": '{"capabilities": ["NET_RAW"]}',
    "default_container_dns": '{"mesos": []}',
    "default_container_info": '{"type": "MESOS"}',
    "docker_config": '{"auths": {}}',
    "domain": '{"fault_domain": {"region": {"name": "r"}, "zone": {"name": "z"}}}',
    "effective_capabilities": '{"capabilities": []}',
    "executor_environment_variables": '{"A": "b"}',
    "firewall_rules": '{"disabled_endpoints": {"paths": ["/files/browse"]}}',
    "rate_limits": '{"limits": []}',
}


def load(kind, *arguments, **variables):
    needed = {"MESOS_WORK_DIR": "/w"} | ({"MESOS_MASTER": "m:1"} if kind is AgentFlags else {})
    return load_flags(kind, arguments, needed | variables)


def test_the_variables_of_libprocess_are_flags():
    variables = {"LIBPROCESS_IP": "10.0.0.1", "LIBPROCESS_ADVERTISE_IP": "10.0.0.2", "LIBPROCESS_ADVERTISE_PORT": "7"}
    flags = load(MasterFlags, **variables)
    assert (flags.ip, flags.advertise_ip, flags.advertise_port, flags.ignored) == ("10.0.0.1", "10.0.0.2", 7, ())
    assert load(MasterFlags, MESOS_IP="10.0.0.3", **variables).ip == "10.0.0.3"


def test_a_variable_without_effect_is_named():
    names = ("GLOG_v", "LIBPROCESS_NUM_WORKER_THREADS", "LIBPROCESS_PORT", "LIBPROCESS_SSL_KEY_FILE", "MESOS_WORKDIR")
    assert load(MasterFlags, PATH="/bin", **dict.fromkeys(names, "1")).ignored == names


@pytest.mark.parametrize(
    ("kind", "name", "harmless", "asking"),
    [
        (MasterFlags, "authorizers", "local", "a_module"),
        (MasterFlags, "authenticators", "crammd5", "org_kerberos"),
        (MasterFlags, "http_framework_authenticators", "basic", "a_module"),
        (MasterFlags, "whitelist", "*", "file:///etc/mesos/whitelist"),
        (AgentFlags, "http_authenticators", "jwt,basic", "basic,a_module"),
        (AgentFlags, "authorizer", "local", "a_module"),
        (AgentFlags, "enforce_container_ports", "false", "true"),
        (AgentFlags, "csi_plugin_config_dir", "", "/etc/csi"),
        (AgentFlags, "secret_resolver", "", "org_vault"),
    ],
)
def test_a_protection_is_refused_unless_it_asks_for_nothing(kind, name, harmless, asking):
    assert load(kind, f"--{name}={harmless}").differences() == {}
    with pytest.raises(FlagError, match=name):
        load(kind, f"--{name}={asking}")


def test_of_the_isolators_only_protections_that_are_lacking_are_refused():
    refused = []
    for name in ISOLATORS_OF_MESOS.split():
        try:
            load(AgentFlags, f"--isolation={name}")
        except FlagError as error:
            assert "expected some of" not in str(error)
            refused.append(name)
    assert refused == ["disk/xfs", "network/port_mapping", "network/ports", "volume/csi"]
    assert "cgroups/blkio" in load(AgentFlags, "--isolation=cgroups/cpu,cgroups/blkio").differences()["isolation"]


@pytest.mark.parametrize(("name", "text"), JSON_FLAGS.items())
def test_json_is_given_in_place_or_by_either_kind_of_path(tmp_path, name, text):
    kind, file = MasterFlags if name == "rate_limits" else AgentFlags, tmp_path / "value"
    file.write_text(f"\ufeff{text}\r\n")
    assert all(getattr(load(kind, f"--{name}={it}"), name) is not None for it in (text, file, f"file://{file}"))
    file.write_text(f"// Ours.\n{text}")
    for it in (file, f"file://{file}"):
        with pytest.raises(FlagError, match=f"{file}.*line 1, column 1: JSON has no comments"):
            load(kind, f"--{name}={it}")


def test_every_json_flag_is_tried():
    declared = MasterFlags.declared() | AgentFlags.declared()
    assert {name for name, flag in declared.items() if isinstance(flag.parse, JsonFlag)} == JSON_FLAGS.keys()


@pytest.mark.parametrize(
    ("arguments", "enforces_disk", "looks_for_gpus"),
    [
        ([], True, True),
        (["--isolation=cgroups/mem,disk/du"], False, False),
        (["--isolation=disk/du,gpu/nvidia", "--enforce_container_disk_quota"], True, True),
        (["--flags_dir=."], False, False),
    ],
)
def test_flags_from_mesos_ask_for_disk_limits_and_gpus_or_get_none(
    monkeypatch, tmp_path, arguments, enforces_disk, looks_for_gpus
):
    looks = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runtime_setup.gpus, "detect", lambda: looks.append(1) or [])
    monkeypatch.setattr(runtime_setup, "LinuxHost", lambda settings, gpus: settings)
    settings = runtime_setup.build_host(load(AgentFlags, *arguments), "", "*")
    assert (settings.enforces_disk, bool(looks)) == (enforces_disk, looks_for_gpus)


@pytest.mark.parametrize(
    ("old", "new"), [("set_quotas", "update_quotas"), ("shutdown_frameworks", "teardown_frameworks")]
)
def test_a_retired_acl_is_refused_with_its_successor(old, new):
    with pytest.raises(FlagError, match=f"'{old}'.*'{new}'"):
        load(MasterFlags, f'--acls={{"{old}": []}}')
