"""Every HTTP endpoint of the agent."""

from functools import partial

from offerd.agent.state.agent import Agent
from offerd.agent.views import metrics, responses, state_json
from offerd.daemons.agent.access import AgentAccess
from offerd.daemons.agent.executor_api import serve_executor
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.agent.operator_api import monitoring
from offerd.daemons.agent.operator_api.dispatch import OperatorApi
from offerd.daemons.agent.operator_api.files import FilesApi
from offerd.daemons.common_routes import VERSION_JSON, add_common_routes, legacy_json, metrics_json
from offerd.daemons.prometheus import scrape
from offerd.daemons.shell import Shell
from offerd.model.errors import UnsupportedError
from offerd.model.metrics import Sample
from offerd.net.http import Request, Response
from offerd.net.server.router import POST
from offerd.runtime.host import LinuxHost
from offerd.runtime.sandboxes.files import SandboxFiles


def add_routes(flags: AgentFlags, shell: Shell, agent: Agent, host: LinuxHost, access: AgentAccess) -> None:
    add, files = shell.router.add, FilesApi(SandboxFiles(host.sandboxes, lambda: agent.id))
    measure = partial(_metrics, agent, host)
    add_common_routes(shell, "agent")
    add("/api/v1", OperatorApi(shell, agent, host, files, measure, access), POST)
    add("/api/v1/executor", partial(serve_executor, shell.turn, agent, access, flags.http_heartbeat_interval), POST)
    add("/api/v1/resource_provider", _refuse_providers, POST)
    for path in ("/state", "/state.json"):
        add(path, partial(_state, access))
    add("/metrics/snapshot", lambda request: legacy_json(request, metrics_json(measure())))
    add("/metrics", lambda request: scrape(measure()))
    add("/containers", lambda request: monitoring.containers(access.view(request.caller), request))
    add("/offerd/logs", files.logs)
    add("/offerd/log-sizes", partial(files.log_sizes, access.admit_to_sandboxes), POST)
    for suffix in ("", ".json"):  # Mesos had both names until 1.7.
        add(f"/monitor/statistics{suffix}", lambda request: monitoring.statistics(access.view(request.caller), request))
        add(f"/files/read{suffix}", files.read)
        add(f"/files/browse{suffix}", files.browse)
        add(f"/files/download{suffix}", files.download)
        add(f"/files/debug{suffix}", lambda it: legacy_json(it, responses.sandbox_paths(access.view(it.caller))))


def _state(access: AgentAccess, request: Request) -> Response:
    common = {**VERSION_JSON, **access.visible_flags(request.caller)}
    return legacy_json(request, state_json.state(access.view(request.caller), common))


def _metrics(agent: Agent, host: LinuxHost) -> list[Sample | None]:
    return [*metrics.metrics(agent), *host.metrics()]


def _refuse_providers(request: Request) -> Response:
    raise UnsupportedError("offerd's agent has no resource providers, and so no CSI storage")
