"""The master's flags for authentication over libprocess."""

from dataclasses import dataclass
from pathlib import Path

from offerd.daemons.flag_values import boolean, path, positive_duration
from offerd.daemons.flags import DaemonFlags, flag, optional


@dataclass(frozen=True, kw_only=True)
class AuthenticationFlags(DaemonFlags):
    credentials: Path | None = optional(
        path, "A file of principals and secrets, as JSON or one pair a line, for agents and v0 schedulers."
    )
    authenticate_agents: bool = flag(boolean, "false", "Admit only agents that prove one of the --credentials.")
    authenticate_frameworks: bool = flag(
        boolean, "false", "Admit only v0 schedulers that prove one of the --credentials. The HTTP APIs stay open."
    )
    authentication_v0_timeout: float = flag(positive_duration, "15secs", "How long one authentication may take.")
