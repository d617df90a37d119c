"""The master's v1 operator API. Each call is one row in one of the tables below, and has a rule in `access.CALLS`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from offerd.daemons import common_routes as common
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.handling import when_durable
from offerd.daemons.master.long_calls import LongCalls, outcome
from offerd.daemons.shell import Shell
from offerd.master import roles
from offerd.master.agents import draining, maintenance, removal
from offerd.master.frameworks import teardown
from offerd.master.operations import applying
from offerd.master.settings import HEARTBEAT_SECONDS
from offerd.master.state.master import Master
from offerd.master.views import operator as views
from offerd.master.views.metrics import metrics
from offerd.master.views.restricted import RestrictedMaster, RestrictedStream
from offerd.master.views.snapshot import Snapshot, finish_snapshot, take_raw_snapshot, take_snapshot
from offerd.model.access.users import Login
from offerd.model.errors import NotFoundError, UnsupportedError
from offerd.model.services import EventStream
from offerd.net import http
from offerd.net.server.calls import accepted_encoding, parse_call, payload_of, reply, sent_encoding, type_name
from offerd.net.server.event_streams import RecordStream
from offerd.wire.codec import STEP_BYTES, Encoding
from offerd.wire.documents import MessageParts, encoded_pieces, message_pieces
from offerd.wire.framing import field, fields
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call, Event, Response
from offerd.wire.steps import Job, Pieces, Steps, without_result

Operation = pb.Offer.Operation
T = TypeVar("T")

_OPERATORS = "operators"  # All operators' commands share this one queue.


def refuse_file(path: str) -> NoReturn:
    raise NotFoundError(f"No file at {path!r}: the master serves none, and logs to its standard error")


def _payload(steps: Steps[T], frame: Callable[[int, T], bytes]) -> Steps[bytes]:
    """Encode the result of the steps as field 1 of a response's payload."""
    return frame(1, (yield from steps))


# Reads of tasks, agents and frameworks, which must be consistent with each other.
_SNAPSHOT_READS: dict[str, Callable[[Snapshot], MessageParts]] = {
    "GET_STATE": views.get_state,
    "GET_AGENTS": views.get_agents,
    "GET_FRAMEWORKS": views.get_frameworks,
    "GET_EXECUTORS": views.get_executors,
    "GET_TASKS": views.get_tasks,
}
# Other reads that list many items.
_LARGE_READS: dict[str, Callable[[Master], MessageParts]] = {
    "GET_OPERATIONS": views.get_operations,
    "GET_ROLES": views.get_roles,
    "GET_METRICS": lambda master: MessageParts(
        metrics=map(pb.Metric.SerializeToString, common.metric_messages(metrics(master)))
    ),
}
# Reads that are answered at once. Each returns the message for the response's field of the call's name.
_SMALL_READS: dict[str, Callable[[Master, Shell], Any]] = {
    "GET_HEALTH": lambda master, shell: Response.GetHealth(healthy=True),
    "GET_VERSION": lambda master, shell: Response.GetVersion(version_info=common.version_info()),
    "GET_FLAGS": lambda master, shell: Response.GetFlags(flags=common.flag_messages(shell)),
    "GET_LOGGING_LEVEL": lambda master, shell: Response.GetLoggingLevel(level=common.logging_level()),
    "GET_MASTER": lambda master, shell: Response.GetMaster(
        master_info=master.info, start_time=master.started_at, elected_time=master.started_at
    ),
}
# Reads of the registry. Each returns its encoded payload, in steps.
_ENCODED_READS: dict[str, Callable[[Master], Steps[bytes]]] = {
    "GET_WEIGHTS": lambda master: _payload(roles.weight_infos(master), fields),
    "GET_QUOTA": lambda master: _payload(roles.quota_status(master), field),
    "GET_MAINTENANCE_STATUS": lambda master: _payload(maintenance.maintenance_status(master), field),
    "GET_MAINTENANCE_SCHEDULE": lambda master: _payload(maintenance.encoded_schedule(master), field),
}
# Calls that change something. Each takes the call's payload, and returns any steps that are left. The answer is 200,
# once the change is durable.
COMMANDS: dict[str, Callable[[Master, Any], Job | None]] = {
    "SET_LOGGING_LEVEL": lambda master, call: common.set_logging_level(call.level, call.duration),
    "UPDATE_WEIGHTS": lambda master, call: roles.update_weights(master, call.weight_infos),
    "UPDATE_QUOTA": lambda master, call: roles.update_quota(master, call.quota_configs, call.force),
    "SET_QUOTA": lambda master, call: roles.set_quota(master, call.quota_request),
    "REMOVE_QUOTA": lambda master, call: roles.remove_quota(master, call.role),
    "TEARDOWN": lambda master, call: teardown.tear_down(master, call.framework_id.value),
    "UPDATE_MAINTENANCE_SCHEDULE": lambda master, call: maintenance.update_schedule(master, call.schedule),
    "START_MAINTENANCE": lambda master, call: maintenance.start_maintenance(master, call.machines),
    "STOP_MAINTENANCE": lambda master, call: maintenance.stop_maintenance(master, call.machines),
    "DRAIN_AGENT": draining.drain_agent,
    "DEACTIVATE_AGENT": lambda master, call: draining.deactivate_agent(master, call.agent_id),
    "REACTIVATE_AGENT": lambda master, call: draining.reactivate_agent(master, call.agent_id, call.cancel_drain),
    "MARK_AGENT_GONE": lambda master, call: removal.mark_gone(master, call.agent_id.value),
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
    def __init__(self, master: Master, shell: Shell, access: MasterAccess) -> None:
        self._master, self._shell, self._access = master, shell, access
        self._calls = LongCalls(master.backlog)

    def __call__(self, request: http.Request) -> http.Answer:
        if len(request.body) > STEP_BYTES:
            return self._serve_large(request)
        return self._serve(request, parse_call(request, Call))

    async def _serve_large(self, request: http.Request) -> http.Response | http.Takeover:
        steps = sent_encoding(request).parse_in_steps(Call, request.body)
        call = await outcome(self._calls.submit(object(), steps, len(request.body)))
        return await outcome(self._serve(request, call))

    def _serve(self, request: http.Request, call: Call) -> http.Answer:
        name, encoding = type_name(call), accepted_encoding(request)
        self._access.admit(self._master, request.caller, name, call)
        visible = self._access.view(self._master, request.caller)
        if read := _SMALL_READS.get(name):
            payload = {name.lower(): read(visible, self._shell)}
            return when_durable(self._shell, reply(encoding, Response(type=Response.Type.Value(name), **payload)))
        if call.type == Call.GET_METRICS:
            payload_of(call)  # As in Mesos, the payload must be there, although nothing in it is used.
        if name in _SNAPSHOT_READS or name in _LARGE_READS or name in _ENCODED_READS:
            return self._answer_read(visible, name, encoding)
        if command := COMMANDS.get(name):
            return run_command(self._shell, self._calls, request, command(self._master, payload_of(call)))
        if kind := _OPERATIONS.get(name):
            given = {declared.name: value for declared, value in payload_of(call).ListFields()}
            agent_id = given.pop("agent_id", pb.AgentID()).value
            steps = operate(self._master, agent_id, kind, request.caller.principal, **given)
            return run_command(self._shell, self._calls, request, steps, http.ACCEPTED)
        if call.type in (Call.LIST_FILES, Call.READ_FILE):
            refuse_file(payload_of(call).path)
        if call.type == Call.SUBSCRIBE:
            stream = RecordStream(self._shell.turn, encoding, Event, HEARTBEAT_SECONDS)
            events = RestrictedStream(stream, visible) if isinstance(visible, RestrictedMaster) else stream
            login = self._master.evaluator.logins.get(request.caller.principal or "")
            first_event = self._subscribed(visible, events, encoding, request, login)
            return stream.response(partial(visible.subscribers.remove, events), first_event)
        raise UnsupportedError(f"The call {name} is not supported")

    async def _answer_read(self, visible: Master, name: str, encoding: Encoding) -> http.Response:
        lengths: list[int] = []
        pieces = self._read(visible, name, encoding, lengths.append)
        response = await when_durable(self._shell, http.Response(200, pieces, encoding.value))
        return replace(response, length=lengths[0]) if lengths else response

    def _read(self, visible: Master, name: str, encoding: Encoding, on_length: Callable[[int], object]) -> Pieces:
        head = Response(type=Response.Type.Value(name)).SerializeToString()
        if name in _ENCODED_READS:
            payload = yield from _ENCODED_READS[name](visible)
            number = Response.DESCRIPTOR.fields_by_name[name.lower()].number
            yield from encoded_pieces(Response, head + field(number, payload), encoding)
            return
        if name in _LARGE_READS:
            parts = _LARGE_READS[name](visible)
        else:
            parts = _SNAPSHOT_READS[name]((yield from take_snapshot(visible)))
        whole = MessageParts(head, **{name.lower(): parts})
        yield from message_pieces(Response, whole, encoding, on_length)

    def _subscribed(
        self, visible: Master, stream: EventStream, encoding: Encoding, request: http.Request, login: Login | None
    ) -> Pieces:
        snapshot = yield from take_raw_snapshot(visible)
        if self._master.evaluator.logins.get(request.caller.principal or "") is not login:
            stream.close()  # The reader's rights have changed since `visible` was made.
            return
        # Subscribe in the step that took the snapshot, so that no event is missed or sent twice.
        self._master.subscribers.add(stream, request.caller.peer.account, request.caller.principal)
        head = Event.Subscribed(heartbeat_interval_seconds=HEARTBEAT_SECONDS).SerializeToString()
        subscribed = MessageParts(head, get_state=views.get_state((yield from finish_snapshot(visible, snapshot))))
        event = MessageParts(Event(type=Event.SUBSCRIBED).SerializeToString(), subscribed=subscribed)
        yield from message_pieces(Event, event, encoding)


def operate(master: Master, agent_id: str, kind: str, principal: str | None, **given: Any) -> Job:
    details: dict[str, Any] = {kind.lower(): given}
    return applying.operate(master, agent_id, Operation(type=Operation.Type.Value(kind), **details), principal)


def run_command(
    shell: Shell, calls: LongCalls, request: http.Request, steps: Job | None, response: http.Response = http.OK
) -> http.Answer:
    """Run a command's steps, and answer once its change is durable.

    Commands with steps run one at a time. Only they change weights, quotas and the maintenance schedule, so what one
    has checked of those still holds after a pause. Other commands run at once, and may change agents and frameworks.
    """

    async def answer() -> http.Response:
        await outcome(submitted)
        return await when_durable(shell, response)

    submitted = calls.submit(_OPERATORS, without_result(steps), len(request.body)) if steps else None
    return answer()
