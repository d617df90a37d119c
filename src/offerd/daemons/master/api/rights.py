"""/offerd/may: whether the caller may do something, so that the dashboard shows only the buttons that would work.

Each question goes through the checks of the call itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from offerd.daemons.master.access import ROUTES, MasterAccess
from offerd.daemons.master.api.handling import READS, private_json
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.net.callers import Caller, Realm
from offerd.net.http import HttpError, Request, Response, parameter

# For each action that is an operator call: the call, and its fields for the object that `on` names.
_CALLS: dict[str, tuple[str, Callable[[str], dict[str, Any]]]] = {
    "kill": ("TEARDOWN", lambda framework: {"framework_id": {"value": framework}}),
    "drain": ("DRAIN_AGENT", lambda _: {}),
    "cancel-drain": ("REACTIVATE_AGENT", lambda _: {"cancel_drain": True}),
    "reactivate": ("REACTIVATE_AGENT", lambda _: {}),
    "mark-gone": ("MARK_AGENT_GONE", lambda _: {}),
    "quota": ("UPDATE_QUOTA", lambda role: {"quota_configs": [{"role": role}]}),
}
_JOB_ACTIONS = ("stop-work", "start-work")  # The jobs framework then decides about each job, and says so in its record.


def add_rights(master: Master, shell: Shell, access: MasterAccess) -> None:
    shell.router.add("/offerd/may", partial(_answer, master, access), READS)


def _answer(master: Master, access: MasterAccess, request: Request) -> Response:
    fields = request.query
    try:
        _require(master, access, request.caller, parameter(fields, "do"), fields.get("on", ""))
        is_allowed = True
    except (ForbiddenError, HttpError):
        is_allowed = False
    return private_json({"allowed": is_allowed})


def _require(master: Master, access: MasterAccess, caller: Caller, action: str, subject: str) -> None:
    if action in _CALLS:
        name, fields = _CALLS[action]
        access.require_like(master, caller, name, **fields(subject))
    elif action in _JOB_ACTIONS:
        access.authenticator.require(caller, (rule := ROUTES["/offerd/jobs"]).realm)
        access.authorize(caller, rule)
        if action == "start-work":
            access.authenticator.require(caller, Realm.SCHEDULER)
    else:
        raise InvalidError(f"There is no action {action[:100]!r}. Choose from: {', '.join((*_CALLS, *_JOB_ACTIONS))}")
