"""Requests: slots, constraints, gangs, packing, spreading and priority."""

import pytest

from allocator.rig import (
    amounts,
    asker,
    constraint,
    declining,
    launching,
    request,
    res,
    revocable,
    selector,
)
from offerd.model.errors import InvalidError
from offerd.model.resources.kinds import PORTS
from offerd.wire.proto import mesos_pb2 as pb
from offerd.wire.steps import finish


def racks(scheduler):
    return sorted(offer.agent.facts.values["rack"] for offer in scheduler.offers)


def test_five_machines_at_once(rig):
    scheduler = asker(rig, request("cpus:2;mem:512", name="train", count=5, together=True, distinct="hostname"))
    for _ in range(5):
        assert not scheduler.events
        rig.agent()
    [event] = scheduler.events
    assert [(amounts(offer), offer.request_name) for offer in event] == [({"cpus": 2, "mem": 512}, "train")] * 5
    assert {offer.agent for offer in event} == set(rig.agents)


def test_each_slot_is_offered_once_and_regardless_of_filters(rig):
    rig.agent(), rig.agent()
    scheduler = rig.subscribe()
    scheduler.decline()
    scheduler.request(request("cpus:1", count=6))
    assert sorted(amounts(offer)["cpus"] for offer in scheduler.offers) == [2, 4]
    scheduler.decline()
    rig.advance(60)
    assert not scheduler.offers


@pytest.mark.parametrize(
    ("again", "cpus"),
    [({}, 2), ({"count": 1}, 2), ({"count": 3}, 3), ({"name": "other"}, 4), ({"includes_offered": False}, 4)],
    ids=str,
)
def test_offers_that_cross_a_repeated_request_can_count_towards_it(rig, again, cpus):
    rig.agent(), rig.agent()
    fields = {"name": "work", "count": 2, "includes_offered": True}
    scheduler = asker(rig, request("cpus:1", **fields))
    scheduler.request(request("cpus:1", **fields))
    scheduler.request(request("cpus:1", **fields | again))
    assert sum(amounts(offer)["cpus"] for offer in scheduler.offers) == cpus


def test_a_slot_is_drawn_from_reservations_first(rig):
    rig.agent("cpus:4;cpus(ask):1;cpus(other):9;ports:[10-19];ports(ask):[1-1]")
    assert asker(rig, request("cpus:1.5;ports:3")).offers[0].resources == res(
        "cpus(ask):1;cpus:0.5;ports(ask):[1-1];ports:[10-11]"
    )


def test_a_slot_may_name_a_reservation_or_a_port(rig):
    plain, reserved = rig.agent("cpus:4;ports:[80-90]"), rig.agent("cpus:4;cpus(ask):2")
    assert [(it.agent, amounts(it)) for it in asker(rig, request("cpus(ask):1", count=5)).offers] == [
        (reserved, {"cpus": 2})
    ]
    [offer] = asker(rig, request("cpus:1;ports:[80-80]", count=2)).offers
    assert (offer.agent, list(offer.resources.members[PORTS])) == (plain, [80])


@pytest.mark.parametrize(
    ("wish", "chosen"),
    [
        (constraint("rack", value="r1"), [1]),
        (constraint("rack", "text_not_equals", value="r1"), [0, 2]),
        (constraint("rack", "text_matches", regex="r[01]"), [0, 1]),
        (constraint("rack", "not_exists"), [2]),
        (constraint("hostname", value="agent2"), [2]),
        (constraint("zone", value="east-1"), [0]),
        (constraint("level", value="2"), [1]),
    ],
)
def test_constraints_choose_the_agents(new_rig, wish, chosen):
    rig = new_rig(region="east")
    rig.agent(attributes="rack:r0;level:1", region="east"), rig.agent(attributes="rack:r1;level:2"), rig.agent()
    scheduler = asker(rig, request("cpus:4", count=9, constraints=[wish]))
    assert sorted(rig.agents.index(offer.agent) for offer in scheduler.offers) == chosen


def test_a_request_may_name_an_agent(rig):
    agents = [rig.agent() for _ in range(3)]
    assert [offer.agent for offer in asker(rig, request("cpus:1", agent=agents[1], count=9)).offers] == [agents[1]]


@pytest.mark.parametrize("together", [False, True])
def test_distinct_and_same(rig, together):
    for rack in "aabbbc":
        rig.agent(attributes=f"rack:{rack}")
    rig.agent()
    assert racks(asker(rig, request("cpus:1", count=3, distinct="rack", together=together))) == ["a", "b", "c"]
    assert (
        racks(asker(rig, request("cpus:1", count=3, distinct="hostname", same="rack", together=together))) == ["b"] * 3
    )


def test_slots_that_fit_no_rack_at_once_follow_each_other_on_the_roomiest(rig):
    for rack in "abb":
        rig.agent("cpus:2", f"rack:{rack}")
    scheduler = asker(rig, request("cpus:1", count=5, same="rack"), then=launching("cpus:1", per_offer=9))
    assert (len(scheduler.tasks), "too_many" in scheduler.why()) == (4, False)
    rig.end(scheduler.tasks[0])
    assert [task.agent.facts.values["rack"] for task in scheduler.tasks] == ["b"] * 4


def test_a_call_replaces_open_requests_and_a_disconnection_clears_them(rig):
    scheduler = asker(rig, request("cpus:1", name="old"))
    scheduler.request(request("cpus:2", name="new", count=2))
    rig.agent("cpus:3")
    assert [offer.request_name for offer in scheduler.offers] == ["new"]
    scheduler.call("deactivate_framework")
    scheduler.call("activate_framework")
    assert not scheduler.offers
    scheduler.request(request("cpus:9"))
    scheduler.request()
    rig.agent("cpus:9")
    assert not scheduler.offers


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (pb.Request(), "names no resources"),
        (request("cpus:1", count=0, name="x"), "request 'x': 'count'"),
        (request("cpus:1", role="c"), "one of the framework's roles"),
        (request("cpus(z):1", role="a"), "reserved for a role other"),
        (request(revocable("cpus:1"), role="a"), "capability"),
        (request("cpus:1", role="a", constraints=[constraint("rack", "text_matches", regex="(")]), "regex"),
        (pb.Request(role="a", distinct={}, resources=request("cpus:1").resources), "Exactly one"),
        (pb.Request(role="a", resources=[{"name": "ports", "type": "SCALAR", "scalar": {"value": 1.5}}]), "whole"),
        (pb.Request(role="a", resources=[{"name": "cpus", "type": "SCALAR", "scalar": {"value": -1}}]), "scalar"),
        (request("cpus:1"), "'role' must be"),
        (request("cpus:1", role="a", time_limit={"nanoseconds": 0}), "above zero"),
        (request("cpus:1", role="a", same="rack", spread=selector("rack")), "'spread' and 'same'"),
    ],
)
def test_a_malformed_request_is_refused_and_the_earlier_ones_stay(rig, bad, message):
    scheduler = rig.subscribe("a", "b", suppressed=True)
    scheduler.request(request("cpus:1", role="b"))
    if not bad.resources or not bad.count:
        bad.role = "a"
    with pytest.raises(InvalidError, match=message):
        scheduler.request(request("cpus:2", role="a"), bad)
    rig.agent()
    assert [(offer.role, amounts(offer)) for offer in scheduler.offers] == [("b", {"cpus": 1})]


def test_a_rescinded_slot_reopens(rig):
    first = rig.agent()
    scheduler = asker(rig, request("cpus:1", distinct="hostname"))
    second = rig.agent()
    rig.allocator.remove_agent(first)
    rig.settle()
    assert [offer.agent for offer in scheduler.offers] == [second]


def test_a_gang_is_rescinded_and_reopened_whole(rig):
    agents = [rig.agent() for _ in range(3)]
    scheduler = asker(rig, request("cpus:4", count=3, together=True))
    rig.allocator.remove_agent(agents[0])
    rig.settle()
    assert (len(scheduler.rescinds), scheduler.offers) == (3, [])
    rig.agent()
    assert [len(event) for event in scheduler.events] == [3, 3]


def test_requests_take_turns_in_fair_order(rig):
    askers = [asker(rig, request("cpus:1", count=100), role=role) for role in "ab"]
    plain = rig.subscribe("c")
    for _ in range(9):
        rig.agent("cpus:1")
    assert [len(it.offers) for it in (*askers, plain)] == [3, 3, 3]


def test_requests_share_one_agent_by_weight_in_one_offer_each(rig):
    rig.allocator.set_weights({"heavy": 3})
    askers = [asker(rig, request("cpus:1", count=1000), role=role) for role in ("light", "heavy")]
    rig.agent("cpus:8")
    assert [[amounts(offer) for offer in it.offers] for it in askers] == [[{"cpus": 2}], [{"cpus": 6}]]


@pytest.mark.parametrize("together", [False, True])
def test_requests_stay_within_limits_and_go_on_when_there_is_room(rig, together):
    rig.quota(ask=("", "cpus:4"))
    scheduler = rig.subscribe("ask", suppressed=True)
    task = scheduler.run(rig.agent("cpus:2"), "cpus:2")
    rig.allocator.deactivate_agent(rig.agents[0])
    rig.agent("cpus:2"), rig.agent("cpus:2")
    scheduler.request(request("cpus:1", count=4, together=together))
    assert scheduler.offered == ({} if together else {"cpus": 2})
    rig.end(task)
    assert scheduler.offered == {"cpus": 4}


def test_a_request_contests_a_hoarded_offer(rig):
    rig.agent(), rig.agent()
    rig.subscribe("hoarder")
    gang = asker(rig, request("cpus:4", count=2, together=True))
    rig.advance(31.1)
    assert gang.offered == {"cpus": 8}


def test_a_request_ends_idleness(rig):
    rig.agent()
    scheduler = rig.subscribe(then=declining(0))
    rig.advance(20)
    assert "idle" in scheduler.why()
    scheduler.request(request("cpus:9"))
    assert "idle" not in scheduler.why()


def test_a_search_finds_the_one_agent_with_room_among_many(rig):
    for _ in range(200):
        rig.agent("cpus:1.99;mem:4096", settle=False)
    roomy = rig.agent("cpus:4;mem:1000")
    task = rig.subscribe("other", suppressed=True).run(roomy, "cpus:3")
    scheduler = asker(rig, request("cpus:2;mem:1000"))
    assert not scheduler.offers
    scheduler.request()
    rig.end(task)
    scheduler.request(request("cpus:2;mem:1000"))
    assert [offer.agent for offer in scheduler.offers] == [roomy]


def test_a_gang_that_is_sent_again_still_knows_what_it_found(rig):
    rig.agent()
    gang = request("cpus:4", count=2, together=True)
    scheduler = asker(rig, gang)
    scheduler.request(gang, request("cpus:9"))
    rig.agent()
    assert {offer.agent for offer in scheduler.offers} == set(rig.agents)


def test_requests_that_are_sent_again_go_in_their_new_order(rig):
    first, second = request("cpus:4", name="first"), request("cpus:4", name="second")
    scheduler = asker(rig, first, second)
    scheduler.request(second, first)
    rig.agent("cpus:4")
    assert [offer.request_name for offer in scheduler.offers] == ["second"]


def test_a_request_that_is_answered_while_its_repetition_is_read_is_open_again(rig):
    scheduler = asker(rig, wish := request("cpus:4"))
    steps = rig.allocator.request_in_steps(scheduler.framework, [wish, request("cpus:99")])
    next(steps)
    rig.agent("cpus:4")
    finish(steps)
    rig.agent("cpus:4")
    assert scheduler.offered == {"cpus": 8}


def test_a_request_that_is_sent_again_is_checked_against_the_new_subscription(rig):
    scheduler = asker(rig, wish := request("cpus:4"))
    scheduler.update("ask", "other")
    with pytest.raises(InvalidError, match="'role' must be one of"):
        scheduler.request(wish)


def test_a_request_that_is_sent_again_as_its_answer_is_rescinded_searches_anew(rig):
    rig.agent(), rig.agent()
    scheduler = asker(rig, request("cpus:4"))
    [offer] = scheduler.offers
    rig.allocator.deactivate_agent(offer.agent)
    scheduler.request(request("cpus:4"))  # In the same turn.
    assert [it.agent for it in scheduler.offers] == [agent for agent in rig.agents if agent is not offer.agent]


def test_an_idle_framework_deep_in_a_guarantee_has_its_turn_while_a_request_waits(rig):
    agent = rig.agent("cpus:4")
    rig.quota(eng=("cpus:2", ""))
    web, batch = rig.subscribe("eng/web", suppressed=True), rig.subscribe("eng/batch", suppressed=True)
    web.run(agent, "cpus:1"), batch.run(agent, "cpus:1")
    idle = rig.subscribe("eng/lab/nightly", then=declining(1))
    rig.advance(15)
    assert "idle" in idle.why()
    web.request(request("cpus:4")), batch.request(request("cpus:3"))
    before = len(idle.events)
    rig.advance(3)
    assert len(idle.events) > before


def test_a_suppressed_framework_deep_in_a_guarantee_keeps_its_offer_from_a_request_behind_it(rig):
    agent = rig.agent("cpus:4")
    rig.quota(eng=("cpus:2", ""))
    web = rig.subscribe("eng/web", suppressed=True)
    web.run(agent, "cpus:3")
    holder = rig.subscribe("eng/lab/nightly")
    holder.call("suppress")
    web.request(request("cpus:1"))
    rig.advance(60)
    assert (holder.offered, holder.rescinds) == ({"cpus": 1}, [])


def test_slots_go_where_they_leave_whole_machines_and_gpus_free(rig):
    gpus, empty, half, most = rig.agent("cpus:2;gpus:1"), *(rig.agent("cpus:8") for _ in range(3))
    other = rig.subscribe("other", suppressed=True)
    other.run(half, "cpus:4"), other.run(most, "cpus:6")
    scheduler = asker(rig, able=["GPU_RESOURCES"])
    chosen = []
    for _ in range(8):
        scheduler.request(request("cpus:2"))
        chosen += [task.agent for task in scheduler.launch("cpus:2")]
    assert chosen == [most, half, half, empty, empty, empty, empty, gpus]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(
    ("count", "expected"), [(3, "abc"), (6, "aabbcc"), (13, "aaaaabbbbcccc"), (16, "a" * 8 + "bbbbcccc")]
)
def test_slots_are_spread_as_far_as_there_is_room(rig, together, count, expected):
    for rack in "aabc":
        rig.agent("cpus:4", f"rack:{rack}")
    scheduler = asker(rig, request("cpus:1", count=count, together=together, spread=selector("rack")))
    assert "".join(sorted(it.agent.facts.values["rack"] * it.slots for it in scheduler.offers)) == expected


def test_spreading_counts_the_tasks_of_earlier_requests_of_that_name(rig):
    agents = [rig.agent("cpus:4") for _ in range(3)]
    scheduler = asker(rig, then=launching("cpus:1"))
    for _ in range(6):
        scheduler.request(request("cpus:1", name="web", spread=selector("hostname")))
    rig.end(*agents[1].allocations)
    scheduler.request(
        request("cpus:1", name="web", count=2, spread=selector("hostname")),
    )
    rig.advance(2)
    assert [amounts(*agent.allocations, *agent.offers) for agent in (agents[0], agents[2])] == [{"cpus": 2}] * 2


def test_priority_orders_the_frameworks_of_a_role_and_wins_nothing_from_another(rig):
    low = asker(rig, request("cpus:1", count=9, name="low", priority=-1), request("cpus:1", name="urgent", priority=9))
    high = asker(rig, request("cpus:1", count=2, priority=5))
    plain = asker(rig, request("cpus:1", count=9), role="other")
    order = []
    for _ in range(8):
        [offer] = rig.agent("cpus:1").offers
        order += [offer.request_name or "high"] if offer.framework.owner in (low, high) else []
    assert (order, len(plain.offers)) == (["urgent", "high", "high", "low"], 4)
