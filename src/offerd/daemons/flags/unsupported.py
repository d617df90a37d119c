"""The flags of Mesos that offerd does not act on, and what a daemon does when it is given one."""

from enum import Enum
from typing import NamedTuple


class Outcome(Enum):
    REFUSED = "refused"  # The flag asks for a protection or a module, so the daemon does not start.
    DIFFERS = "differs"  # The daemon warns, with the reason.
    NO_EFFECT = "no effect"  # The daemon lists the flag in one warning.


class Lack(NamedTuple):
    outcome: Outcome
    reason: str = ""
    harmless: tuple[str, ...] = ()  # These values ask for nothing, or for what offerd does anyway.

    def outcome_of(self, text: str) -> Outcome:
        value = ",".join(sorted(text.lower().replace(" ", "").split(","))).strip()
        return Outcome.NO_EFFECT if value in self.harmless else self.outcome


_UNSET, _OFF = ("",), ("false", "0")


def _refused(names: str, reason: str, harmless: tuple[str, ...] = _UNSET) -> dict[str, Lack]:
    return dict.fromkeys(names.split(), Lack(Outcome.REFUSED, reason, harmless))


def _differs(names: str, reason: str, harmless: tuple[str, ...] = _UNSET) -> dict[str, Lack]:
    return dict.fromkeys(names.split(), Lack(Outcome.DIFFERS, reason, harmless))


def _no_effect(names: str) -> dict[str, Lack]:
    return dict.fromkeys(names.split(), Lack(Outcome.NO_EFFECT))


_MODULES = "C++ modules cannot be loaded"
_NO_MODULES = ("", "{}", '{"libraries":[]}')

OF_BOTH = {
    **_refused("hooks master_detector modules modules_dir", _MODULES, _NO_MODULES),
    **_refused("http_authenticators", _MODULES, ("", "basic", "basic,jwt", "jwt")),
    **_differs("log_dir external_log_file", "the daemon logs only to its standard error"),
    **_no_effect("help initialize_driver_logging logbufsecs memory_profiling version"),
}

OF_MASTER = {
    **OF_BOTH,
    **_refused("master_contender", _MODULES),
    **_refused("authenticators", _MODULES, ("", "crammd5")),
    **_refused("authorizers", _MODULES, ("", "local")),
    **_refused("http_framework_authenticators", _MODULES, ("", "basic")),
    **_refused("whitelist", "agents are not filtered by name; deactivate the others", ("", "*")),
    **_differs("max_executors_per_agent", "an agent may run any number of executors"),
    **_differs("registry", "the registry is always stored, in --work_dir or in ZooKeeper", ("replicated_log",)),
    **_no_effect("log_auto_initialize quorum registry_fetch_timeout registry_store_timeout registry_strict webui_dir"),
}

OF_AGENT = {
    **OF_BOTH,
    **_refused("authenticatee", _MODULES, ("", "crammd5")),
    **_refused("authorizer", _MODULES, ("", "local")),
    **_refused("container_logger", f"{_MODULES}; --container_log_max_size rotates tasks' logs"),
    **_refused("qos_controller resource_estimator", f"{_MODULES}; the master lends unused guarantees instead"),
    **_refused(
        "csi_plugin_config_dir disk_profile_adaptor resource_provider_config_dir",
        "there is no CSI, and there are no resource providers",
    ),
    **_refused("cgroups_net_cls_primary_handle cgroups_net_cls_secondary_handles", "tasks' packets are not tagged"),
    **_refused("container_ports_isolated_range", "a task on the host's network may listen on any port"),
    **_refused("enforce_container_ports", "a task on the host's network may listen on any port", _OFF),
    **_refused("egress_rate_limit_per_container", "tasks' traffic is not limited", ("", "0b")),
    **_refused("egress_unique_flow_per_container", "tasks' traffic is not limited", _OFF),
    **_refused("xfs_kill_containers", "there are no XFS quotas; disk/du enforces disk", _OFF),
    **_differs("agent_subsystems", "the agent stays in the cgroups that it was started in"),
    **_differs("cgroups_root", "tasks' cgroups are in --cgroups_parent, or else near the agent's own", ("mesos",)),
    **_differs(
        "containerizers", "tasks of both types run, MESOS and DOCKER, and with no Docker daemon", ("docker,mesos",)
    ),
    **_differs("docker_ignore_runtime", "an image's command, variables and directory always apply", _OFF),
    **_differs("docker_mesos_image", "the agent starts tasks on the machine, or in the container, that it runs in"),
    **_differs("hadoop_home", "hdfs:// and the like are fetched with fsspec, which must be installed"),
    **_differs("host_path_volume_force_creation", "the host path of a MESOS container's volume must exist"),
    **_differs("http_executor_domain_sockets", "executors reach the agent by TCP", _OFF),
    **_differs("image_gc_config", "unused images are removed as --gc_delay and --gc_disk_headroom say"),
    **_differs("image_providers", "Docker and OCI images always run, and Appc images never", ("docker",)),
    **_differs("ip6 ip6_discovery_command", "tasks on the host's network report no IPv6 address"),
    **_differs("perf_events", "perf events are not sampled"),
    **_differs("volume_gid_range", "a shared volume gets no group of its own, so its tasks need one user"),
    **_no_effect(
        """agent_features appc_simple_discovery_uri_prefix appc_store_dir authentication_backoff_factor
        authentication_timeout_max authentication_timeout_min cgroups_cpu_enable_pids_and_tids_count
        cgroups_destroy_timeout check_agent_port_range_only container_ports_watch_interval docker docker_kill_orphans
        docker_remove_delay docker_socket docker_store_dir docker_volume_checkpoint_dir docker_volume_chown
        domain_socket_location egress_flow_classifier_parent ephemeral_ports_per_container eth0_name
        executor_reregistration_retry_interval gc_non_executor_container_sandboxes http_command_executor
        image_provisioner_backend launcher_dir lo_name network_cni_metrics network_cni_root_dir_persist
        network_enable_snmp_statistics network_enable_socket_statistics_details network_enable_socket_statistics_summary
        oversubscribed_resources_interval perf_duration perf_interval qos_correction_interval_min
        revocable_cpu_low_priority runtime_dir strict systemd_enable_support systemd_runtime_directory
        xfs_project_range"""
    ),
}
