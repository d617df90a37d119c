"""Idle guarantees are lent as revocable resources, and taken back when their owner wants them."""

import pytest

from allocator.rig import FOREVER, asker, constraint, offer_constraints, request, res, reserve, revocable
from offerd.model.errors import ConflictError

BORROWS = ["REVOCABLE_RESOURCES"]


def lend(rig, *sizes, guarantee=4, cpus=4):
    """An agent whose guaranteed part runs a borrower's tasks, oldest first."""
    rig.agent(f"cpus:{cpus}")
    rig.quota(prod=(f"cpus:{guarantee}", ""))
    borrower = rig.subscribe("batch", able=BORROWS)
    return borrower, borrower.launch(*(revocable(f"cpus:{size}") for size in sizes), refuse=FOREVER)


def test_an_idle_guarantee_is_offered_as_revocable_to_those_who_can_use_that(rig):
    rig.agent("cpus:4")
    rig.quota(prod=("cpus:3", ""))
    plain = rig.subscribe("web")
    assert plain.offered == {"cpus": 1}
    plain.decline()
    assert rig.subscribe("batch", able=BORROWS).offers[0].resources == res("cpus:1") + revocable("cpus:3")


def test_lent_offers_are_rescinded_before_any_task_is_killed(rig):
    rig.agent("cpus:8")
    rig.quota(prod=("cpus:4", ""), absent=("cpus:4", ""))
    borrower = rig.subscribe("batch", able=BORROWS)
    borrower.launch(revocable("cpus:4"))
    assert rig.subscribe("prod").offered == {"cpus": 4}
    assert (len(borrower.rescinds), rig.preempted) == (1, [])


@pytest.mark.parametrize(
    ("sizes", "wanted", "victims"),
    [((1, 1, 1, 1), 2, [3, 2]), ((1, 2, 1), 2, [1]), ((2, 1, 1), 3, [2, 0]), ((1, 1), 2, []), ((1, 1), 3, [1])],
)
def test_as_few_tasks_as_will_do_are_killed_youngest_first(rig, sizes, wanted, victims):
    borrower, tasks = lend(rig, *sizes)
    borrower.call("suppress")
    rig.quota(prod=(f"cpus:{wanted}", f"cpus:{wanted}"))
    owner = rig.subscribe("prod")
    rig.advance(10)  # Nobody more is killed while these take their grace period.
    assert rig.preempted == [tasks[index] for index in victims]
    rig.end(*rig.preempted)
    rig.advance(1.1)
    assert owner.offered == {"cpus": wanted}


def test_an_owner_wants_its_guarantee_until_it_declines_and_again_when_it_revives(rig):
    rig.agent("cpus:4")
    rig.quota(prod=("cpus:4", ""))
    owner, borrower = rig.subscribe("prod"), rig.subscribe("batch", able=BORROWS)
    owner.launch("cpus:1", refuse=5)
    assert not borrower.offers
    rig.advance(5.1)
    owner.decline(5)
    [task] = borrower.launch(revocable("cpus:3"))
    rig.advance(60)
    assert not rig.preempted
    owner.call("revive")
    assert rig.preempted == [task]


def test_an_owner_that_suppresses_wants_nothing(rig):
    rig.agent("cpus:4")
    rig.quota(prod=("cpus:4", ""))
    owner, borrower = rig.subscribe("prod"), rig.subscribe("batch", able=BORROWS)
    owner.launch("cpus:1", refuse=FOREVER)
    owner.call("suppress")
    assert borrower.offers[0].resources == revocable("cpus:3")


def test_tasks_on_plain_resources_are_never_preempted(rig):
    rig.agent("cpus:4")
    rig.subscribe("batch", able=BORROWS).launch("cpus:4")
    rig.quota(prod=("cpus:4", ""))
    assert (rig.subscribe("prod").offered, rig.preempted) == ({}, [])


def test_nothing_is_killed_on_an_agent_that_the_owner_would_not_take(rig):
    lend(rig, 4)
    rig.subscribe("prod", constraints=offer_constraints("prod", [constraint("rack", "exists")]))
    assert not rig.preempted


def test_a_request_takes_back_only_what_it_asks_for(rig):
    _, tasks = lend(rig, 1, 1, 1, 1)
    owner = rig.subscribe("prod", suppressed=True)
    assert not rig.preempted
    owner.request(request("cpus:2"))
    assert rig.preempted == [tasks[3], tasks[2]]
    assert owner.why()["reclaiming"]["tasks"] == 2
    rig.end(tasks[3])
    rig.end(tasks[2])
    assert (owner.offered, len(rig.preempted)) == ({"cpus": 2}, 2)


def test_a_request_for_several_slots_takes_back_each(rig):
    lend(rig, 1, 1, 1, 1)
    owner = rig.subscribe("prod", suppressed=True)
    owner.request(request("cpus:1", count=3))
    assert len(rig.preempted) == 3  # Together, or each slot would wait out a grace period of its own.
    rig.end(*rig.preempted)
    assert (owner.offered, len(rig.preempted)) == ({"cpus": 3}, 3)


def test_a_gang_takes_back_all_that_it_needs_or_nothing(rig):
    _, tasks = lend(rig, 1, 1, 1, 1)
    owner = rig.subscribe("prod", suppressed=True)
    owner.request(request("cpus:1", count=2, together=True, distinct="hostname"))
    assert not rig.preempted
    owner.request(request("cpus:1", count=3, together=True))
    assert rig.preempted == tasks[:0:-1]
    rig.end(*rig.preempted)
    assert owner.offered == {"cpus": 3}


@pytest.mark.parametrize("wish", [request("cpus:2;mem:100"), request("cpus:1;mem:50", count=2, together=True)])
@pytest.mark.parametrize(("mem", "refuse"), [(300, FOREVER), (10, 0)], ids=["in its tasks", "in its offer"])
def test_a_borrowers_own_memory_does_not_keep_a_request_from_the_guarantee(rig, wish, mem, refuse):
    rig.agent("cpus:4;mem:900")
    rig.quota(prod=("cpus:4", ""))
    borrower = rig.subscribe("batch", able=BORROWS)
    tasks = borrower.launch(*[revocable("cpus:1") + res(f"mem:{mem}")] * 3, refuse=refuse)
    owner = rig.subscribe("prod", suppressed=True)
    owner.request(wish)
    rig.advance(5)
    assert rig.preempted == [tasks[2]]
    rig.end(tasks[2])
    rig.advance(1.1)
    assert (owner.offered, len(rig.preempted)) == ({"cpus": 2, "mem": 100}, 1)


def test_borrowing_stays_within_limits(rig):
    rig.agent("cpus:10")
    rig.quota(org=("cpus:4", "cpus:4"), org_prod=("cpus:3", ""))
    borrower = rig.subscribe("org/batch", able=BORROWS)
    assert [offer.resources for offer in borrower.offers] == [res("cpus:1") + revocable("cpus:3")]


def test_a_returning_agents_revocable_tasks_are_known_to_be_loans(rig):
    rig.quota(force=True, prod=("cpus:4", ""))
    borrower = rig.subscribe("batch", able=BORROWS, suppressed=True)
    task = borrower.run(rig.agent("cpus:4", settle=False), revocable("cpus:3"))
    assert (rig.subscribe("prod").offered, rig.preempted) == ({"cpus": 1}, [task])


def test_what_is_lent_cannot_be_reserved(rig):
    borrower, _ = lend(rig, 1)
    borrower.call("revive")
    acceptance = rig.allocator.accept(borrower.offers)
    with pytest.raises(ConflictError, match="only lent"):
        acceptance.convert(reserve(revocable("cpus:1"), "batch"))
    acceptance.finish(5)


def test_an_owner_that_has_left_keeps_nothing_from_being_lent(rig):
    rig.agent("cpus:4")
    rig.quota(prod=("cpus:2", ""), web=("cpus:2", ""))
    borrower = rig.subscribe("batch", able=BORROWS)
    owner = rig.subscribe("prod")
    assert borrower.rescinds
    borrower.call("deactivate_framework")
    owner.call("remove_framework")
    borrower.call("activate_framework")
    assert borrower.offered == {"cpus": 4}


def test_one_open_request_keeps_only_its_own_size_from_being_lent(rig):
    rig.agent("cpus:8")
    rig.quota(prod=("cpus:8", ""))
    asker(rig, request("cpus:1", constraints=[constraint("rack", value="none")]), role="prod")
    assert rig.subscribe("batch", able=BORROWS).offered == {"cpus": 7}


@pytest.mark.parametrize("together", [False, True])
def test_a_preemptible_request_borrows_an_idle_guarantee_within_its_limit(rig, together):
    rig.agent("cpus:8;mem:800")
    rig.quota(prod=("cpus:8", ""), ask=("", "cpus:6"))
    assert not asker(rig, request("cpus:2;mem:100")).offers
    spot = asker(rig, request("cpus:2;mem:100", count=3 if together else 9, together=together, preemptible=True))
    assert [offer.resources for offer in spot.offers] == [revocable("cpus:6;mem:300")]
    tasks = spot.launch(*[revocable("cpus:2;mem:100")] * 3)
    owner = asker(rig, request("cpus:4"), role="prod")
    assert rig.preempted == tasks[2:]
    rig.end(tasks[2])
    assert owner.offered == {"cpus": 4}
