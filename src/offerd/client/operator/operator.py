"""The operator client. What needs protobuf is in other modules, imported late so that listings start quickly."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlencode

import msgspec

from offerd.client.connection.master import MasterLink
from offerd.client.operator import maintenance as schedules
from offerd.client.operator.records import Machine, Maintenance, Page, Quota, Reservation, Volume
from offerd.model.errors import InvalidError, NotFoundError
from offerd.model.listings.records import (
    AgentDetail,
    AgentRecord,
    FrameworkDetail,
    FrameworkRecord,
    RoleRecord,
    TaskDetail,
    TaskRecord,
)

if TYPE_CHECKING:
    from offerd.client.cluster_events import ClusterEvent
    from offerd.client.jobs.placement import Lot

T = TypeVar("T")

ITEMS_PER_CALL = 500  # So many roles or machines are within the limits, however long and deep their names.
_FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class Operator(MasterLink):
    """Use it inside `async with`. `call` and `call_json` reach what has no method of its own.

    In a listing, `search` is any part of an ID or a name, and `match` is what a person would type: a whole ID, else a
    whole name, else the start of an ID, else the start of a name. Without a `limit`, the page has all there is.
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
        """Live ones first, and the newest first. `state` lists `active`, `ended` or states, with commas between."""
        query = {"state": state, "framework": framework, "agent": agent, "role": role, "search": search, "match": match}
        return await self._page("tasks", TaskRecord, query, offset, limit)

    async def task(self, framework_id: str, task_id: str) -> TaskDetail:
        return await self._read("task", TaskDetail, {"framework": framework_id, "id": task_id})

    async def agents(
        self, *, state: str = "", search: str = "", match: str = "", offset: int = 0, limit: int | None = None
    ) -> Page[AgentRecord]:
        """By hostname."""
        return await self._page(
            "agents", AgentRecord, {"state": state, "search": search, "match": match}, offset, limit
        )

    async def agent(self, agent_id: str) -> AgentDetail:
        return await self._read("agent", AgentDetail, {"id": agent_id})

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
        """All, or `role` and those below it. A parent comes right before its children."""
        return await self._page("roles", RoleRecord, {"role": role, "search": search}, 0, limit)

    async def lots(self) -> "list[Lot]":
        """The active agents, each with all its resources, in the form that tasks are fitted into."""
        from offerd.client.jobs.placement import Agent, Lot
        from offerd.model.resources.decoding import from_messages
        from offerd.wire.proto.master_pb2 import Call

        agents = (await self.call(Call(type=Call.GET_AGENTS))).get_agents.agents
        return [
            Lot(Agent.listed(it, self.login.scheme), from_messages(it.total_resources)) for it in agents if it.active
        ]

    async def why(self, name: str) -> dict[str, Any]:
        """What stands between a framework or role, given by name or ID, and an offer."""
        await self.require_offerd("cannot say why.")
        return await self.get("/offerd/why", name=name)

    def events(self, *, patience: float = 60) -> "AsyncGenerator[ClusterEvent]":
        """`Subscribed`, then every change. After a break of up to `patience` seconds it starts over."""
        from offerd.client.cluster_events import follow

        return follow(self, patience)

    async def kill(self, framework_id: str, task_id: str, *, grace: float | None = None) -> None:
        """Returns once the master has taken the order. `grace` is the seconds between SIGTERM and SIGKILL."""
        await self.require_kill()
        form = {"frameworkId": framework_id, "taskId": task_id} | ({} if grace is None else {"grace": str(grace)})
        await self.http.fetch(await self.leader.url() / "offerd/kill", urlencode(form).encode(), _FORM)

    async def require_kill(self) -> None:
        await self.require_offerd("lets only its framework kill a task. Ask the framework, or tear it down.")

    async def teardown(self, framework_id: str) -> None:
        """Ends the framework and all its tasks, for good."""
        await self.call_json("TEARDOWN", framework_id={"value": framework_id})

    async def weights(self) -> dict[str, float]:
        return {it["role"]: it["weight"] for it in (await self.call_json("GET_WEIGHTS")).get("weight_infos", ())}

    async def set_weights(self, weights: Mapping[str, float]) -> None:
        """Those of other roles stay as they are."""
        for infos in _batches({"role": role, "weight": weight} for role, weight in weights.items()):
            await self.call_json("UPDATE_WEIGHTS", weight_infos=infos)

    async def quotas(self) -> dict[str, Quota]:
        configs = (await self.call_json("GET_QUOTA"))["status"].get("configs", ())
        quotas = {
            it["role"]: Quota(*(_numbers(it.get(part, {})) for part in ("guarantees", "limits"))) for it in configs
        }
        return {role: quota for role, quota in quotas.items() if quota != Quota()}  # Mesos may list such a one.

    async def update_quota(
        self,
        role: str,
        *,
        guarantees: Mapping[str, float | None] | None = None,
        limits: Mapping[str, float | None] | None = None,
        force: bool = False,
    ) -> None:
        """Change the amounts that are named, and keep the others. None removes one. `force` is as in `set_quotas`."""
        from offerd.client.operator.quotas import update

        await update(self, role, guarantees or {}, limits or {}, force)

    async def set_quotas(self, quotas: Mapping[str, Quota], *, force: bool = False) -> None:
        """Replace the whole quota of these roles, all or nothing.

        `force` allows a resource that no agent has, and skips the checks against capacity and use.
        """
        from offerd.client.operator.quotas import replace

        await replace(self, quotas, force)

    async def reservations(self, agent_id: str = "") -> list[Reservation]:
        from offerd.client.operator import reservations

        return await reservations.list_reservations(self, agent_id)

    async def reserve(self, agent_id: str, role: str, resources: str) -> None:
        """Out of what is unreserved, and not used by a task. Write them as `cpus:2;mem:1G;ports:[80-80]`."""
        from offerd.client.operator import reservations

        await reservations.reserve(self, agent_id, role, resources)

    async def unreserve(self, agent_id: str, role: str, resources: str | None = None) -> None:
        """Without `resources`, all that the role has reserved there, apart from volumes."""
        from offerd.client.operator import reservations

        await reservations.unreserve(self, agent_id, role, resources)

    async def volumes(self, agent_id: str = "") -> list[Volume]:
        from offerd.client.operator import reservations

        return await reservations.list_volumes(self, agent_id)

    async def create_volume(self, agent_id: str, role: str, volume_id: str, size: float, *, path: str = "data") -> None:
        """Of so many megabytes of the disk that is reserved for the role."""
        from offerd.client.operator import reservations

        await reservations.create_volume(self, agent_id, role, volume_id, size, path)

    async def destroy_volume(self, agent_id: str, role: str, volume_id: str) -> None:
        """With its files. The disk stays reserved."""
        from offerd.client.operator import reservations

        await reservations.destroy_volume(self, agent_id, role, volume_id)

    async def drain(
        self, agent_id: str, *, grace: float | None = None, mark_gone: bool = False, force: bool = False
    ) -> None:
        """Starts to kill its tasks, giving each at most `grace` seconds. Its state then becomes `drained`.

        With `force`, it is drained once its tasks have ended, even if their frameworks are away.
        """
        options: dict[str, object] = {}
        if force:
            await self.require_offerd("cannot force a drain.")
            options["force"] = True
        if grace is not None:
            seconds, nanos = divmod(round(grace * 1e9), 10**9)
            options["max_grace_period"] = {"seconds": seconds, "nanos": nanos}
        await self.call_json("DRAIN_AGENT", agent_id={"value": agent_id}, mark_gone=mark_gone, **options)

    async def deactivate(self, agent_id: str) -> None:
        """It is offered to nobody, and its tasks run on."""
        await self.call_json("DEACTIVATE_AGENT", agent_id={"value": agent_id})

    async def reactivate(self, agent_id: str, *, cancel_drain: bool = False) -> None:
        """With `cancel_drain`, also an agent that is still draining. Tasks that are being killed still end."""
        if cancel_drain:
            await self.require_offerd("cannot cancel a drain.")
        options = {"cancel_drain": True} if cancel_drain else {}
        await self.call_json("REACTIVATE_AGENT", agent_id={"value": agent_id}, **options)

    async def mark_gone(self, agent_id: str) -> None:
        """Its tasks end, and it can never return under this ID."""
        await self.call_json("MARK_AGENT_GONE", agent_id={"value": agent_id})

    async def maintenance(self) -> list[Maintenance]:
        return await schedules.read(self)

    async def add_maintenance(self, entries: Iterable[Maintenance], *, force: bool = False) -> None:
        """Sets the times of these machines, and keeps those of the others. `force` allows a machine with no agent."""
        await schedules.add(self, entries, force)

    async def cancel_maintenance(self, machines: Iterable[Machine]) -> None:
        """Takes these machines out of the schedule, and keeps the others."""
        await schedules.cancel(self, machines)

    async def set_maintenance(self, schedule: Iterable[Maintenance]) -> None:
        """Replaces the whole schedule."""
        await schedules.write(self, schedule)

    async def start_maintenance(self, machines: Iterable[Machine]) -> None:
        """Shuts down their agents, and keeps them out. They must be in the schedule."""
        for batch in _batches(machines):
            await self.call_json("START_MAINTENANCE", machines=batch)

    async def stop_maintenance(self, machines: Iterable[Machine]) -> None:
        """Lets their agents join again, and takes them out of the schedule."""
        for batch in _batches(machines):
            await self.call_json("STOP_MAINTENANCE", machines=batch)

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


def _batches(items: Iterable[T]) -> list[list[T]]:
    listed = list(items)
    return [listed[start : start + ITEMS_PER_CALL] for start in range(0, len(listed), ITEMS_PER_CALL)]


def _numbers(scalars: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {name: scalars[name]["value"] for name in sorted(scalars)}
