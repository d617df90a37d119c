"""How an agent proves its own identity, and how a new machine gets one: /offerd/invite and /offerd/join.

An identity's secret is derived from the CA's key and the version of its login. So `offerd init-security` can make one
without a master, and the registry holds no secret. A login is recorded when its identity is first used.
"""

import hmac
import secrets
from datetime import timedelta
from typing import TYPE_CHECKING

import msgspec

from offerd.daemons.audit import describe
from offerd.daemons.master.api.handling import decode_body, private_json, when_durable
from offerd.daemons.shell import Shell
from offerd.master.agents.identities import remove_agents_of
from offerd.master.state.master import Master
from offerd.master.users import revoke_user, store_login
from offerd.model.access.agent_logins import Application, Invitation, Invited, Joined
from offerd.model.access.users import AGENT_PREFIX, SECRET_BYTES, Login, User, UserKind, digest_of
from offerd.model.errors import ConflictError, ForbiddenError, InvalidError
from offerd.model.services import address_of, host_of
from offerd.net.http import Answer, Request
from offerd.net.server.router import POST
from offerd.net.tls import hosts_in

if TYPE_CHECKING:
    from offerd.net.auth.certificates import Authority

JOIN_PREFIX = "join/"  # An invitation is a login of this name, so that it can be listed and revoked.


class AgentIdentities:
    def __init__(self, master: Master, shell: Shell, authority: "Authority | None") -> None:
        self._master, self._shell, self._authority = master, shell, authority
        master.user_watchers.append(self._on_change)

    def add_routes(self) -> None:
        self._shell.router.add("/offerd/invite", self._invite, POST)
        self._shell.router.add("/offerd/join", self._join, POST)

    def key_of(self, principal: str) -> bytes | None:
        """The secret of an identity that has not been revoked."""
        login = self._master.evaluator.logins.get(principal)
        if self._authority and self._is_identity(principal) and not (login and login.revoked_at is not None):
            return self._authority.secret_of(principal, login.version if login else 0).encode()
        return None

    def admit(self, principal: str, pid: str, challenged: str) -> None:
        """An identity is good only on its own machine. `challenged` is the pid that has shown the secret."""
        if not self._is_identity(principal):
            return
        host, link = principal.removeprefix(AGENT_PREFIX), self._shell.transport.links.get(address_of(pid))
        proven = {host_of(pid), *hosts_in(link and link.certificate)}
        if address_of(pid) != address_of(challenged) or host not in proven:
            raise ForbiddenError(f"'{principal}' is only for the agent with the certificate of {host}, not for {pid}")
        self._record(principal)

    def _is_identity(self, principal: str) -> bool:
        return principal.startswith(AGENT_PREFIX) and principal not in self._master.evaluator.credentials

    def _record(self, principal: str) -> Login:
        if not self._master.evaluator.user(principal):
            store_login(self._master, Login(User(principal, UserKind.AGENT), created_at=self._master.clock.time()))
        return self._master.evaluator.logins[principal]

    def _on_change(self, login: Login) -> None:
        if login.revoked_at is not None and self._is_identity(login.user.name):
            remove_agents_of(self._master, login.user.name)

    def _invite(self, request: Request) -> Answer:
        authority, invitation = self._require_authority(), decode_body(request, Invitation)
        secret, now = secrets.token_hex(SECRET_BYTES), self._master.clock.time()
        user, digest = User(JOIN_PREFIX + invitation.hosts[0], UserKind.AGENT), _digest(secret, invitation.hosts)
        store_login(self._master, Login(user, digest, created_at=now, expires_at=now + invitation.seconds))
        if not self._shell.flags.tls_require_client_cert:
            return self._answer(Invited(secret, authority.pem))
        cert = authority.issue_to_client(user.name, timedelta(seconds=invitation.seconds))
        return self._answer(Invited(secret, authority.pem, cert))

    def _join(self, request: Request) -> Answer:
        from offerd.net.auth.certificates import load_public_key

        authority, application = self._require_authority(), decode_body(request, Application)
        host, hosts = application.hosts[0], application.hosts
        describe(request.caller, host=host)
        invited = self._master.evaluator.logins.get(JOIN_PREFIX + host)
        if not (invited and hmac.compare_digest(invited.digest, _digest(application.secret, hosts))):
            raise ForbiddenError("This token is used, revoked or not of this cluster. Get another with 'offerd invite'")
        if self._master.clock.time() > (invited.expires_at or 0):
            raise ForbiddenError("This token has expired. Get another with 'offerd invite'")
        try:
            certificate = authority.issue(f"offerd agents/{host}", hosts, load_public_key(application.public_key))
        except ValueError as error:
            raise InvalidError(f"Cannot make a certificate for this machine: {error}") from None
        request.peer.is_writing = True
        revoke_user(self._master, invited.user.name)
        login = self._record(principal := AGENT_PREFIX + host)
        return self._answer(Joined(certificate, principal, authority.secret_of(principal, login.version)))

    def _require_authority(self) -> "Authority":
        if self._authority is None:
            raise ConflictError(
                "This master has no --ca_key_file, so it cannot make certificates. Start it with a --security_dir from "
                "'offerd init-security', after 'offerd init-security --upgrade' if offerd 0.1.0 made that"
            )
        return self._authority

    def _answer(self, value: object) -> Answer:
        return when_durable(self._shell, private_json(value))


def _digest(secret: str, hosts: list[str]) -> bytes:
    """The names are hashed with the secret, so a token gets a certificate for no other names than it was made for."""
    return digest_of(msgspec.json.encode([secret, hosts]))
