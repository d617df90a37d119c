"""The master's legacy endpoints, and offerd's own under /offerd/."""

from functools import partial

from offerd.daemons.common_routes import VERSION_JSON
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.operator_api import operate, when_durable
from offerd.daemons.shell import Shell
from offerd.master import frameworks, roles
from offerd.master.state import Master
from offerd.master.views import legacy
from offerd.master.views.why import why
from offerd.model.errors import InvalidError
from offerd.net.calls import reply
from offerd.net.http import OK, Answer, Request, Response, json_response, parameter
from offerd.net.router import POST
from offerd.wire.codec import JSON, parse_json_list
from offerd.wire.documents import Pieces
from offerd.wire.json_out import fragment
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.quota_pb2 import QuotaRequest

# Each endpoint that takes a form, its operation, and the field that lists the resources.
_FORM_OPERATIONS = {
    "/reserve": ("RESERVE", "resources"),
    "/unreserve": ("UNRESERVE", "resources"),
    "/create-volumes": ("CREATE", "volumes"),
    "/destroy-volumes": ("DESTROY", "volumes"),
}


def add_endpoints(master: Master, shell: Shell, flags: MasterFlags) -> None:
    about = {**VERSION_JSON, "flags": flags.as_strings(), **({"cluster": flags.cluster} if flags.cluster else {})}
    add = shell.router.add
    add("/state", lambda request: _streamed(legacy.state(master, about)))
    add("/roles", lambda request: _streamed(legacy.roles(master)))
    add("/weights", partial(_weights, master, shell), ("GET", "PUT"))
    add("/quota", partial(_quota, master, shell), ("GET", "POST", "DELETE"))
    add("/teardown", partial(_teardown, master), POST)
    add("/offerd/why", partial(_why, master))
    for path, (kind, listed) in _FORM_OPERATIONS.items():
        add(path, partial(_operate, master, kind, listed), POST)


def _streamed(pieces: Pieces) -> Response:
    return Response(200, pieces, JSON.value)


def _weights(master: Master, shell: Shell, request: Request) -> Answer:
    if request.method == b"GET":
        return json_response([fragment(info) for info in master.registry.weights.values()])
    roles.update_weights(master, parse_json_list(pb.WeightInfo, request.body))
    return when_durable(shell)


def _quota(master: Master, shell: Shell, request: Request) -> Answer:
    if request.method == b"GET":
        return reply(JSON, roles.quota_status(master))
    if request.method == b"POST":
        roles.set_quota(master, JSON.parse(QuotaRequest, request.body))
    elif role := request.path.partition("/quota/")[2].strip("/"):
        roles.remove_quota(master, role)
    else:
        raise InvalidError("Name the role whose quota to remove, as in DELETE /quota/web")
    return when_durable(shell)


def _teardown(master: Master, request: Request) -> Response:
    frameworks.tear_down(master, parameter(request.form, "frameworkId"))
    return OK


def _operate(master: Master, kind: str, listed: str, request: Request) -> Response:
    form = request.form
    names = [listed, "source"] if kind == "RESERVE" and "source" in form else [listed]
    fields = {name: parse_json_list(pb.Resource, parameter(form, name).encode()) for name in names}
    return operate(master, parameter(form, "slaveId"), kind, **fields)


def _why(master: Master, request: Request) -> Response:
    query = request.query
    return json_response(why(master, parameter(query, "name"), query.get("request")))
