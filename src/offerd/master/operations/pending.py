"""Pending operations: those that an operator has been told are done, and that their agent has not yet confirmed.

The answer to the operator does not wait for the agent, so the registry keeps each operation until the agent sends its
status. An agent that returns before then is sent again the operations that it says it never got. Its report may be
older than those operations, so it gets no offers until it has confirmed them all and re-registered once more.
"""

from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.model.errors import UnavailableError
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb

MAX_PENDING_OPERATIONS = 256

Operations = internal.UpdateSlaveMessage.Operations


def check_room(master: Master, agent: Agent) -> None:
    """Refuse an operator's operation while earlier ones on the agent are in doubt, or too many are unconfirmed."""
    unconfirmed = max(len(stored_operations(master, agent)), len(_on_their_way(agent)))
    # An operation from before the agent's last report is not sent again, so nothing may build on it.
    is_in_doubt = any(
        not it.is_fresh and it.message.latest_status.state == pb.OPERATION_PENDING for it in agent.operations.values()
    )
    if agent.awaits_confirmation or agent.missed_an_operation or is_in_doubt or unconfirmed >= MAX_PENDING_OPERATIONS:
        raise UnavailableError(f"Agent {agent.hostname} has yet to confirm earlier operations; try again shortly")


def store_unconfirmed(master: Master, agent: Agent) -> None:
    """Store every operation that is on its way to the agent, since an operator's may build on a framework's."""
    _store(master, agent, _on_their_way(agent))


def stored_operations(master: Master, agent: Agent) -> list[pb.Operation]:
    """The agent's stored operations, in the order in which they were sent."""
    stored = master.registry.operations.get(agent.id)
    return stored.operations[:] if stored else []


def is_stored(master: Master, agent: Agent, uuid: pb.UUID) -> bool:
    return any(it.uuid == uuid for it in stored_operations(master, agent))


def confirm(master: Master, agent: Agent, uuid: pb.UUID) -> None:
    """Stop storing an operation that the agent has confirmed.

    Acknowledge its status only once this is durable, or a later master would have the agent apply it twice.
    """
    left = [it for it in stored_operations(master, agent) if it.uuid != uuid]
    _store(master, agent, left)
    if agent.awaits_confirmation and not left:
        master.ask_to_register(agent)


def _on_their_way(agent: Agent) -> list[pb.Operation]:
    messages = (operation.message for operation in agent.operations.values() if operation.is_fresh)
    return [it for it in messages if it.latest_status.state == pb.OPERATION_PENDING]


def _store(master: Master, agent: Agent, operations: list[pb.Operation]) -> None:
    if operations:
        master.registry.operations.put(agent.id, Operations(operations=operations))
    else:
        master.registry.operations.discard(agent.id)
