"""The backend for joblib. The guide's search with scikit-learn runs in `test_workers.py`."""

import os
import time
from pathlib import Path

import numpy
import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

import offerd.joblib
from harness.cluster import is_running
from harness.waiting import becomes
from offerd import ClusterExecutor


@pytest.fixture(scope="module", autouse=True)
def backend(shared):
    with parallel_config("offerd", master=shared.master.address, cpus=8):
        yield
    offerd.joblib._last_executor.drop_after(0)
    becomes(lambda: [it for it in shared.master.get("/frameworks")["frameworks"] if it["name"] == "joblib"], [])


def test_all_jobs_are_what_the_cluster_holds(master):
    with parallel_config("offerd", master=master, cpus=2):
        assert [effective_n_jobs(it) for it in (None, -1, -2, 3)] == [8, 8, 7, 3]
    with parallel_config("offerd", master=master, cpus=16):
        assert effective_n_jobs(-1) == 2


def test_workers_are_reused_and_get_their_share_of_threads():
    def look():
        return os.getpid(), os.environ["OMP_NUM_THREADS"], Parallel(2)(delayed(abs)(-it) for it in range(2))

    seen = [it for _ in range(3) for it in Parallel(return_as="generator")(delayed(look)() for _ in range(50))]
    assert (len(seen), len({it[0] for it in seen} - {os.getpid()}) in (1, 2)) == (150, True)
    assert all(it[1:] == ("8", [0, 1]) for it in seen)


def test_a_large_array_is_shared_once_in_each_call(monkeypatch):
    shared, share = [], ClusterExecutor.share
    monkeypatch.setattr(ClusterExecutor, "share", lambda pool, it: shared.append(len(it)) or share(pool, it))
    arrays = {"large": numpy.zeros(1 << 18), "small": numpy.zeros(3)}
    look = delayed(lambda it: (it["large"][0], it["large"].flags.writeable, it["small"].flags.writeable))
    with Parallel() as parallel:
        for first in (1, 2):
            arrays["large"][0] = first
            assert parallel(look(arrays) for _ in range(20)) == [(first, False, True)] * 20
    assert Parallel(max_nbytes=None)([look(arrays)]) == [(2, True, True)]
    assert shared == [1 << 18] * 2


def test_arrays_that_are_used_once_are_not_kept():
    arrays = [numpy.full(1 << 14, it) for it in range(30)]
    look = delayed(lambda it: (it[0], Path("/proc/self/maps").read_text().count("offerd-shared")))
    firsts, mapped = zip(*Parallel(max_nbytes=1000, batch_size=1)(map(look, arrays)), strict=True)
    assert (firsts, 1 <= max(mapped) <= 6) == (tuple(range(30)), True)


def test_an_exception_stops_the_other_calls(tmp_path):
    def work(is_slow):
        if is_slow:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(600)
        while not list(tmp_path.iterdir()):
            time.sleep(0.01)
        raise KeyError("mine")

    with Parallel() as parallel:
        with pytest.raises(KeyError, match="mine"):
            parallel(delayed(work)(it) for it in (False, True))
        becomes(lambda: is_running(int(next(tmp_path.iterdir()).name)), False)
        assert parallel([delayed(abs)(-1)]) == [1]
