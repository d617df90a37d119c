"""The settings of the master's core. Most are flags of `offerd master`, and the defaults are Mesos's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from offerd.allocator import AllocatorSettings
from offerd.model.access.evaluator import Evaluator

HEARTBEAT_SECONDS = 15.0


@dataclass(frozen=True, kw_only=True)
class MasterSettings:
    allocator: AllocatorSettings = field(default_factory=AllocatorSettings)
    weights: Mapping[str, float] = field(default_factory=dict)  # Used only while the registry has no weights.
    roles: frozenset[str] | None = None  # The only roles that may be used, if there is such a list.
    evaluator: Evaluator = field(default_factory=Evaluator)  # The core loads the registry's users into it.
    agent_scheme: str = "http"
    root_submissions: bool = True
    require_agent_domain: bool = False
    agent_ping_timeout: float = 15.0
    max_agent_ping_timeouts: int = 5
    agent_reregister_timeout: float = 600.0
    min_recovered_timeout: float = 120.0  # A framework has at least this long after an election to subscribe again.
    seconds_between_removals: float = 0.0
    recovery_agent_removal_limit: float = 1.0  # The part of the agents that may fail to return after a failover.
    registry_gc_interval: float = 900.0
    registry_max_agent_age: float = 14 * 86400.0
    registry_max_agent_count: int = 102_400
    max_operator_event_stream_subscribers: int = 1000
    publish_per_framework_metrics: bool = True
    max_completed_frameworks: int = 50
    max_completed_tasks_per_framework: int = 1000
    max_unreachable_tasks_per_framework: int = 1000
