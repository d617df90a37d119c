"""What must come true once the faults have ended. Each function yields a sentence for each thing that has not yet."""

from collections.abc import Iterator
from dataclasses import dataclass

from offerd.simulator.faults.actors.framework import SimulatedFramework
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import MASTER_HOST, SimulatedMaster
from offerd.simulator.faults.checks.master_view import AgentFacts
from offerd.simulator.faults.environment import Environment


@dataclass(frozen=True)
class LivenessChecks:
    env: Environment
    master: SimulatedMaster
    machines: list[SimulatedMachine]
    frameworks: list[SimulatedFramework]

    def disagreements(self) -> Iterator[str]:
        """The goal is that all are connected, have every update, and agree with the oracle."""
        view = self.master.view
        agents, frameworks = view.agents(), view.frameworks()
        if not self.master.process.alive:
            yield "the master is down"
        for machine in self.machines:
            agent = agents.get(machine.agent_id)
            if not (agent and agent.is_connected and machine.process.alive and machine.is_registered):
                yield f"{machine.hostname} is not registered"
            else:
                yield from self._disagreements_about(machine, agent)
        if len(agents) > len(self.machines) or view.is_waiting_for_agents():
            yield "the master waits for an agent that does not exist"
        if extra := sorted(frameworks.keys() - {it.info.id.value for it in self.frameworks}):
            yield f"the master still has the frameworks {extra}, which have no scheduler"
        for framework in self.frameworks:
            known = frameworks.get(framework.info.id.value)
            if not (framework.is_subscribed and known and known.is_connected):
                yield f"{framework.name} is not subscribed"
            elif known.tasks != sorted(framework.tasks):
                yield f"{framework.name} has the tasks {sorted(framework.tasks)}, and the master says {known.tasks}"
        if undelivered := self.env.oracle.undelivered():
            yield f"updates of {undelivered} have not arrived"

    def _disagreements_about(self, machine: SimulatedMachine, agent: AgentFacts) -> Iterator[str]:
        name, total = machine.hostname, machine.total()
        running = sorted(task.id for task in self.env.oracle.tasks.values() if task.running and task.hostname == name)
        if agent.tasks != running:
            yield f"{name} runs {running}, and the master says {agent.tasks}"
        if machine.task_ids() != running:
            yield f"{name} runs {running}, and its agent says {machine.task_ids()}"
        if agent.executors != machine.executor_ids():
            yield f"{name} has the executors {machine.executor_ids()}, and the master says {agent.executors}"
        if agent.total != total:
            yield f"{name} has {total}, and the master says {agent.total}"
        if agent.is_overdrawn:
            yield f"the tasks of {name} hold more than it has"
        if agent.has_operations or machine.has_operations():
            yield f"{name} has operations that are not settled"
        if missing := self.env.durability.missing_from(name, total):
            yield f"{name} lacks the acknowledged reservations or volumes {missing}"
        if lost := sorted(machine.volumes() - machine.supervisor.volumes):
            yield f"{name} has lost the directories of {lost}"

    def task_leftovers(self) -> Iterator[str]:
        """The goal is agreement that nothing runs or is allocated, with no agent storing anything of what ran."""
        for framework in self.frameworks:
            if framework.tasks or framework.probes:
                yield f"{framework.name} has the tasks {list(framework.tasks)}, and none yet on {framework.probes}"
        for agent in self.master.view.agents().values():
            if not agent.is_idle:
                yield f"{agent.hostname} is not free for use"
        for machine in self.machines:
            if machine.supervisor.programs:
                yield f"{machine.hostname} still has processes"
            if tables := sorted(name for name, rows in machine.disk.tables.items() if rows and name != "agent"):
                yield f"{machine.hostname} still stores {tables}"
        yield from self.disagreements()

    def framework_leftovers(self) -> Iterator[str]:
        """The goal is that no framework is left, and no offer, connection or volume directory of one."""
        if frameworks := sorted(self.master.view.framework_ids()):
            yield f"the master still has the frameworks {frameworks}"
        for agent in self.master.view.agents().values():
            if not agent.is_all_free:
                yield f"an offer of {agent.hostname} has not ended"
        for machine in self.machines:
            if frameworks := machine.framework_ids():
                yield f"{machine.hostname} still has the frameworks {frameworks}"
            if stale := sorted((machine.supervisor.volumes & machine.stored_volumes) - machine.volumes()):
                yield f"{machine.hostname} still has the directories of the destroyed volumes {stale}"
        links = {ends for it in self.machines for ends in ((it.hostname, MASTER_HOST), (MASTER_HOST, it.hostname))}
        for ends in ((pipe.source.host, pipe.target.host) for pipe in self.env.network.pipes):
            if ends in links:
                links.remove(ends)
            else:
                yield f"a connection from {ends[0]} to {ends[1]} has not ended"
