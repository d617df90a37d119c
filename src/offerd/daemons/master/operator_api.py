"""The master's v1 operator API."""

from collections.abc import Callable
from typing import Any

from offerd.daemons.common_routes import flag_messages, version_info
from offerd.daemons.shell import Shell
from offerd.master import frameworks, operations, roles
from offerd.master.state import Master
from offerd.master.views import operator as views
from offerd.master.views.snapshot import Snapshot, take_snapshot
from offerd.model.errors import UnsupportedError
from offerd.net import http
from offerd.net.calls import accepted_encoding, parse_call, payload_of, reply, type_name
from offerd.wire.codec import Encoding
from offerd.wire.documents import Parts, Pieces, message_pieces
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call, Response

Operation = pb.Offer.Operation

_SNAPSHOT_READS: dict[str, Callable[[Snapshot], Parts]] = {
    "GET_STATE": views.get_state,
    "GET_AGENTS": views.get_agents,
    "GET_FRAMEWORKS": views.get_frameworks,
    "GET_EXECUTORS": views.get_executors,
    "GET_TASKS": views.get_tasks,
}
_LARGE_READS: dict[str, Callable[[Master], Parts]] = {
    "GET_OPERATIONS": views.get_operations,
    "GET_ROLES": views.get_roles,
}
_SMALL_READS: dict[str, Callable[[Master, Shell], Any]] = {
    "GET_HEALTH": lambda master, shell: Response.GetHealth(healthy=True),
    "GET_VERSION": lambda master, shell: Response.GetVersion(version_info=version_info()),
    "GET_FLAGS": lambda master, shell: Response.GetFlags(flags=flag_messages(shell)),
    "GET_MASTER": lambda master, shell: Response.GetMaster(
        master_info=master.info, start_time=master.started_at, elected_time=master.started_at
    ),
    "GET_WEIGHTS": lambda master, shell: Response.GetWeights(weight_infos=master.registry.weights.values()),
    "GET_QUOTA": lambda master, shell: Response.GetQuota(status=roles.quota_status(master)),
}
# Each takes the call's payload. The answer is 200, once what it changed is durable.
_CHANGES: dict[str, Callable[[Master, Any], None]] = {
    "UPDATE_WEIGHTS": lambda master, call: roles.update_weights(master, call.weight_infos),
    "UPDATE_QUOTA": lambda master, call: roles.update_quota(master, call.quota_configs, call.force),
    "SET_QUOTA": lambda master, call: roles.set_quota(master, call.quota_request),
    "REMOVE_QUOTA": lambda master, call: roles.remove_quota(master, call.role),
    "TEARDOWN": lambda master, call: frameworks.tear_down(master, call.framework_id.value),
}
# The offer operation that each of these calls is. Apart from `agent_id`, the two have the same fields.
_OPERATIONS = {
    "RESERVE_RESOURCES": "RESERVE",
    "UNRESERVE_RESOURCES": "UNRESERVE",
    "CREATE_VOLUMES": "CREATE",
    "DESTROY_VOLUMES": "DESTROY",
    "GROW_VOLUME": "GROW_VOLUME",
    "SHRINK_VOLUME": "SHRINK_VOLUME",
}


class OperatorApi:
    def __init__(self, master: Master, shell: Shell) -> None:
        self._master, self._shell = master, shell

    def __call__(self, request: http.Request) -> http.Answer:
        call = parse_call(request, Call)
        name, encoding = type_name(call), accepted_encoding(request)
        if read := _SMALL_READS.get(name):
            payload = {name.lower(): read(self._master, self._shell)}
            return reply(encoding, Response(type=Response.Type.Value(name), **payload))
        if name in _SNAPSHOT_READS or name in _LARGE_READS:
            return http.Response(200, self._read(name, encoding), encoding.value)
        if change := _CHANGES.get(name):
            change(self._master, payload_of(call))
            return when_durable(self._shell)
        if kind := _OPERATIONS.get(name):
            fields = {field.name: value for field, value in payload_of(call).ListFields()}
            return operate(self._master, fields.pop("agent_id", pb.AgentID()).value, kind, **fields)
        raise UnsupportedError(f"The call {name} is not supported")

    def _read(self, name: str, encoding: Encoding) -> Pieces:
        if name in _LARGE_READS:
            parts = _LARGE_READS[name](self._master)
        else:
            parts = _SNAPSHOT_READS[name]((yield from take_snapshot(self._master)))
        whole = Parts(Response(type=Response.Type.Value(name)).SerializeToString(), **{name.lower(): parts})
        yield from message_pieces(Response, whole, encoding)


def operate(master: Master, agent_id: str, kind: str, **fields: Any) -> http.Response:
    details: dict[str, Any] = {kind.lower(): fields}
    operations.operate(master, agent_id, Operation(type=Operation.Type.Value(kind), **details))
    return http.ACCEPTED


async def when_durable(shell: Shell) -> http.Response:
    await shell.store.durable()
    return http.OK
