"""Decides whose secret is right, and what each principal may do, for users and for a credentials file alike.

A principal of a credentials file may do what the ACLs allow. A user may do what `rights` gives her, unless a rule of
the ACLs refuses it. `permissive` does not apply to her, or adding a user would need an edit of every daemon's ACLs.
"""

import hmac
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from offerd.model.access.acls import ACTIONS, Acls, Rules
from offerd.model.access.credentials import Credential
from offerd.model.access.rights import EVERYTHING, RIGHTS, explain
from offerd.model.access.users import ALL_AGENTS, Login, User, UserKind, digest_of
from offerd.model.errors import ForbiddenError
from offerd.wire.cache import BoundedCache

_MANAGE_USERS = "manage_users"


class Permits:
    """What one principal may do. Her own rights, if she is a user, and each daemon's `Rules` must all allow it."""

    def __init__(
        self, principal: str | None, acls: Sequence[Rules] = (), user: User | None = None, is_revoked: bool = False
    ) -> None:
        self.principal, self.user, self.is_revoked = principal, user, is_revoked
        self._acls = [rules._replace(permissive=True) if user else rules for rules in acls]
        self._rights = None if user is None else {} if is_revoked else RIGHTS[user.kind]
        self._unlimited = frozenset(filter(self._allows_all, ACTIONS))
        self.is_unrestricted = len(self._unlimited) == len(ACTIONS)
        self._allowed_account: str | None = None
        # ACLs from before this action must not let a principal whom they restrict add an unrestricted user.
        is_named = any(_MANAGE_USERS in rules.by_action for rules in acls)
        if not (user or is_named or self.is_unrestricted):
            self._unlimited -= {_MANAGE_USERS}

    def allow(self, action: str, name: str | None = None, owner: str | None = None) -> bool:
        """`name` is the action's object in the ACLs. `owner` is the principal of the framework that it belongs to."""
        if action in self._unlimited:
            return True
        if action == _MANAGE_USERS or not self._has_right(action, name, owner):
            return False
        return not self._acls or all(rules.allow(action, name) for rules in self._acls)

    def allow_all(self, *actions: str) -> bool:
        """Whether these actions are allowed on every object, so that there is no need to ask about each."""
        return self._unlimited.issuperset(actions)

    def require(self, action: str, names: Iterable[str | None] = (None,), owner: str | None = None) -> None:
        for name in names:
            if not self.allow(action, name, owner):
                raise ForbiddenError(f"Not authorized: {self._objection(action, name, owner)}")

    def require_account(self, account: str) -> None:
        """Require that the principal may run tasks as this account. Every launch asks, so the last yes is kept."""
        if account != self._allowed_account:
            self.require("run_tasks", [account])
            self._allowed_account = account

    def require_roles(self, roles: Sequence[str]) -> None:
        """Require that the principal may run a framework in these roles. A framework may have none."""
        has_right = self._rights is None or "register_frameworks" in self._rights
        is_open = has_right and all(rules.permissive for rules in self._acls)
        self.require("register_frameworks", roles or ([] if is_open else [None]))

    def claims(self) -> dict[str, Any]:
        """These permits as JSON, with which a master vouches for the principal. See `Evaluator.vouched`."""
        return {"principal": self.principal, **msgspec.to_builtins({"user": self.user, "acls": self._acls})}

    def _has_right(self, action: str, name: str | None, owner: str | None) -> bool:
        if self.user is None or self._rights is None:
            return True
        return action in self._rights and self._rights[action].holds(self.user, name, owner)

    def _allows_all(self, action: str) -> bool:
        has_right = self._rights is None or self._rights.get(action) is EVERYTHING
        return has_right and all(rules.allow_all(action) for rules in self._acls)

    def _objection(self, action: str, name: str | None, owner: str | None) -> str:
        if self.is_revoked:
            return f"the user '{self.principal}' has been revoked"
        if self.user and not self._has_right(action, name, owner):
            return f"'{action}' is refused, since {explain(self.user, action)}"
        who = "a caller without a principal" if self.principal is None else f"principal '{self.principal}'"
        if action == _MANAGE_USERS:
            return f"--acls restricts {who}, who therefore needs a rule in '{action}' that allows this"
        return f"'{action}' in --acls refuses {who}" + ("" if name is None else f" for '{name}'")


class _Claims(msgspec.Struct):
    principal: str | None
    user: User | None
    acls: list[Rules]


class Evaluator:
    """One daemon's principals and their permits. If a user has the name of a credential, only the user counts.

    `delegate_secret` is for a process that the daemon starts to work on others' behalf. It authenticates as any
    principal, and also as a revoked user, who has no rights: the process then learns what has become of her work.
    """

    def __init__(
        self, acls: Acls | None = None, credentials: Mapping[str, Credential] | None = None, delegate_secret: str = ""
    ) -> None:
        self._acls, self.credentials, self.delegate_secret = acls, credentials or {}, delegate_secret
        self.logins: dict[str, Login] = {}  # With the revoked ones. Change it only through `put` and `load`.
        self._permits: BoundedCache[str | None, Permits] = BoundedCache(
            self._permits_of, budget=16 << 20, size=lambda name: 4096 + len(name or "")
        )

    def permits(self, principal: str | None) -> Permits:
        return self._permits[principal]

    def vouched(self, claims: Mapping[str, Any]) -> Permits:
        """The permits that a master has vouched for, narrowed by this daemon's own ACLs."""
        given = msgspec.convert(claims, _Claims)
        return Permits(given.principal, [*given.acls, *self._rules_for(given.principal)], given.user)

    def user(self, name: str | None) -> User | None:
        """The user of this name, unless she is revoked."""
        login = self.logins.get(name or "")
        return login.user if login and login.revoked_at is None else None

    def authenticate(self, name: str, secret: bytes) -> bool:
        """Check an HTTP caller's secret. The time taken tells nothing of it, nor whether the principal exists."""
        login = self.logins.get(name)
        exists = login.user.kind is not UserKind.AGENT if login else name in self.credentials
        given, expected = digest_of(secret), self.secret_digest(name)
        is_delegate = hmac.compare_digest(given, digest_of(self.delegate_secret.encode())) and bool(secret)
        return (hmac.compare_digest(given, expected) or is_delegate) and exists

    def secret_digest(self, name: str) -> bytes:
        """The digest of the principal's secret. It is empty if she is unknown or revoked."""
        credential = self.credentials.get(name)
        digest = digest_of(credential.secret.encode() if credential else b"")
        return login.digest if (login := self.logins.get(name)) else digest if credential else b""

    def known_name(self, name: str) -> str | None:
        """The name, if it is a principal's. Any other may be a misplaced secret, and must stay out of logs."""
        return name if name in self.logins or name in self.credentials else None

    def cram_key(self, name: str) -> bytes | None:
        """The key of the principal's answers in CRAM-MD5, if she may authenticate in that way."""
        if login := self.logins.get(name):
            return login.cram_key or None
        return self.credentials[name].secret.encode() if name in self.credentials else None

    def put(self, login: Login) -> None:
        self.logins[login.user.name] = login
        self._permits.pop(login.user.name, None)

    def load(self, logins: Iterable[Login]) -> None:
        """Replace all users."""
        self.logins = {login.user.name: login for login in logins}
        self._permits.clear()

    def _permits_of(self, principal: str | None) -> Permits:
        if (login := self.logins.get(principal or "")) is None:
            return Permits(principal, self._rules_for(principal))
        aliases = [ALL_AGENTS] if login.user.kind is UserKind.AGENT else []
        return Permits(principal, self._rules_for(principal, *aliases), login.user, login.revoked_at is not None)

    def _rules_for(self, *names: str | None) -> list[Rules]:
        return [self._acls.rules_for(names)] if self._acls else []
