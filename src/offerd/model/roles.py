"""Role names. A role is a path such as `eng/web`, or `*` for frameworks that name none."""

import re
from collections.abc import Iterable, Iterator

from offerd.model.errors import InvalidError

DEFAULT_ROLE = "*"
MAX_ROLE_LENGTH = 1024
MAX_ROLE_DEPTH = 32
MAX_ROLES_IN_A_CALL = 20_000

_FORBIDDEN = re.compile(r"[\x00-\x20\x7f]")


def validate_role(role: str) -> str:
    if role == DEFAULT_ROLE:
        return role
    if len(role) > MAX_ROLE_LENGTH or role.count("/") >= MAX_ROLE_DEPTH:
        raise InvalidError(f"Role '{role[:60]}...' is over {MAX_ROLE_LENGTH} characters or {MAX_ROLE_DEPTH} levels")
    if not role:
        raise InvalidError("Role names cannot be the empty string")
    for part in role.split("/"):
        if not part:
            raise InvalidError(f"Role {role!r} cannot start or end with a slash, or have two in a row")
        if part in (".", "..", "*"):
            raise InvalidError(f"Role {role!r} cannot include '{part}' as a component")
        if part.startswith("-"):
            raise InvalidError(f"Role {role!r} has a component that starts with a dash")
        if _FORBIDDEN.search(part):
            raise InvalidError(f"Role {role!r} contains white space or a control character")
    return role


def require_few_roles(roles: Iterable[str]) -> None:
    """Refuse a call that names too many roles. Ancestors count too, since the allocator keeps a record of each."""
    named: set[str] = set()
    for role in roles:
        named.update(lineage(role[:MAX_ROLE_LENGTH]))
        if len(named) > MAX_ROLES_IN_A_CALL:
            raise InvalidError(f"A call may name at most {MAX_ROLES_IN_A_CALL} roles, with their ancestors; split it")


def parent_of(role: str) -> str | None:
    return role.rpartition("/")[0] or None


def lineage(role: str) -> Iterator[str]:
    """The role, then its parent, and so on to the top."""
    while role:
        yield role
        role = role.rpartition("/")[0]


def is_within(role: str, ancestor: str) -> bool:
    """Whether `role` is `ancestor` or lies below it."""
    return role == ancestor or role.startswith(ancestor + "/")
