"""The jobs store in ZooKeeper."""

import random
from contextlib import closing
from pathlib import Path

from harness.cluster import is_running
from harness.jobs import Jobs, framework_of
from harness.waiting import becomes, eventually
from offerd.store.zookeeper.local_copy import JOBS, LocalCopy

from .jobs_run.exactly_once import ExactlyOnce
from .test_election import OURS, SHORT
from .test_wiped_zookeeper import follow_advice


def copied(master):
    with closing(LocalCopy(Path(master.flags["work_dir"]), JOBS)) as copy:
        return copy.read()


def test_tasks_run_once_across_a_failover(elected):
    masters = [elected.add_master(jobs=True, **SHORT) for _ in range(2)]
    agents = [elected.add_agent(zk_session_timeout="3secs")]
    ExactlyOnce(elected, masters, agents, random.Random(2)).under_kills(tasks=60, rounds=2)


def test_a_deposed_leaders_framework_ends_and_a_standbys_copy_restores_the_jobs(elected):
    first, second = (elected.add_master(jobs=True, **SHORT) for _ in range(2))
    jobs = Jobs(first, second)
    submitted = [jobs.submit()]
    deposed = framework_of(first)
    elected.zookeeper.delete(f"{elected.path}/{min(elected.candidates())}")
    elected.expect_leader(second)
    becomes(lambda: is_running(deposed.pid), False)
    for _ in range(2):  # The second is copied as a change, and not with all the rest.
        submitted.insert(0, jobs.submit())
        eventually(lambda: len(copied(first).get("jobs", ())) == len(submitted) and copied(first) == copied(second))

    first.terminate()
    second.terminate()
    elected.zookeeper.delete(f"{elected.path}/{OURS}/{JOBS}", recursive=True)
    first.start()
    response = jobs.request("")
    assert response.status == 500 and b"ZooKeeper was wiped" in response.body
    first.terminate()
    follow_advice(response.body.decode())
    second.start()
    assert list(jobs.states()) == submitted
