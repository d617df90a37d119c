import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import BrokenExecutor
from pathlib import Path

import dask
import pytest

from harness.cluster import FAST_PINGS, is_running
from harness.waiting import TIMEOUT, becomes, eventually
from offerd import ClusterExecutor, UnavailableError, WorkerLostError

GUIDES = [Path(__file__).parents[2] / f"docs/guides/{it}.md" for it in ("python-functions", "dask", "joblib")]
EXAMPLES = [it for guide in GUIDES for it in re.findall(r"^```python\n(.*?)^```", guide.read_text(), re.DOTALL | re.M)]
CLIENT = """
import os, sys, time, offerd
with offerd.ClusterExecutor(sys.argv[1], max_workers=1) as pool:
    pid = pool.submit(os.getpid).result()
    calls = [pool.submit(time.sleep, 600) for _ in range(3)]
    while not calls[0].running():
        time.sleep(0.01)
    print(pid, flush=True)
    calls[0].result()
"""


def announce_and_wait(directory):
    (directory / f"pid-{os.getpid()}").touch()
    while not (directory / "go").exists():
        time.sleep(0.01)
    return "done"


def started(directory):
    return int(eventually(lambda: list(directory.glob("pid-*")))[0].name.removeprefix("pid-"))


@pytest.mark.parametrize("program", EXAMPLES, ids=len)
def test_the_manual(master, program):
    run = [sys.executable, "-c", program]
    done = subprocess.run(run, env=os.environ | {"OFFERD_MASTER": master}, capture_output=True, text=True, timeout=120)
    assert (done.stdout.splitlines(), done.stderr) == (re.findall(r"  # (.*)", program), "")


def test_workers_come_on_demand_and_give_their_resources_back(shared, master):
    def tasks():
        [framework] = [it for it in shared.master.get("/frameworks")["frameworks"] if it["name"] == "elastic"]
        return [it["state"] for it in framework["tasks"] + framework["completed_tasks"]]

    with ClusterExecutor(master, name="elastic", idle_timeout=0) as pool:
        assert tasks() == []
        first = pool.submit(os.getpid).result(TIMEOUT)
        becomes(tasks, ["TASK_FINISHED"])
        assert pool.submit(os.getpid).result(TIMEOUT) != first
    assert "elastic" not in str(shared.master.get("/frameworks")["frameworks"])


def test_a_death_fails_one_call_or_is_retried(master, tmp_path):
    def die(times):
        with (tmp_path / "tries").open("a") as tries:
            tries.write("x")
        if len((tmp_path / "tries").read_text()) <= times:
            print("last words", file=sys.stderr)
            os._exit(7)
        return "survived"

    with ClusterExecutor(master, max_workers=1) as pool:
        doomed, bystander = pool.submit(die, 1), pool.submit(abs, -1)
        with pytest.raises(WorkerLostError, match=r"(?s)status 7.*last words"):
            doomed.result(TIMEOUT)
        assert (bystander.result(TIMEOUT), (tmp_path / "tries").read_text()) == (1, "x")
    with ClusterExecutor(master, max_workers=1, retries=1) as pool:
        assert pool.submit(die, 2).result(TIMEOUT) == "survived"
        with pytest.raises(WorkerLostError, match="2 tries"):
            pool.submit(die, 99).result(TIMEOUT)
    assert (tmp_path / "tries").read_text() == "x" * 5


def test_calls_outlive_restarts_and_a_lost_agent(cluster, tmp_path):
    cluster.start_master(**FAST_PINGS)
    first = cluster.add_agent()
    with ClusterExecutor(cluster.master.address, max_workers=1, retries=1) as pool:
        call = pool.submit(announce_and_wait, tmp_path)
        pid = started(tmp_path)
        cluster.master.restart()
        cluster.add_agent()
        eventually(lambda: cluster.master.agents().get(first.id, {}).get("active"))
        assert is_running(pid)
        first.pause()
        becomes(lambda: (is_running(pid), len(list(tmp_path.glob("pid-*")))), (False, 2))
        (tmp_path / "go").touch()
        assert call.result(TIMEOUT) == "done"


def test_shutdown_cancels_what_waits_and_finishes_what_runs(master, tmp_path):
    pool = ClusterExecutor(master, max_workers=1)
    running, waiting = pool.submit(announce_and_wait, tmp_path), pool.submit(abs, 1)
    pid = started(tmp_path)
    pool.shutdown(wait=False, cancel_futures=True)
    becomes(waiting.cancelled, True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)
    (tmp_path / "go").touch()
    pool.shutdown()
    assert (running.result(0), is_running(pid)) == ("done", False)


def test_a_call_without_room_says_why_and_can_be_cancelled(master, caplog):
    with ClusterExecutor(master, cpus=1000) as pool:
        call = pool.submit(abs, 1)
        eventually(lambda: "needs cpus:1000, and no agent is large enough" in caplog.text)
        assert call.cancel()


def test_workers_import_from_their_copy_of_an_upload(master, tmp_path, monkeypatch):
    (module := tmp_path / "src" / "own_package.py").parent.mkdir()
    module.write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(module.parent)
    with ClusterExecutor(master, upload=tmp_path) as pool:
        module.write_text("ANSWER = 'changed later'")
        assert pool.submit(lambda: __import__("own_package").ANSWER).result(TIMEOUT) == 42


def test_dask_keeps_every_worker_busy(master, tmp_path):
    def meet(_):
        (tmp_path / str(os.getpid())).touch()
        deadline = time.monotonic() + TIMEOUT
        while (present := len(list(tmp_path.iterdir()))) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        return present

    with ClusterExecutor(master, max_workers=3) as pool, dask.config.set(num_workers=1):
        assert dask.compute(*map(dask.delayed(meet), range(3)), scheduler=pool) == (3, 3, 3)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_go_with_their_client(master, number):
    with subprocess.Popen([sys.executable, "-c", CLIENT, master], stdout=subprocess.PIPE) as client:
        try:
            pid = int(client.stdout.readline())
            client.send_signal(number)
            assert client.wait(TIMEOUT) == -number
        finally:
            client.kill()
    becomes(lambda: is_running(pid), False)


def test_a_worker_that_cannot_start_says_why(master, tmp_path):
    (older := tmp_path / "python").write_text(
        f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 6); exec(sys.argv[1])" "$2"'
    )
    older.chmod(0o755)
    for options, words in [
        ({"python": "/no/such/python"}, "none of these: /no/such/python"),
        ({"python": str(older)}, r"is Python .* but the client has 3\.\d+"),
        ({"initializer": int, "initargs": ["x"]}, "initializer failed.*ValueError"),
    ]:
        with ClusterExecutor(master, max_workers=1, **options) as pool:
            with pytest.raises(BrokenExecutor, match=words):
                pool.submit(abs, 1).result(2 * TIMEOUT)
            with pytest.raises(BrokenExecutor, match=words):
                pool.submit(abs, 1)


def test_a_teardown_breaks_the_pool(shared, master, tmp_path):
    with ClusterExecutor(master, max_workers=1, name="torn") as pool:
        calls = [pool.submit(announce_and_wait, tmp_path) for _ in range(2)]
        started(tmp_path)
        [framework] = [it for it in shared.master.get("/frameworks")["frameworks"] if it["name"] == "torn"]
        shared.master.post("TEARDOWN", framework_id={"value": framework["id"]})
        assert isinstance(calls[0].exception(TIMEOUT), BrokenExecutor | WorkerLostError)
        assert "lost the cluster" in str(calls[1].exception(TIMEOUT))


def test_bad_arguments_raise_at_once(cluster):
    address = cluster.master.address
    with pytest.raises(TypeError, match="max_workers=4"):
        ClusterExecutor(4)
    with pytest.raises(ValueError, match="max_workers"):
        ClusterExecutor(address, max_workers=0)
    cluster.master.kill()
    with pytest.raises(UnavailableError, match=address):
        ClusterExecutor(address)
