"""What master and agent have in common in deciding who may do what. Each has its tables in its own `access`."""

import ipaddress
import os
import resource
import secrets
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote_plus

import structlog

from offerd.daemons.audit import audited, describe, is_refusal, record, who
from offerd.daemons.audit_log import MAX_VALUE_LENGTH
from offerd.daemons.flags.common import DaemonFlags, FlagError
from offerd.model.access.credentials import Credential
from offerd.model.access.evaluator import Evaluator, Permits
from offerd.model.access.users import SECRET_BYTES, UserKind
from offerd.model.errors import ForbiddenError, OfferdError
from offerd.net.auth.http_authenticator import HttpAuthenticator, Requirement
from offerd.net.auth.sessions import Sessions
from offerd.net.callers import Caller, Realm, kernel_names_owners
from offerd.net.http import Answer, Handler, Request
from offerd.net.libprocess.sender_bindings import require_own_address
from offerd.net.limits import ServerLimits

SOCKET_SHARE = 0.875  # Sockets may take this share of the file descriptors.
_READS = (b"GET", b"HEAD")
# The realms of the kinds of user that have only some. Anything else is refused to them before its request is read.
_REALMS_OF = {UserKind.VIEWER: (Realm.PUBLIC, Realm.READ, Realm.CALLS), UserKind.AGENT: (Realm.PUBLIC, Realm.AGENT)}

log = structlog.get_logger()


class Rule(NamedTuple):
    """Who may use a route or an operator call. `action` is the ACL to ask, where that needs no look at the request."""

    realm: Realm
    action: str = ""
    name: str | None = None
    has_secrets: bool = False  # The audit log must not show the request.


def endpoint(realm: Realm, path: str) -> dict[str, Rule]:
    """Return the rule of a path that the ACL `get_endpoints` governs."""
    return {path: Rule(realm, "get_endpoints", path)}


PUBLIC, READ, CHANGE = Rule(Realm.PUBLIC), Rule(Realm.READ), Rule(Realm.CHANGE)

# By path. `GET /path` is for the reads of a path that otherwise changes something.
COMMON_ROUTES = {
    "/health": PUBLIC,
    "/version": PUBLIC,
    "/api/v1": Rule(Realm.CALLS),
    "/state": READ,
    "/flags": Rule(Realm.READ, "view_flags"),
    **endpoint(Realm.CHANGE, "/logging/toggle"),
    **dict.fromkeys(("/metrics/snapshot", "/metrics"), Rule(Realm.READ, "get_endpoints", "/metrics/snapshot")),
    **endpoint(Realm.READ, "/files/debug"),
    **dict.fromkeys(("/files/browse", "/files/read", "/files/download"), Rule(Realm.SANDBOX)),
}
COMMON_CALLS = {
    **dict.fromkeys(("GET_HEALTH", "GET_VERSION", "UNKNOWN"), PUBLIC),
    **dict.fromkeys(("GET_STATE", "GET_FRAMEWORKS", "GET_EXECUTORS", "GET_TASKS", "GET_OPERATIONS"), READ),
    "GET_LOGGING_LEVEL": READ,
    "GET_METRICS": Rule(Realm.READ, "get_endpoints", "/metrics/snapshot"),
    "GET_FLAGS": Rule(Realm.READ, "view_flags"),
    "SET_LOGGING_LEVEL": Rule(Realm.CHANGE, "set_log_level"),
    **dict.fromkeys(("LIST_FILES", "READ_FILE"), Rule(Realm.SANDBOX)),
}


class Access:
    """Enforces a daemon's rules of access.

    `credentials_flag` names the flag that gave `credentials`. `switches` has the `--authenticate_*` flag of each realm
    that only this daemon has.
    """

    def __init__(
        self,
        flags: DaemonFlags,
        credentials_flag: str,
        credentials: Mapping[str, Credential],
        switches: Mapping[Realm, str],
        routes: Mapping[str, Rule],
        calls: Mapping[str, Rule],
    ) -> None:
        self.flags, self.credentials, self._credentials_flag = flags, credentials, credentials_flag
        self._routes, self._calls = routes, calls
        self._switches = {Realm.CHANGE: "authenticate_http_readwrite", **switches}
        self.safeguards = list(self._switches.values())  # These flags must not be off on a public port.
        self.evaluator = Evaluator(flags.acls, credentials, secrets.token_hex(SECRET_BYTES))
        self.sessions = Sessions(self.evaluator)
        self.authenticator = HttpAuthenticator(
            self._requirements(),
            {0, os.geteuid(), *(flags.trusted_users or ())},
            self.evaluator,
            sessions=self.sessions,
        )
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.limits = ServerLimits(
            flags.max_connections,
            flags.max_open_requests,
            flags.request_timeout,
            int(most_files * SOCKET_SHARE),
            self.authenticator.trusted_users,
        )

    def listen_on(self, ip: str) -> None:
        """Refuse to start if the address would admit strangers without authentication, or would admit nobody."""
        is_on_loopback = ipaddress.ip_address(ip).is_loopback
        needs_owners = is_on_loopback and not (self.credentials or self.flags.allow_unauthenticated)
        if needs_owners and not kernel_names_owners():
            raise FlagError(
                "This kernel does not say who owns a connection, so nobody would be admitted. Load its tcp_diag "
                f"module, give {self._credentials_flag}, or add --allow_unauthenticated to trust every user here."
            )
        if is_on_loopback or self.flags.allow_unauthenticated:
            return
        turned_off = [f"--{name}" for name in self.safeguards if getattr(self.flags, name) is False]
        if turned_off or not self.credentials:
            remedy = f"Turn on {' and '.join(turned_off)}" if self.credentials else f"Give {self._credentials_flag}"
            raise FlagError(
                f"--ip={ip} listens beyond this machine, and callers would not be authenticated. "
                f"{remedy}, or add --allow_unauthenticated if everyone on the network may run commands on the cluster."
            )

    def guard(self, path: str, handler: Handler) -> Handler:
        """Wrap a route's handler in the check of its rule. A path without a rule is refused to everyone."""
        path = path.removesuffix(".json")
        if path in (self.flags.firewall_rules or ()):
            return partial(_refuse, f"Endpoint '{path}' is disabled by --firewall_rules")
        if (rule := self._routes.get(path)) is None:
            log.error("a route has no rule of access, so everyone is refused", path=path)
            return partial(_refuse, f"The path '{path}' has no rule of access")
        if rule.realm in (Realm.SCHEDULER, Realm.EXECUTOR):
            return _lean_guard(self.authenticator, rule.realm, handler)
        return partial(audited, partial(self._serve, self._routes.get(f"GET {path}", rule), rule, handler))

    def permits(self, caller: Caller) -> Permits | None:
        """Return what the caller may do, or None if nothing is refused to her."""
        permits = caller.permits or self.evaluator.permits(caller.principal)
        return None if permits.is_unrestricted else permits

    def shows_commands(self, caller: Caller) -> bool:
        """Executors' commands and variables may hold secrets, so a caller who reads no sandbox does not see them."""
        is_viewer = (permits := self.permits(caller)) and permits.user and permits.user.kind is UserKind.VIEWER
        return (caller.is_trusted or Realm.SANDBOX in caller.realms) and not is_viewer

    def admit_call(self, caller: Caller, name: str) -> None:
        describe(caller, call=name)
        caller.peer.is_writing = self.require_call(caller, name).realm is Realm.CHANGE
        if caller.peer.is_writing and not caller.executor:
            log.info("operator call", call=name, **who(caller))

    def require_call(self, caller: Caller, name: str) -> Rule:
        if (rule := self._calls.get(name)) is None:
            raise ForbiddenError(f"The call {name} has no rule of access")
        # As in Mesos, it is --authenticate_http_readwrite alone that asks credentials of every caller here.
        self.authenticator.require(caller, Realm.CALLS if caller.is_trusted and not caller.executor else rule.realm)
        self.authorize(caller, rule)
        return rule

    def authorize(self, caller: Caller, rule: Rule) -> None:
        """Raise unless the rights of a caller who has authenticated allow the rule's realm and action."""
        if permits := self.permits(caller):
            user = permits.user
            if permits.is_revoked:
                raise ForbiddenError(f"Not authorized: the user '{permits.principal}' has been revoked")
            if user and rule.realm not in _REALMS_OF.get(user.kind, Realm):
                raise ForbiddenError(f"Not authorized: the {user.kind} '{user.name}' may not {rule.realm}")
            if rule.action:
                permits.require(rule.action, [rule.name])

    def check_address(self, sender: str, caller: Caller) -> None:
        if self.flags.require_peer_address_ip_match:
            require_own_address(sender, caller.peer)

    def visible_flags(self, caller: Caller) -> dict[str, dict[str, str]]:
        """Return the `flags` member of /state, or nothing if the caller may not view flags."""
        permits = self.permits(caller)
        return {} if permits and not permits.allow("view_flags") else {"flags": self.flags.as_strings()}

    def _serve(self, for_reads: Rule, otherwise: Rule, handler: Handler, request: Request) -> Answer:
        rule = for_reads if request.method in _READS else otherwise
        self.authenticator.require(request.caller, rule.realm)
        if rule.realm is Realm.CHANGE and not rule.has_secrets:
            describe(request.caller, request=_shown(request))
        elif rule.realm is Realm.SANDBOX:
            describe(request.caller, request=request.target.decode(errors="replace"))
        self.authorize(request.caller, rule)
        if rule.realm is Realm.CHANGE:
            # A link or an image on a page makes a GET that has no Origin.
            if request.headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site"):
                raise ForbiddenError("A page from another site may not change anything here")
            log.info("operator request", method=request.method.decode(), path=request.path, **who(request.caller))
            request.peer.is_writing = True
        return handler(request)

    def _requirements(self) -> dict[Realm, Requirement]:
        requirements = {realm: self._requirement(name) for realm, name in self._switches.items()}
        read, change = self._requirement("authenticate_http_readonly"), requirements[Realm.CHANGE]
        return requirements | {
            Realm.PUBLIC: Requirement.NOTHING,
            Realm.READ: read if self.credentials else Requirement.NOTHING,
            Realm.CALLS: change if self.credentials else Requirement.NOTHING,
            # Opening the state to monitors does not open what tasks have written.
            Realm.SANDBOX: Requirement.TRUSTED_USER
            if read is Requirement.NOTHING and change is not Requirement.NOTHING
            else read,
        }

    def _requirement(self, name: str) -> Requirement:
        is_on = getattr(self.flags, name)
        if is_on and not self.credentials:
            raise FlagError(f"--{name} would admit nobody without {self._credentials_flag}. Give both, or neither.")
        is_open = is_on is False if self.credentials else self.flags.allow_unauthenticated
        return Requirement.CREDENTIALS if is_on else Requirement.NOTHING if is_open else Requirement.TRUSTED_USER


def _lean_guard(authenticator: HttpAuthenticator, realm: Realm, handler: Handler) -> Handler:
    """A cheaper guard, for the routes that every task passes through."""

    def serve(request: Request) -> Answer:
        try:
            if realm not in request.caller.realms:
                raise authenticator.refusal(request.caller, realm)
            request.peer.is_writing = True
            return handler(request)
        except OfferdError as error:
            if is_refusal(error):
                request.peer.audited = {}
                record(request, error)
            raise

    return serve


def _shown(request: Request) -> str | None:
    """What a change asks for, for the audit log."""
    text = (request.body[:MAX_VALUE_LENGTH] or request.target.partition(b"?")[2]).decode(errors="replace")
    return (text if text.startswith(("{", "[")) else unquote_plus(text)) or None


def _refuse(cause: str, request: Request) -> Answer:
    raise ForbiddenError(cause)
