"""The flags of `offerd master`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from offerd.allocator.plugin import BUILT_IN, Policy, load_policy
from offerd.daemons.flags.common import DaemonFlags, Package, flag, optional, rate_limit_rules, switch
from offerd.daemons.flags.unsupported import OF_MASTER
from offerd.model.parsers import boolean, byte_size, choice, duration, integer, names, number, port_number
from offerd.model.parsers import positive_duration as period
from offerd.model.resources.text_forms import parse_quantities, parse_weights
from offerd.model.roles import validate_role
from offerd.store.flag_files import path
from offerd.store.zookeeper.address import ZkAddress, parse_zk

if TYPE_CHECKING:  # Listing the flags need not import protobuf.
    from offerd.wire.proto.mesos_pb2 import RateLimits

_sorter = choice("drf", "random")


def _roles(text: str) -> frozenset[str]:
    return frozenset(map(validate_role, names(text)))


def _seconds_apart(text: str) -> float:
    """Convert a rate such as 1/10mins to the seconds between two events."""
    count, slash, time = text.partition("/")
    if not slash:
        raise ValueError("expected so many in a time, such as 1/10mins")
    return period(time.strip()) / integer(1)(count.strip())


def _percentage(text: str) -> float:
    return number(0, 100)(text.removesuffix("%")) / 100


def _alternatives(text: str) -> tuple[dict[str, int], ...]:
    return tuple(filter(None, map(parse_quantities, text.split("|"))))


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class MasterFlags(DaemonFlags):
    UNSUPPORTED: ClassVar = OF_MASTER
    PACKAGE: ClassVar = Package(
        ("mesos-master",), "zk", {"ZK": "zk", "IP": "ip", "PORT": "port", "CLUSTER": "cluster", "LOGS": "log_dir"}
    )

    credentials: Path | None = optional(
        path, "A file of principals and secrets, as JSON or one pair a line. Callers must then prove one."
    )
    ca_key_file: Path | None = optional(path, "The key of the CA, with which this master signs agents' certificates.")
    authenticate_agents: bool | None = switch("agents")
    authenticate_frameworks: bool | None = switch("v0 schedulers")
    authenticate_http_frameworks: bool | None = switch("v1 schedulers")
    authentication_v0_timeout: float = flag(period, "15secs", "How long one authentication may take.")
    rate_limits: "RateLimits | None" = optional(rate_limit_rules, "Calls a second for each principal, as JSON.")

    port: int = flag(port_number, "5050", "The port to listen on; 0 takes a free one.")
    zk: ZkAddress | None = optional(parse_zk, "Elect a leader and keep the registry at zk://host:2181,.../path.")
    zk_session_timeout: float = flag(period, "10secs", "How long after a leader falls silent another is elected.")
    cluster: str | None = optional(str, "A name for the cluster, shown in its state.")
    jobs: bool = flag(boolean, "true", "Run the jobs framework, which keeps jobs, services and schedules.")
    upload_quota: int = flag(byte_size, "2GB", "How much of each master's disk the uploads of one user may take.")
    upload_gc_delay: float = flag(period, "1hrs", "How long an upload is kept once no job or framework needs it.")
    roles: frozenset[str] | None = optional(_roles, "The only roles that may be used, separated by commas.")
    root_submissions: bool = flag(boolean, "true", "Let frameworks run as root.")
    require_agent_domain: bool = flag(boolean, "false", "Admit only agents that have a --domain.")

    agent_ping_timeout: float = flag(period, "15secs", "How long an agent has to answer a ping.")
    max_agent_ping_timeouts: int = flag(integer(1), "5", "After so many missed pings, an agent is unreachable.")
    agent_reregister_timeout: float = flag(period, "10mins", "How long an agent has to return after either restarts.")
    agent_removal_rate_limit: float | None = optional(
        _seconds_apart, "How fast agents become unreachable, as 1/10mins."
    )
    recovery_agent_removal_limit: float = flag(_percentage, "100%", "Stop if more fail to return after a failover.")
    registry_gc_interval: float = flag(period, "15mins", "How often old unreachable and gone agents are forgotten.")
    registry_max_agent_age: float = flag(duration, "2weeks", "How long unreachable and gone agents are remembered.")
    registry_max_agent_count: int = flag(integer(), "102400", "How many of each are remembered.")

    max_operator_event_stream_subscribers: int = flag(integer(), "1000", "One more than this puts out the oldest.")
    publish_per_framework_metrics: bool = flag(boolean, "true", "List metrics for each framework.")
    max_completed_frameworks: int = flag(integer(), "50", "How many removed frameworks are listed.")
    max_completed_tasks_per_framework: int = flag(
        integer(), "1000", "How many of a framework's ended tasks are listed."
    )
    max_unreachable_tasks_per_framework: int = flag(integer(), "1000", "How many unreachable tasks are listed.")

    weights: dict[str, float] | None = optional(parse_weights, "Weights such as web=3,batch=1, for a new registry.")
    allocator: Policy | None = flag(load_policy, BUILT_IN, "Another fair order, as package.module:Class.")
    role_sorter: str = flag(_sorter, "drf", "How roles are ordered: drf or random.")
    framework_sorter: str = flag(_sorter, "drf", "How the frameworks of a role are ordered: drf or random.")
    fair_sharing_excluded_resource_names: tuple[str, ...] | None = optional(names, "Resources that count for no share.")
    fair_share_half_life: float | None = optional(period, "Order by past use, which fades by half in this time.")
    allocation_interval: float = flag(
        period, "1secs", "The least time that a decline holds. Offers do not wait for it."
    )
    offer_timeout: float | None = optional(period, "When an unanswered offer is rescinded.")
    contested_offer_timeout: float = flag(period, "30secs", "When an offer that another framework wants is rescinded.")
    set_aside_timeout: float = flag(
        period,
        "1hrs",
        "A task that outruns its expected run time by this long is taken to be a service, for which no hold "
        "keeps others out.",
    )
    min_allocatable_resources: tuple[dict[str, int], ...] = flag(
        _alternatives, "cpus:0.01|mem:32", "An offer holds at least one of these."
    )
    filter_gpu_resources: bool = flag(boolean, "true", "Offer agents with GPUs only to frameworks with GPU_RESOURCES.")
    allocator_recovery_timeout: float = flag(duration, "10mins", "How long guarantees wait for agents after a restart.")
    allocator_agent_recovery_factor: float = flag(number(0, 1), "0.8", "The part of the agents that ends that wait.")
    offer_constraints_re2_max_mem: int = flag(byte_size, "4KB", "The memory that one pattern may take.")
    offer_constraints_re2_max_program_size: int = flag(integer(1), "100", "How complex one pattern may be.")
