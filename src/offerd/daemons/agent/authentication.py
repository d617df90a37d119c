"""Proving `--credential` to the master, before each attempt to register."""

from collections.abc import Callable
from functools import partial

import structlog

from offerd.agent.state.agent import Agent
from offerd.daemons.shell import Shell
from offerd.model.access.credentials import Credential
from offerd.model.errors import ForbiddenError, OfferdError
from offerd.net.auth.cram_md5 import Authenticatee

log = structlog.get_logger()


class Authentication:
    """An attempt that hangs is replaced by the next, so the backoff of registration is its timeout too."""

    def __init__(self, shell: Shell, agent: Agent, credential: Credential) -> None:
        self._shell, self._agent, self._credential = shell, agent, credential
        self._attempt: Authenticatee | None = None

    def __call__(self, then: Callable[[], None]) -> None:
        if self._attempt:
            self._attempt.cancel()
        master = self._agent.config.master
        self._attempt = Authenticatee(self._shell.transport, master, self._credential, partial(self._on_done, then))

    def _on_done(self, then: Callable[[], None], error: OfferdError | None) -> None:
        if error is None:
            then()
        elif isinstance(error, ForbiddenError):
            self._shell.stop(error)
        else:
            log.warning("cannot authenticate, and will try again", master=self._agent.config.master, reason=str(error))
