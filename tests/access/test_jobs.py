"""What each kind of caller may see and do under /offerd/jobs. `test_table.py` has who gets that far."""

import contextlib

import pytest

from harness.cluster import USER, Cluster
from harness.jobs import Jobs
from harness.waiting import becomes

from .people import ADMIN

OLD = "old", "password"
SLEEP = {"command": ["sleep", "100"]}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Reading is open to monitors. Alice has a job, a service and a schedule, all named after their kind."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("jobs"))) as cluster:
        master = cluster.start_secure_master(ADMIN, OLD, jobs=True, authenticate_http_readonly=False)
        cluster.callers = {"admin": Jobs(master, auth=ADMIN), "principal": Jobs(master, auth=OLD)}
        for name, kind in (("alice", "user"), ("bob", "user"), ("viewer", "viewer")):
            rights = {"roles": [name], "run_as": [USER]} if kind == "user" else {}
            added = master.request("POST", "/offerd/users/add", {"name": name, "kind": kind, **rights}).json()
            cluster.callers[name] = Jobs(master, auth=(name, added["secret"]))
        alice = cluster.callers["alice"]
        alice.post("/submit", name="job", settings=SLEEP)
        alice.post(
            "/apply", manifest={"service": {"service": SLEEP}, "job": {"schedule": SLEEP | {"schedule": "@yearly"}}}
        )
        yield cluster


@pytest.mark.parametrize("kind", ["job", "service", "schedule"])
def test_who_sees_work_and_its_settings(site, kind):
    def seen(jobs):
        response = jobs.request(f"/{kind}", name=kind)
        listed = jobs.get()["items"] if kind == "job" else jobs.get(f"/{kind}s")
        assert (kind in [it["name"] for it in listed]) == (response.status == 200)
        return response.status != 404 and ("all" if response.json()["settings"] else "no settings")

    found = {name: seen(jobs) for name, jobs in site.callers.items()}
    assert found == {"admin": "all", "principal": "all", "alice": "all", "bob": False, "viewer": "no settings"}
    # A caller behind a proxy is a stranger, although she is the master's own user.
    response = site.master.as_user(None).request("GET", f"/offerd/jobs/{kind}?name={kind}", None, {"Via": "proxy"})
    assert response.json()["settings"] is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/scale", {"name": "service", "count": 2}),
        ("/rollback", {"name": "service"}),
        ("/trigger", {"name": "schedule"}),
        ("/pause", {"name": "schedule"}),
        ("/resume", {"name": "schedule"}),
        ("/resubmit", {"name": "job"}),
        ("/cancel", {"name": "job"}),
        ("/remove", {"name": "service"}),
    ],
)
def test_nobody_changes_anothers_work(site, path, body):
    callers = site.callers["bob"], site.callers["viewer"], Jobs(site.master)
    assert [it.request(path, body).status for it in callers] == [404, 403, 401]


def test_work_runs_as_its_submitter_and_within_her_rights(site):
    bob = site.callers["bob"]
    assert bob.request("/submit", {"settings": SLEEP | {"role": "alice"}}).status == 403
    assert bob.request("/apply", {"manifest": {"service": {"service": SLEEP}}}).status == 409
    job = bob.post("/submit", account="somebody-else", settings=SLEEP)
    site.callers["principal"].submit()

    def frameworks():
        infos = (it["framework_info"] for it in site.master.frameworks().values())
        return {it["principal"]: (it["user"], *it["roles"]) for it in infos}

    becomes(frameworks, {"alice": (USER, "alice"), "bob": (USER, "bob"), "old": (USER, "*")})
    assert site.master.request("POST", "/offerd/users/revoke", {"name": "bob"}).status == 200
    assert bob.request("/cancel", {"name": job["id"]}).status == 401
    becomes(
        lambda: "refuses the framework" in site.callers["admin"].get("/job", name=job["id"])["wait"]["reason"], True
    )
    assert site.callers["admin"].post("/cancel", name=job["id"])["state"] == "cancelled"
