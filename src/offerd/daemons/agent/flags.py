"""The flags of `offerd agent`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from offerd.daemons.agent.runtime_flags import RuntimeFlags
from offerd.daemons.flags.common import flag, optional, required
from offerd.model.parsers import boolean, choice, duration, integer, port_number, positive_duration, with_megabytes
from offerd.store.flag_files import path
from offerd.store.zookeeper.address import ZkAddress, is_zk, parse_zk

if TYPE_CHECKING:
    from offerd.wire.proto.mesos_pb2 import ContainerInfo


def _master_address(text: str) -> tuple[str, int] | ZkAddress:
    if is_zk(text):
        return parse_zk(text)
    address = text.removeprefix("http://").removeprefix("https://").removeprefix("master@").rstrip("/")
    host, _, port = address.partition(":")
    if not host:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:5050")
    return host, integer(1, 65535)(port or "5050")


def _variables(text: str) -> Mapping[str, str]:
    variables = json.loads(text)
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise ValueError('expected a JSON object of strings, such as {"PATH": "/bin:/usr/bin"}')
    return variables


def _container(text: str) -> "ContainerInfo":
    # Imported late, so that `--help` is quick.
    from offerd.wire.codec import JSON
    from offerd.wire.proto.mesos_pb2 import ContainerInfo

    return JSON.parse(ContainerInfo, text.encode())


@dataclass(frozen=True, kw_only=True)
class AgentFlags(RuntimeFlags):
    IGNORED: ClassVar = frozenset(
        """agent_features agent_subsystems appc_simple_discovery_uri_prefix appc_store_dir authenticatee
        authentication_backoff_factor authentication_timeout_max authentication_timeout_min authorizer
        cgroups_cpu_enable_pids_and_tids_count cgroups_destroy_timeout cgroups_root
        check_agent_port_range_only container_ports_watch_interval containerizers
        default_container_dns default_container_shm_size docker docker_ignore_runtime docker_kill_orphans
        docker_mesos_image docker_remove_delay docker_socket docker_stop_timeout docker_store_dir
        docker_volume_checkpoint_dir docker_volume_chown domain_socket_location executor_reregistration_retry_interval
        gc_non_executor_container_sandboxes
        hadoop_home host_path_volume_force_creation http_authenticators http_command_executor
        http_executor_domain_sockets image_gc_config image_providers image_provisioner_backend
        launcher_dir network_cni_config_dir network_cni_metrics network_cni_plugins_dir
        network_cni_root_dir_persist nvidia_gpu_devices oversubscribed_resources_interval perf_duration perf_events
        perf_interval qos_correction_interval_min revocable_cpu_low_priority runtime_dir strict
        eth0_name lo_name network_enable_snmp_statistics network_enable_socket_statistics_details
        network_enable_socket_statistics_summary
        systemd_enable_support systemd_runtime_directory xfs_project_range""".split()  # noqa: SIM905
    )
    REFUSED: ClassVar = {
        name: lack
        for lack, group in {
            "tasks are not isolated in this way": (
                "allowed_devices bounding_capabilities "
                "cgroups_net_cls_primary_handle cgroups_net_cls_secondary_handles container_ports_isolated_range "
                "disallow_sharing_agent_ipc_namespace disallow_sharing_agent_pid_namespace effective_capabilities "
                "enforce_container_ports seccomp_config_dir seccomp_profile_name "
                "egress_flow_classifier_parent egress_rate_limit_per_container egress_unique_flow_per_container "
                "ephemeral_ports_per_container "
                "volume_gid_range xfs_kill_containers"
            ),
            "C++ modules cannot be loaded": (
                "container_logger disk_profile_adaptor hooks master_detector modules modules_dir qos_controller "
                "resource_estimator secret_resolver"
            ),
            "there are no resource providers": "csi_plugin_config_dir resource_provider_config_dir",
            "the address comes from --ip, as IPv4": "ip6 ip6_discovery_command",
        }.items()
        for name in group.split()
    }

    port: int = flag(port_number, "5051", "The port to listen on; 0 takes a free one.")
    master: tuple[str, int] | ZkAddress = required(_master_address, "The master's HOST:PORT, or the masters' --zk.")
    zk_session_timeout: float = flag(positive_duration, "10secs", "How long ZooKeeper may be silent.")
    resources: str | None = optional(
        with_megabytes,
        "What to offer, as cpus:4;mem(web):2G;ports:[31000-32000] or JSON. The rest is detected.",
    )
    attributes: str | None = optional(str, "Facts about this machine for frameworks, as rack:r1;level:3.")
    credential: Path | None = optional(path, "A file with the principal and secret that the master wants of agents.")
    http_credentials: Path | None = optional(path, "A file of principals and secrets. Callers must then prove one.")
    jwt_secret_key: Path | None = optional(path, "A file with the key that signs a token for each executor.")
    authenticate_http_executors: bool | None = optional(
        boolean, "Ask all v1 executors for their tokens, or none. Unset, a task's own user needs none."
    )
    default_container_info: "ContainerInfo | None" = optional(
        _container,
        "For tasks and executors that have no container of their own, as the JSON of a ContainerInfo.",
        is_secret=True,
    )
    http_heartbeat_interval: float = flag(positive_duration, "30secs", "How often an executor is sent a heartbeat.")
    default_role: str = flag(str, "*", "The role for which detected resources, and those without one, are reserved.")
    switch_user: bool = flag(boolean, "true", "Run each task as its user, and not as the agent's.")
    registration_backoff_factor: float = flag(duration, "1secs", "Scales the random waits between registrations.")
    executor_environment_variables: Mapping[str, str] | None = optional(
        _variables, "Variables for every task and executor, as a JSON object.", is_secret=True
    )
    executor_registration_timeout: float = flag(duration, "1mins", "How long a new executor has to subscribe.")
    executor_reregistration_timeout: float = flag(
        duration, "2secs", "How long an executor has to subscribe again after the agent restarts."
    )
    executor_shutdown_grace_period: float = flag(duration, "5secs", "How long an executor has to shut down.")
    recover: str = flag(choice("reconnect", "cleanup"), "reconnect", "With cleanup, end what still runs and exit.")
    recovery_timeout: float = flag(duration, "15mins", "How long checkpointed tasks run on without an agent.")
    reconfiguration_policy: str = flag(
        choice("additive", "equal"), "additive", "Whether a restart may add resources, attributes and a domain."
    )
    max_completed_executors_per_framework: int = flag(integer(), "150", "How many finished executors /state lists.")
