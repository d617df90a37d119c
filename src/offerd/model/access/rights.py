"""What each kind of user may do, as a table of the ACLs' actions. An action without a row is refused.

Mesos's rules look only at an action's object, such as a role or a Unix user. These also look at the *owner*: the
principal of the framework whose task, sandbox or container is asked for. Two users may so share an account.
"""

from collections.abc import Callable
from typing import NamedTuple

from offerd.model.access.acls import ACTIONS, ENDPOINTS
from offerd.model.access.users import SUBTREE, User, UserKind
from offerd.model.roles import DEFAULT_ROLE, is_within


class Right(NamedTuple):
    holds: Callable[[User, str | None, str | None], bool]  # Given the user, the object and the owner.
    limit: str = ""  # For a refusal, what the user may do. `{roles}` and the like stand for her lists.


def has_role(user: User, role: str | None) -> bool:
    return role is not None and (
        role in user.roles or any(it.endswith(SUBTREE) and role.startswith(it[:-1]) for it in user.roles)
    )


def _manages(user: User, role: str | None) -> bool:
    return role is not None and any(role.startswith(f"{it}/") for it in user.manages)


def _sees_role(user: User, role: str | None) -> bool:
    """The roles above hers are shown too, since their quota limits her."""
    is_above = role is not None and any(is_within(it, role) for it in (*user.roles, *user.manages))
    return role == DEFAULT_ROLE or is_above or has_role(user, role) or _manages(user, role)


EVERYTHING = Right(lambda user, name, owner: True)
_OWN_WORK = Right(lambda user, name, owner: owner == user.name, "may do this only with the user's own work")
_OWN_NAME = Right(lambda user, name, owner: name == user.name, _OWN_WORK.limit)
_ROLES = Right(lambda user, name, owner: has_role(user, name), "has only the roles {roles}")
_ACCOUNTS = Right(lambda user, name, owner: name in user.run_as, "may run only as {run_as}")
_MANAGED = Right(lambda user, name, owner: _manages(user, name), "may do this only below managed roles: {manages}")
_SEEN_ROLES = Right(lambda user, name, owner: _sees_role(user, name), _ROLES.limit)
_RESERVING = Right(
    lambda user, name, owner: user.reserve and has_role(user, name), "needs the grant --reserve, and one of {roles}"
)
_READ_ENDPOINTS = Right(lambda user, name, owner: name in ENDPOINTS and name != "/logging/toggle", "may only read")

_VIEWS_OF_WORK = ("view_frameworks", "view_tasks", "view_executors", "view_containers")
_FOR_READERS = {
    "get_endpoints": _READ_ENDPOINTS,
    **dict.fromkeys(("get_maintenance_schedules", "get_maintenance_statuses"), EVERYTHING),
}
RIGHTS: dict[UserKind, dict[str, Right]] = {
    UserKind.ADMIN: dict.fromkeys(ACTIONS, EVERYTHING),
    UserKind.AGENT: {"register_agents": EVERYTHING},
    UserKind.VIEWER: {
        **_FOR_READERS,
        **dict.fromkeys((*_VIEWS_OF_WORK, "view_standalone_containers"), EVERYTHING),
        **dict.fromkeys(("view_roles", "get_quotas", "view_flags"), EVERYTHING),
    },
    UserKind.USER: {
        **_FOR_READERS,
        **dict.fromkeys((*_VIEWS_OF_WORK, "access_sandboxes", "resize_volumes"), _OWN_WORK),
        **{f"attach_containers_{side}": _OWN_WORK for side in ("input", "output")},
        **{f"{verb}_nested_containers": _OWN_WORK for verb in ("wait", "kill", "remove")},
        **{f"launch_nested_{what}_under_parent_with_user": _OWN_WORK for what in ("containers", "container_sessions")},
        **{f"launch_nested_{what}_as_user": _ACCOUNTS for what in ("containers", "container_sessions")},
        **dict.fromkeys(("teardown_frameworks", "unreserve_resources", "destroy_volumes"), _OWN_NAME),
        **dict.fromkeys(("register_frameworks", "create_volumes"), _ROLES),
        **dict.fromkeys(("update_quotas", "update_weights"), _MANAGED),
        **dict.fromkeys(("view_roles", "get_quotas"), _SEEN_ROLES),
        "reserve_resources": _RESERVING,
        "run_tasks": _ACCOUNTS,
    },
}


def explain(user: User, action: str) -> str:
    """Say why the action is refused to the user."""
    if (right := RIGHTS[user.kind].get(action)) is None:
        return f"the {user.kind} '{user.name}' has no such right; ask an administrator"
    lists = {name: ", ".join(getattr(user, name)) or "none" for name in ("roles", "run_as", "manages")}
    return f"the user '{user.name}' {right.limit.format_map(lists)}"
