"""The JSON under /offerd/, and sandboxes through the master."""

import json
import re
from pathlib import Path
from urllib.parse import urlencode

import pytest

from access.people import ADMIN, ALICE, MALLORY
from harness import messages as m
from harness.cluster import MESOS
from harness.messages import Like

from .site import AGENT_LOGIN, BATCH, MARKUP, SECRET, TIGHT_MARKUP

JOBS = {f"job-{n}" for n in range(BATCH)}


def listed(site, kind, user=ADMIN, key="id", **query):
    return [row[key] for row in site.master.as_user(user).get(f"/offerd/{kind}", **query)[kind]]


def file(master, verb, user=None, login=None, **query):
    form = urlencode(login or {}).encode()
    return master.as_user(user).request("POST", f"/offerd/sandbox/{verb}?{urlencode(query)}", form)


def of_server(site, verb, user=ADMIN, login=AGENT_LOGIN, **query):
    return file(site.master, verb, user, login, id="server<b>", **query)


def test_tasks_are_listed_live_first_and_then_by_their_end(site):
    whole = site.master.get("/offerd/tasks")
    assert whole["total"] == BATCH + 2
    assert [whole["tasks"][0]["id"], whole["tasks"][-1]["id"]] == ["server<b>", "crash"]
    pages = [task for offset in range(0, 24, 4) for task in listed(site, "tasks", offset=offset, limit=4)]
    assert pages == [task["id"] for task in whole["tasks"]]
    assert site.master.get("/offerd/tasks", limit=0) == {
        "total": BATCH + 2,
        "dropped": 0,
        "dropped_failures": 0,
        "tasks": [],
    }


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"state": "active"}, {"server<b>"}),
        ({"state": "ended"}, JOBS | {"crash"}),
        ({"state": "TASK_FAILED, Running"}, {"crash", "server<b>"}),
        ({"role": "eng"}, {"crash", "server<b>"}),
        ({"role": "en"}, set()),
        ({"agent": "elsewhere"}, set()),
        ({"search": " STEP 16"}, {"job-16"}),
        ({"search": "überL"}, {"crash"}),
        ({"search": "cpus"}, set()),
        ({"match": "job-1"}, {"job-1"}),
        ({"match": "step 1"}, {"job-1"}),
        ({"match": "job"}, JOBS),
        ({"match": "s"}, {"server<b>"}),
        ({"match": "ob"}, set()),
        ({"match": "s", "state": "ended"}, JOBS),
    ],
)
def test_filters_of_tasks(site, query, expected):
    assert set(listed(site, "tasks", **query)) == expected


def test_tasks_by_their_owners(site):
    assert set(listed(site, "tasks", framework=site.batch.id)) == JOBS
    assert len(listed(site, "tasks", agent=site.agent.id)) == BATCH + 2


def test_one_task(site):
    task = site.master.get("/offerd/task", framework=site.web.id, id="crash")
    assert task == Like({"state": "TASK_FAILED", "resources": {"cpus": 0.1, "mem": 32}, "hostname": "agent1.localhost"})
    assert task["statuses"][-1] == Like({"state": "TASK_FAILED", "source": "SOURCE_EXECUTOR", "time": task["updated"]})
    assert "status 3" in task["message"]
    assert task["sandbox"].endswith(f"/executors/crash/runs/{task['container_id']['value']}")


def test_agents(site):
    (agent,) = site.master.get("/offerd/agents", search=f"RACK:{TIGHT_MARKUP}", sort="cpus", state="active")["agents"]
    assert agent == Like({"id": site.agent.id, "used": {"cpus": 0.1}, "total": {"disk": 150}, "tasks": 1})
    assert listed(site, "agents", match="agent1") == [site.agent.id]
    assert listed(site, "agents", state="draining") == listed(site, "agents", match="localhost") == []
    (cell,) = site.master.get("/offerd/agent-map", resource="mem", group="rack")["agents"]
    assert cell[:6] == [site.agent.id, "agent1.localhost", "active", TIGHT_MARKUP, 4096, 32]


def test_frameworks_with_their_offers_and_requests(site):
    assert listed(site, "frameworks") == [site.batch.id, site.web.id]
    assert listed(site, "frameworks", role="eng") == listed(site, "frameworks", match="web") == [site.web.id]
    web = site.master.get("/offerd/framework", id=site.web.id)
    assert web == Like({"tasks": {"TASK_RUNNING": 1, "TASK_FAILED": 1}, "share": 0.025, "requests": 1, "offers": 0})
    assert set(listed(site, "offers", key="framework_id")) == {site.batch.id}
    assert listed(site, "offers", role="eng") == []
    (request,) = site.master.get("/offerd/requests")["requests"]
    assert request == Like({"name": MARKUP, "missing": 1, "reasons": [{"code": "no_match"}]})


def test_roles_come_depth_first(site):
    rows = site.master.get("/offerd/roles")["roles"]
    assert [it["name"] for it in rows] == ["eng", f"eng/{TIGHT_MARKUP}", "eng-x", "lab", "vault"]
    assert rows[0] == Like({"guarantee": {"cpus": 1}, "limit": {"cpus": 3}, "used": {"cpus": 0.1}, "share": 0.025})
    assert rows[2]["weight"] == 2.5


def test_acls_hide_frameworks_tasks_roles_and_quota(site):
    alice = site.master.as_user(ALICE)
    assert set(listed(site, "tasks", ALICE)) == JOBS - {"job-0"}
    assert listed(site, "frameworks", ALICE) == [site.batch.id]
    assert [it["guarantee"] for it in alice.get("/offerd/roles", role="eng")["roles"]] == [{}, {}]
    assert alice.get("/offerd/overview") == Like({"frameworks": {"active": 1}, "requests": 0})
    for path in ("task?id=crash", "task?id=job-0", f"framework?id={site.web.id}", "sandbox/browse?id=job-0"):
        assert alice.request("GET", f"/offerd/{path}").status == 404
    assert site.master.get("/offerd/agent", id=site.agent.id)["reserved"] == {"vault": {"disk": 50}}
    assert alice.get("/offerd/agent", id=site.agent.id) == Like({"total": {"disk": 100}})
    for path in ("roles", "agents", "agent-map", f"agent?id={site.agent.id}", "offers", "requests", "overview"):
        text = alice.request("GET", f"/offerd/{path}").body.decode()
        assert not re.search(f"vault|{site.web.id}", text), path


def test_a_secret_does_not_show(site):
    text = json.dumps([site.master.get("/offerd/task", id="server<b>"), site.master.get("/offerd/tasks")])
    assert SECRET not in text
    assert m.encode(SECRET.encode()) not in text


@pytest.mark.parametrize(
    ("path", "status", "text"),
    [
        ("/offerd/tasks?state=sleepy", 400, "Choose from: active, ended"),
        ("/offerd/tasks?limit=-1", 400, "'limit' must be a whole number"),
        ("/offerd/agents?sort=size", 400, "Choose from: hostname, state, tasks, cpus"),
        ("/offerd/history?seconds=nan", 400, "'seconds' must be"),
        ("/offerd/task", 400, "Missing 'id'"),
        ("/offerd/agent?id=none", 404, "no agent 'none'"),
        ("/offerd/web/../__init__.py", 404, "No file"),
        ("/nothing", 404, "No endpoint"),
    ],
)
def test_bad_questions(site, path, status, text):
    answer = site.master.request("GET", path)
    assert answer.status == status
    assert text in answer.body.decode()


def test_the_page_is_open_to_all_under_a_strict_policy(site):
    page = site.master.as_user(None).request("GET", "/")
    assert page.status == 200
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]


def test_files_come_whole_and_never_as_a_page(site):
    assert of_server(site, "download", path="big").body == (site.sandbox / "big").read_bytes()
    part = of_server(site, "read", path="big", offset=2, length=4)
    assert (part.body, int(part.headers["Offerd-File-Size"])) == (b"2\n3\n", (site.sandbox / "big").stat().st_size)
    assert of_server(site, "browse", path="a <i>").json() == Like({"total": 1, "files": [{"name": "ü.html"}]})
    for verb in ("read", "download"):
        headers = of_server(site, verb, path="a <i>/ü.html").headers
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")
        assert headers["Content-Disposition"].startswith("attachment")
        assert "sandbox" in headers["Content-Security-Policy"]


@pytest.mark.parametrize("verb", ["browse", "read", "download"])
def test_the_master_lends_nobody_its_rights(site, verb):
    """The agent would admit the master's own user without credentials."""
    for login in ({}, AGENT_LOGIN | {"agent_secret": "wrong"}):
        refusal = of_server(site, verb, login=login, path="stdout")
        assert (refusal.status, refusal.headers["Offerd-Agent-Login"]) == (403, "needed")
    assert b"access_sandboxes" in of_server(site, verb, MALLORY, path="stdout").body
    assert of_server(site, verb, None, path="stdout").status == 401
    statuses = [of_server(site, verb, path=it).status for it in ("../../../crash/runs/latest/stderr", "out", "none")]
    assert statuses == [400, 400, 404]


def test_the_manual_lists_what_is_there(site):
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "listings.md").read_text()
    ids = {"task": "crash", "agent": site.agent.id, "framework": site.web.id}
    names = re.findall(r"^\| `/offerd/([a-z-]+)` ", manual, re.MULTILINE)
    assert len(names) == 13
    for name in names:
        assert site.master.get(f"/offerd/{name}", id=ids.get(name, ""))
    (example,) = re.findall(r"curl '[^']*?(/offerd/[^']*)'", manual)
    assert [task["id"] for task in site.master.request("GET", example).json()["tasks"]] == ["crash"]


@pytest.mark.interop
def test_files_of_a_mesos_agent(cluster):
    agent, framework = cluster.add_agent(command=MESOS), cluster.subscribe()
    framework.run(agent, "t", write={"note": "grüß"})
    for _ in ("running", "ended"):
        assert "note" in [it["name"] for it in file(cluster.master, "browse", id="t").json()["files"]]
        for verb in ("read", "download"):
            assert file(cluster.master, verb, id="t", path="note").body.decode() == "grüß"
        framework.kill("t")
        framework.update("t")
