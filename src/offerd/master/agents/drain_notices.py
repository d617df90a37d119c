"""The notice before a drain: tasks with a `KillPolicy.drain_notice` get time to move before anything is killed.

The agent is deactivated, and hears nothing of the drain until each of those tasks has ended or its notice has passed.
Meanwhile their frameworks have inverse offers. The registry has the time at which the notice began, so neither a
failover nor a repeated drain makes it longer.
"""

from offerd.master.offers.inverse_offers import ask_afresh
from offerd.master.state.master import Master
from offerd.master.state.records import Agent, Task
from offerd.model.parsers import NANOSECONDS
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto import views_pb2 as views

MAX_NOTICE_SECONDS = 600.0  # No task delays a drain for longer, whatever it asks for.


def give_notices(master: Master, agent: Agent) -> None:
    """Bring `agent.notices` and the inverse offers in line with the agent's drain, or with its having none."""
    notices, began = agent.notices, master.registry.drain_notices.get(agent.id)
    if agent.drain is None or agent.drain.state != pb.DRAINING:
        notices = {}
    elif began is not None:
        since = min(began.nanoseconds / NANOSECONDS, master.clock.time())  # The last master's clock may have been fast.
        most = _longest_notice(agent.drain.config)
        asked = {task: _notice_of(task) for task in agent.tasks.values() if task.allocation}
        asked |= {task: _notice_of(task) for task in notices}  # One that has ended changes no inverse offer.
        notices = {task: since + min(seconds, most) for task, seconds in asked.items() if seconds > 0}
    if notices != agent.notices:
        agent.notices = notices
        ask_afresh(master, agent)


def restart_if_ahead(master: Master, agent: Agent) -> None:
    """A notice that has yet to begin by the time of day, since that has been set back, begins now."""
    began = master.registry.drain_notices.get(agent.id)
    if began is not None and began.nanoseconds > (now := master.now()).nanoseconds:
        master.registry.drain_notices.put(agent.id, now)
        give_notices(master, agent)


def notice_left(master: Master, agent: Agent) -> float:
    """The seconds for which the drain must still wait, unless tasks end sooner."""
    if agent.id not in master.registry.drain_notices:
        return 0.0
    ends = [end for task, end in agent.notices.items() if task.allocation]
    return max(max(ends, default=0.0) - master.clock.time(), 0.0)


def _longest_notice(config: pb.DrainConfig) -> float:
    if config.force:
        return 0.0
    if config.HasField("max_grace_period"):
        return min(config.max_grace_period.nanoseconds / NANOSECONDS, MAX_NOTICE_SECONDS)
    return MAX_NOTICE_SECONDS


def _notice_of(task: Task) -> float:
    policy = pb.KillPolicy.FromString(views.Task.FromString(task.listing.encoded).kill_policy)
    return policy.drain_notice.nanoseconds / NANOSECONDS
