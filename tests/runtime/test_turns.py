"""Roles and frameworks take turns to fetch."""

import random
from collections import Counter

import pytest

from offerd.runtime.supervisor.processes.provisioning_queue import COMMON_PLACES, PLACES_OF_A_ROLE, SHARED_PLACES, Turns


def join(turns, role, framework, count):
    """The launches that may begin after these have come."""
    for number in range(count):
        turns.join((role, framework, number), (role, framework))
    return list(turns.admit())


@pytest.mark.parametrize("role", ["slow", "other"])
def test_newcomer_gets_its_share_while_no_download_ends(role):
    turns = Turns()
    assert len(join(turns, "slow", "hog", 1000)) == COMMON_PLACES
    assert join(turns, role, "new", 1000) == [(role, "new", number) for number in range(COMMON_PLACES // 2)]


def test_role_with_many_frameworks_is_bounded_and_delays_no_other():
    turns = Turns()
    assert sum(len(join(turns, "slow", f"f{number}", 100)) for number in range(300)) == PLACES_OF_A_ROLE
    assert join(turns, "other", "new", 2) == [("other", "new", 0)]
    turns.leave(("other", "new", 0))
    assert list(turns.admit()) == [("other", "new", 1)]


@pytest.mark.parametrize("seed", range(3))
def test_places_are_shared_by_role_and_then_by_framework(seed):
    chance, turns = random.Random(seed), Turns()
    tenants = [("a", "1"), ("b", "2"), ("b", "3"), ("b", "4"), ("b", "5")]
    running = [launch for tenant in tenants for launch in join(turns, *tenant, 2000)]
    for _ in range(1000):
        assert COMMON_PLACES <= len(running) <= SHARED_PLACES + len(tenants)
        turns.leave(running.pop(chance.randrange(len(running))))
        running += turns.admit()
    assert Counter(launch[1] for launch in running) == {"1": 32, "2": 8, "3": 8, "4": 8, "5": 8}


def test_launch_that_leaves_the_queue_frees_no_place():
    turns = Turns()
    join(turns, "r", "f", COMMON_PLACES + 2)
    turns.leave(("r", "f", COMMON_PLACES))
    assert list(turns.admit()) == []
    turns.leave(("r", "f", 0))
    assert list(turns.admit()) == [("r", "f", COMMON_PLACES + 1)]
