"""What a user waits for on one machine: offerd beside the systems that one would pick in its place.

Every cluster is up and warm before the clock starts, with one slot for each core. Each task's output goes to a file.
A rival that is not installed is left out. All of it runs in a network namespace that has only loopback.
"""

import argparse
import asyncio
import contextlib
import importlib.util
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import offerd
from offerd.local.cluster import LocalCluster, agent_flags

CORES = len(os.sched_getaffinity(0))
QUIET: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
IN_NAMESPACE = "--in-namespace"
NOMAD_API = "http://127.0.0.1:4646/v1"
NOMAD_CONFIG = f"""
disable_update_check = true
consul {{ auto_advertise = false, server_auto_join = false, client_auto_join = false }}
client {{
  cpu_total_compute = {1000 * CORES}
  gc_disk_usage_threshold = 100
  options = {{ "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
              "driver.allowlist" = "raw_exec" }}
}}
"""

INDEX = "${OFFERD_TASK_INDEX:-${HQ_TASK_ID:-$0}}"
# Other tasks than `true`: the command, and how many of them each core runs.
LOADS = {
    "tasks that print": (["echo", "hello"], 1000),
    "tasks of 50 ms": (["sleep", "0.05"], 60),
    "1 task in 100 takes 1 s": (["sh", "-c", f"[ $(({INDEX} % 100)) != 50 ] || sleep 1"], 400),
}

RunTasks = Callable[[int, list[str]], object]  # Runs a command so many times, and raises unless all succeed.
MapCalls = Callable[[Callable[..., int], range, object], list[int]]  # The last argument is passed to every call.


class Figure(NamedTuple):
    """The median time of `action` over some rounds, for each of its items."""

    name: str
    action: Callable[[], object]
    rounds: int
    items: int = 1

    def milliseconds(self) -> float:
        started = time.perf_counter()
        self.action()
        return 1000 * (time.perf_counter() - started) / self.items


@contextlib.contextmanager
def offerd_master() -> Iterator[str]:
    with contextlib.closing(LocalCluster({}, [agent_flags(1, f"cpus:{CORES};mem:8G", None, None)])) as cluster:
        asyncio.run(cluster.ready())
        yield cluster.master


@contextlib.contextmanager
def offerd_tasks() -> Iterator[RunTasks]:
    async def run(count: int, argv: list[str]) -> None:
        job = scheduler.submit(offerd.Request(cpus=1, mem=64, count=count), offerd.Command(argv))
        assert sum(task.succeeded for task in await job.wait()) == count

    with offerd_master() as master, asyncio.Runner() as runner:
        scheduler = runner.run(offerd.Scheduler(master, "rivals").__aenter__())
        yield lambda count, argv: runner.run(run(count, argv))
        runner.run(scheduler.__aexit__())


@contextlib.contextmanager
def offerd_command_tasks(*words: str) -> Iterator[RunTasks]:
    with offerd_master() as master:
        command = [sys.executable, "-m", "offerd", *words, f"--master={master}", "--mem=64"]
        yield lambda count, argv: subprocess.run([*command, f"--count={count}", "--", *argv], check=True, **QUIET)


@contextlib.contextmanager
def hyperqueue_tasks() -> Iterator[RunTasks]:
    import hyperqueue
    from hyperqueue.cluster import WorkerConfig

    def run(count: int, argv: list[str]) -> None:
        """Its own wait polls once a second, so this waits for the last task's files, and checks the jobs afterwards."""
        job = hyperqueue.Job(default_workdir=(folder := tempfile.mkdtemp(dir=".")))
        for _ in range(count):
            job.program(argv)
        submitted.append(client.submit(job).id)
        while len(os.listdir(folder)) < 2 * count:  # noqa: PTH208
            time.sleep(0.05 if count > CORES else 0.001)

    submitted: list[int] = []
    with hyperqueue.LocalCluster(str(Path(tempfile.mkdtemp(dir=".")).resolve()), WorkerConfig(CORES)) as cluster:
        client = cluster.client()
        yield run
        assert client.connection.wait_for_jobs(submitted, lambda jobs: None) == []


@contextlib.contextmanager
def nomad_tasks() -> Iterator[RunTasks]:
    def call(path: str, body: object = None) -> Any:
        return json.load(urllib.request.urlopen(f"{NOMAD_API}/{path}", json.dumps(body).encode() if body else None))

    def is_ready() -> bool:
        with contextlib.suppress(OSError):
            return any(node["Status"] == "ready" for node in call("nodes"))
        return False

    def run(count: int, argv: list[str]) -> None:
        name = f"job{time.time_ns()}"
        task = {"Name": "t", "Driver": "raw_exec", "Config": {"command": argv[0], "args": argv[1:]}}
        task |= {"Resources": {"CPU": 1000, "MemoryMB": 64}, "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1}}
        group = {"Name": "g", "Count": count, "Tasks": [task], "EphemeralDisk": {"SizeMB": 10}}
        call("jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [group]}})
        while (summary := call(f"job/{name}/summary")["Summary"]["g"])["Complete"] < count:
            assert not summary["Failed"]
            time.sleep(0.01)

    Path("nomad.hcl").write_text(NOMAD_CONFIG)
    with subprocess.Popen(["nomad", "agent", "-dev", "-config=nomad.hcl"], **QUIET) as nomad:
        try:
            while not is_ready():
                assert nomad.poll() is None, "Nomad did not start"
                time.sleep(0.1)
            yield run
        finally:
            nomad.terminate()


@contextlib.contextmanager
def xargs_tasks() -> Iterator[RunTasks]:
    def run(count: int, argv: list[str]) -> None:
        """`sleep` would add an argument to its time, so only a shell gets the index."""
        words = "".join(f"{index if argv[0] == 'sh' else 0}\n" for index in range(count))
        subprocess.run(["xargs", f"-P{CORES}", "-n1", *argv], input=words.encode(), check=True, **QUIET)

    yield run


@contextlib.contextmanager
def offerd_calls() -> Iterator[MapCalls]:
    def run(function: Callable[..., int], items: range, value: object) -> list[int]:
        shared = None if value is None else pool.share(value)
        return [future.result() for future in [pool.submit(function, item, shared) for item in items]]

    with offerd_master() as master, offerd.ClusterExecutor(master=master, max_workers=CORES, cpus=1, mem="2G") as pool:
        yield run


@contextlib.contextmanager
def dask_calls() -> Iterator[MapCalls]:
    from distributed import Client

    def run(function: Callable[..., int], items: range, value: object) -> list[int]:
        [shared] = [None] if value is None else client.scatter([value], broadcast=True, hash=False)
        return client.gather(client.map(function, items, [shared] * len(items), pure=False))

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    with Client(n_workers=CORES, threads_per_worker=1, **options) as client:
        yield run


@contextlib.contextmanager
def ray_calls() -> Iterator[MapCalls]:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_AUTH_MODE="disabled")
    import ray

    def run(function: Callable[..., int], items: range, value: object) -> list[int]:
        remote, shared = ray.remote(function), None if value is None else ray.put(value)
        return ray.get([remote.remote(item, shared) for item in items])

    ray.init(num_cpus=CORES, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.CRITICAL)
    try:
        yield run
    finally:
        ray.shutdown()


def task_figures(system: str, run: RunTasks, scale: float) -> Iterator[Figure]:
    usual_count, rounds = (20, 1) if system == "nomad" else (2000, 5)
    count = max(CORES, int(usual_count * scale))
    run(CORES, ["true"])
    yield Figure("one task, ms", partial(run, 1, ["true"]), 5 * rounds)
    yield Figure("many short tasks, ms each", partial(run, count, ["true"]), rounds, count)


def load_figures(system: str, run: RunTasks, scale: float) -> Iterator[Figure]:
    run(CORES, ["true"])
    for name, (argv, per_core) in LOADS.items():
        count = CORES * max(1, int(per_core * scale))
        yield Figure(f"{name}, ms each", partial(run, count, argv), 1, count)


def call_figures(system: str, run: MapCalls, scale: float) -> Iterator[Figure]:
    import numpy

    def checked(count: int, shared: object) -> None:
        results = run(lambda item, array: item if array is None else int(array[item]), range(count), shared)
        assert results == list(range(count))

    count, array = int(5000 * scale), numpy.arange(int(6_000_000 * scale))
    checked(100, None)
    yield Figure("one call, ms", partial(checked, 1, None), 21)
    yield Figure("many small calls, ms each", partial(checked, count, None), 3, count)
    yield Figure(f"40 calls that share {array.nbytes / 1e6:g} MB, ms", lambda: checked(40, array.copy()), 3)


# For each system: what starts it, and the module or the program that it needs.
Systems = dict[str, tuple[Callable[[], Any], str]]
TASK_SYSTEMS: Systems = {
    "offerd": (offerd_tasks, "offerd"),
    "offerd run": (partial(offerd_command_tasks, "run"), "offerd"),
    "offerd submit": (partial(offerd_command_tasks, "submit", "--wait"), "offerd"),
    "hyperqueue": (hyperqueue_tasks, "hyperqueue"),
    "xargs": (xargs_tasks, "xargs"),
}
WORKLOADS: dict[str, tuple[Callable[..., Iterator[Figure]], Systems]] = {
    "tasks": (task_figures, TASK_SYSTEMS | {"nomad": (nomad_tasks, "nomad")}),
    "loads": (load_figures, TASK_SYSTEMS),
    "calls": (
        call_figures,
        {"offerd": (offerd_calls, "offerd"), "dask": (dask_calls, "distributed"), "ray": (ray_calls, "ray")},
    ),
}


def medians_in_turns(figures: dict[str, Figure]) -> dict[str, float]:
    """The systems take turns in each round, since the machine's own speed drifts by more than some of them differ."""
    times: dict[str, list[float]] = {system: [] for system in figures}
    for number in range(max(it.rounds for it in figures.values())):
        for system, figure in figures.items():
            if number < figure.rounds:
                times[system].append(figure.milliseconds())
    return {system: round(statistics.median(it), 3) for system, it in times.items()}


def measure(workloads: Iterable[str], only: list[str] | None, scale: float, as_json: bool) -> None:
    for workload in workloads:
        figures_of, systems = WORKLOADS[workload]
        starts = {
            system: start
            for system, (start, needed) in systems.items()
            if system in (only or systems) and (importlib.util.find_spec(needed) or shutil.which(needed))
        }
        table: dict[str, dict[str, float]] = {}
        # Dask and Ray keep threads at work in this process even when they are idle, so each of those runs alone.
        for group in [[it] for it in starts] if workload == "calls" else [list(starts)]:
            with contextlib.ExitStack() as stack:
                series = [figures_of(it, stack.enter_context(starts[it]()), scale) for it in group]
                for figures in zip(*series, strict=True):
                    medians = medians_in_turns(dict(zip(group, figures, strict=True)))
                    table.setdefault(figures[0].name, {}).update(medians)
        for figure, values in table.items():
            cells = "".join(f"{system} {value:<10g}" for system, value in values.items())
            print(json.dumps({"workload": workload, "figure": figure, **values}) if as_json else f"{figure:34}{cells}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--only", action="append", metavar="SYSTEM", help="such as 'offerd run'; may be repeated")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--json", action="store_true")
    parser.add_argument(IN_NAMESPACE, action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_namespace:
        measure(options.workloads or WORKLOADS, options.only, options.scale, options.json)
        return
    unshare = ["unshare", "--net", *["--map-current-user", "--keep-caps"] * bool(os.geteuid())]
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    itself = [sys.executable, Path(__file__).resolve(), IN_NAMESPACE, *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.run([*unshare, *with_loopback, *itself], cwd=scratch, check=False).returncode)


if __name__ == "__main__":
    main()
