"""Mesos's ACLs. An action is the name of a list of rules, and the first rule that fits a request decides it.

A rule pairs principals with objects. `ANY` and `NONE` fit everything, and a `NONE` on either side refuses. A request
with no principal, or with no object, fits only those two. If no rule fits, `permissive` decides.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from offerd.model.access.strict_json import parse_strictly
from offerd.model.errors import ForbiddenError, InvalidError
from offerd.wire.cache import BoundedCache
from offerd.wire.proto.acls_pb2 import ACL, ACLs

ENDPOINTS = (
    "/containers",
    "/containerizer/debug",
    "/files/debug",
    "/logging/toggle",
    "/metrics/snapshot",
    "/monitor/statistics",
)

_NAMED_OBJECTS = ("roles", "users", "paths", "framework_principals", "reserver_principals", "creator_principals")
_SUBTREE = "/%"


class _Rule(NamedTuple):
    principals: frozenset[str] | None  # None fits all.
    objects: frozenset[str] | None
    subtrees: tuple[str, ...]  # `a/%` stands for every role below `a`.
    allows: bool

    def fits(self, name: str | None) -> bool:
        return self.objects is None or name in self.objects or (name is not None and name.startswith(self.subtrees))


class Permits:
    """What one principal may do."""

    def __init__(self, principal: str | None, rules: dict[str, list[_Rule]], permissive: bool) -> None:
        self.principal, self.permissive = principal, permissive
        self._rules = {
            action: [rule for rule in listed if rule.principals is None or principal in rule.principals]
            for action, listed in rules.items()
        }

    def allow(self, action: str, name: str | None = None) -> bool:
        for rule in self._rules[action]:
            if rule.fits(name):
                return rule.allows
        return self.permissive

    def allow_all(self, *actions: str) -> bool:
        """Whether these actions are allowed on every object, so that there is no need to ask about each."""
        return all(self._allows_all(action) for action in actions)

    def require(self, action: str, names: Iterable[str | None] = (None,)) -> None:
        for name in names:
            if not self.allow(action, name):
                who = "a caller without a principal" if self.principal is None else f"principal '{self.principal}'"
                what = "" if name is None else f" for '{name}'"
                raise ForbiddenError(f"Not authorized: '{action}' in --acls refuses {who}{what}")

    def _allows_all(self, action: str) -> bool:
        for rule in self._rules[action]:
            if not rule.allows or rule.objects is None:
                return rule.allows
        return self.permissive


class Acls:
    def __init__(self, message: ACLs) -> None:
        lists = [field.name for field in ACLs.DESCRIPTOR.fields if field.message_type]
        rules = {action: [_rule(action, it) for it in getattr(message, action)] for action in lists}
        self.permits: BoundedCache[str | None, Permits] = BoundedCache(
            lambda principal: Permits(principal, rules, message.permissive), size=lambda name: 4096 + len(name or "")
        )


def parse_acls(text: str) -> Acls:
    return Acls(parse_strictly(ACLs, text))


def _rule(action: str, message: Any) -> _Rule:
    kind = message.DESCRIPTOR.fields[1].name
    who, what = message.principals, getattr(message, kind)
    if what.type == ACL.Entity.SOME and kind not in _NAMED_OBJECTS:
        raise InvalidError(f"the '{kind}' of '{action}' must have the type ANY or NONE")
    if kind == "paths" and (unknown := set(what.values).difference(ENDPOINTS)):
        raise InvalidError(f"'{action}' has no say over {min(unknown)}, only over {', '.join(ENDPOINTS)}")
    subtrees = tuple(name[:-1] for name in what.values if kind == "roles" and name.endswith(_SUBTREE))
    return _Rule(_names(who), _names(what), subtrees, ACL.Entity.NONE not in (who.type, what.type))


def _names(entity: ACL.Entity) -> frozenset[str] | None:
    return frozenset(entity.values) if entity.type == ACL.Entity.SOME else None
