"""Mesos's ACLs. An action is the name of a list of rules, and the first rule that fits a request decides it.

A rule pairs principals with objects. `ANY` and `NONE` fit everything, and a `NONE` on either side refuses. A request
with no principal, or with no object, fits only those two. If no rule fits, `permissive` decides.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from offerd.model.access.strict_json import parse_strictly
from offerd.model.access.users import SUBTREE
from offerd.model.errors import InvalidError
from offerd.wire.proto.acls_pb2 import ACL, ACLs

ACTIONS = tuple(field.name for field in ACLs.DESCRIPTOR.fields if field.message_type)
ENDPOINTS = (
    "/containers",
    "/containerizer/debug",
    "/files/debug",
    "/logging/toggle",
    "/metrics/snapshot",
    "/monitor/statistics",
)

_NAMED_OBJECTS = ("roles", "users", "paths", "framework_principals", "reserver_principals", "creator_principals")
_ONLY_ANY_OR_NONE = ("manage_users",)  # Whoever may add one user may add an administrator.


class Rule(NamedTuple):
    objects: frozenset[str] | None  # None fits all.
    subtrees: tuple[str, ...]  # `a/` for each `a/%`.
    allows: bool

    def fits(self, name: str | None) -> bool:
        return self.objects is None or name in self.objects or (name is not None and name.startswith(self.subtrees))


class Rules(NamedTuple):
    """The rules of one daemon's ACLs that fit one principal."""

    by_action: dict[str, list[Rule]]
    permissive: bool

    def allow(self, action: str, name: str | None) -> bool:
        for rule in self.by_action.get(action, ()):
            if rule.fits(name):
                return rule.allows
        return self.permissive

    def allow_all(self, action: str) -> bool:
        for rule in self.by_action.get(action, ()):
            if not rule.allows or rule.objects is None:
                return rule.allows
        return self.permissive


class Acls:
    def __init__(self, message: ACLs) -> None:
        self._permissive = message.permissive
        self._rules = [
            (action, _names(it.principals), _rule(action, it)) for action in ACTIONS for it in getattr(message, action)
        ]

    def rules_for(self, names: Collection[str | None]) -> Rules:
        """The rules for a principal that goes by these names."""
        by_action: dict[str, list[Rule]] = {}
        for action, principals, rule in self._rules:
            if principals is None or not principals.isdisjoint(names):
                by_action.setdefault(action, []).append(rule)
        return Rules(by_action, self._permissive)


def parse_acls(text: str) -> Acls:
    return Acls(parse_strictly(ACLs, text))


def _rule(action: str, message: Any) -> Rule:
    kind = message.DESCRIPTOR.fields[1].name
    who, what = message.principals, getattr(message, kind)
    if what.type == ACL.Entity.SOME and (kind not in _NAMED_OBJECTS or action in _ONLY_ANY_OR_NONE):
        raise InvalidError(f"the '{kind}' of '{action}' must have the type ANY or NONE")
    if kind == "paths" and (unknown := set(what.values).difference(ENDPOINTS)):
        raise InvalidError(f"'{action}' has no say over {min(unknown)}, only over {', '.join(ENDPOINTS)}")
    subtrees = tuple(name[:-1] for name in what.values if kind == "roles" and name.endswith(SUBTREE))
    return Rule(_names(what), subtrees, ACL.Entity.NONE not in (who.type, what.type))


def _names(entity: ACL.Entity) -> frozenset[str] | None:
    return frozenset(entity.values) if entity.type == ACL.Entity.SOME else None
