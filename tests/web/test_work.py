"""Jobs, services, schedules and usage, in Chromium. `test_actions.py` has their buttons."""

import contextlib
import csv
import re
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from access.people import ADMIN, MALLORY, NONE, only
from harness.cluster import Cluster
from harness.jobs import Jobs, framework_of
from harness.waiting import eventually

from .browsing import check, rows, settle

FORMULA = ("=1+1;@x", "secret")  # A user.
SWEEP = '[ $OFFERD_TASK_INDEX != 2 ] || { echo "<b>boom $OFFERD_TASK_ATTEMPT" >&2; exit 3; }'
SMALL = {"cpus": 0.1, "mem": 32}


def shop(script):
    health = {"command": ["test", "-e", "ready"], "interval": "0.2s", "start_period": "1h"}
    settings = {"command": ["sh", "-c", script], "count": 2, "ports": 1, "health": health, "stop_delay": 0, **SMALL}
    return {"service": {"shop": settings}}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The master keeps one ended task of each framework, so most attempts are known only to the jobs framework."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("work"))) as cluster:
        acls = {
            "access_sandboxes": [{"principals": only(FORMULA[0], "mallory"), "users": NONE}],
            "run_tasks": [{"principals": only("mallory"), "users": NONE}],  # So she gets no token for the agent.
        }
        master = cluster.start_secure_master(
            ADMIN, FORMULA, MALLORY, jobs=True, acls=acls, max_completed_tasks_per_framework=1
        )
        cluster.add_agent("cpus:4;mem:1024;ports:[31000-31009]")
        mine, theirs = Jobs(master, auth=ADMIN), Jobs(master, auth=FORMULA)

        def submit(who, name, script="true", **settings):
            return who.post("/submit", name=name, settings={"command": ["sh", "-c", script], **SMALL, **settings})["id"]

        ids = {"sweep": submit(mine, "sweep", SWEEP, count=4, retries=1, backoff=0)}
        ids["huge"] = submit(mine, "huge", cpus=64)
        ids["report"] = submit(mine, "report", after=[ids["huge"]])
        ids["other"] = submit(theirs, "other", "sleep 9999", role="lab")
        mine.wait(ids["sweep"])
        nightly = {"command": ["false"], "schedule": "0 2 1 1 *", "timezone": "Europe/Berlin", **SMALL}
        mine.post("/apply", manifest=shop("touch ready; exec sleep 9999") | {"job": {"nightly": nightly}})
        mine.wait(mine.post("/trigger", name="nightly")["id"])

        def url(view, **fields):
            return f"http://{master.address}/#/{view}?{urlencode(fields)}"

        yield SimpleNamespace(master=master, jobs=mine, ids=ids, url=url, directory=cluster.directory)


def test_jobs_come_with_failures_first_and_can_be_narrowed(work, visit):
    page = visit(work.url("jobs"), ADMIN)
    listed = rows(page, "Jobs")
    texts = ["^nightly", "^sweep.*status 3.*3 / 41 failed", "^other", "^report.*Waiting for job", "^huge.*64"]
    expect(listed).to_have_text([re.compile(it) for it in texts])
    check(page)
    page.get_by_label("Mine").check()
    expect(listed).to_have_count(4)
    page.get_by_role("link", name="2 waiting").click()
    expect(listed).to_have_count(2)
    page.get_by_role("searchbox").fill("HUG")
    expect(listed).to_have_text([re.compile("^huge")])


def test_a_job_leads_to_the_log_of_each_failed_attempt(work, visit):
    page = visit(work.url("job", id=work.ids["sweep"]), ADMIN)
    expect(rows(page, "Failed attempts")).to_have_text([re.compile("^2 attempt 2"), re.compile("^2failed")])
    expect(page.get_by_role("main")).to_contain_text("4 of 4 done")
    check(page)
    page.get_by_label("Task index").fill("3")
    expect(page.get_by_role("table", name="Attempts", exact=True).locator("tbody tr")).to_have_count(1)
    rows(page, "Failed attempts").first.get_by_role("link", name="stderr").press("Enter")
    log = page.get_by_role("region", name="The file's text")
    expect(log).to_have_text("<b>boom 2")
    page.get_by_role("link", name="1 (failed)").click()
    expect(log).to_have_text("<b>boom 1")
    check(page)


def test_the_acls_also_hold_for_a_task_that_the_master_has_forgotten(work):
    first = work.jobs.attempts(work.ids["sweep"])[-1]
    query = urlencode({"id": first["task_id"], "framework": first["framework_id"], "path": "stdout"})
    assert work.master.request("GET", f"/offerd/sandbox/read?{query}").status == 404
    path = f"/offerd/sandbox/read?{query}&agent={first['agent_id']}"
    assert [work.master.as_user(it).request("GET", path).status for it in (ADMIN, FORMULA, MALLORY)] == [200, 403, 404]


def test_a_job_says_why_it_waits_and_what_waits_for_it(work, visit):
    page = visit(work.url("job", id=work.ids["report"]), ADMIN)
    rows(page, "Comes after").get_by_role("link", name="huge").click()
    expect(rows(page, "Comes before")).to_contain_text("report")
    expect(page.get_by_role("main")).to_contain_text(re.compile("Why it waits: .*64.*Ask for less"))


def test_a_service_shows_an_update_as_it_rolls(work, visit):
    page = visit(work.url("services"), ADMIN)
    expect(rows(page, "Services")).to_contain_text(re.compile(r"running2 / 2.*:310\d\d \+1"))
    check(page)
    page.get_by_role("link", name="shop").click()
    go = work.directory / "go"
    work.jobs.post("/apply", manifest=shop(f"until [ -e {go} ]; do sleep 0.2; done; touch ready; exec sleep 9999"))
    main = page.get_by_role("main")
    expect(main).to_contain_text("Updating to version 2: 0 of 2 done")
    expect(rows(page, "Instances").filter(has_text="(old)")).to_have_count(2)
    check(page)
    go.touch()
    expect(main).to_contain_text("2 of 2 healthy")
    expect(rows(page, "Attempts")).to_have_count(2)
    page.get_by_role("link", name="Overview").click()
    expect(page.get_by_role("link", name="Running services")).to_have_text("Running services1All are healthy")


def test_a_schedule_has_its_past_and_next_runs(work, visit):
    page = visit(work.url("schedules", user=FORMULA[0]), ADMIN)
    expect(page.get_by_role("main")).to_contain_text("No schedules match.")
    page.get_by_role("checkbox").uncheck()
    expect(rows(page, "Schedules")).to_contain_text(re.compile(r"0 2 1 1 \* Europe/Berlinfailed.*in \d"))
    check(page)
    page.get_by_role("link", name="nightly").click()
    expect(rows(page, "Past runs")).to_contain_text("failed")
    expect(page.get_by_role("main").get_by_role("listitem")).to_have_count(5)
    check(page)


def test_usage_is_charted_and_saved_without_a_formula(work, visit):
    eventually(lambda: work.master.get("/offerd/usage", by="user")["total"] == 2)
    page = visit(work.url("usage", by="role,user"), ADMIN)
    expect(rows(page, "Usage")).to_have_count(2)
    eventually(
        lambda: page.evaluate("globalThis.Chart?.getChart(document.querySelector('canvas'))?.data.labels.length")
    )
    check(page)
    page.get_by_role("searchbox").fill("LAB")
    expect(rows(page, "Usage")).to_have_count(1)
    with page.expect_download() as saving:
        page.get_by_role("link", name="Download CSV").click()
    lines = list(csv.DictReader(saving.value.path().read_text().splitlines()))
    assert {(it["role"], it["user"]) for it in lines} == {("lab", "'=1+1;'@x")}
    assert sum(float(it["cpu_hours"]) for it in lines) > 0


def test_the_views_say_that_the_jobs_framework_restarts_or_is_off(work, site, visit):
    page = visit(work.url("schedules"), ADMIN)
    expect(rows(page, "Schedules")).to_have_count(1)
    (first := framework_of(work.master)).kill()
    second = eventually(lambda: (it := framework_of(work.master)) != first and it)
    second.suspend()
    expect(page.get_by_role("main")).to_contain_text("Tasks that run are not affected")
    second.resume()
    expect(rows(page, "Schedules")).to_have_count(1)
    for url in (site.url("jobs"), site.url("services"), site.url("schedules"), site.url("job", id=1)):
        expect(visit(url, ADMIN).get_by_role("main")).to_contain_text("started with --no-jobs")
        settle(page)
