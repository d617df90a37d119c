"""Guarantees and limits on flat and nested roles, and the delegation of a parent's guarantee."""

import pytest

from allocator.rig import FOREVER, amounts, declining, launching, request, res
from offerd.allocator import Quota
from offerd.model.errors import InvalidError
from offerd.model.resources.kinds import PORTS


def test_a_limit_cuts_offers_and_leaves_the_rest_to_others(rig):
    rig.quota(dev=("", "cpus:1.5;mem:1024"))
    rig.agent()
    assert rig.subscribe("dev").offered == {"cpus": 1.5, "mem": 1024}
    assert rig.subscribe("other").offered == {"cpus": 2.5, "mem": 3072}


def test_reservations_count_against_a_limit_whether_used_or_not(rig):
    rig.agent("cpus:6")
    rig.allocator.deactivate_agent(rig.agent("cpus(dev):2"))
    rig.quota(dev=("", "cpus:3"))
    assert rig.subscribe("dev").offered == {"cpus": 1}
    assert rig.allocator.role_view("dev").consumed == {"cpus": 2000}


def test_a_limit_holds_for_the_subtree(rig):
    rig.quota(org=("", "cpus:3"), org_b=("", "cpus:100"))
    a, b = (rig.subscribe(role, then=launching("cpus:1", refuse=FOREVER)) for role in ("org/a", "org/b/c"))
    rig.agent("cpus:10")
    assert len(a.tasks) + len(b.tasks) == 3


def test_room_that_opens_under_a_limit_is_offered_on_other_agents(rig):
    rig.quota(dev=("", "cpus:2"))
    first, dev = rig.agent("cpus:2"), rig.subscribe("dev")
    [task] = dev.launch("cpus:2")
    second = rig.agent("cpus:8")
    rig.allocator.deactivate_agent(first)
    rig.end(task)
    assert (dev.offered, dev.offers[0].agent) == ({"cpus": 2}, second)


def test_one_of_many_roles_at_their_limit_is_offered_an_unwanted_agent_when_it_has_room(rig):
    roles = [f"team{number}" for number in range(8)]
    rig.quota(**dict.fromkeys(roles, ("", "cpus:1")))
    first = rig.agent("cpus:8")
    schedulers = [rig.subscribe(role, then=launching("cpus:1")) for role in roles]
    second = rig.agent("cpus:8")
    rig.allocator.deactivate_agent(first)
    rig.end(*schedulers[3].tasks)
    assert [task.owner for task in second.allocations] == [schedulers[3]]


def test_a_role_at_its_limit_is_offered_the_memory_of_a_few_agents_only(rig):
    rig.quota(dev=("", "cpus:4"))
    for _ in range(10):
        rig.agent()
    assert rig.subscribe("dev").offered == {"cpus": 4, "mem": 3 * 4096}


def test_a_role_at_its_limit_does_not_strip_agents_of_memory_that_others_want(rig):
    rig.quota(dev=("", "cpus:0"))
    dev, other = rig.subscribe("dev"), rig.subscribe("other")
    rig.agent(), rig.agent()
    assert (dev.offered, other.offered) == ({}, {"cpus": 8, "mem": 8192})


def test_a_guarantee_is_held_back_and_offered_first(rig):
    rig.agent(), rig.agent()
    rig.quota(prod=("cpus:5", ""))
    other = rig.subscribe("other")
    assert other.offered["cpus"] == 3
    assert rig.subscribe("prod").offered["cpus"] == 5


def test_an_unmet_guarantee_goes_before_a_lower_share(rig):
    agent = rig.agent("cpus:10")
    rig.quota(prod=("cpus:6", ""))
    other, prod = (rig.subscribe(role, suppressed=True) for role in ("other", "prod"))
    prod.run(agent, "cpus:5")
    rig.allocator.revive(other.framework)
    prod.call("revive")
    assert prod.offered == {"cpus": 5}


def test_a_childs_guarantee_is_kept_from_its_sibling_within_the_parents_limit(rig):
    rig.agent("cpus:100")
    rig.quota(x=("cpus:80", "cpus:80"), x_y=("cpus:40", ""))
    sibling = rig.subscribe("x/z")
    assert sibling.offered == {"cpus": 40}
    sibling.launch("cpus:40")
    assert rig.subscribe("other").offered == {"cpus": 20}
    assert rig.subscribe("x/y").offered == {"cpus": 40}


def test_new_quota_rescinds_just_the_offers_that_it_forbids(rig):
    for _ in range(4):
        rig.agent("cpus:4")
    dev = rig.subscribe("dev")
    rig.quota(dev=("", "cpus:12"))
    assert (len(dev.rescinds), dev.offered) == (1, {"cpus": 12})
    rig.quota(prod=("cpus:6", ""))
    assert (len(dev.rescinds), dev.offered) == (2, {"cpus": 10})
    rig.quota(dev=("", ""), prod=("", ""))
    assert (dev.offered, rig.allocator.quotas, rig.allocator.role_names()) == ({"cpus": 16}, {}, ["dev"])


def test_capacity_check_counts_top_level_guarantees_only(rig):
    rig.agent("cpus:100")
    rig.quota(x=("cpus:80", ""))
    rig.quota(x_y=("cpus:40", ""))
    with pytest.raises(InvalidError, match="'cpus:101' exceed cluster capacity 'cpus:100'"):
        rig.quota(z=("cpus:21", ""))
    rig.quota(force=True, z=("cpus:30", ""))
    rig.quota(z=("cpus:25", ""))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a_c": ("cpus:2", "")}, r"role 'a' .* 'cpus:2', .* 'cpus:3' .*'a/b' has 'cpus:1', 'a/c' has 'cpus:2'"),
        ({"a": ("", "")}, r"role 'a' would be guaranteed '{}'"),
        ({"a": ("cpus:0.5", "")}, "less than the 'cpus:1'"),
        ({"b_c": ("cpus:1", "")}, "role 'b' would"),
        ({"a_b_c_d": ("cpus:1", "")}, "role 'a/b/c' would"),
        ({"ok": ("cpus:1", ""), "a_b": ("mem:1", "")}, "mem:1"),
        ({"b": ("cpus:2", "cpus:1")}, "not contained within"),
        ({"*": ("cpus:1", "")}, "default role"),
    ],
)
def test_an_unsound_change_is_refused_whole_even_by_force(rig, change, message):
    rig.agent()
    rig.quota(a=("cpus:2", ""), a_b=("cpus:1", ""))
    with pytest.raises(InvalidError, match=message):
        rig.quota(force=True, **change)
    assert list(rig.allocator.quotas) == ["a", "a/b"]


def test_a_limit_below_the_subtrees_use_needs_force(rig):
    rig.agent()
    scheduler = rig.subscribe("dev/a")
    scheduler.launch("cpus:3")
    rig.quota(dev=("", "cpus:3"))
    with pytest.raises(InvalidError, match="already consuming 'cpus:3'"):
        rig.quota(dev=("", "cpus:2"))
    rig.quota(force=True, dev=("", "cpus:2"))
    assert (len(scheduler.tasks), scheduler.offered) == (1, {"mem": 4096})


def delegate(rig, agent="cpus:2;mem:1024;ports:[1-100]", **behaviours):
    rig.quota(force=True, a=("cpus:2;mem:1024", ""), a_b=("cpus:1;mem:512", ""))
    schedulers = rig.subscribe("a", then=behaviours.get("parent")), rig.subscribe("a/b", then=behaviours.get("child"))
    rig.agent(agent)
    return schedulers


def test_a_parents_spare_guarantee_is_shared_on_top_of_the_childs_own(rig):
    parent, child = delegate(rig)
    assert (parent.offered, child.offered) == ({"cpus": 0.5, "mem": 256}, {"cpus": 1.5, "mem": 768})
    assert [it.offers[0].resources.members[PORTS].size for it in (parent, child)] == [25, 75]


@pytest.mark.parametrize("roles", [("a", "a/b"), ("a/b", "a")])
def test_offers_are_cut_anew_for_a_claimant_that_subscribes_later(rig, roles):
    rig.agent("cpus:2;mem:1024;ports:[1-100]")
    rig.quota(a=("cpus:2;mem:1024", ""), a_b=("cpus:1;mem:512", ""))
    schedulers = {role: rig.subscribe(role) for role in roles}
    assert schedulers["a"].offered == {"cpus": 0.5, "mem": 256}
    assert schedulers["a/b"].offered == {"cpus": 1.5, "mem": 768}
    rig.subscribe("a/b"), rig.subscribe("a/c", suppressed=True)  # These change nobody's part.
    assert [len(schedulers[role].rescinds) for role in roles] == [1, 0]


@pytest.mark.parametrize("askers", [["a"], ["a/b"], ["a", "a/b"]])
def test_requests_keep_to_the_parts_of_a_guarantee_under_churn(rig, askers):
    rig.quota(force=True, a=("cpus:2;mem:1024", ""), a_b=("cpus:1;mem:512", ""))
    task = "cpus:0.25;mem:128"
    schedulers = [rig.subscribe(it, suppressed=it in askers, then=launching(task, per_offer=9)) for it in ("a", "a/b")]
    for scheduler in schedulers:
        if scheduler.roles[0] in askers:
            scheduler.request(request(task, count=1000))
    rig.agent("cpus:2;mem:1024")
    for _ in range(20):
        assert [len(it.tasks) for it in schedulers] == [2, 6]
        rig.end(rig.random.choice(rig.random.choice(schedulers).tasks))
        rig.advance(1.1)


def test_small_tasks_beyond_their_part_do_not_keep_large_slots_from_theirs(rig):
    for _ in range(6):
        rig.agent("cpus:8")
    rig.quota(a=("cpus:48", ""), a_b=("cpus:24", ""))
    small = rig.subscribe("a", then=launching("cpus:1", per_offer=8, refuse=1))
    large = rig.subscribe("a/b", suppressed=True, then=launching("cpus:3", per_offer=8))
    large.request(request("cpus:3", count=1000))
    for _ in range(400):
        rig.end(rig.random.choice(small.tasks + large.tasks))
        rig.advance(0.5)
    assert 3 * len(large.tasks) in (33, 36)


def test_delegation_follows_weights_down_the_tree(rig):
    rig.allocator.set_weights({"a/b": 3})
    rig.quota(force=True, a=("cpus:10", ""), a_b=("cpus:2", ""), a_b_x=("cpus:1", ""))
    schedulers = [rig.subscribe(role) for role in ("a/c", "a/b/x", "a/b/y")]
    rig.subscribe("a/d", suppressed=True)
    rig.agent("cpus:7"), rig.agent("cpus:3")
    assert [it.offered["cpus"] for it in schedulers] == [2, 4.5, 3.5]


def test_a_declined_part_passes_on(rig):
    _, child = delegate(rig, parent=declining(FOREVER))
    rig.advance(1.1)
    assert child.offered == {"cpus": 2, "mem": 1024}


@pytest.mark.parametrize(("who", "task"), [("parent", "cpus:1;mem:512"), ("child", "cpus:2;mem:1024")])
def test_a_task_larger_than_its_part_still_runs(rig, who, task):
    behaviours = {"parent": declining(), "child": declining(), who: launching(task)}
    assert [len(it.tasks) for it in delegate(rig, **behaviours)] == [who == "parent", who == "child"]


def test_parts_cap_nothing_beyond_the_guarantee(rig):
    parent, child = delegate(rig, "cpus:10;mem:5120")
    assert amounts(*parent.offers, *child.offers) == {"cpus": 10, "mem": 5120}


def test_a_part_is_never_below_the_minimum(new_rig):
    parent, child = delegate(new_rig(min_allocatable=[{"cpus": 1000, "mem": 32_000}]))
    assert (parent.offered["cpus"], child.offered["cpus"]) == (1, 1)


def test_a_lone_claimant_gets_an_undivided_offer(rig):
    rig.quota(force=True, a=("cpus:2", ""), a_b=("cpus:1", ""))
    child = rig.subscribe("a/b")
    rig.agent()
    assert [offer.resources for offer in child.offers] == [res("cpus:4;mem:4096")]


def fail_over(rig, agents):
    rig.allocator.set_quotas({"prod": Quota({"cpus": 6000}), "dev": Quota({}, {"cpus": 2000})})
    rig.allocator.await_agents(agents)
    return (
        rig.subscribe("prod", then=declining(FOREVER)),
        rig.subscribe("dev"),
        rig.subscribe("other", able=["REVOCABLE_RESOURCES"]),
    )


def test_after_a_failover_nothing_guaranteed_is_given_away_while_agents_return(rig):
    prod, dev, other = fail_over(rig, 5)
    rig.agent("cpus:4")
    assert (prod.events, dev.offered, other.offered) == ([], {}, {})
    rig.agent("cpus:4"), rig.agent("cpus:4")
    assert (prod.events, dev.offered, other.offered) == ([], {}, {"cpus": 6})
    assert "recovering" in prod.why()
    rig.agent("cpus:4")
    rig.advance(2)
    assert prod.events
    assert amounts(*dev.offers, *other.offers) == {"cpus": 10}
    rig.agent("cpus:4")
    rig.advance(2)
    assert amounts(*dev.offers, *other.offers) == {"cpus": 20}


def test_agents_that_never_return_are_waited_for_ten_minutes(rig):
    prod, *_ = fail_over(rig, 5)
    rig.agent("cpus:4")
    rig.advance(599)
    assert not prod.events
    rig.advance(2)
    assert prod.events


def test_quota_on_a_name_that_had_no_lane_holds_once_an_agent_has_it(rig):
    rig.allocator.set_quotas({"a": Quota({}, {f"n{it}": 1000 for it in range(100)})})
    rig.agent("cpus:1;mem:64;n99:5")
    assert amounts(*rig.subscribe("a").offers)["n99"] == 1
