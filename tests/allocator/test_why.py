"""Explanations name what stands between a framework and an offer, with numbers."""

import json
import re
from math import inf

import pytest

from allocator.rig import asker, constraint, launching, offer_constraints, request
from offerd.model.errors import NotFoundError


def test_suppressed_inactive_and_without_agents(rig):
    scheduler = rig.subscribe("web")
    assert list(scheduler.why()) == ["no_agents"]
    scheduler.call("suppress")
    assert list(scheduler.why()) == ["suppressed"]
    scheduler.call("deactivate_framework")
    assert list(scheduler.why()) == ["inactive"]


def test_at_an_ancestors_limit(rig):
    rig.agent()
    rig.quota(org=("", "cpus:2"))
    scheduler = rig.subscribe("org/web")
    scheduler.launch("cpus:2")
    limit = scheduler.why()["limit"]
    assert [limit[key] for key in ("role", "at_role", "resource", "limit", "consumed")] == [
        "org/web",
        "org",
        "cpus",
        2,
        2,
    ]


def test_filters_are_counted_with_their_end(rig):
    rig.agent(), rig.agent()
    scheduler = rig.subscribe()
    scheduler.decline(600)
    rig.advance(100)
    refused = scheduler.why()["refused"]
    assert (refused["agents"], refused["until"]) == (2, pytest.approx(rig.clock.time() + 500, abs=0.1))
    assert (refused["deciding"], refused["declines"], refused["largest"]["cpus"]) == (True, 2, 4)
    assert re.search("declined 2 offers in a row.* for 8m20s.*largest offer.*cpus:4;mem:4G", refused["message"])


def test_agents_that_a_framework_may_not_have(rig):
    rig.agent(), rig.agent("cpus:1;gpus:1"), rig.agent(region="away"), rig.agent("cpus(other):1", "rack:r1")
    rig.allocator.deactivate_agent(rig.agent())
    why = rig.subscribe("web", constraints=offer_constraints("web", [constraint("rack", value="r1")])).why()
    assert {code: it["agents"] for code, it in why.items()} == dict.fromkeys(
        ["constraints", "gpu_agent", "remote_agent", "reserved", "agent_inactive"], 1
    )
    assert "rack=r1" in why["constraints"]["message"]


def test_held_back_for_a_guarantee(rig):
    rig.agent("cpus:4")
    rig.quota(prod=("cpus:4", ""))
    assert rig.subscribe("web").why()["guarantee"]["guarantees"] == {"prod": {"cpus": 4}}


def test_behind_other_roles_on_a_full_cluster(rig):
    rig.agent("cpus:4")
    rich = rig.subscribe("rich")
    rich.launch("cpus:4")
    rig.subscribe("poor")
    rig.subscribe("dreamer", suppressed=True).request(request("cpus:99"))
    why = rich.why()
    assert (why["in_use"]["agents"], why["behind"]["share"]) == (1, 1)
    assert why["behind"]["ahead"] == [{"role": "poor", "share": 0}]


@pytest.mark.parametrize(
    ("wish", "code", "numbers", "words"),
    [
        (request("cpus:1;mem:2048"), "too_large", {"needed": 2048, "largest": 1024}, "mem:2G.*mem:1G"),
        (request("cpus:1;fpgas:1"), "too_large", {"resource": "fpgas", "largest": 0}, "fpgas:0"),
        (request("cpus:4;mem:1024"), "too_large", {}, "no one matching agent"),
        (request("cpus:1", constraints=[constraint("rack", value="r9")]), "no_match", {"agents": 2}, "rack=r9"),
        (
            request("cpus:1", count=3, together=True, distinct="hostname"),
            "too_many",
            {"slots": 3, "room": 2},
            "hostname",
        ),
    ],
)
def test_a_request_that_no_agent_could_meet_says_so_at_once(rig, wish, code, numbers, words):
    rig.agent("cpus:2;mem:1024"), rig.agent("cpus:4;mem:512")
    scheduler = rig.subscribe(suppressed=True)
    wish.name = "job"
    scheduler.request(wish)
    [reason] = scheduler.why("job").values()
    assert {"code": code, "request": "job", **numbers}.items() <= reason.items()
    assert re.search(words, reason["message"])
    assert scheduler.why() == {code: reason}


def test_a_gang_beyond_a_limit(rig):
    rig.agent()
    rig.quota(web=("", "cpus:2"))
    scheduler = rig.subscribe("web", suppressed=True)
    scheduler.request(request("cpus:1", count=3, together=True))
    assert scheduler.why()["limit"]["limit"] == 2
    with pytest.raises(NotFoundError):
        scheduler.why("other")


def test_a_role_is_explained_by_the_frameworks_below_it(rig):
    rig.agent()
    rig.subscribe("org/a", name="first"), rig.subscribe("org/b", name="second")
    reasons = json.loads(json.dumps(rig.allocator.why_role("org")))["reasons"]
    assert {("first", "has_offers"), ("second", "held_in_offers")} <= {
        (it["framework_name"], it["code"]) for it in reasons
    }
    assert rig.allocator.why_role("nobody")["reasons"][0]["code"] == "no_frameworks"


def deciding(scheduler):
    first, *others = scheduler.why().values()
    assert first["deciding"] and first["remedy"] and not any("deciding" in it for it in others)
    return first


def running(rig, scheduler, agent, resources, time_limit=inf):
    task = scheduler.run(agent, resources, time_limit=time_limit)
    rig.settle()
    return task


def test_a_limit_decides_alone_and_ends_with_the_roles_own_tasks(rig):
    agent = rig.agent("cpus:16;mem:8192")
    rig.quota(org=("", "mem:3072"))
    scheduler = rig.subscribe("org/web", suppressed=True)
    for seconds in (900, 300, 600):
        running(rig, scheduler, agent, "cpus:1;mem:1024", seconds)
    scheduler.request(request("cpus:1;mem:2048"))
    rig.advance(120)
    first = deciding(scheduler)
    assert list(scheduler.why()) == ["limit", "waiting"]
    assert (
        first["message"]
        == "Role 'org', which includes 'org/web', is limited to mem:3G and has mem:3G. It needs mem:2G more."
    )
    assert first["remedy"].endswith("offerd quota org --limit mem:5G")
    assert first["outlook"] == "It has waited for 2m, and should start in about 8m."
    assert (first["waited"], first["expected_start"]) == pytest.approx((120, rig.clock.time() + 480), abs=0.1)
    assert [(it.role, it.resource) for it in rig.allocator.role_view("org/web").held_by] == [("org", "mem")]


def test_a_gang_starts_when_the_last_task_in_its_way_ends(rig):
    other, gang = rig.subscribe("a", suppressed=True), rig.subscribe("b", suppressed=True)
    for seconds in (60, 600, inf):
        running(rig, other, rig.agent(), "cpus:4", seconds)
    gang.request(request("cpus:4", count=2, together=True))
    assert deciding(gang)["expected_start"] == pytest.approx(rig.clock.time() + 600, abs=0.1)
    gang.request(request("cpus:4", count=3, together=True))
    rig.advance(30)
    assert deciding(gang)["expected_start"] is None
    assert gang.why()["no_end"]["frameworks"][0]["framework_name"] == other.framework.name


def test_tasks_without_a_limit_are_judged_by_those_that_have_ended(rig):
    agent, other, waiting = rig.agent(), rig.subscribe("a", suppressed=True), rig.subscribe("b", suppressed=True)
    for _ in range(5):
        task = running(rig, other, agent, "cpus:4")
        rig.advance(100)
        rig.end(task)
    running(rig, other, agent, "cpus:4")
    waiting.request(request("cpus:4"))
    rig.advance(40)
    assert deciding(waiting)["expected_start"] == pytest.approx(rig.clock.time() + 60, abs=1)


def test_a_higher_priority_in_the_role_decides_and_may_put_the_start_off(rig):
    low, high = (rig.subscribe("a", suppressed=True, name=name) for name in ("low", "high"))
    running(rig, low, rig.agent(), "cpus:4", 60)
    low.request(request("cpus:4"))
    high.request(request("cpus:4", priority=5))
    first = deciding(low)
    assert (first["code"], first["ahead"][0]["framework_name"]) == ("queued", "high")
    assert first["outlook"].endswith("in about 1m, or later if others go first.")
    assert deciding(high)["code"] in ("in_use", "gathering")


def test_an_idle_guarantee_names_the_way_to_borrow_it(rig):
    rig.agent("cpus:4")
    rig.quota(prod=("cpus:3", ""))
    (scheduler := rig.subscribe("web", suppressed=True)).request(request("cpus:2"))
    first = deciding(scheduler)
    assert (first["code"], first["expected_start"], "--preemptible" in first["remedy"]) == ("guarantee", None, True)


@pytest.mark.parametrize("wish", [request("cpus:4"), request("cpus:4", count=2, together=True)])
def test_a_service_in_the_way_decides_although_other_tasks_run_beside_it(rig, wish):
    web = rig.subscribe("web", name="web", suppressed=True)
    web.run(rig.agent("cpus:4"), "cpus:1", age=86400)
    rig.agent("cpus:4" if wish.together else "cpus:2")
    large = asker(rig, wish, role="large")
    small = asker(rig, request("cpus:1", count=1000), then=launching("cpus:1", per_offer=4))
    rig.advance(50)
    first = next(iter(large.why().values()))
    assert (first["code"], [it["framework_name"] for it in first["frameworks"]]) == ("no_end", ["web"])
    assert not wish.together or "behind" not in small.why()


def test_work_that_waits_for_other_agents_is_not_said_to_come_first(rig):
    for rack in "ab":
        rig.subscribe("first", suppressed=True).run(rig.agent("cpus:4", f"rack:{rack}"), "cpus:4", time_limit=300)
    asker(rig, request("cpus:4", priority=3, constraints=[constraint("rack", value="b")]))
    waiting = asker(rig, request("cpus:2", constraints=[constraint("rack", value="a")]))
    assert list(waiting.why()) == ["in_use", "waiting"]
