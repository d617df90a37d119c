"""Operator calls that take one agent out of service.

A deactivated agent gets no offers, and a drained one also loses its tasks, after the wait in `drain_notices`.
"""

from functools import partial

from offerd.master.agents.drain_notices import give_notices, notice_left, restart_if_ahead
from offerd.master.agents.removal import mark_gone
from offerd.master.state.master import Master
from offerd.master.state.records import Agent
from offerd.master.tasks.kills import EXECUTOR_TIMEOUT_SECONDS, shut_down_executor
from offerd.model.errors import InvalidError
from offerd.wire import ids
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views
from offerd.wire.proto.master_pb2 import Call

MIN_WAIT_SECONDS = 0.001  # A timer that rounding makes a little early is set again for at least this long.


def deactivate_agent(master: Master, agent_id: pb.AgentID) -> None:
    key = agent_id.SerializeToString()
    if not master.registry.has_agent(key):
        raise InvalidError(f"Unknown agent '{agent_id.value}'")
    master.registry.deactivated.put(key, agent_id)
    master.store.when_durable(partial(_apply, master, key))


def drain_agent(master: Master, call: Call.DrainAgent) -> None:
    config = pb.DrainConfig(mark_gone=call.mark_gone, force=call.force or None)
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
        if key not in master.registry.drains:
            master.registry.drain_notices.put(key, master.now())
        master.registry.drains.put(key, pb.DrainInfo(state=pb.DRAINING, config=config))
    deactivate_agent(master, call.agent_id)


def reactivate_agent(master: Master, agent_id: pb.AgentID, cancel_drain: bool = False) -> None:
    key = agent_id.SerializeToString()
    if key not in master.registry.deactivated:
        raise InvalidError(f"Agent '{agent_id.value}' is not deactivated")
    drain, agent = master.registry.drains.get(key), master.agents.get(key)
    if drain and drain.state == pb.DRAINING and not cancel_drain:
        remedy = "wait until it is DRAINED, or use 'offerd drain --cancel'"
        raise InvalidError(f"Agent '{agent_id.value}' is still in the DRAINING state; {remedy}")
    has_begun_to_kill = drain and key not in master.registry.drain_notices
    if has_begun_to_kill and agent and not agent.offerd_version and (agent.tasks or agent.operations):
        raise InvalidError(
            f"Agent '{agent_id.value}' is of Mesos or of offerd 0.1.0, and takes no tasks until the end of each that "
            "it has is acknowledged; bring back or tear down their frameworks"
        )
    master.registry.reactivate(key)
    master.store.when_durable(partial(_apply, master, key))


def apply_service_state(master: Master, agent: Agent) -> None:
    """Apply the registry's deactivation and drain to an agent, after they change or the agent returns."""
    agent.deactivated = agent.id in master.registry.deactivated
    agent.drain = master.registry.drains.get(agent.id)
    is_settled = not agent.awaits_confirmation and not master.agents.is_in_transition(agent.id)
    if agent.connected and is_settled and not agent.deactivated:
        master.allocator.activate_agent(agent.account)
    else:
        master.allocator.deactivate_agent(agent.account)
    _cancel_timer(agent)
    give_notices(master, agent)
    if agent.drain is None:
        if agent.may_be_draining and agent.connected and agent.offerd_version:
            master.tell(agent.pid, internal.CancelDrainMessage())
        agent.drain_started_at, agent.may_be_draining = 0.0, False
    elif agent.connected and agent.drain.state == pb.DRAINING:
        agent.drain_started_at = agent.drain_started_at or master.clock.time()
        _kill_after_notice(master, agent, agent.drain.config)


def continue_drain(master: Master, agent: Agent) -> None:
    """Take the drain's next step, if the tasks, operations or notice that it waited for have ended."""
    if agent.drain and agent.connected and agent.id in master.registry.drain_notices:
        _kill_after_notice(master, agent, agent.drain.config)
    else:
        _finish_drain(master, agent)


def _kill_after_notice(master: Master, agent: Agent, config: pb.DrainConfig) -> None:
    _cancel_timer(agent)
    if master.agents.is_in_transition(agent.id):  # Its tasks are not all known. This is called again once they are.
        return
    restart_if_ahead(master, agent)
    if left := notice_left(master, agent):
        agent.drain_timer = master.clock.call_later(max(left, MIN_WAIT_SECONDS), continue_drain, master, agent)
        return
    master.registry.drain_notices.discard(agent.id)  # If a crash undoes this, the next master finds no notice left.
    agent.may_be_draining = True
    master.tell(agent.pid, internal.DrainSlaveMessage(config=config))
    if config.force and agent.executors:
        timeout = _longest_grace(agent, config) + EXECUTOR_TIMEOUT_SECONDS
        agent.drain_timer = master.clock.call_later(timeout, _shut_down_executors, master, agent)
    _finish_drain(master, agent)


def _cancel_timer(agent: Agent) -> None:
    if agent.drain_timer:
        agent.drain_timer.cancel()
        agent.drain_timer = None


def _finish_drain(master: Master, agent: Agent) -> None:
    """Finish the agent's drain if the end of every task and operation on it has been acknowledged.

    A forced drain waits only for the tasks to end. The agent keeps their updates for the frameworks, so none is lost.
    """
    drain = master.registry.drains.get(agent.id)
    if drain is None or drain.state != pb.DRAINING or agent.removed or master.agents.is_in_transition(agent.id):
        return
    if _live_tasks(agent) if drain.config.force else agent.tasks or agent.operations:
        return
    if drain.config.mark_gone:
        mark_gone(master, ids.text(agent.id))
    else:
        master.registry.drain_notices.discard(agent.id)
        master.registry.drains.put(agent.id, pb.DrainInfo(state=pb.DRAINED, config=drain.config))
        master.store.when_durable(partial(_apply, master, agent.id))


def _live_tasks(agent: Agent) -> int:
    return len(agent.account.allocations) - sum(map(len, agent.executors.values()))


def _longest_grace(agent: Agent, config: pb.DrainConfig) -> float:
    if config.HasField("max_grace_period"):
        return config.max_grace_period.nanoseconds / 1e9
    policies = (views.Task.FromString(it.listing.encoded).kill_policy for it in agent.tasks.values() if it.executor_id)
    return max((pb.KillPolicy.FromString(it).grace_period.nanoseconds for it in policies), default=0) / 1e9


def _shut_down_executors(master: Master, agent: Agent) -> None:
    cause = internal.KillCause(
        reason=pb.TaskStatus.REASON_AGENT_DRAINING,
        message="its agent was drained by force, and its executor had not ended it in time",
    )
    for executor in agent.all_executors():
        shut_down_executor(master, executor.framework, agent.id, executor.spec.id, cause)


def _apply(master: Master, agent_id: bytes) -> None:
    if (agent := master.agents.get(agent_id)) and not agent.removed:
        apply_service_state(master, agent)
