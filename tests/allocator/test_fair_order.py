"""The worked examples of DRF (Ghodsi et al., 2011) and H-DRF (Bhattacharya et al., 2013), through offers."""

import pytest

from allocator.rig import FOREVER, asker, constraint, declining, launching, offer_constraints, request, res


def spell(needs):
    """Resources for a vector. Memory is in gigabytes."""
    sizes = zip(("cpus", "mem", "disk"), needs, (1, 1024, 1), strict=False)
    return ";".join(f"{name}:{amount * unit}" for name, amount, unit in sizes if amount)


def fill(rig, totals, clients, weights=None):
    """One pool, and one task for each offer."""
    rig.allocator.set_weights(weights or {})
    schedulers = [rig.subscribe(role, minimum=[], then=launching(spell(needs))) for role, needs in clients.items()]
    rig.agent(spell(totals))
    return schedulers


def counts(schedulers):
    return [len(scheduler.tasks) for scheduler in schedulers]


def churn(rig, schedulers, rounds, pause):
    """End every task in turn, in random order, and refill after each."""
    for _ in range(rounds):
        tasks = [task for scheduler in schedulers for task in scheduler.tasks]
        for task in rig.random.sample(tasks, len(tasks)):
            rig.end(task)
            rig.advance(pause)


@pytest.mark.parametrize(
    ("totals", "clients", "weights", "answer"),
    [
        pytest.param((9, 18), {"a": (1, 4), "b": (3, 1)}, {}, [3, 2], id="F1"),
        pytest.param((100, 100), {"a": (2, 3), "b": (3, 2)}, {}, [20, 20], id="F3"),
        pytest.param((30, 30), {"a": (1, 3), "b": (1, 1)}, {}, [5, 15], id="F4"),
        pytest.param((24, 24), {"a": (3, 2), "b": (4, 1)}, {}, [4, 3], id="F5"),
        pytest.param((12, 12), {"a": (2, 1), "b": (1, 2)}, {}, [4, 4], id="F6"),
        pytest.param((12, 48), {"a": (2, 1), "b": (1, 2)}, {}, [3, 6], id="F6-larger"),
        pytest.param((12, 12), dict.fromkeys("abc", (1, 1)), {"b": 2, "c": 3}, [2, 4, 6], id="W1"),
        pytest.param((117, 234), {"a": (1, 4), "b": (3, 1)}, {"a": 2}, [54, 18], id="W2"),
        pytest.param((45, 90), {"a": (1, 4), "b": (3, 1)}, {"b": 2}, [9, 12], id="W3"),
    ],
)
def test_flat_roles(rig, totals, clients, weights, answer):
    assert counts(fill(rig, totals, clients, weights)) == answer


def test_grants_alternate_and_leave_what_nobody_can_use(rig):
    a, b = fill(rig, (9, 18), {"a": (1, 4), "b": (3, 1)})
    assert [allocation.owner for allocation in rig.agents[0].allocations] == [a, b, a, b, a]
    assert rig.agents[0].free == res("mem:4096")


def test_frameworks_of_one_role_are_ordered_by_dominant_share(rig):
    schedulers = [rig.subscribe("a", then=launching(spell(needs))) for needs in ((1, 4), (3, 1))]
    rig.agent(spell((9, 18)))
    assert counts(schedulers) == [3, 2]


def test_unwanted_share_passes_on(rig):
    schedulers = [
        rig.subscribe("a", then=launching(spell((1, 4)))),
        rig.subscribe("b", then=launching(spell((3, 1)), 1)),
    ]
    rig.agent(spell((9, 18)))
    assert counts(schedulers) == [4, 1]


@pytest.mark.parametrize(("first", "answer"), [("a", {"a": 4, "b": 1}), ("b", {"a": 0, "b": 3})])
def test_whoever_takes_a_whole_offer_keeps_it(rig, first, answer):
    needs = {"a": (1, 4), "b": (3, 1)}
    roles = sorted(needs, key=lambda role: role != first)
    schedulers = {role: rig.subscribe(role, then=launching(spell(needs[role]), per_offer=99)) for role in roles}
    rig.agent(spell((9, 18)))
    assert {role: len(it.tasks) for role, it in schedulers.items()} == answer


@pytest.mark.parametrize(("claim", "grants"), [((1, 4), 30), ((2, 4), 22), ((3, 4), 15), ((1, 6), 24), ((4, 16), 8)])
def test_overstating_a_need_does_not_pay_beyond_rounding(rig, claim, grants):
    assert counts(fill(rig, (90, 180), {"a": claim, "b": (3, 1)}))[0] == grants


@pytest.mark.parametrize(
    ("pool", "task", "tasks"),
    [
        pytest.param((4.5, 9), (1, 4), 2, id="F1: A on half the pool, against its 3"),
        pytest.param((4.5, 9), (3, 1), 1, id="F1: B on half the pool, against its 2"),
        pytest.param((15, 15), (1, 1), 15, id="F4: B on half the pool, against its 15"),
        pytest.param((6, 2), (1, 4), 0, id="F1: A on the bundle of B"),
        pytest.param((3, 12), (3, 1), 1, id="F1: B on the bundle of A"),
    ],
)
def test_nobody_would_gain_by_a_private_half_or_by_swapping(rig, pool, task, tasks):
    assert counts(fill(rig, pool, {"a": task})) == [tasks]


def test_small_weighted_pool_ends_at_either_side_of_a_tie(rig):
    assert counts(fill(rig, (9, 18), {"a": (1, 4), "b": (3, 1)}, {"a": 2})) in ([4, 1], [3, 2])


H1 = (480,), dict.fromkeys(["a/1", "b/1", "b/2", "b/3"], (1,)), {"b/2": 2, "b/3": 2}
H3 = {"a/1": (1, 0), "b/1": (1, 0), "b/2": (0, 1)}
H4 = {"a/1": (1, 0), "b/1": (1, 0), "c/1": (1, 0), "c/2": (0, 1), "d/1": (0, 1)}
H6 = {"a/1": (1, 1, 0), "a/2": (0, 1, 1), "b/1": (1, 1, 0), "b/2": (1, 1, 0)}
H7 = (300, 300), {"a/1": (3, 2), "b/1": (1, 1), "b/2": (1, 3)}, {}


@pytest.mark.parametrize("pause", [0, 1.1], ids=["quick", "slow"])
@pytest.mark.parametrize(
    ("totals", "clients", "weights", "answer"),
    [
        pytest.param(*H1, [240, 48, 96, 96], id="H1"),
        pytest.param((12, 12), {"a/1": (1, 1), "b/1": (1, 0), "b/2": (0, 1)}, {}, [6, 6, 6], id="H2"),
        pytest.param((10, 10), H3, {}, [5, 5, 10], id="H3"),
        pytest.param((10, 10.5), H3, {}, [5, 5, 10], id="H3-leftover"),
        pytest.param((30, 30), H4, {}, [10, 10, 10, 15, 15], id="H4"),
        pytest.param((100, 100), {"a/1": (10, 0), "b/1": (10, 1), "b/2": (0, 1)}, {}, [5, 5, 95], id="H5"),
        pytest.param((200, 800, 200), H6, {"a": 4}, [160, 200, 20, 20], id="H6"),
        pytest.param(*H7, [60, 90, 30], id="H7"),
    ],
)
def test_trees_hold_under_churn(rig, totals, clients, weights, answer, pause):
    schedulers = fill(rig, totals, clients, weights)
    assert counts(schedulers) == answer
    churn(rig, schedulers, 2, pause)
    assert counts(schedulers) == answer


@pytest.mark.parametrize(
    ("totals", "clients", "weights", "answer"),
    [pytest.param(*H1, [240, 80, 160], id="H1"), pytest.param(*H7, [50, 150], id="H7")],
)
def test_a_leaf_that_leaves_is_replaced_by_its_siblings(rig, totals, clients, weights, answer):
    *staying, leaving = fill(rig, totals, clients, weights)
    leaving.call("remove_framework")
    churn(rig, staying, 2, 0)
    assert counts(staying) == answer


def test_a_tree_with_two_fair_resting_points_stays_at_one_of_them(rig):
    clients = {"a/1": (1, 0), "b/1": (1, 0), "b/2": (1, 1), "b/3": (0, 1)}
    schedulers = fill(rig, (120, 120), clients, {"b/3": 2})
    assert counts(schedulers) == [72, 24, 24, 96]
    churn(rig, schedulers, 4, 0)
    assert counts(schedulers) in ([72, 24, 24, 96], [60, 40, 20, 100])


def test_a_parent_with_more_leaves_than_tasks_gets_only_its_share(rig):
    clients = {"a": (1,)} | {f"b/{number}": (1,) for number in range(20)}
    lone, *many = schedulers = fill(rig, (10,), clients)
    for _ in range(5):
        assert (len(lone.tasks), sum(counts(many))) == (5, 5)
        churn(rig, schedulers, 1, 0)


@pytest.mark.parametrize(("late", "answer"), [("b/1", [5, 5, 10]), ("c/2", [10, 10, 10, 15, 15])], ids=["H3", "H4"])
def test_a_leaf_that_comes_late_to_a_full_cluster_gets_its_share(rig, late, answer):
    totals, clients = ((10, 10), H3) if late in H3 else ((30, 30), H4)
    early = {role: needs for role, needs in clients.items() if role != late}
    schedulers = dict(zip(early, fill(rig, totals, early), strict=True))
    schedulers[late] = rig.subscribe(late, minimum=[], then=launching(spell(clients[late])))
    churn(rig, schedulers.values(), 3, 0.2)
    assert counts(schedulers[role] for role in clients) == answer


@pytest.mark.parametrize("how", ["declining", "suppressed", "limited", "constrained", "impossible", "no gpus"])
def test_an_empty_leaf_without_demand_wins_nothing_for_its_sibling(rig, how):
    able = ["GPU_RESOURCES"]
    busy = [rig.subscribe(role, able=able, then=launching("cpus:1")) for role in ("a/1", "b/1")]
    if how == "limited":
        rig.quota(b_2=("", "cpus:0"))
    empty = rig.subscribe(
        "b/2",
        able=[] if how == "no gpus" else able,
        suppressed=how in ("suppressed", "impossible"),
        constraints=offer_constraints("b/2", [constraint("rack", value="none")]) if how == "constrained" else None,
        then=declining(0),
    )
    if how == "impossible":
        empty.request(request("cpus:1", count=11, together=True), request("cpus:64"))
    rig.agent("cpus:10;gpus:1")
    churn(rig, busy, 5, 0.3)
    assert counts(busy) == [5, 5]


def test_excluded_names_do_not_count_toward_a_share(new_rig):
    for excluded, winner in [(frozenset(), "b"), (frozenset({"licenses"}), "a")]:
        rig = new_rig(excluded_names=excluded)
        schedulers = {role: rig.subscribe(role) for role in "ab"}
        agent = rig.agent("cpus:4;licenses:1", settle=False)
        schedulers["a"].run(agent, "cpus:1;licenses:1")
        schedulers["b"].run(agent, "cpus:2")
        rig.settle()
        assert schedulers[winner].offered == {"cpus": 1}


def test_random_sorter_follows_weights_and_not_shares(new_rig):
    rig = new_rig(role_sorter="random", framework_sorter="random")
    rig.allocator.set_weights({"heavy": 3})
    light, *heavy = rig.subscribe("light"), rig.subscribe("heavy"), rig.subscribe("heavy")
    light.run(rig.agent("cpus:10000", settle=False), "cpus:10000")
    for _ in range(800):
        rig.agent("cpus:1")
    assert 150 < len(light.offers) < 250
    assert all(240 < len(it.offers) < 360 for it in heavy)


@pytest.mark.parametrize(("half_life", "wait", "winner"), [(None, 0, "bursty"), (60, 0, "steady"), (60, 300, "bursty")])
def test_decayed_share_remembers_a_burst_for_a_while(new_rig, half_life, wait, winner):
    rig = new_rig(fair_share_half_life=half_life)
    schedulers = {role: rig.subscribe(role, suppressed=True) for role in ("steady", "bursty")}
    agent = rig.agent("cpus:10")
    schedulers["steady"].run(agent, "cpus:1")
    schedulers["bursty"].run(agent, "cpus:8")
    rig.advance(60)
    schedulers["bursty"].call("remove_framework")  # The role's history outlives its frameworks.
    schedulers["bursty"] = rig.subscribe("bursty", suppressed=True)
    rig.advance(wait)
    for scheduler in schedulers.values():
        rig.allocator.revive(scheduler.framework)
    rig.settle()
    assert schedulers[winner].offered == {"cpus": 9}


def test_decayed_share_still_spreads_a_burst_of_offers(new_rig):
    rig = new_rig(fair_share_half_life=3600)
    schedulers = [rig.subscribe(role) for role in "ab"]
    for _ in range(10):
        rig.agent(settle=False)
    rig.settle()
    assert [len(it.offers) for it in schedulers] == [5, 5]


def test_a_change_of_weight_counts_at_once(rig):
    a, b = rig.subscribe("a"), rig.subscribe("b")
    for _ in range(4):
        rig.agent()
    rig.allocator.set_weights({"b": 3})
    for _ in range(4):
        rig.agent()
    assert (len(a.offers), len(b.offers)) == (2, 6)
    a.decline(FOREVER)
    assert len(b.offers) == 8


@pytest.mark.parametrize(
    ("total", "tasks", "expected"),
    [
        ("cpus:9;mem:18", {"a": "cpus:1;mem:4", "b": "cpus:3;mem:1"}, [3, 2]),
        ("cpus:10;x:10", {"a/1": "cpus:1", "b/1": "cpus:1", "b/2": "x:1"}, [5, 5, 10]),
        ("cpus:10;x:10.5", {"a/1": "cpus:1", "b/1": "cpus:1", "b/2": "x:1"}, [5, 5, 10]),
        (
            "cpus:30;x:30",
            {"a/1": "cpus:1", "b/1": "cpus:1", "c/1": "cpus:1", "c/2": "x:1", "d/1": "x:1"},
            [10, 10, 10, 15, 15],
        ),
        ("cpus:100;x:100", {"a/1": "cpus:10", "b/1": "cpus:10;x:1", "b/2": "x:1"}, [5, 5, 95]),
    ],
)
def test_requests_get_the_shares_of_the_papers_too_on_average(rig, total, tasks, expected):
    askers = [
        asker(rig, request(task, count=10**6), role=role, then=launching(task, per_offer=999))
        for role, task in tasks.items()
    ]
    rig.agent(total)
    assert [len(it.tasks) for it in askers] == expected
    counts = []
    for _ in range(400):
        rig.end(rig.random.choice([task for it in askers for task in it.tasks]))
        rig.advance(5)
        counts.append([len(it.tasks) for it in askers])
    assert [sum(column) / len(counts) for column in zip(*counts, strict=True)] == pytest.approx(expected, rel=0.02)
