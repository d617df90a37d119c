"""What a viewer can do from the page, with and without the right, and what another site cannot make her do."""

import contextlib
import http.server
import shlex
import signal
import threading

import pytest
from playwright.sync_api import expect

from harness.browser import REBOUND
from harness.cluster import USER
from harness.waiting import becomes, eventually
from tls.site import SECOND

from .browsing import check, settle
from .teams import script


@pytest.fixture
def act(teams, visit):
    def act(url, label, command, audited, user=teams.ann, without_right=teams.vic, fill=None):
        """Require that only `user` has the button, and press it by the keyboard. Returns her page."""
        page = visit(url, without_right)
        settle(page)
        expect(page.locator("main > :first-child .problem")).to_have_count(0)
        expect(page.get_by_role("button", name=label)).to_have_count(0)

        page = visit(url, user)
        page.get_by_role("button", name=label).press("Enter")
        dialog = page.get_by_role("dialog")
        for name, value in (fill or {}).items():
            dialog.get_by_label(name).fill(value)
        expect(dialog.locator("code")).to_have_text(command)
        before = len(teams.audited())
        dialog.get_by_role("button", name=label).press("Enter")
        expect(dialog).to_have_count(0)
        # A refusal has no principal, and one may come at any time, as from an agent that stopped while it logged in.
        assert [(it.get("principal"), it["action"]) for it in teams.audited()[before:]].count((user[0], audited)) == 1
        return page

    return act


def test_a_job_is_cancelled_and_its_failed_tasks_run_again(teams, act):
    job = teams.work("submit", settings=script("[ $OFFERD_TASK_INDEX = 0 ] || exec sleep 600", count=3))["id"]
    becomes(lambda: teams.ask("/offerd/jobs/job", name=job)["succeeded"], 1)
    url = teams.url("job", id=job)
    page = act(url, "Cancel job", f"offerd cancel {job}", "POST /offerd/jobs/cancel")
    expect(page.get_by_role("main")).to_contain_text("Cancelled by ann")

    page = act(url, "Resubmit failed", f"offerd resubmit {job} --failed", "POST /offerd/jobs/resubmit")
    again = teams.work("cancel", name=page.url.rpartition("id=")[2])
    assert (again["count"], again["user"]) == (2, "ann") and again["id"] != job


def test_a_service_is_scaled_and_rolled_back(teams, act):
    def service():
        return teams.ask("/offerd/jobs/service", name="shop")

    for version in (1, 2):
        teams.work("apply", manifest={"service": {"shop": script(f"exec sleep 60{version}", stop_delay=0)}})
        becomes(lambda: (service()["state"], service()["version"]), ("running", version))
    url = teams.url("service", id="shop")
    act(url, "Roll back", "offerd rollback shop", "POST /offerd/jobs/rollback")
    assert service()["settings"]["command"][-1] == "exec sleep 601"
    act(url, "Scale", "offerd scale shop 0", "POST /offerd/jobs/scale", fill={"Instances": "0"})
    assert service()["count"] == 0


def test_a_schedule_is_triggered_paused_and_resumed(teams, act):
    teams.work("apply", manifest={"job": {"leap": script("true", schedule="0 0 29 2 *")}})
    url = teams.url("schedule", id="leap")
    act(url, "Trigger", "offerd trigger leap", "POST /offerd/jobs/trigger")
    act(url, "Pause", "offerd pause leap", "POST /offerd/jobs/pause")
    schedule = teams.ask("/offerd/jobs/schedule", name="leap")
    assert (len(schedule["runs"]), schedule["paused"]) == (1, True)
    act(url, "Resume", "offerd resume leap", "POST /offerd/jobs/resume")
    assert not teams.ask("/offerd/jobs/schedule", name="leap")["paused"]


def test_a_task_is_killed(teams, act, visit):
    job = teams.work("submit", name="victim", settings=script("exec sleep 600"))["id"]
    (task,) = eventually(lambda: teams.ask("/offerd/tasks", search="victim", state="running")["tasks"])
    url, command = teams.url("task", id=task["id"]), f"offerd kill {task['id']} --framework {task['framework_id']}"
    page = visit(teams.url("job", id=job), teams.ann)
    page.get_by_role("link", name="stdout").click()
    expect(page.get_by_role("button", name="Kill task")).to_be_visible()
    act(url, "Kill task", command, "POST /offerd/kill")
    becomes(lambda: teams.ask("/offerd/task", id=task["id"])["state"], "TASK_KILLED")


def test_an_agent_is_drained_put_back_and_marked_gone(teams, act):
    def state():
        return teams.ask("/offerd/agent", id=agent, left_within=3600)["state"]

    spare = teams.agent(SECOND, teams.keys / "agents" / SECOND, "--attributes=kind:spare")
    (agent,) = (it["id"] for it in eventually(lambda: teams.ask("/offerd/agents", search="kind:spare")["agents"]))
    url, rights = teams.url("agent", id=agent), {"user": teams.root, "without_right": teams.ann}
    act(url, "Drain", f"offerd drain {agent}", "DRAIN_AGENT", **rights)
    becomes(state, "drained")
    act(url, "Reactivate", f"offerd reactivate {agent}", "REACTIVATE_AGENT", **rights)
    assert state() == "active"

    job = teams.work("submit", settings=script("exec sleep 600", constraints=["kind=spare"]))["id"]
    eventually(lambda: teams.ask("/offerd/tasks", agent=agent, state="running")["total"])
    spare.process.send_signal(signal.SIGSTOP)  # So the drain cannot end.
    try:
        teams.ask("/api/v1", {"type": "DRAIN_AGENT", "drain_agent": {"agent_id": {"value": agent}}})
        act(url, "Cancel drain", f"offerd drain {agent} --cancel", "REACTIVATE_AGENT", **rights)
        assert state() == "active"
    finally:
        spare.process.kill()
    teams.work("cancel", name=job)
    act(url, "Mark gone", f"offerd mark-gone {agent}", "MARK_AGENT_GONE", **rights)
    assert state() == "gone"


def test_a_quota_is_changed_by_who_manages_the_role_and_the_command_does_the_same(teams, act, visit):
    role = "ml/it's$(x)"

    def start_over():
        config = {"role": role, "limits": {"cpus": {"value": 2}, "disk": {"value": 100}}}
        parent = {"role": "ml", "guarantees": {"cpus": {"value": 1}}}
        teams.ask("/api/v1", {"type": "UPDATE_QUOTA", "update_quota": {"quota_configs": [parent, config]}})

    def quota():
        (row,) = teams.ask("/offerd/roles", role=role)["roles"]
        return row["guarantee"], row["limit"]

    start_over()
    command = r"offerd quota 'ml/it'\''s$(x)' --guarantee cpus:0.5 --limit 'mem:2G;disk:none'"
    edits = {"CPUs guarantee": "0.5", "Memory limit": "2 gb", "Disk limit": ""}
    page = act(teams.url("roles", role=role), "Change quota", command, "UPDATE_QUOTA", fill=edits)
    assert quota() == (expected := ({"cpus": 0.5}, {"cpus": 2, "mem": 2048}))

    page.get_by_role("button", name="Change quota").click()
    page.get_by_label("CPUs guarantee").fill("3")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("limit")
    check(page)
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Change quota")).to_be_focused()
    settle(visit(teams.url("roles", role="ml"), teams.ann))
    expect(page.get_by_role("button", name="Change quota")).to_have_count(0)

    start_over()
    teams.run(*shlex.split(command)[1:])
    assert quota() == expected


@contextlib.contextmanager
def other_site():
    """An empty page on another port of this host. Yields its address."""

    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


_KILL_BY_FETCH = """([url, fields]) => fetch(url,
    {method: "POST", mode: "no-cors", body: new URLSearchParams(fields)}).then((it) => it.status)"""
_KILL_BY_FORM = """([action, fields]) => {
    const form = document.body.appendChild(Object.assign(document.createElement("form"), {action, method: "post"}));
    for (const [name, value] of Object.entries(fields))
        form.append(Object.assign(document.createElement("input"), {name, value}));
    form.submit();
}"""
_FRAME = """(src) => new Promise((onload) =>
    document.body.append(Object.assign(document.createElement("iframe"), {src, onload: () => onload()})))"""


def test_without_credentials_only_the_page_itself_can_act(cluster, browser):
    master, framework = cluster.master, cluster.subscribe()
    kill = [f"http://{master.address}/teardown", {"frameworkId": framework.id}]
    with other_site() as other, browser.new_context() as context:
        page = context.new_page()
        page.goto(other)
        page.evaluate(_FRAME, f"http://{master.address}/")
        assert not page.frames[1].locator("#top").count()
        page.evaluate(_KILL_BY_FETCH, kill)
        with page.expect_navigation() as refusal:
            page.evaluate(_KILL_BY_FORM, kill)
        assert refusal.value.status == 403
        page.goto(f"http://{REBOUND}:{master.port}/health")
        assert page.evaluate(_KILL_BY_FETCH, ["/teardown", kill[1]]) == 403
        assert master.get("/offerd/framework", id=framework.id)["state"] == "active"

        page.goto(f"http://{master.address}/health")
        assert page.evaluate(_KILL_BY_FETCH, kill) == 200


def test_without_credentials_the_kernel_names_the_viewer_and_only_a_trusted_one_has_buttons(cluster):
    def answers(headers):
        paths = "session", "may?do=drain", "may?do=stop-work", "may?do=quota&on=ml"
        session, *rights = (cluster.master.request("GET", f"/offerd/{it}", None, headers).json() for it in paths)
        return session["account"], session["may_sign_in"], {it["allowed"] for it in rights}

    assert answers({}) == (USER, False, {True})
    assert answers({"Via": "a proxy"}) == (None, False, {False})
