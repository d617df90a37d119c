"""Nothing is kept of what has left. The daemons never collect an old cycle, so these tests collect none."""

import gc
from collections import Counter

import pytest

from allocator.rig import request
from allocator.test_random_calls import SETTINGS, Chaos
from offerd.allocator import Agent, Allocation, Framework, Offer, Quota
from offerd.allocator.state.records import Client, Filter, Hold, Request, Role

RECORDS = {Agent, Client, Framework, Allocation, Offer, Filter, Hold, Request, Role}


@pytest.fixture
def alive():
    """Counts the records that were made during the test, and are still in memory."""
    gc.freeze()
    gc.disable()
    yield lambda: Counter(type(it).__name__ for it in gc.get_objects() if type(it) in RECORDS)
    gc.enable()
    gc.unfreeze()


def remove_agents(rig):
    while rig.agents:
        rig.allocator.remove_agent(rig.agents.pop())


def remove_everything(rig):
    remove_agents(rig)
    while rig.schedulers:
        rig.schedulers.pop().call("remove_framework")
    rig.allocator.set_quotas(dict.fromkeys(rig.allocator.quotas, Quota()))
    rig.preempted.clear()
    rig.advance(3600)


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_records_are_freed_when_their_subjects_leave(new_rig, alive, seed):
    rig = new_rig(seed=seed, **SETTINGS[seed])
    chaos = Chaos(rig)
    for _ in range(400):
        chaos.step()
    remove_everything(rig)
    rig.allocator.set_quotas({"other": Quota()})  # Roles that were kept for their history go when another does.
    assert alive() == {"Role": 1}


@pytest.mark.parametrize("spread", [{"distinct": "rack"}, {"same": "hostname"}])
def test_a_waiting_gang_forgets_agents_that_have_left(rig, alive, spread):
    scheduler = rig.subscribe(suppressed=True)
    scheduler.request(request("cpus:3", count=2, together=True, **spread))
    for _ in range(50):
        rig.agent(attributes="rack:r1")
        remove_agents(rig)
    assert alive()["Agent"] == 0
    rig.agent("cpus:3", "rack:r1"), rig.agent("cpus:6", "rack:r2")
    assert scheduler.offered == {"cpus": 6}
