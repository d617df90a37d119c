"""HTTP to agents. The master vouches for the caller with a token, so that agents never see the caller's secret."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import NamedTuple

from yarl import URL

from offerd.client.connection.http import Http, NoLeaderError, NotLoggedInError
from offerd.client.connection.login import Login
from offerd.client.connection.master import MasterConnection
from offerd.model.access.agent_logins import TOKEN_SECONDS, AgentLogin
from offerd.model.errors import NotFoundError, UnavailableError
from offerd.net.client import ClientResponse

RENEWAL_SECONDS = TOKEN_SECONDS * 0.8


class _Proof(NamedTuple):
    headers: Mapping[str, str]
    good_until: float = math.inf


class AgentHttp(Http):
    def __init__(self, caller: MasterConnection | Login | None = None) -> None:
        """An open connection gives its login, and is asked for tokens. With only a login, one is opened when needed."""
        master, login = (caller, caller.login) if isinstance(caller, MasterConnection) else (None, caller)
        super().__init__("agent", login)
        self._accepted: dict[URL, _Proof] = {}  # By each agent's origin.
        self._given: dict[URL, tuple[AgentLogin, float]] = {}  # The master's last answer, and when it came.
        self._asking: defaultdict[URL, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._master, self._opened = master, AsyncExitStack()

    async def close(self) -> None:
        await self._opened.aclose()
        await super().close()

    @asynccontextmanager
    async def open(
        self, url: URL, body: bytes | AsyncIterable[bytes] | None, headers: Mapping[str, str], *, endless: bool = False
    ) -> AsyncIterator[ClientResponse]:
        async with AsyncExitStack() as stack, aclosing(self._proofs(url)) as proofs:
            async for proof in proofs:
                try:
                    opening = super().open(url, body, {**headers, **proof.headers}, endless=endless)
                    response = await stack.enter_async_context(opening)
                    break
                except NotLoggedInError as error:
                    if isinstance(body, AsyncIterable):  # It cannot be sent again.
                        raise
                    refusal = error
            else:
                raise refusal
            self._accepted[url.origin()] = proof
            yield response

    def _authorization(self, url: URL) -> dict[str, str]:
        return {}

    async def _proofs(self, url: URL) -> AsyncGenerator[_Proof]:
        """What to show the agent, in order, until it takes one. There is always at least one."""
        if not (secret := self._login.headers(url, is_agent=True)):
            yield _Proof({})
            return
        if (known := self._accepted.get(url.origin())) and time.monotonic() < known.good_until:
            yield known
        if has_agent_secret := bool(self._login.config.agent_secret):
            yield _Proof(secret)
        given = await self._ask_master(url.origin())
        if given.token:
            yield _Proof({"Authorization": f"Bearer {given.token}"}, time.monotonic() + RENEWAL_SECONDS)
        if not has_agent_secret and (given.may_send_secret or not given.token):
            yield _Proof(secret if given.may_send_secret else {})

    async def _ask_master(self, agent: URL) -> AgentLogin:
        """Requests that wait for the same agent's token share one answer."""
        asked_at = time.monotonic()
        async with self._asking[agent]:
            if agent not in self._given or self._given[agent][1] < asked_at:
                self._given[agent] = await self._fetch_login(agent), time.monotonic()
            return self._given[agent][0]

    async def _fetch_login(self, agent: URL) -> AgentLogin:
        if self._master is None:
            self._master = await self._opened.enter_async_context(MasterConnection(self._login.master))
        master, query = self._master, {"agent": f"{agent.host}:{agent.port}"}
        try:
            return await master.ask_any(lambda _: master.get_as(AgentLogin, "/offerd/token", query))
        except NotFoundError:  # The master is Mesos's, or offerd 0.1.0.
            return AgentLogin(may_send_secret=True)
        except NoLeaderError as error:  # The request has been repeated already.
            raise UnavailableError(str(error)) from None
