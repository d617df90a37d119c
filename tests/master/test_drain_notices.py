"""The notice that a drain gives to tasks with a `KillPolicy.drain_notice`."""

import pytest

from master.core import Agent, Core, Scheduler
from offerd.allocator import AllocatorSettings
from offerd.master.agents.drain_notices import MAX_NOTICE_SECONDS
from offerd.master.agents.draining import drain_agent, reactivate_agent
from offerd.master.views.paged import drains
from offerd.wire.proto import internal_pb2 as internal
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.proto.master_pb2 import Call
from offerd.wire.proto.scheduler_pb2 import Event


class Site:
    """One agent, with a task of `batch` that asks for no notice, and a task of `web` for each of `notices`."""

    def __init__(self, *notices, **settings):
        self.core = core = Core(**settings)
        self.web, self.batch = (Scheduler(core, name=name, failover_timeout=1e6) for name in ("web", "batch"))
        self.agent = Agent(core).runs(self.batch.info, "batch")
        for number, seconds in enumerate(notices):
            policy = {"drain_notice": {"nanoseconds": seconds * 10**9}}
            self.agent.runs(self.web.info, f"web{number}", kill_policy=policy)
        self.agent.returns()

    def drain(self, **fields):
        self.began = self.core.process.time()
        drain_agent(self.core.master, Call.DrainAgent(agent_id=self.agent.id, **fields))
        self.core.wait()

    def kills_after(self, seconds):
        """Whether the agent has been told to kill its tasks by this long after the last drain was asked for."""
        self.core.wait(max(self.began + seconds - self.core.process.time(), 0.01))
        return bool(self.agent.take(internal.DrainSlaveMessage))


def inverse_offers(scheduler):
    return [it for event in scheduler.events for it in event.inverse_offers.inverse_offers]


def rescinded(scheduler):
    kind = Event.RESCIND_INVERSE_OFFER
    return [it.rescind_inverse_offer.inverse_offer_id for it in scheduler.events if it.type == kind]


def test_nothing_is_killed_until_the_tasks_with_notice_have_ended():
    site = Site(60, 300, allocator=AllocatorSettings(offer_timeout=5))
    site.drain()
    [offer] = inverse_offers(site.web)
    assert offer.unavailability.start.nanoseconds / 1e9 == pytest.approx(site.began + 60, abs=0.01)
    assert not inverse_offers(site.batch)
    assert not site.core.master.agents[site.agent.key].account.active
    [blocker] = drains.drain_blockers(site.core.master, site.core.master.agents[site.agent.key])
    assert (blocker.framework_name, blocker.running) == ("web", 2)
    assert blocker.notice_ends == pytest.approx(site.began + 300, abs=0.01)

    site.web.acknowledge(site.agent.update("web0", "TASK_KILLED"))
    assert not site.kills_after(100)
    status = site.agent.update("web1", "TASK_KILLED")
    assert site.kills_after(100)
    assert (inverse_offers(site.web), rescinded(site.web)) == ([offer], [])

    site.web.acknowledge(status)
    site.batch.acknowledge(site.agent.update("batch", "TASK_KILLED"))
    site.core.wait()
    assert site.core.master.registry.drains[site.agent.key].state == pb.DRAINED
    assert rescinded(site.web) == [offer.id]
    assert not site.core.master.registry.drain_notices


def test_the_wait_shrinks_when_the_task_with_the_longest_notice_ends():
    site = Site(60, 300)
    site.drain()
    site.agent.update("web1", "TASK_FINISHED")
    assert not site.kills_after(59)
    assert site.kills_after(61)


@pytest.mark.parametrize(
    ("notice", "fields", "seconds"),
    [
        (60, {}, 60),
        (10**9, {}, MAX_NOTICE_SECONDS),
        (60, {"max_grace_period": {"seconds": 20}}, 20),
        (60, {"max_grace_period": {"seconds": 3600}}, 60),
    ],
)
def test_a_notice_is_bounded(notice, fields, seconds):
    site = Site(notice)
    site.drain(**fields)
    assert not site.kills_after(seconds - 1)
    assert site.kills_after(seconds + 1)


@pytest.mark.parametrize("notices", [[], [0, -5]])
def test_without_notice_the_tasks_are_killed_at_once(notices):
    site = Site(*notices)
    site.drain()
    assert site.kills_after(0)
    assert not inverse_offers(site.web)


def test_a_repeated_drain_can_shorten_the_notice_and_never_lengthens_it():
    site = Site(60)
    site.drain()
    assert not site.kills_after(50)
    site.drain()
    assert site.kills_after(11)

    site = Site(60)
    site.drain()
    site.drain(force=True)
    assert site.kills_after(0)


def test_a_cancelled_drain_rescinds_its_notice():
    site = Site(60)
    site.drain()
    reactivate_agent(site.core.master, pb.AgentID(**site.agent.id), cancel_drain=True)
    assert not site.kills_after(1000)
    assert rescinded(site.web) == [it.id for it in inverse_offers(site.web)] != []
    assert site.core.master.agents[site.agent.key].account.active

    site.drain()
    assert not site.kills_after(59)
    assert site.kills_after(61)


def test_a_clock_that_is_set_back_at_most_repeats_the_notice():
    site = Site(60)
    site.drain()
    time = site.core.process.time
    site.core.process.time = lambda: time() - 3600
    site.core.wait(59)
    assert not site.agent.take(internal.DrainSlaveMessage)
    site.core.wait(62)
    assert site.agent.take(internal.DrainSlaveMessage)


def test_the_notice_goes_on_after_a_failover():
    site = Site(60)
    site.drain()
    site.core.wait(30)
    site.core.restart()
    site.agent.returns()
    web = Scheduler(site.core, site.web.info)
    assert not site.kills_after(59)
    assert [it.unavailability for it in inverse_offers(web)] == [it.unavailability for it in inverse_offers(site.web)]
    assert site.kills_after(61)


def test_an_agent_that_is_away_hears_of_the_drain_when_it_returns():
    site = Site(60)
    site.agent.leaves()
    site.drain()
    assert inverse_offers(site.web)
    assert not site.kills_after(100)
    site.agent.returns()
    assert site.kills_after(100)
