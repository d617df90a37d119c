"""What one release has stored, and the next does not accept, stops no other work."""

import pytest

from offerd.model.errors import ConflictError

DAMAGE = [
    (b'"mem":33.0', b'"mem":"a lot"'),
    (b'"mem":33.0', b'"memory":33'),
    (b'"mem":33.0', b'"mem":[33]'),
]


def restart_with(cluster, old, new, tables=("settings", "services", "definitions")):
    cluster.advance(0.1)
    cluster.jobs.process.die()
    for rows in (cluster.jobs.disk.tables[name] for name in tables):
        rows.update({key: value.replace(old, new) for key, value in rows.items()})
    cluster.until(lambda: cluster.jobs.process.alive)


@pytest.mark.parametrize(("old", "new"), DAMAGE)
def test_settings_that_are_no_longer_valid(cluster, old, new):
    running, waiting = cluster.submit(mem=33, SECONDS=10), cluster.submit(mem=33, count=2, max_running=1, SECONDS=10)
    sound = cluster.submit(after=[running])
    cluster.define(bad={"schedule": "@every 9s", "mem": 33}, good={"schedule": "@every 9s"})
    cluster.deploy(mem=33)
    endpoints = cluster.settle().endpoints
    restart_with(cluster, old, new)

    assert cluster.wait(sound).state == "succeeded"
    assert "does not accept the stored settings" in cluster.wait(waiting).reason
    assert (len(cluster.runs("bad")), len(cluster.runs("good"))) == (0, 1)
    with pytest.raises(ConflictError, match="does not accept"):
        cluster.core.trigger(cluster.caller, "bad")
    service = cluster.service()
    assert (service.state, service.endpoints, "does not accept" in service.reason) == ("failing", endpoints, True)
    assert [len(it.next_runs) for it in cluster.views.schedules()] == [0, 1]

    cluster.deploy(mem=33)
    cluster.define(bad={"schedule": "@every 9s", "mem": 33})
    assert cluster.settle().updated == 1
    cluster.until(lambda: cluster.runs("bad"))


@pytest.mark.parametrize("table", ["frameworks", "jobs", "settings", "attempts", "services", "definitions", "history"])
def test_a_row_that_cannot_be_read(cluster, table):
    first = cluster.submit(count=30)
    cluster.submit(after=[first])
    cluster.define(a={"schedule": "@every 2s"}, b={"after": ["a"]})
    cluster.deploy()
    cluster.advance(2.5)
    cluster.jobs.process.die()
    rows = cluster.jobs.disk.tables[table]
    rows[min(rows)] = b"[nonsense"
    cluster.until(lambda: cluster.jobs.process.alive)
    cluster.advance(10)
    assert cluster.wait(cluster.submit()).state == "succeeded"
    for job in cluster.views.jobs(100).items:
        cluster.attempts(job.id)
    cluster.define(a={})


def test_a_newer_format_is_refused(cluster):
    cluster.advance(0.1)
    with pytest.raises(ConflictError, match="Upgrade offerd"):
        restart_with(cluster, b"1", b"2", ["format"])
