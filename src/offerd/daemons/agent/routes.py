"""Every HTTP endpoint of the agent."""

from functools import partial

from offerd.agent import metrics, views
from offerd.agent.state import Agent
from offerd.daemons.agent import monitoring, state_json
from offerd.daemons.agent.executor_api import serve_executor
from offerd.daemons.agent.files_api import FilesApi
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.agent.operator_api import OperatorApi
from offerd.daemons.common_routes import VERSION_JSON, add_common_routes, legacy_json, metrics_json
from offerd.daemons.shell import Shell
from offerd.model.errors import UnsupportedError
from offerd.net.http import Request, Response
from offerd.net.router import POST
from offerd.runtime.files import SandboxFiles
from offerd.runtime.host import LinuxHost


def add_routes(flags: AgentFlags, shell: Shell, agent: Agent, host: LinuxHost) -> None:
    add, files = shell.router.add, FilesApi(SandboxFiles(host.sandboxes, lambda: agent.id))
    common = {**VERSION_JSON, "flags": flags.as_strings()}
    measure = partial(_metrics, agent, host)
    add_common_routes(shell)
    add("/api/v1", OperatorApi(shell, agent, host, files, measure), POST)
    add("/api/v1/executor", partial(serve_executor, shell.turn, agent, flags.http_heartbeat_interval), POST)
    add("/api/v1/resource_provider", _refuse_providers, POST)
    for path in ("/state", "/state.json"):
        add(path, lambda request: legacy_json(request, state_json.state(agent, common)))
    add("/metrics/snapshot", lambda request: legacy_json(request, metrics_json(measure())))
    add("/containers", partial(monitoring.containers, agent))
    for suffix in ("", ".json"):  # Mesos had both names until 1.7.
        add(f"/monitor/statistics{suffix}", partial(monitoring.statistics, agent))
        add(f"/files/read{suffix}", files.read)
        add(f"/files/browse{suffix}", files.browse)
        add(f"/files/download{suffix}", files.download)
        add(f"/files/debug{suffix}", lambda request: legacy_json(request, views.sandbox_paths(agent)))


def _metrics(agent: Agent, host: LinuxHost) -> list[tuple[str, float]]:
    return [
        *metrics.snapshot(agent).items(),
        ("slave/executor_directory_max_allowed_age_secs", host.collector.max_age()),
    ]


def _refuse_providers(request: Request) -> Response:
    raise UnsupportedError("offerd's agent has no resource providers, and so no CSI storage")
