"""Lost agents, from what the registry has kept of them."""

from offerd.master.state.master import Master
from offerd.model.listings.from_messages import work_of
from offerd.model.listings.records import Loss, LostTask
from offerd.wire import ids
from offerd.wire.proto.registry_pb2 import AgentLoss


def loss_of(master: Master, agent_id: bytes, stored: AgentLoss | None) -> Loss | None:
    """An agent that an import brought, or that offerd 0.1.0 lost, has no more than the time at which it was marked."""
    if stored is None:
        marked = master.registry.unreachable.get(agent_id) or master.registry.gone.get(agent_id)
        return marked and Loss(time=marked.nanoseconds / 1e9, cause="", task_count=None, tasks=[])
    tasks = [
        LostTask(
            id=ids.text(task.id),
            name=task.name,
            framework_id=work.framework.id.value,
            framework_name=work.framework.name,
            **work_of(work.framework.id.value, ids.text(task.id), task.name),
        )
        for work in stored.work
        for task in work.tasks
    ]
    count = stored.task_count if stored.HasField("task_count") else None
    return Loss(time=stored.timestamp.nanoseconds / 1e9, cause=stored.cause, task_count=count, tasks=tasks)


def hostname_of(master: Master, agent_id: bytes) -> str | None:
    """The hostname of an agent, also after it has left. None once the master has forgotten it."""
    if agent := master.agents.get(agent_id):
        return agent.hostname
    loss = master.registry.losses.get(agent_id)
    return loss.info.hostname if loss else None
