"""Frameworks with neither a scheduler nor tasks take bounded memory, and one tenant's do not displace another's."""

import pytest

from offerd.master.frameworks import teardown
from offerd.master.state import frameworks as absent_frameworks

from .core import Agent, Core, Scheduler

ROOM = 10
WEEK = 7 * 86400


@pytest.fixture
def core(monkeypatch):
    monkeypatch.setattr(absent_frameworks, "MAX_BYTES", ROOM * (absent_frameworks.RECORD_BYTES + 1000))
    return Core()


def abandon(core, count, **fields):
    schedulers = [Scheduler(core, failover_timeout=WEEK, **fields) for _ in range(count)]
    for scheduler in schedulers:
        scheduler.leaves()
    core.wait()
    return schedulers


def kept(core, schedulers):
    return [it for it in schedulers if it.framework.id in core.master.frameworks]


def test_the_tenant_with_the_most_loses_its_oldest_which_may_subscribe_again(core):
    modest, greedy = abandon(core, 2, principal="modest"), abandon(core, 5 * ROOM, principal="greedy")
    assert kept(core, modest + greedy) == modest + greedy[2 - ROOM :]

    returned = Scheduler(core, greedy[0].info)
    core.wait(2 * WEEK)
    assert (returned.is_open, returned.errors(), list(core.master.frameworks)) == (True, [], [returned.framework.id])


def test_large_details_count(core):
    small, large = abandon(core, 3, user="a"), abandon(core, 3, user="b", name="x" * absent_frameworks.RECORD_BYTES)
    assert kept(core, small + large) == small + large[-1:]


def test_none_is_forgotten_that_has_tasks_or_a_scheduler_again(core):
    busy = Scheduler(core, failover_timeout=WEEK)
    Agent(core, "a").runs(busy.info, "t").returns()
    busy.leaves()
    late, back = abandon(core, 2)
    Agent(core, "b").runs(late.info, "t").returns()
    Scheduler(core, back.info)
    abandon(core, 3 * ROOM)
    assert kept(core, [busy, late, back]) == [busy, late, back]


def test_a_removal_that_is_being_stored_goes_on(core):
    [doomed] = abandon(core, 1)
    teardown.tear_down(core.master, doomed.info.id.value)
    abandon(core, 3 * ROOM)
    assert Scheduler(core, doomed.info).errors() == ["Framework has been removed"]
