"""`ClusterExecutor` beside `ProcessPoolExecutor`, on a private cluster: `python benchmarks/functions.py`."""

import argparse
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy

import offerd
from offerd.testing import Cluster

WORKERS = 2


def own_cpu(pause):
    time.sleep(pause)
    return os.getpid(), time.process_time()


def workers_cpu(pool):
    seen = {}
    while len(seen) < WORKERS:
        seen = dict(pool.map(own_cpu, [0.1] * WORKERS))
    return sum(seen.values())


def measure(pool, what, count, work):
    workers, client, wall = workers_cpu(pool), time.process_time(), time.perf_counter()
    work()
    wall, client = time.perf_counter() - wall, time.process_time() - client
    workers = workers_cpu(pool) - workers
    print(
        f"  {what:<28}{count / wall:>12,.0f} a second; CPU for each: "
        f"{client / count * 1e6:>9.1f} µs in the client, {workers / count * 1e6:>9.1f} µs in workers"
    )


def share_among_calls(pool, array):
    return list(pool.map(len, [pool.share(array)] * 40))


def compare(new_pool, calls):
    began = time.perf_counter()
    with new_pool() as pool:
        pool.submit(abs, 1).result()
        print(f"{type(pool).__name__}: the first result after {time.perf_counter() - began:.2f} s")
        times, block = [], bytes(1 << 20)

        def one_by_one():
            for _ in range(calls // 5):
                sent = time.perf_counter()
                pool.submit(abs, 1).result()
                times.append(time.perf_counter() - sent)

        measure(pool, "calls, one at a time", calls // 5, one_by_one)
        print(f"  {'their median latency':<28}{statistics.median(times) * 1e6:>12,.0f} µs")
        measure(pool, "calls, all at once", calls, lambda: list(pool.map(abs, range(calls))))
        measure(
            pool, "items in chunks of 1,000", 50 * calls, lambda: list(pool.map(abs, range(50 * calls), chunksize=1000))
        )
        measure(pool, "echoes of 1 MB", 200, lambda: list(pool.map(bytes, [block] * 200)))
        if isinstance(pool, offerd.ClusterExecutor):
            array = numpy.arange(6_000_000)
            list(pool.map(own_cpu, [numpy.float64(0.5)] * WORKERS))  # Each worker imports NumPy.
            measure(pool, "40 calls that share 48 MB", 5, lambda: [share_among_calls(pool, array) for _ in range(5)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    calls = parser.parse_args().calls
    compare(lambda: ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")), calls)
    with Cluster() as cluster:
        compare(lambda: offerd.ClusterExecutor(cluster.address, max_workers=WORKERS), calls)
