"""What one release has stored, and the next does not accept, stops no other work."""

import pytest

from offerd.model.errors import ConflictError

DAMAGE = [
    (b'"mem":33.0', b'"mem":"a lot"'),
    (b'"mem":33.0', b'"memory":33'),
    (b'"mem":33.0', b'"mem":[33]'),
]


def restart_with(sim, old, new, tables=("settings", "services", "definitions")):
    sim.advance(0.1)
    sim.jobs.process.die()
    for rows in (sim.jobs.disk.tables[name] for name in tables):
        rows.update({key: value.replace(old, new) for key, value in rows.items()})
    sim.until(lambda: sim.jobs.process.alive)


@pytest.mark.parametrize(("old", "new"), DAMAGE)
def test_settings_that_are_no_longer_valid(sim, old, new):
    running, waiting = sim.submit(mem=33, SECONDS=10), sim.submit(mem=33, count=2, max_running=1, SECONDS=10)
    sound = sim.submit(after=[running])
    sim.define(bad={"schedule": "@every 9s", "mem": 33}, good={"schedule": "@every 9s"})
    sim.deploy(mem=33)
    endpoints = sim.settle().endpoints
    restart_with(sim, old, new)

    assert sim.wait(sound).state == "succeeded"
    assert "does not accept the stored settings" in sim.wait(waiting).reason
    assert (len(sim.runs("bad")), len(sim.runs("good"))) == (0, 1)
    with pytest.raises(ConflictError, match="does not accept"):
        sim.core.trigger(sim.caller, "bad")
    service = sim.service()
    assert (service.state, service.endpoints, "does not accept" in service.reason) == ("failing", endpoints, True)
    assert [len(it.next_runs) for it in sim.views.schedules()] == [0, 1]

    sim.deploy(mem=33)
    sim.define(bad={"schedule": "@every 9s", "mem": 33})
    assert sim.settle().updated == 1
    sim.until(lambda: sim.runs("bad"))


@pytest.mark.parametrize("table", ["frameworks", "jobs", "settings", "attempts", "services", "definitions", "history"])
def test_a_row_that_cannot_be_read(sim, table):
    first = sim.submit(count=30)
    sim.submit(after=[first])
    sim.define(a={"schedule": "@every 2s"}, b={"after": ["a"]})
    sim.deploy()
    sim.advance(2.5)
    sim.jobs.process.die()
    rows = sim.jobs.disk.tables[table]
    rows[min(rows)] = b"[nonsense"
    sim.until(lambda: sim.jobs.process.alive)
    sim.advance(10)
    assert sim.wait(sim.submit()).state == "succeeded"
    for job in sim.views.jobs(100).items:
        sim.attempts(job.id)
    sim.define(a={})


def test_a_newer_format_is_refused(sim):
    sim.advance(0.1)
    with pytest.raises(ConflictError, match="Upgrade offerd"):
        restart_with(sim, b"1", b"2", ["format"])
