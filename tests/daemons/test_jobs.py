"""The jobs framework as the child of one master: its start and its end, its API's errors, and its store."""

import json
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from ha.jobs_run.exactly_once import ExactlyOnce
from harness.cluster import OFFERD, USER, Cluster, is_running
from harness.jobs import Jobs, framework_of
from harness.waiting import becomes, eventually
from offerd.store.sqlite import Database

# Its ended jobs are the last runs of their definitions, which are kept however old they are.
FORMAT_1 = Path(__file__).with_name("jobs-format-1.backup")
TOO_LARGE = {"cpus": 1000}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("jobs"))) as cluster:
        cluster.start_master(jobs=True)
        yield cluster


def copy_registry(source, target, *flags):
    command = [*OFFERD, "registry", "--from", source, "--to", target, *flags]
    return subprocess.run(command, capture_output=True, text=True)


def metric(master, name):
    lines = master.request("GET", "/metrics").body.decode().splitlines()
    return next((float(line.split()[1]) for line in lines if line.split()[0] == name), None)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/submit", b"", 400, "Bad body"),
        ("/submit", b'{"settings": {"command": ["\xff"]}}', 400, "Bad body"),
        ("/submit", b'{"settings": {"env": ' + b"[" * 100_000, 400, "Bad body"),
        ("/submit", {"account": USER, "settings": {"command": ["true"], "cpus": "many"}}, 400, "cpus"),
        ("/submit", {"settings": {"command": ["true"]}}, 400, "account"),
        ("/apply", {"account": USER, "manifest": {"service": {"a b": {"command": ["true"]}}}}, 400, "'a b'"),
        ("/cancel", {"name": "9" * 30}, 404, "no job"),
        ("/submit", None, 400, "takes a POST"),
        ("/job", None, 400, "name"),
        ("/nothing", None, 404, "No endpoint"),
    ],
    ids=lambda it: str(it)[:20],
)
def test_a_bad_call_is_refused_and_harms_nothing(shared, path, body, status, words):
    response = Jobs(shared.master).request(path, body)
    assert (response.status, words in response.body.decode()) == (status, True), response.body
    assert metric(shared.master, "offerd_jobs_framework_restarts_total") == 0


def test_a_wait_ends_with_its_job_or_its_time(shared):
    jobs = Jobs(shared.master)
    job = jobs.submit(**TOO_LARGE)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(jobs.get, "/job", name=job, wait=20)
        assert jobs.get("/job", name=job, wait=0.2)["state"] == "waiting"
        assert not waiting.done()
        jobs.post("/cancel", name=job)
        assert waiting.result(10)["state"] == "cancelled"


def test_changes_are_audited_without_their_settings(shared):
    jobs = Jobs(shared.master)
    job = jobs.submit("echo hunter2", env={"PASSWORD": "hunter2"}, **TOO_LARGE)
    assert jobs.request("/submit", {"settings": {"command": ["hunter2"]}}).status == 400
    jobs.post("/cancel", name=job)
    audited = (shared.directory / "master" / "audit.log").read_text()
    lines = [json.loads(line) for line in audited.splitlines()[-3:]]
    assert [(it["event"], it["action"], it.get("subject")) for it in lines] == [
        ("changed", "POST /offerd/jobs/submit", f"job {job} (sh)"),
        ("failed", "POST /offerd/jobs/submit", None),
        ("killed", "POST /offerd/jobs/cancel", f"job {job} (sh)"),
    ]
    assert "hunter2" not in audited + shared.master.log.read_text()


def test_a_master_without_jobs_says_so(cluster):
    response = Jobs(cluster.master).request("")
    assert (response.status, b"--no-jobs" in response.body, framework_of(cluster.master)) == (501, True, None)


def test_the_framework_starts_for_the_first_call_and_from_then_on_with_its_master(cluster):
    master = cluster.start_master(jobs=True)
    assert (metric(master, "offerd_jobs_framework_up"), framework_of(master)) == (1, None)
    assert master.get("/offerd/jobs")["total"] == 0
    master.restart()
    eventually(lambda: framework_of(master))


def test_the_framework_is_restarted_and_ends_with_its_master(cluster):
    master = cluster.start_master(jobs=True)
    jobs = Jobs(master)
    job, first = jobs.submit(), framework_of(master)
    assert all(it.status != "LISTEN" for it in first.net_connections())
    first.suspend()
    with ThreadPoolExecutor() as pool:
        asked = master.log.read_text().count("operator request")
        in_hand = pool.submit(master.request, "POST", "/offerd/jobs/cancel", {"name": job})
        becomes(lambda: master.log.read_text().count("operator request"), asked + 1)
        master.get("/version")  # The call has been passed on by the time that this is answered.
        first.kill()
        assert in_hand.result().status == 502
    assert master.get("/offerd/jobs/job", name=job)["state"] == "waiting"  # This call waits for the start.
    assert metric(master, "offerd_jobs_framework_restarts_total") == metric(master, 'offerd_jobs{state="waiting"}') == 1
    (second := framework_of(master)).suspend()
    master.signal(signal.SIGKILL)
    becomes(lambda: is_running(second.pid), False)


def test_tasks_run_once_while_daemons_are_killed(cluster):
    master, agents = cluster.start_master(jobs=True), [cluster.add_agent() for _ in range(2)]
    run = ExactlyOnce(cluster, [master], agents, random.Random(1))
    run.under_kills(tasks=120, rounds=3)
    run.with_a_lost_agent(4)


def test_format_1_opens_and_a_backup_mends_a_damaged_or_newer_store(cluster):
    work_dir, backup = cluster.directory / "master", cluster.directory / "again.backup"
    assert "jobs/history" in copy_registry(FORMAT_1, work_dir).stdout
    master = cluster.start_master(jobs=True)
    jobs = Jobs(master)

    def check_contents():
        states = jobs.states()
        assert [states[it] for it in "1234"] == ["succeeded", "failed", "waiting", "waiting"]
        assert [(it["number"], it["exit_code"]) for it in jobs.attempts("2")] == [(2, 3), (1, 3)]
        assert jobs.get("/job", name="4")["after"] == ["3"]
        assert jobs.get("/service", name="web")["settings"]["command"] == ["sleep", "1000"]
        assert jobs.get("/schedule", name="nightly")["timezone"] == "Europe/Berlin"

    def refusal():
        master.start()
        response = jobs.request("")
        assert (response.status, metric(master, "offerd_jobs_framework_up")) == (500, 0)
        master.terminate()
        return response.body.decode()

    check_contents()
    assert copy_registry(work_dir, backup).returncode == 0
    master.terminate()
    with closing(Database(work_dir / "jobs.sqlite3")) as database:
        database.write({("format", b"version"): b"2"})
    assert "have format 2, and this offerd reads up to 1" in refusal()
    (work_dir / "jobs.sqlite3").write_bytes(b"damaged" * 1000)
    assert f"Cannot read {work_dir}/jobs.sqlite3" in refusal()
    assert copy_registry(backup, work_dir, "--replace", "--yes").returncode == 0
    master.start()
    check_contents()
