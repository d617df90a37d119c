"""What must come true once the faults are over. Each function lists what has not, so far."""

from collections.abc import Iterator

from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.simulator.faults.actors.framework import SimulatedFramework
from offerd.simulator.faults.actors.machine import SimulatedMachine
from offerd.simulator.faults.actors.master import MASTER_HOST
from offerd.simulator.faults.environment import Environment
from offerd.wire import ids


def disagreements(
    env: Environment, master: Master, machines: list[SimulatedMachine], frameworks: list[SimulatedFramework]
) -> Iterator[str]:
    """Everybody is back, has heard everything, and believes what is so."""
    for machine in machines:
        agent = master.agents.get(ids.encode(machine.core.id))
        if not (agent and agent.connected and machine.process.alive and machine.core.registered):
            yield f"{machine.hostname} is not registered"
        else:
            yield from _about_machine(env, agent, machine)
    if len(master.agents) > len(machines) or master.awaited_agents or master.agents_in_transit:
        yield "the master waits for an agent that does not exist"
    if extra := sorted(set(map(ids.text, master.frameworks)) - {it.info.id.value for it in frameworks}):
        yield f"the master still has the frameworks {extra}, which have no scheduler"
    for framework in frameworks:
        known = master.frameworks.get(ids.encode(framework.info.id.value))
        if not (framework.is_subscribed and known and known.stream):
            yield f"{framework.name} is not subscribed"
        elif (listed := sorted(map(ids.text, known.tasks))) != sorted(framework.tasks):
            yield f"{framework.name} has the tasks {sorted(framework.tasks)}, and the master says {listed}"
    if undelivered := env.oracle.undelivered():
        yield f"updates of {undelivered} have not arrived"


def _about_machine(env: Environment, agent: Agent, machine: SimulatedMachine) -> Iterator[str]:
    name, core = machine.hostname, machine.core
    running = sorted(job.id for job in env.oracle.tasks.values() if job.running and job.hostname == name)
    if (listed := sorted(ids.text(task.id) for task in agent.tasks.values())) != running:
        yield f"{name} runs {running}, and the master says {listed}"
    if (listed := sorted(task.id for task in core.tasks())) != running:
        yield f"{name} runs {running}, and its agent says {listed}"
    executors = sorted(it.run.executor_id for it in core.executors.values() if not (it.is_command or it.parent))
    if (listed := sorted(ids.text(it.spec.id) for it in agent.all_executors())) != executors:
        yield f"{name} has the executors {executors}, and the master says {listed}"
    if agent.account.total != core.total:
        yield f"{name} has {core.total}, and the master says {agent.account.total}"
    if agent.account.overdrawn:
        yield f"the tasks of {name} hold more than it has"
    if agent.operations or core.operations:
        yield f"{name} has operations that are not settled"
    if missing := env.durability.missing_from(name, core.total):
        yield f"{name} lacks the acknowledged reservations or volumes {missing}"
    if lost := sorted(machine.volumes() - machine.supervisor.volumes):
        yield f"{name} has lost the directories of {lost}"


def leftovers(master: Master, machines: list[SimulatedMachine], frameworks: list[SimulatedFramework]) -> Iterator[str]:
    """Nothing runs, nothing is held, and no agent stores anything of what ran."""
    for framework in frameworks:
        if framework.tasks or framework.probes:
            yield f"{framework.name} has the tasks {list(framework.tasks)}, and none yet on {framework.probes}"
    for agent in master.agents.values():
        if agent.account.allocations or not agent.account.active:
            yield f"{agent.hostname} is not free for use"
    for machine in machines:
        if machine.supervisor.programs:
            yield f"{machine.hostname} still has processes"
        if tables := sorted(name for name, rows in machine.disk.tables.items() if rows and name != "agent"):
            yield f"{machine.hostname} still stores {tables}"


def remains(env: Environment, master: Master, machines: list[SimulatedMachine]) -> Iterator[str]:
    """No framework is left, and no offer, connection or directory that nothing accounts for."""
    if master.frameworks:
        yield f"the master still has the frameworks {sorted(map(ids.text, master.frameworks))}"
    for agent in master.agents.values():
        if agent.account.offers or agent.account.free != agent.account.total:
            yield f"an offer of {agent.hostname} has not ended"
    for machine in machines:
        if machine.core.frameworks:
            yield f"{machine.hostname} still has the frameworks {sorted(machine.core.frameworks)}"
        if stale := sorted((machine.supervisor.volumes & machine.stored_volumes) - machine.volumes()):
            yield f"{machine.hostname} still has the directories of the destroyed volumes {stale}"
    links = {ends for it in machines for ends in ((it.hostname, MASTER_HOST), (MASTER_HOST, it.hostname))}
    for ends in ((pipe.source.host, pipe.target.host) for pipe in env.network.pipes):
        if ends in links:
            links.remove(ends)
        else:
            yield f"a connection from {ends[0]} to {ends[1]} has not ended"
