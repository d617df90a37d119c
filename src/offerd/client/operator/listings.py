"""Reading the listings of tasks, agents, frameworks and roles. With offerd's master, this imports no protobuf."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar

import msgspec

from offerd.client.connection.master import MasterConnection
from offerd.client.records import Page
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.listings.records import (
    AgentDetail,
    AgentRecord,
    FrameworkDetail,
    FrameworkRecord,
    RoleRecord,
    TaskDetail,
    TaskRecord,
    UsageRecord,
)
from offerd.model.units import LONGEST_SECONDS

T = TypeVar("T")


class Listings(MasterConnection):
    """The part of `Operator` that lists things.

    `search` is any part of an ID or a name. `match` is what a person would type: a whole ID, else a whole name, else
    the start of an ID, else the start of a name. Without a `limit`, the page holds everything that matches.
    """

    async def tasks(
        self,
        *,
        state: str = "",
        framework: str = "",
        agent: str = "",
        role: str = "",
        search: str = "",
        match: str = "",
        offset: int = 0,
        limit: int | None = None,
    ) -> Page[TaskRecord]:
        """Live tasks first, and the newest first. `state` lists `active`, `ended` or states, with commas between."""
        query = {"state": state, "framework": framework, "agent": agent, "role": role, "search": search, "match": match}
        return await self._page("tasks", TaskRecord, query, offset, limit)

    async def task(self, framework_id: str, task_id: str) -> TaskDetail:
        return await self._read("task", TaskDetail, {"framework": framework_id, "id": task_id})

    async def agents(
        self,
        *,
        state: str = "",
        search: str = "",
        match: str = "",
        left_within: float = 0,
        offset: int = 0,
        limit: int | None = None,
    ) -> Page[AgentRecord]:
        """The agents, sorted by hostname.

        One that is `gone` or `removed` counts if it left in the last `left_within` seconds, or else if `state` says so.
        """
        query = {"state": state, "search": search, "match": match, "left_within": _whole(left_within)}
        return await self._page("agents", AgentRecord, query, offset, limit)

    async def agent(self, agent_id: str, *, left_within: float = 0) -> AgentDetail:
        return await self._read("agent", AgentDetail, {"id": agent_id, "left_within": _whole(left_within)})

    async def frameworks(
        self,
        *,
        state: str = "",
        role: str = "",
        search: str = "",
        match: str = "",
        offset: int = 0,
        limit: int | None = None,
    ) -> Page[FrameworkRecord]:
        """The state `live` stands for all but `completed`."""
        query = {"state": state, "role": role, "search": search, "match": match}
        return await self._page("frameworks", FrameworkRecord, query, offset, limit)

    async def framework(self, framework_id: str) -> FrameworkDetail:
        return await self._read("framework", FrameworkDetail, {"id": framework_id})

    async def roles(self, *, role: str = "", search: str = "", limit: int | None = None) -> Page[RoleRecord]:
        """All roles, or `role` and those below it. A parent comes right before its children."""
        return await self._page("roles", RoleRecord, {"role": role, "search": search}, 0, limit)

    async def usage(
        self,
        *,
        since: datetime | timedelta | None = None,
        until: datetime | timedelta | None = None,
        by: Sequence[str] = ("role", "user"),
    ) -> Page[UsageRecord]:
        """Resource-hours, grouped by any of `role`, `user`, `framework` and `day`, and sorted by them.

        A `timedelta` is that long ago by the master's clock. Without `since`, all that the master has kept counts.
        """
        await self.require_offerd("keeps no record of usage.")
        query = {"since": _seconds(since), "until": _seconds(until), "by": by if isinstance(by, str) else ",".join(by)}
        return await self._page("usage", UsageRecord, query, 0, None)

    async def _page(self, name: str, row: type[T], query: Mapping[str, str], offset: int, limit: int | None) -> Page[T]:
        if offset < 0 or (limit or 0) < 0:
            raise InvalidError("An offset or a limit cannot be negative.")
        given: dict[str, str | int] = {key: value for key, value in query.items() if value}
        given |= {"offset": offset, "limit": 2**31 - 1 if limit is None else limit}
        fields: Any = [("total", int), (name, list[row]), ("dropped", int, 0), ("dropped_failures", int, 0)]  # type: ignore[valid-type]
        answer: Any = msgspec.defstruct("Answer", fields)
        try:
            page = await self._read(name, answer, given)
        except NotFoundError as error:
            raise InvalidError(f"{error}. Check that this is a master's address, and not an agent's.") from None
        return Page(getattr(page, name), page.total, page.dropped, page.dropped_failures)

    async def _read(self, name: str, kind: type[T], query: Mapping[str, str | int]) -> T:
        if await self.is_offerd():
            return await self.get_as(kind, f"/offerd/{name}", query)
        from offerd.client.operator import mesos_listings

        return msgspec.convert(await mesos_listings.read(self, name, query), kind, from_attributes=True)


def _whole(seconds: float) -> str:
    return str(math.ceil(min(seconds, LONGEST_SECONDS)))


def _seconds(moment: datetime | timedelta | None) -> str:
    """A time as /offerd/usage takes it: seconds since the epoch, or negative seconds from now."""
    if isinstance(moment, timedelta):
        return str(-max(abs(moment), timedelta.resolution).total_seconds())
    return "" if moment is None else str(max(moment.timestamp(), 0.0))
