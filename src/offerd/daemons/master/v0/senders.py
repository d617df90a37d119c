"""Whose messages the master takes.

A sender is admitted by its credential or by its user, and is then known by its connection. The core sees to it that a
sender speaks only of its own agent or framework.
"""

from offerd.daemons.access import Access
from offerd.daemons.master.v0 import old_messages
from offerd.daemons.master.v0.schedulers import CALL, Schedulers
from offerd.model.errors import ForbiddenError
from offerd.net.bonds import Bonds, require_unopposed
from offerd.net.callers import Realm
from offerd.net.cram_md5 import Authenticator, Proof
from offerd.net.http import HttpError, Request, is_libprocess_itself
from offerd.net.libprocess import Screen, by_full_name
from offerd.wire.proto import internal_pb2 as internal

MAX_STRANGER_BYTES = 2048  # A first message is kept until its sender has been called back.

_REMEDIES = {
    Realm.AGENT: "Agent at {} is not authenticated: start it with --credential",
    Realm.DRIVER: "Framework at {} is not authenticated",
}


class Senders:
    def __init__(self, access: Access, authenticator: Authenticator, schedulers: Schedulers) -> None:
        self._access, self._authenticator, self._schedulers = access, authenticator, schedulers
        self._agents, self._drivers = Bonds(), Bonds()
        authenticator.check_claim, authenticator.on_change = self._check_claim, self._release

    def screens(self) -> dict[str, Screen]:
        of_agents = (
            internal.UnregisterSlaveMessage,
            internal.PongSlaveMessage,
            internal.UpdateSlaveMessage,
            internal.UpdateOperationStatusMessage,
            internal.StatusUpdateMessage,
            internal.ExecutorToFrameworkMessage,
            internal.ExitedExecutorMessage,
        )
        of_drivers = (
            internal.RegisterFrameworkMessage,
            internal.ReregisterFrameworkMessage,
            internal.DeactivateFrameworkMessage,
            *old_messages.TRANSLATIONS,
        )
        steps = (internal.AuthenticateMessage, internal.AuthenticationStartMessage, internal.AuthenticationStepMessage)
        return {CALL: self._from_driver} | by_full_name(
            dict.fromkeys(of_agents, self.from_agent)
            | dict.fromkeys((internal.RegisterSlaveMessage, internal.ReregisterSlaveMessage), self._from_new_agent)
            | dict.fromkeys(of_drivers, self._from_driver)
            | dict.fromkeys(steps, self._from_stranger)
        )

    def from_agent(self, request: Request, sender: str) -> None:
        if self._agents.holders.get(sender) is not request.caller.peer:
            self._admit(Realm.AGENT, self._agents, request, sender)

    def _from_new_agent(self, request: Request, sender: str) -> None:
        """An agent registers again as soon as it has given up a connection, which may still look open from here."""
        holder, peer = self._agents.holders.get(sender), request.caller.peer
        if holder is not peer:
            self._admit(Realm.AGENT, self._agents, request, sender, takes_over=bool(holder and holder.is_like(peer)))

    def _from_driver(self, request: Request, sender: str) -> None:
        if self._drivers.holders.get(sender) is not request.caller.peer:
            self._admit(Realm.DRIVER, self._drivers, request, sender)

    def _from_stranger(self, request: Request, sender: str) -> None:
        if not self._access.credentials:
            self._access.gate.require(request.caller, Realm.DRIVER)
        self._access.check_address(sender, request.caller)
        if len(request.body) > MAX_STRANGER_BYTES:
            raise HttpError(413, f"A message of authentication may have at most {MAX_STRANGER_BYTES} bytes")

    def _admit(self, realm: Realm, bonds: Bonds, request: Request, sender: str, takes_over: bool = False) -> None:
        peer = request.caller.peer
        if proof := self._authenticator.proof_of(sender):
            if not proof.peer.is_like(peer):
                raise ForbiddenError(f"{sender} has authenticated from elsewhere, and {peer} may not speak for it")
            require_unopposed(proof.peer if proof.keeps_one_connection else None, sender, request)
        else:
            self._admit_without_proof(realm, request, sender)
        if not takes_over:
            require_unopposed(bonds.holders.get(sender), sender, request)
        if realm is Realm.AGENT and (acls := self._access.flags.acls):
            acls.permits[proof.principal if proof else None].require("register_agents")
        if is_libprocess_itself(request.headers):
            bonds.bind(sender, peer)

    def _admit_without_proof(self, realm: Realm, request: Request, sender: str) -> None:
        caller = request.caller
        if not self._access.credentials:
            self._access.gate.require(caller, realm)
        self._access.check_address(sender, caller)
        if realm not in caller.realms:
            error = ForbiddenError(_REMEDIES[realm].format(sender))
            # A driver discards the response. But an error aborts it, so an impostor must not cause one.
            is_news = realm is Realm.DRIVER and not self._schedulers.is_subscribed(sender)
            raise self._schedulers.abort(sender, error) if is_news else error

    def _check_claim(self, pid: str, claim: Proof, request: Request) -> None:
        """A right secret gives no right to somebody else's pid."""
        earlier = self._authenticator.proof_of(pid)
        if earlier:
            is_same = earlier.peer is claim.peer or earlier.principal == claim.principal
            holders = [earlier.peer]
        else:
            is_same = not self._schedulers.is_subscribed(pid) or Realm.DRIVER in request.caller.realms
            holders = list(filter(None, (bonds.holders.get(pid) for bonds in (self._agents, self._drivers))))
        if not is_same or any(holder.is_open and not holder.is_like(claim.peer) for holder in holders):
            raise ForbiddenError(f"{pid} is in use by another")

    def _release(self, pid: str) -> None:
        self._agents.release(pid)
        self._drivers.release(pid)
