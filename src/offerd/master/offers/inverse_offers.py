"""Inverse offers, which ask the frameworks on an agent to leave it before its maintenance or its drain.

While any agent is scheduled for maintenance, or has given notice of a drain, those agents are scanned once in each
allocation interval. That way nothing on a task's path needs to know about inverse offers.
"""

from collections.abc import Iterator

from offerd.master import events
from offerd.master.offers.sending import agent_url, renew_offer_fields
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework, InverseOfferState
from offerd.model.parsers import NANOSECONDS
from offerd.wire import ids
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.allocator_pb2 import InverseOfferStatus
from offerd.wire.proto.scheduler_pb2 import Call
from offerd.wire.steps import Job


def set_window(master: Master, agent: Agent) -> None:
    """Give an agent the unavailability that the schedule has for it. Its offers are rescinded, so new ones show it."""
    window = master.windows.get(agent.machine)
    if window == agent.window:
        return
    agent.window = window
    renew_offer_fields(master, agent)
    for offer in list(agent.account.offers):
        master.allocator.rescind(offer)
    master.allocator.clear_filters(agent.account)
    ask_afresh(master, agent)


def ask_afresh(master: Master, agent: Agent) -> None:
    """Replace the agent's inverse offers, after a change to its `window` or its `notices`."""
    for state in master.inverse_offers.by_agent.pop(agent, {}).values():
        _withdraw(state)
    if agent.window is not None or agent.notices:
        master.inverse_offers.by_agent[agent] = {}
        if agent.notices:  # Their time is running already.
            _update_inverse_offers(master, agent)
        if not master.inverse_offers.is_scanning:
            master.inverse_offers.is_scanning = True
            master.clock.call_soon(lambda: master.backlog.begin(_scan(master)))


def answer(master: Master, framework: Framework, call: Call.AcceptInverseOffers | Call.DeclineInverseOffers) -> Job:
    verdict = InverseOfferStatus.ACCEPT if isinstance(call, Call.AcceptInverseOffers) else InverseOfferStatus.DECLINE
    seconds = call.filters.refuse_seconds
    for offer_id in call.inverse_offer_ids:
        if state := framework.inverse_offers.get(offer_id.SerializeToString()):
            _withdraw(state, tell=False)
            state.quiet_until = master.clock.monotonic() + (seconds if seconds >= 0 else pb.Filters().refuse_seconds)
            state.status = InverseOfferStatus(status=verdict, framework_id=framework.info.id, timestamp=master.now())
        yield None


def _inverse_offer(master: Master, state: InverseOfferState) -> pb.InverseOffer:
    return pb.InverseOffer(
        id=pb.OfferID.FromString(state.offer_id),
        framework_id=state.framework.info.id,
        agent_id=pb.AgentID.FromString(state.agent.id),
        url=agent_url(master, state.agent),
        unavailability=_unavailability(state.agent, state.framework),
    )


def _unavailability(agent: Agent, framework: Framework) -> pb.Unavailability:
    """A drain starts when the first of the framework's notices ends, and has no duration."""
    if ends := [end for task, end in agent.notices.items() if task.framework is framework]:
        return pb.Unavailability(start=pb.TimeInfo(nanoseconds=round(min(ends) * NANOSECONDS)))
    return pb.Unavailability.FromString(agent.window or b"")


def _scan(master: Master) -> Iterator[None]:
    for agent in list(master.inverse_offers.by_agent):
        if agent in master.inverse_offers.by_agent:
            _update_inverse_offers(master, agent)
        yield
    master.inverse_offers.is_scanning = bool(master.inverse_offers.by_agent)
    if master.inverse_offers.by_agent:
        master.clock.call_later(master.settings.allocator.allocation_interval, master.backlog.begin, _scan(master))


def _update_inverse_offers(master: Master, agent: Agent) -> None:
    states, now = master.inverse_offers.by_agent[agent], master.clock.monotonic()
    is_active = not agent.removed and (agent.account.active or bool(agent.notices))
    timeout = None if agent.notices else master.settings.allocator.offer_timeout  # A rescind says that a drain is over.
    for framework, state in list(states.items()):
        is_late = timeout is not None and now > state.made_at + timeout
        if state.stream is not framework.stream:  # A scheduler that has failed over is asked afresh.
            _withdraw(state, tell=False)
            state.quiet_until = now
        elif is_late or not is_active:
            _withdraw(state)
        if framework.removed:
            del states[framework]
    if agent.removed:
        del master.inverse_offers.by_agent[agent]
    for framework in _frameworks_on(agent) if is_active else ():
        if framework not in states:
            states[framework] = InverseOfferState(agent, framework, InverseOfferStatus())
        state = states[framework]
        if not state.offer_id and now >= state.quiet_until:
            state.offer_id = ids.encode(f"{master.info.id}-I{next(master.inverse_offers.numbers)}")
            state.stream, state.made_at = framework.stream, now
            state.encoded = _inverse_offer(master, state).SerializeToString()
            framework.inverse_offers[state.offer_id] = state
            framework.send(events.inverse_offer(state.encoded))


def _frameworks_on(agent: Agent) -> list[Framework]:
    holders = [task.framework for task in agent.notices or agent.tasks.values() if task.allocation]
    if not agent.notices:
        holders += (executor.framework for executor in agent.all_executors())
        holders += (offer.framework.owner for offer in agent.account.offers)
    return [framework for framework in dict.fromkeys(holders) if framework.account.active]


def _withdraw(state: InverseOfferState, tell: bool = True) -> None:
    if state.offer_id:
        del state.framework.inverse_offers[state.offer_id]
        if tell:
            state.framework.send(events.rescind_inverse_offer(state.offer_id))
        state.offer_id = b""
