"""All that the checks and the operator read from a master's core, so that they need not know how it is stored."""

from typing import NamedTuple

from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.model.resources.algebra import Resources
from offerd.simulator.faults.checks.accounting import check_accounting
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb


class AgentFacts(NamedTuple):
    hostname: str
    is_connected: bool
    tasks: list[str]  # Sorted IDs.
    executors: list[str]  # Sorted IDs.
    total: Resources
    is_overdrawn: bool
    has_operations: bool
    is_idle: bool  # The agent is active, and nothing is allocated on it.
    is_all_free: bool  # Nothing is allocated or offered.


class FrameworkFacts(NamedTuple):
    is_connected: bool
    tasks: list[str]  # Sorted IDs.
    failover_timeout: float


class MasterView:
    def __init__(self, core: Master) -> None:
        self._core = core

    def check_accounting(self) -> None:
        check_accounting(self._core)

    def check_allocator(self) -> None:
        self._core.allocator.check_invariants()

    def agents(self) -> dict[str, AgentFacts]:
        return {ids.text(agent.id): _agent_facts(agent) for agent in self._core.agents.values()}

    def unallocated(self, agent_id: str) -> Resources | None:
        """What is free or only offered on an agent, or None if the master does not have that agent."""
        agent = self._core.agents.get(ids.encode(agent_id))
        return Resources.sum([agent.account.free, *(offer.taken for offer in agent.account.offers)]) if agent else None

    def is_waiting_for_agents(self) -> bool:
        return bool(self._core.agents.recovered or self._core.agents.in_transition())

    def unreachable_agents(self) -> list[str]:
        return list(map(ids.text, self._core.registry.unreachable))

    def is_gone(self, agent_id: str) -> bool:
        agent = self._core.agents.get(key := ids.encode(agent_id))  # A gone agent is listed until its tasks have ended.
        return key in self._core.registry.gone and (agent is None or agent.removed)

    def is_deactivated(self, agent_id: str) -> bool:
        return ids.encode(agent_id) in self._core.registry.deactivated

    def is_down(self, machine: pb.MachineID) -> bool:
        return machine in self._core.registry.down_machines.values()

    def frameworks(self) -> dict[str, FrameworkFacts]:
        return {
            ids.text(it.id): FrameworkFacts(bool(it.stream), sorted(map(ids.text, it.tasks)), it.info.failover_timeout)
            for it in self._core.frameworks.values()
        }

    def framework_ids(self) -> list[str]:
        return list(map(ids.text, self._core.frameworks))

    def is_removed(self, framework_id: str) -> bool:
        return self._core.is_removed(ids.encode(framework_id))

    def weight(self, role: str) -> float | None:
        return self._core.allocator.weights.get(role)

    def guaranteed_cpus(self, role: str) -> int | None:
        return quota.guarantees["cpus"] if (quota := self._core.allocator.quotas.get(role)) else None

    def roles_with_quota(self) -> list[str]:
        return list(self._core.allocator.quotas)


def _agent_facts(agent: Agent) -> AgentFacts:
    account = agent.account
    return AgentFacts(
        hostname=agent.hostname,
        is_connected=agent.connected,
        tasks=sorted(ids.text(task.id) for task in agent.tasks.values()),
        executors=sorted(ids.text(it.spec.id) for it in agent.all_executors()),
        total=account.total,
        is_overdrawn=bool(account.overdrawn),
        has_operations=bool(agent.operations),
        is_idle=account.active and not account.allocations,
        is_all_free=not account.offers and account.free == account.total,
    )
