"""What is held for waiting requests, and what may run there meanwhile."""

import pytest

from allocator.rig import FOREVER, asker, constraint, declining, launching, offer_constraints, request, revocable


def stream(rig, agents=3, role="small"):
    """Full agents, and a framework that refills any gap."""
    for _ in range(agents):
        rig.agent("cpus:4")
    return rig.subscribe(role, then=launching("cpus:1"))


def turn_over(rig, small, count, until=lambda: False, keep=()):
    for _ in range(count):
        if not until():
            rig.end(next(task for task in small.tasks if task not in keep))
            rig.advance(1)


@pytest.mark.parametrize("wish", [request("cpus:4"), request("cpus:3", count=3, together=True)])
def test_small_tasks_do_not_starve_a_large_slot_or_a_gang(rig, wish):
    small = stream(rig)
    large = asker(rig, wish)
    turn_over(rig, small, 12, lambda: large.offers)
    assert large.offered == {"cpus": wish.count * wish.resources[0].scalar.value}
    assert len(small.tasks) == 12 - large.offered["cpus"]


@pytest.mark.parametrize(("less", "more"), [(1, 3), (2, 3), (1, 5)])
def test_many_large_slots_reach_their_share_beside_small_tasks(rig, less, more):
    for _ in range(6):
        rig.agent("cpus:8;mem:8000")
    small = rig.subscribe("small", then=launching(f"cpus:{less};mem:10", per_offer=8, refuse=1))
    task = f"cpus:{more};mem:10"
    large = asker(rig, request(task, count=10_000), then=launching(task, per_offer=8))
    for _ in range(400):
        rig.end(rig.random.choice(small.tasks + large.tasks))
        rig.advance(0.5)
    assert len(large.tasks) * more >= 24 - more


@pytest.mark.parametrize("parent", ["", "team/"])
def test_a_round_pauses_among_many_waiting_roles_and_goes_on_where_it_was(rig, parent):
    small = rig.subscribe(f"{parent}small", suppressed=True)
    agent = rig.agent("cpus:4")
    small.run(agent, "cpus:3")
    for number in range(600):  # The task frees such a slot whole, so they get no hold.
        asker(rig, request("cpus:2"), role=f"{parent}role{number}")
    large, steps = asker(rig, request("cpus:4"), role=f"{parent}large"), rig.timeline.steps
    small.request(request("cpus:1"))
    assert rig.timeline.steps - steps >= 3
    assert [hold.request.client.framework for hold in agent.holds] == [large.framework]
    assert not small.offers


def test_requests_for_what_no_agent_has_cause_no_rounds(rig):
    for _ in range(20):
        rig.agent("cpus:4")
    steps = rig.timeline.steps
    asker(rig, *[request(f"cpus:{number / 100};gpus:1") for number in range(1, 100)])
    assert rig.timeline.steps - steps <= 4


def test_only_the_chosen_agents_drain(rig):
    small = stream(rig)
    large = asker(rig, request("cpus:4"))
    for agent in rig.agents:
        rig.end(*list(agent.allocations)[:3])
    assert sorted(len(agent.allocations) for agent in rig.agents) == [1, 4, 4]
    assert large.why()["gathering"]["resources"] == {"cpus": 3}
    assert small.why()["set_aside"]["requests"][0]["framework_name"] == large.framework.name


def test_nothing_is_held_for_a_request_that_is_behind_or_could_never_fit(rig):
    small = stream(rig)
    behind = asker(rig, request("cpus:4"), role="rich")
    behind.run(rig.agent("cpus:100", settle=False), "cpus:100")
    asker(rig, request("cpus:4", count=30, together=True))
    rig.quota(capped=("", "cpus:3"))
    asker(rig, request("cpus:4"), role="capped")
    turn_over(rig, small, 24)
    assert len(small.tasks) == 12


def test_a_request_that_is_sent_again_keeps_what_was_held(rig):
    small = stream(rig, 1)
    large = asker(rig, request("cpus:4"))
    for _ in range(4):
        turn_over(rig, small, 1)
        if not large.offers:
            large.request(request("cpus:4"))
    assert large.offered == {"cpus": 4}


def test_a_task_that_never_ends_does_not_hold_a_large_slot_up(rig):
    small = stream(rig, 2)
    large = asker(rig, request("cpus:4"))
    turn_over(rig, small, 60, lambda: large.offers, keep=[list(rig.agents[0].allocations)[-1]])
    assert [offer.agent for offer in large.offers] == [rig.agents[1]]


def test_two_gangs_that_each_need_most_of_the_cluster_both_run(rig):
    small = stream(rig)
    gangs = [asker(rig, request("cpus:4", count=2, together=True), role=role) for role in "ab"]
    turn_over(rig, small, 24, lambda: any(gang.offers for gang in gangs))
    first, second = sorted(gangs, key=lambda gang: not gang.offers)
    rig.end(*[task for offer in first.offers for task in first.launch("cpus:4", offers=[offer])])
    assert second.offered == {"cpus": 8}


def test_idle_frameworks_do_not_keep_a_gang_from_gathering(rig):
    def decline_slowly(scheduler, offer):
        rig.clock.call_later(0.9, lambda: offer.open and scheduler.decline(0, [offer]))

    for _ in range(5):
        rig.subscribe("idle", then=decline_slowly)
    for _ in range(10):
        rig.agent("cpus:4")
        rig.advance(0.1)
    rig.advance(30)
    gang = asker(rig, request("cpus:4", count=10, together=True))
    rig.advance(2.5)
    assert len(gang.offers) == 10


def test_a_sibling_does_not_starve_a_gang_of_room_under_their_parents_limit(rig):
    rig.quota(org=("", "cpus:6"))
    small = stream(rig, role="org/small")
    gang = asker(rig, request("cpus:1", count=3, together=True), role="org/gang")
    turn_over(rig, small, 6, lambda: gang.offers)
    assert gang.offered == {"cpus": 3}


def test_what_is_held_is_lent_until_the_gang_is_complete(rig):
    small = stream(rig, 1)
    borrower = rig.subscribe("batch", able=["REVOCABLE_RESOURCES"], suppressed=True)
    large = asker(rig, request("cpus:4"))
    turn_over(rig, small, 2)
    borrower.call("revive")
    [loan] = borrower.launch(revocable("cpus:2"))
    borrower.call("suppress")
    turn_over(rig, small, 1)
    assert not rig.preempted
    turn_over(rig, small, 1)
    assert rig.preempted == [loan]
    rig.end(loan)
    assert large.offered == {"cpus": 4}


def test_nothing_is_held_for_ten_minutes_after_a_declined_answer(rig):
    small = stream(rig, 1)
    large = asker(rig, request("cpus:4"))
    turn_over(rig, small, 4)
    large.decline(FOREVER)
    assert len(small.tasks) == 4
    large.request(request("cpus:4"))
    rig.advance(590)
    turn_over(rig, small, 4)
    assert (len(small.tasks), "nothing_aside" in large.why()) == (4, True)
    rig.advance(10)
    turn_over(rig, small, 4)
    assert large.offered == {"cpus": 4}


def test_small_tasks_on_other_agents_do_not_use_up_the_quota_that_a_large_slot_needs(rig):
    rig.quota(force=True, absent=("cpus:4", ""))
    for _ in range(2):
        rig.agent("cpus:2", "rack:r2")
    rig.agent("cpus:4", "rack:r1")
    only_r2 = offer_constraints("small", [constraint("rack", value="r2")])
    small = rig.subscribe("small", constraints=only_r2, then=launching("cpus:1"))
    large = asker(rig, request("cpus:4"))
    rig.advance(2)
    turn_over(rig, small, 4)
    assert large.offered == {"cpus": 4}


def test_nothing_is_held_for_a_role_whose_limit_is_in_the_way(rig):
    rig.quota(capped=("", "cpus:5"))
    capped = asker(rig, request("cpus:2"), role="capped", then=launching("cpus:2"))
    small = stream(rig, 4)
    capped.request(*[request("cpus:4")] * 4)
    turn_over(rig, small, 28)
    assert (len(small.tasks), len(capped.tasks)) == (14, 1)


def waiting_gang(rig, **blocker):
    """Two agents, a task on one of them, and a gang that needs both."""
    rig.agent("cpus:4")
    task = rig.subscribe("first", suppressed=True).run(rig.agent("cpus:4"), "cpus:1", **blocker)
    return task, asker(rig, request("cpus:4", count=2, together=True), role="gang")


@pytest.mark.parametrize(("seconds", "offered"), [(500, {"cpus": 7}), (700, {}), (None, {})])
def test_a_task_is_backfilled_if_its_time_limit_ends_it_before_the_holder_could_start(rig, seconds, offered):
    task, gang = waiting_gang(rig, time_limit=600)
    small = asker(rig, request("cpus:1", count=9, seconds=seconds))
    rig.advance(2)
    assert small.offered == offered
    small.request(), small.decline()
    rig.end(task)
    assert gang.offered == {"cpus": 8}


@pytest.mark.parametrize(("ran", "offered"), [(60, {"cpus": 7}), (6000, {})])
def test_a_task_is_backfilled_if_those_of_its_role_have_been_short(rig, ran, offered):
    earlier = rig.subscribe("ask", suppressed=True)
    rig.end(earlier.run(agent := rig.agent(), "cpus:1", age=ran))
    earlier.call("remove_framework")
    rig.allocator.remove_agent(agent)
    waiting_gang(rig, time_limit=600)
    small = asker(rig, request("cpus:1", count=9))
    rig.advance(2)
    assert small.offered == offered


def test_a_gang_that_waits_for_a_service_keeps_nobody_out_and_starts_after_one_run_of_the_others(rig):
    service, gang = waiting_gang(rig, age=7200)
    small = asker(rig, request("cpus:1", count=1000), then=launching("cpus:1", per_offer=4))
    rig.advance(2)
    turn_over(rig, small, 20)
    rig.advance(2)
    assert len(small.tasks) == 7
    rig.end(service)
    turn_over(rig, small, 7)
    assert (gang.offered, rig.preempted) == ({"cpus": 8}, [])


def test_a_preemptible_request_borrows_a_hold_and_is_killed_only_when_it_is_all_that_is_left(rig):
    task, gang = waiting_gang(rig, time_limit=600)
    spot = asker(rig, request("cpus:1", count=7, preemptible=True), then=launching(revocable("cpus:1"), per_offer=4))
    rig.advance(300)
    assert (len(spot.tasks), rig.preempted) == (7, [])
    rig.end(task)
    assert set(rig.preempted) == set(spot.tasks)
    rig.end(*rig.preempted)
    assert gang.offered == {"cpus": 8}


def test_work_of_higher_priority_in_the_role_gets_a_hold_whatever_its_frameworks_share(rig):
    small = stream(rig, 1, role="ask")
    large = asker(rig, request("cpus:4", priority=1))
    large.run(rig.agent("cpus:100", settle=False), "cpus:100")
    turn_over(rig, small, 4)
    assert large.offered == {"cpus": 4}


def test_a_frameworks_later_requests_do_not_starve_its_first(rig):
    rig.agent("cpus:4")
    scheduler = asker(rig, request("cpus:1", count=4), then=launching("cpus:1", per_offer=4))
    scheduler.request(request("cpus:4", name="large"), request("cpus:1", count=1000))
    turn_over(rig, scheduler, 4)
    assert [offer.request_name for [offer] in scheduler.events[1:2]] == ["large"]


def test_a_framework_on_plain_offers_gets_a_hold_for_its_declared_minimum(rig):
    small = stream(rig, 2)
    large = rig.subscribe("large", minimum=[{"cpus": 4}])
    turn_over(rig, small, 8, lambda: large.offers)
    assert large.offered == {"cpus": 4}


def test_a_framework_that_declines_its_minimum_stops_getting_holds(rig):
    small = stream(rig, 2)
    large = rig.subscribe("large", minimum=[{"cpus": 4}], then=declining())
    turn_over(rig, small, 40)
    assert (len(large.events), len(small.tasks)) == (1, 8)


@pytest.mark.parametrize(("started_ago", "offered"), [(60, {"cpus": 1}), (7200, {})])
def test_a_role_over_its_share_gets_a_hold_against_a_trickle_only_if_it_is_kept_out(rig, started_ago, offered):
    large = rig.subscribe("large", suppressed=True)
    rig.end(large.run(agent := rig.agent("cpus:4"), "cpus:4", age=3600))
    large.run(agent, "cpus:4", age=started_ago)
    small = rig.subscribe("small", suppressed=True)
    small.run(rig.agent("cpus:4"), "cpus:1", time_limit=60)
    large.request(request("cpus:4", count=100))
    small.request(request("cpus:1", seconds=600))
    rig.advance(2)
    assert small.offered == offered


def test_no_agents_stay_held_for_a_gang_that_a_guarantee_and_a_service_leave_too_little(rig):
    rig.subscribe("web", suppressed=True).run(rig.agent("cpus:4"), "cpus:1", age=86400)
    for _ in range(3):
        rig.agent("cpus:4")
    rig.quota(owner=("cpus:8", ""))
    owner = asker(rig, request("cpus:1", count=1000), role="owner", then=launching("cpus:1", per_offer=4))
    asker(rig, request("cpus:4", count=2, together=True), role="gang")
    used = []
    for _ in range(200):
        rig.end(owner.tasks[0])
        rig.advance(20)
        used.append(len(owner.tasks))
    assert min(used[100:]) >= 11  # A hold that is in vain ends at its first review.


def in_line(rig, count=1):
    """An agent full of small tasks, one with a 2-cpu task, and a request for 2 cpus. Six such tasks have just ended."""
    small = stream(rig, 2)
    other, third = (rig.subscribe(role, suppressed=True) for role in ("large", "third"))
    agent = rig.agent("cpus:2", settle=False)
    rig.allocator.release(small.run(agent, "cpus:1", age=3200))
    for _ in range(6):
        rig.allocator.release(other.run(agent, "cpus:2", age=3200))
    task = third.run(agent, "cpus:2")
    return small, task, asker(rig, request("cpus:2", count=count), role="large")


def test_a_slot_that_comes_free_often_waits_in_line_and_keeps_nobody_out(rig):
    small, task, large = in_line(rig)
    turn_over(rig, small, 4)
    assert (len(small.tasks), large.offers) == (8, [])
    assert "in line" in large.why()["gathering"]["message"]
    rig.end(task)
    assert [offer.agent for offer in large.offers] == [task.agent]


def test_a_hold_takes_an_agent_if_it_has_waited_in_line_in_vain(rig):
    small, _, large = in_line(rig)
    turn_over(rig, small, 1)
    rig.advance(2 * 3200 / 32 + 2)
    turn_over(rig, small, 3)
    assert large.offered == {"cpus": 2}


def test_holds_take_agents_once_the_line_is_as_long_as_the_ends_allow(rig):
    small, _, large = in_line(rig, count=10)
    rig.allocator.set_weights({"large": 2})
    turn_over(rig, small, 3)
    assert large.offered == {"cpus": 2}


def test_a_hold_does_not_count_on_what_is_reserved_for_another_role(rig):
    agent, other = rig.agent("cpus:4;cpus(db):2"), rig.subscribe("db", suppressed=True)
    other.run(agent, "cpus(db):2", time_limit=10)
    last = other.run(agent, "cpus:2", time_limit=20)
    large = asker(rig, request("cpus:4"))
    small = asker(rig, request("cpus:1", count=2), role="small")
    rig.end(last)
    assert (large.offered, small.offered) == ({"cpus": 4}, {})


def test_what_a_hold_stops_needing_is_offered_when_it_comes_to_wait_for_another_task(rig):
    agent, other = rig.agent("cpus:8"), rig.subscribe("other", suppressed=True)
    other.run(agent, "cpus:1")  # It is expected to end first, until it has run for long.
    other.run(agent, "cpus:3", time_limit=3000)
    asker(rig, request("cpus:5"))
    small = asker(rig, request("cpus:1", seconds=9000), role="small")
    assert not small.offers
    rig.advance(2000)
    assert small.offered == {"cpus": 1}


def test_a_request_that_is_seldom_overtaken_does_not_wait_in_line_in_vain_each_time(rig):
    small, _, large = in_line(rig)
    closed, other = rig.agent("cpus:2;gpus:1"), rig.subscribe("other", suppressed=True, able=["GPU_RESOURCES"])
    for _ in range(4):
        for _ in range(256):
            rig.allocator.release(other.run(closed, "cpus:2", age=3200))
        turn_over(rig, small, 1, lambda: large.offers)
        rig.advance(3500)
    assert large.offered == {"cpus": 2}


def test_work_on_an_agent_that_a_request_cannot_use_does_not_put_it_in_line(rig):
    _, _, large = in_line(rig)
    rig.subscribe("db", then=launching("cpus(db):2"))
    rig.agent("cpus(db):2")
    assert "gathering" not in large.why()


def test_places_that_are_reserved_for_others_make_no_line(rig):
    small, owner = stream(rig, 2), rig.subscribe("db", suppressed=True)
    reserved = rig.agent("cpus(db):2")
    large = asker(rig, role="large")
    rig.allocator.release(small.run(agent := rig.agent("cpus:1", settle=False), "cpus:1", age=3200))
    rig.allocator.release(large.run(agent, "cpus:1", age=3200))
    for _ in range(6):
        rig.allocator.release(owner.run(reserved, "cpus(db):2", age=3200))
    large.request(request("cpus:2"))
    turn_over(rig, small, 1)
    assert large.why()["gathering"]["agents"] == 1
