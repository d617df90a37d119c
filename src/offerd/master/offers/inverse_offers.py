"""Inverse offers, which ask the frameworks on an agent to leave it before its maintenance.

While any agent is scheduled for maintenance, those agents are scanned once in each allocation interval. That way
nothing on a task's path needs to know about maintenance.
"""

from collections.abc import Iterator

from offerd.master import events
from offerd.master.offers.sending import agent_url, renew_offer_part
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Framework, InverseOfferState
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
    renew_offer_part(master, agent)
    for offer in list(agent.account.offers):
        master.allocator.rescind(offer)
    master.allocator.clear_filters(agent.account)
    for notice in master.notices.pop(agent, {}).values():
        _withdraw(master, notice)
    if window is not None:
        master.notices[agent] = {}
        if not master.is_giving_notice:
            master.is_giving_notice = True
            master.clock.call_soon(lambda: master.spread(_look_over(master)))


def answer(master: Master, framework: Framework, call: Call.AcceptInverseOffers | Call.DeclineInverseOffers) -> Job:
    verdict = InverseOfferStatus.ACCEPT if isinstance(call, Call.AcceptInverseOffers) else InverseOfferStatus.DECLINE
    seconds = call.filters.refuse_seconds
    for offer_id in call.inverse_offer_ids:
        notice = master.inverse_offers.get(offer_id.SerializeToString())
        if notice and notice.framework is framework:
            _withdraw(master, notice, tell=False)
            notice.quiet_until = master.clock.monotonic() + (seconds if seconds >= 0 else pb.Filters().refuse_seconds)
            notice.status = InverseOfferStatus(status=verdict, framework_id=framework.info.id, timestamp=master.now())
        yield None


def _inverse_offer(master: Master, notice: InverseOfferState) -> pb.InverseOffer:
    return pb.InverseOffer(
        id=pb.OfferID.FromString(notice.offer_id),
        framework_id=notice.framework.info.id,
        agent_id=pb.AgentID.FromString(notice.agent.id),
        url=agent_url(master, notice.agent),
        unavailability=pb.Unavailability.FromString(notice.agent.window or b""),
    )


def _look_over(master: Master) -> Iterator[None]:
    for agent in list(master.notices):
        if agent in master.notices:
            _give_notice(master, agent)
        yield
    master.is_giving_notice = bool(master.notices)
    if master.notices:
        master.clock.call_later(master.settings.allocator.allocation_interval, master.spread, _look_over(master))


def _give_notice(master: Master, agent: Agent) -> None:
    notices, now = master.notices[agent], master.clock.monotonic()
    is_active = not agent.removed and agent.account.active
    timeout = master.settings.allocator.offer_timeout
    for framework, notice in list(notices.items()):
        is_late = timeout is not None and now > notice.made_at + timeout
        if notice.stream is not framework.stream:  # A scheduler that has failed over is asked afresh.
            _withdraw(master, notice, tell=False)
            notice.quiet_until = now
        elif is_late or not is_active:
            _withdraw(master, notice)
        if framework.removed:
            del notices[framework]
    if agent.removed:
        del master.notices[agent]
    for framework in _present(agent) if is_active else ():
        if framework not in notices:
            notices[framework] = InverseOfferState(agent, framework, InverseOfferStatus())
        notice = notices[framework]
        if not notice.offer_id and now >= notice.quiet_until:
            notice.offer_id = ids.encode(f"{master.info.id}-I{next(master.inverse_offer_numbers)}")
            notice.stream, notice.made_at = framework.stream, now
            notice.encoded = _inverse_offer(master, notice).SerializeToString()
            master.inverse_offers[notice.offer_id] = framework.inverse_offers[notice.offer_id] = notice
            framework.send(events.inverse_offer(notice.encoded))


def _present(agent: Agent) -> list[Framework]:
    holders = [
        *(task.framework for task in agent.tasks.values() if task.holding),
        *(executor.framework for executor in agent.all_executors()),
        *(offer.framework.owner for offer in agent.account.offers),
    ]
    return [framework for framework in dict.fromkeys(holders) if framework.account.active]


def _withdraw(master: Master, notice: InverseOfferState, tell: bool = True) -> None:
    if notice.offer_id:
        del master.inverse_offers[notice.offer_id], notice.framework.inverse_offers[notice.offer_id]
        if tell:
            notice.framework.send(events.rescind_inverse_offer(notice.offer_id))
        notice.offer_id = b""
