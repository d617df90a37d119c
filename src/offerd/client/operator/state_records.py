"""Records from the v1 operator API's messages: for its events, and for Apache Mesos, which serves no listings."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import msgspec

from offerd.model.legacy_json import attributes_json, by_reservation, quantities_json, resources_json
from offerd.model.listings.from_messages import task_detail
from offerd.model.listings.records import AgentDetail, Amounts, FrameworkDetail, TaskDetail
from offerd.model.resources.decoding import from_messages
from offerd.model.services import address_of
from offerd.model.tasks import TASK_STATE_NAMES
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Response


class StateRecords:
    """Converts a master's state. Agents and frameworks are kept, since the record of a task holds their names."""

    def __init__(self, state: Response.GetState, scheme: str) -> None:
        self._scheme = scheme
        listed = state.get_tasks
        self._tasks = [*listed.completed_tasks, *listed.unreachable_tasks, *listed.tasks]
        counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for task in self._tasks:
            counts[task.framework_id.value][TASK_STATE_NAMES[task.state]] += 1
        on_agents = Counter(task.agent_id.value for task in listed.tasks)

        self.agents: dict[str, AgentDetail] = {}
        self.cluster: defaultdict[str, float] = defaultdict(float)
        for info in state.get_agents.recovered_agents:
            self.add_agent(Response.GetAgents.Agent(agent_info=info))
        for agent in state.get_agents.agents:
            self.add_agent(agent, on_agents[agent.agent_info.id.value])
        self.frameworks: dict[str, FrameworkDetail] = {}
        for framework in state.get_frameworks.completed_frameworks:
            self.add_framework(framework, counts[framework.framework_info.id.value], is_completed=True)
        for framework in state.get_frameworks.frameworks:
            self.add_framework(framework, counts[framework.framework_info.id.value])

    def take_tasks(self) -> list[TaskDetail]:
        """Hand over the state's tasks, once: the live ones and then those that have ended, each newest first."""
        tasks, self._tasks = list(map(self.task, reversed(self._tasks))), []
        return sorted(tasks, key=lambda it: (it.ended, -((it.updated if it.ended else it.started) or float("inf"))))

    def add_agent(self, agent: Response.GetAgents.Agent, tasks: int = 0) -> AgentDetail:
        info, total = agent.agent_info, from_messages(agent.total_resources)
        by_role = defaultdict(list)
        for resource in agent.allocated_resources:
            by_role[resource.allocation_info.role].append(resource)
        self.remove_agent(info.id.value)
        record = self.agents[info.id.value] = AgentDetail(
            id=info.id.value,
            hostname=info.hostname,
            state=_agent_state(agent),
            url=f"{self._scheme}://{address_of(agent.pid)}" if agent.pid else None,
            version=agent.version or None,
            attributes=_attributes(info),
            total=quantities_json(total.quantities),
            used=_amounts(agent.allocated_resources),
            offered=_amounts(agent.offered_resources),
            tasks=tasks,
            registered=_seconds(agent.registered_time),
            reserved={role: quantities_json(it.quantities) for role, it in by_reservation(total).items()},
            used_by_role={role: _amounts(resources) for role, resources in by_role.items()},
            ports=resources_json(total).get("ports"),
            region=info.domain.fault_domain.region.name or None,
            zone=info.domain.fault_domain.zone.name or None,
        )
        for name, amount in record.total.items():
            self.cluster[name] += amount
        return record

    def remove_agent(self, agent_id: str) -> None:
        if record := self.agents.pop(agent_id, None):
            for name, amount in record.total.items():
                self.cluster[name] -= amount

    def add_framework(
        self, framework: Response.GetFrameworks.Framework, tasks: Counter[str] | None = None, is_completed: bool = False
    ) -> FrameworkDetail:
        info = framework.framework_info
        capabilities = [pb.FrameworkInfo.Capability.Type.Name(it.type) for it in info.capabilities]
        used, offered = _amounts(framework.allocated_resources), _amounts(framework.offered_resources)
        record = self.frameworks[info.id.value] = FrameworkDetail(
            id=info.id.value,
            name=info.name,
            state="completed" if is_completed else _framework_state(framework),
            user=info.user,
            principal=info.principal or None,
            hostname=info.hostname,
            webui_url=info.webui_url,
            roles=list(info.roles) if "MULTI_ROLE" in capabilities else [info.role],
            used=used,
            offered=offered,
            share=self.share_of(used, offered),
            offers=len(framework.offers),
            requests=0,
            tasks=dict(tasks or {}),
            registered=_seconds(framework.registered_time),
            unregistered=_seconds(framework.unregistered_time),
            capabilities=capabilities,
            checkpoint=info.checkpoint,
            failover_timeout=info.failover_timeout,
        )
        return record

    def share_of(self, *parts: Amounts) -> float:
        totals = self.cluster.items()
        return max((sum(it.get(name, 0) for it in parts) / total for name, total in totals if total > 0), default=0.0)

    def task(self, task: pb.Task) -> TaskDetail:
        agent, framework = self.agents.get(task.agent_id.value), self.frameworks.get(task.framework_id.value)
        return task_detail(
            task,
            framework_name=framework.name if framework else "",
            framework_user=framework.user if framework else "",
            hostname=agent.hostname if agent else None,
            agent_url=agent.url if agent else None,
        )


def _attributes(info: pb.AgentInfo) -> dict[str, str | float]:
    return msgspec.json.decode(msgspec.json.encode(attributes_json(info.attributes)), type=dict[str, str | float])


def _agent_state(agent: Response.GetAgents.Agent) -> str:
    if not agent.pid:
        return "recovering"
    if agent.HasField("drain_info"):
        return "draining" if agent.drain_info.state == pb.DRAINING else "drained"
    return "deactivated" if agent.deactivated else "active" if agent.active else "disconnected"


def _framework_state(framework: Response.GetFrameworks.Framework) -> str:
    if framework.recovered:
        return "recovered"
    return "active" if framework.active else "inactive" if framework.connected else "disconnected"


def _amounts(resources: Iterable[pb.Resource]) -> Amounts:
    return quantities_json(from_messages(resources).quantities)


def _seconds(time: pb.TimeInfo) -> float | None:
    return time.nanoseconds / 1e9 or None
