"""/offerd/users and /offerd/whoami. The master draws each secret, shows it once, and stores only its hash."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from offerd.daemons.master.access import MasterAccess
from offerd.daemons.master.api.handling import PRIVATE, READS, decode_body, when_durable
from offerd.daemons.shell import Shell
from offerd.master import users
from offerd.master.state.master import Master
from offerd.model.access.users import SECRET_BYTES, Identity, Login, NewSecret, User, record_of
from offerd.model.errors import ConflictError, InvalidError
from offerd.net.callers import Caller
from offerd.net.http import Answer, Request, Response
from offerd.net.server.router import POST
from offerd.wire.codec import JSON
from offerd.wire.json.pieces import json_list, json_object
from offerd.wire.steps import Pieces


class _Change(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    set: dict[str, Any] = {}  # The fields of `User` to replace.
    new_secret: bool = False


class _Revocation(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class UsersApi:
    def __init__(self, master: Master, shell: Shell, access: MasterAccess) -> None:
        self._master, self._shell, self._access = master, shell, access

    def add_routes(self) -> None:
        add = self._shell.router.add
        add("/offerd/whoami", self._whoami, READS)
        add("/offerd/users", self._list, READS)
        for verb, change in (("add", self._add), ("change", self._change), ("revoke", self._revoke)):
            add(f"/offerd/users/{verb}", partial(self._serve_change, change), POST)

    def _whoami(self, request: Request) -> Answer:
        principal = request.caller.principal
        login, permits = self._master.evaluator.logins.get(principal or ""), self._access.permits(request.caller)
        identity = Identity(principal, record_of(login) if login else None, restricted=permits is not None)
        return self._answer(msgspec.json.encode(identity))

    def _list(self, request: Request) -> Answer:
        logins = self._master.evaluator.logins
        rows = (msgspec.json.encode(record_of(logins[name])) for name in sorted(logins))
        return self._answer(json_object({}, users=json_list(rows)))

    def _serve_change(self, change: Callable[[Request], tuple[Login, str]], request: Request) -> Answer:
        if not self._access.credentials:
            raise ConflictError("A master without --credentials has no users. Set it up with 'offerd init-security'")
        login, secret = change(request)
        authority = self._access.authority if secret and self._access.flags.tls_require_client_cert else None
        cert = authority.issue_to_client(login.user.name) if authority else ""
        return self._answer(msgspec.json.encode(NewSecret(record_of(login), secret, cert)))

    def _add(self, request: Request) -> tuple[Login, str]:
        secret = secrets.token_hex(SECRET_BYTES)
        return users.add_user(self._master, decode_body(request, User), secret), secret

    def _change(self, request: Request) -> tuple[Login, str]:
        change = decode_body(request, _Change)
        present = msgspec.structs.asdict(users.login_of(self._master, change.name).user)
        if change.set.get("kind", present["kind"]) != present["kind"]:
            _refuse_own(request.caller, change.name, "change your own kind")
            present = {}  # The grants of one kind mean little to another.
        try:
            user = msgspec.convert(present | change.set | {"name": change.name}, User)
        except msgspec.ValidationError as error:
            raise InvalidError(f"Bad 'set': {error}") from None
        secret = secrets.token_hex(SECRET_BYTES) if change.new_secret else ""
        login = users.change_user(self._master, user, secret)
        if secret:
            self._end_sessions(request, login)
        return login, secret

    def _revoke(self, request: Request) -> tuple[Login, str]:
        _refuse_own(request.caller, name := decode_body(request, _Revocation).name, "revoke yourself")
        self._end_sessions(request, login := users.revoke_user(self._master, name))
        return login, ""

    def _end_sessions(self, request: Request, login: Login) -> None:
        """Close the connections that were opened with the old secret, except the one that waits for the new."""
        name, own = login.user.name, request.peer
        end = partial(self._shell.end_sessions, lambda it: it.principal == name and it.peer is not own)
        self._shell.store.when_durable(end)

    def _answer(self, body: bytes | Pieces) -> Answer:
        return when_durable(self._shell, Response(200, body, JSON.value, PRIVATE))


def _refuse_own(caller: Caller, name: str, action: str) -> None:
    if caller.principal == name:
        raise ConflictError(f"You cannot {action}, since that could leave nobody in charge. Ask another administrator")
