"""Mesos's HTTP endpoints from before the v1 API, with /metrics, /offerd/why and /offerd/kill."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TypeAlias

from google.protobuf.message import Message

from offerd.daemons.common_routes import VERSION_JSON, legacy_json, metrics_json
from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.handling import when_durable
from offerd.daemons.master.api.operator import operate, refuse_file, run_command
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.master.long_calls import LongCalls
from offerd.daemons.prometheus import scrape
from offerd.daemons.shell import Shell
from offerd.master import roles
from offerd.master.agents import maintenance
from offerd.master.frameworks import teardown
from offerd.master.registry.transfer import export_registry
from offerd.master.state.master import Master
from offerd.master.tasks.kills import send_kill
from offerd.master.views import legacy
from offerd.master.views.metrics import metrics
from offerd.master.views.paged.waiting import why
from offerd.model.errors import ConflictError, InvalidError, NotFoundError
from offerd.model.metrics import Samples
from offerd.model.parsers import number
from offerd.model.tasks import TASK_STATE_NAMES, TERMINAL_TASK_STATES
from offerd.net.http import ACCEPTED, Answer, Request, Response, parameter
from offerd.net.server.router import POST, READ
from offerd.wire import ids
from offerd.wire.codec import JSON, parse_json_list_in_steps
from offerd.wire.documents import encoded_pieces
from offerd.wire.json.rendering import renderer
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.maintenance_pb2 import ClusterStatus, Schedule
from offerd.wire.proto.quota_pb2 import QuotaRequest, QuotaStatus
from offerd.wire.steps import Job, Pieces, Steps

MAX_GRACE_SECONDS = 10**9

Read: TypeAlias = Callable[[Master, Request], object]

# Older tools ask for these with `.json` at the end.
_ALIASED = ("/state", "/roles", "/tasks", "/state-summary", "/slaves", "/frameworks", "/files/debug")
# Each endpoint that takes a form, its operation, and the field that lists the resources.
_FORM_OPERATIONS = {
    "/reserve": ("RESERVE", "resources"),
    "/unreserve": ("UNRESERVE", "resources"),
    "/create-volumes": ("CREATE", "volumes"),
    "/destroy-volumes": ("DESTROY", "volumes"),
}


class Endpoints:
    def __init__(self, master: Master, shell: Shell, access: MasterAccess) -> None:
        self._master, self._shell, self._access = master, shell, access
        self._run = partial(run_command, shell, LongCalls(master.backlog))

    def add_routes(self, flags: MasterFlags, jobs_metrics: Callable[[], Samples]) -> None:
        shell, add = self._shell, self._shell.router.add
        for path, read in _reads(flags, self._access).items():
            methods = ("GET", "HEAD") if path.startswith("/maintenance") else READ
            for alias in (path, f"{path}.json") if path in _ALIASED else (path,):
                add(alias, partial(self._read, read), methods)
        add("/metrics", partial(self._scrape, jobs_metrics))
        add("/weights", self._weights, ("GET", "PUT"))
        add("/quota", self._quota, ("GET", "POST", "DELETE"))
        add("/maintenance/schedule", self._schedule, ("GET", "POST"))
        add("/machine/down", partial(self._machines, maintenance.start_maintenance), POST)
        add("/machine/up", partial(self._machines, maintenance.stop_maintenance), POST)
        add("/teardown", self._teardown, POST)
        add("/offerd/kill", self._kill_task, POST)
        add("/redirect", lambda request: Response(307, headers={"Location": f"//{shell.hostname}:{shell.port}"}))
        for path in ("/files/browse", "/files/read", "/files/download"):
            add(path, lambda request: refuse_file(parameter(request.query, "path")))
        for path, (kind, listed) in _FORM_OPERATIONS.items():
            add(path, partial(self._operate, kind, listed), POST)

    def _scrape(self, jobs_metrics: Callable[[], Samples], request: Request) -> Answer:
        own = metrics(self._access.view(self._master, request.caller))
        return scrape(chain(own, jobs_metrics()), self._shell.tls)

    def _read(self, read: Read, request: Request) -> Answer:
        value = read(self._access.view(self._master, request.caller), request)
        return when_durable(self._shell, legacy_json(request, value))

    def _weights(self, request: Request) -> Answer:
        def listed(master: Master, _: Request) -> Pieces:
            yield from renderer(pb.WeightInfo.DESCRIPTOR).list_pieces((yield from roles.weight_infos(master)))

        def update() -> Job:
            infos = yield from parse_json_list_in_steps(pb.WeightInfo, request.body)
            self._access.admit_like(self._master, request.caller, "UPDATE_WEIGHTS", weight_infos=infos)
            yield from roles.update_weights(self._master, infos)

        return self._read(listed, request) if request.method == b"GET" else self._run(request, update())

    def _quota(self, request: Request) -> Answer:
        def update() -> Job:
            quota = yield from JSON.parse_in_steps(QuotaRequest, request.body)
            self._access.admit_like(self._master, request.caller, "SET_QUOTA", quota_request=quota)
            yield from roles.set_quota(self._master, quota)

        if request.method == b"GET":
            return self._read(lambda master, _: _json(QuotaStatus, roles.quota_status(master)), request)
        if request.method == b"POST":
            return self._run(request, update())
        if not (role := request.path.partition("/quota/")[2]):
            raise InvalidError("Name the role whose quota to remove, as in DELETE /quota/web")
        self._access.admit_like(self._master, request.caller, "REMOVE_QUOTA", role=role)
        return self._run(request, roles.remove_quota(self._master, role))

    def _schedule(self, request: Request) -> Answer:
        def update() -> Job:
            schedule = yield from JSON.parse_in_steps(Schedule, request.body)
            yield from maintenance.update_schedule(self._master, schedule)

        if request.method == b"GET":
            return self._read(lambda master, _: _json(Schedule, maintenance.encoded_schedule(master)), request)
        return self._run(request, update())

    def _machines(self, change: Callable[[Master, list[pb.MachineID]], Job], request: Request) -> Answer:
        def steps() -> Job:
            yield from change(self._master, (yield from parse_json_list_in_steps(pb.MachineID, request.body)))

        return self._run(request, steps())

    def _teardown(self, request: Request) -> Answer:
        framework_id = parameter(request.form, "frameworkId")
        self._access.admit_like(self._master, request.caller, "TEARDOWN", framework_id={"value": framework_id})
        teardown.tear_down(self._master, framework_id)
        return when_durable(self._shell)

    def _operate(self, kind: str, listed: str, request: Request) -> Answer:
        def steps() -> Job:
            form, given = request.form, {}
            for name in [listed, "source"] if kind == "RESERVE" and "source" in form else [listed]:
                given[name] = yield from parse_json_list_in_steps(pb.Resource, parameter(form, name).encode())
            yield from operate(self._master, parameter(form, "slaveId"), kind, request.caller.principal, **given)

        return self._run(request, steps(), ACCEPTED)

    def _kill_task(self, request: Request) -> Answer:
        """Serve /offerd/kill, which Mesos lacks. The form has `frameworkId`, `taskId`, and maybe `grace` in seconds."""
        master, form = self._master, request.form
        framework_id, task_id = parameter(form, "frameworkId"), parameter(form, "taskId")
        # TEARDOWN's ACL applies. A new ACL would be missing from existing rules, and so be open to all by default.
        self._access.admit_like(master, request.caller, "TEARDOWN", framework_id={"value": framework_id})
        key, policy = ids.encode(task_id), _kill_policy(form.get("grace"))
        if (framework := master.frameworks.get(ids.encode(framework_id))) is None:
            raise NotFoundError(f"No framework has the ID {framework_id!r}")
        if key not in framework.tasks and key in framework.unreachable_tasks:
            raise ConflictError(f"The agent of task {task_id!r} is unreachable; wait for it, or mark it gone")
        if (task := framework.tasks.get(key)) is None:
            raise NotFoundError(f"Framework {framework_id} has no live task {task_id!r}")
        if task.state in TERMINAL_TASK_STATES:
            raise NotFoundError(f"Task {task_id!r} has ended already, as {TASK_STATE_NAMES[task.state]}")
        send_kill(master, task, policy, internal.KillCause(message="an operator killed it"))
        return when_durable(self._shell, ACCEPTED)


def _reads(flags: MasterFlags, access: MasterAccess) -> dict[str, Read]:
    """The read-only endpoints by path. Each function gets the master as the caller may see it."""
    cluster = {"cluster": flags.cluster} if flags.cluster else {}
    return {
        "/state": lambda master, request: legacy.state(
            master, {**VERSION_JSON, **access.visible_flags(request.caller), **cluster}
        ),
        "/state-summary": lambda master, request: legacy.state_summary(
            master, {"hostname": master.info.hostname, **cluster}
        ),
        "/frameworks": lambda master, request: legacy.frameworks(master, request.query.get("framework_id")),
        "/slaves": lambda master, request: legacy.slaves(master, request.query.get("slave_id")),
        "/tasks": lambda master, request: legacy.tasks(master, request.query),
        "/roles": lambda master, request: legacy.roles(master),
        "/maintenance/status": lambda master, request: _json(ClusterStatus, maintenance.maintenance_status(master)),
        "/metrics/snapshot": lambda master, request: metrics_json(metrics(master)),
        "/registrar(1)/registry": partial(_registry, access),
        "/files/debug": lambda master, request: {},
        "/offerd/why": lambda master, request: why(
            master, parameter(request.query, "name"), request.query.get("request")
        ),
    }


def _registry(access: MasterAccess, master: Master, request: Request) -> Pieces:
    whole, permits = export_registry(master.registry), access.permits(request.caller)
    if permits and not permits.allow_all("get_maintenance_schedules", "get_maintenance_statuses"):
        whole.ClearField("schedules")
    yield from maintenance.list_machines(master, whole)
    yield from encoded_pieces(type(whole), whole.SerializeToString(), JSON)


def _json(kind: type[Message], encoding: Steps[bytes]) -> Pieces:
    yield from encoded_pieces(kind, (yield from encoding), JSON)


def _kill_policy(grace: str | None) -> bytes | None:
    if grace is None:
        return None
    try:
        seconds = number(0, MAX_GRACE_SECONDS)(grace)
    except ValueError as error:
        raise InvalidError(f"Bad 'grace': {error}, in seconds") from None
    return pb.KillPolicy(grace_period=pb.DurationInfo(nanoseconds=round(seconds * 1e9))).SerializeToString()
