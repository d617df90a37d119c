"""The operator client. Modules that need protobuf are imported inside the methods, so that listings start quickly."""

from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from offerd.client.operator.maintenance import MaintenanceCalls
from offerd.client.operator.role_settings import RoleCalls
from offerd.client.operator.users import UserCalls
from offerd.model.listings.records import Reservation, Volume

if TYPE_CHECKING:
    from offerd.client.cluster_events import ClusterEvent
    from offerd.client.jobs.placement import MergedOffer

_FORM = {"Content-Type": "application/x-www-form-urlencoded"}


class Operator(RoleCalls, MaintenanceCalls, UserCalls):
    """Reads and changes a cluster. Use it inside `async with`. `call` and `call_json` make any other call."""

    async def agent_totals(self) -> "list[MergedOffer]":
        """The active agents, each with all its resources, in the form that tasks are fitted into."""
        from offerd.client.jobs.placement import Agent, MergedOffer
        from offerd.model.resources.decoding import from_messages
        from offerd.wire.proto.master_pb2 import Call

        agents = (await self.call(Call(type=Call.GET_AGENTS))).get_agents.agents
        return [
            MergedOffer(Agent.listed(it, self.login.scheme), from_messages(it.total_resources))
            for it in agents
            if it.active
        ]

    async def why(self, name: str) -> dict[str, Any]:
        """What stands between a framework or role, given by name or ID, and an offer."""
        await self.require_offerd("cannot say why.", is_in_0_1=True)
        return await self.get("/offerd/why", name=name)

    def events(self, *, patience: float = 60) -> "AsyncGenerator[ClusterEvent]":
        """Yield `Subscribed`, then every change. After a break of up to `patience` seconds, start over."""
        from offerd.client.operator.event_stream import follow

        return follow(self, patience)

    async def kill(self, framework_id: str, task_id: str, *, grace: float | None = None) -> None:
        """Ask the master to kill the task, without waiting. `grace` is the seconds between SIGTERM and SIGKILL."""
        await self.require_kill()
        form = {"frameworkId": framework_id, "taskId": task_id} | ({} if grace is None else {"grace": str(grace)})
        await self.http.fetch(await self.leader.url() / "offerd/kill", urlencode(form).encode(), _FORM)

    async def require_kill(self) -> None:
        limitation = "lets only its framework kill a task. Ask the framework, or tear it down."
        await self.require_offerd(limitation, is_in_0_1=True)

    async def teardown(self, framework_id: str) -> None:
        """End the framework and all its tasks, for good."""
        await self.call_json("TEARDOWN", framework_id={"value": framework_id})

    async def reservations(self, agent_id: str = "") -> list[Reservation]:
        from offerd.client.operator import reservations

        return await reservations.list_reservations(self, agent_id)

    async def reserve(self, agent_id: str, role: str, resources: str) -> None:
        """Reserve resources, written as `cpus:2;mem:1G;ports:[80-80]`, that are unreserved and used by no task."""
        from offerd.client.operator import reservations

        await reservations.reserve(self, agent_id, role, resources)

    async def unreserve(self, agent_id: str, role: str, resources: str | None = None) -> None:
        """Give back reserved resources: by default, all that the role has reserved on the agent, apart from volumes."""
        from offerd.client.operator import reservations

        await reservations.unreserve(self, agent_id, role, resources)

    async def volumes(self, agent_id: str = "") -> list[Volume]:
        from offerd.client.operator import reservations

        return await reservations.list_volumes(self, agent_id)

    async def create_volume(self, agent_id: str, role: str, volume_id: str, size: float, *, path: str = "data") -> None:
        """Make a volume of `size` megabytes out of the disk that is reserved for the role."""
        from offerd.client.operator import reservations

        await reservations.create_volume(self, agent_id, role, volume_id, size, path)

    async def destroy_volume(self, agent_id: str, role: str, volume_id: str) -> None:
        """Delete the volume and its files. Its disk stays reserved."""
        from offerd.client.operator import reservations

        await reservations.destroy_volume(self, agent_id, role, volume_id)

    async def drain(
        self, agent_id: str, *, grace: float | None = None, mark_gone: bool = False, force: bool = False
    ) -> None:
        """Start to kill the agent's tasks, giving each at most `grace` seconds. The agent then becomes `drained`.

        With `force`, the agent is drained once its tasks have ended, even if their frameworks are disconnected.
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
        """Stop offering the agent's resources. Its tasks run on."""
        await self.call_json("DEACTIVATE_AGENT", agent_id={"value": agent_id})

    async def reactivate(self, agent_id: str, *, cancel_drain: bool = False) -> None:
        """Put the agent back in service; with `cancel_drain`, even during a drain. Tasks being killed still end."""
        if cancel_drain:
            await self.require_offerd("cannot cancel a drain.")
        options = {"cancel_drain": True} if cancel_drain else {}
        await self.call_json("REACTIVATE_AGENT", agent_id={"value": agent_id}, **options)

    async def mark_gone(self, agent_id: str) -> None:
        """Remove the agent for good. Its tasks end, and it can never return under this ID."""
        await self.call_json("MARK_AGENT_GONE", agent_id={"value": agent_id})
