"""Every expected figure was worked out by hand, or comes from a formula."""

from pathlib import Path

import pytest
from pytest import approx

from offerd.simulator.whatif.scenario.reader import ScenarioOptions, read_scenario
from offerd.simulator.whatif.simulation.engine import Simulation
from simulator.whatif.scenarios import column, hungry, toml, work, worst_waits

EXAMPLES = Path(__file__).parents[3] / "examples"
BOTH_WAYS = pytest.mark.parametrize("offers", [False, True])


def wants(role, cpus, mem=0, gpus=0):
    return hungry(role, cpus=cpus, mem=mem, gpus=gpus, gpu_agents=True)


@pytest.mark.parametrize(
    ("total", "workloads", "weights", "expected"),
    [
        ("cpus:9;mem:18", [wants("a", 1, 4), wants("b", 3, 1)], {}, [3, 2]),  # Ghodsi et al., NSDI 2011.
        ("cpus:30;mem:30", [wants("a", 1, 3), wants("b", 1, 1)], {}, [5, 15]),
        ("cpus:12", [wants(role, 1) for role in "abc"], {"b": 2, "c": 3}, [2, 4, 6]),
        ("cpus:45;mem:90", [wants("a", 1, 4), wants("b", 3, 1)], {"b": 2}, [9, 12]),
        ("cpus:10;gpus:10", [wants("a/1", 1), wants("b/1", 1), wants("b/2", 0, gpus=1)], {}, [5, 5, 10]),
    ],
)
def test_fair_shares(simulate, total, workloads, weights, expected):
    roles = {role: {"weight": weight} for role, weight in weights.items()}
    assert column(simulate(toml(total, *workloads, until=100, roles=roles)), "started") == expected


@BOTH_WAYS
def test_shares_in_a_tree_under_churn(simulate, offers):
    busy = [work(role, tasks=2000, duration={"uniform": [5, 15]}, offers=offers) for role in ("a/1", "b/1", "b/2")]
    result = simulate(toml([{"count": 24, "resources": "cpus:1"}], *busy, until=200, roles={"b/2": {"weight": 2}}))
    assert [held["cpus"] for held in column(result, "held")] == approx([12, 4, 8], abs=0.5)
    assert result["roles"]["b"]["share"] == approx(0.5, abs=0.02)


def test_size_changes_no_share_beside_a_role_that_is_far_ahead_on_agents_of_its_own(simulate):
    agents = [{"count": 30, "resources": "cpus:4"}, {"name": "own", "resources": "cpus(db):600"}]
    busy = {"tasks": 3000, "duration": {"exponential": 100}}
    workloads = hungry("db", cpus=4), work("large", cpus=4, start=1, **busy), work("small", **busy)
    _, large, small = column(simulate(toml(agents, *workloads, until=3000)), "share")
    assert large == approx(small, rel=0.15)


def test_a_gang_that_fills_the_cluster_for_long_gets_no_more_than_its_share(simulate):
    small = work("small", tasks=20000, duration={"exponential": 100})
    gangs = work("gangs", start=50, jobs=100, gang=True, tasks=8, cpus=8, duration=900)
    shares = column(simulate(toml([{"count": 8, "resources": "cpus:8"}], small, gangs, until=20000)), "share")
    assert shares[0] == approx(shares[1], rel=0.1)


def test_a_gang_of_a_heavier_role_that_fills_the_cluster_leaves_the_lighter_its_share(simulate):
    small = work("small", tasks=20000, duration=300)
    gangs = work("gangs", start=50, jobs=600, gang=True, tasks=2, cpus=8, duration=900)
    agents, roles = [{"count": 2, "resources": "cpus:8"}], {"gangs": {"weight": 4}}
    result = simulate(toml(agents, small, gangs, until=400_000, roles=roles))
    assert result["roles"]["small"]["share"] == approx(result["cluster"]["share"] / 5, rel=0.1)


def test_many_roles_in_a_tree_keep_their_shares(simulate):
    roles = [*(f"a/{number}" for number in range(20)), "b/1", "b/2"]
    busy = [work(role, tasks=2000, duration={"uniform": [5, 15]}) for role in roles]
    result = simulate(toml([{"count": 20, "resources": "cpus:4"}], *busy, until=100))
    assert [held["cpus"] for held in column(result, "held")] == approx([2] * 20 + [20] * 2, abs=0.5)


@BOTH_WAYS
def test_a_batch_runs_in_waves(simulate, offers):
    result = simulate(toml("cpus:4;mem:4G", work(tasks=10, mem="512M", offers=offers)))
    figures = result["cluster"]
    assert (result["seconds"], figures["finished"]) == (30, 10)
    assert figures["wait"] == {"mean": 8, "median": 10, "p95": 20, "worst": 20}
    assert figures["use"] == approx({"cpus": 100 / 120, "mem": 50 / 120}, abs=1e-6)


@BOTH_WAYS
def test_a_queue_that_grows_steadily(simulate, offers):
    """Job n comes at 2n and starts at 3n. By 300 s, 150 have come and 101 have started."""
    result = simulate(toml("cpus:1", work(every=2, duration=3, offers=offers), until=300))
    figures = result["cluster"]
    assert (figures["tasks"], figures["started"], figures["finished"], figures["never_started"]) == (150, 101, 100, 49)
    assert figures["wait"] == {"mean": 50, "median": 50, "p95": 95, "worst": 100}
    assert [(it["code"], it["tasks"], it["since"]) for it in result["never_started"]] == [("in_use", 49, 202)]


@pytest.mark.parametrize(
    ("servers", "gap", "duration", "mean_wait"),
    [(1, 20, 10, 5), (2, 10, {"exponential": 10}, 10 / 3)],  # M/D/1 by Pollaczek and Khinchine; M/M/2 by Erlang C.
)
def test_queueing_theory(simulate, servers, gap, duration, mean_wait):
    load = work(jobs=5000, every={"exponential": gap}, duration=duration)
    figures = simulate(toml([{"count": servers, "resources": "cpus:1"}], load))["cluster"]
    assert figures["wait"]["mean"] == approx(mean_wait, rel=0.2)
    assert figures["use"]["cpus"] == approx(0.5, abs=0.03)


@BOTH_WAYS
def test_jobs_of_several_sizes_start_in_order(simulate, offers):
    """Each job takes the one cpu for a second, and comes half a second after the last."""
    load = work(jobs=200, every=0.5, duration=1, mem=[100, 200, 300], offers=offers)
    assert simulate(toml("cpus:1;mem:1G", load))["cluster"]["wait"]["worst"] == 99.5


def test_a_limit_holds_for_the_roles_below(simulate):
    roles = {"eng": {"limit": "cpus:6"}, "eng/ci": {"limit": {"cpus": 2}}}
    result = simulate(toml("cpus:16", hungry("eng/ci"), hungry("eng/web"), hungry("ops"), until=60, roles=roles))
    assert column(result, "started") == [2, 4, 10]
    assert [it["code"] for it in result["never_started"]] == ["limit", "limit", "in_use"]
    assert "Role 'eng/ci' is limited to cpus:2" in result["never_started"][0]["reason"]


def test_an_idle_guarantee_is_held_back(simulate):
    scenario = toml("cpus:8", work("batch", tasks=8, duration=100), work("web", start=50, tasks=4))
    before, after = simulate.report(scenario, "--guarantee", "web=cpus:4")["policies"]
    assert (worst_waits(before), worst_waits(after)) == ([0, 50], [100, 0])


def test_what_is_lent_is_taken_back(simulate):
    """Two of the four that borrow are killed at 55 s. They start again when web is done, at 65 s."""
    batch = work("batch", tasks=8, duration=100, revocable=True, kill_grace=5)
    result = simulate(toml("cpus:8", batch, work("web", start=50, tasks=2), roles={"web": {"guarantee": "cpus:4"}}))
    figures = result["roles"]["batch"]
    assert (figures["preempted"], figures["finished"], figures["lost_cpu_seconds"]) == (2, 8, approx(110, abs=0.1))
    assert worst_waits(result) == approx([0, 5], abs=0.1)
    assert result["seconds"] == approx(165, abs=0.1)


def test_an_owner_that_takes_offers_gets_its_guarantee_back(simulate):
    web = work("web", start=50, tasks=4, offers=True)
    roles = {"web": {"guarantee": "cpus:4"}}
    result = simulate(toml("cpus:8", work("batch", tasks=8, duration=100, revocable=True), web, roles=roles))
    assert (column(result, "preempted"), worst_waits(result)) == ([4, 0], approx([0, 0], abs=0.1))


def test_a_gang_is_not_starved_by_small_tasks(simulate):
    """The small ones end at 10, 11, 12 and 13 s, and what they free is set aside."""
    small, gang = work("small", jobs=100, every=1), work("gang", start=5, tasks=4, gang=True, one_per="hostname")
    figures = simulate(toml([{"count": 4, "resources": "cpus:1"}], small, gang))["roles"]["gang"]
    assert figures["wait"] == {"mean": 8, "median": 8, "p95": 8, "worst": 8}


@BOTH_WAYS
def test_constraints_reservations_and_gpus(simulate, offers):
    agents = [
        {"count": 4, "resources": "cpus:2", "attributes": {"rack": ["r1", "r2"]}},
        {"resources": "cpus(db):3", "attributes": "rack:r3"},
        {"resources": "cpus:5;gpus:1"},
    ]
    loads = [hungry("a", constraints="rack=r1", offers=offers), hungry("b", start=1, offers=offers)]
    result = simulate(toml(agents, *loads, hungry("db/x", start=2, offers=offers), until=60))
    assert column(result, "started") == [4, 4, 3]


def test_history_repays_a_role_that_came_late(simulate):
    loads = [work("early", tasks=2000), work("late", start=995, tasks=40)]
    plain, decayed = simulate.report(toml("cpus:4", *loads, until=1300), "--set", "fair_share_half_life=1h")["policies"]
    assert (worst_waits(plain)[1], worst_waits(decayed)[1]) == (5 + 190, 5 + 90)


def test_a_plug_in(simulate, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    scenario = toml("cpus:12", hungry("batch"), hungry("prod"), until=10, roles={"prod": {"weight": 2}})
    fair, strict = simulate.report(scenario, "--allocator", "priority_allocator:Priority")["policies"]
    assert (column(fair, "started"), column(strict, "started")) == ([4, 8], [0, 12])


def test_more_agents(simulate):
    scenario = toml("cpus:2", work(tasks=4), compare={"name": "bigger", "agents": [{"resources": "cpus:2"}]})
    assert [(it["name"], it["seconds"]) for it in simulate.report(scenario)["policies"]] == [
        ("baseline", 20),
        ("bigger", 10),
    ]


def test_why_work_never_starts(simulate):
    loads = [
        work("a", cpus=5),
        work("b", constraints="rack=r9"),
        work("c", tasks=9, gang=True),
        work("d", cpus=3),
        work("e", resources={"licences": 1}),
    ]
    result = simulate(toml([{"count": 2, "resources": "cpus:4"}], *loads, roles={"d": {"limit": "cpus:2"}}))
    codes = {it["role"]: it["code"] for it in result["never_started"]}
    assert codes == {"a": "too_large", "b": "no_match", "c": "too_many", "d": "limit", "e": "too_large"}


@BOTH_WAYS
def test_work_that_cannot_start_does_not_block_what_can(simulate, offers):
    rows = [f"{number},10,{3 + number / 10}" for number in range(100)]
    (simulate.folder / "t.csv").write_text("\n".join(["submit,duration,cpus", *rows, "200,10,1"]))
    traces = [{"file": "t.csv", "role": "a", "offers": offers}]
    figures = simulate(toml("cpus:8", traces=traces, roles={"a": {"limit": "cpus:2"}}))["cluster"]
    assert (figures["started"], figures["never_started"], figures["wait"]["worst"]) == (1, 100, 0)


def test_a_small_task_gets_what_its_framework_refused_before(simulate):
    (simulate.folder / "t.csv").write_text("submit,duration,cpus\n0,100,3\n1,100,3\n20,10,1\n")
    assert simulate(toml("cpus:4", traces=[{"file": "t.csv", "offers": True}]))["cluster"]["wait"]["median"] == 0


def test_a_seed_repeats_and_workloads_draw_apart(simulate):
    load = work(jobs=50, every={"exponential": 5}, tasks={"uniform": [1, 4]}, duration={"lognormal": 9})
    one = simulate(toml("cpus:64", load))
    assert simulate(toml("cpus:64", load)) == one != simulate(toml("cpus:64", load), "--seed", 2)
    assert simulate(toml("cpus:64", work("b", cpus=[1, 2]), load))["roles"]["a"] == one["roles"]["a"]


@pytest.mark.parametrize(
    ("duration", "mean"),
    [
        ({"exponential": "1m"}, 60),
        ({"uniform": ["1m", "3m"]}, 120),
        ({"normal": 100, "deviation": 10}, 100),
        ({"lognormal": 100, "sigma": 0.5}, 113.3),
        ({"choice": [10, 110], "weights": [3, 1]}, 35),
        ({"exponential": 100, "max": 100}, 63.2),
    ],
)
def test_distributions(tmp_path, duration, mean):
    (file := tmp_path / "s.toml").write_text(toml("cpus:1", work(tasks=20_000, duration=duration)))
    [job] = read_scenario(ScenarioOptions(file=file)).workloads[0].jobs
    assert sum(job.durations) / job.tasks == approx(mean, rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_a_mixed_load_all_runs_and_the_allocator_adds_up(tmp_path, seed):
    drawn = {"jobs": 40, "every": {"exponential": 8}, "duration": {"exponential": 30}, "cpus": {"uniform": [0.5, 3]}}
    loads = [
        work("a/x", tasks=[1, 3], mem={"uniform": [100, 2000]}, **drawn),
        work("a/y", tasks=[2, 4], gang=True, same="rack", **drawn),
        work("b", tasks=3, revocable=True, kill_grace=2, **drawn),
        work("c", offers=True, mem={"uniform": [100, 2000]}, constraints="rack=r1", **drawn),
    ]
    agents = [{"count": 6, "resources": "cpus:6;cpus(a):1;mem:8G", "attributes": {"rack": ["r1", "r2"]}}]
    (file := tmp_path / "s.toml").write_text(toml(agents, *loads, roles={"a": {"guarantee": "cpus:24"}}))
    scenario = read_scenario(ScenarioOptions(file=file, seed=seed))
    simulation = Simulation(scenario.policies[0], scenario.workloads, seed, scenario.until)
    simulation.run(lambda _: simulation.cluster.allocator.check_invariants())
    assert sum(run.tasks for run in simulation.cluster.runs if not run.preempted) == simulation.tasks
    assert not simulation.cluster.allocator.totals().used
