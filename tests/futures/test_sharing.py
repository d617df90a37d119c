"""`ClusterExecutor.share`. To stand for another machine, the client changes the name that it has for its own."""

import contextlib
import copy
import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest

from harness.waiting import TIMEOUT, becomes
from offerd import ClusterExecutor, WorkerLostError
from offerd.client.futures import remote, sharing

ARRAY = numpy.arange(1 << 18)


@pytest.fixture(scope="module")
def pool(shared):
    with ClusterExecutor(shared.master.address, max_workers=1) as pool:
        yield pool


@pytest.fixture
def sent(monkeypatch):
    """The values that cross the network, to workers that the client takes to be elsewhere."""
    sent, view_of = [], sharing.view_of
    monkeypatch.setattr(sharing, "machine", lambda: "elsewhere")
    monkeypatch.setattr(sharing, "view_of", lambda file: sent.append(file) or view_of(file))
    return sent


def files_of(*pids):
    """The inodes of the shared values that these processes have open or mapped."""
    found = set()
    for pid in pids:
        maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
        found |= {int(it.split()[4]) for it in maps if "offerd-shared" in it}
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found |= {link.stat().st_ino} if "offerd-shared" in str(link.readlink()) else set()
    return found


def meet(directory, count, value):
    (directory / str(os.getpid())).touch()
    while len(list(directory.iterdir())) < count:
        time.sleep(0.01)
    return value.count(b"x"), os.getpid(), os.getppid()


def test_arrays_are_read_in_place_and_cannot_change(pool, tmp_path):
    def look(array):
        memory = array
        while isinstance(memory, numpy.ndarray):
            memory = memory.base
        return array.copy("K"), array.flags.writeable, type(memory.obj).__name__, array.ctypes.data % 64

    (mapped := numpy.memmap(tmp_path / "mapped", ARRAY.dtype, "w+", shape=ARRAY.shape))[:] = ARRAY
    for array in (ARRAY, ARRAY.reshape(512, -1).T, ARRAY[::2], ARRAY.astype("datetime64[s]"), mapped):
        seen, *facts = pool.submit(look, pool.share(array)).result(TIMEOUT)
        assert (seen.dtype, (seen == array).all(), facts) == (array.dtype, True, [False, "mmap", 0])
    for size in (0, 3, len(ARRAY)):
        with pytest.raises(ValueError, match="read-only"):
            pool.submit(lambda it: it.fill(0), pool.share(ARRAY[:size])).result(TIMEOUT)


def test_handles_work_anywhere_in_a_call(pool):
    array = ARRAY.copy()
    large, small = pool.share(array), pool.share("small")
    array[:] = 0
    outer = pool.share({"inner": pool.share([pool.share(ARRAY + 1)]), "padding": bytes(1 << 17)})

    def read(listed, *, named):
        return int(listed[0][5]), listed[0] is large, int(named["inner"][0][5]), small

    assert pool.submit(read, copy.deepcopy([large]), named=outer).result(TIMEOUT) == (5, True, 6, "small")
    assert list(pool.map(lambda it, at: int(it[at]), [large] * 3, range(3), chunksize=2)) == [0, 1, 2]


@pytest.mark.parametrize("padding", [0, 1 << 17])
def test_a_change_reaches_later_calls_only_with_cache(pool, padding):
    for cache, expected in ((False, [2, 2]), (True, [2, 3])):
        handle = pool.share([bytes(padding)], cache=cache)
        assert list(pool.map(lambda it: it.append(0) or len(it), [handle] * 2)) == expected


def test_a_value_is_freed_with_its_handle_or_its_pool(master):
    before = files_of(os.getpid())
    with ClusterExecutor(master, max_workers=1) as pool:
        (cycle := [ARRAY]).append(cycle)
        handle, kept = pool.share(cycle), pool.share(bytes(1 << 17))
        call = pool.submit(lambda *_: (os.getpid(), os.getppid()), handle, kept)
        del handle
        pids = os.getpid(), *call.result(TIMEOUT)
        becomes(lambda: len(files_of(*pids) - before), 1)
        assert pool.submit(len, kept).result(TIMEOUT) == 1 << 17
    assert files_of(os.getpid()) <= before


def test_a_value_crosses_once_to_a_machine_and_again_when_it_is_lost(master, sent, tmp_path):
    with ClusterExecutor(master, max_workers=3) as pool:
        handle = pool.share(b"x" * 3_000_001)
        for count in (2, 3):  # The third worker starts later.
            (directory := tmp_path / str(count)).mkdir()
            sizes, *pids = zip(*pool.map(meet, [directory] * count, [count] * count, [handle] * count), strict=True)
            assert (set(sizes), len(files_of(*pids[0], *pids[1])), len(sent)) == ({3_000_001}, 1, 1)
        (directory := tmp_path / "last").mkdir()
        deaths = [pool.submit(lambda it: meet(directory, 3, it) and os._exit(1), handle) for _ in range(3)]
        assert all(isinstance(it.exception(TIMEOUT), WorkerLostError) for it in deaths)
        assert sum("Shared values took 3 MB" in str(it.exception()) for it in deaths) == 1
        assert (pool.submit(len, handle).result(TIMEOUT), len(sent)) == (3_000_001, 2)


def test_a_value_that_a_worker_cannot_hold_fails_only_its_calls(master, sent):
    with ClusterExecutor(master, max_workers=1, mem=64) as pool:
        with pytest.raises(MemoryError, match="64 MB of shared values, and has mem=64"):
            pool.submit(len, pool.share(bytes(64 << 20))).result(TIMEOUT)
        for _ in range(4):
            assert pool.submit(len, pool.share(bytearray(17 << 20))).result(TIMEOUT)


def test_misuse_is_refused(master, pool):
    handle = pool.share(ARRAY)
    with pytest.raises(pickle.PicklingError, match="only to its executor's calls"):
        pickle.dumps(handle)
    with pytest.raises(pickle.PicklingError, match="cannot be sent"):
        pool.share(it for it in "generator")
    with ClusterExecutor(master) as other:
        for misuse in (lambda: other.submit(len, handle), lambda: other.share([ARRAY, handle])):
            with pytest.raises(ValueError, match="whose `share` made it"):
                misuse()
    with pytest.raises(RuntimeError, match="after shutdown"):
        other.share(ARRAY)


def test_a_file_is_lent_only_between_those_who_know_the_secrets(monkeypatch):
    monkeypatch.setattr(remote, "BORROW_SECONDS", 0.2)
    server, key = remote.FileServer(), bytes(remote.KEY_BYTES)
    server.files[key] = remote.sealed_file([b"private"])
    address, password, proof = server.access

    def get(*access):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(server.answer)
            return remote.get_file(access, key)

    with server.socket:
        assert get(address, bytes(len(password)), proof) is None
        assert get(address, password, bytes(len(proof))) is None
        monkeypatch.undo()
        with os.fdopen(get(address, password, proof), "r+b", buffering=0) as file:
            assert remote.view_of(file.fileno()) == b"private"
            with pytest.raises(PermissionError):
                file.write(b"changed")
    server.remove(key)
