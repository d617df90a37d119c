"""What the registry keeps of a lost agent, so that the listings can name it: its facts, and the tasks that it had.

The record is made when the master first misses the agent, since tasks that are not checkpointed end at that moment. It
lasts until the agent returns or is forgotten. Nothing but the listings reads it.
"""

from collections.abc import Iterator
from itertools import islice

from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.registry_pb2 import AgentLoss

MAX_TASKS = 100  # Named for one agent.
MAX_WITH_TASKS = 1000  # Only the latest losses keep the names of their tasks.
MAX_NAME_LENGTH = 200


def record_loss(master: Master, agent_id: bytes, cause: str) -> None:
    """Call this while the registry lists the agent as admitted. A loss that is recorded already stands."""
    registry = master.registry
    if agent_id in registry.losses or (info := registry.agents.get(agent_id)) is None:
        return
    del info.resources[:]
    loss = AgentLoss(info=info, timestamp=master.now(), cause=cause)
    if agent := master.agents.get(agent_id):
        loss.offerd_version = agent.offerd_version
        _add_tasks(loss, agent)
    registry.losses.put(agent_id, loss)


def record_removal(master: Master, agent_id: bytes, cause: str) -> None:
    """An agent that is shut down or replaced is remembered only if tasks were lost with it."""
    record_loss(master, agent_id, cause)
    if (loss := master.registry.losses.get(agent_id)) and not loss.task_count:
        master.registry.losses.discard(agent_id)


def prune_losses(master: Master, too_old: float) -> Iterator[None]:
    """Forget the oldest of the removed agents, which are in no other table, and the tasks of all but the latest."""
    registry, dated = master.registry, []
    for agent_id, encoded in list(registry.losses.encoded.items()):
        dated.append((AgentLoss.FromString(encoded).timestamp.nanoseconds, agent_id, encoded))
        yield
    for newer, (nanoseconds, agent_id, encoded) in enumerate(sorted(dated, reverse=True)):
        if registry.losses.encoded.get(agent_id) == encoded:
            is_removed = not registry.has_agent(agent_id) and agent_id not in registry.gone
            if is_removed and (nanoseconds < too_old or newer >= master.settings.registry_max_agent_count):
                registry.losses.discard(agent_id)
            elif newer >= MAX_WITH_TASKS and (loss := registry.losses[agent_id]).work:
                del loss.work[:]
                registry.losses.put(agent_id, loss)
        yield


def _add_tasks(loss: AgentLoss, agent: Agent) -> None:
    live = [task for task in agent.tasks.values() if task.allocation]
    loss.task_count = len(live)
    by_framework: dict[bytes, AgentLoss.Work] = {}
    for task in islice(live, MAX_TASKS):
        if (work := by_framework.get(task.framework.id)) is None:
            info = task.framework.info
            brief = pb.FrameworkInfo(
                id=info.id, name=info.name[:MAX_NAME_LENGTH], user=info.user, principal=info.principal
            )
            work = by_framework[task.framework.id] = loss.work.add(framework=brief)
        name = views.Task.FromString(task.listing.encoded).name.decode(errors="replace")
        work.tasks.add(id=task.id, name=name[:MAX_NAME_LENGTH], user=task.listing.user)
