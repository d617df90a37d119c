"""The operator's commands, in this process, on one cluster. Under `interop` they also run on the real Mesos."""

import contextlib
import json
import socket
from types import SimpleNamespace

import pytest

from harness.cluster import MESOS, OFFERD, Cluster
from harness.waiting import becomes
from offerd import __version__
from offerd.cli import main
from offerd.cli.exits import Exit

from .support import give_back_all_offers

LOG = "line\n" * 30_000  # More than Mesos gives in one read.
HOSTILE = "\x1b[2J[bold]x\n\u202e$(y)"


@pytest.fixture(
    scope="module", params=[OFFERD, pytest.param(MESOS, marks=pytest.mark.interop)], ids=["offerd", "mesos"]
)
def shared(request, tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("shared"), request.param)) as cluster:
        cluster.is_mesos = request.param is MESOS
        cluster.one = cluster.add_agent(hostname="node-one.localhost", attributes="rack:r1;level:3")
        cluster.two = cluster.add_agent("cpus:2;cpus(db):1;mem:2048;disk:4096", hostname="node-two.localhost")
        cluster.site = cluster.subscribe("eng/web", name="site")
        for name in ("web.1", "web.2"):
            cluster.site.run(
                cluster.one, name, executor=cluster.site.executor(name), cpus=1, mem=1536, write={"stdout": LOG}
            )
        odd = cluster.site.task(cluster.one, "odd", cpus=0.5, states=["TASK_RUNNING", "TASK_FAILED"])
        cluster.site.launch(cluster.one, odd | {"name": HOSTILE})
        cluster.site.update("odd", state="TASK_FAILED")
        give_back_all_offers(cluster, cluster.site)
        yield cluster


@pytest.fixture
def offerd(shared, capfd, monkeypatch):
    monkeypatch.setenv("OFFERD_MASTER", shared.master.address)

    def run(line, *more, code=0):
        try:
            status = main([*line.split(), *more])
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        assert status == code, err
        rows = [line.split() for line in out.splitlines()[1:]]
        return SimpleNamespace(out=out, err=err, rows=rows, json=json.loads(out) if "--json" in line else None)

    return run


def test_ps_lists_filters_and_pages(offerd, shared):
    listed = offerd("ps").rows
    assert [row[:-1] for row in listed] == [
        [name, name, "running", "site", "eng/web", "node-one.localhost", "1", "1.5G"] for name in ("web.2", "web.1")
    ]
    assert offerd("ps -aq").out == "web.2\nweb.1\nodd\n"
    assert offerd("ps -q --state=FAILED,lost").out == "odd\n"
    assert offerd("ps -q --search=EB.1 --framework=si --agent=node-o --role=eng").out == "web.1\n"
    assert offerd("ps --json --agent=node-t").json == offerd("ps --json --role=en").json == []
    cut = offerd("ps --limit=1")
    assert (len(cut.rows), "1 of 2 tasks" in cut.err) == (1, True)


def test_one_task_has_its_history(offerd, shared):
    assert [row[2] for row in offerd("ps od").rows[-2:]] == ["running", "failed"]
    task = offerd("ps od --json").json
    assert (task["name"], task["agent_id"], task["resources"]) == (HOSTILE, shared.one.id, {"cpus": 0.5, "mem": 128})


def test_a_name_stays_text(offerd):
    for shown in (offerd("ps -a").out, offerd("ps odd").out):
        assert r"\x1b[2J[bold]x\n\u202e$(y)" in shown
        assert all(map(str.isprintable, shown.splitlines()))


def test_agents_and_frameworks(offerd, shared):
    version = "-" if shared.is_mesos else __version__
    assert offerd("agents").rows == [
        ["node-one.localhost", shared.one.id, "active", "2/4", "3G/4G", "0/4G", "2", version, "rack:r1;level:3"],
        ["node-two.localhost", shared.two.id, "active", "0/3", "0/2G", "0/4G", "0", version, "-"],
    ]
    assert offerd("agents -q --search rack:r1").out == shared.one.id + "\n"
    assert offerd("agents", shared.two.id).rows[-1] == ["db", "cpus:1", "-"]
    [row] = offerd("frameworks").rows
    assert row[:4] + row[5:8] == [shared.site.id, "site", "active", "eng/web", "2", "cpus:2;mem:3G", "50%"]
    assert "2 running, 1 failed" in offerd("frameworks s").out
    assert offerd("agents S1 -q").out == shared.two.id + "\n"
    assert offerd("frameworks 0000 --json").json["id"] == shared.site.id


def test_roles_are_a_tree(offerd):
    offerd("weights eng/batch/night=2.5")
    assert offerd("quota eng --limit cpus:5;mem:5.5G --json").json == {
        "eng": {"guarantees": {}, "limits": {"cpus": 5, "mem": 5632}}
    }
    assert offerd("roles eng").out == (
        "ROLE                   WEIGHT  GUARANTEE  LIMIT            USE            SHARE\n"
        "eng                    1       -          cpus:5;mem:5.5G  cpus:2;mem:3G  50%\n"
        "├─ eng/batch           1       -          -                -              0%\n"
        "│  └─ eng/batch/night  2.5     -          -                -              0%\n"
        "└─ eng/web             1       -          -                cpus:2;mem:3G  50%\n"
    )
    assert offerd("quota eng --remove --json").json == {}


def test_logs_of_a_task_by_its_prefix(offerd):
    assert offerd("logs web.1 --framework sit").out == LOG


def test_reservations_and_volumes(offerd):
    static = ["node-two.localhost", "db", "static", "-", "cpus:1", "none", "-"]
    dynamic = ["node-two.localhost", "db", "dynamic", "-"]
    assert offerd("reserve node-t db cpus:0.5 disk:2G").rows == [static, [*dynamic, "cpus:0.5;disk:2G", "none", "-"]]
    assert "does not contain" in offerd("reserve node-t db cpus:9", code=Exit.REFUSED).err
    assert "Reserve more" in offerd("volumes node-t --create v --role db --size 3G", code=Exit.REFUSED).err
    assert offerd("volumes node-t --create v --role db --size 1G").rows == [
        ["node-two.localhost", "db", "v", "1G", "data", "no", "-"]
    ]
    assert "only this" in offerd("unreserve node-t db disk:2G --yes", code=Exit.REFUSED).err
    assert offerd("unreserve node-t db cpus:0.5 disk:512 --yes").rows[1] == [*dynamic, "disk:1.5G", "none", "-"]
    offerd("volumes node-t --destroy v", code=Exit.NOT_CONFIRMED)
    assert offerd("volumes --json").json[0]["size"] == 1024
    assert offerd("volumes node-t --destroy v --yes").rows == []
    assert offerd("unreserve node-t db -y").rows == offerd("reserve").rows == [static]
    assert "--resources" in offerd("unreserve node-t db -y", code=Exit.NOT_FOUND).err


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("ps --state=runing", Exit.USAGE, "running"),
        ("ps --framework=", Exit.USAGE, "empty"),
        ("ps --master=a:b", Exit.USAGE, "host:port"),
        ("reserve node-t db mem:2X", Exit.USAGE, "'2X'"),
        ("reserve node-t cpus:1 mem:1G", Exit.USAGE, "the role"),
        ("ps nothing", Exit.NOT_FOUND, "offerd ps --all"),
        ("drain node-one nowhere --yes", Exit.NOT_FOUND, "offerd agents"),
        ("roles nobody", Exit.NOT_FOUND, "no role"),
        ("ps web", Exit.AMBIGUOUS, "web.2"),
        ("mark-gone node --yes", Exit.AMBIGUOUS, "node-two.localhost"),
        ("quota db --guarantee cpus:100", Exit.REFUSED, "force"),
        ("teardown site", Exit.NOT_CONFIRMED, "kill its 2 tasks"),
        ("drain node-one", Exit.NOT_CONFIRMED, "--yes"),
        ("mark-gone node-one", Exit.NOT_CONFIRMED, "--yes"),
        ("exec nothing true", Exit.OWN_FAILURE, "no task"),
    ],
)
def test_a_failure_has_its_own_code_and_changes_nothing(offerd, line, code, words):
    failed = offerd(line, code=code)
    assert (failed.out, words in failed.err) == ("", True), failed.err
    assert [row[2] for row in offerd("agents").rows] + [row[2] for row in offerd("ps").rows] == [
        *["active"] * 2,
        *["running"] * 2,
    ]


def test_a_master_that_is_not_there_names_the_remedy(offerd):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        failed = offerd(f"ps --master=127.0.0.1:{deaf.getsockname()[1]}", code=Exit.UNREACHABLE)
    assert "connection refused" in failed.err and "offerd local" in failed.err


def test_an_agent_is_not_taken_for_a_master(offerd, shared):
    if shared.is_mesos:
        pytest.skip("this build of Mesos runs a master in each agent's process")
    for command in ("ps", "quota", "volumes"):
        offerd(f"{command} --master={shared.one.address}", code=Exit.REFUSED)


def test_kill(offerd, shared):
    if shared.is_mesos:
        assert "Apache Mesos" in offerd("kill web.1 --yes", code=Exit.UNSUPPORTED).err
        return
    framework = shared.subscribe(name="victim")
    for name in ("v.1", "v.2", "v.3"):
        framework.run(shared.two, name, cpus=0.1)
    offerd("kill v.1", code=Exit.NOT_CONFIRMED)
    offerd("kill v. --yes", code=Exit.AMBIGUOUS)
    assert "Killed task v.1 of 'victim'" in offerd("kill v.1 --yes --grace 2").out
    framework.update("v.1", state="TASK_KILLED")
    assert "has ended already: killed" in offerd("kill v.1").out
    assert "Killed 2 tasks" in offerd("kill --all v. --yes").out
    assert offerd("ps -q").out == "web.2\nweb.1\n"
    framework.call("TEARDOWN")


def test_an_agent_leaves_service_and_returns(offerd, shared):
    def state():
        return offerd("agents node-t --json").json["state"]

    offerd("deactivate node-t")
    assert state() == "deactivated"
    offerd("reactivate node-t")
    framework = shared.subscribe(name="slow", auto_acknowledge=False)
    framework.acknowledge(framework.run(shared.two, "s", cpus=0.1))
    assert "drain goes on" in offerd("drain node-t --yes --grace 1s --timeout 0.3", code=Exit.TIMED_OUT).err
    assert "DRAINING" in offerd("reactivate node-t", code=Exit.REFUSED).err
    framework.acknowledge(framework.update("s", state="TASK_KILLED"))
    assert "Drained node-two" in offerd("drain node-t --yes").out
    assert state() == "drained"
    offerd("reactivate node-t")
    assert state() == "active"

    assert "Tore down" in offerd("teardown slow --yes").out
    assert [row[1:3] for row in offerd("frameworks -a --search slow").rows] == [["slow", "completed"]]
    offerd("drain node-t --mark-gone --yes")
    assert offerd("agents -q").out == shared.one.id + "\n"
    offerd("mark-gone node-o --yes")
    becomes(lambda: offerd("agents -q").out, "")
