"""Roles and frameworks take turns to fetch."""

import random
from collections import Counter

import pytest

from offerd.runtime.supervisor.processes.provisioning_queue import (
    COMMON_LIMIT,
    ROLE_LIMIT,
    SHARED_LIMIT,
    ProvisioningQueue,
)


def join(queue, role, framework, count):
    """The launches that may begin after these have come."""
    for number in range(count):
        queue.join((role, framework, number), (role, framework))
    return list(queue.admit())


@pytest.mark.parametrize("role", ["slow", "other"])
def test_newcomer_gets_its_share_while_no_download_ends(role):
    queue = ProvisioningQueue()
    assert len(join(queue, "slow", "hog", 1000)) == COMMON_LIMIT
    assert join(queue, role, "new", 1000) == [(role, "new", number) for number in range(COMMON_LIMIT // 2)]


def test_role_with_many_frameworks_is_bounded_and_delays_no_other():
    queue = ProvisioningQueue()
    assert sum(len(join(queue, "slow", f"f{number}", 100)) for number in range(300)) == ROLE_LIMIT
    assert join(queue, "other", "new", 2) == [("other", "new", 0)]
    queue.leave(("other", "new", 0))
    assert list(queue.admit()) == [("other", "new", 1)]


@pytest.mark.parametrize("seed", range(3))
def test_provisioners_are_shared_by_role_and_then_by_framework(seed):
    chance, queue = random.Random(seed), ProvisioningQueue()
    tenants = [("a", "1"), ("b", "2"), ("b", "3"), ("b", "4"), ("b", "5")]
    running = [launch for tenant in tenants for launch in join(queue, *tenant, 2000)]
    for _ in range(1000):
        assert COMMON_LIMIT <= len(running) <= SHARED_LIMIT + len(tenants)
        queue.leave(running.pop(chance.randrange(len(running))))
        running += queue.admit()
    assert Counter(launch[1] for launch in running) == {"1": 32, "2": 8, "3": 8, "4": 8, "5": 8}


def test_launch_that_leaves_the_queue_makes_no_room():
    queue = ProvisioningQueue()
    join(queue, "r", "f", COMMON_LIMIT + 2)
    queue.leave(("r", "f", COMMON_LIMIT))
    assert list(queue.admit()) == []
    queue.leave(("r", "f", 0))
    assert list(queue.admit()) == [("r", "f", COMMON_LIMIT + 1)]
