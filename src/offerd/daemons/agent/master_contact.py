"""Finding the master that --master names, authenticating to it, and learning whom it vouches for."""

import socket
from collections.abc import Callable

import structlog

from offerd.agent import master_link
from offerd.agent.state.agent import Agent
from offerd.daemons.shell import Shell
from offerd.model.access.credentials import Credential
from offerd.model.errors import ForbiddenError, InvalidError, OfferdError
from offerd.net.auth.cram_md5 import Authenticatee
from offerd.net.auth.login_tokens import TokenReader
from offerd.net.libprocess.transport import validate_pid
from offerd.store.zookeeper.address import ZkAddress
from offerd.wire import codec
from offerd.wire.proto.internal_pb2 import TokenKeyMessage
from offerd.wire.proto.mesos_pb2 import MasterInfo

log = structlog.get_logger()


def resolve_master(host: str, port: int) -> str:
    try:
        return f"master@{socket.gethostbyname(host)}:{port}"
    except (OSError, UnicodeError) as error:
        raise InvalidError(f"Bad --master: cannot find the address of {host!r}: {error}") from None


async def follow_masters(shell: Shell, agent: Agent, address: ZkAddress, timeout: float) -> None:
    """Follow whichever master leads, for a --master that is a zk:// URL."""
    from offerd.store.zookeeper.detector import follow_leader

    def on_leader(info: MasterInfo | None) -> None:
        if info:
            log.info("following the leading master", master=info.pid)
            master_link.follow(agent, validate_pid(info.pid))
        else:
            log.warning("no master leads", zk=str(address))

    try:
        await follow_leader(address, timeout, on_leader, lambda error: log.warning("still trying", reason=str(error)))
    except OfferdError as error:
        shell.stop(error)


def on_token_key(shell: Shell, logins: TokenReader, sender: str, body: bytes) -> None:
    """End the streams and sessions of users who have been changed or revoked."""
    message = codec.parse(TokenKeyMessage, body)
    logins.trust(message.public_key, message.versions)
    shell.end_sessions(lambda caller: caller.login is not None and logins.is_void(caller.login))


class Authentication:
    """Proves --credential before each attempt to register. An attempt that hangs is replaced by the next."""

    def __init__(self, shell: Shell, credential: Credential) -> None:
        self._shell, self._credential = shell, credential
        self._attempt: Authenticatee | None = None

    def __call__(self, master: str, then: Callable[[], None]) -> None:
        def on_done(error: OfferdError | None) -> None:
            if error is None:
                then()
            elif isinstance(error, ForbiddenError):
                self._shell.stop(error)
            else:
                log.warning("cannot authenticate, and will try again", master=master, reason=str(error))

        if self._attempt:
            self._attempt.cancel()
        self._attempt = Authenticatee(self._shell.transport, master, self._credential, on_done)
