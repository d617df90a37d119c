"""The master vouches for callers to agents: /offerd/token, and what agents are told so that they can check tokens."""

import weakref

from offerd.daemons.master.api.handling import READS, private_json
from offerd.daemons.shell import Shell
from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.model.access.agent_logins import AgentLogin
from offerd.model.access.users import Login, UserKind
from offerd.model.errors import UnavailableError
from offerd.model.services import address_of
from offerd.net.auth.login_tokens import TokenSigner, proof_of
from offerd.net.callers import Caller, Realm
from offerd.net.http import Request, Response, parameter
from offerd.net.libprocess.link import Link, MessageHandler
from offerd.wire import ids
from offerd.wire.proto.internal_pb2 import TokenKeyMessage


class Vouching:
    def __init__(self, master: Master, shell: Shell) -> None:
        self._master, self._shell, self._transport = master, shell, shell.transport
        self._signer = TokenSigner() if master.evaluator.credentials else None
        self._told: weakref.WeakKeyDictionary[Link, str] = weakref.WeakKeyDictionary()  # The pid at each link.
        self._all_versions = b""  # The encoded message for an agent that registers, until a user changes.
        master.user_watchers.append(self._on_change)

    def add_routes(self) -> None:
        self._shell.router.add("/offerd/token", self._token, READS)

    def before_registration(self, register: MessageHandler) -> MessageHandler:
        """Wrap the handler of a registration, so that an agent has the key before any token can be made for it."""

        def handle(sender: str, body: bytes) -> None:
            self._all_versions = self._all_versions or self._message(*self._master.evaluator.logins.values())
            self._transport.send(sender, TokenKeyMessage.DESCRIPTOR.full_name, self._all_versions)
            self._told[self._transport.links[address_of(sender)]] = sender
            register(sender, body)

        return handle if self._signer else register

    def agent_at(self, request: Request) -> Agent:
        """The agent that the request names by its address."""
        address = parameter(request.query, "agent")
        if agent := self._master.agents.at(f"slave(1)@{address}"):
            return agent
        raise UnavailableError(f"No agent is registered at {address[:100]!r}")

    def token_for(self, caller: Caller, agent: Agent) -> str | None:
        """The token with which the master itself asks the agent for this caller.

        For a principal of --credentials who gets none of her own, it stands for the secret that she would send.
        """
        evaluator, name = self._master.evaluator, caller.principal
        if token := self.own_token(caller, agent):
            return token
        if not (self._signer and agent.offerd_version and name) or name in evaluator.logins:
            return None
        proof = proof_of(evaluator.secret_digest(name), agent_id := ids.text(agent.id))
        return self._signer.sign(agent_id, 0, evaluator.permits(name).claims(), proof)

    def own_token(self, caller: Caller, agent: Agent) -> str | None:
        """A principal of --credentials gets a token only if it gives her nothing that a task as root would not."""
        evaluator, principal = self._master.evaluator, caller.principal
        permits, login = evaluator.permits(principal), evaluator.logins.get(principal or "")
        is_known = principal or (caller.is_trusted and {Realm.CHANGE, Realm.SCHEDULER} <= caller.realms)
        is_vouched = login.revoked_at is None if login else is_known and permits.allow_all("run_tasks")
        if not (self._signer and agent.offerd_version and is_vouched):
            return None
        return self._signer.sign(ids.text(agent.id), login.version if login else 0, permits.claims())

    def _token(self, request: Request) -> Response:
        answer = AgentLogin(may_send_secret=True)
        if self._signer:
            agent, caller = self.agent_at(request), request.caller
            # An agent with an identity is not trusted with anything that is good at the master.
            is_shared = agent.id not in self._master.registry.agent_owners
            is_user = caller.principal in self._master.evaluator.logins
            answer = AgentLogin(self.own_token(caller, agent), may_send_secret=is_shared and not is_user)
        return private_json(answer)

    def _on_change(self, login: Login) -> None:
        if self._signer and _may_have_void_tokens(login):
            self._all_versions, message = b"", self._message(login)
            for link, pid in list(self._told.items()):
                if link.is_open:  # Otherwise the agent must register again.
                    self._transport.send(pid, TokenKeyMessage.DESCRIPTOR.full_name, message)

    def _message(self, *logins: Login) -> bytes:
        assert self._signer
        versions = {it.user.name: it.version for it in logins if _may_have_void_tokens(it)}
        return TokenKeyMessage(public_key=self._signer.public_key, versions=versions).SerializeToString()


def _may_have_void_tokens(login: Login) -> bool:
    return login.version > 0 and login.user.kind is not UserKind.AGENT
