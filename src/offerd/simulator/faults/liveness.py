"""What must come true once the faults have ended. Each function yields a sentence for each thing that has not yet."""

from collections.abc import Iterator
from dataclasses import dataclass

from offerd.master.state.records import Agent
from offerd.simulator.faults.actors.framework import SimulatedFramework
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import MASTER_HOST, SimulatedMaster
from offerd.simulator.faults.environment import Environment
from offerd.wire import ids


@dataclass(frozen=True)
class LivenessChecks:
    env: Environment
    master: SimulatedMaster
    machines: list[SimulatedMachine]
    frameworks: list[SimulatedFramework]

    def disagreements(self) -> Iterator[str]:
        """The goal is that all are connected, have every update, and agree with the oracle."""
        agents = self.master.core.agents
        frameworks = {ids.text(name): framework for name, framework in self.master.core.frameworks.items()}
        if not self.master.process.alive:
            yield "the master is down"
        for machine in self.machines:
            agent = agents.get(ids.encode(machine.core.id))
            if not (agent and agent.connected and machine.process.alive and machine.core.registered):
                yield f"{machine.hostname} is not registered"
            else:
                yield from self._disagreements_about(machine, agent)
        if len(agents) > len(self.machines) or agents.recovered or agents.in_transition():
            yield "the master waits for an agent that does not exist"
        if extra := sorted(frameworks.keys() - {it.info.id.value for it in self.frameworks}):
            yield f"the master still has the frameworks {extra}, which have no scheduler"
        for framework in self.frameworks:
            known = frameworks.get(framework.info.id.value)
            if not (framework.is_subscribed and known and known.stream):
                yield f"{framework.name} is not subscribed"
            elif (listed := sorted(map(ids.text, known.tasks))) != sorted(framework.tasks):
                yield f"{framework.name} has the tasks {sorted(framework.tasks)}, and the master says {listed}"
        if undelivered := self.env.oracle.undelivered():
            yield f"updates of {undelivered} have not arrived"

    def _disagreements_about(self, machine: SimulatedMachine, agent: Agent) -> Iterator[str]:
        name, core, account = machine.hostname, machine.core, agent.account
        running = sorted(task.id for task in self.env.oracle.tasks.values() if task.running and task.hostname == name)
        if (listed := sorted(ids.text(task.id) for task in agent.tasks.values())) != running:
            yield f"{name} runs {running}, and the master says {listed}"
        if (listed := sorted(task.id for task in core.tasks())) != running:
            yield f"{name} runs {running}, and its agent says {listed}"
        executors = sorted(it.run.executor_id for it in core.executors.values() if not it.is_command)
        if (listed := sorted(ids.text(it.spec.id) for it in agent.all_executors())) != executors:
            yield f"{name} has the executors {executors}, and the master says {listed}"
        if account.total != core.total:
            yield f"{name} has {core.total}, and the master says {account.total}"
        if account.overdrawn:
            yield f"the tasks of {name} hold more than it has"
        if agent.operations or core.operations:
            yield f"{name} has operations that are not settled"
        if missing := self.env.durability.missing_from(name, core.total):
            yield f"{name} lacks the acknowledged reservations or volumes {missing}"
        if lost := sorted(machine.volumes() - machine.supervisor.volumes):
            yield f"{name} has lost the directories of {lost}"

    def task_leftovers(self) -> Iterator[str]:
        """The goal is agreement that nothing runs or is allocated, with no agent storing anything of what ran."""
        for framework in self.frameworks:
            if framework.tasks or framework.probes:
                yield f"{framework.name} has the tasks {list(framework.tasks)}, and none yet on {framework.probes}"
        for agent in self.master.core.agents.values():
            if agent.account.allocations or not agent.account.active:
                yield f"{agent.hostname} is not free for use"
        for machine in self.machines:
            if machine.supervisor.programs:
                yield f"{machine.hostname} still has processes"
            if tables := sorted(name for name, rows in machine.disk.tables.items() if rows and name != "agent"):
                yield f"{machine.hostname} still stores {tables}"
        yield from self.disagreements()

    def framework_leftovers(self) -> Iterator[str]:
        """The goal is that no framework is left, and no offer, connection or volume directory of one."""
        if frameworks := sorted(map(ids.text, self.master.core.frameworks)):
            yield f"the master still has the frameworks {frameworks}"
        for agent in self.master.core.agents.values():
            if agent.account.offers or agent.account.free != agent.account.total:
                yield f"an offer of {agent.hostname} has not ended"
        for machine in self.machines:
            if frameworks := sorted(machine.core.frameworks):
                yield f"{machine.hostname} still has the frameworks {frameworks}"
            if stale := sorted((machine.supervisor.volumes & machine.stored_volumes) - machine.volumes()):
                yield f"{machine.hostname} still has the directories of the destroyed volumes {stale}"
        links = {ends for it in self.machines for ends in ((it.hostname, MASTER_HOST), (MASTER_HOST, it.hostname))}
        for ends in ((pipe.source.host, pipe.target.host) for pipe in self.env.network.pipes):
            if ends in links:
                links.remove(ends)
            else:
                yield f"a connection from {ends[0]} to {ends[1]} has not ended"
