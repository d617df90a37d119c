"""Every HTTP endpoint of the agent."""

from collections.abc import Collection
from functools import partial

from offerd.agent.executors import executor_calls
from offerd.agent.state.agent import Agent
from offerd.agent.views import metrics, responses, state_json
from offerd.daemons.agent.access import AgentAccess
from offerd.daemons.agent.authorizer import AgentAuthorizer, admit_executor
from offerd.daemons.agent.flags import AgentFlags
from offerd.daemons.agent.operator_api import monitoring
from offerd.daemons.agent.operator_api.archives import serve_archive
from offerd.daemons.agent.operator_api.containers import ContainerApi, ContainerWaits
from offerd.daemons.agent.operator_api.dispatch import AgentOperatorApi
from offerd.daemons.agent.operator_api.files import FilesApi
from offerd.daemons.common_routes import VERSION_JSON, add_common_routes, legacy_json, metrics_json
from offerd.daemons.prometheus import scrape
from offerd.daemons.shell import Shell
from offerd.model.errors import UnsupportedError
from offerd.model.metrics import Sample
from offerd.net.http import ACCEPTED, Answer, Handler, Request, Response
from offerd.net.server import calls
from offerd.net.server.event_streams import RecordStream
from offerd.net.server.router import POST, READ
from offerd.net.turn import Turn
from offerd.runtime.host import LinuxHost
from offerd.runtime.sandboxes.files import SandboxFiles
from offerd.wire.proto.executor_pb2 import Call, Event


def add_routes(
    flags: AgentFlags, shell: Shell, agent: Agent, host: LinuxHost, access: AgentAccess, waits: ContainerWaits
) -> None:
    sandbox_files = SandboxFiles(host.sandboxes, lambda: agent.id)
    authorizer, files = AgentAuthorizer(access, agent, sandbox_files), FilesApi(sandbox_files)
    containers = ContainerApi(agent, host.sandboxes, waits)

    def measure() -> list[Sample | None]:
        return [*metrics.metrics(agent), *host.metrics()]

    def add(path: str, handler: Handler, methods: Collection[str] = READ) -> None:
        shell.router.add(path, authorizer.guard_sandboxes(path, handler), methods)

    add_common_routes(shell, "agent")
    add("/api/v1", AgentOperatorApi(shell, containers, host, files, measure, authorizer), POST)
    add("/api/v1/executor", partial(_serve_executor, shell.turn, agent, flags.http_heartbeat_interval), POST)
    add("/api/v1/resource_provider", _refuse_providers, POST)
    for path in ("/state", "/state.json"):
        add(path, partial(_state, authorizer))
    add("/metrics/snapshot", lambda request: legacy_json(request, metrics_json(measure())))
    add("/metrics", lambda request: scrape(measure(), shell.tls))
    add("/containers", lambda request: monitoring.containers(authorizer.view(request.caller), request))
    add("/offerd/archive", partial(serve_archive, sandbox_files))
    add("/offerd/logs", files.logs)
    add("/offerd/log-sizes", partial(files.log_sizes, authorizer.admit_to_sandboxes), POST)
    for suffix in ("", ".json"):  # Mesos had both names until 1.7.
        add(f"/monitor/statistics{suffix}", lambda it: monitoring.statistics(authorizer.view(it.caller), it))
        add(f"/files/read{suffix}", files.read)
        add(f"/files/browse{suffix}", files.browse)
        add(f"/files/download{suffix}", files.download)
        add(f"/files/debug{suffix}", lambda it: legacy_json(it, responses.sandbox_paths(authorizer.view(it.caller))))


def _state(authorizer: AgentAuthorizer, request: Request) -> Response:
    common = {**VERSION_JSON, **authorizer.access.visible_flags(request.caller)}
    return legacy_json(request, state_json.state(authorizer.view(request.caller), common))


def _refuse_providers(request: Request) -> Response:
    raise UnsupportedError("offerd's agent has no resource providers, and so no CSI storage")


def _serve_executor(turn: Turn, agent: Agent, heartbeat_seconds: float, request: Request) -> Answer:
    call = calls.parse_call(request, Call)
    admit_executor(agent, request.caller, call.framework_id.value, call.executor_id.value)
    executor = executor_calls.caller_of(agent, call)
    if call.type != Call.SUBSCRIBE:
        executor_calls.handle(agent, executor, call)
        return ACCEPTED
    stream = RecordStream(turn, calls.accepted_encoding(request), Event, heartbeat_seconds)
    executor_calls.subscribe(agent, executor, call.subscribe, stream)
    # As in Mesos, an executor is gone when its process is. One that only lost its connection subscribes again.
    return stream.response(on_lost=lambda: None)
