"""Operations that an operator has been told are done, and that their agent has not yet stored.

The answer does not wait for the agent, so the registry keeps each until the agent gives its status. An agent that
returns before then is sent again what it says that it never got. Its registration may be older than those operations,
so it gets no offers until it has settled them all and registered once more.
"""

from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.model.errors import UnavailableError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

MAX_PLEDGES = 256  # For one agent.

Operations = internal.UpdateSlaveMessage.Operations


def check_room(master: Master, agent: Agent) -> None:
    unconfirmed = max(len(pledges_of(master, agent)), len(_on_their_way(agent)))
    # One from before the agent's last report is not sent again, so nothing may build on it.
    is_in_doubt = any(
        not it.is_fresh and it.message.latest_status.state == pb.OPERATION_PENDING for it in agent.operations.values()
    )
    if agent.awaits_pledges or agent.missed_an_operation or is_in_doubt or unconfirmed >= MAX_PLEDGES:
        raise UnavailableError(f"Agent {agent.hostname} has yet to confirm earlier operations; try again shortly")


def pledge(master: Master, agent: Agent) -> None:
    """Keep all that is on its way to the agent, since an operator's operation may build on a framework's."""
    _store(master, agent, _on_their_way(agent))


def pledges_of(master: Master, agent: Agent) -> list[pb.Operation]:
    """In the order in which they were sent."""
    stored = master.registry.operations.get(agent.id)
    return stored.operations[:] if stored else []


def is_pledged(master: Master, agent: Agent, uuid: pb.UUID) -> bool:
    return any(it.uuid == uuid for it in pledges_of(master, agent))


def settle(master: Master, agent: Agent, uuid: pb.UUID) -> None:
    """The agent has it. Acknowledge that only once this is durable, or a later master would have it applied twice."""
    left = [it for it in pledges_of(master, agent) if it.uuid != uuid]
    _store(master, agent, left)
    if agent.awaits_pledges and not left:
        master.ask_to_register(agent)


def _on_their_way(agent: Agent) -> list[pb.Operation]:
    messages = (operation.message for operation in agent.operations.values() if operation.is_fresh)
    return [it for it in messages if it.latest_status.state == pb.OPERATION_PENDING]


def _store(master: Master, agent: Agent, operations: list[pb.Operation]) -> None:
    if operations:
        master.registry.operations.put(agent.id, Operations(operations=operations))
    else:
        master.registry.operations.discard(agent.id)
