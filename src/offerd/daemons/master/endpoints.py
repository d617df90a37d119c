"""The master's legacy endpoints, and offerd's own under /offerd/."""

import re
from collections.abc import Callable
from functools import partial

from offerd.daemons.common_routes import VERSION_JSON, legacy_json, metrics_json
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.operator_api import no_files, operate, when_durable
from offerd.daemons.shell import Shell
from offerd.master import frameworks, maintenance, roles
from offerd.master.state import Master
from offerd.master.transfer import export_registry
from offerd.master.views import legacy, summaries
from offerd.master.views.metrics import metrics
from offerd.master.views.why import why
from offerd.model.errors import InvalidError
from offerd.net.http import OK, Answer, Request, Response, parameter
from offerd.net.router import POST, READ
from offerd.wire.codec import JSON, parse_json_list
from offerd.wire.json_out import fragment
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.maintenance_pb2 import Schedule
from offerd.wire.proto.quota_pb2 import QuotaRequest

DEFAULT_TASK_LIMIT = 100

# Older tools ask for these with `.json` at the end.
_ALIASED = ("/state", "/roles", "/tasks", "/state-summary", "/slaves", "/frameworks", "/files/debug")
# Each endpoint that takes a form, its operation, and the field that lists the resources.
_FORM_OPERATIONS = {
    "/reserve": ("RESERVE", "resources"),
    "/unreserve": ("UNRESERVE", "resources"),
    "/create-volumes": ("CREATE", "volumes"),
    "/destroy-volumes": ("DESTROY", "volumes"),
}


def add_endpoints(master: Master, shell: Shell, flags: MasterFlags) -> None:
    add = shell.router.add
    for path, read in _reads(master, flags).items():
        for alias in (path, f"{path}.json") if path in _ALIASED else (path,):
            add(alias, partial(_read, read), ("GET", "HEAD") if path.startswith("/maintenance") else READ)
    add("/weights", partial(_weights, master, shell), ("GET", "PUT"))
    add("/quota", partial(_quota, master, shell), ("GET", "POST", "DELETE"))
    add("/maintenance/schedule", partial(_schedule, master, shell), ("GET", "POST"))
    add("/machine/down", partial(_machines, master, shell, maintenance.start_maintenance), POST)
    add("/machine/up", partial(_machines, master, shell, maintenance.stop_maintenance), POST)
    add("/teardown", partial(_teardown, master), POST)
    add("/redirect", lambda request: Response(307, headers={"Location": f"//{shell.hostname}:{shell.port}"}))
    for path in ("/files/browse", "/files/read", "/files/download"):
        add(path, _file)
    for path, (kind, listed) in _FORM_OPERATIONS.items():
        add(path, partial(_operate, master, kind, listed), POST)


def _reads(master: Master, flags: MasterFlags) -> dict[str, Callable[[dict[str, str]], object]]:
    """What each path gives for a query."""
    cluster = {"cluster": flags.cluster} if flags.cluster else {}
    return {
        "/state": lambda query: legacy.state(master, {**VERSION_JSON, "flags": flags.as_strings(), **cluster}),
        "/state-summary": lambda query: summaries.state_summary(master, {"hostname": master.info.hostname, **cluster}),
        "/frameworks": lambda query: legacy.frameworks(master, query.get("framework_id")),
        "/slaves": lambda query: legacy.slaves(master, query.get("slave_id")),
        "/tasks": lambda query: summaries.tasks(master, _task_query(query)),
        "/roles": lambda query: legacy.roles(master),
        "/maintenance/status": lambda query: fragment(maintenance.maintenance_status(master)),
        "/metrics/snapshot": lambda query: metrics_json(metrics(master)),
        "/registrar(1)/registry": lambda query: fragment(export_registry(master.registry)),
        "/files/debug": lambda query: {},
        "/offerd/why": lambda query: why(master, parameter(query, "name"), query.get("request")),
    }


def _read(read: Callable[[dict[str, str]], object], request: Request) -> Response:
    return legacy_json(request, read(request.query))


def _task_query(query: dict[str, str]) -> summaries.TaskQuery:
    """As in Mesos, a number that cannot be read counts as not given, and a negative limit is none."""

    def number(name: str, default: int) -> int:
        return int(query[name]) if re.fullmatch(r"-?[0-9]{1,18}", query.get(name, "")) else default

    limit = number("limit", DEFAULT_TASK_LIMIT)
    return summaries.TaskQuery(
        limit=None if limit < 0 else limit,
        offset=max(number("offset", 0), 0),
        ascending=query.get("order") == "asc",
        framework_id=query.get("framework_id"),
        task_id=query.get("task_id"),
    )


def _weights(master: Master, shell: Shell, request: Request) -> Answer:
    if request.method == b"GET":
        return legacy_json(request, [fragment(info) for info in master.registry.weights.values()])
    roles.update_weights(master, parse_json_list(pb.WeightInfo, request.body))
    return when_durable(shell)


def _quota(master: Master, shell: Shell, request: Request) -> Answer:
    if request.method == b"GET":
        return legacy_json(request, fragment(roles.quota_status(master)))
    if request.method == b"POST":
        roles.set_quota(master, JSON.parse(QuotaRequest, request.body))
    elif role := request.path.partition("/quota/")[2].strip("/"):
        roles.remove_quota(master, role)
    else:
        raise InvalidError("Name the role whose quota to remove, as in DELETE /quota/web")
    return when_durable(shell)


def _schedule(master: Master, shell: Shell, request: Request) -> Answer:
    if request.method == b"GET":
        return legacy_json(request, fragment(maintenance.schedule_of(master)))
    maintenance.update_schedule(master, JSON.parse(Schedule, request.body))
    return when_durable(shell)


def _machines(
    master: Master, shell: Shell, change: Callable[[Master, list[pb.MachineID]], None], request: Request
) -> Answer:
    change(master, parse_json_list(pb.MachineID, request.body))
    return when_durable(shell)


def _teardown(master: Master, request: Request) -> Response:
    frameworks.tear_down(master, parameter(request.form, "frameworkId"))
    return OK


def _operate(master: Master, kind: str, listed: str, request: Request) -> Response:
    form = request.form
    names = [listed, "source"] if kind == "RESERVE" and "source" in form else [listed]
    fields = {name: parse_json_list(pb.Resource, parameter(form, name).encode()) for name in names}
    return operate(master, parameter(form, "slaveId"), kind, **fields)


def _file(request: Request) -> Response:
    raise no_files(parameter(request.query, "path"))
