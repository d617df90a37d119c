"""Taking one agent out of service: no more offers, then no more tasks, and perhaps never again."""

from functools import partial

from offerd.master.losses import mark_gone
from offerd.master.records import Agent
from offerd.master.state import Master
from offerd.model.errors import InvalidError
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call


def deactivate_agent(master: Master, agent_id: pb.AgentID) -> None:
    key = agent_id.SerializeToString()
    if not master.registry.has_agent(key):
        raise InvalidError(f"Unknown agent '{agent_id.value}'")
    master.registry.deactivated.put(key, agent_id)
    master.store.when_durable(partial(_apply, master, key))


def drain_agent(master: Master, call: Call.DrainAgent) -> None:
    config = pb.DrainConfig(mark_gone=call.mark_gone)
    if call.HasField("max_grace_period"):
        if not 0 <= (nanoseconds := call.max_grace_period.seconds * 10**9 + call.max_grace_period.nanos) < 2**63:
            raise InvalidError("'max_grace_period' must be from zero to 292 years")
        config.max_grace_period.nanoseconds = nanoseconds
    key = call.agent_id.SerializeToString()
    if (agent := master.agents.get(key)) and pb.AgentInfo.Capability.AGENT_DRAINING not in agent.capabilities:
        raise InvalidError(f"Agent '{call.agent_id.value}' is too old to be drained; deactivate it, and kill its tasks")
    if agent and agent.machine in master.windows:
        raise InvalidError(
            f"Agent '{call.agent_id.value}' is part of a maintenance schedule; take it out of that first"
        )
    if master.registry.has_agent(key):
        master.registry.drains.put(key, pb.DrainInfo(state=pb.DRAINING, config=config))
    deactivate_agent(master, call.agent_id)


def reactivate_agent(master: Master, agent_id: pb.AgentID) -> None:
    key = agent_id.SerializeToString()
    if key not in master.registry.deactivated:
        raise InvalidError(f"Agent '{agent_id.value}' is not deactivated")
    if (drain := master.registry.drains.get(key)) and drain.state == pb.DRAINING:
        raise InvalidError(f"Agent '{agent_id.value}' is still in the DRAINING state; wait until it is DRAINED")
    master.registry.reactivate(key)
    master.store.when_durable(partial(_apply, master, key))


def apply_service_state(master: Master, agent: Agent) -> None:
    """Bring an agent in line with what the registry says of it, after that has changed or the agent has returned."""
    agent.deactivated = agent.id in master.registry.deactivated
    agent.drain = master.registry.drains.get(agent.id)
    master.stale_agents.add(agent)
    if agent.connected and not agent.deactivated and not agent.awaits_pledges:
        master.allocator.activate_agent(agent.account)
    else:
        master.allocator.deactivate_agent(agent.account)
    if agent.drain is None:
        agent.drain_started_at = 0.0
    elif agent.connected and agent.drain.state == pb.DRAINING:
        agent.drain_started_at = agent.drain_started_at or master.clock.time()
        master.tell(agent.pid, internal.DrainSlaveMessage(config=agent.drain.config))
        finish_drain(master, agent)


def finish_drain(master: Master, agent: Agent) -> None:
    """An agent is drained once the end of every task and operation on it has been acknowledged."""
    drain = master.registry.drains.get(agent.id)
    if drain is None or drain.state != pb.DRAINING or agent.removed or agent.tasks or agent.operations:
        return
    if drain.config.mark_gone:
        mark_gone(master, ids.text(agent.id))
    else:
        master.registry.drains.put(agent.id, pb.DrainInfo(state=pb.DRAINED, config=drain.config))
        master.store.when_durable(partial(_apply, master, agent.id))


def _apply(master: Master, agent_id: bytes) -> None:
    if (agent := master.agents.get(agent_id)) and not agent.removed:
        apply_service_state(master, agent)
