"""When offers go out, and what filters, suppression, idleness and timeouts do to them."""

import math

import pytest

from allocator.rig import FOREVER, amounts, constraint, declining, launching, offer_constraints, res
from offerd.allocator import Reported
from offerd.model.errors import InvalidError
from offerd.model.resources.algebra import Resources, ShortfallError, to_thousandths
from offerd.model.resources.kinds import CPUS, PORTS
from offerd.model.resources.ranges import Ranges
from offerd.model.resources.text_forms import parse_attributes
from offerd.wire.proto import mesos_pb2 as pb

WHOLE = {"cpus": 4, "mem": 4096}


def test_each_change_is_allocated_without_time_passing(rig):
    agent = rig.agent()
    first = rig.subscribe()
    assert first.offered == WHOLE
    second = rig.subscribe()
    [task] = first.launch("cpus:1;mem:96", refuse=FOREVER)
    assert second.offered == {"cpus": 3, "mem": 4000}
    second.decline()
    rig.end(task)
    assert (agent.offered_by_role(), agent.used_by_role()) == ({"*": agent.total}, {})


def test_a_cluster_at_rest_does_no_work(rig):
    for _ in range(50):
        rig.agent()
    rig.subscribe(then=declining(FOREVER))
    rig.advance(60)
    calls = rig.timeline.steps
    rig.advance(3600)
    assert rig.timeline.steps == calls


def test_a_large_allocation_goes_out_in_slices(rig):
    for _ in range(2000):
        rig.agent(settle=False)
    scheduler = rig.subscribe()
    assert len(scheduler.offers) == 2000
    assert max(map(len, scheduler.events)) <= 500


def test_what_is_freed_goes_out_with_the_answer_to_an_open_offer(rig):
    rig.agent()
    scheduler = rig.subscribe()
    [task] = scheduler.launch("cpus:1")
    rig.advance(5)
    rig.end(task)
    rig.advance(0.9)
    assert scheduler.offered["cpus"] == 3
    scheduler.decline()
    assert [amounts(offer) for offer in scheduler.offers] == [WHOLE]


def two_offers_of_one_agent(rig):
    rig.agent("cpus:2")
    scheduler = rig.subscribe()
    rig.end(*scheduler.launch("cpus:1"))
    rig.advance(1.05)
    assert [amounts(offer) for offer in scheduler.offers] == [{"cpus": 1}] * 2
    return scheduler


def test_two_offers_of_one_agent_can_be_accepted_together(rig):
    assert amounts(*two_offers_of_one_agent(rig).launch("cpus:2")) == {"cpus": 2}


def test_two_offers_of_one_agent_come_back_as_one(rig):
    scheduler = two_offers_of_one_agent(rig)
    scheduler.decline()
    assert [amounts(offer) for offer in scheduler.offers] == [{"cpus": 2}]


@pytest.mark.parametrize(
    ("refuse", "lasts"), [(0, 1), (0.2, 1), (7, 7), (-1, 5), (math.nan, 5), (math.inf, 365 * 86400)]
)
@pytest.mark.parametrize("by_accept", [False, True])
def test_how_long_a_filter_lasts(rig, refuse, lasts, by_accept):
    rig.agent()
    scheduler = rig.subscribe()
    scheduler.launch(refuse=refuse) if by_accept else scheduler.decline(refuse)
    rig.advance(lasts - 0.01)
    assert not scheduler.offers
    rig.advance(0.05)
    assert scheduler.offered == WHOLE


def test_what_a_launch_leaves_returns_at_once_unless_refused(rig):
    rig.agent()
    scheduler = rig.subscribe()
    scheduler.launch("cpus:1")
    assert scheduler.offered["cpus"] == 3
    scheduler.launch("cpus:1", refuse=5)
    assert not scheduler.offers


def test_a_task_that_is_too_large_changes_nothing(rig):
    rig.agent()
    acceptance = rig.allocator.accept(rig.subscribe().offers)
    with pytest.raises(ShortfallError):
        acceptance.take(res("cpus:1;mem:5000"), None)
    assert acceptance.remaining == res("cpus:4;mem:4096")
    acceptance.finish(5)


def test_suppress_and_revive_are_by_role(rig):
    scheduler = rig.subscribe("a", "b")
    scheduler.call("suppress", ["a"])
    rig.agent()
    assert [offer.role for offer in scheduler.offers] == ["b"]
    scheduler.decline()
    scheduler.call("revive", ["a"])
    assert [offer.role for offer in scheduler.offers] == ["a"]
    with pytest.raises(InvalidError, match=r"{ c }"):
        scheduler.call("revive", ["b", "c"])
    assert rig.allocator.role_view("b").filters == 1


def test_a_role_that_is_dropped_loses_its_offers_and_is_charged_until_its_tasks_end(rig):
    rig.agent()
    scheduler = rig.subscribe("a")
    [task] = scheduler.launch("cpus:1")
    scheduler.update("b")
    assert [offer.role for offer in scheduler.rescinds + scheduler.offers] == ["a", "b"]
    assert scheduler.framework.used_by_role() == {"a": res("cpus:1")}
    rig.end(task)
    assert rig.allocator.role_names() == ["b"]


def test_disconnection_rescinds_offers_and_clears_filters(rig):
    rig.agent(), rig.agent()
    scheduler = rig.subscribe()
    scheduler.decline(offers=scheduler.offers[:1])
    scheduler.call("deactivate_framework")
    assert (len(scheduler.rescinds), scheduler.offers) == (1, [])
    scheduler.call("activate_framework")
    assert len(scheduler.offers) == 2


def test_an_agent_can_be_deactivated_changed_and_removed(rig):
    agent, scheduler = rig.agent(), rig.subscribe()
    [task] = scheduler.launch("cpus:3")
    rig.allocator.deactivate_agent(agent)
    rig.allocator.update_agent(agent, total=res("cpus:2;mem:4096"))
    rig.settle()
    assert not scheduler.offers
    rig.allocator.activate_agent(agent)
    rig.settle()
    assert scheduler.offered == {"mem": 4096}
    rig.end(task)
    scheduler.decline()
    scheduler.launch("cpus:2")
    rig.allocator.remove_agent(agent)
    assert (scheduler.tasks, scheduler.offers, rig.allocator.totals().total) == ([], [], {})


def test_a_framework_known_only_from_an_agent_holds_resources_and_gets_no_offers(rig):
    agent, other = rig.agent(settle=False), rig.subscribe("a", suppressed=True)
    recovered = rig.allocator.add_framework(b"\n\x01x")
    rig.allocator.charge(agent, [Reported(recovered, "old", [(res("cpus:1"), None)])])
    other.call("revive")
    assert other.offered["cpus"] == 3
    assert agent.used_by_role() == {"old": res("cpus:1")}
    totals = rig.allocator.totals()
    assert (totals.used, totals.offered["cpus"]) == ({"cpus": 1000}, 3000)


def test_idle_frameworks_cannot_starve_a_busy_one(rig):
    rig.agent()
    busy = rig.subscribe("busy")
    busy.launch("cpus:1", refuse=FOREVER)
    for number in range(20):
        rig.subscribe(f"idle{number}", then=declining())
    for _ in range(15):  # Before they count as idle, and after.
        rig.advance(7.3)
        busy.call("revive")
        assert busy.offered["cpus"] == 3
        busy.decline()


def test_idle_frameworks_take_turns_at_one_offer_an_interval(rig):
    rig.agent()
    idlers = [rig.subscribe(f"idle{number}", then=declining(0)) for number in range(5)]
    rig.advance(11)
    before = [len(it.events) for it in idlers]
    rig.advance(51)
    assert [len(it.events) - count for it, count in zip(idlers, before, strict=True)] == [10] * 5


def test_a_framework_that_never_revives_still_gets_its_share(rig):
    rig.agent("cpus:10")
    sleeper, _ = rig.subscribe("a", then=declining(0)), rig.subscribe("idle", then=declining(0))
    rig.advance(30)
    busy = rig.subscribe("b", then=launching("cpus:1"))
    sleeper.behaviour = lambda offer: launching("cpus:1")(sleeper, offer)
    for _ in range(10):
        rig.advance(1.1)
        rig.end(busy.tasks[0])
    assert (len(sleeper.tasks), len(busy.tasks)) == (5, 5)


def test_reviving_in_a_loop_does_not_spin_the_master(rig):
    def decline_and_revive(scheduler, offer):
        scheduler.decline(0, [offer])
        scheduler.call("revive")

    rig.agent()
    scheduler = rig.subscribe(then=decline_and_revive)
    rig.advance(10)
    assert 100 <= len(scheduler.events) <= 135


def test_a_hoarded_offer_goes_to_a_framework_that_is_ahead(rig):
    rig.agent(), rig.agent()
    hoarder, other = rig.subscribe("a", name="hoarder"), rig.subscribe("b")
    rig.advance(29.9)
    [holder] = other.why()["held_in_offers"]["holders"]
    assert (holder["framework_name"], holder["offers"]) == ("hoarder", 2)
    assert holder["since"] == pytest.approx(rig.clock.time() - 29.9)
    rig.advance(0.2)
    assert (len(hoarder.rescinds), len(other.offers)) == (2, 2)
    rig.agent()
    rig.advance(100)  # It goes last, though it holds nothing, and so contests nothing.
    assert (len(hoarder.offers), len(other.offers)) == (0, 3)
    other.decline(offers=other.offers[:1])
    hoarder.launch("cpus:1")
    assert "goes_last" not in hoarder.why()


@pytest.mark.parametrize("rival", ["behind", "idle", "declined", "suppressed"])
def test_an_offer_that_nobody_ahead_could_take_stays(rig, rival):
    rig.agent()
    other = rig.subscribe("b", then=declining(FOREVER if rival == "declined" else 0), suppressed=rival == "suppressed")
    if rival == "behind":
        other.run(rig.agent("cpus:100;mem:100000", settle=False), "cpus:100;mem:100000")
    rig.advance(20 if rival == "idle" else 0)
    hoarder = rig.subscribe("a")
    rig.advance(300)
    assert (hoarder.offered, hoarder.rescinds) == (WHOLE, [])


@pytest.mark.parametrize(
    ("pause", "place", "keeps"), [(0.5, 0, True), (5, 0, False), (0.5, -1, False)], ids=["busy", "slow", "newest first"]
)
def test_a_framework_that_works_through_its_offers_keeps_the_rest(rig, pause, place, keeps):
    for _ in range(120):
        rig.agent("cpus:1")
    holder = rig.subscribe("a")
    rig.subscribe("b", then=launching("cpus:1"))
    for _ in range(int(35 / pause)):
        rig.advance(pause)
        if holder.offers:
            holder.launch("cpus:1", offers=[holder.offers[place]])
    assert bool(holder.rescinds) != keeps
    rig.advance(32)
    assert holder.rescinds


def test_a_rival_with_many_unanswered_offers_contests_none(rig):
    for _ in range(100):
        rig.agent("cpus:1")
    rival = rig.subscribe("b")
    rival.call("suppress")
    holder = rig.subscribe("a")
    rig.agent("cpus:1000")
    rival.call("revive")
    rig.advance(100)
    assert not holder.rescinds
    rival.launch("cpus:1", offers=rival.offers[:1])
    rig.advance(5)
    assert holder.rescinds


def test_an_old_offer_is_contested_as_soon_as_a_rival_comes(rig):
    rig.agent()
    rig.subscribe("a")
    rig.advance(500)
    assert rig.subscribe("b").offered == WHOLE


def test_offer_timeout_rescinds_whoever_waits(new_rig):
    rig = new_rig(offer_timeout=45)
    rig.agent()
    scheduler = rig.subscribe()
    rig.advance(44.9)
    assert not scheduler.rescinds
    rig.advance(0.2)
    assert (len(scheduler.rescinds), len(scheduler.events)) == (1, 2)


def test_a_framework_may_set_its_own_minimum(new_rig):
    rig = new_rig(min_allocatable=[{"cpus": 2000, "mem": 1000}, {"ports": 3000}])
    agents = [rig.agent(it) for it in ("cpus:1;mem:9", "cpus:2;mem:1", "ports:[1-3]", "ports:[1-2]", "disk:5")]
    assert [offer.agent for offer in rig.subscribe().offers] == agents[1:3]
    assert [offer.agent for offer in rig.subscribe(minimum=[{"disk": 5}]).offers] == agents[4:]
    assert len(rig.subscribe(minimum=[]).offers) == 2
    with pytest.raises(InvalidError, match="at least one quantity"):
        rig.subscribe(minimum=[{}])


def test_gpu_and_remote_agents_need_a_capability(new_rig):
    rig = new_rig(region="home")
    home, away, gpu = rig.agent(region="home"), rig.agent(region="away"), rig.agent("cpus:1;gpus:1")
    for able, agent in [([], home), (["REGION_AWARE"], away), (["GPU_RESOURCES"], gpu)]:
        assert [offer.agent for offer in rig.subscribe(able=able).offers] == [agent]
    unfiltered = new_rig(filter_gpu_resources=False)
    unfiltered.agent("cpus:1;gpus:1")
    assert unfiltered.subscribe().offered == {"cpus": 1, "gpus": 1}


def test_offer_constraints_follow_changes_of_agent_and_framework(rig):
    agents = [rig.agent(attributes=f"rack:r{number}") for number in range(3)]
    scheduler = rig.subscribe("web", constraints=offer_constraints("web", [constraint("rack", value="r1")]))
    assert [offer.agent for offer in scheduler.offers] == [agents[1]]
    rig.allocator.update_agent(agents[0], info=pb.AgentInfo(hostname="h", attributes=parse_attributes("rack:r1")))
    rig.settle()
    assert len(scheduler.offers) == 2
    scheduler.update("web")
    assert len(scheduler.offers) == 3


def test_tenths_of_a_cpu_return_exactly(rig):
    agent, scheduler = rig.agent("cpus:0.3"), rig.subscribe()
    tenth = res("cpus:0.1")
    for _ in range(10_000):
        [task] = scheduler.launch(tenth, refuse=FOREVER)
        rig.end(task)
    assert agent.offered_by_role() == {"*": agent.total}
    scheduler.launch(Resources({CPUS: to_thousandths(0.1 + 0.2)}))
    assert rig.allocator.totals().used == {"cpus": 300}


def test_scattered_ports_merge_back_into_one_range(rig):
    agent, scheduler = rig.agent("cpus:1;ports:[31000-32000]"), rig.subscribe()
    ports = rig.random.sample(range(31000, 32001), 500)
    tasks = scheduler.launch(*(Resources({}, {PORTS: Ranges.of([(it, it)])}) for it in ports), refuse=FOREVER)
    edges = agent.free.members[PORTS].edges
    assert list(edges) == sorted(set(edges))
    assert set(scheduler.framework.used_by_role()["*"].members[PORTS]) == set(ports)
    rig.end(*tasks)
    assert agent.offered_by_role()["*"].members[PORTS].spans() == [(31000, 32000)]


def test_a_framework_is_withdrawn_in_steps(rig):
    for _ in range(40):
        rig.agent()
    leaving = rig.subscribe()
    for offer in leaving.offers[:20]:
        rig.allocator.decline(offer, FOREVER)
    heir, held = rig.subscribe(), [20]
    for _ in rig.allocator.deactivate_framework_in_steps(leaving.framework):
        rig.settle()
        held.append(len(leaving.offers))
    assert held[:21] == list(range(20, -1, -1))
    assert len(heir.offers) == 40
    heir.decline()
    rig.allocator.deactivate_framework(heir.framework)
    rig.allocator.activate_framework(leaving.framework)
    rig.advance(2)
    assert len(leaving.offers) == 40


def test_filters_are_bounded_also_where_frameworks_refuse_the_same(rig):
    agent = rig.agent("cpus:4;ports:[1-100]")
    bystander = rig.subscribe("other", suppressed=True)
    task = bystander.run(agent, "ports:[100-100]")
    for role in "ab":
        rig.subscribe(role, then=declining(FOREVER))
    for port in range(1, 61):
        rig.allocator.release(task)
        task = bystander.run(agent, f"ports:[{port}-{port}]")
        rig.advance(3)
    assert [rig.allocator.role_view(role).filters for role in "ab"] == [16, 16]


@pytest.mark.parametrize("own", [False, True])
def test_a_minimum_of_zero_brings_no_empty_offer(new_rig, own):
    rig = new_rig() if own else new_rig(min_allocatable=[{"cpus": 0}])
    rig.agent("cpus:1")
    rig.quota(batch=("", "cpus:0"))
    scheduler = rig.subscribe("batch", minimum=[{"cpus": 0}] if own else None)
    assert not scheduler.offers
    rig.agent("disk:1")
    assert scheduler.offered == {"disk": 1}
