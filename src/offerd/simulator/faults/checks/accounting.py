"""A recount of the master's records against each other, and against the allocator's."""

from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework
from offerd.model.errors import require
from offerd.model.tasks import TERMINAL_TASK_STATES


def check_accounting(master: Master) -> None:
    offers = tasks = 0
    for agent in master.agents.values():
        _check_agent(master, agent)
        offers += sum(master.offers.get(offer.owner) is offer for offer in agent.account.offers)
        tasks += sum(not task.framework.removed for task in agent.tasks.values())  # The others are being ended.
    require(offers == len(master.offers), "the master lists an offer that the allocator does not")
    for framework in master.frameworks.values():
        _check_framework(master, framework)
        tasks -= len(framework.tasks) + len(framework.shadowed_tasks)
    require(tasks == 0, "agents and frameworks list different tasks")


def _check_agent(master: Master, agent: Agent) -> None:
    account, allocations = agent.account, {executor.allocation for executor in agent.all_executors()}
    for task in agent.tasks.values():
        has_ended = task.state in TERMINAL_TASK_STATES
        require((task.allocation is None) == has_ended, "a task's allocation does not match its state", task=task.id)
        if task.allocation:
            allocations.add(task.allocation)
    is_agreed = allocations == account.allocations.keys()
    require(is_agreed, "the master and the allocator differ on allocations", agent=agent.id)
    require(agent.connected or not account.active, "an agent that is away gets offers", agent=agent.id)
    if not agent.removed:
        require(agent.id in master.registry.agents, "an agent is not in the registry", agent=agent.id)
        require(master.agents.at(agent.pid) is agent, "an agent is not at its address", agent=agent.id)


def _check_framework(master: Master, framework: Framework) -> None:
    require(framework.stream or not framework.account.active, "an absent framework gets offers", id=framework.id)
    for task in framework.tasks.values():
        is_listed = task.agent.tasks.get((framework.id, task.id)) is task
        require(is_listed and master.agents.get(task.agent.id) is task.agent, "a task has no agent", task=task.id)
    for operation in framework.operations.values():
        require(master.agents.get(operation.agent.id) is operation.agent, "an operation has no agent")
