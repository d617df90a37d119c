import asyncio
import hashlib
import os
import pickle
import random
import sys
import threading
import time
import traceback
import types
from concurrent.futures import as_completed, wait

import pytest

from harness.waiting import TIMEOUT, eventually
from offerd import ClusterExecutor


@pytest.fixture(scope="module")
def pool(shared):
    with ClusterExecutor(shared.master.address, max_workers=2, environment={"FLAVOUR": "mint"}) as pool:
        yield pool


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)
    return os.getpid()


def test_closures_run_on_reused_workers(pool):
    offset = 10
    assert pool.submit(lambda a, *, fn: a + fn + offset, 1, fn=2).result(TIMEOUT) == 13
    assert pool.submit(os.getenv, "FLAVOUR").result(TIMEOUT) == "mint"
    futures = [pool.submit(os.getpid) for _ in range(200)]
    pids = {it.result() for it in as_completed(futures, TIMEOUT)}
    assert len(pids) <= 2 and os.getpid() not in pids


@pytest.mark.parametrize("chunksize", [1, 7, 1000])
def test_map_keeps_order(pool, chunksize):
    assert list(pool.map(pow, range(50), range(60), chunksize=chunksize, timeout=TIMEOUT)) == [n**n for n in range(50)]


def test_asyncio(pool):
    async def run():
        return await asyncio.gather(*(asyncio.get_running_loop().run_in_executor(pool, abs, -n) for n in range(3)))

    assert asyncio.run(run()) == [0, 1, 2]


def test_an_exception_keeps_its_class_and_both_tracebacks(pool):
    class Refusal(Exception):
        pass

    def refuse_remotely():
        raise Refusal("no", 3)

    error = pool.submit(refuse_remotely).exception(TIMEOUT)
    assert (type(error), error.args) == (Refusal, ("no", 3))
    assert "in refuse_remotely" in "".join(traceback.format_exception(error))
    assert pool.submit(sys.exit, 4).exception(TIMEOUT).code == 4


def test_what_cannot_travel_fails_only_its_own_call(pool, monkeypatch):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    def raise_a_lock():
        raise ValueError("with a lock", threading.Lock())

    monkeypatch.setitem(sys.modules, "only_here", only_here := types.ModuleType("only_here"))
    only_here.__file__ = "only_here.py"
    for call, kind, words in [
        ((id, threading.Lock()), pickle.PicklingError, "arguments cannot be sent.*lock"),
        ((lambda: threading.Lock(),), pickle.PicklingError, "result cannot be sent back.*lock"),
        ((raise_a_lock,), pickle.PicklingError, "exception that cannot be sent back: ValueError.*with a lock"),
        ((Unreadable,), pickle.UnpicklingError, "result cannot be read.*not a number"),
        ((id, Unreadable()), pickle.UnpicklingError, "cannot read the call.*not a number"),
        ((id, only_here), pickle.UnpicklingError, "only_here.*upload="),
    ]:
        future, neighbour = pool.submit(*call), pool.submit(abs, -1)
        with pytest.raises(kind, match=words):
            future.result(TIMEOUT)
        assert neighbour.result(TIMEOUT) == 1


def test_large_payloads(pool):
    data = random.Random(0).randbytes(20 << 20)
    assert hashlib.sha256(pool.submit(lambda it: it[::-1], data).result(TIMEOUT)[::-1]).digest() == (
        hashlib.sha256(data).digest()
    )


def test_waiting_calls_can_be_cancelled_and_map_times_out(pool, tmp_path):
    running = [pool.submit(wait_for, tmp_path / "go") for _ in range(2)]
    eventually(lambda: all(it.running() for it in running))
    waiting = pool.submit((tmp_path / "cancelled").touch)
    assert (waiting.cancel(), running[0].cancel()) == (True, False)
    assert wait([waiting], TIMEOUT).done == {waiting}
    for chunksize in (1, 2):
        with pytest.raises(TimeoutError):
            next(pool.map(lambda it: it.touch(), [tmp_path / "late"] * 3, timeout=0.01, chunksize=chunksize))
    (tmp_path / "go").touch()
    assert len({it.result(TIMEOUT) for it in running}) == 2
    assert pool.submit(os.listdir, tmp_path).result(TIMEOUT) == ["go"]
