"""Reservations, refinements, volumes, and an agent's own revocable resources."""

import pytest

from allocator.rig import FOREVER, res, reserve, revocable
from offerd.model.errors import ConflictError
from offerd.model.resources.algebra import Resources
from offerd.model.resources.kinds import kind_of
from offerd.model.resources.operations import Conversion


def create(size, role="db", shared=False):
    disk = res(f"disk({role}):{size}")
    message = disk.kinds()[0].message()
    message.disk.persistence.id, message.disk.volume.container_path, message.disk.volume.mode = "v", "data", 1
    if shared:
        message.shared.SetInParent()
    return Conversion(disk, Resources({kind_of(message, size * 1000): size * 1000}))


def operate(scheduler, conversion, refuse=0):
    acceptance = scheduler.allocator.accept(scheduler.offers)
    try:
        acceptance.convert(conversion)
    finally:
        acceptance.finish(refuse)
        scheduler.rig.settle()


def test_a_role_gets_its_reservation_with_the_unreserved_and_others_do_not(rig):
    rig.agent("cpus:1;cpus(web):1")
    other = rig.subscribe("other")
    assert other.offered == {"cpus": 1}
    other.decline()
    web = rig.subscribe("web")
    assert [offer.resources for offer in web.offers] == [res("cpus:1;cpus(web):1")]
    web.launch("cpus:1;cpus(web):1")


def test_a_child_gets_its_parents_reservation_but_not_its_siblings(rig):
    rig.agent("cpus:1;cpus(eng):2;cpus(eng/ops):4")
    assert rig.subscribe("eng/web").offers[0].resources == res("cpus:1;cpus(eng):2")


def test_a_refined_reservation_needs_the_capability(rig):
    agent = rig.agent("cpus(eng):4")
    able = rig.subscribe("eng/web", able=["RESERVATION_REFINEMENT"])
    operate(able, reserve("cpus(eng):1", "eng/web"), FOREVER)
    assert rig.allocator.role_view("eng/web").reserved == {"cpus": 1000}
    assert rig.subscribe("eng/web").offered == {"cpus": 3}
    assert agent.total.quantities == {"cpus": 4000}


def test_a_reservation_outlives_its_framework(rig):
    rig.agent()
    scheduler = rig.subscribe("db")
    operate(scheduler, reserve("cpus:3", "db"))
    scheduler.call("remove_framework")
    assert rig.allocator.role_names() == ["db"]
    assert rig.subscribe("web").offered["cpus"] == 1


def test_an_operator_rescinds_only_the_offers_in_the_way(rig):
    agent = rig.agent("cpus:4;cpus(db):1")
    web, db = rig.subscribe("web"), rig.subscribe("db")
    web.launch("cpus:1")
    rig.advance(1.1)
    with pytest.raises(ConflictError):
        rig.allocator.convert(agent, reserve("cpus:4", "db"))
    assert not web.rescinds
    rig.allocator.convert(agent, conversion := reserve("cpus:2", "db"))
    rig.advance(1.1)
    assert (len(web.rescinds), len(db.rescinds), db.offered["cpus"] + web.offered.get("cpus", 0)) == (1, 0, 4)
    assert conversion.converted in agent.total


def test_a_volume_is_offered_only_while_no_task_has_it(rig):
    rig.agent("cpus:4;disk(db):100")
    scheduler, creation = rig.subscribe("db"), create(60)
    operate(scheduler, creation)
    [task] = scheduler.launch(creation.converted)
    assert scheduler.offered == {"cpus": 4, "disk": 40}
    scheduler.decline()
    rig.end(task)
    assert creation.converted in scheduler.offers[0].resources


def test_a_shared_volume_is_offered_while_in_use_and_cannot_be_destroyed_then(rig):
    agent = rig.agent("cpus:4;disk(db):100")
    first, creation = rig.subscribe("db", able=["SHARED_RESOURCES"]), create(60, shared=True)
    volume, destruction = creation.converted, Conversion(creation.converted, creation.consumed)
    operate(first, creation)
    tasks = first.launch(volume + res("cpus:1"), volume + res("cpus:1"), refuse=FOREVER)
    unable = rig.subscribe("db")
    assert unable.offered == {"cpus": 2, "disk": 40}
    unable.decline()
    second = rig.subscribe("db", able=["SHARED_RESOURCES"])
    assert volume in second.offers[0].resources
    with pytest.raises(ConflictError, match="in use"):
        rig.allocator.convert(agent, destruction)
    rig.end(*tasks)
    rig.allocator.convert(agent, destruction)
    assert (len(second.rescinds), agent.total) == (1, res("cpus:4;disk(db):100"))


def test_an_agents_own_revocable_resources_need_the_capability_and_no_quota(rig):
    rig.quota(force=True, batch=("", "cpus:0"))
    rig.agent(res("cpus:2") + revocable("cpus:3"))
    assert rig.subscribe("web").offered == {"cpus": 2}
    batch = rig.subscribe("batch", able=["REVOCABLE_RESOURCES"])
    batch.launch(revocable("cpus:3"))
    totals = rig.allocator.totals()
    assert totals.revocable_total == totals.revocable_used == {"cpus": 3000}
