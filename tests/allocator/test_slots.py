"""The slot fitting, placement and queues that the allocator shares with the client and the simulator."""

import pytest

from allocator.rig import res
from offerd.model.slots.fitting import SlotSpec, take_quantities
from offerd.model.slots.placement import Obstacle, Placement, find_obstacle
from offerd.model.slots.queues import JobQueue, QueuesByShape

RACKS = {"a": {"rack": "r1"}, "b": {"rack": "r2"}, "c": {"rack": "r2"}}
TOTALS = {"a": res("cpus:4;mem:100"), "b": res("cpus:2;mem:900;ports:[1-3]"), "c": res("cpus:3;mem:100")}


@pytest.mark.parametrize(
    ("quantities", "unreserved_first", "taken"),
    [
        ({"cpus": 3000}, False, "cpus(web):2;cpus:1"),
        ({"cpus": 5000}, True, "cpus:4;cpus(web):1"),
        ({"ports": 2000}, False, "ports:[1-1,5-5]"),
        ({"cpus": 6001}, False, None),
    ],
)
def test_taking_quantities(quantities, unreserved_first, taken):
    pool = res("cpus:4;cpus(web):2;ports:[1-1,5-7]")
    assert take_quantities(pool, quantities, unreserved_first=unreserved_first) == (taken and res(taken))


@pytest.mark.parametrize(
    ("quantities", "wanted", "distinct", "same", "obstacle"),
    [
        ({"cpus": 1000}, 9, None, None, None),
        ({"cpus": 1000}, 10, None, None, Obstacle("too_many", room=9)),
        ({"cpus": 1000}, 3, "rack", None, Obstacle("too_many", room=2)),
        ({"cpus": 1000}, 6, None, "rack", Obstacle("too_many", room=5)),
        ({"ports": 4000}, 1, None, None, Obstacle("too_large", resource="ports", needed=4000, largest=3000)),
        ({"cpus": 3000, "mem": 200_000}, 1, None, None, Obstacle("too_large")),
    ],
)
def test_what_can_never_fit(quantities, wanted, distinct, same, obstacle):
    placement = Placement(distinct, same, RACKS.get)
    assert find_obstacle(SlotSpec.of(quantities), wanted, placement, TOTALS.items()) == obstacle


def test_nothing_fits_without_a_matching_agent():
    assert find_obstacle(SlotSpec(res("cpus:1")), 1, Placement(None, None, RACKS.get), []) == Obstacle("no_match")


def test_jobs_of_one_shape_share_a_queue_until_none_waits():
    queues = QueuesByShape()
    queue = queues.set_waiting("small", "old", 3, JobQueue)
    queues.set_waiting("small", "preempted", 1, JobQueue, at_front=True)
    queues.set_waiting("small", "old", 2, JobQueue)
    assert (queue.first, queue.tasks) == ("preempted", 3)
    for job in ("old", "preempted"):
        queues.set_waiting("small", job, 0, JobQueue)
    assert not queues
