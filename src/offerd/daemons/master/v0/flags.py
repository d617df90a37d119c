"""The master's flags for authentication and rate limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from offerd.daemons.flags.access_parsers import rate_limit_rules
from offerd.daemons.flags.common import DaemonFlags, flag, optional, switch
from offerd.model.parsers import positive_duration
from offerd.store.flag_files import path

if TYPE_CHECKING:
    from offerd.wire.proto.mesos_pb2 import RateLimits


@dataclass(frozen=True, kw_only=True)
class AuthenticationFlags(DaemonFlags):
    credentials: Path | None = optional(
        path, "A file of principals and secrets, as JSON or one pair a line. Callers must then prove one."
    )
    authenticate_agents: bool | None = switch("agents")
    authenticate_frameworks: bool | None = switch("v0 schedulers")
    authenticate_http_frameworks: bool | None = switch("v1 schedulers")
    authentication_v0_timeout: float = flag(positive_duration, "15secs", "How long one authentication may take.")
    rate_limits: "RateLimits | None" = optional(rate_limit_rules, "Calls a second for each principal, as JSON.")
