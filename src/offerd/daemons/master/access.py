"""Who may use each of the master's endpoints and operator calls. `v0.senders` does the same for messages."""

from collections.abc import Callable, Iterable
from typing import Any

from offerd.daemons.access import CHANGE, COMMON_CALLS, COMMON_ROUTES, PUBLIC, READ, Access, Rule
from offerd.daemons.audit import describe
from offerd.daemons.audit_log import MAX_VALUE_LENGTH
from offerd.daemons.flags.credential_files import read_credentials
from offerd.daemons.master.flags import MasterFlags
from offerd.daemons.tls import load_authority
from offerd.master.state.master import Master
from offerd.master.views.restricted import VIEW_ACTIONS, RestrictedMaster
from offerd.net.callers import Caller, Realm
from offerd.net.server.calls import payload_of
from offerd.wire import ids
from offerd.wire.codec import JSON
from offerd.wire.proto.master_pb2 import Call

_GET_SCHEDULE = Rule(Realm.READ, "get_maintenance_schedules")
_GET_STATUS = Rule(Realm.READ, "get_maintenance_statuses")
_SET_SCHEDULE = Rule(Realm.CHANGE, "update_maintenance_schedules")
_START = Rule(Realm.CHANGE, "start_maintenances")
_STOP = Rule(Realm.CHANGE, "stop_maintenances")

ROUTES = COMMON_ROUTES | {
    "": PUBLIC,  # The dashboard's page. A master that does not lead sends every caller to the one that does.
    "/offerd/web": PUBLIC,
    **{f"/offerd/sandbox/{name}": Rule(Realm.SANDBOX) for name in ("browse", "read", "text", "download")},
    "/redirect": PUBLIC,
    "/api/v1/scheduler": Rule(Realm.SCHEDULER),
    **dict.fromkeys(("/state-summary", "/frameworks", "/slaves", "/tasks", "/roles", "/offerd/why"), READ),
    **dict.fromkeys(("/offerd/usage", "/offerd/usage.csv", "/offerd/task-use"), READ),
    **{f"/offerd/{name}": READ for name in ("overview", "history", "agent-map", "offers", "requests", "roles")},
    "/offerd/offer-holders": READ,
    **{f"/offerd/{name}{many}": READ for name in ("task", "agent", "framework") for many in ("", "s")},
    **dict.fromkeys(("/registrar(1)/registry", "GET /weights", "GET /quota"), READ),
    **dict.fromkeys(("/weights", "/quota", "/teardown", "/offerd/kill"), CHANGE),
    **dict.fromkeys(("/reserve", "/unreserve", "/create-volumes", "/destroy-volumes"), CHANGE),
    "/maintenance/status": _GET_STATUS,
    "GET /maintenance/schedule": _GET_SCHEDULE,
    "/maintenance/schedule": _SET_SCHEDULE,
    "/machine/down": _START,
    "/machine/up": _STOP,
    **dict.fromkeys(("/offerd/whoami", "/offerd/token", "/offerd/may"), READ),
    **{f"/offerd/session{verb}": PUBLIC for verb in ("", "/begin", "/move", "/end")},  # Each checks its own proof.
    "/offerd/agent-metrics": COMMON_ROUTES["/metrics"],
    "GET /offerd/jobs": READ,  # The jobs framework applies the caller's rights to each job.
    "/offerd/jobs": Rule(Realm.CHANGE, has_secrets=True),
    **{f"/offerd/uploads/{name}": Rule(Realm.SCHEDULER) for name in ("keep", "piece")},
    "/offerd/uploads/copy": PUBLIC,  # The request holds a name that only masters know.
    "/offerd/invite": Rule(Realm.CHANGE, "manage_users"),
    "/offerd/join": PUBLIC,  # The request holds a token from /offerd/invite.
    "/offerd/users": Rule(Realm.CALLS, "manage_users"),  # Opening the state to monitors does not open this list.
    **{f"/offerd/users/{verb}": Rule(Realm.CHANGE, "manage_users") for verb in ("add", "change", "revoke")},
}
CALLS = COMMON_CALLS | {
    **dict.fromkeys(("GET_AGENTS", "GET_ROLES", "GET_WEIGHTS", "GET_QUOTA", "GET_MASTER", "SUBSCRIBE"), READ),
    **dict.fromkeys(("UPDATE_WEIGHTS", "UPDATE_QUOTA", "SET_QUOTA", "REMOVE_QUOTA", "TEARDOWN"), CHANGE),
    # The core asks the ACLs about these, as it does when a framework makes them.
    **dict.fromkeys(("RESERVE_RESOURCES", "UNRESERVE_RESOURCES", "CREATE_VOLUMES", "DESTROY_VOLUMES"), CHANGE),
    **dict.fromkeys(("GROW_VOLUME", "SHRINK_VOLUME"), CHANGE),
    "GET_MAINTENANCE_STATUS": _GET_STATUS,
    "GET_MAINTENANCE_SCHEDULE": _GET_SCHEDULE,
    "UPDATE_MAINTENANCE_SCHEDULE": _SET_SCHEDULE,
    "START_MAINTENANCE": _START,
    "STOP_MAINTENANCE": _STOP,
    "DRAIN_AGENT": Rule(Realm.CHANGE, "drain_agents"),
    "DEACTIVATE_AGENT": Rule(Realm.CHANGE, "deactivate_agents"),
    "REACTIVATE_AGENT": Rule(Realm.CHANGE, "reactivate_agents"),
    "MARK_AGENT_GONE": Rule(Realm.CHANGE, "mark_agents_gone"),
}


def _framework_principals(master: Master, call: Call.Teardown) -> list[str]:
    framework = master.frameworks.get(ids.encode(call.framework_id.value))
    return [framework.info.principal] if framework else []


# Calls that are authorized for each object that they name: the ACL's action, and how to list the objects.
_OBJECTS: dict[str, tuple[str, Callable[[Master, Any], Iterable[str]]]] = {
    "UPDATE_WEIGHTS": ("update_weights", lambda master, call: (it.role.strip() for it in call.weight_infos)),
    "UPDATE_QUOTA": ("update_quotas", lambda master, call: (it.role for it in call.quota_configs)),
    "SET_QUOTA": ("update_quotas", lambda master, call: [call.quota_request.role]),
    "REMOVE_QUOTA": ("update_quotas", lambda master, call: [call.role]),
    "TEARDOWN": ("teardown_frameworks", _framework_principals),
}
_SWITCHES = {
    Realm.SCHEDULER: "authenticate_http_frameworks",
    Realm.DRIVER: "authenticate_frameworks",
    Realm.AGENT: "authenticate_agents",
}


def _call_of(name: str, fields: dict[str, Any]) -> Call:
    payload: dict[str, Any] = {name.lower(): fields}
    return Call(type=Call.Type.Value(name), **payload)


class MasterAccess(Access):
    def __init__(self, flags: MasterFlags) -> None:
        credentials = read_credentials(flags.credentials) if flags.credentials else {}
        super().__init__(flags, "--credentials", credentials, _SWITCHES, ROUTES, CALLS)
        self.authority = load_authority(flags.ca_key_file, flags) if flags.ca_key_file else None

    def admit(self, master: Master, caller: Caller, name: str, call: Call) -> None:
        """Raise unless the caller may make this operator call."""
        if CALLS.get(name, READ).realm is Realm.CHANGE and call.ByteSize() <= MAX_VALUE_LENGTH:
            describe(caller, request=JSON.encode(call).decode(errors="replace"))
        self.admit_call(caller, name)
        self._require_objects(master, caller, name, call)

    def _require_objects(self, master: Master, caller: Caller, name: str, call: Call) -> None:
        if (permits := self.permits(caller)) is None:
            return
        if name in _OBJECTS:
            action, named = _OBJECTS[name]
            permits.require(action, named(master, payload_of(call)))
        elif name == "DRAIN_AGENT" and call.drain_agent.mark_gone:
            permits.require("mark_agents_gone")
        elif name == "REACTIVATE_AGENT" and call.reactivate_agent.cancel_drain:
            permits.require("drain_agents")

    def admit_like(self, master: Master, caller: Caller, name: str, **fields: Any) -> None:
        """Authorize a legacy endpoint as the operator call `name` with these fields."""
        described = dict(caller.peer.audited)  # The audit log names the endpoint, and not the call.
        try:
            self.admit(master, caller, name, _call_of(name, fields))
        finally:
            caller.peer.audited = described

    def require_like(self, master: Master, caller: Caller, name: str, **fields: Any) -> None:
        """Raise unless the caller could make the operator call `name` with these fields. Nothing is logged."""
        self.require_call(caller, name)
        self._require_objects(master, caller, name, _call_of(name, fields))

    def view(self, master: Master, caller: Caller) -> Master:
        """The master as this caller may see it, for functions that only read."""
        permits, shows_commands = self.evaluator.permits(caller.principal), self.shows_commands(caller)
        is_whole = shows_commands and permits.allow_all(*VIEW_ACTIONS)
        return master if is_whole else RestrictedMaster(master, permits, shows_commands)
